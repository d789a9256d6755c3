"""The expected update of a recurrent policy equals the exact gradient on a partially observed MDP."""

import copy
import itertools

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import EXACT_GRADIENT_KWARGS
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_pg import ActorCritic, Reinforce
from sb3_pg.estimators.baselines import BASELINES
from sb3_pg.policies.actors import NumpyActor

BLANK = 2
# (cue, actions): action 0 at t = 0 ends the episode, and otherwise the action at t = 1 should equal the cue.
EPISODES = [(cue, actions) for cue in (0, 1) for actions in [(0,), (1, 0), (1, 1)]]


def compute_reward(cue, t, action):
    return 0.5 - 0.2 * action if t == 0 else (1.0 + cue) * (action == cue)


class CueEnv(gym.Env):
    """Shows its cue only at t = 0. Cues and actions follow ``script``, so that a test can enumerate them."""

    observation_space = spaces.Discrete(3)
    action_space = spaces.Discrete(2)
    script = ()

    def reset(self, *, seed=None, options=None):
        self.episode_index = getattr(self, "episode_index", -1) + 1
        self.cue, self.actions = self.script[self.episode_index % len(self.script)]
        self.t = 0
        return self.cue, {}

    def step(self, action):
        self.t += 1
        return BLANK, compute_reward(self.cue, self.t - 1, action), action == 0 or self.t == 2, False, {}


def compute_probability(policy, cue, actions):
    """The probability of an episode, by sb3-contrib's own step-by-step evaluation."""
    state, probability = (th.zeros(policy.lstm_hidden_state_shape),) * 2, 0.5
    for observation, action in zip((cue, BLANK), actions, strict=False):
        distribution, state = policy.get_distribution(th.tensor([observation]), state, th.zeros(1))
        probability = probability * distribution.distribution.probs[0, action]
    return probability


def compute_exact_gradient(model, parameters):
    objective = sum(
        compute_probability(model.policy, cue, actions)
        * sum(model.gamma**t * compute_reward(cue, t, action) for t, action in enumerate(actions))
        for cue, actions in EPISODES
    )
    return th.cat([gradient.flatten() for gradient in th.autograd.grad(objective, parameters)]).numpy()


@pytest.mark.parametrize(
    ("algorithm", "arguments"),
    [
        *((Reinforce, {"baseline": baseline}) for baseline in BASELINES),
        (Reinforce, {"baseline": "optimal", "returns": "total"}),
        (ActorCritic, {"gae_lambda": 1.0}),
    ],
    ids=str,
)
def test_expected_update_equals_gradient(algorithm, arguments, monkeypatch):
    env, sample_actions = CueEnv(), NumpyActor.sample_actions
    env.script = EPISODES

    def sample_scripted_actions(*args):
        return np.array([env.actions[env.t]]), sample_actions(*args)[1]

    monkeypatch.setattr(NumpyActor, "sample_actions", sample_scripted_actions)
    policy_kwargs = EXACT_GRADIENT_KWARGS["policy_kwargs"] | {"lstm_hidden_size": 3}
    arguments = EXACT_GRADIENT_KWARGS | arguments | {"policy_kwargs": policy_kwargs, "discount_gradient": True}
    episode_count = BASELINES[arguments.get("baseline", "value")].min_episodes
    model = algorithm(
        "MlpLstmPolicy", DummyVecEnv([lambda: env]), n_episodes=episode_count, gamma=0.8, seed=0, **arguments
    )
    model.set_logger(Logger(None, []))
    model.learn(4)  # fits the baseline
    parameters = [*model.policy.lstm_actor.parameters(), *model.policy.action_net.parameters()]
    for parameter in parameters:
        th.nn.init.normal_(parameter)
    weights, state = copy.deepcopy((model.policy.state_dict(), model.training_state.state_dict()))
    initial_vector, expected = (
        th.nn.utils.parameters_to_vector(parameters).detach(),
        compute_exact_gradient(model, parameters),
    )

    mean_update = 0.0
    for env.script in itertools.product(EPISODES, repeat=episode_count):
        env.episode_index = -1
        probability = np.prod([compute_probability(model.policy, *episode).item() for episode in env.script])
        model.learn(1)
        mean_update += probability * (th.nn.utils.parameters_to_vector(parameters).detach() - initial_vector).numpy()
        model.policy.load_state_dict(weights)
        model.training_state.load_state_dict(copy.deepcopy(state))
    np.testing.assert_allclose(mean_update, expected, atol=1e-5)
    hidden_weight_gradient = compute_exact_gradient(model, [model.policy.lstm_actor.weight_hh_l0])
    assert np.abs(hidden_weight_gradient).max() > 1e-3  # memory matters, so cutting the gradient through time fails
