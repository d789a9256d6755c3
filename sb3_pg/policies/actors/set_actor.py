"""Acting with a ``SetPolicy``: logits in torch, and the sample in NumPy."""

import numpy as np
import torch as th

from sb3_pg.envs.spaces import Observation
from sb3_pg.policies.actors.base import SamplerActor
from sb3_pg.policies.actors.samplers import CategoricalSampler
from sb3_pg.policies.network import Network
from sb3_pg.policies.sequences import HiddenState


class SetActor(SamplerActor):
    """Unlike the policy's ``forward``, it runs no critic and builds no torch distribution."""

    def __init__(self, network: Network, rng: np.random.Generator) -> None:
        self._network, self._sampler = network, CategoricalSampler(network.policy, rng)

    def sample_actions(
        self,
        observations: Observation,
        action_masks: np.ndarray | None,
        hidden_state: HiddenState = None,
        episode_starts: np.ndarray | None = None,
        *,
        deterministic: bool = False,
    ) -> tuple[np.ndarray, HiddenState]:
        network = self._network
        with th.no_grad(), network.configure_torch_runtime():
            logits = network.policy.compute_logits(network.convert_to_tensor(observations), action_masks)  # type: ignore[operator]
        logits = logits.cpu().numpy()
        return self._sampler.sample_actions(logits, logits, action_masks, deterministic), hidden_state

    def is_current(self) -> bool:
        return True
