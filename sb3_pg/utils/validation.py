"""Argument checks whose errors name the argument and its valid values."""

import difflib
import math
from collections.abc import Iterable, Mapping
from numbers import Integral, Real
from typing import Any

import numpy as np


def format_name_suggestion(name: Any, valid_names: Iterable[str]) -> str:
    """A sentence that suggests the closest valid name, or "" if none is close."""
    matches = difflib.get_close_matches(str(name), list(valid_names), n=1)
    return f" Did you mean {matches[0]!r}?" if matches else ""


def check_choice(name: str, value: Any, choices: Iterable[str], message_suffix: str = "") -> None:
    options = list(choices)
    if value not in options:
        valid = ", ".join(map(repr, options)) + message_suffix
        raise ValueError(f"{name} must be one of {valid}; got {value!r}.{format_name_suggestion(value, options)}")


def check_flag(name: str, value: Any) -> None:
    if value not in (True, False):
        raise ValueError(f"{name} must be True or False; got {value!r}.")


def check_integer(name: str, value: Any, *, minimum: int = 1, optional: bool = False) -> None:
    if optional and value is None:
        return
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}{' or None' * optional}; got {value!r}.")


def check_range(name: str, value: Any, low: float, high: float = math.inf, *, exclude_low: bool = False) -> None:
    """Require a finite number between ``low`` and ``high``."""
    is_number = isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
    if not is_number or not low <= value <= high or (exclude_low and value == low):
        opening = "(" if exclude_low or math.isinf(low) else "["
        closing = ")" if math.isinf(high) else "]"
        raise ValueError(f"{name} must be a number in {opening}{low:g}, {high:g}{closing}; got {value!r}.")


def find_superseded_arguments(arguments: Mapping[str, Any], overrides: Mapping[str, Any]) -> set[str]:
    """The names of the earlier ``arguments`` that ``overrides`` make inapplicable."""
    mutually_exclusive_names = {"n_steps": "n_episodes", "n_episodes": "n_steps"}
    names = {other_name for name, other_name in mutually_exclusive_names.items() if overrides.get(name) is not None}
    if "baseline" in overrides and overrides["baseline"] != arguments.get("baseline"):
        names.add("baseline_kwargs")
    if overrides.get("group_size") is not None:  # groups have their own baseline
        names |= {"baseline", "baseline_kwargs"} - overrides.keys()
    return names & arguments.keys()


def evaluate_schedule(setting: Any, progress_remaining: float) -> Any:
    """The current value of a setting that is a number or an SB3 schedule."""
    return float(setting(progress_remaining)) if callable(setting) else setting


def is_finite_array(array: np.ndarray) -> bool:
    """``np.isfinite(array).all()``, at a fraction of its cost on the small arrays of one step."""
    if array.dtype.kind != "f":
        return True
    total = sum(array.ravel().tolist()) if array.size <= 16 else np.vdot(array, array)
    return math.isfinite(total) or bool(np.isfinite(array).all())
