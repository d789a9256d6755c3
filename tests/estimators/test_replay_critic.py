"""How the replay critic follows a change in the scale of the rewards."""

import numpy as np
import pytest
import torch as th
from helpers import StepCounterEnv

from sb3_pg import ActorCritic

LARGE_COST, COSTLY_EPISODE_COUNT = 1e4, 10


class FallingCostEnv(StepCounterEnv):
    """Two states alternate. Their rewards are ±``LARGE_COST`` at first, and later ``offset`` ± ``amplitude``."""

    def __init__(self, lengths, offset, amplitude):
        super().__init__(lengths)
        self.offset, self.amplitude = offset, amplitude

    def get_observation(self):
        return np.array([self.t % 2, 0], dtype=np.float32)

    def compute_reward(self, action):
        sign = 1 if self.t % 2 else -1  # of the state before the step
        return sign * LARGE_COST if self.episode < COSTLY_EPISODE_COUNT else self.offset + sign * self.amplitude


def train_critic(algorithm, env, episode_count):
    arguments = (
        {"vf_history": 2} if algorithm is ActorCritic else {"baseline": "replay", "baseline_kwargs": {"history": 2}}
    )
    model = algorithm("MlpPolicy", env, 0.0, n_episodes=1, gamma=0.0, seed=0, **arguments)
    return model.learn(int(episode_count * np.mean(env.lengths))).policy


def test_output_weights_shrink_with_the_rewards(algorithm):
    policy = train_critic(algorithm, FallingCostEnv((8,), offset=0, amplitude=1), episode_count=90)
    assert policy.value_net.weight.norm() < 5
    assert policy.predict_values(th.tensor([[0.0, 0], [1, 0]])).flatten().tolist() == pytest.approx([1, -1], abs=0.2)


@pytest.mark.parametrize(
    ("lengths", "amplitude", "is_shrunk"), [((8,), 1, True), ((8, 10), 1, False), ((8,), 0, False)]
)
def test_output_weights_are_kept_if_episodes_end_early_or_rewards_are_equal(algorithm, lengths, amplitude, is_shrunk):
    policy = train_critic(algorithm, FallingCostEnv(lengths, LARGE_COST, amplitude), episode_count=35)
    assert (policy.value_net.weight.norm() < 0.01 * LARGE_COST) == is_shrunk
