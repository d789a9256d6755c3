"""The policy's value network, as a baseline and as the actor-critic's critic."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch as th
from torch import nn

from sb3_pg.envs.spaces import map_leaves
from sb3_pg.estimators.baselines.base import NetworkBaseline
from sb3_pg.estimators.baselines.perceptron_critic import PerceptronCritic
from sb3_pg.estimators.batch import Batch, Chunk
from sb3_pg.estimators.features import compute_shared_features
from sb3_pg.estimators.returns import compute_safe_std
from sb3_pg.utils.validation import check_integer, check_range

MAX_MINIBATCHES = 16
_RELATIVE_RIDGE, _ABSOLUTE_RIDGE = 0.1, 1e-4


class ValueFunctionBaseline(NetworkBaseline):
    """b = V(s), fitted to minimize (V(s_t) − return_t)² on the latest batch.

    The last layer is linear, so it is solved for; Adam then trains the layers below it. V thereby follows returns
    of any size in few Adam steps. Parameters that the actor uses are not trained, so the policy never changes.

    :param learning_rate: Adam's step size
    :param epochs: Adam's passes over each batch, or over 16 minibatches sampled from a larger one
    :param batch_size: steps in one minibatch
    :param averaging_steps: on a batch of fewer steps n, the last layer moves only n / ``averaging_steps`` of the way
        to its solution, which averages out the noise of several batches
    """

    def __init__(
        self, learning_rate: float = 3e-3, epochs: int = 1, batch_size: int = 512, averaging_steps: int = 1
    ) -> None:
        check_range("learning_rate", learning_rate, 0)
        check_integer("epochs", epochs)
        check_integer("batch_size", batch_size)
        check_integer("averaging_steps", averaging_steps)
        self.learning_rate, self.epochs, self.batch_size = learning_rate, epochs, batch_size
        self.averaging_steps = averaging_steps
        self._optimizer: th.optim.Optimizer | None = None
        self._loaded_state: dict[int, dict[str, np.ndarray]] = {}
        self._may_be_constant = True
        # Results of the last pass, with the ``rows`` of their batch. ``fit`` would otherwise repeat the pass.
        self._latent_cache: tuple[np.ndarray, th.Tensor] | None = None
        self._feature_cache: tuple[np.ndarray, th.Tensor] | None = None

    def predict(self, batch: Batch) -> np.ndarray:
        return self._compute_values(batch) + self._compute_time_values(batch.times)

    def _compute_values(self, batch: Batch) -> np.ndarray:
        with th.no_grad(), self.network.configure_torch_runtime():
            critic = PerceptronCritic.from_network(self.network)
            latent = th.cat([*map(critic.compute_latent if critic else self._compute_latent, batch.iterate_chunks())])
            self._latent_cache = batch.rows, latent
            return self.network.critic_head(latent).flatten().cpu().numpy().astype(np.float64)

    def _compute_time_values(self, times: np.ndarray) -> np.ndarray | float:
        """What a subclass adds to V(s) at these times within an episode."""
        return 0.0

    def compute_next_values(self, batch: Batch, values: np.ndarray) -> np.ndarray:
        """V(s_{t+1}) from V(s_t), both (T, n_envs): 0 after termination, V(terminal observation) after truncation."""
        rollout, n_envs = batch.rollout, values.shape[1]
        assert rollout is not None
        terminals, next_times = rollout.terminal_observations, batch.unflatten_values(batch.times + 1)
        observations = map_leaves(_append_rows, rollout.last_observations, *terminals.values())
        with th.no_grad(), self.network.configure_torch_runtime():
            boundary_values = self._compute_boundary_values(batch, observations)
        boundary_times = _append_rows(next_times[-1], *(next_times[index] for index in terminals))
        boundary_values = boundary_values + self._compute_time_values(boundary_times)
        next_values = np.vstack([values[1:], boundary_values[:n_envs]]) * ~rollout.dones
        for index, value in zip(terminals, boundary_values[n_envs:], strict=True):
            next_values[index] = value
        return next_values

    def _compute_boundary_values(self, batch: Batch, observations: Any) -> np.ndarray:
        """V of the ``observations`` that follow each env's last row, and then of the terminal ones."""
        if batch.segments is None:
            return self.network.compute_values(observations).flatten().cpu().numpy()
        # A recurrent critic first reads the steps that led to each observation.
        rollout = batch.rollout
        assert rollout is not None
        episodes = batch.unflatten_values(batch.episodes + 1) - 1
        running_episodes = np.where(rollout.dones[-1], -1, episodes[-1])
        episodes = _append_rows(running_episodes, *(episodes[index] for index in rollout.terminal_observations))
        values, indices = np.zeros(len(episodes)), np.flatnonzero(episodes >= 0)
        if len(indices):
            sequences = batch.extend_episodes(episodes[indices], map_leaves(lambda leaf: leaf[indices], observations))
            values[indices] = (
                self.network.compute_values(sequences).flatten().cpu().numpy()[sequences.lengths.cumsum() - 1]
            )
        return values

    def fit(self, batch: Batch, rng: np.random.Generator) -> None:
        self._discard_initial_caches()
        if self._latent_cache is None or self._latent_cache[0] is not batch.rows:
            self._compute_values(batch)
        assert self._latent_cache is not None
        network, latent = self.network, self._latent_cache[1]
        returns = network.convert_to_tensor(batch.returns.astype(np.float32))
        max_sample_count = MAX_MINIBATCHES * self.batch_size
        minibatch_count = min(round(len(batch) / self.batch_size), MAX_MINIBATCHES)
        with network.configure_torch_runtime():
            parameters = network.partition_parameters(batch.example_inputs).critic
            if (head := self._get_trainable_head()) is not None:
                is_large = len(batch) > max_sample_count
                indices = batch.sample_inputs(max_sample_count, rng).indices if is_large else slice(None)
                _fit_output_layer(head, latent[indices], returns[indices], min(len(batch) / self.averaging_steps, 1.0))
                parameters = [each for each in parameters if each is not head.weight and each is not head.bias]
            for _ in range(self.epochs if parameters else 0):
                sample = batch.sample_inputs(max_sample_count, rng) if minibatch_count > 1 else None
                minibatches = sample.split_evenly(minibatch_count) if sample else batch.iterate_chunks(len(batch))
                self._minimize_squared_error(minibatches, returns, compute_safe_std(batch.returns), parameters)
        self._latent_cache = self._feature_cache = None

    def _discard_initial_caches(self) -> None:
        """A new policy, whose V is still constant, has its input layers initialized between ``predict`` and ``fit``."""
        if self._may_be_constant:  # on a GPU, reading the weights waits for all queued work
            head = self._get_trainable_head()
            self._may_be_constant = head is not None and not head.weight.any()
        if self._may_be_constant:
            self._latent_cache = self._feature_cache = None

    def _get_trainable_head(self) -> nn.Linear | None:
        head = self.network.critic_head
        return head if isinstance(head, nn.Linear) and head.weight.requires_grad and head.bias.requires_grad else None

    def _minimize_squared_error(
        self, minibatches: Iterable[Chunk], targets: th.Tensor, scale: float, parameters: list[nn.Parameter]
    ) -> None:
        """One Adam step on each minibatch. ``targets`` has shape (n,), and errors are divided by ``scale``."""
        optimizer, critic = self._get_optimizer(), PerceptronCritic.from_network(self.network)
        iterate_gradients = critic.iterate_gradients if critic else self._iterate_gradients
        for _ in iterate_gradients(minibatches, targets, scale, parameters):
            optimizer.step()
            for parameter in parameters:
                parameter.grad = None

    def _iterate_gradients(
        self, minibatches: Iterable[Chunk], targets: th.Tensor, scale: float, parameters: list[nn.Parameter]
    ) -> Iterator[None]:
        """As ``PerceptronCritic.iterate_gradients``, for any critic."""
        for chunk in minibatches:
            errors = self.network.critic_head(self._compute_latent(chunk)).flatten() - targets[chunk.indices]
            # Unlike autograd.grad, backward gives each gradient its parameter's memory layout, which fused Adam needs.
            (errors / scale).square().mean().backward(inputs=parameters)
            yield

    def _compute_latent(self, chunk: Chunk) -> th.Tensor:
        network, batch = self.network, chunk.batch
        if not network.shares_features_extractor:
            return network.compute_critic_latent(chunk.attach_sequences(network.convert_to_tensor(chunk.observations)))
        # Computed once, since a CNN costs far more than all the critic's passes together.
        if self._feature_cache is None or self._feature_cache[0] is not batch.rows:
            self._feature_cache = batch.rows, compute_shared_features(network, batch)
        return network.compute_critic_latent(chunk.attach_sequences(self._feature_cache[1][chunk.indices]))

    def _get_optimizer(self) -> th.optim.Optimizer:
        parameters = self.network.parameters
        if self._optimizer and list(map(id, self._optimizer.param_groups[0]["params"])) == list(map(id, parameters)):
            return self._optimizer
        self._optimizer = th.optim.Adam(parameters, lr=self.learning_rate, eps=1e-5, fused=True)
        state = {index: {k: th.tensor(v) for k, v in entry.items()} for index, entry in self._loaded_state.items()}
        self._optimizer.load_state_dict({**self._optimizer.state_dict(), "state": state})
        self._loaded_state = {}
        return self._optimizer

    def state_dict(self) -> dict[str, Any]:
        if self._optimizer is None:
            return {"adam": self._loaded_state}
        state = self._optimizer.state_dict()["state"]
        # An interrupt in Adam's first step can leave an entry without its last field.
        adam = {
            i: {k: v.cpu().numpy() for k, v in entry.items()} for i, entry in state.items() if "exp_avg_sq" in entry
        }
        return {"adam": adam}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._loaded_state, self._optimizer = state["adam"], None


