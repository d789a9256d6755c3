"""The object in a worker process: some of the envs, and the ``Collector`` that steps them."""

import ctypes
import pickle
import random
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch as th
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn
from threadpoolctl import threadpool_limits

from sb3_pg.envs.composite.observations import wrap_nested_observations
from sb3_pg.envs.dummy_vec_env import patch_step_wait
from sb3_pg.envs.normalization import freeze_normalizer
from sb3_pg.policies.recurrent import create_network
from sb3_pg.rollouts.collector import Collector, CollectorState
from sb3_pg.rollouts.criteria import StoppingCriterion
from sb3_pg.rollouts.rollout import Rollout
from sb3_pg.rollouts.workers.recovery import (
    CallLog,
    ResetRecorder,
    StartPoint,
    find_monitors,
    get_monitor_files,
    preserve_monitor_files,
)
from sb3_pg.rollouts.workers.replay import StepRecord, StepRecorder
from sb3_pg.rollouts.workers.serialization import deserialize_env_factories
from sb3_pg.rollouts.workers.wrappers import WrapperSpec, create_replicas, has_episode_state, update_replicas
from sb3_pg.utils.runtime import override_attribute


@dataclass
class WorkerConfig:
    """All that is needed to start a worker, or its replacement. The learner keeps it current."""

    #: The result of ``serialize_env_factories``.
    env_factories: bytes
    #: For the global generators, which an env's constructor may use.
    seed: int
    call_log: CallLog = field(default_factory=CallLog)
    monitor_files: dict[str, float] = field(default_factory=dict)
    #: For each env, the start of the first episode of the next share. Empty before the first reset.
    start_points: list[StartPoint] = field(default_factory=list)


class ResetArguments(NamedTuple):
    """What ``VecEnv.seed`` and ``VecEnv.set_options`` have set for the next reset of each env."""

    seeds: list[int | None]
    options: list[dict[str, Any]]


class Task(NamedTuple):
    """One worker's share of a batch. It is fixed in advance, so the result does not depend on timing."""

    #: The result of ``serialize_policy``.
    policy: bytes
    sde_sample_freq: int
    wrappers: list[WrapperSpec]
    criterion: StoppingCriterion
    #: For action sampling and the global generators.
    seed: int
    reset_seed: int | None
    reset_arguments: ResetArguments
    #: Whether the episodes that were running at the end of the previous share may continue.
    continues_episodes: bool
    timestep_count: int
    records_steps: bool


class Share(NamedTuple):
    """The result of a ``Task``."""

    rollout: Rollout
    state: CollectorState
    steps: StepRecord | None
    start_points: list[StartPoint]


