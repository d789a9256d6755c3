"""The supported spaces, and the conversion of their values to and from the network's."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_pg.envs.composite.actions import ActionPart, FlatActionSpace, FlatBox, FlatMultiDiscrete, MixedActionSpace
from sb3_pg.envs.composite.paths import index_by_path, is_composite

type Observation = np.ndarray | dict[str, np.ndarray]

_FLAT_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
_MAX_FLOAT32 = float(np.finfo(np.float32).max)


def map_leaves(function: Callable[..., Any], observation: Any, *others: Any) -> Any:
    """Apply ``function`` to an array, or to each array of a Dict observation."""
    if isinstance(observation, dict):
        return {key: function(leaf, *(other[key] for other in others)) for key, leaf in observation.items()}
    return function(observation, *others)


def get_leaves(observation: Any) -> list[Any]:
    """The leaves of a Dict or Tuple observation or space, in order of their keys; anything else by itself."""
    if isinstance(observation, np.ndarray):
        return [observation]
    if isinstance(observation, dict | spaces.Dict):
        return [leaf for key in sorted(observation.keys()) for leaf in get_leaves(observation[key])]
    if isinstance(observation, tuple | spaces.Tuple):
        return [leaf for member in observation for leaf in get_leaves(member)]
    return [observation]


def check_spaces(observation_space: spaces.Space, action_space: spaces.Space) -> None:
    """Reject spaces that SB3's policies cannot represent, and suggest the wrapper that converts them."""
    for space in get_leaves(observation_space):
        has_unsupported_shape = (isinstance(space, spaces.MultiDiscrete) and space.nvec.ndim != 1) or (
            isinstance(space, spaces.Box) and not space.shape
        )
        if has_unsupported_shape or not isinstance(space, _FLAT_SPACES):
            advice = _suggest_observation_wrapper(observation_space)
            raise ValueError(f"The observation space {observation_space} is not supported. {advice}")
    _check_action_parts(action_space)
    if isinstance(action_space, spaces.MultiDiscrete) and action_space.nvec.ndim != 1:
        flat = f"MultiDiscrete({action_space.nvec.ravel().tolist()}, start={action_space.start.ravel().tolist()})"
    elif isinstance(action_space, spaces.MultiBinary) and not isinstance(action_space.n, int):
        flat = f"MultiBinary({np.prod(action_space.shape)})"
    else:
        return
    raise ValueError(
        f"The action space {action_space} is not supported, as it is not flat. Wrap the env:\n"
        f"env = gym.wrappers.TransformAction(env, lambda a: a.reshape({action_space.shape}), gym.spaces.{flat})"
    )


def _check_action_parts(space: Any) -> None:
    if is_composite(space) and len(space):
        for member in space.values() if isinstance(space, spaces.Dict) else space:
            _check_action_parts(member)
    elif not isinstance(space, _FLAT_SPACES):
        raise ValueError(
            "The action space must be Box, Discrete, MultiDiscrete, MultiBinary, or a non-empty Dict or Tuple of "
            f"them; got {space}."
        )
    elif isinstance(space, spaces.Box) and not space.is_bounded():
        raise ValueError(
            f"A Box action space needs finite bounds; got {space}. Use the tightest bounds that contain every useful "
            "action, because exploration is scaled to them."
        )


def _suggest_observation_wrapper(space: spaces.Space) -> str:
    members = space.spaces if isinstance(space, spaces.Dict | spaces.Tuple) else ()
    items = members.items() if isinstance(members, dict) else enumerate(members)
    if _is_flattenable(space):
        inner = "env"
    elif keys := [key for key, member in items if _is_flattenable(member)]:
        inner = f"gym.wrappers.FilterObservation(env, {keys})"
    else:
        return "It has no fixed size: convert it with gym.wrappers.TransformObservation."
    return f"Wrap the env, and use 'MlpPolicy':\nenv = gym.wrappers.FlattenObservation({inner})"


def _is_flattenable(space: spaces.Space) -> bool:
    try:
        return space.is_np_flattenable
    except NotImplementedError:  # a custom space, such as MiniGrid's mission string
        return False


def get_category_counts(space: spaces.Space) -> list[int]:
    """The number of choices in each discrete component of a space, or [] for a Box."""
    if isinstance(space, spaces.Discrete):
        return [int(space.n)]
    if isinstance(space, spaces.MultiDiscrete):
        return space.nvec.ravel().tolist()
    if isinstance(space, spaces.MultiBinary):
        return [2] * int(np.prod(space.shape))
    if isinstance(space, MixedActionSpace):
        return space.category_counts
    if is_composite(space):
        return [count for leaf in index_by_path(space).values() for count in get_category_counts(leaf)]
    return []


def flatten_observations(observation: Observation, space: spaces.Space) -> np.ndarray:
    """A batch of observations as (n, d) floats, with discrete values one-hot, as SB3 flattens them."""
    if isinstance(observation, dict):
        assert isinstance(space, spaces.Dict)
        return np.concatenate([flatten_observations(observation[key], leaf) for key, leaf in space.items()], axis=1)
    rows = observation.reshape(len(observation), -1)
    if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return rows.astype(np.float32, copy=False)
    blocks = [rows[:, column, None] == np.arange(count) for column, count in enumerate(get_category_counts(space))]
    one_hot = np.concatenate(blocks, axis=1, dtype=np.float32)
    if np.count_nonzero(one_hot) != rows.size:
        raise ValueError(f"An observation lies outside its space, {space}.")
    return one_hot


