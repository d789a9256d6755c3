"""Recurrent policies with the rest of the package, and with sb3-contrib."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import ActionValidatingEnv, get_parameter_vector
from sb3_contrib import RecurrentPPO
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_pg import ActorCritic, Reinforce
from sb3_pg.analysis import measure_variance
from sb3_pg.analysis.gradients import sum_weighted_gradients
from sb3_pg.policies.recurrent import create_network

BOX, IMAGE = spaces.Box(-1, 1, (3,)), spaces.Box(0, 255, (36, 36, 1), np.uint8)
SMALL = {"lstm_hidden_size": 8, "net_arch": [8]}


class RecallEnv(gym.Env):
    """The last of three actions earns 1 if it names the sign that only the first observation shows."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, scale=1.0, offset=0.0):
        self.scale, self.offset = scale, offset

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.t = self.np_random.integers(2), 0
        return np.float32([self.offset + self.scale * (2 * self.cue - 1)]), {}

    def step(self, action):
        self.t += 1
        return np.float32([self.offset]), float(self.t == 3 and action == self.cue), self.t == 3, False, {}


def evaluate_model(model, **env_kwargs):
    return evaluate_policy(model, make_vec_env(RecallEnv, 4, seed=0, env_kwargs=env_kwargs), 40)[0]


def test_learns_to_remember_in_raw_units(algorithm, tmp_path):
    units = {"scale": 0.5, "offset": 300.0}
    model = algorithm("MlpLstmPolicy", RecallEnv(**units), n_steps=60, policy_kwargs=SMALL, seed=0).learn(600)
    model.save(tmp_path / "agent")
    assert evaluate_model(model, **units) == evaluate_model(RecurrentPPO.load(tmp_path / "agent"), **units) == 1


def test_first_updates_do_not_depend_on_observation_units():
    log_probs = []
    for env in RecallEnv(), RecallEnv(scale=200.0, offset=1000.0):
        model = ActorCritic("MlpLstmPolicy", env, n_steps=30, learning_rate=0.01, policy_kwargs=SMALL, seed=0)
        log_probs.append(model.learn(90).rollout_buffer.log_probs)
    np.testing.assert_allclose(*log_probs, atol=1e-4)
    assert np.ptp(log_probs[0]) > 0.01


@pytest.mark.parametrize(
    ("algorithm", "policy", "observation_space", "action_space", "mask_counts", "arguments"),
    [
        (Reinforce, "MlpLstmPolicy", spaces.Discrete(4, start=2), spaces.Discrete(3, start=-1), [3], {}),
        (
            Reinforce,
            "MlpLstmPolicy",
            spaces.MultiDiscrete([2, 2]),
            spaces.MultiDiscrete([2, 3]),
            [2, 3],
            {"learning_rate": 0.01},
        ),
        (ActorCritic, "MlpLstmPolicy", BOX, spaces.Box(10, 20, (2,)), None, {"use_sde": True}),
        (
            ActorCritic,
            "MultiInputLstmPolicy",
            spaces.Dict(a=BOX, b=spaces.Discrete(2)),
            spaces.MultiBinary(2),
            [2, 2],
            {},
        ),
        (Reinforce, "MultiInputLstmPolicy", spaces.Dict(a=BOX, b=IMAGE), BOX, None, {"use_sde": True}),
        (ActorCritic, "CnnLstmPolicy", IMAGE, spaces.Discrete(3), [3], {}),
    ],
)
def test_trains_and_loads_in_recurrent_ppo(
    algorithm, policy, observation_space, action_space, mask_counts, arguments, tmp_path
):
    env = ActionValidatingEnv(observation_space, action_space, (3, 7), mask_counts)
    model = algorithm(policy, env, n_steps=12, policy_kwargs=SMALL, seed=0, **arguments)
    initial_weights = model.policy.lstm_actor.weight_hh_l0.detach().clone()
    model.learn(36).save(tmp_path / "agent")
    assert not th.equal(model.policy.lstm_actor.weight_hh_l0, initial_weights)
    peer, state, expected_state = RecurrentPPO.load(tmp_path / "agent"), None, None
    masks = mask_counts and np.ones(sum(mask_counts), dtype=bool)
    for start in (True, False, False, True):
        observation, starts = observation_space.sample(), np.array([start])
        action, state = model.predict(observation, state, starts, deterministic=True, action_masks=masks)
        expected, expected_state = peer.predict(observation, expected_state, starts, deterministic=True)
        np.testing.assert_allclose(action, expected, atol=1e-4)
        np.testing.assert_allclose(state, expected_state, atol=1e-4)


