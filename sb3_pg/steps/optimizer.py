"""The first-order update."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch as th

from sb3_pg.steps.base import UpdateBatch


@dataclass
class OptimizerStep:
    """θ ← θ + length · α ĝ, through the policy's optimizer, whose parameter groups hold α."""

    length: float
    max_grad_norm: float | None
    takes_critic_gradient: ClassVar[bool] = True

    def apply(self, batch: UpdateBatch, gradient_norm: float, rng: np.random.Generator) -> dict[str, float]:
        if self.max_grad_norm is not None and gradient_norm > self.max_grad_norm:
            th.nn.utils.clip_grads_with_norm_(batch.actor_parameters, self.max_grad_norm, th.tensor(gradient_norm))
        optimizer = batch.network.policy.optimizer
        learning_rates = [group["lr"] for group in optimizer.param_groups]
        for group in optimizer.param_groups:
            group["lr"] = self.length * group["lr"]
        is_first_step = not optimizer.state
        try:
            optimizer.step()
        except BaseException:
            if is_first_step:  # a partially initialized state could be saved but not loaded
                optimizer.state.clear()
            raise
        finally:
            for group, learning_rate in zip(optimizer.param_groups, learning_rates, strict=True):
                group["lr"] = learning_rate
        return {"learning_rate": float(self.length * learning_rates[0])}