def _get_start(space: spaces.Space) -> Any:
    return getattr(space, "start", 0)


def flatten_action_space(space: spaces.Space) -> Any:
    """The policy's action space: a ``FlatActionSpace`` for a ``Dict`` or ``Tuple``, and otherwise ``space``."""
    if not is_composite(space):
        return space
    leaves = index_by_path(space)
    boxes = {path: leaf for path, leaf in leaves.items() if isinstance(leaf, spaces.Box)}
    flat: Any
    if not boxes:
        flat = FlatMultiDiscrete(get_category_counts(space))
    else:
        bounds = np.concatenate([[box.low.ravel(), box.high.ravel()] for box in boxes.values()], axis=1)
        low, high = bounds.clip(-_MAX_FLOAT32, _MAX_FLOAT32).astype(np.float32)
        counts = get_category_counts(space)
        flat = MixedActionSpace(spaces.Box(low, high), counts) if counts else FlatBox(low, high)
    columns, end = {}, 0
    for path, leaf in (boxes | leaves).items():
        columns[path] = slice(end, end := end + math.prod(leaf.shape))
    flat.structure, flat.parts = space, {path: ActionPart(leaf, columns[path]) for path, leaf in leaves.items()}
    return flat


class ActionConverter:
    """Converts between the env's actions and the network's samples, which are zero-based and unbounded."""

    def __init__(self, action_space: spaces.Space, squashed: bool = False) -> None:
        self._action_start = _get_start(action_space) if np.any(_get_start(action_space)) else None
        self._box = action_space if isinstance(action_space, spaces.Box) else None
        self._rounds = not np.issubdtype(action_space.dtype, np.floating)
        self._squashed = squashed

    def to_env(self, actions: np.ndarray) -> np.ndarray:
        """Legal actions (n, *shape) from the network's samples, which are not modified."""
        box = self._box
        if box is None:
            return actions if self._action_start is None else actions + self._action_start
        if self._squashed:
            actions = box.low + 0.5 * (actions + 1.0) * (box.high.astype(float) - box.low)
        if self._rounds:
            actions = np.rint(actions)
        return np.minimum(np.maximum(actions, box.low), box.high).astype(box.dtype, copy=False)

    def from_env(self, actions: np.ndarray) -> np.ndarray:
        """The network's samples that give these legal actions."""
        box = self._box
        if box is None:
            return actions if self._action_start is None else actions - self._action_start
        if self._squashed:
            return 2.0 * (actions.astype(float) - box.low) / (box.high.astype(float) - box.low) - 1.0
        return actions


class CompositeActionConverter:
    """An ``ActionConverter`` for each part of a ``Dict`` or ``Tuple``."""

    def __init__(self, action_space: FlatActionSpace) -> None:
        self._action_space = action_space
        self._converters = {path: ActionConverter(part.space) for path, part in action_space.parts.items()}

    def to_env(self, actions: np.ndarray) -> np.ndarray:
        """An ``ActionBatch`` of n legal actions, from samples (n, d)."""
        leaves = []
        for path, (space, columns) in self._action_space.parts.items():
            samples = actions[:, columns].reshape(-1, *space.shape)
            is_box = isinstance(space, spaces.Box)
            leaves.append(self._converters[path].to_env(samples if is_box else samples.astype(space.dtype)))
        return self._action_space.assemble_actions(leaves)

    def from_env(self, actions: Any) -> np.ndarray:
        """Samples (n, d), from a dict that holds each part's legal actions (n, *shape) by path."""
        parts = self._action_space.parts
        leaves = [
            self._converters[path].from_env(actions[path])
            for path in sorted(parts, key=lambda path: parts[path].columns.start)
        ]
        return np.concatenate([leaf.reshape(len(leaf), -1) for leaf in leaves], axis=1)


class SpaceConverter:
    """Converts between the env's values and the network's. ``to_env`` and ``from_env`` are ``ActionConverter``'s."""

    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space, squashed: bool) -> None:
        self.action_space = flatten_action_space(action_space)
        self._observation_space = observation_space
        self._shifts_observations = any(np.any(_get_start(space)) for space in get_leaves(observation_space))
        converter = (
            CompositeActionConverter(self.action_space)
            if isinstance(self.action_space, FlatActionSpace)
            else ActionConverter(action_space, squashed)
        )
        self.to_env, self.from_env = converter.to_env, converter.from_env

    def to_network(self, observation: Any) -> Any:
        """The env's observations with each discrete space's ``start`` subtracted."""
        if not self._shifts_observations:
            return observation
        return map_leaves(lambda leaf, space: leaf - _get_start(space), observation, self._observation_space)

    def from_network(self, observation: Any) -> Any:
        """The inverse of ``to_network``."""
        if not self._shifts_observations:
            return observation
        return map_leaves(lambda leaf, space: leaf + _get_start(space), observation, self._observation_space)


def format_actions(samples: np.ndarray, action_space: spaces.Space) -> np.ndarray:
    """n samples in the layout of SB3's distributions: (n,) integers for Discrete, otherwise (n, d) floats."""
    if isinstance(action_space, spaces.Discrete):
        return samples.reshape(-1).astype(np.int64)
    return samples.reshape(len(samples), -1).astype(np.float32, copy=False)


def count_values(space: spaces.Space) -> int:
    """The number of array elements in one sample of ``space``."""
    return sum(math.prod(leaf.shape) for leaf in get_leaves(space))
