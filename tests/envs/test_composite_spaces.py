"""Dict and Tuple actions, and Tuple and nested Dict observations, through every interface that takes an env."""

import copy
import itertools
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from helpers import EXACT_GRADIENT_KWARGS, StepCounterEnv, get_parameter_vector
from hypothesis import given, settings
from hypothesis import strategies as st
from sb3_contrib.common.maskable.evaluation import evaluate_policy as evaluate_with_masks
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from stable_baselines3 import A2C
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import VecNormalize
from stable_baselines3.common.vec_env.subproc_vec_env import _stack_obs

from sb3_pg import ActorCritic, FlatDictObservation, Reinforce
from sb3_pg.analysis import measure_variance
from sb3_pg.cli import main
from sb3_pg.envs.composite.paths import index_by_path
from sb3_pg.envs.spaces import get_category_counts
from sb3_pg.policies.actors import NumpyActor, TorchActor
from sb3_pg.policies.recurrent import create_network

BOX = spaces.Box(-1, 1, (2,))
# The keys are not sorted, and discrete parts come both before and after a continuous one.
MIXED = spaces.Dict(
    tool=spaces.Discrete(3, start=1), arm=spaces.Tuple([spaces.Box(100, 300, (2,)), spaces.MultiBinary(2)])
)
MIXED_TUPLE = spaces.Tuple([spaces.Discrete(2), BOX])
TUPLE = spaces.Tuple([spaces.Discrete(3, start=-1), BOX])
NESTED = spaces.Dict(robot=spaces.Dict(joints=BOX, pair=spaces.Tuple([BOX, BOX])), mode=spaces.Discrete(2))
SMALL = {"n_steps": 6, "policy_kwargs": {"net_arch": [4]}, "seed": 0}


def map_structure(function, space, path=""):
    if isinstance(space, spaces.Dict):
        return {key: map_structure(function, member, f"{path}/{key}") for key, member in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map_structure(function, member, f"{path}/{index}") for index, member in enumerate(space))
    return function(path[1:])


class CompositeEnv(StepCounterEnv):
    """Samples its observations and masks, and raises on an illegal action.

    :param mask_format: None, "flat", or "structured" for the structure of the action space
    """

    def __init__(self, observation_space=NESTED, action_space=MIXED, mask_format=None):
        super().__init__((2, 3), terminates=False, truncates=True)
        self.observation_space, self.action_space = copy.deepcopy((observation_space, action_space))
        self.parts, self.mask_format = index_by_path(action_space), mask_format
        if mask_format:
            self.action_masks = self.format_masks

    def format_masks(self):
        flags = {path: np.concatenate(masks) for path, masks in self.masks.items() if masks}
        if self.mask_format == "flat":
            return np.concatenate(list(flags.values()))
        return map_structure(flags.get, self.action_space)

    def get_observation(self):
        rng = self.np_random
        self.masks = {
            path: [(rng.random(n) < 0.3) | (np.arange(n) == rng.integers(n)) for n in get_category_counts(part)]
            for path, part in self.parts.items()
        }
        self.observation_space.seed(int(rng.integers(2**31)))
        return self.observation_space.sample()

    def compute_reward(self, action):
        return float(sum(np.sum(leaf) for leaf in index_by_path(action, self.parts).values()))

    def validate_action(self, action):
        assert self.action_space.contains(action), action
        for path, leaf in index_by_path(action, self.parts).items():
            assert leaf.dtype == self.parts[path].dtype
            if self.mask_format and self.masks[path]:
                choices = np.ravel(leaf - getattr(self.parts[path], "start", 0))
                assert all(mask[choice] for mask, choice in zip(self.masks[path], choices, strict=True))

    def step(self, action):
        self.validate_action(action)
        return super().step(action)


def create_composites(leaves):
    def extend(children):
        members = st.lists(children, min_size=1, max_size=3)
        return members.map(spaces.Tuple) | members.map(lambda each: spaces.Dict(list(zip("cab", each, strict=False))))

    return extend(st.recursive(leaves, extend, max_leaves=2))


