"""Steps per second of ``learn``, and the cost of ``predict`` and ``evaluate_policy``."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache, partial

import numpy as np
from peer_process import PeerProcess
from peers import TianshouReinforce, create_sbx_ppo
from sb3_contrib import MaskablePPO
from stable_baselines3 import A2C, PPO
from stable_baselines3.common.evaluation import evaluate_policy
from tasks import make_vector_env

from sb3_pg import ActorCritic, Reinforce

N_STEPS = 256
TARGET_SECONDS = 0.5  # the duration of one timed run, unless a single batch takes longer

type Job = Callable[[int], int]  # job(n) processes at least n units and returns the actual count


@dataclass
class Case:
    env_name: str
    n_envs: int
    label_suffix: str = ""
    env_kwargs: dict = field(default_factory=dict)
    model_kwargs: dict = field(default_factory=dict)
    includes_all_peers: bool = False
    plugin_kwargs: dict = field(default_factory=dict)

    def create_model(self, algorithm: Callable):
        # learning_rate=0 has the same cost, and keeps every policy random, as in the "env alone" job.
        arguments = {"policy": "MlpPolicy", "n_steps": N_STEPS, "learning_rate": 0.0, "seed": 0, **self.model_kwargs}
        if algorithm in (Reinforce, ActorCritic):
            arguments |= self.plugin_kwargs
        return algorithm(env=make_vector_env(self.env_name, self.n_envs, **self.env_kwargs), **arguments)


CASES = [
    Case("CartPole-v1", 1, includes_all_peers=True),
    Case("CartPole-v1", 8, includes_all_peers=True),
    Case("CartPole-v1", 256),
    Case("CartPole-v1", 256, "gym.make_vec", env_kwargs={"backend": "gymnasium"}),
    Case("CartPole-v1", 256, "EnvPool", env_kwargs={"backend": "envpool"}),
    Case("FrozenLake-v1", 1),
    Case("FrozenLake-v1", 8),
    Case("MountainCar-v0", 1),
    Case("MountainCar-v0", 8),
    Case("MountainCarContinuous-v0", 1),
    Case("MountainCarContinuous-v0", 8),
    Case("Pendulum-v1", 1),
    Case("Pendulum-v1", 8),
    Case("LunarLander-v3", 8),
    Case("HalfCheetah-v5", 8, includes_all_peers=True),
    Case("DictCartPole", 8, model_kwargs={"policy": "MultiInputPolicy"}),
    Case("MaskedTaxi", 8),
    Case("Pendulum-v1", 8, "gSDE", model_kwargs={"use_sde": True}),
    Case("CartPole-v1", 8, "VecNormalize", env_kwargs={"normalize": True}),
    Case("CartPole-v1", 8, "512×512", model_kwargs={"policy_kwargs": {"net_arch": [512, 512]}}),
    Case("Frames", 1, "CnnPolicy, orthogonal", {}, {"policy": "CnnPolicy"}, plugin_kwargs={"learning_rate": None}),
    Case("Frames", 8, "CnnPolicy, orthogonal", {}, {"policy": "CnnPolicy"}, plugin_kwargs={"learning_rate": None}),
    Case("Frames", 1, "CnnPolicy", model_kwargs={"policy": "CnnPolicy"}),
    Case("Frames", 8, "CnnPolicy", model_kwargs={"policy": "CnnPolicy"}),
]


def measure_median_rates(jobs: dict[str, Job], run_count: int) -> dict[str, float]:
    """Returns each job's units per second. Runs are interleaved, so that drift in CPU speed affects all jobs alike."""

    def measure_rate(job: Job, unit_count: int) -> float:
        start_time = time.perf_counter()
        return job(unit_count) / (time.perf_counter() - start_time)

    for job in jobs.values():
        job(1)  # warm-up: excludes imports, compilation and the first batch from the timing
    unit_counts = {name: max(1, int(TARGET_SECONDS * measure_rate(job, 20))) for name, job in jobs.items()}
    rates = [{name: measure_rate(job, unit_counts[name]) for name, job in jobs.items()} for _ in range(run_count)]
    return {name: float(np.median([run[name] for run in rates])) for name in jobs}


