"""Whitening the output of a recurrent policy's LSTM, for the layers that read it."""

from collections.abc import Sequence

import numpy as np
import torch as th
from stable_baselines3.common.torch_layers import MlpExtractor

from sb3_pg.estimators.batch import Batch
from sb3_pg.policies.network import Network
from sb3_pg.policies.recurrent import RecurrentNetwork
from sb3_pg.policies.reparameterization import Transform, WhiteningTransform, is_trainable_linear

_SAMPLE_COUNT = 1024
_MIN_STD, _WHITENED_STD = 0.01, 0.5


@th.no_grad()
def create_whitening_transforms(
    network: Network, batches: Sequence[Batch], rng: np.random.Generator
) -> list[Transform]:
    """Transforms in which the LSTM's outputs on ``batches`` are uncorrelated and of equal size.

    The outputs mostly repeat the current observation. What the policy needs from memory, such as a velocity, lies in
    directions of small variance, in which the next layer would otherwise learn very slowly.
    """
    if not isinstance(network, RecurrentNetwork) or type(network.policy.mlp_extractor) is not MlpExtractor:
        return []
    extractor = network.policy.mlp_extractor
    sample = Batch.concatenate(batches).sample_inputs(_SAMPLE_COUNT, rng)
    outputs = network.compute_lstm_outputs(sample.inputs.observations).cpu().double()
    mean = outputs.mean(dim=0)
    variances, axes = th.linalg.eigh((outputs - mean).T @ (outputs - mean) / len(outputs))
    scale = (axes * (variances + _MIN_STD**2).sqrt() / _WHITENED_STD) @ axes.T
    readers = [*extractor.policy_net[:1], *(extractor.value_net[:1] if network.policy.shared_lstm else ())]
    return [WhiteningTransform(layer, mean, scale, scale.inverse()) for layer in readers if is_trainable_linear(layer)]
