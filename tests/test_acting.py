"""Parity tests for all actors, and tests that NumpyActor never uses stale parameters."""

import copy

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import ActionValidatingEnv, FunctionCallback, StepCounterEnv, get_policy_name
from hypothesis import given
from hypothesis import strategies as st
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_pg import ActorCritic, Reinforce
from sb3_pg.envs.spaces import get_category_counts, map_leaves
from sb3_pg.policies.actors import NumpyActor, TorchActor
from sb3_pg.policies.network import Network

sizes, starts = st.integers(1, 4), st.integers(-2, 2)
discrete = st.builds(spaces.Discrete, sizes, start=starts)
multi_discrete = st.lists(st.tuples(sizes, starts), min_size=1, max_size=3).map(
    lambda pairs: spaces.MultiDiscrete([size for size, _ in pairs], start=[start for _, start in pairs])
)
boxes = st.builds(
    lambda low, shape, dtype: spaces.Box(low, low + 3, shape, dtype),
    starts,
    st.sampled_from([(1,), (3,), (2, 2)]),
    st.sampled_from([np.float32, np.float64, np.int64]),
)
flat_spaces = discrete | multi_discrete | boxes | st.builds(spaces.MultiBinary, sizes)
observation_spaces = flat_spaces | st.builds(lambda b, a: spaces.Dict(b=b, a=a), flat_spaces, flat_spaces)


def randomize_parameters(policy, std=0.7):
    for parameter in policy.parameters():
        th.nn.init.normal_(parameter, std=std)


@pytest.mark.parametrize("activation", [th.nn.Tanh, th.nn.ELU], ids=["numpy", "torch"])
@given(observation_spaces, flat_spaces, st.integers(1, 3), st.booleans(), st.sampled_from([Reinforce, ActorCritic]))
def test_actions_are_always_legal(activation, observation_space, action_space, n_envs, use_masks_or_sde, algorithm):
    is_box = isinstance(action_space, spaces.Box)
    mask_counts = get_category_counts(action_space) if use_masks_or_sde else None
    env = DummyVecEnv([lambda: ActionValidatingEnv(observation_space, action_space, (2, 3), mask_counts)] * n_envs)
    policy_kwargs = {"net_arch": [4], "activation_fn": activation}
    arguments = {"n_steps": 4, "use_sde": is_box and use_masks_or_sde, "policy_kwargs": policy_kwargs, "seed": 0}
    model = algorithm(get_policy_name(observation_space), env, **arguments).learn(20)
    single_env = env.envs[0]
    for deterministic in (False, True):
        observation, _ = single_env.reset()
        masks = single_env.action_masks() if mask_counts else None
        single_env.validate_action(model.predict(observation, deterministic=deterministic, action_masks=masks)[0])


@given(observation_spaces, flat_spaces, st.booleans(), st.sampled_from([th.nn.Tanh, th.nn.ReLU]), st.booleans())
def test_numpy_and_torch_action_distributions_match(
    observation_space, action_space, use_masks_or_sde, activation, squash_or_maskable
):
    mask_counts = get_category_counts(action_space) if use_masks_or_sde else None
    env = ActionValidatingEnv(observation_space, action_space, mask_counts=mask_counts)
    use_sde = use_masks_or_sde and not mask_counts
    policy_kwargs = {"net_arch": [5], "activation_fn": activation} | (
        {"squash_output": squash_or_maskable} if use_sde else {}
    )
    is_maskable = mask_counts and squash_or_maskable and not isinstance(observation_space, spaces.Dict)
    policy = MaskableActorCriticPolicy if is_maskable else get_policy_name(observation_space)
    model = ActorCritic(policy, env, use_sde=use_sde, policy_kwargs=policy_kwargs, seed=0)
    randomize_parameters(model.policy)
    sample_count, predictor = 4000, model._get_predictor()
    observation = predictor.space_converter.to_network(predictor.convert_to_batch(env.reset(seed=0)[0])[0])
    observations = map_leaves(lambda leaf: leaf.repeat(sample_count, axis=0), observation)
    masks = np.tile(env.action_masks(), (sample_count, 1)) if mask_counts else None

    assert NumpyActor.supports_policy(model.policy)
    rng = np.random.default_rng(0)
    actors = NumpyActor(model.policy, rng, training=True), TorchActor(Network(model.policy), rng, training=True)
    for actor in actors if use_sde else ():
        actor.reset_noise(sample_count)
    np.testing.assert_allclose(
        *(actor.sample_actions(observations, masks, deterministic=True)[0] for actor in actors), atol=1e-4
    )
    numpy_actions, torch_actions = (
        actor.sample_actions(observations, masks)[0].reshape(sample_count, -1) for actor in actors
    )
    # Kolmogorov-Smirnov statistic of each component, and of their sum to detect correlated noise.
    for actual, expected in zip(
        [*numpy_actions.T, numpy_actions.sum(1)], [*torch_actions.T, torch_actions.sum(1)], strict=True
    ):
        points = np.quantile(expected, np.linspace(0, 1, 41)) + 1e-4
        assert np.abs((actual[:, None] <= points).mean(0) - (expected[:, None] <= points).mean(0)).max() < 0.05


