"""Validating and merging hyperparameter configurations: dicts, in the Zoo's format, for training on one env."""

import inspect
import re
from typing import Any

import numpy as np

from sb3_pg.utils.validation import check_integer, find_superseded_arguments, format_name_suggestion
from sb3_pg.zoo.config.algorithms import PLUGIN_ALGORITHMS, get_algorithm_class
from sb3_pg.zoo.config.parsing import HyperparameterConfig, evaluate_expression, parse_scalar
from sb3_pg.zoo.config.serialization import get_qualified_name

# The keys that the Zoo consumes itself, with their types. All others go to the algorithm's constructor.
ENV_KEYS = {
    "frame_stack": "int | None",
    "normalize": "bool | dict",
    "env_kwargs": "dict",
    "monitor_kwargs": "dict",
    "env_wrapper": "Any",
    "vec_env_wrapper": "Any",
}
ZOO_KEYS = {"n_timesteps": "int", "n_envs": "int", "vec_env": "str", "callback": "Any", **ENV_KEYS}
_NOISE_KEYS = {"noise_type": "str | None", "noise_std": "float"}
_FLAG_BY_KEY = {
    "env": "--env",
    "seed": "--seed",
    "verbose": "--verbose",
    "device": "--device",
    "tensorboard_log": "-tb",
}
_SCHEDULE = re.compile(r"lin_(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


def validate_config(
    config: HyperparameterConfig, algo: str, algorithm_class: type | None = None
) -> HyperparameterConfig:
    """Return ``config`` with every value converted to its key's type. An unknown key is an error.

    :param algorithm_class: replaces the class that ``algo`` names
    """
    parameters = _get_constructor_parameters(algorithm_class or get_algorithm_class(algo))
    types = {name: str(parameter.annotation) for name, parameter in parameters.items()} | ZOO_KEYS
    if "action_noise" in types:
        types |= _NOISE_KEYS
    for key in config:
        if key in _FLAG_BY_KEY:
            raise ValueError(f"{key!r} is not a hyperparameter. Use the flag {_FLAG_BY_KEY[key]}.")
        if key not in types:
            raise ValueError(f"{algo} has no hyperparameter {key!r}.{format_name_suggestion(key, types)}")
    result = {key: _convert_value(key, value, set(re.findall(r"\w+", types[key]))) for key, value in config.items()}
    if algo in PLUGIN_ALGORITHMS and result.get("baseline", "") is None:
        result["baseline"] = "none"
    return result


def _get_constructor_parameters(algorithm_class: type) -> dict[str, inspect.Parameter]:
    """The class's own parameters, and those of the bases that it forwards ``**kwargs`` to."""
    parameters: dict[str, inspect.Parameter] = {}
    for base in algorithm_class.__mro__:
        own_parameters = inspect.signature(base).parameters
        parameters = dict(own_parameters) | parameters
        if all(parameter.kind != parameter.VAR_KEYWORD for parameter in own_parameters.values()):
            break
    return parameters


def _convert_value(key: str, value: Any, types: set[str]) -> Any:
    if isinstance(value, np.generic):  # as from np.logspace
        value = value.item()
    if key == "callback" and isinstance(value, type):  # -params has evaluated the name, but the Zoo requires a string
        return get_qualified_name(value)
    if isinstance(value, str):
        value = None if value == "none" and "str" not in types else parse_scalar(value)
    if key == "normalize" or key.endswith("_kwargs"):
        value = evaluate_expression(key, value) if isinstance(value, str) else value
        if not isinstance(value, dict | None) and not (key == "normalize" and value in (True, False)):
            raise ValueError(f"{key} must be a dict; got {value!r}.")
        return True if key == "normalize" and value == {} else value
    if isinstance(value, str) and "str" not in types and types & {"int", "float", "bool"}:
        if not ("Callable" in types and _SCHEDULE.fullmatch(value)):
            expected = "true or false" if "bool" in types else "a number such as 0.5, 1e-3 or 100000"
            raise ValueError(f"{key} must be {expected}{', or lin_0.5' * ('Callable' in types)}; got {value!r}.")
    elif isinstance(value, float) and "int" in types and "float" not in types and value.is_integer():
        return int(value)
    return value


def check_required_keys(config: HyperparameterConfig) -> None:
    for key, example in (("policy", "MlpPolicy"), ("n_timesteps", "1e5")):
        if config.get(key) is None:
            raise ValueError(f"The hyperparameter {key!r} is required. Add a line such as '{key}: {example}'.")
    check_integer("n_timesteps", config["n_timesteps"])
    check_integer("n_envs", config.get("n_envs", 1))


def check_step_size_override(algo: str, config: HyperparameterConfig, overrides: HyperparameterConfig) -> None:
    """Reject an override of the step size of the update rule that the merged ``config`` does not use."""
    is_natural = config.get("natural_gradient")
    if is_natural is None:  # a learning rate or an optimizer selects first-order updates
        has_optimizer = (config.get("policy_kwargs") or {}).keys() & {"optimizer_class", "optimizer_kwargs"}
        is_natural = config.get("learning_rate") is None and not has_optimizer
    used_key, unused_key = ("target_kl", "learning_rate") if is_natural else ("learning_rate", "target_kl")
    is_ambiguous = overrides.get(unused_key) is not None and not overrides.keys() & {used_key, "natural_gradient"}
    if algo in PLUGIN_ALGORITHMS and is_ambiguous:
        raise ValueError(
            f"{unused_key} is unused when natural_gradient={is_natural}; "
            f"set {used_key}, or add natural_gradient:{str(not is_natural).lower()}."
        )


def merge_configs(base: HyperparameterConfig, overrides: HyperparameterConfig) -> HyperparameterConfig:
    """Apply ``overrides`` to ``base``. Dict values are merged, and keys that an override supersedes are dropped."""
    superseded_keys = find_superseded_arguments(base, overrides)
    merged = {key: value for key, value in base.items() if key not in superseded_keys}
    for key, value in overrides.items():
        are_dicts = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = {**merged[key], **value} if are_dicts else value
    return merged