observation_leaves = [
    spaces.Discrete(3, start=-1),
    spaces.MultiDiscrete([2, 3], start=[1, -4]),
    spaces.MultiBinary(2),
    spaces.Box(2, 5, (2, 2), np.float64),
    spaces.Box(-3, 0, (1,), np.int32),
]
action_leaves = [*observation_leaves, spaces.MultiDiscrete([[2, 3], [1, 2]]), spaces.MultiBinary((2, 1)), BOX]


@settings(max_examples=25)
@given(
    create_composites(st.sampled_from(observation_leaves)),
    create_composites(st.sampled_from(action_leaves)),
    st.sampled_from([None, "flat", "structured"]),
    st.sampled_from([Reinforce, ActorCritic]),
    st.sampled_from([th.nn.Tanh, th.nn.ELU]),
    st.booleans(),
)
def test_composite_actions_are_always_legal(
    observation_space, action_space, mask_format, algorithm, activation, natural_gradient
):
    mask_format = mask_format if get_category_counts(action_space) else None
    env = CompositeEnv(observation_space, action_space, mask_format)
    arguments = SMALL | {"policy_kwargs": {"net_arch": [4], "activation_fn": activation}, "cg_max_steps": 1}
    model = algorithm("MultiInputPolicy", env, natural_gradient=natural_gradient, **arguments).learn(1)
    assert model.action_space == action_space
    for deterministic in (False, True):
        observation, _ = env.reset()
        masks = env.action_masks() if mask_format else None
        env.validate_action(model.predict(observation, deterministic=deterministic, action_masks=masks)[0])


def create_vector_env(mode, *arguments):
    return SyncVectorEnv([partial(CompositeEnv, *arguments)] * 2, autoreset_mode=mode)


@pytest.mark.parametrize(
    ("observation_space", "action_space", "mask_format"), [(NESTED, MIXED, "structured"), (TUPLE, MIXED_TUPLE, "flat")]
)
def test_all_vector_envs_give_the_same_update(observation_space, action_space, mask_format):
    arguments = observation_space, action_space, mask_format
    create_env = partial(CompositeEnv, *arguments)
    envs = [make_vec_env(create_env, 2, wrapper_class=FlatDictObservation)]
    envs += [create_vector_env(mode, *arguments) for mode in AutoresetMode]
    envs += [make_vec_env(create_env, 2)] if observation_space is TUPLE else []
    expected, *others = (ActorCritic("MultiInputPolicy", env, 0.01, **SMALL).learn(24) for env in envs)
    assert expected.policy.action_net.weight.any()
    for model in others:
        np.testing.assert_array_equal(get_parameter_vector(model), get_parameter_vector(expected))


def create_random_model(env, **arguments):
    model = ActorCritic("MultiInputPolicy", env, **SMALL | arguments)
    for parameter in model.policy.parameters():
        parameter.data += 0.7 * th.randn_like(parameter)
    return model


def assert_same_action(actual, expected):
    actual, expected = (index_by_path(action, index_by_path(MIXED)) for action in (actual, expected))
    assert actual.keys() == expected.keys()
    for path in expected:
        np.testing.assert_allclose(actual[path], expected[path], rtol=1e-5)


def test_batched_prediction_matches_single_predictions():
    vector_env = create_vector_env(AutoresetMode.NEXT_STEP, NESTED, MIXED, "structured")
    model, (batch, _) = create_random_model(vector_env), vector_env.reset(seed=0)
    rows, masks = list(gym.vector.utils.iterate(vector_env.observation_space, batch)), vector_env.call("action_masks")
    expected = [model.predict(row, None, None, True, mask)[0] for row, mask in zip(rows, masks, strict=True)]
    # Gymnasium's batch, a list of observations, and what SubprocVecEnv returns.
    for observations in (batch, rows, _stack_obs(rows, NESTED)):
        actions, _ = model.predict(observations, deterministic=True, action_masks=masks)
        for actual, single in zip(actions, expected, strict=True):
            assert_same_action(actual, single)
    assert vector_env.action_space.contains({key: actions[key] for key in MIXED})
    vector_env.step(actions)  # each sub-env validates its action


