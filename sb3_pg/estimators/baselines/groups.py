"""The baseline for groups of episodes that share a reset seed."""

from typing import Any

import numpy as np

from sb3_pg.envs.spaces import get_leaves
from sb3_pg.estimators.baselines.base import Baseline
from sb3_pg.estimators.batch import Batch

_DECAY = 0.8  # the weight that earlier batches keep at each fit


class GroupBaseline(Baseline):
    """b_t = mean G_t + β · (mean R_t − R_t), with both means over the other episodes of the group.

    R_t = Σ_{k<t} r_k is determined before a_t, so it adds no bias. β = 0 compares rewards-to-go (Kool et al., 2019;
    Mao et al., 2019), and β = 1 whole returns, which suits tasks whose episodes earn the same rewards in another order.
    A mean that included the episode itself, as in POMO and GRPO, would scale the expected gradient by 1 − 1 / K.

    :param fits_slope: fit β to earlier batches by least squares, instead of leaving it at 0
    """

    min_episodes = 2

    def __init__(self, group_size: int, fits_slope: bool = True) -> None:
        self.group_size, self.fits_slope = group_size, fits_slope
        self.covariance = self.variance = 0.0

    def predict(self, batch: Batch) -> np.ndarray:
        groups = find_groups(batch, self.group_size)
        _check_initial_observations(batch, groups)
        mean_returns, reward_deficits = _compare_with_group(batch, groups)
        return mean_returns + (self.covariance / self.variance if self.variance else 0.0) * reward_deficits

    def fit(self, batch: Batch, rng: np.random.Generator) -> None:
        if self.fits_slope:
            mean_returns, reward_deficits = _compare_with_group(batch, find_groups(batch, self.group_size))
            self.covariance = _DECAY * self.covariance + float(reward_deficits @ (batch.returns - mean_returns))
            self.variance = _DECAY * self.variance + float(reward_deficits @ reward_deficits)

    def state_dict(self) -> dict[str, Any]:
        return {"covariance": self.covariance, "variance": self.variance} if self.fits_slope else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state if self.fits_slope else {})


def find_groups(batch: Batch, group_size: int) -> np.ndarray:
    """(groups, group_size): the episode numbers in each group, which are consecutive episodes of one env."""
    env_indices = _get_env_indices(batch)
    if (np.bincount(env_indices) % group_size).any():
        raise ValueError(
            f"The episode count of each env must be a multiple of group_size={group_size}; got "
            f"{np.bincount(env_indices).tolist()}. Do not discard episodes of a group."
        )
    return np.argsort(env_indices, kind="stable").reshape(-1, group_size)


def compute_group_indices(batch: Batch, group_size: int) -> np.ndarray:
    """(n,): the index of each step's group."""
    if group_size == 1:
        return batch.episodes
    return (np.argsort(find_groups(batch, group_size), axis=None) // group_size)[batch.episodes]


def _get_env_indices(batch: Batch) -> np.ndarray:
    """(n_episodes,): the env in which each episode ran."""
    assert batch.rollout is not None
    return batch.rows[batch.times == 0] % batch.rollout.valid_steps.shape[1]


def _compare_with_group(batch: Batch, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean return of the group's other episodes, and their mean R_t minus this episode's. Both have shape (n,)."""
    assert batch.rollout is not None
    steps = batch.episodes, batch.times
    returns, rewards = np.zeros((2, batch.n_episodes, batch.times.max() + 1))  # 0 after an episode's end
    returns[steps], rewards[steps] = batch.returns, batch.rollout.rewards.take(batch.rows)
    if batch.has_total_returns:
        return _average_other_episodes(returns[:, :1], groups)[batch.episodes, 0], np.zeros(len(batch))
    earlier_rewards = np.pad(rewards[:, :-1], ((0, 0), (1, 0))).cumsum(axis=1)
    # Subtracting a group member's values first keeps equal rewards from leaving a rounding error to fit.
    earlier_rewards[groups] -= earlier_rewards[groups[:, :1]]
    deficits = _average_other_episodes(earlier_rewards, groups) - earlier_rewards
    return _average_other_episodes(returns, groups)[steps], deficits[steps]


def _average_other_episodes(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """For each row of ``values`` (n_episodes, T), the mean of the other rows of its group."""
    means, members = np.empty_like(values), values[groups]
    means[groups] = (members.sum(axis=1, keepdims=True) - members) / (groups.shape[1] - 1)
    return means


def _check_initial_observations(batch: Batch, groups: np.ndarray) -> None:
    rows = batch.rows[batch.times == 0][groups]
    for leaf in get_leaves(batch.stored_observations):
        differs = (leaf[rows] != leaf[rows[:, :1]]).reshape(len(groups), -1).any(axis=1)
        if differs.any():
            raise ValueError(
                f"group_size={groups.shape[1]} requires reset(seed=s) to repeat the initial observation, but env "
                f"{_get_env_indices(batch)[groups[differs.argmax(), 0]]} returned different ones for the same seed. "
                "Call super().reset(seed=seed) in reset, draw random numbers only from self.np_random, and keep no "
                "state between episodes. EnvPool ignores reset seeds."
            )
