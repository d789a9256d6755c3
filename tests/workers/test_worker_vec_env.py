"""``WorkerVecEnv`` as an ordinary ``VecEnv``."""

import os
import sys
from types import ModuleType

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from worker_envs import RandomEnv

from sb3_pg import Reinforce, WorkerVecEnv
from sb3_pg.analysis import measure_variance

# As in a notebook, there is no __name__ guard, and no file that a worker could import.
SCRIPT = """
import os
import gymnasium as gym
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.policies import ActorCriticPolicy
import sb3_pg

class SimulatorError(Exception):
    pass

class Policy(ActorCriticPolicy):
    pass

class Env(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(2)

    def __init__(self, render_mode=None):
        self.pid = os.getpid()

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, 1.0, True, False, {}

    def fail(self):
        raise SimulatorError

gym.register("Notebook-v0", "__main__:Env")
env = make_vec_env("Notebook-v0", 2, vec_env_cls=sb3_pg.WorkerVecEnv)
model = sb3_pg.Reinforce(Policy, env, n_episodes=4).learn(8)
try:
    env.env_method("fail")
except SimulatorError:
    pids = env.get_attr("pid")
env.close()
"""


def test_steps_match_dummy_vec_env(create_env):
    def create_single_env():
        return RandomEnv(spaces.Dict(position=spaces.Box(0, 1, (2,)), level=spaces.Discrete(3)))

    results = []
    for env in create_env(create_single_env, 3), make_vec_env(create_single_env, 3):
        env.seed(5)
        env.set_options([{"level": 1}, {}, {"level": 3}])
        steps = [env.reset(), list(env.reset_infos)]
        for index in range(12):
            observations, rewards, dones, infos = env.step(np.array([index % 2, 0, 1]))
            for info in infos:
                info.get("episode", {}).pop("t", None)
            steps.append([dict(observations), rewards.astype(np.float32), dones, infos, list(env.reset_infos)])
        results.append(steps)
    np.testing.assert_equal(*results)


def test_attributes_and_methods_follow_indices(create_env):
    env = create_env(RandomEnv, 5, wrapper_class=lambda env: env.unwrapped)
    env.set_attr("reward_scale", 3.0, indices=[1, -1])
    assert env.env_method("double_rewards", indices=3) == [None]
    assert env.get_attr("reward_scale", indices=[4, 0, 3, 1, 4]) == [3, 1, 2, 3, 3]
    pids = env.env_method("get_pid")
    assert pids == [pids[0]] * 3 + [pids[3]] * 2
    assert len({*pids, os.getpid()}) == 3
    assert env.env_is_wrapped(Monitor) == [False] * 5
    assert env.has_attr("step_count")
    assert not env.has_attr("missing")
    with pytest.raises(AttributeError, match="missing"):
        env.get_attr("missing")


def test_ppo_evaluation_and_rendering_match_dummy_vec_env(create_env):
    results = []
    for env in create_env("CartPole-v1"), make_vec_env("CartPole-v1", 2):
        model = PPO("MlpPolicy", env, n_steps=8, batch_size=16, n_epochs=1, seed=0).learn(16)
        results.append([model.policy.parameters_to_vector(), evaluate_policy(model, env, 2), env.render()])
    np.testing.assert_equal(*results)


def test_worker_receives_registrations_and_environment_variables(create_env, monkeypatch):
    spec = gym.envs.registration.EnvSpec("Scaled-v0", lambda: RandomEnv(spaces.Discrete(int(os.environ["SIZE"]))))
    monkeypatch.setitem(gym.registry, spec.id, spec)
    monkeypatch.setenv("SIZE", "7")
    assert create_env(lambda: gym.make("Scaled-v0"), 1, 1).observation_space == spaces.Discrete(7)


def test_classes_from_main_work_without_a_guard(monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", main := ModuleType("__main__"))
    main.__file__ = "<stdin>"
    try:
        exec(SCRIPT, vars(main))
    finally:
        gym.registry.pop("Notebook-v0")
    assert main.model.num_timesteps == 8
    assert os.getpid() not in main.pids


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"env_fns": []}, "env_fns must be a non-empty list"),
        ({"env_fns": RandomEnv}, "env_fns must be a non-empty list"),
        ({"env_fns": [RandomEnv()]}, "env_fns must be a non-empty list"),
        ({"n_workers": 0}, "n_workers must be an integer of at least 1"),
        ({"n_workers": 3}, "n_workers=3 must not exceed the number of envs, 2"),
        ({"timeout": 0}, "timeout"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, message):
    with pytest.raises(ValueError, match=message):
        WorkerVecEnv(**{"env_fns": [RandomEnv] * 2, **arguments})


def test_variance_tool_asks_for_a_separate_env(create_env):
    with pytest.raises(ValueError, match=r"its envs are in other processes.*Pass a separate instance"):
        measure_variance(Reinforce("MlpPolicy", create_env(RandomEnv, 1, 1)))
