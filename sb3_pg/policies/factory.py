"""Construction of the SB3 policy."""

from functools import partial
from typing import Any

import torch as th
from gymnasium import spaces
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import CombinedExtractor
from stable_baselines3.common.type_aliases import Schedule
from torch import nn

from sb3_pg.envs.composite.actions import MixedActionSpace
from sb3_pg.envs.spaces import count_values, flatten_action_space
from sb3_pg.policies.images.extractors import get_default_extractor_class, select_extractor_kwargs
from sb3_pg.policies.mixed_actions import create_mixed_policy
from sb3_pg.policies.network import uses_default_methods
from sb3_pg.policies.recurrent import check_recurrent_policy, create_constructible_class, get_lstms, initialize_lstm


def create_policy(
    policy_class: Any,
    observation_space: spaces.Space,
    action_space: spaces.Space,
    lr_schedule: Schedule,
    use_sde: bool,
    policy_kwargs: dict[str, Any],
) -> Any:
    """A policy as SB3 constructs it, except that its critic starts at 0 and its default optimizer is fused."""
    _check_extractor(policy_class, observation_space, policy_kwargs)
    policy_kwargs = policy_kwargs | select_extractor_kwargs(policy_class, observation_space, policy_kwargs)
    sde_kwargs = {} if issubclass(policy_class, MaskableActorCriticPolicy) else {"use_sde": use_sde}
    action_space = flatten_action_space(action_space)
    subclass = create_constructible_class(policy_class, observation_space)
    create = partial(create_mixed_policy, subclass) if isinstance(action_space, MixedActionSpace) else subclass
    policy = create(observation_space, action_space, lr_schedule, **sde_kwargs, **policy_kwargs)
    if not isinstance(policy, ActorCriticPolicy | MaskableActorCriticPolicy):
        raise ValueError(
            f"policy must be an ActorCriticPolicy, which may be maskable or recurrent; got {policy_class}."
        )
    if isinstance(policy, RecurrentActorCriticPolicy):
        policy.__class__ = policy_class  # the subclass differs only in its construction
        check_recurrent_policy(policy)
        for lstm in get_lstms(policy) if policy.ortho_init else ():
            initialize_lstm(lstm, count_values(observation_space))
    if uses_default_methods(policy, "predict_values") and type(policy.value_net) is nn.Linear:
        nn.init.zeros_(policy.value_net.weight)  # random values of order 1 would dominate small rewards
    if not policy_kwargs.keys() & {"optimizer_class", "optimizer_kwargs"} and type(policy.optimizer) is th.optim.Adam:
        policy.optimizer.param_groups[0]["fused"] = True  # the same step in a third of the time
    return policy


def _check_extractor(policy_class: Any, space: spaces.Space, policy_kwargs: dict[str, Any]) -> None:
    """SB3 itself reports only the opposite mistake, a Dict observation without a multi-input policy."""
    extractor_class = policy_kwargs.get("features_extractor_class", get_default_extractor_class(policy_class))
    if extractor_class is CombinedExtractor and not isinstance(space, spaces.Dict):
        raise ValueError(f"A multi-input policy requires a Dict or Tuple observation; got {space}. Use MlpPolicy.")
