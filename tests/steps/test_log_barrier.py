import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import ActionValidatingEnv

from sb3_pg import ActorCritic
from sb3_pg.steps.log_barrier import compute_log_barrier


@pytest.mark.parametrize(
    ("action_space", "odds", "mask", "probabilities"),
    [
        (spaces.Discrete(3), [1, 3, 4], None, [[1 / 8, 3 / 8, 4 / 8]]),
        (spaces.Discrete(3), [1, 3, 4], [1, 1, 0], [[1 / 4, 3 / 4]]),
        (spaces.MultiDiscrete([2, 3]), [1, 4, 1, 1, 2], None, [[1 / 5, 4 / 5], [1 / 4, 1 / 4, 2 / 4]]),
        (spaces.MultiBinary(2), [3, 1], None, [[1 / 4, 3 / 4], [1 / 2, 1 / 2]]),
        (spaces.MultiBinary(2), [3, 1], [1, 1, 0, 1], [[1 / 4, 3 / 4], [1]]),
    ],
)
def test_log_barrier_is_mean_negative_log_probability_of_legal_actions(action_space, odds, mask, probabilities):
    model = ActorCritic("MlpPolicy", ActionValidatingEnv(spaces.Discrete(2), action_space))
    model.policy.action_net.weight.data.zero_()
    model.policy.action_net.bias.data.copy_(th.tensor(odds).log())
    distribution = model._network.get_distribution(np.arange(2), mask and np.array([mask, mask], dtype=bool))
    expected = -2 * np.mean([np.log(component).mean() for component in probabilities])
    assert compute_log_barrier(distribution).item() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(("arguments", "recovers"), [({}, True), ({"ent_coef": 0.02}, False)])
def test_tabular_policy_retries_a_rejected_action(arguments, recovers):
    env = ActionValidatingEnv(spaces.Discrete(1), spaces.Discrete(3), (1,))  # the reward is the action's index
    model = ActorCritic("MlpPolicy", env, n_steps=32, gamma=0.0, seed=0, **arguments)
    model.policy.action_net.bias.data[2] = -20
    assert (model.learn(32 * 60).predict(0, deterministic=True)[0] == 2) == recovers
