"""A value network that is fitted on several recent batches."""

from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch as th

from sb3_pg.envs.spaces import count_values
from sb3_pg.estimators.baselines.averages import LeaveOneOutBaseline
from sb3_pg.estimators.baselines.horizon import HorizonTerm
from sb3_pg.estimators.baselines.perceptron_critic import PerceptronCritic
from sb3_pg.estimators.baselines.value import MAX_MINIBATCHES, ValueFunctionBaseline
from sb3_pg.estimators.batch import Batch
from sb3_pg.rollouts.rollout import Rollout
from sb3_pg.utils.validation import check_integer

_MAX_HISTORY_STEPS, _MAX_HISTORY_VALUES = 2**14, 2**22
_MAX_HEAD_NORM = 2.0  # in units of the target scale
_MAX_RANGE_RATIO, _MIN_HEAD_SHRINK_FACTOR = 4.0, 0.8
_MAX_REWARD = 1e30  # beyond it values overflow float32, which the update reports


class ReplayValueBaseline(ValueFunctionBaseline):
    """b = V(s) + a ``HorizonTerm``, fitted to minimize (b − return)² on the latest ``history`` batches.

    Adam trains V on standardized targets, while its last layer keeps the rewards' units (van Hasselt et al., 2016).

    :param learning_rate: Adam's step size
    :param epochs: Adam's passes over those batches, or over 16 minibatches sampled from them
    :param batch_size: steps in one minibatch
    :param history: the number of batches, of which the earlier ones are kept within about 16,000 steps
    """

    def __init__(self, learning_rate: float = 3e-3, epochs: int = 2, batch_size: int = 256, history: int = 8) -> None:
        super().__init__(learning_rate, epochs, batch_size)
        check_integer("history", history)
        self.history = history
        self.earlier_batches: list[Batch] = []
        #: The largest absolute reward so far.
        self.max_reward = 0.0
        self._horizon: HorizonTerm | None = None

    @property
    def compares_episodes(self) -> bool:
        """True while V is the zero function of a new policy, when a leave-one-out mean is the better baseline."""
        head = self._get_trainable_head()
        return self._horizon is None and head is not None and not (head.weight.any() or head.bias.any())

    def predict(self, batch: Batch) -> np.ndarray:
        if self.compares_episodes and batch.n_episodes > 1 and len(batch.returns):
            return LeaveOneOutBaseline().predict(batch)
        return super().predict(batch)

    def _compute_time_values(self, times: np.ndarray) -> np.ndarray | float:
        return 0.0 if self._horizon is None else self._horizon.coefficient * self._horizon.compute_feature(times)

    def calibrate_values(self, batch: Batch, gamma: float, bootstraps: bool) -> None:
        """Record the batch's rewards and episode lengths. A new V starts at the value of earning the mean reward."""
        assert batch.rollout is not None
        rewards = batch.rollout.rewards.take(batch.rows)
        self.max_reward = max(self.max_reward, float(np.abs(rewards).max()))
        if self.compares_episodes and self.max_reward < _MAX_REWARD:
            self._horizon = HorizonTerm(gamma, float(rewards.mean()))
            self._shift_values(self._horizon.coefficient * self._horizon.compute_mean_horizon())
        if (horizon := self._horizon) is not None:
            had_length, old_mean = horizon.length > 0, horizon.compute_mean_horizon()
            horizon.update_length(batch, bootstraps)
            if not had_length:
                self._shift_values(horizon.coefficient * (horizon.compute_mean_horizon() - old_mean))

    def recompute_earlier_targets(self, compute_targets: Callable[[Batch], Batch], gamma: float) -> None:
        """Replace the bootstrapped ``returns`` of the earlier batches, which depend on V."""
        # No true return reaches this bound. It keeps bootstrapping from amplifying the critic's errors.
        bound = 2 * self.max_reward / (1 - gamma) if gamma < 1 else np.inf
        batches = map(compute_targets, self.earlier_batches)
        self.earlier_batches = [replace(batch, returns=batch.returns.clip(-bound, bound)) for batch in batches]

    def reset_values(self) -> None:
        """Make V the zero function again."""
        if (head := self._get_trainable_head()) is not None:
            head.weight.data.zero_()
            head.bias.data.zero_()

    @th.no_grad()
    def _shift_values(self, offset: float, divisor: float = 1.0) -> None:
        """V ← (V + offset) / divisor."""
        if (head := self._get_trainable_head()) is not None:
            head.bias.add_(offset).div_(divisor)
            head.weight.div_(divisor)

    def fit(self, batch: Batch, rng: np.random.Generator) -> None:
        self._discard_initial_caches()
        batches = [*self.earlier_batches, batch]
        replay, network = Batch.concatenate(batches), self.network
        if (critic := PerceptronCritic.from_network(network)) is not None:
            with network.configure_torch_runtime():
                critic.reduce_saturation(replay.sample_inputs(self.batch_size, rng))
        self._shrink_head(batch, replay.returns - self._compute_time_values(replay.times))
        errors = replay.returns - super().predict(replay)
        if self._horizon is not None:
            self._horizon.fit_coefficient(replay.times, errors)
        targets = replay.returns - self._compute_time_values(replay.times)
        mean, std = float(targets.mean()), self._compute_target_scale(targets)
        self._shift_values(float(errors.mean()))
        # A short history gets as many steps as a full one.
        minibatch_count = np.clip(
            round(len(replay) / len(batches) * self.history / self.batch_size), 1, MAX_MINIBATCHES
        )
        minibatches = (
            replay.sample_inputs(self.batch_size, rng, network.has_recurrent_critic)
            for _ in range(self.epochs * minibatch_count)
        )
        with network.configure_torch_runtime():
            parameters = network.partition_parameters(batch.example_inputs).critic
            offset, scale = (0.0, 1.0) if self._get_trainable_head() is None else (mean, std)
            standard_targets = network.convert_to_tensor(((targets - offset) / scale).astype(np.float32))
            if parameters and np.ptp(targets) > 1e-6 * abs(mean):  # constant targets would amplify rounding errors
                self._shift_values(-offset, scale)
                self._minimize_squared_error(minibatches, standard_targets, std / scale, parameters)
                self._shift_values(offset / scale, 1 / scale)
        self._latent_cache = self._feature_cache = None
        self.earlier_batches = self._limit_history(batches)

    def _compute_head_norm(self) -> float:
        head = self._get_trainable_head()
        return 0.0 if head is None else head.weight.detach().cpu().double().norm().item()

    def _shrink_head(self, batch: Batch, targets: np.ndarray) -> None:
        """Shrink V's last layer if its norm far exceeds the differences in value that V must now represent.

        Early costs can be thousands of times the final ones. The layer would keep that size, and would magnify the
        noise of Adam's steps in the hidden layers until it exceeded the advantages.
        """
        head, horizon = self._get_trainable_head(), self._horizon
        if head is None or horizon is None or batch.rollout is None:
            return
        # An episode that ends early loses its whole value, however little the values vary until then.
        value_range = max(targets.std(), abs(targets.mean()) if horizon.has_variable_lengths else 0.0)
        max_norm, norm = _MAX_RANGE_RATIO * value_range, self._compute_head_norm()
        if norm > max_norm and np.ptp(batch.rollout.rewards.take(batch.rows)) > 0:  # equal rewards need no precision
            head.weight.data.mul_(max(max_norm / norm, _MIN_HEAD_SHRINK_FACTOR))

    def _compute_target_scale(self, targets: np.ndarray) -> float:
        """Their standard deviation, raised as far as keeps the norm of V's last layer bounded in standard units.

        Once a task is solved, the targets barely vary. Their noise would then be magnified until it had erased what the
        hidden layers know, and V could not tell good states from bad ones when the policy next fails.
        """
        return float(max(targets.std(), self._compute_head_norm() / _MAX_HEAD_NORM, 1e-5 * abs(targets.mean()), 1e-30))

    def _limit_history(self, batches: list[Batch]) -> list[Batch]:
        max_step_count = min(_MAX_HISTORY_STEPS, _MAX_HISTORY_VALUES // count_values(batches[0].observation_space))
        while batches and (len(batches) >= self.history or sum(map(len, batches)) > max_step_count):
            batches = batches[1:]
        return batches

    def state_dict(self) -> dict[str, Any]:
        model_fields = ("observation_space", "action_space", "normalizer_statistics")
        return super().state_dict() | {
            "horizon": self._horizon and asdict(self._horizon),
            "max_reward": self.max_reward,
            "earlier_batches": [
                (
                    {name: value for name, value in vars(batch.rollout).items() if name not in model_fields},
                    batch.returns,
                )
                for batch in self.earlier_batches
            ],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        spaces = self.network.policy.observation_space, self.network.policy.action_space
        self._horizon, self.max_reward = state["horizon"] and HorizonTerm(**state["horizon"]), state["max_reward"]
        self.earlier_batches = [
            replace(Batch.from_rollout(Rollout(*spaces, **fields)), returns=returns)
            for fields, returns in state["earlier_batches"]
        ]
