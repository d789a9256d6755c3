"""The steps that workers have taken, presented to callbacks afterwards."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_pg.envs.normalization import get_raw_observations
from sb3_pg.envs.spaces import Observation, map_leaves
from sb3_pg.policies.sequences import HiddenState, stack_hidden_state
from sb3_pg.rollouts.collector import Collector, Transition
from sb3_pg.rollouts.rollout import Rollout
from sb3_pg.rollouts.storage import RolloutStorage
from sb3_pg.rollouts.workers.merging import concatenate_columns


class StepRecord(NamedTuple):
    """What callbacks may read of a worker's steps and its ``Rollout`` lacks. Arrays have shape (T, envs, ...)."""

    infos: list[list[dict[str, Any]]]
    #: In the actor's shape and dtype.
    actions: np.ndarray
    #: The ``stack_hidden_state`` of a recurrent policy before each step, or None.
    hidden_states: np.ndarray | None
    #: The observations after each step, as a ``VecNormalize`` received them, or None without one.
    raw_observations: Observation | None


class StepRecorder:
    """Builds a ``StepRecord`` in a worker."""

    def __init__(self, env: VecEnv) -> None:
        self._normalizer = unwrap_vec_normalize(env)
        self._rows: list[tuple[Any, ...]] = []

    def add_transition(self, transition: Transition) -> bool:
        """A ``StepHook`` that never stops collection."""
        self._rows.append(
            (
                transition.infos,
                transition.actions,
                transition.hidden_state and stack_hidden_state(transition.hidden_state),
                self._normalizer and get_raw_observations(self._normalizer),
            )
        )
        return True

    def create_record(self) -> StepRecord | None:
        """The record, or None if the worker's share had no steps."""
        if not self._rows:
            return None
        infos, *columns = zip(*self._rows, strict=True)
        arrays = [None if rows[0] is None else map_leaves(lambda *leaves: np.stack(leaves), *rows) for rows in columns]
        return StepRecord(list(infos), *arrays)  # type: ignore[arg-type]


class _CompleteStorage(RolloutStorage):
    """A ``Rollout`` as a storage, of which the first ``row_count`` rows count as filled."""

    def __init__(self, rollout: Rollout) -> None:
        self._rollout, self.row_count = rollout, 0

    def get_arrays(self) -> dict[str, Any]:
        return vars(self._rollout)


def iterate_transitions(
    collector: Collector, rollout: Rollout, records: Sequence[StepRecord | None], env_counts: Sequence[int]
) -> Iterator[tuple[Transition, int]]:
    """Each row of the merged ``rollout``, and the number of envs that took a step in it."""
    storage, converter, n_envs = _CompleteStorage(rollout), collector.space_converter, sum(env_counts)
    normalizer = unwrap_vec_normalize(collector.env)
    infos = [record.infos if record else [] for record in records]
    actions, hidden_states, raw_observations = (
        concatenate_columns([record and getattr(record, name) for record in records], env_counts)
        for name in ("actions", "hidden_states", "raw_observations")
    )

    def get_observations(row: int) -> Observation:
        if row == len(rollout.dones):
            return rollout.last_observations
        return map_leaves(
            lambda leaf, space: leaf[row].reshape(n_envs, *space.shape), rollout.observations, rollout.observation_space
        )

    next_observations = get_observations(0)
    for row, dones in enumerate(rollout.dones):
        observations, next_observations = next_observations, get_observations(row + 1)
        row_infos: list[dict[str, Any]] = []
        step_count = 0
        for rows, env_count in zip(infos, env_counts, strict=True):
            has_step = row < len(rows)
            row_infos += rows[row] if has_step else [{"is_padding": True} for _ in range(env_count)]
            step_count += env_count * has_step
        if normalizer is not None:
            normalizer.old_obs = map_leaves(lambda leaf, row=row: leaf[row], raw_observations)
            normalizer.old_reward = rollout.rewards[row].copy()
        hidden_state: HiddenState = None if hidden_states is None else tuple(hidden_states[row].transpose(1, 2, 0, 3))
        storage.row_count = row
        transition = Transition(
            storage,
            observations,
            None if rollout.action_masks is None else rollout.action_masks[row],
            actions[row],
            converter.to_env(actions[row]),
            converter.from_network(next_observations),
            rollout.rewards[row],
            dones.copy(),
            row_infos,
            hidden_state,
            rollout.episode_starts[row],
        )
        yield transition, step_count
