"""A regularizer that keeps every discrete action's probability away from 0 (Agarwal et al., 2021)."""

import torch as th
from stable_baselines3.common.distributions import Distribution
from torch.distributions import Bernoulli

from sb3_pg.policies.network import get_component_distributions

_MAX_MASKED_LOG_PROB = -1e7  # sb3-contrib gives an illegal action the logit −1e8


def compute_log_barrier(distribution: Distribution) -> th.Tensor:
    """−Σ_t mean_a log π(a|s_t) over the legal actions, averaged over the action's components.

    Unlike the entropy's, its gradient does not vanish with π(a|s), so an action that was rejected too early is retried.
    """
    means = []
    for component in get_component_distributions(distribution):
        log_probs = component.logits[:, None]  # (n, components, choices)
        if isinstance(component, Bernoulli):
            log_probs = th.nn.functional.logsigmoid(th.stack([component.logits, -component.logits], dim=2))
        is_legal = log_probs > _MAX_MASKED_LOG_PROB
        means.append((log_probs * is_legal).sum(dim=2) / is_legal.sum(dim=2))
    return -th.cat(means, dim=1).mean(dim=1).sum()