def test_evaluation_tools_accept_composite_spaces(tmp_path):
    create_env = partial(CompositeEnv, TUPLE, MIXED)
    callback = EvalCallback(make_vec_env(create_env, 2), eval_freq=6, best_model_save_path=tmp_path, verbose=0)
    with pytest.warns(UserWarning, match="not of the same type"):
        model = ActorCritic("MultiInputPolicy", make_vec_env(create_env), **SMALL).learn(6, callback)
    assert callback.best_mean_reward > 2 * 2 * 100
    assert evaluate_policy(model, create_env(), 2, return_episode_rewards=True, warn=False)[1] == [2, 3]
    masked_env = model.wrap_env(CompositeEnv(TUPLE, MIXED, "structured"))
    assert evaluate_with_masks(model, masked_env, 2, return_episode_rewards=True)[1] == [2, 3]


@pytest.mark.parametrize("policy", ["MultiInputPolicy", "MultiInputLstmPolicy"])
def test_composite_agent_is_saved_and_continued(policy, tmp_path):
    def create_env():
        return VecNormalize(Reinforce.wrap_env(CompositeEnv()), norm_obs_keys=["robot/joints"])

    policy_kwargs = {"net_arch": [4]} | ({"lstm_hidden_size": 4} if "Lstm" in policy else {})
    model = ActorCritic(policy, create_env(), **SMALL | {"policy_kwargs": policy_kwargs}).learn(12)
    model.save(tmp_path / "agent")
    observation = CompositeEnv().reset(seed=0)[0]
    loaded = ActorCritic.load(tmp_path / "agent")
    assert_same_action(*(each.predict(observation, deterministic=True)[0] for each in (loaded, model)))
    continued = ActorCritic.load(tmp_path / "agent", create_env()).learn(6, reset_num_timesteps=False)
    assert not np.array_equal(get_parameter_vector(continued), get_parameter_vector(model))


def test_stock_sb3_loads_agent_with_nested_observations(tmp_path):
    env = CompositeEnv(NESTED, spaces.Discrete(5))
    model = create_random_model(env)
    model.save(tmp_path / "agent")
    sb3_model, flat_env = A2C.load(tmp_path / "agent"), FlatDictObservation(env)
    for seed in range(5):
        expected, _ = model.predict(env.reset(seed=seed)[0], deterministic=True)
        assert sb3_model.predict(flat_env.reset(seed=seed)[0], deterministic=True)[0] == expected


def test_set_env_follows_keys_and_not_their_order():
    model = Reinforce("MlpPolicy", CompositeEnv(BOX, spaces.Dict(a=BOX, b=spaces.Box(5, 6, (2,)))), **SMALL)
    model.set_env(CompositeEnv(BOX, spaces.Dict(b=spaces.Box(5, 6, (2,)), a=BOX)))
    actions = model.learn(1).rollout_buffer.batch.actions
    assert model.ep_info_buffer[0]["r"] == pytest.approx(actions[:2].clip([-1, -1, 5, 5], [1, 1, 6, 6]).sum())


def test_mixed_samples_follow_the_distribution_in_both_actors():
    model = create_random_model(CompositeEnv(spaces.Dict(x=BOX), MIXED))
    observations = {"x": np.tile(np.float32([0.3, -0.8]), (8000, 1))}
    masks = np.tile([True, False, True, True, True, False, True], (8000, 1))
    with th.no_grad():
        gaussian, *categoricals = create_network(model.policy).get_distribution(observations, masks).distributions
    rng = np.random.default_rng(0)
    for actor in (
        NumpyActor(model.policy, rng, training=True),
        TorchActor(create_network(model.policy), rng, training=True),
    ):
        samples, _ = actor.sample_actions(observations, masks)
        scores = (samples[:, :2] - gaussian.mean.numpy()) / gaussian.stddev.numpy()
        np.testing.assert_allclose([scores.mean(0), scores.std(0)], [[0, 0], [1, 1]], atol=0.04)
        for choices, categorical in zip(samples[:, 2:].T, categoricals, strict=True):
            frequencies = np.bincount(choices.astype(int), minlength=categorical.probs.shape[1]) / len(choices)
            np.testing.assert_allclose(frequencies, categorical.probs[0], atol=0.02)
        assert set(samples[:, 2]) == {0, 2}


