"""The example envs return their stated objectives, and the benchmark's exact solvers agree with brute force."""

import itertools
import runpy
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[2]
HEURISTICS = runpy.run_path(str(ROOT / "benchmarks" / "set_heuristics.py"))


def create_instance(module_name, class_name, item_count, seed):
    env = runpy.run_path(str(ROOT / "examples" / f"{module_name}.py"))[class_name](item_count)
    assert env.reset(seed=seed)[0] in env.observation_space
    return env


def compute_return(env, actions):
    observations, rewards, terminations, *_ = zip(*map(env.step, actions), strict=True)
    assert all(map(env.observation_space.contains, observations))
    assert terminations[-1]
    assert not any(terminations[:-1])
    return sum(rewards)


@pytest.mark.parametrize("seed", range(3))
def test_shortest_tour_matches_routing_return_and_exact_solver(seed):
    env = create_instance("routing", "RoutingEnv", 7, seed)
    tours = np.array([(0, *order, 0) for order in itertools.permutations(range(1, 7))])
    lengths = np.abs(np.diff(env.cities[tours])).sum(axis=1)
    assert HEURISTICS["solve_tour_exactly"](env) == pytest.approx(lengths.min())
    assert np.isclose(HEURISTICS["solve_tour_by_farthest_insertion"](env), lengths).any()
    assert compute_return(env, tours[lengths.argmin(), 1:-1]) == pytest.approx(-lengths.min())


@pytest.mark.parametrize("seed", range(3))
def test_best_subset_matches_packing_return_and_exact_solver(seed):
    env = create_instance("packing", "PackingEnv", 8, seed)
    subsets = np.array(list(itertools.product([0, 1], repeat=8)))
    values = (subsets @ env.values) * (subsets @ env.weights <= 2)
    assert HEURISTICS["solve_knapsack_exactly"](env) == pytest.approx(values.max())
    assert compute_return(env, np.flatnonzero(subsets[values.argmax()])) == pytest.approx(values.max())


def test_load_balancing_return_is_mean_response_time():
    env = create_instance("load_balancing", "LoadBalancingEnv", 2, 0)
    arrival_times, servers = np.cumsum([0, *env.intervals[:-1]]), np.arange(len(env.intervals)) % 2
    free_times, response_times = [0.0, 0.0], []
    for arrival_time, size, server in zip(arrival_times, env.sizes, servers, strict=False):
        free_times[server] = max(free_times[server], arrival_time) + size / env.speeds[server]
        response_times.append(free_times[server] - arrival_time)
    assert compute_return(env, servers) == pytest.approx(-np.mean(response_times))
