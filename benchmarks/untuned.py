"""Final returns with constructor defaults, beside PPO as an expert sets it up.

python benchmarks/untuned.py reinforce actor_critic random reference --workers 2
python benchmarks/untuned.py ppo --seeds 3 --workers 2
python benchmarks/untuned.py actor_critic --long --workers 2
python benchmarks/untuned.py    # only prints the tables

Each finished run is appended to untuned.csv, and a run that is already recorded there is skipped.
"""

import argparse
import itertools
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
import torch as th
from raw_unit_tasks import HELD_OUT_TASKS, TUNING_TASKS
from scipy import stats
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

import sb3_pg
from sb3_pg.utils.parallel import map_unordered
from sb3_pg.utils.tables import format_markdown_table
from sb3_pg.zoo.comparison.report import compute_confidence_interval

RECORDS_PATH = Path(__file__).parent / "untuned.csv"
TOTAL_TIMESTEPS, LONG_TIMESTEPS = 100_000, 1_000_000
FIRST_EVALUATION_SEED = 10_000
MATCH_TOLERANCE = 0.05  # of the distance from random actions to PPO
# Env id: number of evaluation episodes. All but Humanoid were chosen before the defaults were tuned. It became
# the eighth held-out env when FrozenLake became a tuning env.
TUNING_ENVS = {
    "Pendulum-v1": 100,
    "LunarLander-v3": 30,
    "Acrobot-v1": 50,
    "Reacher-v5": 100,
    "InvertedDoublePendulum-v5": 10,
    "HalfCheetah-v5": 10,
    "Hopper-v5": 10,
    "Walker2d-v5": 10,
    "FrozenLake-v1": 300,
}
HELD_OUT_ENVS = {
    "Ant-v5": 10,
    "BipedalWalker-v3": 10,
    "Blackjack-v1": 5000,
    "Humanoid-v5": 10,
    "InvertedPendulum-v5": 10,
    "MountainCarContinuous-v0": 10,
    "Pusher-v5": 50,
    "Swimmer-v5": 10,
}
LONG_RUN_ENVS = ["HalfCheetah-v5", "Hopper-v5", "Walker2d-v5", "Ant-v5", "Humanoid-v5"]
TASKS = TUNING_TASKS | HELD_OUT_TASKS
EVALUATION_EPISODES = dict.fromkeys(TASKS, 100) | TUNING_ENVS | HELD_OUT_ENVS
ALGORITHMS = {"reinforce": sb3_pg.Reinforce, "actor_critic": sb3_pg.ActorCritic}
COLUMNS = ["algorithm", "env", "seed", "timesteps", "mean_return", "seconds"]


def create_env(env_id, rescale_action=False):
    env = TASKS[env_id]() if env_id in TASKS else gym.make(env_id)
    if isinstance(env.observation_space, gym.spaces.Tuple):
        # SB3 stores observations in the dtype of their space, which would truncate normalized integers.
        env = gym.wrappers.DtypeObservation(gym.wrappers.FlattenObservation(env), np.float32)
    if rescale_action and isinstance(env.action_space, gym.spaces.Box):
        env = gym.wrappers.RescaleAction(env, np.float32(-1), np.float32(1))
    return env


def compute_mean_return(env, select_action, episode_count):
    """The mean return of ``select_action(observation)`` on the same start states for every method."""
    total_reward = 0.0
    for episode in range(episode_count):
        observation, _ = env.reset(seed=FIRST_EVALUATION_SEED + episode)
        done = False
        while not done:
            observation, reward, terminated, truncated, _ = env.step(select_action(observation))
            total_reward, done = total_reward + float(reward), terminated or truncated
    return total_reward / episode_count


def train_ppo(env_id, seed, budget):
    """Yield (timesteps, mean return, training seconds) at one and two times the budget."""
    th.distributions.Distribution.set_default_validate_args(False)  # as in our classes; it changes only the time
    env = make_vec_env(lambda: create_env(env_id, rescale_action=True), seed=seed)
    env = VecNormalize(env, norm_obs=isinstance(env.observation_space, gym.spaces.Box))
    model, seconds = PPO("MlpPolicy", env, seed=seed, device="cpu"), 0.0

    def select_action(observation):
        return model.predict(env.normalize_obs(observation), deterministic=True)[0][()]

    for timesteps in (budget, 2 * budget):
        start = time.process_time()
        model.learn(timesteps - model.num_timesteps, reset_num_timesteps=False)
        seconds += time.process_time() - start
        evaluation_env = create_env(env_id, rescale_action=True)
        yield timesteps, compute_mean_return(evaluation_env, select_action, EVALUATION_EPISODES[env_id]), seconds


def train_plugin(algorithm, env_id, seed, budget):
    model = ALGORITHMS[algorithm]("MlpPolicy", create_env(env_id), seed=seed)
    start = time.process_time()
    model.learn(budget)
    seconds = time.process_time() - start
    mean_return = compute_mean_return(
        create_env(env_id),
        lambda observation: model.predict(observation, deterministic=True)[0][()],
        EVALUATION_EPISODES[env_id],
    )
    yield budget, mean_return, seconds


def evaluate_fixed_policy(algorithm, env_id, seed):
    env = create_env(env_id)
    env.action_space.seed(seed)
    select_action = env.select_reference_action if algorithm == "reference" else lambda _: env.action_space.sample()
    yield 0, compute_mean_return(env, select_action, EVALUATION_EPISODES[env_id]), 0.0