def create_env_only_job(case: Case) -> Job:
    env = make_vector_env(case.env_name, case.n_envs, **case.env_kwargs)
    env.reset()
    actions = np.array([[env.action_space.sample() for _ in range(case.n_envs)] for _ in range(101)])

    def step_env(timestep_count: int) -> int:
        step_count = max(timestep_count // case.n_envs, 20)
        for index in range(step_count):
            env.step(actions[index % len(actions)])
        return step_count * case.n_envs

    return step_env


def run_learn(model, timestep_count: int) -> int:
    return model.learn(timestep_count).num_timesteps


@cache
def get_peer_model(peer_name: str, case_index: int):
    case = CASES[case_index]
    if peer_name == "Tianshou":
        return TianshouReinforce(case.env_name, case.n_envs, N_STEPS, learning_rate=0.0)
    return case.create_model(create_sbx_ppo)


def run_peer_learn(peer_name: str, case_index: int, timestep_count: int) -> int:
    """Runs in the peer process, where the model persists between calls."""
    return run_learn(get_peer_model(peer_name, case_index), timestep_count)


def benchmark_learn(peer_process: PeerProcess, run_count: int, name_filter: str = "") -> Iterator[dict]:
    for case_index, case in enumerate(CASES):
        label = f"{case.env_name} × {case.n_envs} {case.label_suffix}".strip()
        if name_filter not in label:
            continue
        models = {algorithm.__name__: case.create_model(algorithm) for algorithm in (Reinforce, ActorCritic, A2C)}
        if case.env_name == "MaskedTaxi":  # A2C ignores action masks, so it does less work
            models["PPO"] = case.create_model(MaskablePPO)
        if case.includes_all_peers:
            models["PPO"] = case.create_model(PPO)
        jobs = {name: partial(run_learn, model) for name, model in models.items()}
        if case.includes_all_peers:
            for name in ("SBX PPO", "Tianshou"):
                jobs[name] = partial(peer_process.call_function, run_peer_learn, name, case_index)
        rates = measure_median_rates({"env alone": create_env_only_job(case), **jobs}, run_count)
        plugin_rates = [rates["Reinforce"], rates["ActorCritic"]]
        yield {
            "steps per second": label,
            "× A2C": " / ".join(f"{rate / rates['A2C']:.1f}" for rate in plugin_rates),
            "of env alone": " / ".join(f"{rate / rates['env alone']:.0%}" for rate in plugin_rates),
            "discarded": f"{1 - models['Reinforce'].rollout_buffer.counted.mean():.0%}",
            **{name: f"{rate:,.0f}" for name, rate in rates.items()},
        }


def benchmark_predict(run_count: int, name_filter: str = "") -> Iterator[dict]:
    def run_predict(model, observation, deterministic: bool, call_count: int) -> int:
        for _ in range(call_count):
            model.predict(observation, deterministic=deterministic)
        return call_count

    def run_evaluation(model, timestep_count: int) -> int:
        return sum(evaluate_policy(model, model.env, max(1, timestep_count // 200), return_episode_rewards=True)[1])

    def measure_row(label: str, jobs: dict) -> dict:
        plugin_latency, sb3_latency = (1e6 / rate for rate in measure_median_rates(jobs, run_count).values())
        speedup = sb3_latency / plugin_latency
        return {"µs": label, "sb3-pg": f"{plugin_latency:.1f}", "SB3": f"{sb3_latency:.1f}", "×": f"{speedup:.1f}"}

    cases = [Case(env_name, 1) for env_name in ("CartPole-v1", "HalfCheetah-v5", "FrozenLake-v1")]
    cases += [Case("DictCartPole", 1, model_kwargs={"policy": "MultiInputPolicy"}), CASES[-2]]
    for case in (case for case in cases if name_filter in case.env_name):
        models = {algorithm: case.create_model(algorithm) for algorithm in (ActorCritic, A2C)}
        observation = models[A2C].observation_space.sample()
        for deterministic in (True, False):
            jobs = {name: partial(run_predict, model, observation, deterministic) for name, model in models.items()}
            yield measure_row(f"predict, {case.env_name}, {'deterministic' if deterministic else 'sampled'}", jobs)
    models = {algorithm: Case("Pendulum-v1", 1).create_model(algorithm) for algorithm in (ActorCritic, A2C)}
    jobs = {name: partial(run_evaluation, model) for name, model in models.items()}
    yield measure_row("a step of evaluate_policy, Pendulum-v1", jobs)