def test_new_policy_fills_the_bounds_of_its_continuous_parts():
    policy = Reinforce("MlpPolicy", CompositeEnv(BOX, MIXED)).policy
    gaussian, categorical, *_ = policy.get_distribution(th.ones(1, 2)).distributions
    np.testing.assert_allclose(th.cat([gaussian.mean, gaussian.stddev]).detach(), [[200, 200], [60, 60]], rtol=1e-5)
    np.testing.assert_allclose(categorical.probs.detach(), [[1 / 3] * 3], rtol=1e-5)


def test_entropy_bonus_changes_only_the_discrete_parts():
    arguments = EXACT_GRADIENT_KWARGS | {"learning_rate": 1e-6}
    without_bonus, with_bonus = (
        create_random_model(CompositeEnv(), ent_coef=ent_coef, **arguments).learn(1).policy for ent_coef in (0.0, 1e4)
    )
    assert th.equal(with_bonus.log_std, without_bonus.log_std)
    assert not th.equal(with_bonus.action_net.bias[2:], without_bonus.action_net.bias[2:])


class MixedMdp(gym.Env):
    """Two steps at most. Choice 0 ends the episode, and the reward depends on the choice and the amount jointly."""

    observation_space = spaces.Discrete(3)
    masks = np.array([[True, False, True], [True, True, False], [True, True, True]])

    def __init__(self, low, high):
        self.action_space = spaces.Dict(choice=spaces.Discrete(3), amount=spaces.Box(low, high, (1,)))

    def action_masks(self):
        return self.masks[self.t]

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return 0, {}

    def step(self, action):
        reward = compute_mixed_reward(self.t, action["choice"], float(action["amount"][0]))
        self.t += 1
        return self.t, reward, action["choice"] == 0 or self.t == 2, False, {}


def compute_mixed_reward(t, choice, amount):
    return (1 + t) * (choice - 0.5) * amount + 0.7 * choice


def compute_exact_mixed_objective(policy, low, high):
    """The expected return in closed form. The reward is linear in the amount, so it needs only E[clip(amount)]."""
    outputs, std = (policy.action_net.weight.T + policy.action_net.bias).double(), policy.log_std.exp().double()
    normal = th.distributions.Normal(0.0, 1.0)

    def compute_expected_excess(bound):
        z = (outputs[:, 0] - bound) / std
        return std * (z * normal.cdf(z) + normal.log_prob(z).exp())

    amounts = low + compute_expected_excess(low) - compute_expected_excess(high)
    probabilities = outputs[:, 1:].masked_fill(~th.as_tensor(MixedMdp.masks), -th.inf).softmax(1)
    rewards = [sum(probabilities[t, k] * compute_mixed_reward(t, k, amounts[t]) for k in range(3)) for t in range(2)]
    return rewards[0] + (1 - probabilities[0, 0]) * rewards[1]


def enumerate_amounts(mean, std, low, high):
    """Pairs of a sample and its weight, by Gaussian quadrature, which is exact up to 1e-5 for these integrands."""
    normal = th.distributions.Normal(mean, std)
    if high > 100:
        nodes, weights = np.polynomial.hermite_e.hermegauss(2)
        return list(zip(mean + std * nodes, weights / weights.sum(), strict=True))
    nodes, weights = np.polynomial.legendre.leggauss(3)
    nodes = low + (high - low) * (nodes + 1) / 2
    weights = weights * (high - low) / 2 * normal.log_prob(th.as_tensor(nodes)).exp().numpy()
    lower_tail, upper_tail = normal.cdf(th.tensor(low)).item(), 1 - normal.cdf(th.tensor(high)).item()
    return [(low - 1, lower_tail), *zip(nodes, weights, strict=True), (high + 1, upper_tail)]


