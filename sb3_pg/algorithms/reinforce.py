"""REINFORCE: the Monte Carlo policy gradient."""

import math
from typing import Any

import torch as th
from gymnasium.vector import VectorEnv
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, Schedule

from sb3_pg.algorithms.base import PolicyGradient
from sb3_pg.algorithms.buffer import PolicyGradientBuffer
from sb3_pg.estimators.advantage_scaling import ScaledWeights, scale_by_history
from sb3_pg.estimators.baselines import Baseline, create_baseline
from sb3_pg.estimators.baselines.groups import GroupBaseline
from sb3_pg.estimators.estimator import AdvantageEstimate, Estimator
from sb3_pg.policies.network import Network
from sb3_pg.rollouts.criteria import StoppingCriterion
from sb3_pg.utils.validation import check_choice, check_integer


class Reinforce(PolicyGradient):
    """REINFORCE on complete episodes, with no bootstrapping: ĝ = (1/N) Σ_episodes Σ_t ψ_t · (G_t − b(s_t, t)).

    With ``optimizer_class=SGD, normalize_advantage=False, max_grad_norm=None``, one update moves the policy by
    exactly ``learning_rate · ĝ``. An argument left at None gets a default that suits the update rule, as listed in
    docs/training.md. Arguments that are not listed here mean what they do in SB3's A2C.

    :param learning_rate: the optimizer's step size, or a schedule; passing one selects the optimizer's update
    :param n_steps: a target for the steps of each env in a batch; more gives fewer and less noisy updates
    :param n_episodes: N, the episodes in a batch over all envs; pass this or ``n_steps``, or neither
    :param group_size: K, the episodes that share one reset seed and are each other's baseline; more gives a more
        accurate baseline, and fewer distinct seeds in a batch
    :param gamma: the discount; raise it if actions pay off more than 1 / (1 − γ) steps later, at the cost of variance
    :param returns: "reward_to_go" for G_t, or "total" for the episode's whole return G_0
    :param baseline: "none", "moving_average", "leave_one_out", "linear", "value", "replay", "optimal", or a
        ``Baseline`` class; "auto" suits the policy and the update rule, and is "linear" if there are
        ``baseline_kwargs``
    :param baseline_kwargs: arguments of the baseline's class
    :param max_episode_length: a longer episode is an error; by default 100,000 steps, or fewer for large observations
    :param discount_gradient: weight step t by γ^t too, which gives the exact gradient of the discounted return
    :param normalize_advantage: divide ĝ by the advantage scale and episode length of *earlier* batches
    :param normalize_observation: train on standardized Box features; by default wherever that is possible
    :param rescale_action: train on Box actions mapped to [−1, 1]; by default wherever that is possible
    :param ent_coef: weight of the entropy bonus, or a schedule; more keeps the policy exploring for longer
    :param max_grad_norm: limit on the norm of the gradient that the optimizer receives, or None
    :param natural_gradient: precondition ĝ with the Fisher matrix, instead of passing it to the optimizer
    :param target_kl: the KL divergence of a natural gradient update, or a schedule; more is faster and less stable
    :param cg_max_steps: conjugate-gradient iterations in a natural gradient update
    :param cg_damping: added to the Fisher matrix's diagonal; more fits less of the gradient's noise
    """

    algorithm = "Reinforce"
    batch_growth = 5.0

    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: GymEnv | VectorEnv | str | None,
        learning_rate: float | Schedule | None = None,
        *,
        n_steps: int | None = None,
        n_episodes: int | None = None,
        group_size: int | None = None,
        gamma: float | None = None,
        returns: str = "reward_to_go",
        baseline: str | type[Baseline] = "auto",
        baseline_kwargs: dict[str, Any] | None = None,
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
            gae_lambda=1.0,
            vf_coef=0.0,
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
        self.group_size = group_size
        self.returns = returns
        self.baseline = baseline
        self.baseline_kwargs = baseline_kwargs
        if _init_setup_model:
            self._setup_model()

    def _compute_defaults(self, uses_natural_gradient: bool) -> dict[str, Any]:
        # The discount is this estimator's only way to shorten its horizon.
        return super()._compute_defaults(uses_natural_gradient) | {"gamma": 0.98 if uses_natural_gradient else 0.99}

    def _check_arguments(self) -> None:
        super()._check_arguments()
        check_choice("returns", self.returns, ["reward_to_go", "total"])
        check_integer("group_size", self.group_size, minimum=2, optional=True)
        if self.group_size is None:
            return
        if self.n_episodes is not None and self.n_episodes % self.group_size:
            raise ValueError(f"n_episodes={self.n_episodes} must be a multiple of group_size={self.group_size}.")
        if self.baseline not in (None, "auto", "leave_one_out") or self.baseline_kwargs:
            raise ValueError(
                f"With group_size={self.group_size} the baseline is the group's other episodes, so baseline must be "
                f"'auto' or 'leave_one_out', without baseline_kwargs; got baseline={self.baseline!r} and "
                f"baseline_kwargs={self.baseline_kwargs!r}."
            )

    def create_baseline(self, network: Network) -> Baseline:
        if self.group_size is not None:
            return GroupBaseline(self.group_size, fits_slope=self.baseline != "leave_one_out")
        choice = "none" if self.baseline is None else self.baseline
        if choice == "auto":
            choice = self._select_baseline()
        baseline = create_baseline(choice, network, self.baseline_kwargs)
        name = f"With baseline={self.baseline!r}, n_episodes"
        check_integer(name, self.n_episodes, minimum=baseline.min_episodes, optional=True)
        return baseline

    def _select_baseline(self) -> str:
        """What "auto" stands for. With ``baseline_kwargs`` it must not vary, since they name one class's arguments."""
        if self.baseline_kwargs:
            return "linear"
        if not self.natural_gradient:
            return self._policy_defaults.optimizer_baseline
        return "value" if self._policy_defaults.vf_history == 1 else "replay"

    @property
    def uses_whole_episodes(self) -> bool:
        return True

    def _create_criterion(self, n_steps: int) -> StoppingCriterion:
        state, group_size = self.training_state, self.group_size
        if group_size is None:
            return super()._create_criterion(n_steps)
        group_steps = group_size * state.mean_episode_length or math.inf
        episode_count = self.n_episodes or max(1, round(n_steps / group_steps)) * group_size * self.n_envs
        return self.create_episode_criterion(episode_count, self.n_envs).split_into_groups(group_size, state.rng)

    def create_estimator(self) -> Estimator:
        baseline = self.training_state.baseline
        return Estimator(baseline, self.gamma, self.returns == "total", discount_gradient=self.discount_gradient)

    def compute_scaled_weights(self, estimate: AdvantageEstimate) -> ScaledWeights:
        state = self.training_state
        if self.normalize_advantage:
            return scale_by_history(
                estimate, state.advantage_scale, state.mean_episode_length, self._advantage_scale_decay_rate
            )
        return ScaledWeights(estimate.step_weights, estimate.batch.n_episodes, state.advantage_scale)