def run_job(job):
    algorithm, env_id, seed, budget = job
    if algorithm == "ppo":
        results = train_ppo(env_id, seed, budget)
    else:
        results = train_plugin(*job) if algorithm in ALGORITHMS else evaluate_fixed_policy(algorithm, env_id, seed)
    return pd.DataFrame([(algorithm, env_id, seed, *result) for result in results], columns=COLUMNS)


def list_jobs(algorithms, env_ids, seed_count, budget):
    """The runs that have no record yet, seed by seed."""
    recorded = set(pd.read_csv(RECORDS_PATH)[COLUMNS[:4]].itertuples(index=False, name=None))
    for seed, env_id, algorithm in itertools.product(range(seed_count), env_ids, algorithms):
        applies = {"ppo": env_id not in TASKS, "random": seed == 0, "reference": seed == 0 and env_id in TASKS}
        job = algorithm, env_id, seed, 0 if algorithm in ("random", "reference") else budget
        if applies.get(algorithm, True) and job not in recorded:
            yield job


def get_returns(records, algorithm, env_id, timesteps=TOTAL_TIMESTEPS):
    return records.mean_return[
        (records.algorithm == algorithm) & (records.env == env_id) & (records.timesteps == timesteps)
    ]


def format_number(value):
    return np.format_float_positional(value, precision=4 if abs(value) >= 1000 else 3, fractional=False, trim="-")


def format_statistics(returns):
    """The cells for the mean with its 95% interval, the interquartile mean and the worst seed."""
    mean, margin = map(format_number, compute_confidence_interval(returns))
    return f"{mean} ± {margin}", format_number(stats.trim_mean(returns, 0.25)), format_number(returns.min())


def format_task_table(records):
    rows = []
    for env_id in TASKS:
        random_return, reference = (get_returns(records, name, env_id, 0).mean() for name in ("random", "reference"))
        row = [env_id, "yes" if env_id in TUNING_TASKS else "no", *map(format_number, (random_return, reference))]
        for algorithm in ALGORITHMS:
            returns = get_returns(records, algorithm, env_id)
            worst_fraction = (returns.min() - random_return) / (reference - random_return)
            row.append(f"{format_number(returns.mean())} ({worst_fraction:.1%})")
        rows.append(row)
    return format_markdown_table(["Env", "Tuned on", "Random", "Reference", *ALGORITHMS], rows)


def format_env_table(records, algorithm, ppo_timesteps):
    """One row for each Gymnasium env, with the verdict against PPO after ``ppo_timesteps``."""
    rows = []
    for env_id in TUNING_ENVS | HELD_OUT_ENVS:
        returns, ppo_returns = (
            get_returns(records, algorithm, env_id),
            get_returns(records, "ppo", env_id, ppo_timesteps),
        )
        tolerance = MATCH_TOLERANCE * abs(ppo_returns.mean() - get_returns(records, "random", env_id, 0).mean())
        difference = returns.mean() - ppo_returns.mean()
        verdict = "above" if difference > tolerance else "level" if difference >= -tolerance else "below"
        tuned_on, seed_counts = "yes" if env_id in TUNING_ENVS else "no", f"{len(returns)}, {len(ppo_returns)}"
        rows.append(
            [env_id, tuned_on, seed_counts, *format_statistics(returns), format_number(ppo_returns.mean()), verdict]
        )
    headers = ["Env", "Tuned on", "Seeds", algorithm, "IQM", "Worst seed", f"PPO, {ppo_timesteps // 1000}k", "Verdict"]
    return format_markdown_table(headers, rows)


def format_long_run_table(records):
    groups = records[records.timesteps == LONG_TIMESTEPS].groupby(["env", "algorithm"])
    rows = [
        [*key, str(len(runs)), *format_statistics(runs.mean_return), f"{runs.seconds.mean():.0f}"]
        for key, runs in groups
    ]
    return format_markdown_table(["Env", "Algorithm", "Seeds", "Return", "IQM", "Worst seed", "CPU seconds"], rows)


def print_tables(records):
    print(format_task_table(records))
    print(format_env_table(records, "reinforce", TOTAL_TIMESTEPS))
    print(format_env_table(records, "actor_critic", 2 * TOTAL_TIMESTEPS))
    print(format_long_run_table(records))
    runs = records[~records.env.isin(TASKS) & records.timesteps.between(1, 2 * TOTAL_TIMESTEPS)]
    print(runs.pivot_table("seconds", ["algorithm", "timesteps"], "env").dropna(axis=1).round(1))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("algorithms", nargs="*", choices=[*ALGORITHMS, "ppo", "random", "reference"])
    parser.add_argument("--envs", nargs="+")
    parser.add_argument("--long", action="store_true", help=f"{LONG_TIMESTEPS:,} steps, by default on locomotion envs")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--workers", type=int, default=1)
    arguments = parser.parse_args()
    env_ids, budget = (LONG_RUN_ENVS, LONG_TIMESTEPS) if arguments.long else (EVALUATION_EPISODES, TOTAL_TIMESTEPS)
    jobs = list_jobs(arguments.algorithms, arguments.envs or env_ids, arguments.seeds, budget)
    for rows in map_unordered(run_job, jobs, arguments.workers):
        rows.to_csv(RECORDS_PATH, mode="a", header=False, index=False, float_format="%.6g")
    print_tables(pd.read_csv(RECORDS_PATH))


if __name__ == "__main__":
    main()
