"""``SetPolicy`` and groups on the envs in examples/, beside optima, heuristics and sb3-contrib's MaskablePPO.

python benchmarks/sets.py routing packing --seeds 1
python benchmarks/sets.py load_balancing --seeds 3 --variance
python benchmarks/sets.py    # only prints the records

Each finished run is appended to sets.csv, and a run that is already recorded there is skipped.
"""

import argparse
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import set_heuristics as heuristics
import torch as th
from gymnasium.wrappers import FlattenObservation
from sb3_contrib import MaskablePPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.utils import LinearSchedule

from sb3_pg import Reinforce
from sb3_pg.analysis import measure_variance
from sb3_pg.envs.spaces import map_leaves

sys.path.append(str(Path(__file__).parent.parent / "examples"))
from load_balancing import LoadBalancingEnv
from packing import PackingEnv
from routing import RoutingEnv

RECORDS_PATH = Path(__file__).parent / "sets.csv"
COLUMNS = ["task", "item_count", "method", "seed", "timesteps", "seconds", "score", "difference", "margin"]
FIRST_EVALUATION_SEED, INSTANCE_COUNT, TRANSFER_INSTANCE_COUNT = 10_000, 1000, 200
GROUP_SIZE = 4


class Continuation(NamedTuple):
    """A run that continues the previous one with groups. Its learning rate and entropy weight fall to 0."""

    timesteps: int
    learning_rate: float
    ent_coef: float
    n_episodes: int


class Task(NamedTuple):
    env_class: type
    #: The training size, and a larger one on which the same agent is evaluated too.
    item_counts: tuple[int, int]
    n_envs: int
    timesteps: int
    policy_kwargs: dict
    #: Each method is compared with the first of these, on the same instances.
    solvers: dict
    #: Baselines that train on as many episodes without groups. If there is none, MaskablePPO is the peer.
    other_baselines: tuple[str, ...] = ()
    continuations: tuple[Continuation, ...] = ()


TASKS = {
    "routing": Task(
        RoutingEnv,
        (20, 50),
        32,
        1_500_000,
        {"ignore_masked_items": True},
        {
            "farthest_insertion": heuristics.solve_tour_by_farthest_insertion,
            "nearest_neighbor": heuristics.solve_tour_by_nearest_neighbor,
            "optimum": heuristics.solve_tour_exactly,
        },
        continuations=(Continuation(1_200_000, 2e-3, 0.15, 128), Continuation(1_800_000, 2e-3, 0.05, 384)),
    ),
    "packing": Task(
        PackingEnv,
        (50, 100),
        16,
        500_000,
        {"ignore_masked_items": True, "n_layers": 1},
        {
            "greedy": heuristics.solve_knapsack_greedily,
            "reduced_value": heuristics.solve_knapsack_by_reduced_value,
            "optimum": heuristics.solve_knapsack_exactly,
        },
    ),
    "load_balancing": Task(
        LoadBalancingEnv,
        (5, 10),
        16,
        100_000,
        {"n_layers": 1},
        {
            "earliest_completion": heuristics.dispatch_to_earliest_completion,
            "shortest_wait": heuristics.dispatch_to_shortest_wait,
        },
        ("leave_one_out", "linear", "replay"),
    ),
}


class CpuTimeLimit(BaseCallback):
    def __init__(self, seconds):
        super().__init__()
        self.end_time = time.process_time() + seconds

    def _on_step(self):
        return time.process_time() < self.end_time


def create_instances(task, item_count):
    """Envs that have been reset to the evaluation instances, and their observations."""
    count = INSTANCE_COUNT if item_count == task.item_counts[0] else TRANSFER_INSTANCE_COUNT
    envs = [task.env_class(item_count) for _ in range(count)]
    return envs, [env.reset(seed=FIRST_EVALUATION_SEED + index)[0] for index, env in enumerate(envs)]


def score_solver(solver, task, item_count):
    return np.array([solver(env) for env in create_instances(task, item_count)[0]])


def score_model(model, task, item_count):
    """The absolute return of one deterministic episode on each instance."""
    envs, observations = create_instances(task, item_count)
    returns, running = np.zeros(len(envs)), dict(enumerate(observations))
    while running:
        masks = np.array([envs[i].action_masks() for i in running]) if hasattr(envs[0], "action_masks") else None
        batch = map_leaves(lambda *leaves: np.stack(leaves), *running.values())
        if isinstance(model, MaskablePPO):
            batch = np.hstack([batch[key].reshape(len(running), -1) for key in envs[0].observation_space])
        actions, _ = model.predict(batch, deterministic=True, action_masks=masks)
        for index, action in zip(list(running), actions, strict=True):
            running[index], reward, terminated, *_ = envs[index].step(action)
            returns[index] += reward
            if terminated:
                del running[index]
    return np.abs(returns)


