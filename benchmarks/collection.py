"""Measures training throughput with WorkerVecEnv, for docs/workers.md. Requires two idle cores.

    python benchmarks/collection.py [cpu] [cheetah] [latency] [scaling] [learner]

A rate is the valid steps per second of ``learn``, updates included. Both classes have their default arguments, and
start as if they had already trained for ``--trained-steps``, which sets the size of their batches.
"""

import argparse
import math
import random
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from functools import partial

import gymnasium as gym
import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv

from sb3_pg import ActorCritic, Reinforce, WorkerVecEnv

ALGORITHMS = {"Reinforce": Reinforce, "ActorCritic": ActorCritic}


class DelayedStep(gym.Wrapper):
    def __init__(self, env: gym.Env, delay: Callable[[], None]) -> None:
        super().__init__(env)
        self.delay = delay

    def step(self, action):
        self.delay()
        return self.env.step(action)


def compute_for_one_millisecond() -> None:
    deadline = time.thread_time() + 1e-3
    while time.thread_time() < deadline:
        pass


def sleep_log_normally() -> None:
    """The median is 1 ms, the mean 3.1 ms and the 99th percentile 33 ms."""
    time.sleep(random.lognormvariate(math.log(1e-3), 1.5))  # forked processes would share NumPy's global state


def create_env(env_id: str, n_envs: int, backend: type | int, delay: Callable[[], None] | None = None) -> VecEnv:
    """``backend`` is a VecEnv class, or a number of workers."""
    vec_env_class = partial(WorkerVecEnv, n_workers=backend) if isinstance(backend, int) else backend
    wrapper = delay and partial(DelayedStep, delay=delay)
    return make_vec_env(env_id, n_envs, seed=0, wrapper_class=wrapper, vec_env_cls=vec_env_class)


def create_model(algorithm: type, env: VecEnv, trained_steps: int = 0, **arguments):
    model = algorithm("MlpPolicy", env, seed=0, **arguments)
    model.set_logger(Logger(None, []))
    model.training_state.trained_steps = trained_steps
    return model.learn(1)  # Reinforce has yet to learn the episode length, and the first update imports modules


def time_training(model, batch_count: int, callback: BaseCallback | None = None) -> tuple[int, float]:
    """The valid steps and the seconds of about ``batch_count`` batches."""
    steps, start = model.training_state.trained_steps, time.perf_counter()
    model.learn((batch_count - 0.5) * model.n_steps * model.n_envs, callback, reset_num_timesteps=False)
    return model.training_state.trained_steps - steps, time.perf_counter() - start


def measure_rates(algorithm: type, envs: dict[str, VecEnv], args: argparse.Namespace) -> dict[str, float]:
    """The rate on each env. They take turns, so that a change in the machine's speed affects all."""
    models = {name: create_model(algorithm, env, args.trained_steps) for name, env in envs.items()}
    totals, deadline = {name: np.zeros(2) for name in envs}, time.perf_counter() + args.seconds
    while time.perf_counter() < deadline:
        for name, model in models.items():
            totals[name] += time_training(model, 2)
    return {name: steps / seconds for name, (steps, seconds) in totals.items()}


def compare_backends(env_id: str, n_envs: int, backends: dict, delay, args: argparse.Namespace) -> Iterator[str]:
    """The ratios are those of the last back end to each of the others."""
    with ExitStack() as stack:
        envs = {
            name: stack.enter_context(closing(create_env(env_id, n_envs, backend, delay)))
            for name, backend in backends.items()
        }
        for name in args.algorithms:
            *others, (last_name, last_rate) = measure_rates(ALGORITHMS[name], envs, args).items()
            ratios = ", ".join(f"{other} {rate:,.0f} ({last_rate / rate:.2f}x)" for other, rate in others)
            yield f"{name}: {last_name} {last_rate:,.0f} steps/s; {ratios}"


def benchmark_cpu(args: argparse.Namespace) -> Iterator[str]:
    backends = {"DummyVecEnv": DummyVecEnv, "2 workers": 2}
    return compare_backends(args.env, args.envs, backends, compute_for_one_millisecond, args)


def benchmark_cheetah(args: argparse.Namespace) -> Iterator[str]:
    backends = {"DummyVecEnv": DummyVecEnv, "SubprocVecEnv": SubprocVecEnv, "2 workers": 2}
    return compare_backends("HalfCheetah-v5", args.envs, backends, None, args)


def benchmark_latency(args: argparse.Namespace) -> Iterator[str]:
    return compare_backends(args.env, 8, {"SubprocVecEnv": SubprocVecEnv, "8 workers": 8}, sleep_log_normally, args)


def benchmark_scaling(args: argparse.Namespace) -> Iterator[str]:
    """One env in each worker, which sleeps for 10 ms on every step. A batch has 200 steps of each env."""
    for name in args.algorithms:
        rates = []
        for count in (1, 2, 4, 8, 16, 32):
            with closing(create_env("Pendulum-v1", count, count, partial(time.sleep, 0.01))) as env:
                model = create_model(ALGORITHMS[name], env, n_steps=200)
                steps, seconds = time_training(model, 2)
            rates.append(steps / seconds)
            yield f"{name}: {count} workers {rates[-1]:,.0f} steps/s ({rates[-1] / rates[0]:.1f}x)"


class EmptyCallback(BaseCallback):
    def _on_step(self) -> bool:
        return True


def benchmark_learner(args: argparse.Namespace) -> Iterator[str]:
    """The learner's CPU time for a batch, with 200 steps of one env in each worker."""
    counts, costs = (2, 8, 32), {}
    for count in counts:
        with closing(create_env("Pendulum-v1", count, count)) as env:
            for name in args.algorithms:
                model = create_model(ALGORITHMS[name], env, n_steps=200).learn(8 * 200 * count)
                for label, callback in ((name, None), (f"{name} with a callback", EmptyCallback())):
                    start = time.process_time()
                    time_training(model, 8, callback)
                    costs.setdefault(label, []).append(1e3 * (time.process_time() - start) / 8)
    for label, milliseconds in costs.items():
        measured = ", ".join(f"{cost:.0f} ms with {count}" for count, cost in zip(counts, milliseconds, strict=True))
        yield f"{label}: {measured} workers, or {milliseconds[-1] / counts[-1]:.1f} ms for each"


BENCHMARKS = {
    "cpu": benchmark_cpu,
    "cheetah": benchmark_cheetah,
    "latency": benchmark_latency,
    "scaling": benchmark_scaling,
    "learner": benchmark_learner,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("benchmarks", nargs="*", choices=BENCHMARKS)
    parser.add_argument("--algorithms", nargs="+", choices=ALGORITHMS, default=list(ALGORITHMS))
    parser.add_argument("--env", default="Pendulum-v1", help="the env that cpu and latency add their delay to")
    parser.add_argument("--envs", type=int, default=8, help="the number of envs in cpu and cheetah")
    parser.add_argument("--trained-steps", type=int, default=100_000)
    parser.add_argument("--seconds", type=float, default=15, help="the duration of each comparison")
    args = parser.parse_args()
    for name in args.benchmarks or BENCHMARKS:
        for line in BENCHMARKS[name](args):
            print(f"{name}: {line}", flush=True)


if __name__ == "__main__":
    main()
