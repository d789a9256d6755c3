"""The loss behind REINFORCE, the actor-critic and behaviour cloning, and its gradient on one batch."""

import math
from typing import Any

import numpy as np
import torch as th

from sb3_pg.estimators.batch import Chunk
from sb3_pg.estimators.features import iterate_device_chunks
from sb3_pg.estimators.returns import compute_safe_std
from sb3_pg.policies.network import Network
from sb3_pg.steps.action_bounds import PENALTY_WEIGHT, ActionBounds
from sb3_pg.steps.base import UpdateBatch
from sb3_pg.steps.log_barrier import compute_log_barrier
from sb3_pg.utils.errors import DivergenceError


def compute_policy_gradient_loss(log_probs: th.Tensor, weights: th.Tensor) -> th.Tensor:
    """−Σ_t w_t log π(a_t|s_t), whose gradient is −Σ_t w_t ψ_t (Williams, 1992). Both inputs have shape (n,)."""
    return -th.dot(weights, log_probs)


def _estimate_entropy_loss(log_probs: th.Tensor) -> th.Tensor:
    """−Σ_t H_t where the entropy has no closed form. Its value is Σ_t log π, and its gradient Σ_t ψ_t (log π − mean).

    The gradient of Σ_t log π itself has the expectation 0, since the sampled actions depend on the parameters too.
    """
    values = log_probs.detach()
    return values.sum() + th.dot(values - values.mean(), log_probs - values)


def _evaluate_chunk(
    network: Network, chunk: Chunk, recorded_rows: np.ndarray | None, includes_values: bool
) -> tuple[Any, th.Tensor, th.Tensor | None]:
    """As ``Network.evaluate_actions``, with None for V unless ``includes_values``."""
    if recorded_rows is None or network.activation_cache is None:
        inputs = chunk.inputs
        return network.evaluate_actions(inputs) if includes_values else (None, *network.compute_log_probs(inputs))
    batch, features = chunk.batch, network.activation_cache.replay_features(recorded_rows)
    masks = None if batch.action_masks is None else batch.action_masks[chunk.indices]
    distribution = network.get_head_distribution(features, masks)
    values = network.critic_head(network.compute_critic_latent(features)) if includes_values else None
    log_probs = distribution.log_prob(network.convert_to_tensor(batch.actions[chunk.indices]))
    return values, log_probs, distribution.entropy()


def accumulate_policy_gradient(
    batch: UpdateBatch,
    weights: np.ndarray,
    divisor: float,
    ent_coef: float,
    vf_coef: float,
    bounds: ActionBounds | None = None,
    barrier_coef: float = 0.0,
) -> dict[str, float]:
    """Add −(Σ_t ψ_t · w_t + ent_coef · ∇ Σ_t H_t) / divisor to the actor's ``.grad``, and return metrics to log.

    It processes one chunk at a time, so memory does not grow with the batch. With ``vf_coef``, a features
    extractor that the critic shares is also trained on the critic's error, as in A2C. With ``bounds``, ψ_t
    is the score of the clipped action, and a mean outside the bounds is penalized. ``barrier_coef`` weights
    ``compute_log_barrier`` as ``ent_coef`` weights the entropy.
    """
    network, parameters = batch.network, batch.actor_parameters
    trains_shared_extractor = network.shares_features_extractor and vf_coef > 0
    scaled_weights = network.convert_to_tensor((weights / divisor).astype(np.float32))
    weight_scale = math.sqrt(np.square(weights / divisor).mean())
    returns = network.convert_to_tensor(batch.returns.astype(np.float32)) if trains_shared_extractor else None
    losses: list[th.Tensor] = []
    for chunk, recorded_rows in iterate_device_chunks(network, batch):
        values, log_probs, entropy = _evaluate_chunk(network, chunk, recorded_rows, trains_shared_extractor)
        entropy_loss = _estimate_entropy_loss(log_probs) if entropy is None else -entropy.sum()
        if bounds is not None:
            distribution: Any = network.policy.action_dist.distribution  # SB3 keeps the one that it evaluated last
            log_probs = bounds.compute_log_probs(distribution, network.convert_to_tensor(batch.actions[chunk.indices]))
        loss = policy_loss = compute_policy_gradient_loss(log_probs, scaled_weights[chunk.indices])
        if bounds is not None:
            loss = loss + PENALTY_WEIGHT * weight_scale * bounds.compute_penalty(distribution)
        if ent_coef:
            loss = loss + ent_coef / divisor * entropy_loss
        if barrier_coef:
            observations, _, masks = chunk.inputs
            loss = loss + barrier_coef / divisor * compute_log_barrier(network.get_distribution(observations, masks))
        if returns is not None:
            errors = (values.flatten() - returns[chunk.indices]) / compute_safe_std(batch.returns)
            loss = loss + vf_coef / len(batch) * errors.square().sum()
        if parameters:
            loss.backward(inputs=parameters)
        losses += policy_loss.detach(), entropy_loss.detach()

    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    # One transfer, since on a GPU each one waits for all queued work.
    scalars = th.stack([*losses, *(th._foreach_norm(gradients) if gradients else ())]).tolist()
    loss_values, norm = scalars[: len(losses)], math.hypot(*scalars[len(losses) :])
    metrics = {"policy_loss": sum(loss_values[::2]), "entropy_loss": sum(loss_values[1::2]) / len(batch)}
    if not math.isfinite(norm + metrics["policy_loss"]):
        raise DivergenceError(
            f"The loss ({metrics['policy_loss']:g}) or its gradient (norm {norm:g}) is not finite. The parameters are "
            f"unchanged. The largest return is {np.abs(batch.returns).max():g}: if that is very large, use "
            "normalize_advantage=True; otherwise reduce learning_rate or target_kl."
        )
    return metrics | {"gradient_norm": norm}
