"""Episode statistics of ale-py's vector env, tested on a stand-in with the same behaviour."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode, VectorEnv


class Emulator:
    """One game of three lives. A life lasts 4 steps, each with reward 5."""

    def __init__(self, reward_clipping, episodic_life, life_loss_info):
        self.reward = 1 if reward_clipping else 5
        self.game_length = 4 if episodic_life else 12
        self.episode_length = 4 if episodic_life or life_loss_info else 12

    def get_infos(self):
        return {"episode_frame_number": np.array([self.frame]), "lives": np.array([3 - self.frame // 4])}

    def reset(self):
        self.frame = 0
        return np.zeros((1, 1)), self.get_infos()

    def recv(self):
        self.frame = (self.frame + 1) % (self.game_length + 1)
        terminated = np.array([self.frame > 0 and self.frame % self.episode_length == 0])
        rewards = np.array([self.reward * (self.frame > 0)])
        return np.zeros((1, 1)), rewards, terminated, np.zeros(1, dtype=bool), self.get_infos()


class AtariVectorEnv(VectorEnv):
    single_observation_space, single_action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)

    def __init__(self, num_envs, reward_clipping=True, episodic_life=False, life_loss_info=False):
        self.num_envs, self.ale = num_envs, Emulator(reward_clipping, episodic_life, life_loss_info)
        self.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}

    def reset(self, *, seed=None, options=None):
        assert seed is None or seed < 2**31
        return self.ale.reset()

    def step(self, actions):
        return self.ale.recv()


def train(algorithm, env):
    return algorithm("MlpPolicy", env, n_episodes=7, learning_rate=0.01, seed=2**32 - 1).learn(1)


@pytest.mark.parametrize(
    ("arguments", "expected_length"), [({}, 12), ({"life_loss_info": True}, 12), ({"episodic_life": True}, 4)]
)
def test_ale_reports_game_scores_and_trains_on_clipped_rewards(algorithm, arguments, expected_length):
    model = train(algorithm, gym.make_vec(EnvSpec("Game-v0", vector_entry_point=AtariVectorEnv), 1, **arguments))
    assert {(episode["r"], episode["l"]) for episode in model.ep_info_buffer} == {
        (5 * expected_length, expected_length)
    }
    assert (model.rollout_buffer.rewards[model.rollout_buffer.counted] == 1).all()


@pytest.mark.parametrize(("argument", "expected_score"), [("life_loss_info", 60), ("episodic_life", 20)])
def test_ale_without_spec_reports_games(algorithm, argument, expected_score):
    model = train(algorithm, AtariVectorEnv(1, reward_clipping=False, **{argument: True}))
    assert {episode["r"] for episode in model.ep_info_buffer} == {expected_score}


def test_ale_without_spec_warns_of_clipped_scores(algorithm):
    with pytest.warns(UserWarning, match="not game scores"):
        train(algorithm, AtariVectorEnv(1))
