"""The spaces of a ``SetPolicy``: an (items, features) Box, alone or as the entry "items" of a Dict."""

from typing import Any

import numpy as np
from gymnasium import spaces

ITEMS_KEY = "items"


def get_items(observation: Any) -> Any:
    """The part of an observation, or of its space, that holds the items. None for a Dict without that entry."""
    if isinstance(observation, dict | spaces.Dict):
        return dict(observation.items()).get(ITEMS_KEY)
    return observation


def count_items(observation_space: spaces.Space, action_space: spaces.Space) -> int:
    """The number of items, or 0 unless the spaces are those of a ``SetPolicy``."""
    items = get_items(observation_space)
    is_set = isinstance(items, spaces.Box) and len(items.shape) == 2 and isinstance(action_space, spaces.Discrete)
    return items.shape[0] if is_set and action_space.n == items.shape[0] else 0  # type: ignore[attr-defined]


def check_set_spaces(observation_space: spaces.Space, action_space: spaces.Space) -> None:
    if not count_items(observation_space, action_space):
        raise ValueError(
            "SetPolicy requires a Box observation of shape (item_count, feature_count), alone or as the entry "
            f"{ITEMS_KEY!r} of a Dict, and the action space Discrete(item_count); got {observation_space} and "
            f"{action_space}. For an action that selects no item, add a row with a feature that marks it."
        )


def resize_spaces(observation_space: Any, action_space: Any, item_count: int) -> tuple[spaces.Space, spaces.Space]:
    """The spaces of the same task with ``item_count`` items, whose features are unbounded."""
    items: spaces.Space = spaces.Box(-np.inf, np.inf, (item_count, get_items(observation_space).shape[1]))
    if isinstance(observation_space, spaces.Dict):
        items = spaces.Dict({**observation_space.spaces, ITEMS_KEY: items})
    return items, spaces.Discrete(item_count, start=action_space.start)


def find_resized_spaces(trained_spaces: tuple[Any, Any], env: Any) -> dict[str, spaces.Space]:
    """The spaces of ``env`` by attribute name, or {} if they equal a policy's observation and action space."""
    env_spaces = env.observation_space, env.action_space
    if env_spaces == trained_spaces:
        return {}
    check_set_spaces(*env_spaces)
    if resize_spaces(*trained_spaces, 1) != resize_spaces(*env_spaces, 1):
        raise ValueError(
            f"The env's spaces may differ from the SetPolicy's only in the number of items; got {env_spaces} for a "
            f"policy on {trained_spaces}."
        )
    return dict(zip(("observation_space", "action_space"), env_spaces, strict=True))


def resize_to_observation(observation_space: Any, action_space: Any, observation: Any) -> tuple[Any, Any]:
    """The spaces with as many items as ``observation``, or a batch of them, has. Unchanged if it is malformed."""
    shape: tuple[int, ...] = np.shape(get_items(observation)) if not isinstance(observation, tuple) else ()
    if len(shape) < 2 or shape[-2] in (0, action_space.n):
        return observation_space, action_space
    return resize_spaces(observation_space, action_space, shape[-2])


def split_items(observations: Any) -> Any:
    """n observations as n · item_count observations of one item each, so that statistics are pooled over items."""
    items = get_items(observations)
    rows = items.reshape(-1, 1, items.shape[2])
    if not isinstance(observations, dict):
        return rows
    return {key: rows if key == ITEMS_KEY else leaf.repeat(items.shape[1], 0) for key, leaf in observations.items()}
