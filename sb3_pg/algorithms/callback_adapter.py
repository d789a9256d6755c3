"""``callback.locals`` with SB3's entries. Those that require the network are computed only if read."""

from collections.abc import Callable, Iterator
from typing import Any

import torch as th
from stable_baselines3.common.callbacks import BaseCallback, CallbackList

from sb3_pg.envs.spaces import Observation, format_actions
from sb3_pg.policies.network import Inputs, Network
from sb3_pg.rollouts.collector import CollectorState, Transition


class LazyValue:
    """An entry that is computed when it is read."""

    def __init__(self, compute: Callable[[], Any]) -> None:
        self.compute = compute


class LazyLocals(dict[str, Any]):
    """A dict that replaces each ``LazyValue`` entry with its value on reading."""

    def __getitem__(self, key: str) -> Any:
        value = super().__getitem__(key)
        if type(value) is LazyValue:
            value = self[key] = value.compute()
        return value

    def __iter__(self) -> Iterator[str]:  # makes dict(locals) and {**locals} go through __getitem__
        return super().__iter__()

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default

    def copy(self) -> dict[str, Any]:
        return dict(self)

    def items(self) -> Any:
        return self.copy().items()

    def values(self) -> Any:
        return self.copy().values()


class RootCallback(CallbackList):
    """Wraps the user's callbacks. SB3 passes one dict of locals to them all, and this makes it a ``LazyLocals``."""

    def __init__(self, callback: BaseCallback, has_user_callback: bool) -> None:
        super().__init__([callback])
        self.model = callback.model
        self.has_user_callback = has_user_callback

    def on_training_start(self, locals_: dict[str, Any], globals_: dict[str, Any]) -> None:
        super().on_training_start(LazyLocals(locals_), globals_)


def create_step_locals(transition: Transition, network: Network) -> dict[str, Any]:
    """The local variables of SB3's ``collect_rollouts`` after a step, and ``action_masks``."""
    observations, masks = transition.observations, transition.action_masks

    def get_network_input() -> Any:
        return network.attach_hidden_state(observations, transition.hidden_state, transition.episode_starts)

    def compute_log_probs() -> th.Tensor:
        actions = format_actions(transition.actions, network.policy.action_space)
        return network.compute_log_probs(Inputs(get_network_input(), actions, masks))[0]

    return {
        "n_steps": transition.storage.row_count,
        "actions": transition.actions,
        "clipped_actions": transition.env_actions,
        "action_masks": masks,
        "new_obs": transition.next_observations,
        "rewards": transition.rewards,
        "dones": transition.dones,
        "infos": transition.infos,
        "obs_tensor": LazyValue(lambda: network.convert_to_tensor(observations)),
        "values": _defer_inference(network, lambda: network.compute_values(get_network_input())),
        "log_probs": _defer_inference(network, compute_log_probs),
    }


def defer_last_values(network: Network, observations: Observation, state: CollectorState) -> LazyValue:
    """V of the ``observations`` that follow a rollout, of shape (n_envs, 1) as in SB3."""
    inputs = network.attach_hidden_state(observations, state.hidden_state, state.dones)
    return _defer_inference(network, lambda: network.compute_values(inputs))


def _defer_inference(network: Network, compute: Callable[[], th.Tensor]) -> LazyValue:
    def compute_without_gradients() -> th.Tensor:
        with th.no_grad(), network.configure_torch_runtime():
            return compute()

    return LazyValue(compute_without_gradients)
