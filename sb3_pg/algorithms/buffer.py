"""The SB3 ``RolloutBuffer`` that users subclass and callbacks edit."""

from collections.abc import Generator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.type_aliases import DictRolloutBufferSamples, RolloutBufferSamples

from sb3_pg.estimators.baselines import NoBaseline
from sb3_pg.estimators.batch import Batch
from sb3_pg.estimators.estimator import AdvantageEstimate, Estimator
from sb3_pg.policies.network import Network
from sb3_pg.rollouts.rollout import Rollout
from sb3_pg.rollouts.storage import RolloutStorage

# Buffer attribute: field of Rollout.
_ROLLOUT_FIELDS = {
    "observations": "observations",
    "actions": "actions",
    "action_masks": "action_masks",
    "rewards": "rewards",
    "episode_starts": "episode_starts",
    "dones": "dones",
    "counted": "valid_steps",
}


class PolicyGradientBuffer(RolloutBuffer):
    """An editable view of one ``Rollout`` and its advantages, in SB3's layout (T, n_envs, ...).

    ``counted`` marks the valid steps. ``returns``, ``values`` (the baseline) and ``advantages`` are 0 elsewhere.
    """

    counted: np.ndarray
    dones: np.ndarray
    action_masks: np.ndarray | None

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        device: th.device | str = "auto",
        gae_lambda: float = 1,
        gamma: float = 0.99,
        n_envs: int = 1,
    ) -> None:
        self._estimator = Estimator(NoBaseline(), gamma)
        self._network: Network | None = None
        super().__init__(buffer_size, observation_space, action_space, device, gae_lambda, gamma, n_envs)

    def reset(self) -> None:
        """Release the last rollout. Its arrays are never reused, so a callback may keep them."""
        for name in (*_ROLLOUT_FIELDS, "log_probs"):
            vars(self).pop(name, None)
        self._rollout: Rollout | None = None
        self._estimate: AdvantageEstimate | None = None
        self.returns, self.values, self.advantages = np.zeros((3, 0, self.n_envs))
        self.attach_storage(RolloutStorage(self.observation_space, self.action_space, self.n_envs, capacity=0))

    def attach_storage(self, storage: RolloutStorage) -> None:
        """Expose the first ``pos`` rows of a rollout that is still being collected, for callbacks."""
        self._storage, self.pos, self.full = storage, storage.row_count, False

    def __getattr__(self, name: str) -> Any:
        # Read on access, since a reference held here would prevent the storage from growing in place.
        if name in _ROLLOUT_FIELDS:
            return self._storage.get_arrays()[_ROLLOUT_FIELDS[name]]
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def add(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError("PolicyGradientBuffer takes a complete Rollout: call load_rollout instead of add.")

    def load_rollout(
        self, rollout: Rollout, estimator: Estimator | None = None, network: Network | None = None
    ) -> None:
        """Show a complete rollout. ``compute_returns_and_advantage`` comes next.

        :param estimator: by default, reward-to-go without a baseline
        :param network: the policy that acted, which only ``log_probs`` and ``get`` need
        """
        if estimator is not None:
            # The buffer's own gamma and gae_lambda apply, until the model's change.
            for name in ("gamma", "gae_lambda"):
                if getattr(self._estimator, name) not in (None, getattr(estimator, name)):
                    setattr(self, name, getattr(estimator, name))
            self._estimator = estimator
        self._rollout, self._network = rollout, network
        vars(self).update({name: getattr(rollout, field) for name, field in _ROLLOUT_FIELDS.items()})
        self.rewards, self.counted = self.rewards.copy(), self.counted.copy()  # edits must not reach the rollout
        self.pos = self.buffer_size = len(self.rewards)
        self.full = True

    def compute_returns_and_advantage(self, last_values: Any = None, dones: Any = None) -> None:
        """Fill ``returns``, ``values`` and ``advantages`` from the current ``rewards``.

        SB3's two arguments are optional, since the rollout records what follows its last row.
        """
        if self._rollout is None:
            raise ValueError("The buffer is empty: call load_rollout first.")
        rollout = replace(self._rollout, **{field: getattr(self, name) for name, field in _ROLLOUT_FIELDS.items()})
        self.load_estimate(self.apply_discounts(self._estimator).compute_advantages(Batch.from_rollout(rollout)))

    def apply_discounts(self, estimator: Estimator) -> Estimator:
        """``estimator`` with this buffer's ``gamma`` and ``gae_lambda``."""
        gae_lambda = None if estimator.gae_lambda is None else self.gae_lambda
        return replace(estimator, gamma=self.gamma, gae_lambda=gae_lambda)

    def load_estimate(self, estimate: AdvantageEstimate) -> None:
        """Replace ``returns``, ``values`` and ``advantages``."""
        self._estimate, columns = estimate, (estimate.batch.returns, estimate.values, estimate.advantages)
        self.returns, self.values, self.advantages = map(estimate.batch.unflatten_values, columns)

    @property
    def batch(self) -> Batch:
        """The valid steps, flattened."""
        return self.get_estimate().batch

    @property
    def timestep_count(self) -> int:
        """The steps that the envs took, valid or not."""
        return self.counted.size - (self._rollout.padding_count if self._rollout else 0)

    @property
    def has_edited_advantages(self) -> bool:
        """Whether a callback or a subclass has replaced the estimator's advantages."""
        estimate = self._estimate
        return estimate is None or not np.array_equal(estimate.advantages, self.advantages.take(estimate.batch.rows))

    @property
    def has_edited_returns(self) -> bool:
        estimate = self._estimate
        return estimate is None or not np.array_equal(estimate.batch.returns, self.returns.take(estimate.batch.rows))

    def get_estimate(self) -> AdvantageEstimate:
        """The estimate to train on, including any edits to ``returns``, ``values`` and ``advantages``."""
        estimate = self._estimate
        if estimate is None:  # a subclass computes its own arrays
            assert self._rollout is not None, "The buffer is empty: call load_rollout first."
            batch = replace(Batch.from_rollout(self._rollout), has_total_returns=self._estimator.total_return)
            estimate = AdvantageEstimate(
                batch, batch.returns, batch.returns, self._estimator.compute_discount_factors(batch)
            )
        rows = estimate.batch.rows
        batch = replace(estimate.batch, returns=self.returns.take(rows))
        return replace(estimate, batch=batch, values=self.values.take(rows), advantages=self.advantages.take(rows))

    @cached_property
    def log_probs(self) -> np.ndarray:  # type: ignore[override]
        """log π(a_t|s_t) under the current parameters. Training does not use it, so it is computed on access."""
        network, batch = self._network, self.batch
        assert network is not None, "log_probs requires load_rollout(network=...)."
        with th.no_grad(), network.configure_torch_runtime():
            log_probs = [network.compute_log_probs(chunk.inputs)[0] for chunk in batch.iterate_chunks()]
        return batch.unflatten_values(th.cat(log_probs).cpu().numpy())

    def get(self, batch_size: int | None = None) -> Generator[Any]:
        """The valid steps in SB3's sample format, in the order in which they were taken."""
        batch, columns = self.batch, (self.values, self.log_probs, self.advantages, self.returns)
        assert self._network is not None
        samples_class: Any = DictRolloutBufferSamples if isinstance(self.observations, dict) else RolloutBufferSamples
        for chunk in batch.iterate_chunks(batch_size or len(batch)):
            rows = batch.rows[chunk.indices]
            yield samples_class(
                self._network.convert_to_tensor(chunk.observations),
                self.to_torch(self.actions.reshape(-1, self.action_dim)[rows]),
                *(self.to_torch(column.take(rows).astype(np.float32)) for column in columns),
            )
