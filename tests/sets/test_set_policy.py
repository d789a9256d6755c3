"""``SetPolicy``: symmetry, masks, scaling, other item counts, saving and export."""

import itertools

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch as th
from gymnasium import spaces
from helpers import ActionValidatingEnv, StepCounterEnv, get_parameter_vector
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3 import A2C
from stable_baselines3.common.env_util import make_vec_env

from sb3_pg import Reinforce
from sb3_pg.analysis import measure_variance
from sb3_pg.policies.sets.policy import SetPolicy

SMALL_NETWORK = {"embedding_dim": 8, "n_layers": 1}


def create_spaces(item_count, feature_count=3):
    items = spaces.Box(-1, 1, (item_count, feature_count))
    context = {"budget": spaces.Box(-1, 1, (2,)), "mode": spaces.Discrete(3, start=1)}
    return spaces.Dict(items=items, **context), spaces.Discrete(item_count)


def create_masked_env(item_count, feature_count=3):
    return ActionValidatingEnv(*create_spaces(item_count, feature_count), mask_counts=[item_count])


def randomize_head(policy):
    th.nn.init.normal_(policy.action_net.weight, std=0.1)
    return policy


def create_policy(**arguments):
    th.manual_seed(0)
    return randomize_head(SetPolicy(*create_spaces(4), lambda _: 0.0, **SMALL_NETWORK | arguments)).eval()


def sample_inputs(seed, row_count, item_count):
    rng = np.random.default_rng(seed)
    observations = {
        "items": rng.normal(size=(row_count, item_count, 3)).astype(np.float32),
        "budget": rng.normal(size=(row_count, 2)).astype(np.float32),
        "mode": rng.integers(1, 3, row_count),
    }
    masks = rng.random((row_count, item_count)) < 0.5
    masks[np.arange(row_count), rng.integers(item_count, size=row_count)] = True
    return observations, masks


def evaluate_policy(policy, observations, masks):
    tensors = {key: th.as_tensor(leaf) for key, leaf in observations.items()}
    return policy.get_distribution(tensors, masks).distribution.probs, policy.predict_values(tensors)


@settings(max_examples=12)
@given(st.integers(0, 100), st.sampled_from([1, 3, 150]), st.integers(1, 7), st.booleans())
def test_permuting_items_permutes_probabilities_and_keeps_values(seed, row_count, item_count, ignore_masked_items):
    policy = create_policy(ignore_masked_items=ignore_masked_items)
    observations, masks = sample_inputs(seed, row_count, item_count)
    order = np.random.default_rng(seed).permutation(item_count)
    probabilities, values = evaluate_policy(policy, observations, masks)
    permuted = evaluate_policy(policy, observations | {"items": observations["items"][:, order]}, masks[:, order])
    th.testing.assert_close(permuted, (probabilities[:, order], values))
    assert ((probabilities > 0).numpy() == masks).all()


@pytest.mark.parametrize("ignore_masked_items", [False, True])
def test_ignoring_masked_items_equals_removing_them(ignore_masked_items):
    policy = create_policy(ignore_masked_items=ignore_masked_items)
    observations, masks = sample_inputs(0, 300, 6)  # several blocks of rows
    probabilities, _ = evaluate_policy(policy, observations, masks)
    errors = []
    for row in range(0, 300, 23):
        single = {key: leaf[[row]] for key, leaf in observations.items()}
        expected, _ = evaluate_policy(policy, single | {"items": single["items"][:, masks[row]]}, None)
        errors.append((probabilities[row, masks[row]] - expected[0]).abs().max().item())
    assert (max(errors) < 1e-5) == ignore_masked_items


class LargestItemEnv(gym.Env):
    """Selecting an item earns its first feature, which is observed in the given units."""

    def __init__(self, item_count=4, scale=1.0, offset=0.0):
        self.observation_space = spaces.Box(-np.inf, np.inf, (item_count, 2))
        self.action_space, self.scale, self.offset = spaces.Discrete(item_count), scale, offset

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.items = self.np_random.random(self.observation_space.shape)
        return np.float32(self.items * self.scale + self.offset), {}

    def step(self, action):
        return np.float32(self.items), self.items[action, 0], True, False, {}


def test_defaults_learn_in_raw_units_and_transfer_to_more_items(algorithm):
    env = make_vec_env(LargestItemEnv, 16, env_kwargs={"scale": 1000.0, "offset": 5000.0})
    model = algorithm("SetPolicy", env, n_steps=4, seed=0).learn(640)
    items = np.random.default_rng(0).random((100, 9, 2))
    actions, _ = model.predict(1000 * items + 5000, deterministic=True)
    assert items[np.arange(100), actions, 0].mean() > 0.85  # 0.5 at random, and 0.9 at best


def test_statistics_are_pooled_over_items():
    model = Reinforce("SetPolicy", create_masked_env(5), n_episodes=4, policy_kwargs=SMALL_NETWORK, seed=0).learn(1)
    observations, statistics = model.rollout_buffer.batch.observations, model.training_state.scaling.statistics
    expected = [*observations["budget"].std(axis=0), *observations["items"].std(axis=(0, 1))]
    np.testing.assert_allclose(np.sqrt(statistics.variance), expected, rtol=1e-5)


