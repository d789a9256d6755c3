"""The policy head for actions that have both continuous and discrete parts."""

import math
from typing import Any, Self

import torch as th
from gymnasium import spaces
from sb3_contrib.common.maskable.distributions import MaskableMultiCategoricalDistribution
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from stable_baselines3.common.distributions import DiagGaussianDistribution

from sb3_pg.envs.composite.actions import MixedActionSpace, get_continuous_part
from sb3_pg.envs.spaces import get_category_counts


class MixedDistribution(DiagGaussianDistribution):
    """π(a|s) = N(a_c; μ, σ²) · Π_k Categorical(a_k; logits_k), on vectors [a_c, a_1, ..., a_K].

    SB3's policies pass a Gaussian their action layer's output and ``log_std``, so any of them can use this subclass.
    The output is [μ, logits_1, ..., logits_K], and ``distribution`` is the Gaussian factor.
    """

    def __init__(self, action_space: MixedActionSpace) -> None:
        super().__init__(action_space.continuous.shape[0])
        self._category_counts = action_space.category_counts

    def proba_distribution(self, mean_actions: th.Tensor, log_std: th.Tensor) -> Self:
        self._discrete = MaskableMultiCategoricalDistribution(self._category_counts)
        self._discrete.proba_distribution(mean_actions[:, self.action_dim :])
        return super().proba_distribution(mean_actions[:, : self.action_dim], log_std)

    @property
    def distributions(self) -> list[Any]:
        """All independent factors."""
        return [self.distribution, *self._discrete.distributions]

    def apply_masking(self, masks: Any) -> None:
        self._discrete.apply_masking(masks)

    def compute_discrete_log_probs(self, actions: th.Tensor) -> th.Tensor:
        """(n,): the discrete factors' part of ``log_prob``."""
        return self._discrete.log_prob(actions[:, self.action_dim :])

    def log_prob(self, actions: th.Tensor) -> th.Tensor:
        return super().log_prob(actions[:, : self.action_dim]) + self.compute_discrete_log_probs(actions)

    def entropy(self) -> th.Tensor:
        """(n,). Only the discrete factors have a gradient, so that an entropy bonus leaves σ alone.

        A Gaussian's entropy has no maximum. Once its samples are clipped, no reward opposes the bonus, and σ diverges.
        """
        return self.distribution.entropy().sum(dim=1).detach() + self._discrete.entropy()

    def sample(self) -> th.Tensor:
        return th.cat([super().sample(), self._discrete.sample().float()], dim=1)

    def mode(self) -> th.Tensor:
        return th.cat([super().mode(), self._discrete.mode().float()], dim=1)


def count_outputs(action_space: spaces.Box) -> int:
    """The width of the action layer: a mean for each continuous value, and a logit for each discrete choice."""
    return math.prod(get_continuous_part(action_space).shape) + sum(get_category_counts(action_space))


def create_mixed_policy(
    policy_class: Any, observation_space: spaces.Space, action_space: MixedActionSpace, *args: Any, **kwargs: Any
) -> Any:
    """A Gaussian policy with an action layer of the required width, whose distribution is then replaced."""
    if issubclass(policy_class, MaskableActorCriticPolicy):
        raise ValueError(
            f"{policy_class.__name__} supports no Box actions; got {action_space}. "
            "Use 'MlpPolicy' or 'MultiInputPolicy', which also apply action masks."
        )
    policy = policy_class(observation_space, spaces.Box(-1, 1, (count_outputs(action_space),)), *args, **kwargs)
    policy.action_space, policy.action_dist = action_space, MixedDistribution(action_space)
    policy.log_std.data = policy.log_std.data[: policy.action_dist.action_dim].clone()  # the optimizer holds log_std
    return policy
