"""The interface of an update rule."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Protocol

import numpy as np
from torch import nn

from sb3_pg.estimators.batch import Batch
from sb3_pg.policies.network import Network


@dataclass(frozen=True, eq=False, kw_only=True)
class UpdateBatch(Batch):
    """The argument of an update rule: a batch, with the network that it updates."""

    network: Network
    #: Recent batches of earlier policies, if the baseline keeps any.
    earlier_batches: Sequence[Batch] = ()

    @cached_property
    def actor_parameters(self) -> list[nn.Parameter]:
        """The trainable parameters that the policy depends on."""
        return self.network.partition_parameters(self.example_inputs).actor


class Step(Protocol):
    """An update rule. It finds the gradient of the loss, −ĝ, in each parameter's ``.grad``."""

    #: Whether ``.grad`` may also hold the critic's gradient, for a features extractor that it shares with the actor.
    takes_critic_gradient: ClassVar[bool]

    def apply(self, batch: UpdateBatch, gradient_norm: float, rng: np.random.Generator) -> dict[str, float]:
        """Update ``batch.actor_parameters`` once, and return metrics to log."""