class Worker:
    """Its public methods are the requests that a ``WorkerVecEnv`` sends."""

    def __init__(self, config: WorkerConfig, heartbeat: ctypes.c_int64) -> None:
        th.set_num_threads(1)
        threadpool_limits(1)
        _seed_global_generators(config.seed)
        self._heartbeat = heartbeat
        envs: list[Any] = []
        with preserve_monitor_files(config.monitor_files, envs):
            for create_env in deserialize_env_factories(config.env_factories):
                envs.append(wrap_nested_observations(create_env()))
                heartbeat.value += 1
        self._base = DummyVecEnv([lambda env=env: env for env in envs])  # type: ignore[misc]
        self._reset_recorders = list(map(ResetRecorder, self._base.envs))
        #: ``_base`` within the replicas of the learner's wrappers, and where collection has left it.
        self._env: VecEnv = self._base
        self._state: CollectorState | None = None
        #: The result of ``reset``, until the next step.
        self._reset_observations: Any = None
        #: Why ``step`` would give a wrong result before the next ``reset``.
        self._step_error: Exception | None = None
        config.call_log.replay_calls(self)
        if config.start_points:
            self._restart_episodes(config.start_points)

    def get_description(self) -> tuple[dict[str, Any], dict[str, float]]:
        """The attributes that the ``WorkerVecEnv`` takes from its envs, and their monitor files."""
        attributes = {name: getattr(self._base, name) for name in ("observation_space", "action_space", "metadata")}
        return attributes, get_monitor_files(self._base.envs)

    def call_method(self, name: str, *args: Any, **kwargs: Any) -> Any:
        """Call a method of the ``DummyVecEnv``."""
        if name == "env_method" and args[0] in ("reset", "step"):
            self._state = self._reset_observations = None
        return getattr(self._base, name)(*args, **kwargs)

    def reset(self, arguments: ResetArguments) -> tuple[Any, list[dict[str, Any]], list[StartPoint]]:
        self._state = self._reset_observations = self._step_error = None
        self._set_reset_arguments(arguments)
        if (seed := self._base._seeds[0]) is not None:
            _seed_global_generators(seed % 2**32)
        self._reset_observations = self._base.reset()
        return self._reset_observations, self._base.reset_infos, self._get_start_points(has_new_episodes=True)

    def step(self, actions: np.ndarray) -> tuple[VecEnvStepReturn, list[dict[str, Any]]]:
        if self._step_error is not None:
            raise self._step_error
        self._state = self._reset_observations = None
        with patch_step_wait(self._base):
            return self._base.step(actions), self._base.reset_infos

    def collect_share(self, task: Task) -> Share:
        state, self._state = self._state if task.continues_episodes else None, None
        if state is None:
            self._env = create_replicas(self._base, task.wrappers)
        update_replicas(self._env, task.wrappers)
        self._set_reset_arguments(task.reset_arguments)
        rng = np.random.default_rng(task.seed)
        _seed_global_generators(int(rng.integers(2**32)))
        collector = Collector(self._env, create_network(pickle.loads(task.policy)), rng, task.sde_sample_freq)
        collector.state = state or self._create_state(collector, task.criterion.whole_episodes)
        collector.state.timestep_count, collector.state.final_infos = task.timestep_count, []
        recorder = StepRecorder(self._env) if task.records_steps else None
        self._step_error = None
        if has_episode_state(task.wrappers):
            self._step_error = RuntimeError(
                "Call reset() before step(): the running episodes began in the workers, so VecFrameStack and "
                "VecMonitor have not seen their first steps."
            )
        on_step = recorder.add_transition if recorder else None
        with self._increment_heartbeat_on_steps(task.criterion):
            rollout = collector.collect_rollout(task.criterion, reset_seed=task.reset_seed, on_step=on_step)
        assert rollout is not None
        self._state = state = collector.state
        start_points = self._get_start_points(has_new_episodes=not np.any(state.episode_step_counts))
        return Share(rollout, state, recorder.create_record() if recorder else None, start_points)

    def close(self) -> None:
        self._base.close()

    def _increment_heartbeat_on_steps(self, criterion: StoppingCriterion) -> AbstractContextManager[None]:
        """The collector asks the criterion before every step, which costs less than an ``on_step`` hook."""
        heartbeat, is_complete = self._heartbeat, criterion.is_complete

        def increment_and_check(row_count: int) -> bool:
            heartbeat.value += 1
            return is_complete(row_count)

        return override_attribute(criterion, "is_complete", increment_and_check)

    def _create_state(self, collector: Collector, whole_episodes: bool) -> CollectorState:
        """The state after ``reset``, if that was the last call. Otherwise one that makes ``collector`` reset."""
        observations, self._reset_observations = self._reset_observations, None
        if observations is None:
            return CollectorState()
        with override_attribute(self._base, "reset", lambda: observations):  # only the replicas need a reset
            wrapped_observations = freeze_normalizer(self._env.reset, self._env)()
        dones = np.ones(self._base.num_envs, dtype=bool)
        return CollectorState(wrapped_observations, dones, collector.record_reset(whole_episodes))

    def _set_reset_arguments(self, arguments: ResetArguments) -> None:
        for index, (seed, options) in enumerate(zip(*arguments, strict=True)):
            if seed is not None:
                self._base._seeds[index] = seed
            if options:
                self._base._options[index] = options

    def _get_start_points(self, has_new_episodes: bool) -> list[StartPoint]:
        """Unless all episodes are new, a share of whole episodes begins with another reset."""
        if has_new_episodes:
            return [recorder.start_point for recorder in self._reset_recorders]
        return list(map(StartPoint.from_env, self._base.envs))

    def _restart_episodes(self, start_points: Sequence[StartPoint]) -> None:
        """Reset the envs as the replaced worker did, so that a share of whole episodes is repeated exactly."""
        for env, start_point in zip(self._base.envs, start_points, strict=True):
            start_point.restore_rng(env)
        for monitor in find_monitors(self._base.envs):
            monitor.needs_reset = True  # as allow_early_resets=False requires
        self.reset(ResetArguments([each.seed for each in start_points], [{} for _ in start_points]))
        self._step_error = ChildProcessError("A worker was replaced, which ended its episodes. Call reset().")


def _seed_global_generators(seed: int) -> None:
    """Some envs use them. SB3's ``set_random_seed`` would take a millisecond, to prepare the seeds of GPUs."""
    random.seed(seed)
    np.random.seed(seed)
    th.default_generator.manual_seed(seed)