def replace_parameter(policy):
    policy.action_net.bias = th.nn.Parameter(th.tensor([3.0, -3.0]))


def replace_layer(policy):
    policy.mlp_extractor.policy_net[1] = th.nn.Sigmoid()


def patch_method(policy):
    policy._get_action_dist_from_latent = lambda x: policy.action_dist.proba_distribution(-policy.action_net(x))


@pytest.mark.parametrize(
    "modify_policy",
    [
        randomize_parameters,
        replace_parameter,
        replace_layer,
        patch_method,
        lambda policy: policy.load_from_vector(
            np.random.default_rng(0).normal(size=len(policy.parameters_to_vector()))
        ),
        lambda policy: policy.action_net.register_forward_hook(lambda module, inputs, output: -output),
    ],
)
@pytest.mark.parametrize("use_deepcopy", [False, True])
def test_predict_reflects_policy_modifications(modify_policy, use_deepcopy):
    model = Reinforce("MlpPolicy", StepCounterEnv(), seed=0)
    randomize_parameters(model.policy, 0.3)
    observations = np.random.default_rng(0).normal(size=(200, 2))
    before = model.predict(observations, deterministic=True)[0]
    model = copy.deepcopy(model) if use_deepcopy else model
    modify_policy(model.policy)
    after = model.predict(observations, deterministic=True)[0]
    np.testing.assert_array_equal(after, model.policy.predict(observations, deterministic=True)[0])
    assert not np.array_equal(before, after)


def test_collection_uses_parameters_replaced_by_callback():
    def replace_bias(callback):
        if callback.n_calls == 5:
            callback.model.policy.action_net.bias.data = th.tensor([-30.0, 30.0])

    model = ActorCritic("MlpPolicy", StepCounterEnv(), n_steps=40, seed=0).learn(1, FunctionCallback(replace_bias))
    assert model.rollout_buffer.actions[5:].all()


def test_policy_subclass_overrides_are_called(algorithm):
    calls = set()

    class CallRecordingPolicy(ActorCriticPolicy):
        def forward(self, obs, deterministic=False):
            calls.add("forward")
            return super().forward(obs, deterministic)

        def evaluate_actions(self, obs, actions):
            calls.add("evaluate_actions")
            return super().evaluate_actions(obs, actions)

        def _predict(self, observation, deterministic=False):
            return th.ones(len(observation), dtype=th.long)

    model = algorithm(CallRecordingPolicy, StepCounterEnv(), n_steps=6).learn(1)
    assert calls == {"forward", "evaluate_actions"}
    assert model.predict(np.zeros((50, 2)))[0].all()


