"""``Dict`` and ``Tuple`` actions as one vector: the values of all Box parts, then the indices of all discrete parts."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_pg.envs.composite.paths import is_composite


class ActionPart(NamedTuple):
    """One leaf of a composite action space."""

    space: Any
    #: Its position in the vector.
    columns: slice


class FlatActionSpace:
    """The policy's action space for an env whose own action space, ``structure``, is a ``Dict`` or ``Tuple``."""

    structure: spaces.Space
    #: By path, in the order of ``structure``.
    parts: dict[str, ActionPart]

    def __repr__(self) -> str:
        return repr(self.structure)

    def assemble_actions(self, leaves: Sequence[np.ndarray]) -> ActionBatch:
        """n values of ``structure``, from one array (n, *shape) for each part."""
        rows = _iterate_rows(self.structure, iter(leaves))
        return np.fromiter(rows, dtype=object, count=len(leaves[0])).view(ActionBatch)


class FlatBox(FlatActionSpace, spaces.Box):
    """Every part is continuous, so SB3's Gaussian applies."""


class FlatMultiDiscrete(FlatActionSpace, spaces.MultiDiscrete):
    """Every part is discrete, so SB3's categorical distributions apply."""


class MixedActionSpace(FlatBox):
    """There are parts of both kinds. The vector holds the discrete indices as floats."""

    def __init__(self, continuous: spaces.Box, category_counts: list[int]) -> None:
        self.continuous, self.category_counts = continuous, category_counts
        max_indices = np.array(category_counts, dtype=np.float32) - 1
        low, high = np.append(continuous.low, 0 * max_indices), np.append(continuous.high, max_indices)
        super().__init__(low, high)  # type: ignore[call-overload]  # its overloads require a bound dtype


def get_continuous_part(space: Any) -> spaces.Box:
    """The Box that the policy's Gaussian covers, for a policy whose action space is a Box."""
    return space.continuous if isinstance(space, MixedActionSpace) else space


class ActionBatch(np.ndarray):
    """An object array (n,) with each env's dict or tuple, which is what a ``VecEnv`` takes.

    A string index returns that member of all n dicts, which is how Gymnasium's vector envs read their actions.
    """

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, str):
            return _stack_rows([action[index] for action in self.tolist()])
        return super().__getitem__(index)


def stack_actions(actions: Any, space: spaces.Space) -> Any:
    """A ``VecEnv``'s actions as a Gymnasium vector env takes them: composite ones as one dict or tuple of arrays."""
    return _stack_rows(list(actions)) if is_composite(space) else actions


def _stack_rows(rows: Sequence[Any]) -> Any:
    if isinstance(rows[0], dict):
        return {key: _stack_rows([row[key] for row in rows]) for key in rows[0]}
    return tuple(map(_stack_rows, zip(*rows, strict=True))) if isinstance(rows[0], tuple) else np.stack(rows)


def _iterate_rows(space: Any, leaves: Iterator[np.ndarray]) -> Any:
    """An iterable over the n values of ``space``, which consumes one array of ``leaves`` for each of its parts."""
    members = getattr(space, "spaces", None)
    if members is None:
        return next(leaves)
    if isinstance(members, tuple):
        return zip(*[_iterate_rows(member, leaves) for member in members], strict=True)
    rows = zip(*[_iterate_rows(member, leaves) for member in members.values()], strict=True)
    return [dict(zip(members, row, strict=True)) for row in rows]
