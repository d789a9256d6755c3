"""An actor-critic with generalised advantage estimation."""

from typing import Any

import torch as th
from gymnasium import spaces
from gymnasium.vector import VectorEnv
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, Schedule

from sb3_pg.algorithms.base import PolicyGradient
from sb3_pg.algorithms.buffer import PolicyGradientBuffer
from sb3_pg.estimators.advantage_scaling import ScaledWeights, standardize_advantages
from sb3_pg.estimators.baselines import Baseline, create_baseline
from sb3_pg.estimators.estimator import AdvantageEstimate, Estimator
from sb3_pg.policies.network import Network
from sb3_pg.utils.validation import check_integer, check_range

_REPLAY_CRITIC_DEFAULTS = {"vf_epochs": 2, "vf_batch_size": 256, "gae_lambda": 0.9}
_SINGLE_BATCH_CRITIC_DEFAULTS = {"vf_epochs": 1, "vf_batch_size": 512, "gae_lambda": 0.95}
_SHARED_CRITIC_AVERAGING_STEPS = 8192


class ActorCritic(PolicyGradient):
    """One policy step on each batch, with w_t = Σ_l (γλ)^l δ_{t+l} and δ_t = r_t + γ V(s_{t+1}) − V(s_t).

    The critic V has its own optimizer. Arguments that are not listed here mean what they do in ``Reinforce``.

    :param learning_rate: as in ``Reinforce``, but the default falls to 0 over the second half of each ``learn``
    :param n_steps: the steps of each env in a batch; V estimates what follows the rollout boundary
    :param n_episodes: collect this many complete episodes instead
    :param gae_lambda: λ, from 0 (one-step errors: low variance, biased by V) to 1 (Monte Carlo)
    :param vf_learning_rate: the critic's step size
    :param vf_epochs: the critic's passes over its batches, or over 16 minibatches sampled from them
    :param vf_batch_size: steps in each of the critic's minibatches
    :param vf_history: the number of recent batches that the critic is fitted on; more is more accurate and slower
    :param vf_coef: weight of the critic's error in a features extractor that it shares with the actor; optimizer only
    :param normalize_advantage: center each batch's advantages, and divide them by their running root mean square
    """

    algorithm = "ActorCritic"
    batch_growth = 4.0

    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: GymEnv | VectorEnv | str | None,
        learning_rate: float | Schedule | None = None,
        *,
        n_steps: int | None = None,
        n_episodes: int | None = None,
        gamma: float = 0.99,
        gae_lambda: float | None = None,
        vf_learning_rate: float = 3e-3,
        vf_epochs: int | None = None,
        vf_batch_size: int | None = None,
        vf_history: int | None = None,
        vf_coef: float = 0.5,
        max_episode_length: int | None = None,
        discount_gradient: bool = False,
        normalize_advantage: bool = True,
        normalize_observation: bool | None = None,
        rescale_action: bool | None = None,
        ent_coef: float | Schedule | None = None,
        max_grad_norm: float | None = 10.0,
        natural_gradient: bool | None = None,
        target_kl: float | Schedule | None = None,
        cg_max_steps: int = 10,
        cg_damping: float | None = None,
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        rollout_buffer_class: type[PolicyGradientBuffer] | None = None,
        rollout_buffer_kwargs: dict[str, Any] | None = None,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
    ) -> None:
        super().__init__(
            policy,
            env,
            gae_lambda=gae_lambda,
            vf_coef=vf_coef,
            learning_rate=learning_rate,
            n_steps=n_steps,
            n_episodes=n_episodes,
            gamma=gamma,
            max_episode_length=max_episode_length,
            discount_gradient=discount_gradient,
            normalize_advantage=normalize_advantage,
            normalize_observation=normalize_observation,
            rescale_action=rescale_action,
            ent_coef=ent_coef,
            max_grad_norm=max_grad_norm,
            natural_gradient=natural_gradient,
            target_kl=target_kl,
            cg_max_steps=cg_max_steps,
            cg_damping=cg_damping,
            use_sde=use_sde,
            sde_sample_freq=sde_sample_freq,
            rollout_buffer_class=rollout_buffer_class,
            rollout_buffer_kwargs=rollout_buffer_kwargs,
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log,
            policy_kwargs=policy_kwargs,
            verbose=verbose,
            seed=seed,
            device=device,
        )
        self.vf_learning_rate = vf_learning_rate
        self.vf_epochs = vf_epochs
        self.vf_batch_size = vf_batch_size
        self.vf_history = vf_history
        if _init_setup_model:
            self._setup_model()

    def _prefers_natural_gradient(self) -> bool:
        has_many_envs = self.n_envs >= self._policy_defaults.min_optimizer_envs
        is_continuous = isinstance(self.policy.action_space, spaces.Box)
        return super()._prefers_natural_gradient() and (is_continuous or not has_many_envs)

    def _compute_defaults(self, uses_natural_gradient: bool) -> dict[str, Any]:
        default_history = self._policy_defaults.vf_history if uses_natural_gradient else 1
        history = default_history if self._uses_default("vf_history") else self.vf_history
        # A smaller λ relies more on the critic, so it comes with the more accurate one.
        critic_defaults = _SINGLE_BATCH_CRITIC_DEFAULTS if history == 1 else _REPLAY_CRITIC_DEFAULTS
        return super()._compute_defaults(uses_natural_gradient) | critic_defaults | {"vf_history": history}

    def _check_arguments(self) -> None:
        super()._check_arguments()
        check_range("gae_lambda", self.gae_lambda, 0, 1)
        check_range("vf_learning_rate", self.vf_learning_rate, 0)
        check_range("vf_coef", self.vf_coef, 0)
        check_integer("vf_history", self.vf_history)
        check_integer("vf_epochs", self.vf_epochs)
        check_integer("vf_batch_size", self.vf_batch_size)

    def create_baseline(self, network: Network) -> Baseline:
        kwargs = {"learning_rate": self.vf_learning_rate, "epochs": self.vf_epochs, "batch_size": self.vf_batch_size}
        if self.vf_history != 1:
            return create_baseline("replay", network, kwargs | {"history": self.vf_history})
        # The critic's error reaches a shared extractor through V's last layer, whose noise would erase the features.
        if network.shares_features_extractor and self.vf_coef and not self.natural_gradient:
            kwargs["averaging_steps"] = _SHARED_CRITIC_AVERAGING_STEPS
        return create_baseline("value", network, kwargs)

    def create_estimator(self) -> Estimator:
        # With λ = 1, V is only a baseline, which must not have seen the batch.
        fits_critic_first = self._policy_defaults.fits_critic_first and self.vf_history != 1 and self.gae_lambda < 1
        return Estimator(
            self.training_state.baseline,
            self.gamma,
            gae_lambda=self.gae_lambda,
            discount_gradient=self.discount_gradient,
            fits_critic_first=fits_critic_first,
        )

    @property
    def _decays_learning_rate(self) -> bool:
        return True

    def compute_scaled_weights(self, estimate: AdvantageEstimate) -> ScaledWeights:
        advantage_scale, batch = self.training_state.advantage_scale, estimate.batch
        if self.normalize_advantage:
            # Only the replay critic starts at the level of the returns. Below it, the mean TD error is signal.
            trace_decay = self.gamma * self.gae_lambda if self.vf_history != 1 else 0.0
            return standardize_advantages(estimate, trace_decay, advantage_scale, self._advantage_scale_decay_rate)
        divisor = batch.n_episodes if self.uses_whole_episodes else len(batch)
        return ScaledWeights(estimate.step_weights, divisor, advantage_scale)