@pytest.mark.parametrize(("low", "high", "rescale_action"), [(-1e3, 1e3, False), (0.0, 1.0, True)])
def test_expected_update_equals_gradient_for_mixed_actions(low, high, rescale_action, monkeypatch):
    """Enumerates the choices, and integrates over the amounts. With ``rescale_action``, most amounts are clipped."""
    arguments = EXACT_GRADIENT_KWARGS | {"n_episodes": 1, "gamma": 1.0, "baseline": "none"}
    model = Reinforce("MlpPolicy", MixedMdp(low, high), rescale_action=rescale_action, **arguments)
    model.set_logger(Logger(None, []))
    policy, parameters = model.policy, [*model.policy.action_net.parameters(), model.policy.log_std]
    weight = th.tensor([[0.2, 0.7, 0], [0.1, 0.4, 0], [0.6, -0.2, 0], [0.9, 0.3, 0]])
    initial_state = policy.state_dict() | {"action_net.weight": weight, "action_net.bias": th.zeros(4)}
    initial_state = copy.deepcopy(initial_state | {"log_std": th.tensor([0.2])})
    policy.load_state_dict(initial_state)
    gradients = th.autograd.grad(compute_exact_mixed_objective(policy, low, high), parameters)
    if rescale_action:  # SGD in standard units moves the mean by half_range² times its gradient
        gradients[0][0] *= ((high - low) / 2) ** 2
        gradients[1][0] *= ((high - low) / 2) ** 2
    initial_vector = th.nn.utils.parameters_to_vector(parameters).detach()

    probabilities = weight[1:].T.masked_fill(~th.as_tensor(MixedMdp.masks), -th.inf).softmax(1).numpy()
    steps = [
        [
            ((amount, choice), amount_weight * probabilities[t, choice])
            for amount, amount_weight in enumerate_amounts(weight[0, t].item(), np.exp(0.2), low, high)
            for choice in np.flatnonzero(MixedMdp.masks[t])
        ]
        for t in range(2)
    ]
    episodes = [[step] for step in steps[0] if step[0][1] == 0]
    episodes += itertools.product([step for step in steps[0] if step[0][1]], steps[1])
    expected_update = total_probability = 0.0
    for episode in episodes:
        samples = iter([np.float32([sample]) for sample, _ in episode])
        monkeypatch.setattr(NumpyActor, "sample_actions", lambda *_, samples=samples: (next(samples), None))
        policy.load_state_dict(initial_state)
        model.learn(1)
        probability = np.prod([step_probability for _, step_probability in episode])
        expected_update += probability * (th.nn.utils.parameters_to_vector(parameters).detach() - initial_vector)
        total_probability += probability
    assert total_probability == pytest.approx(1, abs=1e-5)
    np.testing.assert_allclose(expected_update, th.cat([each.flatten() for each in gradients]), atol=2e-5)


class SortingEnv(gym.Env):
    """One step. The best bin is the parcel's kind, and the best force is 100 + 2 · its mass."""

    observation_space = spaces.Tuple([spaces.Discrete(3), spaces.Dict(mass=spaces.Box(0, 100, (1,)))])
    action_space = spaces.Dict(bin=spaces.Discrete(3, start=1), force=spaces.Box(0, 400, (1,)))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = int(self.np_random.integers(3)), {"mass": self.np_random.uniform(0, 100, 1).astype(np.float32)}
        return self.state, {}

    def compute_best_action(self):
        return {"bin": self.state[0] + 1, "force": 100 + 2 * self.state[1]["mass"]}

    def step(self, action):
        best = self.compute_best_action()
        reward = float(action["bin"] == best["bin"]) - abs(action["force"][0] - best["force"][0]) / 100
        return self.state, float(reward), True, False, {}


def compute_mean_return(model):
    env = model.wrap_env(SortingEnv())
    env.seed(0)
    return evaluate_policy(model, env, 50)[0]


@pytest.mark.parametrize(("algorithm", "arguments"), [(Reinforce, {}), (ActorCritic, {"natural_gradient": False})])
def test_algorithm_learns_mixed_actions(algorithm, arguments):
    model = algorithm("MultiInputPolicy", SortingEnv(), n_steps=128, seed=0, **arguments)
    assert compute_mean_return(model) < 0.1
    assert compute_mean_return(model.learn(3000)) > 0.75
    assert isinstance(model._collector._actor, NumpyActor)