@th.no_grad()
def _fit_output_layer(head: nn.Linear, latent: th.Tensor, returns: th.Tensor, fraction: float) -> None:
    """Add to ``head`` a ``fraction`` of the ridge regression of its errors (n,) on its inputs (n, d).

    The penalty is on the change, so the fit to earlier batches is retained, the more so the smaller this one is.
    Its absolute part bounds the weights on nearly constant inputs, which would amplify Adam's next step.
    """
    n, d = latent.shape
    errors, mean = returns - head(latent)[:, 0], latent.mean(dim=0)
    centered = latent - mean
    covariance = centered.T @ centered / n
    covariance.diagonal().add_((_RELATIVE_RIDGE + d / n) * covariance.trace() / d + _ABSOLUTE_RIDGE)
    # The ridge keeps the condition number below 10 d. Unlike solve, solve_ex does not synchronize a GPU.
    change = fraction * th.linalg.solve_ex(covariance, centered.T @ errors / n).result
    head.weight.add_(change)
    head.bias.add_(errors.mean() - mean @ change)


def _append_rows(rows: np.ndarray, *extra_rows: Any) -> np.ndarray:
    return np.concatenate([rows, np.reshape(extra_rows, (-1, *rows.shape[1:]))], dtype=rows.dtype, casting="unsafe")