def test_policy_without_mlp_extractor_is_trained(algorithm):
    class LinearPolicy(ActorCriticPolicy):
        def _build(self, lr_schedule):
            self.action_net, self.value_net = th.nn.Linear(2, 2), th.nn.Linear(2, 1)
            self.optimizer = th.optim.Adam(self.parameters())

        def get_distribution(self, obs):
            return self._get_action_dist_from_latent(obs)

        def predict_values(self, obs):
            return self.value_net(obs)

        def evaluate_actions(self, obs, actions):
            distribution = self.get_distribution(obs)
            return self.value_net(obs), distribution.log_prob(actions), distribution.entropy()

        def forward(self, obs, deterministic=False):
            actions = self.get_distribution(obs).get_actions(deterministic)
            return actions, *self.evaluate_actions(obs, actions)[:2]

    env = ActionValidatingEnv(spaces.Box(-1, 1, (2,)), spaces.Discrete(2))  # the reward is the action's index
    model = algorithm(LinearPolicy, env, seed=0).learn(300)
    assert model.predict(np.zeros((100, 2), np.float32))[0].mean() > 0.9


@pytest.mark.parametrize("activation", [th.nn.Tanh, th.nn.ELU], ids=["numpy", "torch"])
@pytest.mark.parametrize(
    ("algorithm", "period", "expected_resample_indices"),
    [(ActorCritic, -1, []), (ActorCritic, 4, [4, 8]), (Reinforce, -1, [3, 6])],
)
def test_gsde_noise_is_resampled_at_period_or_episode_end(algorithm, period, expected_resample_indices, activation):
    env = ActionValidatingEnv(spaces.Discrete(1), spaces.Box(-1, 1))
    batch_size_kwargs = {"n_steps": 9} if algorithm is ActorCritic else {"n_episodes": 3}
    model = algorithm(
        "MlpPolicy",
        env,
        use_sde=True,
        sde_sample_freq=period,
        policy_kwargs={"activation_fn": activation},
        **batch_size_kwargs,
    )
    assert (
        np.diff(model.learn(1).rollout_buffer.actions.ravel()).nonzero()[0] + 1
    ).tolist() == expected_resample_indices


@pytest.mark.parametrize(
    ("observation", "message"),
    [(np.zeros(3), "Unexpected observation shape"), (np.array([0, np.nan]), "NaN"), ((np.zeros(2), {}), "Unpack")],
)
def test_predict_rejects_invalid_observation(observation, message):
    with pytest.raises(ValueError, match=message):
        Reinforce("MlpPolicy", StepCounterEnv()).predict(observation)


def test_default_mlp_uses_cpu_unless_device_is_set(monkeypatch):
    monkeypatch.setattr("stable_baselines3.common.base_class.get_device", lambda device: th.device("meta"))
    monkeypatch.setattr("sb3_pg.steps.scaling.Scaling._compute_checksum", lambda _: 0)  # meta tensors have no data
    assert Reinforce("MlpPolicy", StepCounterEnv()).device.type == "cpu"
    assert (
        Reinforce("MlpPolicy", StepCounterEnv(), device="meta", normalize_observation=False).policy.device.type
        == "meta"
    )
    assert (
        Reinforce(
            "MlpPolicy", StepCounterEnv(), policy_kwargs={"activation_fn": th.nn.ELU}, normalize_observation=False
        ).policy.device.type
        == "meta"
    )


@pytest.mark.parametrize("activation", [th.nn.Tanh, th.nn.ELU])
def test_gsde_predict_uses_independent_noise(activation):
    def train_model(on_step):
        policy_kwargs = {"activation_fn": activation, "log_std_init": -3}  # no sample is clipped
        arguments = {"use_sde": True, "n_steps": 4, "seed": 0, "policy_kwargs": policy_kwargs}
        return ActorCritic("MlpPolicy", "Pendulum-v1", **arguments).learn(8, FunctionCallback(on_step))

    actions = []
    model = train_model(lambda callback: actions.append(callback.model.predict(np.full(3, 0.05))[0].item()))
    assert len(set(actions)) == 8
    np.testing.assert_array_equal(model.rollout_buffer.actions, train_model(None).rollout_buffer.actions)
