"""The training loop that both algorithms share: collect a rollout, weight its steps, update the policy once."""

import math
from abc import abstractmethod
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch as th
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.vec_env import VecEnv

from sb3_pg.algorithms.arguments import ConfiguredAgent
from sb3_pg.algorithms.buffer import PolicyGradientBuffer
from sb3_pg.algorithms.callback_adapter import RootCallback, create_step_locals, defer_last_values
from sb3_pg.algorithms.defaults import compute_decay_factor
from sb3_pg.envs.masks import check_evaluations_use_masks
from sb3_pg.envs.normalization import (
    assign_statistics,
    find_observation_normalizer,
    freeze_normalizer,
    normalize_demonstrations,
    require_normalizer,
)
from sb3_pg.estimators.advantage_scaling import ScaledWeights
from sb3_pg.estimators.baselines import ReplayValueBaseline
from sb3_pg.estimators.estimator import AdvantageEstimate, Estimator
from sb3_pg.policies.reparameterization import Transform, use_standard_units
from sb3_pg.rollouts.collector import Collector, CollectorState, Transition
from sb3_pg.rollouts.criteria import (
    EpisodeCountCriterion,
    StepCountCriterion,
    StoppingCriterion,
    compute_max_episode_length,
)
from sb3_pg.rollouts.workers.collector import create_collector
from sb3_pg.steps import NaturalGradientStep, OptimizerStep, OrthogonalStep, RandomRestartStep, Step, UpdateBatch
from sb3_pg.steps.cloning import create_demonstration_batch, fit_behavior_cloning, mark_episodes
from sb3_pg.steps.gradient import accumulate_policy_gradient
from sb3_pg.steps.random_restart import has_reward_signal
from sb3_pg.steps.scaling import ScalingState
from sb3_pg.steps.whitening import create_whitening_transforms
from sb3_pg.utils.episode_history import record_episodes
from sb3_pg.utils.runtime import limit_blas_threads
from sb3_pg.utils.validation import check_integer, check_range, evaluate_schedule

_WARMUP_UPDATES = 100