def test_pretrain_takes_steps_or_stacked_leaves():
    env = SortingEnv()
    observations, actions = zip(*[(env.reset(seed=i)[0], env.compute_best_action()) for i in range(64)], strict=True)
    stacked = [
        gym.vector.utils.concatenate(space, steps, gym.vector.utils.create_empty_array(space, 64))
        for space, steps in ((env.observation_space, observations), (env.action_space, actions))
    ]
    first, second = (
        Reinforce("MultiInputPolicy", env, seed=0).pretrain(*data, n_epochs=60, learning_rate=0.005)
        for data in ((observations, list(actions)), stacked)
    )
    np.testing.assert_array_equal(get_parameter_vector(first), get_parameter_vector(second))
    assert compute_mean_return(first) > 0.9
    legal_bins = np.eye(3, dtype=bool)[stacked[1]["bin"] - 1]
    first.pretrain(*stacked, action_masks={"bin": legal_bins}, n_epochs=1)
    with pytest.raises(ValueError, match=r"actions\[0\] is not legal"):
        first.pretrain(*stacked, action_masks=~legal_bins)
    with pytest.raises(ValueError, match=r"actions\['force'\]\[0\] = \[.*\] is not in"):
        first.pretrain(observations, stacked[1] | {"force": stacked[1]["force"] + 400})


def test_variance_tool_measures_mixed_actions():
    model = Reinforce("MultiInputPolicy", CompositeEnv(mask_format="flat"), **SMALL).learn(1)
    report = measure_variance(model, n_episodes=32, n_fit_episodes=16, seed=0)
    # Rewards are about 400 whatever the action, so a baseline removes most of the variance.
    assert 0 < report["linear"].relative_variance.value < 0.3


@pytest.mark.parametrize("backend", ["dummy", "gymnasium"])
def test_zoo_trains_and_plays_composite_env(backend, tmp_path, monkeypatch, capsys):
    env_id = "Composite-v0"
    spec = gym.envs.registration.EnvSpec(env_id, CompositeEnv, kwargs={"mask_format": "flat"})
    monkeypatch.setitem(gym.registry, env_id, spec)
    flags = ["--algo", "reinforce", "--env", env_id, "-f", str(tmp_path)]
    main(["train", *flags, "-n", "20", "--eval-freq", "10", "--eval-episodes", "1", "--vec-env", backend])
    assert "MultiInputPolicy replaces MlpPolicy" in capsys.readouterr().out
    main(["enjoy", *flags, "-n", "5", "--no-render"])
    assert "Episode Length 3" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("observation_space", "action_space", "policy", "message"),
    [
        (BOX, spaces.Dict(a=spaces.Box(0, np.inf)), "MlpPolicy", "finite bounds"),
        (BOX, spaces.Tuple([BOX, spaces.Text(3)]), "MlpPolicy", "got Text"),
        (BOX, spaces.Dict(a=BOX, b=spaces.Dict()), "MlpPolicy", "non-empty"),
        (BOX, MIXED, MaskableActorCriticPolicy, "supports no Box actions"),
        (TUPLE, MIXED, "MlpPolicy", "MultiInputPolicy"),
        (spaces.Dict({"a/b": BOX, "a": spaces.Dict(b=BOX)}), MIXED, "MultiInputPolicy", "same path, 'a/b'"),
    ],
)
def test_constructor_rejects_unsupported_composite_space(observation_space, action_space, policy, message):
    with pytest.raises(ValueError, match=message):
        Reinforce(policy, CompositeEnv(observation_space, action_space))


@pytest.mark.parametrize(
    ("observation", "masks", "message"),
    [
        ((0, np.zeros(2), 1), None, r"paths \['0', '1'\]"),
        (((0, np.zeros(2)), {}), None, "Unpack it"),
        ((0, np.zeros(2)), {"tools": [True] * 3}, "not discrete parts"),
        ((0, np.zeros(2)), {"tool": [True] * 2}, r"mask of 'tool' must have shape \(1, 3\)"),
        ((0, np.zeros(2)), {"tool": [False] * 3}, "no action is legal"),
    ],
)
def test_predict_rejects_wrong_structure(observation, masks, message):
    with pytest.raises(ValueError, match=message):
        Reinforce("MultiInputPolicy", CompositeEnv(TUPLE, MIXED), **SMALL).predict(observation, action_masks=masks)
