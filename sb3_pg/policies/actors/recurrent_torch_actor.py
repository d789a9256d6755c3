"""Acting in torch, for the recurrent policies that the NumPy actor does not support."""

from typing import Any

import numpy as np
import torch as th

from sb3_pg.envs.spaces import Observation
from sb3_pg.policies.actors.torch_actor import TorchActor
from sb3_pg.policies.recurrent import RecurrentNetwork
from sb3_pg.policies.sequences import HiddenState


class RecurrentTorchActor(TorchActor):
    """Steps the LSTMs, and then samples as ``TorchActor`` does, from the layers that follow the actor's LSTM."""

    _network: RecurrentNetwork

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
        step = network.attach_hidden_state(observations, hidden_state, episode_starts)
        with th.no_grad(), network.configure_torch_runtime():
            lstm_outputs: Any
            lstm_outputs, hidden_state = network.advance_hidden_state(step, include_critic=self._training)
        return super().sample_actions(lstm_outputs, action_masks, hidden_state, deterministic=deterministic)

    def _run_policy(self, observations: Any, masks: Any, deterministic: bool) -> th.Tensor:
        return self._network.get_head_distribution(observations, masks).get_actions(deterministic)
