"""sb3-contrib's LSTM policies as an actor π(a|history) and a critic V(history)."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3.common.distributions import Distribution
from stable_baselines3.common.policies import BasePolicy
from torch import nn

from sb3_pg.envs.spaces import get_leaves
from sb3_pg.policies.network import Inputs, Network, uses_default_methods
from sb3_pg.policies.sequences import HiddenState, Sequences, run_lstm, stack_hidden_state

_EVALUATION_METHODS = (
    "forward",
    "_predict",
    "get_distribution",
    "predict_values",
    "evaluate_actions",
    "_process_sequence",
)
_UNSUPPORTED_LSTM_OPTIONS = "bidirectional", "batch_first", "proj_size"
_HIDDEN_GAINS = 0.5, 0.5, 1.25, 0.5  # of the input gate, forget gate, candidate and output gate
_FORGET_BIAS_RANGE, _OUTPUT_BIAS = (-3.0, 1.0), 2.0


def check_recurrent_policy(policy: RecurrentActorCriticPolicy) -> None:
    """Reject what ``RecurrentNetwork`` would ignore, since it calls the policy's layers and not its methods."""
    for name in (*_EVALUATION_METHODS, "extract_features"):
        if not uses_default_methods(policy, name):
            raise ValueError(
                f"{type(policy).__name__} overrides {name}, which a recurrent policy may not. Customize it through "
                "features_extractor_class, net_arch or _build_mlp_extractor."
            )
    for name in _UNSUPPORTED_LSTM_OPTIONS:
        if getattr(policy.lstm_actor, name):
            raise ValueError(f"lstm_kwargs[{name!r}] is not supported: the policy acts one step at a time.")


def create_constructible_class(policy_class: Any, observation_space: spaces.Space) -> Any:
    """``policy_class``, or a subclass that converts the NumPy integer size of a MultiDiscrete, which nn.LSTM rejects.

    The subclass is local, so cloudpickle stores its code. That code must not refer to this package.
    """
    has_multi_discrete = any(isinstance(leaf, spaces.MultiDiscrete) for leaf in get_leaves(observation_space))
    if not (has_multi_discrete and issubclass(policy_class, RecurrentActorCriticPolicy)):
        return policy_class

    class ConstructiblePolicy(policy_class):
        def _build_mlp_extractor(self) -> None:  # the last call before the LSTMs are built
            self.features_dim: int = int(self.features_dim)
            super()._build_mlp_extractor()

    return ConstructiblePolicy


def get_lstms(policy: nn.Module) -> list[nn.LSTM]:
    """The actor's LSTM and then the critic's, as far as the policy has them."""
    if not isinstance(policy, RecurrentActorCriticPolicy):
        return []
    return [lstm for lstm in (policy.lstm_actor, policy.lstm_critic) if lstm is not None]


@th.no_grad()
def initialize_lstm(lstm: nn.LSTM, observation_size: int) -> None:
    """Give the units outputs of order 1 and a range of time constants, so that a new LSTM already remembers.

    With torch's initialization the outputs are near 0.05, and all units forget within two steps.

    :param observation_size: the number of values in an observation, of which a one-hot vector holds only one
    """
    for layer, (input_weight, hidden_weight, *biases) in enumerate(lstm.all_weights):
        input_count = lstm.hidden_size if layer else min(lstm.input_size, observation_size)
        nn.init.normal_(input_weight, std=input_count**-0.5)
        for block, gain in zip(hidden_weight.chunk(4), _HIDDEN_GAINS, strict=True):
            nn.init.orthogonal_(block, gain)
        for bias in biases:
            bias.zero_()
        if biases:
            _, forget_bias, _, output_bias = biases[0].chunk(4)
            forget_bias.copy_(th.linspace(*_FORGET_BIAS_RANGE, lstm.hidden_size))
            output_bias.fill_(_OUTPUT_BIAS)


