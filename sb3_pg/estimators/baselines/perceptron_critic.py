"""The passes of a critic that is a stock perceptron, without autograd's overhead."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch as th
from stable_baselines3.common.policies import BasePolicy

from sb3_pg.estimators.batch import Chunk
from sb3_pg.policies.network import Network
from sb3_pg.policies.perceptron import Perceptron

_MIN_SHRINK_FACTOR = 0.95


@dataclass(frozen=True, eq=False)
class PerceptronCritic:
    network: Network
    perceptron: Perceptron

    @classmethod
    def from_network(cls, network: Network) -> Self | None:
        """None unless V is a stock perceptron with hidden layers, after an extractor without parameters."""
        policy = network.policy
        if network.is_recurrent or any(True for _ in policy.vf_features_extractor.parameters()):
            return None
        perceptron = Perceptron.from_policy(policy, "value_net", network.critic_head)
        return cls(network, perceptron) if perceptron is not None and perceptron.activations else None

    def _compute_inputs(self, chunk: Chunk) -> th.Tensor:
        policy: Any = self.network.policy
        observations = self.network.convert_to_tensor(chunk.observations)
        features = BasePolicy.extract_features(policy, observations, policy.vf_features_extractor)
        return self.perceptron.standardize_features(features)

    @th.no_grad()
    def compute_latent(self, chunk: Chunk) -> th.Tensor:
        """(n, d): the input of V's last layer."""
        return self.perceptron.compute_layer_inputs(self._compute_inputs(chunk))[-1]

    @th.no_grad()
    def reduce_saturation(self, chunk: Chunk) -> None:
        """Shrink the tanh units that are saturated on ``chunk``, by little enough that the next fit restores V.

        A better policy reaches states far from the first ones, and Adam's steps make the weights grow. Most units would
        saturate, and V could then no longer tell apart the states between which the policy must choose.
        """
        self.perceptron.shrink_tanh_units(self._compute_inputs(chunk), _MIN_SHRINK_FACTOR)

    @th.no_grad()
    def iterate_gradients(
        self, minibatches: Iterable[Chunk], targets: th.Tensor, scale: float, parameters: list[th.nn.Parameter]
    ) -> Iterator[None]:
        """Yield after each minibatch, with ∇ mean(((V − target) / scale)²) in the ``.grad`` of ``parameters``."""
        chunks, perceptron, all_indices = list(minibatches), self.perceptron, np.arange(len(targets))
        indices = [all_indices[chunk.indices] for chunk in chunks]
        steps, sizes = Chunk(chunks[0].batch, np.concatenate(indices)), list(map(len, indices))
        is_trained = [any(each is parameter for parameter in parameters) for each in perceptron.parameters]
        inputs, targets = self._compute_inputs(steps), targets[steps.indices, None]
        for minibatch_inputs, minibatch_targets in zip(inputs.split(sizes), targets.split(sizes), strict=True):
            layer_inputs = perceptron.compute_layer_inputs(minibatch_inputs)
            errors = th.nn.functional.linear(layer_inputs[-1], *perceptron.parameters[-2:]).sub_(minibatch_targets)
            # Dividing twice keeps a large or small scale within float32's range.
            gradients = perceptron.compute_vjp(layer_inputs, errors.div_(scale).div_(scale * len(errors) / 2))
            for parameter, gradient, assigns in zip(perceptron.parameters, gradients, is_trained, strict=True):
                if assigns:
                    parameter.grad = gradient
            yield
