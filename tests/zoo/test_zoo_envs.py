"""Scores and statistics describe the env that the agent saw, whatever its wrappers and back end."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import zoo_helpers
from stable_baselines3.common.monitor import load_results

from sb3_pg.zoo.envs.monitor import WrappedEnvMonitor
from sb3_pg.zoo.training import experiment

VEC_NORMALIZE = "stable_baselines3.common.vec_env.VecNormalize"


class TwoStepLifeWrapper(gym.Wrapper):
    """As Atari's wrappers do, ends an episode without resetting the env, and changes the rewards."""

    is_game_over = True

    def reset(self, **kwargs):
        if self.is_game_over:
            self.observation, self.step_count = self.env.reset(**kwargs)[0], 0
        return self.observation, {}

    def step(self, action):
        self.observation, _, _, self.is_game_over, info = self.env.step(action)
        self.step_count += 1
        return self.observation, 0.0, self.step_count % 2 == 0, self.is_game_over, info


class EndlessWrapper(gym.Wrapper):
    def step(self, action):
        observation, reward, _, truncated, info = self.env.step(action)
        return self.env.reset()[0] if truncated else observation, reward, False, False, info


class PreprocessingVectorEnv(gym.vector.SyncVectorEnv):
    """As ale-py's vector env does, stacks observations and accepts only signed 32-bit seeds."""

    def __init__(self, num_envs, max_episode_steps, stack_size):
        def create_env():
            env = gym.make("Target-v0")
            return gym.wrappers.FrameStackObservation(env, stack_size) if stack_size else env

        super().__init__([create_env] * num_envs)

    def reset(self, *, seed=None, options=None):
        np.int32((seed or 0) + self.num_envs)
        return super().reset(seed=seed, options=options)


def test_score_includes_episodes_that_a_wrapper_ends(cli, algo):
    cli.write_config(env_wrapper=[{"gymnasium.wrappers.TimeLimit": {"max_episode_steps": 10}}], n_steps=24)
    output = cli.train(f"--algo {algo} --env AlternatingLength-v0 -n 48 --eval-episodes 4")
    assert cli.parse_score(output) == 6
    assert set(load_results(f"logs/{algo}/AlternatingLength-v0_1").r) == {10, 2}


def test_monitor_reports_raw_game_scores_across_lives():
    env = WrappedEnvMonitor(gym.make("Target-v0", bonus=1000), TwoStepLifeWrapper)
    env.reset(seed=0)
    episodes = []
    for _ in range(10):
        *_, terminated, truncated, info = env.step(np.zeros(1))
        if terminated or truncated:
            episodes.append(info.get("episode", {}).get("l"))
            env.reset()
    assert episodes == [None, None, 5] * 2
    assert env.get_episode_rewards() == pytest.approx([5000] * 2, abs=5)


@pytest.mark.parametrize(
    "config",
    [
        {"env_kwargs": {"bonus": 1000}, "env_wrapper": f"{__name__}.EndlessWrapper"},
        {"env_kwargs": {"bonus": 1000, "max_episode_steps": -1}},
    ],
)
def test_evaluation_ends_when_time_limit_is_disabled(cli, monkeypatch, config):
    monkeypatch.setattr(experiment, "MAX_EVALUATION_EPISODE_STEPS", 30)
    cli.write_config(n_steps=10, n_timesteps=10, **config)
    with pytest.warns(UserWarning, match="truncated after 30 steps"):
        assert cli.parse_score(cli.train("--algo actor_critic")) == pytest.approx(30_000, abs=90)


def test_statistics_of_vec_env_wrapper_are_saved_and_frozen(cli, models):
    cli.write_config(vec_env_wrapper=VEC_NORMALIZE, n_steps=50, callback="zoo_helpers.ModelRecorderCallback")
    score = cli.parse_score(cli.train("--algo actor_critic --eval-episodes 1"))
    output = cli("enjoy --algo actor_critic --env Target-v0 --no-render -n 5 --seed 2000000001")
    assert f"Episode Reward: {score:.2f}" in output
    cli("train --algo actor_critic --env Target-v0 -i logs/actor_critic/Target-v0_1/Target-v0.zip")
    assert models[1].get_vec_normalize_env().obs_rms.count == pytest.approx(400, abs=5)

    Path("logs/actor_critic/Target-v0_2/Target-v0/vecnormalize.pkl").unlink()
    assert "requires VecNormalize" in cli.get_error("enjoy --algo actor_critic --env Target-v0 --no-render")
    assert "Only one VecNormalize" in cli.get_error(f"{cli.train_command} -params normalize:true")


@pytest.mark.parametrize("stack_size", [0, 4])
def test_native_vector_env_trains_on_evaluated_observations(cli, models, monkeypatch, stack_size):
    spec = gym.envs.registration.EnvSpec(
        "Native-v0",
        zoo_helpers.TargetMatchingEnv,
        max_episode_steps=5,
        disable_env_checker=True,
        vector_entry_point=lambda **kwargs: PreprocessingVectorEnv(**kwargs, stack_size=stack_size),
    )
    monkeypatch.setitem(gym.registry, spec.id, spec)
    cli.write_config(n_envs=2, n_timesteps=10, callback="zoo_helpers.ModelRecorderCallback")
    assert "Final score" in cli.train(f"--env Native-v0 --vec-env gymnasium --seed {2**31 + 5}")
    assert models[0].observation_space.shape == (1,)
    assert isinstance(models[0].env.unwrapped.vector_env, PreprocessingVectorEnv) == (stack_size == 0)
