"""Process-level timings: ``sb3-pg train``, a tuning trial, and two concurrent training scripts."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

import numpy as np

ALL_CORES = os.sched_getaffinity(0)
TOTAL_TIMESTEPS = 50_000
TRAINING_SCRIPT = """
import sys, time
from stable_baselines3.common.env_util import make_vec_env
import sb3_pg
model = getattr(sb3_pg, sys.argv[1])("MlpPolicy", make_vec_env("CartPole-v1", 8), seed=0).learn(1)
print(flush=True)
input()
start = time.perf_counter()
print(model.learn(100_000).num_timesteps / (time.perf_counter() - start))
"""


def benchmark_commands(run_count: int, name_filter: str = "") -> Iterator[dict]:
    """Wall time from interpreter start to exit, with eight CartPole envs and ``n_steps=256``."""
    config = "default: {policy: MlpPolicy, n_envs: 8, n_steps: 256, n_timesteps: 1}"
    tuning_flags = ["-optimize", "--n-trials", "1", "--sampler", "random", "--no-optim-plots"]
    for label, flags in (("train", []), ("train -optimize, one trial", tuning_flags)):
        row = {"seconds": f"{label}, {TOTAL_TIMESTEPS:,} steps"}
        for algorithm in ("reinforce", "actor_critic", "a2c") if name_filter in label else ():
            seconds = []
            for seed in range(run_count):
                with tempfile.TemporaryDirectory() as directory:
                    with open(f"{directory}/config.yml", "w") as file:
                        file.write(config)
                    command = f"train --algo {algorithm} -n {TOTAL_TIMESTEPS} --seed {seed} -conf config.yml".split()
                    start = time.perf_counter()
                    subprocess.run(
                        [sys.executable, "-m", "sb3_pg", *command, *flags],
                        cwd=directory,
                        check=True,
                        capture_output=True,
                    )
                    seconds.append(time.perf_counter() - start)
            row[algorithm] = f"{np.median(seconds):.1f}"
        yield row


def benchmark_concurrent_processes(run_count: int, name_filter: str = "") -> Iterator[dict]:
    """Throughput of one and of two training scripts, with default thread counts and no CPU pinning."""

    def measure_minimum_rate(algorithm: str, process_count: int) -> float:
        popen_kwargs = {
            "env": {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")},
            "preexec_fn": lambda: os.sched_setaffinity(0, ALL_CORES),
            "stdin": subprocess.PIPE,
            "stdout": subprocess.PIPE,
        }
        processes = [
            subprocess.Popen([sys.executable, "-c", TRAINING_SCRIPT, algorithm], **popen_kwargs)
            for _ in range(process_count)
        ]
        for process in processes:
            process.stdout.readline()
        rates = []
        for process in processes:  # all have finished their warm-up, so they start simultaneously
            process.stdin.write(b"\n")
            process.stdin.flush()
        for process in processes:
            rates.append(float(process.communicate()[0]))
        return min(rates)

    for algorithm in ("Reinforce", "ActorCritic"):
        if name_filter in algorithm:
            single_rate, concurrent_rate = np.median(
                [(measure_minimum_rate(algorithm, 1), measure_minimum_rate(algorithm, 2)) for _ in range(run_count)],
                axis=0,
            )
            yield {
                "steps per second": algorithm,
                "one process": f"{single_rate:,.0f}",
                "slower of two": f"{concurrent_rate:,.0f}",
                "ratio": f"{concurrent_rate / single_rate:.0%}",
            }
