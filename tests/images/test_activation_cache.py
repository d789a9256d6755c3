import copy

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import ActionValidatingEnv, FunctionCallback, get_parameter_vector
from stable_baselines3.common.env_util import make_vec_env

from sb3_pg import ActorCritic
from sb3_pg.policies.actors import CnnActor
from sb3_pg.policies.images.activation_cache import ActivationCache

GRID, FRAME = spaces.Box(0, 1, (5, 6, 2), bool), spaces.Box(0, 255, (36, 36, 3), np.uint8)
DICT = spaces.Dict(a=spaces.Box(0, 255, (5, 5, 3), np.uint8), b=spaces.Discrete(3), c=FRAME, d=spaces.Box(1, 3, (2,)))


def create_model(algorithm, observation_space=GRID, action_space=None, mask_counts=None, **policy_kwargs):
    lengths = iter([(3, 2), (4,)])
    env = make_vec_env(
        lambda: ActionValidatingEnv(observation_space, action_space or spaces.Discrete(3), next(lengths), mask_counts),
        2,
    )
    policy = "MultiInputPolicy" if observation_space is DICT else "CnnPolicy"
    policy_kwargs |= {"optimizer_class": th.optim.SGD}
    return algorithm(policy, env, 0.05, n_steps=4, ent_coef=0.1, seed=0, device="cpu", policy_kwargs=policy_kwargs)


def assert_cache_changes_nothing(monkeypatch, create, callback=None):
    actual = get_parameter_vector(create().learn(16, callback))
    monkeypatch.setattr(ActivationCache, "count_valid_rows", lambda *_: 0)
    np.testing.assert_allclose(actual, get_parameter_vector(create().learn(16, callback)), atol=1e-5)


@pytest.mark.parametrize(
    "arguments",
    [
        {"mask_counts": (3,)},
        {"observation_space": FRAME, "action_space": spaces.Box(0, 4, (2,))},
        {"observation_space": DICT},
        {"share_features_extractor": False, "net_arch": [4]},
    ],
)
def test_update_equals_update_without_cache(algorithm, arguments, monkeypatch):
    assert_cache_changes_nothing(monkeypatch, lambda: create_model(algorithm, **arguments))


def test_steps_beyond_memory_limit_are_recomputed(monkeypatch):
    monkeypatch.setattr("sb3_pg.policies.images.activation_cache._MAX_CPU_BYTES", 13_000)
    monkeypatch.setattr("sb3_pg.estimators.batch._MAX_CHUNK_SIZE", 2)
    model = create_model(ActorCritic).learn(1)
    assert model._network.activation_cache._row_count == 4
    assert_cache_changes_nothing(monkeypatch, lambda: create_model(ActorCritic))


@pytest.mark.parametrize(
    "edit",
    [
        lambda model: np.invert(model.rollout_buffer.observations[-1], out=model.rollout_buffer.observations[-1]),
        lambda model: model.policy.features_extractor.cnn[1].weight.data.mul_(2),
        lambda model: model.policy.features_extractor.cnn.register_forward_hook(lambda _, inputs, output: 2 * output),
    ],
)
def test_callback_edits_invalidate_cache(edit, monkeypatch):
    callback = FunctionCallback(on_rollout_end=lambda callback: edit(callback.model))
    assert_cache_changes_nothing(monkeypatch, lambda: create_model(ActorCritic), callback)


def test_extractor_runs_once_for_each_frame(monkeypatch):
    model, frame_counts, convolve = create_model(ActorCritic).learn(1), [], th.nn.functional.conv2d
    monkeypatch.setattr(
        "torch.nn.functional.conv2d", lambda x, *args: frame_counts.append(len(x)) or convolve(x, *args)
    )
    model.learn(16, FunctionCallback(on_rollout_end=lambda _: frame_counts.append("end")))
    truncation_count = len(model.rollout_buffer.batch.rollout.terminal_observations)
    assert frame_counts[-6:] == [2, 2, 2, 2, 2 + truncation_count, "end"]  # four steps, then the bootstrap values


@pytest.mark.parametrize("observation_space", [GRID, FRAME])
def test_update_reads_device_values_only_for_its_guards(algorithm, observation_space):
    """On a GPU, each of these reads waits for all queued work."""
    reads = []

    class ReadRecorder(th.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            name, kwargs = function.__name__, kwargs or {}
            if name in ("cpu", "item", "tolist", "equal", "__bool__", "__float__") or kwargs.get("force"):
                reads.append(name)
            return function(*args, **kwargs)

    env = ActionValidatingEnv(observation_space, spaces.Discrete(3))
    model = algorithm("CnnPolicy", env, n_steps=8, seed=0, device="cpu").learn(32)
    _, callback = model._setup_learn(8)
    model.collect_rollouts(model.env, callback, model.rollout_buffer, 8)
    with ReadRecorder():
        model.train()
    # The cache is current, the gradient is finite, and the parameters are finite.
    assert reads == ["equal", "tolist", "__bool__"]


def test_cnn_actor_matches_stock_policy():
    model = create_model(ActorCritic, DICT, spaces.Box(-9, 9, (2,))).learn(1)
    observation = DICT.sample()
    assert CnnActor.supports_policy(model.policy)
    for predicting_model in (model, copy.copy(model)):
        actual, _ = predicting_model.predict(observation, deterministic=True)
        np.testing.assert_allclose(actual, model.policy.predict(observation, deterministic=True)[0], atol=1e-5)
    model.policy.features_extractor.register_forward_hook(lambda _, inputs, output: 2 * output)
    actual, _ = model.predict(observation, deterministic=True)
    np.testing.assert_allclose(actual, model.policy.predict(observation, deterministic=True)[0], atol=1e-5)
