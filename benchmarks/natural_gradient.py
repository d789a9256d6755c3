"""Milliseconds for one natural gradient update, on one thread. It also runs on commit b47d9f8, for comparison.

python benchmarks/natural_gradient.py
"""

import time

import numpy as np
import torch as th
from stable_baselines3.common.env_util import make_vec_env

from sb3_pg import Reinforce

UPDATE_COUNT = 15


class TimedReinforce(Reinforce):
    def train(self) -> None:
        start_time = time.perf_counter()
        super().train()
        self.durations.append(time.perf_counter() - start_time)
        self.sizes.append(self.rollout_buffer.counted.sum())


def measure_update_milliseconds(env_id: str, n_steps: int) -> tuple[float, float]:
    """Returns the medians of the duration of ``train`` and of the batch's size. The baseline costs almost nothing."""
    arguments = {"baseline": "moving_average", "target_kl": 0.01, "cg_damping": 0.1, "ent_coef": 0.0}
    env = make_vec_env(env_id, 1, seed=0, env_kwargs={"max_episode_steps": 64})
    model = TimedReinforce("MlpPolicy", env, n_steps=n_steps, natural_gradient=True, seed=0, **arguments)
    model.durations, model.sizes = [], []
    model.learn(UPDATE_COUNT * n_steps)
    return 1000 * float(np.median(model.durations)), float(np.median(model.sizes))


if __name__ == "__main__":
    th.set_num_threads(1)
    print("| env | steps | ms |\n| --- | --- | --- |")
    for env_id in ("CartPole-v1", "Pendulum-v1"):
        for n_steps in (256, 1024):
            milliseconds, size = measure_update_milliseconds(env_id, n_steps)
            print(f"| {env_id} | {size:.0f} | {milliseconds:.1f} |", flush=True)