class PolicyGradient(ConfiguredAgent):
    """One update is θ ← step(ĝ), with ĝ = Σ_t ψ_t · w_t on a new batch.

    A subclass chooses the baseline, the estimator that gives w_t, and how w_t is scaled.
    """

    _collector: Collector | None = None

    @abstractmethod
    def create_estimator(self) -> Estimator:
        """The estimator of this model's w_t, with its current baseline."""

    @abstractmethod
    def compute_scaled_weights(self, estimate: AdvantageEstimate) -> ScaledWeights:
        """The weights that an update on ``estimate`` would use. It changes no state."""

    @property
    def uses_whole_episodes(self) -> bool:
        return self.n_episodes is not None

    def learn(
        self,
        total_timesteps: int = 100_000,
        callback: MaybeCallback = None,
        log_interval: int = 1,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """Train, as in SB3, and return the model. The last batch is completed, so it may exceed ``total_timesteps``."""
        check_range("total_timesteps", total_timesteps, 0)
        check_integer("log_interval", log_interval, optional=True)
        name = tb_log_name or self.algorithm
        with th.enable_grad():  # this also restores the caller's mode if Ctrl-C interrupts an inner block
            return super().learn(total_timesteps, callback, log_interval, name, reset_num_timesteps, progress_bar)

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        if self.env is None:
            raise ValueError("This model has no env to learn from. Pass env to load, or call set_env.")
        state = self.training_state
        if state.requires_vec_normalize:
            require_normalizer(self.env)
        state.requires_vec_normalize = find_observation_normalizer(self.env) is not None
        # A call that finishes an interrupted one continues its schedules.
        if reset_num_timesteps or self.num_timesteps + total_timesteps != self._total_timesteps:
            state.schedule_start = 0 if reset_num_timesteps else self.num_timesteps
        state.history_offset += self.num_timesteps if reset_num_timesteps else 0
        resets_env = reset_num_timesteps or self._last_obs is None
        setup_learn = freeze_normalizer(super()._setup_learn, self.env)
        total_timesteps, _ = setup_learn(total_timesteps, None, reset_num_timesteps, tb_log_name)
        self._apply_arguments()
        if self._collector is not None and self._collector.is_stale():
            state.episode_step_counts = None
        self._collector = create_collector(self.env, self._network, state.rng, self.sde_sample_freq)
        if resets_env:
            state.episode_step_counts = self._collector.record_reset(self.uses_whole_episodes)
            state.hidden_state = None
        user_callback = self._init_callback(callback, progress_bar)
        check_evaluations_use_masks(user_callback)
        return total_timesteps, RootCallback(user_callback, has_user_callback=callback is not None or progress_bar)

    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None:
        super()._update_current_progress_remaining(min(num_timesteps, total_timesteps), total_timesteps)

    def create_episode_criterion(self, episode_count: int, n_envs: int) -> EpisodeCountCriterion:
        """The criterion for ``episode_count`` complete episodes, within this model's limit on their length."""
        max_length = self.max_episode_length or compute_max_episode_length(self.observation_space, n_envs)
        return EpisodeCountCriterion(episode_count, max_length)

    def _create_criterion(self, n_steps: int) -> StoppingCriterion:
        if not self.uses_whole_episodes:
            return StepCountCriterion(n_steps)
        if self.n_episodes is not None:
            return self.create_episode_criterion(self.n_episodes, self.n_envs)
        # N depends on earlier batches alone: one that depended on this batch's lengths would bias the mean.
        state = self.training_state
        if state.mean_episode_length:
            episode_count = max(1, round(n_steps / state.mean_episode_length)) * self.n_envs
        else:  # no length is known yet
            episode_count = max(self.n_envs, 1 + state.baseline.compares_episodes)
        return self.create_episode_criterion(max(episode_count, state.baseline.min_episodes), self.n_envs)

    def collect_rollouts(
        self, env: VecEnv, callback: BaseCallback, rollout_buffer: RolloutBuffer, n_rollout_steps: int
    ) -> bool:
        """Fill the buffer with one rollout and its advantages. Returns False if a callback stopped training."""
        buffer = rollout_buffer
        assert isinstance(buffer, PolicyGradientBuffer)
        has_user_callback = not isinstance(callback, RootCallback) or callback.has_user_callback
        callback.update_locals({"env": env, "rollout_buffer": buffer, "n_rollout_steps": n_rollout_steps})
        callback.on_rollout_start()
        buffer.reset()
        collector = self._prepare_collector(env)

        def notify_callback(transition: Transition) -> bool:
            self._read_collector_state(collector.state)
            buffer.attach_storage(transition.storage)
            callback.update_locals(create_step_locals(transition, collector.network))
            return callback.on_step()

        with limit_blas_threads():
            try:
                criterion = self._create_criterion(n_rollout_steps)
                rollout = collector.collect_rollout(criterion, on_step=notify_callback if has_user_callback else None)
            finally:
                self._read_collector_state(collector.state)
            if rollout is None:
                return False
            estimator = self.create_estimator()
            estimator.calibrate_critic(rollout)
            buffer.load_rollout(rollout, estimator, collector.network)
            buffer.compute_returns_and_advantage(None, self._last_episode_starts)
        if has_user_callback:
            rewards, advantages = buffer.rewards.copy(), buffer.advantages.copy()
            last_values = defer_last_values(collector.network, rollout.last_observations, collector.state)
            callback.update_locals({"n_steps": buffer.pos, "values": last_values})
            callback.on_rollout_end()
            if not np.array_equal(rewards, buffer.rewards) and np.array_equal(advantages, buffer.advantages):
                buffer.compute_returns_and_advantage(None, self._last_episode_starts)
        return True

    def _prepare_collector(self, env: VecEnv) -> Collector:
        """The collector, with its state taken from SB3's attributes, which callbacks may have changed."""
        collector, state = self._collector, self.training_state
        assert collector is not None, "Call learn or _setup_learn first."
        step_counts = state.episode_step_counts if collector.env is env and not collector.is_stale() else None
        if collector.env is not env or collector.rng is not state.rng:  # after set_env or set_random_seed
            collector = self._collector = create_collector(env, collector.network, state.rng, self.sde_sample_freq)
        collector.state = CollectorState(
            self._last_obs, self._last_episode_starts, step_counts, self.num_timesteps, hidden_state=state.hidden_state
        )
        state.episode_step_counts = None
        return collector

    def _read_collector_state(self, state: CollectorState) -> None:
        assert self.ep_info_buffer is not None
        assert self.ep_success_buffer is not None
        self._last_obs, self._last_episode_starts = state.observations, state.dones
        self.num_timesteps, self.training_state.episode_step_counts = state.timestep_count, state.episode_step_counts
        self.training_state.hidden_state = state.hidden_state
        if state.final_infos:
            history, offset = self.training_state.episode_history, self.training_state.history_offset
            record_episodes(history, offset + self.num_timesteps, [info.get("episode") for info in state.final_infos])
        for info in state.final_infos:
            if info.get("episode") is not None:
                self.ep_info_buffer.append(info["episode"])
            if info.get("is_success") is not None:
                self.ep_success_buffer.append(info["is_success"])
        state.final_infos.clear()

    def train(self) -> None:
        """Update the policy once on the batch in the buffer, and fit the baseline to it."""
        if self._assigned_names:  # by a callback
            self._apply_arguments()
        state, network, estimate = self.training_state, self._network, self.rollout_buffer.get_estimate()
        batch, step_size_name = estimate.batch, "target_kl" if self.natural_gradient else "learning_rate"
        with (
            limit_blas_threads(),
            network.configure_torch_runtime(),
            network.restore_parameters_on_error(f"Reduce {step_size_name}={getattr(self, step_size_name)}."),
        ):
            scaling_state = self._scaling.add_batch(state.scaling, batch)
            if state.uses_random_restarts:
                has_signal = has_reward_signal(batch) or self.rollout_buffer.has_edited_advantages
                state.uses_random_restarts = scaling_state.checksum is not None and not has_signal
            transforms = self._scaling.create_transforms(scaling_state)
            if self.natural_gradient:
                transforms += create_whitening_transforms(network, [*state.baseline.earlier_batches, batch], state.rng)
            with use_standard_units(transforms):
                metrics, advantage_scale = self._update_policy_and_baseline()
            if network.batch_norms and len(batch) > 1:
                network.update_batch_norms(batch.sample_inputs(batch.chunk_size, state.rng).observations)
            state.scaling = self._scaling.finish_update(
                scaling_state, state.trained_steps, state.uses_random_restarts, state.rng
            )
        if self.env is not None and batch.rollout is not None and batch.rollout.normalizer_statistics is not None:
            assign_statistics(self.env, batch.rollout.normalizer_statistics)
        state.record_update(batch, advantage_scale)
        self._n_updates += 1
        self._record_metrics(estimate, metrics)
        if self.natural_gradient and self._uses_default("n_steps"):
            vars(self).update(n_steps=self._compute_growing_n_steps())

    def get_unit_transforms(self) -> list[Transform]:
        """The reparameterizations of the policy's layers in which its updates are computed."""
        return self._scaling.create_transforms(self.training_state.scaling)

    def _update_policy_and_baseline(self) -> tuple[dict[str, float], float]:
        """Returns the metrics to log and the new advantage scale."""
        state, buffer = self.training_state, self.rollout_buffer
        earlier_batches, estimator = state.baseline.earlier_batches, buffer.apply_discounts(self.create_estimator())
        has_edits = buffer.has_edited_advantages or buffer.has_edited_returns  # a new estimate would discard them
        if fits_critic_first := estimator.fits_critic_first and not has_edits:
            estimator.fit_baseline(estimator.compute_critic_targets(buffer.batch), state.rng)
            buffer.load_estimate(estimator.compute_advantages(buffer.batch))
        estimate = buffer.get_estimate()
        scaled = self.compute_scaled_weights(estimate)
        batch = UpdateBatch(**vars(estimate.batch), network=self._network, earlier_batches=earlier_batches)
        metrics = self._update_policy(batch, scaled)
        if not fits_critic_first:
            estimator.fit_baseline(estimate.batch, state.rng)
        return metrics, scaled.advantage_scale

    def _update_policy(self, batch: UpdateBatch, scaled: ScaledWeights) -> dict[str, float]:
        state, bounds = self.training_state, self._scaling.bounds
        ent_coef = evaluate_schedule(self.ent_coef, self._current_progress_remaining)
        # After cloning, the step length rises from 0 while the baseline learns the cloned policy's returns.
        step = self.step_rule(length=1 - state.remaining_warmup_updates / _WARMUP_UPDATES)
        vf_coef = self.vf_coef if step.takes_critic_gradient else 0.0
        self._network.clear_gradients()
        metrics = accumulate_policy_gradient(
            batch, scaled.weights, scaled.divisor, ent_coef, vf_coef, bounds, self._compute_barrier_coef()
        )
        if batch.actor_parameters:
            limits_noise = bounds is not None and self.natural_gradient
            with bounds.limit_noise_decay(self._compute_call_progress()) if bounds and limits_noise else nullcontext():
                metrics |= step.apply(batch, metrics["gradient_norm"], state.rng)
        self._network.clear_gradients()
        return metrics

    def _compute_barrier_coef(self) -> float:
        if not (self.natural_gradient and self._uses_default("ent_coef")):
            return 0.0
        return self._policy_defaults.barrier_coef * compute_decay_factor(self._compute_call_progress())

    def step_rule(self, length: float) -> Step:
        """The update rule for this update. Override it to add one.

        :param length: the fraction of its full step that it should take, from 0 to 1
        """
        if not self.natural_gradient:
            self._update_learning_rate(self.policy.optimizer)
            if self._decays_learning_rate and self._uses_default("learning_rate"):
                length *= compute_decay_factor(self._compute_call_progress())
            return (OrthogonalStep if self._uses_orthogonal_step() else OptimizerStep)(length, self.max_grad_norm)
        if self.training_state.uses_random_restarts and self._default_names >= {"target_kl", "ent_coef"}:
            return RandomRestartStep()
        target_kl = length**2 * evaluate_schedule(self.target_kl, self._current_progress_remaining)
        if self._uses_default("target_kl"):
            target_kl *= compute_decay_factor(self._compute_call_progress())
        return NaturalGradientStep(target_kl, self.cg_max_steps, self.cg_damping)

    def _compute_call_progress(self) -> float:
        """The fraction of this call of ``learn`` that remained before the current batch, from 1 to 0."""
        budget = self._total_timesteps - self.training_state.schedule_start
        remaining_steps = self._total_timesteps - self.num_timesteps + self.rollout_buffer.timestep_count
        return remaining_steps / budget if 0 < remaining_steps < budget else 1.0

    @property
    def _decays_learning_rate(self) -> bool:
        return self._policy_defaults.decays_learning_rate or self._uses_orthogonal_step()

    @property
    def _advantage_scale_decay_rate(self) -> float:
        # The natural gradient's step length does not depend on the scale, which may therefore fall as fast as it rises.
        return 0.5 if self.natural_gradient else self._policy_defaults.advantage_scale_decay_rate

    def _record_metrics(self, estimate: AdvantageEstimate, metrics: dict[str, float]) -> None:
        batch = estimate.batch
        errors, variance = batch.returns - estimate.values, batch.returns.var()
        metrics["value_loss"] = float(errors @ errors) / len(errors)
        metrics["explained_variance"] = float(1 - errors.var() / variance) if variance else math.nan
        if hasattr(self.policy, "log_std"):
            metrics["std"] = self.policy.log_std.detach().exp().mean().item()
        for name, value in metrics.items():
            self.logger.record(f"train/{name}", value)
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        self.logger.record("rollout/batch_steps", len(batch))
        self.logger.record("rollout/masked_share", 1 - len(batch) / self.rollout_buffer.timestep_count)

    def pretrain(
        self,
        observations: Any,
        actions: Any,
        *,
        action_masks: Any = None,
        episode_starts: Any = None,
        n_epochs: int | None = None,
        batch_size: int = 256,
        learning_rate: float = 1e-3,
    ) -> Self:
        """Behaviour cloning: the same loss with w_t = 1, on an expert's steps. Returns the model.

        :param observations: (n, *shape), or a dict of such arrays, as the env gives them before any ``VecNormalize``
        :param actions: (n, *shape), as the env takes them
        :param action_masks: (n, choices), the legal actions at each step
        :param episode_starts: (n,), true at each episode's first step; a recurrent policy requires it
        :param n_epochs: passes over the data; by default, enough for 1000 minibatches and at least 10
        :param batch_size: steps in one minibatch
        :param learning_rate: Adam's step size
        """
        check_integer("n_epochs", n_epochs, optional=True)
        check_integer("batch_size", batch_size)
        check_range("learning_rate", learning_rate, 0, exclude_low=True)
        self._apply_arguments()
        state, network = self.training_state, self._network
        if state.requires_vec_normalize and self.env is not None:
            require_normalizer(self.env)
        batch = create_demonstration_batch(self.policy, observations, actions, action_masks)
        batch = mark_episodes(batch, episode_starts, network)
        if (normalizer := find_observation_normalizer(self.env)) is not None:
            batch = replace(batch, stored_observations=normalize_demonstrations(batch.stored_observations, normalizer))
            state.requires_vec_normalize = True
        message_suffix = f"Reduce learning_rate={learning_rate}."
        with network.configure_torch_runtime(), network.restore_parameters_on_error(message_suffix):
            scaling_state = self._scaling.add_batch(state.scaling, batch)
            with use_standard_units(self._scaling.create_transforms(scaling_state)):
                fit_behavior_cloning(network, batch, n_epochs, batch_size, learning_rate, state.rng)
        state.scaling, state.uses_random_restarts = ScalingState(scaling_state.statistics), False
        self.policy.optimizer.state.clear()
        state.reset_estimates(self.create_baseline(network))
        if isinstance(state.baseline, ReplayValueBaseline):
            state.baseline.reset_values()
        state.remaining_warmup_updates = _WARMUP_UPDATES
        self._last_obs = None
        return self

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_collector"]

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_collector": None}