def test_saved_model_continues_its_running_episode(tmp_path):
    def create_model():
        return ActorCritic("MlpLstmPolicy", RecallEnv(), n_steps=20, policy_kwargs=SMALL, seed=0).learn(40)

    expected, model = create_model().learn(40, reset_num_timesteps=False), create_model()
    assert model.training_state.episode_step_counts.all()
    model.save(tmp_path / "agent")
    loaded = ActorCritic.load(tmp_path / "agent", model.env, force_reset=False).learn(40, reset_num_timesteps=False)
    np.testing.assert_array_equal(get_parameter_vector(loaded), get_parameter_vector(expected))


def test_pretrain_learns_from_earlier_steps():
    cues = np.arange(20) % 2
    observations, actions = np.zeros((20, 3, 1)), np.repeat(cues, 3)
    observations[:, 0, 0] = 2 * cues - 1
    model = Reinforce("MlpLstmPolicy", RecallEnv(), policy_kwargs=SMALL, seed=0)
    arguments = {"n_epochs": 20, "batch_size": 20, "learning_rate": 0.03}
    model.pretrain(observations.reshape(-1, 1), actions, episode_starts=np.arange(60) % 3 == 0, **arguments)
    assert evaluate_model(model) == 1


@pytest.mark.parametrize(
    ("episode_starts", "message"),
    [
        (None, "requires episode_starts"),
        ([True], "must equal len"),
        ([False, True], "first step"),
        ([0, 5], "is not in"),
    ],
)
def test_pretrain_rejects_invalid_episode_starts(episode_starts, message):
    with pytest.raises(ValueError, match=message):
        Reinforce("MlpLstmPolicy", RecallEnv()).pretrain([[0.0], [1.0]], [0, 1], episode_starts=episode_starts)


def test_variance_tool_sums_gradients_through_time():
    model = Reinforce("MlpLstmPolicy", RecallEnv(), n_episodes=4, policy_kwargs=SMALL, seed=0).learn(36)
    batch, network = model.rollout_buffer.batch, create_network(model.policy)
    weights = np.random.default_rng(0).normal(size=(2, len(batch)))
    sums = sum_weighted_gradients(network, batch, weights, batch.episodes)
    log_probs = network.compute_log_probs(next(batch.iterate_chunks()).inputs)[0]
    parameters = network.partition_parameters(batch.example_inputs).actor
    expected = th.autograd.grad(log_probs @ th.tensor(weights[1] * (batch.episodes == 2)).float(), parameters)
    np.testing.assert_allclose(sums[2, 1], th.cat([each.flatten() for each in expected]), atol=1e-5)
    assert not measure_variance(model, n_episodes=16, n_fit_episodes=4, batch_episodes=2, seed=0).is_exact


def test_predict_rejects_state_of_other_batch_size():
    model = Reinforce("MlpLstmPolicy", RecallEnv(), policy_kwargs=SMALL)
    _, state = model.predict(np.zeros((2, 1)))
    with pytest.raises(ValueError, match=r"two arrays of shape \(1, 1, 8\)"):
        model.predict(np.zeros(1), state)
    with pytest.raises(ValueError, match="one flag for each of 2 observations"):
        model.predict(np.zeros((2, 1)), state, np.array([True]))


def test_unsupported_customization_is_rejected():
    class CustomPolicy(RecurrentActorCriticPolicy):
        def evaluate_actions(self, *args):
            raise NotImplementedError

    with pytest.raises(ValueError, match="overrides evaluate_actions"):
        Reinforce(CustomPolicy, RecallEnv())
    with pytest.raises(ValueError, match="bidirectional"):
        Reinforce("MlpLstmPolicy", RecallEnv(), policy_kwargs={"lstm_kwargs": {"bidirectional": True}})
