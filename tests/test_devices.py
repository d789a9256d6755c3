"""Training on a GPU and loading models across devices. Skipped if CUDA is unavailable."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import EXACT_GRADIENT_KWARGS, ActionValidatingEnv, get_parameter_vector, get_policy_name
from stable_baselines3 import PPO

from sb3_pg import ActorCritic, Reinforce
from sb3_pg.estimators.baselines import BASELINES

pytestmark = pytest.mark.skipif(not th.cuda.is_available(), reason="needs a GPU")

IMAGE, VECTOR = spaces.Box(0, 255, (3, 36, 36), np.uint8), spaces.Box(-1, 1, (3,))
TASKS = {
    "images": ("CnnPolicy", (IMAGE, spaces.Discrete(3)), {}),
    "dict": ("MultiInputPolicy", (spaces.Dict(image=IMAGE, vector=VECTOR), spaces.MultiBinary(2)), {}),
    "masks": ("MlpPolicy", (VECTOR, spaces.MultiDiscrete([2, 3]), (3,), [2, 3]), {"natural_gradient": True}),
    "grid": ("CnnPolicy", (spaces.Box(0, 1, (10, 10, 4), bool), spaces.Discrete(3)), {}),
    "gsde": ("MlpPolicy", (VECTOR, spaces.Box(-1, 1, (2,)), (2, 5)), {"use_sde": True}),
    "natural": ("CnnPolicy", (IMAGE, spaces.Box(-1, 1, (2,))), {"natural_gradient": True}),
}
CPU_ONLY_SCRIPT = """
import sys, gymnasium, torch, stable_baselines3 as sb3, sb3_pg
assert not torch.cuda.is_available()
for algorithm in (sb3_pg.ActorCritic, sb3.PPO):
    algorithm.load(sys.argv[1], gymnasium.make("Pendulum-v1"), n_steps=64).learn(1)
"""


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize(("source_device", "target_device"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_training_resumes_on_another_device(algorithm, task, source_device, target_device, tmp_path):
    policy, env_args, arguments = TASKS[task]
    model = algorithm(
        policy, ActionValidatingEnv(*env_args), n_steps=16, device=source_device, seed=0, **arguments
    ).learn(32)
    model.save(tmp_path / "agent")
    for loader in (algorithm,) if task == "masks" else (algorithm, PPO):
        loaded = loader.load(tmp_path / "agent", ActionValidatingEnv(*env_args), device=target_device)
        assert loaded.policy.device.type == target_device
        np.testing.assert_array_equal(get_parameter_vector(loaded), get_parameter_vector(model))
        assert not np.array_equal(get_parameter_vector(loaded.learn(32)), get_parameter_vector(model))


def test_gpu_checkpoint_loads_without_cuda(tmp_path):
    ActorCritic("MlpPolicy", "Pendulum-v1", use_sde=True, device="cuda").learn(1).save(tmp_path / "agent")
    cpu_only_environ = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, "-c", CPU_ONLY_SCRIPT, tmp_path / "agent"], check=True, env=cpu_only_environ)


@pytest.mark.parametrize("baseline", BASELINES)
def test_gpu_update_matches_cpu_update(baseline):
    def run_updates(device):
        env = ActionValidatingEnv(VECTOR, spaces.Discrete(3), (2, 3, 4))
        model = Reinforce(
            "MlpPolicy", env, n_episodes=6, baseline=baseline, device=device, seed=0, **EXACT_GRADIENT_KWARGS
        )
        _, callback = model._setup_learn(100)
        rng = np.random.default_rng(0)
        model._collector._actor.sample_actions = lambda *_: (
            rng.integers(3, size=1),
            None,
        )  # each device would sample differently
        for _ in range(2):
            model.collect_rollouts(model.env, callback, model.rollout_buffer, 1)
            model.train()
        return get_parameter_vector(model)

    np.testing.assert_allclose(run_updates("cuda"), run_updates("cpu"), atol=1e-3)


@pytest.mark.parametrize(("observation_space", "device"), [(VECTOR, "cpu"), (IMAGE, "cuda")])
def test_auto_device_selects_cpu_for_small_networks(algorithm, observation_space, device, tmp_path):
    policy = "CnnPolicy" if observation_space is IMAGE else get_policy_name(observation_space)
    model = algorithm(policy, ActionValidatingEnv(observation_space, spaces.Discrete(2)))
    model.save(tmp_path / "agent")
    assert model.policy.device.type == algorithm.load(tmp_path / "agent").policy.device.type == device
