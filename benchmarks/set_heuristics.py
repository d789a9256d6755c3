"""Optima and classical heuristics for the envs in examples/. Each takes an env after ``reset`` and gives a score."""

import itertools

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, milp
from scipy.sparse.csgraph import connected_components


def play_episode(env, select_action):
    total_reward, terminated = 0.0, False
    while not terminated:
        _, reward, terminated, *_ = env.step(select_action(env))
        total_reward += reward
    return abs(total_reward)


def _solve_binary_program(costs, constraints):
    result = milp(costs, constraints=constraints, integrality=1, bounds=Bounds(0, 1), options={"mip_rel_gap": 0})
    return result.x.round().astype(bool)


def solve_tour_exactly(env):
    """Select two edges at each city, and forbid each subtour that appears (Dantzig et al., 1954)."""
    city_count = len(env.distances)
    edges = np.array(list(itertools.combinations(range(city_count), 2))).T
    constraints = [LinearConstraint((edges == np.arange(city_count)[:, None, None]).any(axis=1), 2, 2)]
    while True:
        is_selected = _solve_binary_program(env.distances[*edges], constraints)
        adjacency = np.zeros_like(env.distances)
        adjacency[*edges] = is_selected
        subtour_count, labels = connected_components(adjacency, directed=False)
        if subtour_count == 1:
            return env.distances[*edges] @ is_selected
        is_inside = (labels[edges] == np.arange(subtour_count)[:, None, None]).all(axis=1)
        constraints.append(LinearConstraint(is_inside, ub=np.bincount(labels) - 1))


def solve_tour_by_nearest_neighbor(env):
    return play_episode(env, lambda env: np.where(env.is_unvisited, env.distances[env.current], np.inf).argmin())


def solve_tour_by_farthest_insertion(env):
    """Start from an end of the longest edge. Insert the city farthest from the tour where it adds the least length."""
    distances = env.distances
    tour = [distances.max(axis=1).argmax()]
    while len(tour) < len(distances):
        city, successors = distances[tour].min(axis=0).argmax(), np.roll(tour, -1)
        added_lengths = distances[tour, city] + distances[city, successors] - distances[tour, successors]
        tour.insert(added_lengths.argmin() + 1, city)
    return distances[tour, np.roll(tour, -1)].sum()


def solve_knapsack_exactly(env):
    return env.values @ _solve_binary_program(-env.values, LinearConstraint(env.weights, ub=env.free_capacity))


def solve_knapsack_greedily(env):
    """Pack the item with the best ratio of value to weight among those that fit, until none fits."""
    return play_episode(env, lambda env: np.where(env.is_legal, env.ratios, -1).argmax())


def solve_knapsack_by_reduced_value(env):
    """Pack the legal item that is largest in the env's feature value − price · weight."""
    return play_episode(env, lambda env: np.where(env.is_legal, env.get_observation()["items"][:, 2], -2).argmax())


def dispatch_to_shortest_wait(env):
    return play_episode(env, lambda env: np.lexsort([-env.speeds, env.waiting_times])[0])


def dispatch_to_earliest_completion(env):
    return play_episode(env, lambda env: (env.waiting_times + env.sizes[env.job_index] / env.speeds).argmin())