def create_reinforce(task, method, seed):
    arguments = {"group_size": GROUP_SIZE} if method == "groups" else {"baseline": method}
    env, episode_count = make_vec_env(task.env_class, task.n_envs), GROUP_SIZE * task.n_envs
    return Reinforce(
        "SetPolicy", env, n_episodes=episode_count, gamma=1.0, policy_kwargs=task.policy_kwargs, seed=seed, **arguments
    )


def train_model(task_name, method, seed, model_directory):
    """The trained model and its CPU seconds. MaskablePPO gets as many as the run with groups took."""
    task, earlier_seconds = TASKS[task_name], 0.0
    if method.startswith("groups_"):
        stage = int(method.removeprefix("groups_"))
        previous_method, run = f"groups_{stage - 1}".removesuffix("_1"), task.continuations[stage - 2]
        earlier_seconds = read_records(task_name, previous_method, seed).seconds.iloc[0]
        model = Reinforce.load(
            model_directory / f"{task_name}_{previous_method}_{seed}",
            make_vec_env(task.env_class, task.n_envs),
            learning_rate=LinearSchedule(run.learning_rate, 0, 1),
            ent_coef=LinearSchedule(run.ent_coef, 0, 1),
            n_episodes=run.n_episodes,
        )
        arguments = (run.timesteps,)
    elif method == "maskable_ppo":
        seconds = read_records(task_name, "groups", seed).seconds.iloc[0]
        # MultiInputPolicy flattens in the same way, but torch's ModuleDict rejects the key "items".
        env = make_vec_env(task.env_class, task.n_envs, wrapper_class=FlattenObservation)
        model = MaskablePPO("MlpPolicy", env, n_steps=128, batch_size=256, gamma=1.0, seed=seed, device="cpu")
        arguments = 10**9, CpuTimeLimit(seconds)
    else:
        model, arguments = create_reinforce(task, method, seed), (task.timesteps,)
    start = time.process_time()
    return model.learn(*arguments), earlier_seconds + time.process_time() - start


def read_records(task_name, method, seed):
    records = pd.read_csv(RECORDS_PATH)
    return records[(records.task == task_name) & (records.method == method) & (records.seed == seed)]


def run_method(task_name, method, seed, model_directory):
    """Append the mean score, and its difference from the first solver's with the 95% margin, for each size."""
    task, rows = TASKS[task_name], []
    model, seconds = (None, 0.0) if method in task.solvers else train_model(task_name, method, seed, model_directory)
    if model:
        model.save(model_directory / f"{task_name}_{method}_{seed}")
    # MaskablePPO's layers have a fixed size, and large optima are slow.
    for item_count in task.item_counts[:1] if method in ("maskable_ppo", "optimum") else task.item_counts:
        scores = score_model(model, task, item_count) if model else score_solver(task.solvers[method], task, item_count)
        differences = scores - score_solver(next(iter(task.solvers.values())), task, item_count)
        margin = 1.96 * differences.std(ddof=1) / np.sqrt(len(scores))
        timesteps = model.num_timesteps if model else 0
        rows.append(
            [task_name, item_count, method, seed, timesteps, seconds, scores.mean(), differences.mean(), margin]
        )
    pd.DataFrame(rows).to_csv(RECORDS_PATH, mode="a", header=False, index=False, float_format="%.6g")


def print_variances(task):
    """Every baseline's variance on equally many episodes, at three stages of training with groups."""
    model = create_reinforce(task, "groups", seed=0)
    for timesteps in (0, task.timesteps, 3 * task.timesteps):
        model.learn(timesteps)
        report = measure_variance(model, n_episodes=1280, n_fit_episodes=512, gae_lambdas=())
        print(f"After {timesteps} further steps:\n{report}\n", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="*", choices=TASKS)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--variance", action="store_true", help="also measure each baseline's variance")
    parser.add_argument("--out", type=Path, default=Path("logs/sets"), help="the directory for trained models")
    arguments = parser.parse_args()
    th.set_num_threads(1)
    for task_name in arguments.tasks:
        task = TASKS[task_name]
        if arguments.variance:
            print_variances(task)
        learners = [
            "groups",
            *(f"groups_{stage}" for stage in range(2, len(task.continuations) + 2)),
            *(task.other_baselines or ["maskable_ppo"]),
        ]
        jobs = [(method, seed) for seed in range(arguments.seeds) for method in learners]
        for method, seed in [*jobs, *((name, 0) for name in task.solvers)]:
            if read_records(task_name, method, seed).empty:
                run_method(task_name, method, seed, arguments.out)
    print(pd.read_csv(RECORDS_PATH).sort_values(COLUMNS[:4]).to_string(index=False))


if __name__ == "__main__":
    main()
