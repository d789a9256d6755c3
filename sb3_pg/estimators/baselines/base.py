"""The interface of a baseline."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from sb3_pg.estimators.batch import Batch
from sb3_pg.policies.network import Network


class Baseline(ABC):
    """b(s_t, t), subtracted from each step's return.

    E[ψ_t · b] = 0 for any b that does not depend on a_t or on what followed it, so such a b lowers the
    variance and adds no bias. ``Reinforce`` calls ``predict`` before ``fit``, which makes anything learnt in
    ``fit`` safe. Within ``predict``, a step's value must not use its own episode's returns.
    """

    #: The fewest episodes in a batch that ``predict`` can work with.
    min_episodes: ClassVar[int] = 1
    #: Recent batches that the baseline keeps. The natural gradient measures its step on their states too.
    earlier_batches: Sequence[Batch] = ()

    @property
    def compares_episodes(self) -> bool:
        """Whether ``predict`` uses the returns of the batch's other episodes."""
        return self.min_episodes > 1

    @abstractmethod
    def predict(self, batch: Batch) -> np.ndarray:
        """b for every step, of shape (n,)."""

    def fit(self, batch: Batch, rng: np.random.Generator) -> None:  # noqa: B027
        """Learn from ``batch.returns``, for later batches. Draw any random numbers from ``rng``."""

    def state_dict(self) -> dict[str, Any]:
        """What ``save`` keeps. By default, every attribute."""
        return dict(vars(self))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


class NetworkBaseline(Baseline):
    """A baseline that evaluates the policy's network. ``create_baseline`` assigns it."""

    network: Network
