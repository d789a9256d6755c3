"""The learner's side of collection in workers, behind the interface of the local ``Collector``."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_pg.envs.normalization import PendingStatistics
from sb3_pg.envs.vec_env import get_layers
from sb3_pg.policies.network import Network
from sb3_pg.rollouts.collector import Collector, StepHook
from sb3_pg.rollouts.criteria import StoppingCriterion
from sb3_pg.rollouts.rollout import Rollout
from sb3_pg.rollouts.workers.merging import merge_rollouts, merge_states
from sb3_pg.rollouts.workers.replay import iterate_transitions
from sb3_pg.rollouts.workers.serialization import serialize_policy
from sb3_pg.rollouts.workers.vec_env import WorkerVecEnv
from sb3_pg.rollouts.workers.worker import ResetArguments, Share, Task
from sb3_pg.rollouts.workers.wrappers import describe_wrappers, find_unsupported_wrapper, record_episodes


def create_collector(env: VecEnv, network: Network, rng: np.random.Generator, sde_sample_freq: int = -1) -> Collector:
    """The collector for ``env``: one that runs in its workers if it has any, and otherwise the local one."""
    if isinstance(get_layers(env)[-1], WorkerVecEnv):
        if (wrapper := find_unsupported_wrapper(env)) is None:
            return WorkerCollector(env, network, rng, sde_sample_freq)
        warnings.warn(
            f"Workers cannot replicate this {type(wrapper).__name__} around their WorkerVecEnv, so every step makes a "
            "round trip, as with SubprocVecEnv. Use a Gymnasium wrapper around each env instead.",
            stacklevel=1,
        )
    return Collector(env, network, rng, sde_sample_freq)


class WorkerCollector(Collector):
    """Divides the criterion among the workers of a ``WorkerVecEnv``, and merges their rollouts in worker order.

    The workers hold the running episodes. ``state`` is a copy, whose ``episode_step_counts`` of None still resets them.
    """

    _base_env: WorkerVecEnv

    def collect_rollout(
        self, criterion: StoppingCriterion, *, reset_seed: int | None = None, on_step: StepHook | None = None
    ) -> Rollout | None:
        """As in ``Collector``, except that ``on_step`` receives the steps once all of them have been taken."""
        state, normalizer = self.state, self._normalizer
        env_counts = [envs.stop - envs.start for envs in self._base_env.env_slices]
        statistics = PendingStatistics(normalizer) if normalizer and normalizer.training else None
        shares = self._collect_shares(criterion.split_among_workers(env_counts), reset_seed, on_step is not None)
        initial_statistics = statistics.compute_statistics() if statistics else None
        rollout = merge_rollouts([share.rollout for share in shares], initial_statistics)
        final_infos = self._sort_final_infos(shares)
        record_episodes(self.env, [info for infos in final_infos.values() for info in infos])

        continue_training = True
        if on_step is None:
            state.timestep_count += rollout.dones.size - rollout.padding_count
            state.final_infos += [info for infos in final_infos.values() for info in infos]
        else:
            transitions = iterate_transitions(self, rollout, [share.steps for share in shares], env_counts)
            for row, (transition, step_count) in enumerate(transitions):
                state.timestep_count += step_count
                continue_training = on_step(transition)
                state.observations, state.dones = transition.next_observations, transition.dones
                state.final_infos += final_infos.get(row, ())
                if not continue_training:
                    break
            if statistics is not None and self.is_stale():  # a callback has stepped the env
                statistics.restore_normalizer()
            if not np.isfinite(rollout.rewards).all():
                self._raise_nonfinite_error("reward", rollout.rewards.T)

        vars(state).update(merge_states([share.state for share in shares]))
        return rollout if continue_training else None

    def _collect_shares(
        self, criteria: Sequence[StoppingCriterion], reset_seed: int | None, records_steps: bool
    ) -> list[Share]:
        state, policy, wrappers = self.state, serialize_policy(self.network.policy), describe_wrappers(self.env)
        seeds = self.rng.integers(2**63, size=len(criteria)).tolist()
        continues_episodes = not (state.observations is None or state.episode_step_counts is None or self.is_stale())
        state.episode_step_counts = None
        self._expected_call_count = self._call_counter.value = self._call_counter.value + 1  # for other collectors

        def create_task(index: int, reset_arguments: ResetArguments) -> Task:
            return Task(
                policy,
                self._noise_period,
                wrappers,
                criteria[index],
                seeds[index],
                None if reset_seed is None else reset_seed + self._base_env.env_slices[index].start,
                reset_arguments,
                continues_episodes,
                state.timestep_count,
                records_steps,
            )

        return self._base_env.collect_shares(create_task)

    @staticmethod
    def _sort_final_infos(shares: Sequence[Share]) -> dict[int, list[dict[str, Any]]]:
        """The last info of each valid episode, by the row in which it ended."""
        infos_by_row: dict[int, list[dict[str, Any]]] = {}
        for rollout, state, *_ in shares:
            rows = (rollout.dones & rollout.valid_steps).nonzero()[0].tolist()
            for row, info in zip(rows, state.final_infos, strict=True):
                infos_by_row.setdefault(row, []).append(info)
        return dict(sorted(infos_by_row.items()))