class RecurrentNetwork(Network):
    """Takes ``Sequences`` wherever ``Network`` takes observations.

    The policy's own methods step the LSTM once for each timestep whenever an episode starts in the batch.
    """

    policy: RecurrentActorCriticPolicy
    is_recurrent = True

    def __init__(self, policy: RecurrentActorCriticPolicy) -> None:
        super().__init__(policy)
        self.has_recurrent_critic = policy.lstm_critic is not None
        self.shares_features_extractor |= policy.shared_lstm

    def create_hidden_state(self, count: int) -> tuple[np.ndarray, ...]:
        lstms = get_lstms(self.policy)
        return tuple(np.zeros((2 * len(lstms), lstms[0].num_layers, count, lstms[0].hidden_size), np.float32))

    def attach_hidden_state(self, observations: Any, hidden_state: HiddenState, episode_starts: Any) -> Sequences:
        count = len(get_leaves(observations)[0])
        states = stack_hidden_state(hidden_state or self.create_hidden_state(count)).astype(np.float32)
        if episode_starts is not None:
            states[episode_starts] = 0
        return Sequences(observations, np.ones(count, dtype=int), states)

    def convert_to_tensor(self, array: Any) -> Any:
        if isinstance(array, Sequences):
            return replace(array, values=super().convert_to_tensor(array.values))
        return super().convert_to_tensor(array)

    def advance_hidden_state(self, step: Sequences, include_critic: bool) -> tuple[th.Tensor, tuple[np.ndarray, ...]]:
        """For sequences of one step: the output of the actor's LSTM, and the next ``HiddenState``."""
        policy, observations = self.policy, self.convert_to_tensor(step.values)
        states = self.convert_to_tensor(step.initial_states.transpose(1, 2, 0, 3).copy())
        features = self._extract_features(observations, policy.pi_features_extractor)
        outputs, next_state = policy.lstm_actor(features[None], tuple(states[:2]))
        if include_critic and policy.lstm_critic is not None:
            if not policy.share_features_extractor:
                features = self._extract_features(observations, policy.vf_features_extractor)
            next_state += policy.lstm_critic(features[None], tuple(states[2:]))[1]
        return outputs[0], tuple(tensor.cpu().numpy() for tensor in next_state)

    def compute_lstm_outputs(self, observations: Sequences) -> th.Tensor:
        """(n, hidden size): the outputs of the actor's LSTM."""
        features = self._extract_features(observations.values, self.policy.pi_features_extractor)
        return self._run_actor_lstm(features, observations)

    def get_distribution(self, observations: Sequences, action_masks: Any = None) -> Distribution:
        return self.get_head_distribution(self.compute_lstm_outputs(observations), action_masks)

    def evaluate_actions(self, inputs: Inputs) -> tuple[th.Tensor, th.Tensor, th.Tensor | None]:
        sequences, actions, masks = self.convert_inputs(inputs)
        features = self._extract_features(sequences.values, self.policy.pi_features_extractor)
        lstm_outputs = self._run_actor_lstm(features, sequences)
        distribution = self.get_head_distribution(lstm_outputs, masks)
        if self.shares_features_extractor:
            sequences = replace(sequences, values=lstm_outputs.detach() if self.policy.shared_lstm else features)
        values = self.critic_head(self.compute_critic_latent(sequences))
        return values, distribution.log_prob(actions), distribution.entropy()

    def compute_values(self, observations: Sequences) -> th.Tensor:
        critic_inputs = replace(observations, values=self.compute_critic_inputs(observations))
        return self.critic_head(self.compute_critic_latent(critic_inputs))

    def compute_critic_inputs(self, observations: Sequences) -> Any:
        if self.policy.shared_lstm:
            return self.compute_lstm_outputs(observations).detach()
        if self.shares_features_extractor:
            return self._extract_features(observations.values, self.policy.pi_features_extractor)
        return self.convert_to_tensor(observations.values)

    def compute_critic_latent(self, critic_inputs: Sequences) -> th.Tensor:
        """A critic without its own LSTM reads each step alone, so the steps need not form sequences."""
        policy, features = self.policy, critic_inputs.values
        if not self.shares_features_extractor:
            features = self._extract_features(features, policy.vf_features_extractor)
        if policy.lstm_critic is not None:
            features = run_lstm(
                policy.lstm_critic, features, critic_inputs.lengths, critic_inputs.initial_states[:, 2:]
            )
        elif policy.critic is not None:
            features = policy.critic(features)
        return policy.mlp_extractor.forward_critic(features)

    def run_all_layers(self, observations: Any) -> None:
        sequences = self.attach_hidden_state(observations, None, None)
        self.get_distribution(sequences)
        self.compute_values(sequences)

    def _extract_features(self, observations: Any, extractor: nn.Module) -> th.Tensor:
        return BasePolicy.extract_features(self.policy, self.convert_to_tensor(observations), extractor)  # type: ignore[arg-type]

    def _run_actor_lstm(self, features: th.Tensor, sequences: Sequences) -> th.Tensor:
        return run_lstm(self.policy.lstm_actor, features, sequences.lengths, sequences.initial_states[:, :2])


def create_network(policy: Any) -> Network:
    """The ``Network`` class that fits ``policy``."""
    return RecurrentNetwork(policy) if isinstance(policy, RecurrentActorCriticPolicy) else Network(policy)
