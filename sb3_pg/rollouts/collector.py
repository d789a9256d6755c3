"""The only loop that steps an env."""

from collections.abc import Callable
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack, VecMonitor, is_vecenv_wrapped

from sb3_pg.envs.call_tracking import has_stepped_since_reset, install_call_counter
from sb3_pg.envs.composite.paths import is_composite
from sb3_pg.envs.dummy_vec_env import patch_step_wait
from sb3_pg.envs.masks import MaskConverter
from sb3_pg.envs.normalization import (
    PendingStatistics,
    find_observation_normalizer,
    freeze_normalizer,
    get_raw_observations,
)
from sb3_pg.envs.spaces import Observation, SpaceConverter, get_category_counts, get_leaves, map_leaves
from sb3_pg.envs.terminal_observations import OverwriteDetector
from sb3_pg.envs.vec_env import (
    allows_early_reset,
    check_terminal_observations,
    create_step_function,
    get_layers,
    has_action_masks,
    was_reset_effective,
)
from sb3_pg.envs.vector import VectorEnvAdapter
from sb3_pg.policies.actors import Actor, create_actor
from sb3_pg.policies.network import Network
from sb3_pg.policies.sequences import HiddenState, stack_hidden_state
from sb3_pg.rollouts.criteria import StoppingCriterion
from sb3_pg.rollouts.rollout import SEGMENT_LENGTH, Rollout
from sb3_pg.rollouts.storage import RolloutStorage
from sb3_pg.utils.validation import is_finite_array


@dataclass
class CollectorState:
    """Where the envs are between steps. Arrays have leading dimension n_envs."""

    #: The latest observations as the env returned them, or None before the first reset.
    observations: Any = None
    #: Whether the last step ended an episode, which SB3 calls ``_last_episode_starts``.
    dones: Any = None
    #: The steps taken in each env's current episode, or −1 if its next step is an autoreset step.
    #: None during a rollout, so that one that is interrupted, or saved halfway, is followed by a reset.
    episode_step_counts: np.ndarray | None = None
    #: Steps over all envs, valid or not.
    timestep_count: int = 0
    #: The last info of each valid episode that has ended. The owner of the state removes them.
    final_infos: list[dict[str, Any]] = field(default_factory=list)
    #: A recurrent policy's memory of the running episodes, or None if it has none.
    hidden_state: HiddenState = None


class Transition(NamedTuple):
    """One step of every env, before its rewards are stored. Edits to ``rewards`` in place are therefore stored."""

    storage: RolloutStorage
    observations: Observation
    action_masks: np.ndarray | None
    #: The policy's samples, and the actions that the env received.
    actions: np.ndarray
    env_actions: np.ndarray
    next_observations: Any
    rewards: np.ndarray
    dones: np.ndarray
    infos: Any
    #: The other arguments with which the actor sampled ``actions``.
    hidden_state: HiddenState = None
    episode_starts: np.ndarray | None = None


#: Called after each step. It returns False to stop collection.
type StepHook = Callable[[Transition], bool]


