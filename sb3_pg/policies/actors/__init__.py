"""Action sampling: in NumPy for the stock multilayer perceptrons, and in torch for every other policy."""

import numpy as np

from sb3_pg.policies.actors.base import Actor
from sb3_pg.policies.actors.cnn_actor import CnnActor
from sb3_pg.policies.actors.numpy_actor import NumpyActor
from sb3_pg.policies.actors.recurrent_torch_actor import RecurrentTorchActor
from sb3_pg.policies.actors.set_actor import SetActor
from sb3_pg.policies.actors.torch_actor import TorchActor
from sb3_pg.policies.network import Network
from sb3_pg.policies.sets.policy import SetPolicy

__all__ = ["Actor", "CnnActor", "NumpyActor", "RecurrentTorchActor", "TorchActor", "create_actor"]


def create_actor(network: Network, rng: np.random.Generator, *, training: bool) -> Actor:
    """The fastest actor that gives exactly this policy's distribution."""
    if type(network.policy) is SetPolicy:
        return SetActor(network, rng)
    if NumpyActor.supports_policy(network.policy):
        return NumpyActor(network.policy, rng, training=training)
    if CnnActor.supports_policy(network.policy):
        return CnnActor(network, rng, training=training)
    return (RecurrentTorchActor if network.is_recurrent else TorchActor)(network, rng, training=training)