def test_sampled_actions_follow_the_distribution():
    model = Reinforce("SetPolicy", create_masked_env(4), policy_kwargs=SMALL_NETWORK, seed=0)
    observations, _ = sample_inputs(1, 1, 4)
    masks = np.array([[True, False, True, True]])
    expected, _ = evaluate_policy(
        randomize_head(model.policy), observations | {"mode": observations["mode"] - 1}, masks
    )
    batch = {key: leaf.repeat(4000, axis=0) for key, leaf in observations.items()}
    actions, _ = model.predict(batch, action_masks=masks.repeat(4000, axis=0))
    np.testing.assert_allclose(np.bincount(actions, minlength=4) / 4000, expected[0].detach(), atol=0.03)


@pytest.mark.parametrize("method", ["load", "set_env"])
def test_training_continues_on_another_item_count(algorithm, method, tmp_path):
    policy_kwargs = SMALL_NETWORK | {"ignore_masked_items": True}
    model = algorithm("SetPolicy", create_masked_env(4), n_steps=6, policy_kwargs=policy_kwargs, seed=0).learn(12)
    parameters = get_parameter_vector(model)
    if method == "load":
        model.save(tmp_path / "model")
        model = algorithm.load(tmp_path / "model", create_masked_env(7))
    else:
        model.set_env(create_masked_env(7))
    np.testing.assert_array_equal(get_parameter_vector(model), parameters)
    model.learn(12, reset_num_timesteps=False)
    assert model.rollout_buffer.batch.observations["items"].shape[1:] == (7, 3)
    assert not np.array_equal(get_parameter_vector(model), parameters)
    with pytest.raises(ValueError, match="only in the number of items"):
        model.set_env(create_masked_env(7, feature_count=2))


def test_saved_policy_loads_in_a2c_and_by_itself(tmp_path):
    model = Reinforce("SetPolicy", LargestItemEnv(), policy_kwargs=SMALL_NETWORK, seed=0)
    randomize_head(model.policy).save(tmp_path / "policy")
    model.save(tmp_path / "model")
    items = np.random.default_rng(0).random((20, 4, 2), np.float32)
    for loaded in (A2C.load(tmp_path / "model", device="cpu"), SetPolicy.load(tmp_path / "policy")):
        actions, _ = loaded.predict(items, deterministic=True)
        np.testing.assert_array_equal(actions, model.predict(items, deterministic=True)[0])


def test_onnx_file_accepts_any_item_count(tmp_path):
    policy_kwargs = SMALL_NETWORK | {"ignore_masked_items": True}
    model = Reinforce("SetPolicy", create_masked_env(4), policy_kwargs=policy_kwargs, seed=0)
    randomize_head(model.policy)
    session = onnxruntime.InferenceSession(model.export_onnx(tmp_path / "agent"))
    for row_count, item_count in itertools.product([1, 20], [1, 4, 9]):
        observations, masks = sample_inputs(0, row_count, item_count)
        inputs = {f"observation/{key}": leaf for key, leaf in observations.items()} | {"action_masks": masks}
        expected, _ = model.predict(observations, deterministic=True, action_masks=masks)
        np.testing.assert_array_equal(session.run(None, inputs)[0], expected)


@pytest.mark.filterwarnings("error::UserWarning")
def test_variance_tool_and_natural_gradient_accept_set_policy():
    policy_kwargs = SMALL_NETWORK | {"ignore_masked_items": True}
    model = Reinforce("SetPolicy", create_masked_env(4), natural_gradient=True, policy_kwargs=policy_kwargs, seed=0)
    model.learn(40, log_interval=None)
    assert model.logger.name_to_value["train/kl_divergence"] > 0
    report = measure_variance(model, n_episodes=20, n_fit_episodes=4, batch_episodes=2, gae_lambdas=())
    assert 0 < report["leave_one_out"].variance.value < np.inf


@pytest.mark.parametrize(
    ("env", "policy_kwargs", "message"),
    [
        (StepCounterEnv(), {}, r"requires a Box observation of shape \(item_count, feature_count\)"),
        (ActionValidatingEnv(create_spaces(4)[0], spaces.Discrete(5)), {}, r"Discrete\(item_count\); got"),
        (ActionValidatingEnv(spaces.Dict(rows=spaces.Box(0, 1, (4, 2))), spaces.Discrete(4)), {}, "entry 'items'"),
        (LargestItemEnv(), {"n_heads": 5}, "embedding_dim=32 must be a multiple of n_heads=5"),
    ],
)
def test_unsupported_spaces_and_arguments_are_rejected(env, policy_kwargs, message):
    with pytest.raises(ValueError, match=message):
        Reinforce("SetPolicy", env, policy_kwargs=policy_kwargs)


def test_predict_rejects_mask_of_another_item_count():
    model = Reinforce("SetPolicy", LargestItemEnv(4), policy_kwargs=SMALL_NETWORK)
    with pytest.raises(ValueError, match=r"Discrete\(6\) has 6 flags"):
        model.predict(np.zeros((6, 2)), action_masks=np.ones(4, dtype=bool))