class Collector:
    """Runs a policy in a ``VecEnv``.

    :param sde_sample_freq: with gSDE, the number of steps between noise samples, or −1 for once in each rollout
    """

    def __init__(self, env: VecEnv, network: Network, rng: np.random.Generator, sde_sample_freq: int = -1) -> None:
        self.env, self.network, self.rng = env, network, rng
        self.state = CollectorState()
        self._last_row_count = 0
        self._action_space = network.policy.action_space if is_composite(env.action_space) else env.action_space
        self.space_converter = SpaceConverter(env.observation_space, self._action_space, network.policy.squash_output)
        self._uses_sde = getattr(network.policy, "use_sde", False)
        self._noise_period = sde_sample_freq if self._uses_sde else -1
        self._normalizer = find_observation_normalizer(env)
        uses_masks = get_category_counts(self._action_space) and has_action_masks(env)
        self._mask_converter = MaskConverter(self._action_space) if uses_masks else None
        self._base_env: Any = get_layers(env)[-1]
        self._vec_monitors = [layer for layer in get_layers(env) if isinstance(layer, VecMonitor)]
        self._call_counter = install_call_counter(env)
        self._expected_call_count = self._call_counter.value
        self._overwrite_detector = OverwriteDetector()
        self._allows_early_reset = allows_early_reset(env)
        self._has_autoreset_steps = isinstance(self._base_env, VectorEnvAdapter) and self._base_env.has_reset_steps
        if self._has_autoreset_steps and is_vecenv_wrapped(env, VecFrameStack):
            raise ValueError(
                "VecFrameStack would mix episodes on this vector env, which uses AutoresetMode.NEXT_STEP. "
                "Create it with gym.make_vec(..., vectorization_mode='sync'), without vector wrappers."
            )
        self._actor = create_actor(network, rng, training=True)

    def collect_rollout(
        self, criterion: StoppingCriterion, *, reset_seed: int | None = None, on_step: StepHook | None = None
    ) -> Rollout | None:
        """Step until ``criterion`` is complete. Returns None if ``on_step`` stopped collection first.

        :param reset_seed: seed and reset the envs first, instead of continuing from ``state``
        """
        if (criterion_seed := criterion.pop_reset_seed()) is not None:
            reset_seed = criterion_seed
        if reset_seed is not None or self._needs_reset(criterion):
            self.state.episode_step_counts = self._reset_envs(criterion.whole_episodes, reset_seed)
        with patch_step_wait(self.env), check_terminal_observations(self.env, self._overwrite_detector):
            return self._run_steps(criterion, on_step)

    def is_stale(self) -> bool:
        """Whether anything else has reset or stepped the env since this collector last did."""
        return self._call_counter.value != self._expected_call_count

    def record_reset(self, whole_episodes: bool) -> np.ndarray:
        """Record that the env has just been reset, and return the ``episode_step_counts`` that follow.

        :param whole_episodes: treat the running episodes as incomplete, unless the reset certainly restarted them
        """
        self._expected_call_count = self._call_counter.value
        step_counts = np.zeros(self.env.num_envs, dtype=np.int64)
        if whole_episodes and (has_stepped_since_reset(self.env) or not was_reset_effective(self.env)):
            step_counts[:], self._allows_early_reset = 1, False
        if self._has_autoreset_steps:
            step_counts[~self._base_env.valid_step_mask] = -1
        return step_counts

    def _needs_reset(self, criterion: StoppingCriterion) -> bool:
        step_counts = self.state.episode_step_counts
        if self.state.observations is None or step_counts is None or self.is_stale():
            return True
        return criterion.whole_episodes and self._allows_early_reset and bool(step_counts.any())

    def _reset_envs(self, whole_episodes: bool, seed: int | None) -> np.ndarray:
        if seed is not None:
            self.env.seed(seed)
        self.state.observations = freeze_normalizer(self.env.reset, self.env)()
        self.state.dones = np.ones(self.env.num_envs, dtype=bool)
        self.state.hidden_state = self.network.create_hidden_state(self.env.num_envs)
        return self.record_reset(whole_episodes and seed is None)

    def _run_steps(self, criterion: StoppingCriterion, on_step: StepHook | None) -> Rollout | None:
        env, n_envs, state, normalizer = self.env, self.env.num_envs, self.state, self._normalizer
        initial_times, state.episode_step_counts = state.episode_step_counts, None
        assert initial_times is not None
        criterion.start_rollout(initial_times)
        mask_width = self._mask_converter.width if self._mask_converter else 0
        capacity = max(criterion.min_row_count, self._last_row_count if criterion.whole_episodes else 0)
        storage = RolloutStorage(env.observation_space, self._action_space, n_envs, capacity, mask_width)
        terminal_observations: dict[tuple[int, int], Observation] = {}
        pending_statistics = PendingStatistics(normalizer) if normalizer and normalizer.training else None
        to_network, to_env = self.space_converter.to_network, self.space_converter.to_env
        step_env = freeze_normalizer(create_step_function(env), env)
        actor = self._prepare_actor()
        state.hidden_state, hidden_states = state.hidden_state or self.network.create_hidden_state(n_envs), []
        self._check_observations(state.observations)
        all_false_mask = np.zeros(n_envs, dtype=bool)
        starts, autoresets, start_rows = initial_times == 0, initial_times < 0, -initial_times
        row, continue_training, has_autoresets = 0, True, bool(autoresets.any())
        call_counter, is_interrupted = self._call_counter, False
        call_counter.value += 1  # for other collectors of this env, since step_env may bypass the counted methods

        while continue_training and not criterion.is_complete(row):
            if on_step is not None and not actor.is_current():
                actor = self._prepare_actor()
            if self._noise_period > 0 and row % self._noise_period == 0:
                actor.reset_noise(n_envs)
            observations = to_network(state.observations)
            masks = self._read_action_masks(autoresets) if mask_width else None
            if (hidden_state := state.hidden_state) and row % SEGMENT_LENGTH == 0:
                hidden_states.append(stack_hidden_state(hidden_state))
            actions, state.hidden_state = actor.sample_actions(observations, masks, hidden_state, starts)
            storage.add_observations_and_actions(observations, actions, masks, starts, criterion.valid_steps)
            if pending_statistics is not None:
                assert normalizer is not None
                pending_statistics.add_observations(get_raw_observations(normalizer), criterion.valid_steps)
            env_actions = to_env(actions)

            next_observations, rewards, dones, infos = step_env(env_actions)
            state.timestep_count += n_envs
            if on_step is not None:
                call_count = call_counter.value
                results = next_observations, rewards, dones, infos
                continue_training = on_step(
                    Transition(storage, observations, masks, actions, env_actions, *results, hidden_state, starts)
                )
                is_interrupted = call_counter.value != call_count
            self._check_observations(next_observations)
            if not is_finite_array(rewards):
                self._raise_nonfinite_error("reward", rewards)
            storage.add_rewards_and_dones(rewards, dones)
            state.observations, state.dones = next_observations, dones
            row += 1

            starts = all_false_mask
            if np.count_nonzero(dones) or has_autoresets:
                for index in (dones & criterion.valid_steps).nonzero()[0].tolist():
                    state.final_infos.append(dict(infos[index]))  # the env may reuse its dicts
                    if (terminal := self._read_truncated_observation(infos[index], index)) is not None:
                        terminal_observations[row - 1, index] = terminal
                criterion.record_episode_ends(dones)
                if self._has_autoreset_steps:
                    starts, autoresets = autoresets, dones.copy()
                    has_autoresets = bool(np.count_nonzero(autoresets))
                    for monitor in self._vec_monitors:
                        monitor.episode_lengths[autoresets] = -1  # it will count the autoreset step
                else:
                    starts = dones.copy()
                criterion.record_episode_starts(starts, row)
                start_rows[starts] = row
                if self._uses_sde and criterion.whole_episodes:
                    actor.reset_noise(n_envs, starts)

            if is_interrupted:
                if pending_statistics is not None:
                    pending_statistics.restore_normalizer()
                running = criterion.valid_steps & ~starts
                terminal_observations |= self._end_running_episodes(running, start_rows, storage, criterion)
            if (reset_seed := criterion.pop_reset_seed()) is not None or is_interrupted:
                step_counts = self._reset_envs(criterion.whole_episodes, reset_seed)
                self._check_observations(state.observations)
                starts, autoresets, start_rows = step_counts == 0, step_counts < 0, row - step_counts
                has_autoresets = bool(autoresets.any())
                criterion.record_episode_starts(starts, row)

        self._expected_call_count, self._last_row_count = call_counter.value, row
        state.episode_step_counts = np.where(autoresets, -1, row - start_rows)
        if not continue_training:
            return None
        storage.shrink_to_fit()
        return Rollout(
            env.observation_space,
            self._action_space,
            **storage.get_arrays(),
            initial_times=initial_times,
            last_observations=to_network(state.observations),
            terminal_observations=terminal_observations,
            normalizer_statistics=pending_statistics.compute_statistics() if pending_statistics else None,
            hidden_states=np.stack(hidden_states) if hidden_states else None,
        )

    def _end_running_episodes(
        self, running: np.ndarray, start_rows: np.ndarray, storage: RolloutStorage, criterion: StoppingCriterion
    ) -> dict[tuple[int, int], Observation]:
        """Truncate the episodes that a callback has interrupted, or discard them if whole episodes are required.

        Returns the terminal observations of the truncated ones, as in ``Rollout``.
        """
        criterion.record_interruption(storage.row_count)
        storage.truncate_episodes(running)
        observations, terminal_observations = self.space_converter.to_network(self.state.observations), {}
        for index in running.nonzero()[0].tolist():
            if criterion.whole_episodes:
                storage.discard_steps(index, start_rows[index])
            else:
                terminal_observations[storage.row_count - 1, index] = map_leaves(itemgetter(index), observations)
        return terminal_observations

    def _prepare_actor(self) -> Actor:
        if not self._actor.is_current():
            self._actor = create_actor(self.network, self.rng, training=True)
        self._actor.start_rollout()
        if self._uses_sde:
            self._actor.reset_noise(self.env.num_envs)
        return self._actor

    def _read_action_masks(self, autoresets: np.ndarray) -> np.ndarray:
        assert self._mask_converter is not None
        masks = self._mask_converter.convert_to_array(self.env.env_method("action_masks"), self.env.num_envs).copy()
        if self._has_autoreset_steps:
            masks[autoresets] = True  # a finished episode may have no legal action, and needs none
        return self._mask_converter(masks, self.env.num_envs)

    def _read_truncated_observation(self, info: dict[str, Any], env_index: int) -> Observation | None:
        """The terminal observation of a truncated episode, or None if the episode terminated."""
        terminal = info.get("terminal_observation")
        if terminal is None or not info.get("TimeLimit.truncated"):
            return None
        terminal = map_leaves(np.array, terminal)  # it may be a view of an array that the env reuses
        if not all(map(is_finite_array, get_leaves(terminal))):
            raise self._create_env_error("terminal observation", env_index)
        return self.space_converter.to_network(terminal)

    def _check_observations(self, observations: Any) -> None:
        if self._normalizer is not None:  # its clipping would hide an infinity
            observations = get_raw_observations(self._normalizer)
        for leaf in observations.values() if isinstance(observations, dict) else (observations,):
            if not is_finite_array(leaf):
                self._raise_nonfinite_error("observation", leaf)

    def _raise_nonfinite_error(self, field_name: str, values: np.ndarray) -> None:
        raise self._create_env_error(field_name, int(np.argwhere(~np.isfinite(values))[0, 0]))

    def _create_env_error(self, field_name: str, env_index: int) -> ValueError:
        count = self.state.timestep_count
        return ValueError(
            f"Env {env_index} returned a non-finite {field_name} (NaN, inf or None) at step "
            f"{count // self.env.num_envs} (num_timesteps={count}). The parameters are unchanged."
        )
