"""The policy gradient estimator: which weight each step's log-probability gets."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sb3_pg.estimators.baselines import Baseline, ReplayValueBaseline, ValueFunctionBaseline
from sb3_pg.estimators.batch import Batch
from sb3_pg.estimators.returns import compute_episode_returns, compute_gae, compute_reward_to_go
from sb3_pg.rollouts.rollout import Rollout

_CRITIC_HORIZON_FACTOR = 0.3  # (1 − λ of the replay critic's targets) / (1 − gae_lambda)


@dataclass(frozen=True, eq=False)
class AdvantageEstimate:
    """An estimator's result for the n steps of a batch. Arrays have shape (n,)."""

    #: The input batch, with ``returns`` filled in.
    batch: Batch
    #: The baseline b.
    values: np.ndarray
    advantages: np.ndarray
    #: The factor between a step's advantage and its weight: γ^t, or 1.
    discount_factors: np.ndarray | float

    @property
    def step_weights(self) -> np.ndarray:
        """w_t."""
        return self.advantages * self.discount_factors


@dataclass(frozen=True)
class Estimator:
    """Chooses w_t in ĝ = (1/N) Σ_episodes Σ_t ψ_t · w_t, where ψ_t = ∇ log π(a_t|s_t).

    ==================================  =====================
    default                             G_t − b
    ``total_return``                    G_0 − b
    ``gae_lambda`` (b is the critic)    Σ_l (γλ)^l δ_{t+l}
    ==================================  =====================

    ``discount_gradient`` multiplies the first and last by γ^t. G_0 already contains that factor.
    """

    baseline: Baseline
    gamma: float
    total_return: bool = False
    gae_lambda: float | None = None
    discount_gradient: bool = False
    #: Whether the critic is fitted to a batch before that batch's advantages are computed for the update.
    fits_critic_first: bool = False

    def compute_advantages(self, batch: Batch) -> AdvantageEstimate:
        """Returns, baseline values and advantages. It fits nothing, so repeated calls give the same result."""
        rollout = batch.rollout
        assert rollout is not None
        if self.gae_lambda is None:
            returns = compute_reward_to_go(rollout.rewards, rollout.dones, self.gamma)
            if self.total_return:
                returns = compute_episode_returns(returns, rollout.episode_starts)
            batch = replace(batch, returns=returns.take(batch.rows), has_total_returns=self.total_return)
            values = self._predict_baseline(batch)
            advantages = batch.returns - values
        else:
            assert isinstance(self.baseline, ValueFunctionBaseline)
            values = self._predict_baseline(batch)
            row_values = batch.unflatten_values(values)
            next_values = self.baseline.compute_next_values(batch, row_values)
            advantages = compute_gae(
                rollout.rewards, row_values, next_values, rollout.dones, self.gamma, self.gae_lambda
            ).take(batch.rows)
            batch = replace(batch, returns=advantages + values)
        return AdvantageEstimate(batch, values, advantages, self.compute_discount_factors(batch))

    def calibrate_critic(self, rollout: Rollout) -> None:
        """Give a bootstrapping critic the reward level and episode lengths of ``rollout``, before it is used on it."""
        if self.gae_lambda is not None and isinstance(self.baseline, ReplayValueBaseline):
            self.baseline.calibrate_values(Batch.from_rollout(rollout), self.gamma, bootstraps=True)

    def fit_baseline(self, batch: Batch, rng: np.random.Generator) -> None:
        """Fit the baseline to ``batch.returns``. Bootstrapped returns of its earlier batches are computed again."""
        if isinstance(self.baseline, ReplayValueBaseline):
            self.baseline.calibrate_values(batch, self.gamma, bootstraps=self.gae_lambda is not None)
            if self.gae_lambda is not None:
                self.baseline.recompute_earlier_targets(self.compute_critic_targets, self.gamma)
        self.baseline.fit(batch, rng)

    def compute_critic_targets(self, batch: Batch) -> Batch:
        """``batch`` with the λ-returns that the critic should predict.

        Each fit propagates rewards back by about 1 / (1 − λ) steps, so a larger λ than the policy's lets V lag less.
        """
        gae_lambda: Any = self.gae_lambda
        if self.fits_critic_first:
            gae_lambda = 1 - _CRITIC_HORIZON_FACTOR * (1 - gae_lambda)
        return replace(self, gae_lambda=gae_lambda).compute_advantages(batch).batch

    def compute_discount_factors(self, batch: Batch) -> np.ndarray | float:
        return self.gamma**batch.times if self.discount_gradient and not self.total_return else 1.0

    def _predict_baseline(self, batch: Batch) -> np.ndarray:
        values = np.asarray(self.baseline.predict(batch), dtype=np.float64)
        if values.shape != (len(batch),):
            name = type(self.baseline).__name__
            raise ValueError(f"{name}.predict must return shape ({len(batch)},); got {values.shape}.")
        return values
