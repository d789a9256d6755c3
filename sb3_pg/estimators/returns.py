"""Returns and advantages, as pure functions of arrays.

Every array has shape (T, n_envs): time runs down the rows, and one column holds one env's consecutive episodes.
``starts[t]`` and ``dones[t]`` say that step t was the first or the last of its episode.
"""

import numpy as np


def compute_reverse_scan(terms: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """Solve x_t = terms_t + factors_t · x_{t+1}, with x_T = 0.

    Each iteration doubles the number of terms summed, so it takes log T array operations instead of T.
    """
    _check_shapes(terms, factors)
    total, factors = terms.astype(np.float64), factors.astype(np.float64)
    stride = 1
    while stride < len(total) and factors.any():
        total[:-stride] += factors[:-stride] * total[stride:]
        factors[:-stride] = factors[:-stride] * factors[stride:]
        factors[-stride:] = 0
        stride *= 2
    return total


def compute_reward_to_go(rewards: np.ndarray, dones: np.ndarray, gamma: float) -> np.ndarray:
    """G_t = Σ_{k≥t} γ^(k−t) r_k, up to the end of the episode (Williams, 1992; Sutton and Barto, 2018, eq. 3.11)."""
    return compute_reverse_scan(rewards, gamma * ~dones)


def compute_episode_returns(reward_to_go: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """G_0 = Σ_k γ^k r_k, the first step's reward-to-go, repeated on every step of the episode."""
    _check_shapes(reward_to_go, starts)
    return np.take_along_axis(reward_to_go, compute_episode_start_rows(starts), axis=0)


def compute_gae(
    rewards: np.ndarray, values: np.ndarray, next_values: np.ndarray, dones: np.ndarray, gamma: float, gae_lambda: float
) -> np.ndarray:
    """A_t = Σ_l (γλ)^l δ_{t+l}, with δ_t = r_t + γ V(s_{t+1}) − V(s_t) (Schulman et al., 2016).

    ``next_values`` is V(s_{t+1}): zero after termination, and the terminal observation's value after truncation.
    """
    _check_shapes(rewards, values, next_values)
    return compute_reverse_scan(rewards + gamma * next_values - values, gamma * gae_lambda * ~dones)


def compute_episode_start_rows(starts: np.ndarray) -> np.ndarray:
    """The row in which each step's episode began, or 0 if it began before the rollout."""
    return np.maximum.accumulate(np.arange(len(starts))[:, None] * starts, axis=0)


def compute_episode_times(starts: np.ndarray, initial_times: np.ndarray) -> np.ndarray:
    """Each step's t within its episode. ``initial_times`` (n_envs,) is the t of row 0."""
    start_rows = compute_episode_start_rows(starts)
    return np.arange(len(starts))[:, None] - start_rows + (start_rows == 0) * initial_times


def compute_safe_std(values: np.ndarray) -> float:
    """A standard deviation that is safe to divide by, and still proportional to the scale of ``values``."""
    return float(max(values.std(), 0.01 * abs(values.mean()), 1e-30))


def _check_shapes(*arrays: np.ndarray) -> None:
    """Broadcasting would silently mix envs or time steps."""
    if any(array.shape != arrays[0].shape for array in arrays):
        raise ValueError(f"The arrays must have one shape, (T, n_envs); got {[array.shape for array in arrays]}.")
