"""Writing hyperparameter configurations as YAML or JSON that parses back to the same values."""

import re
from typing import Any

import torch as th
import yaml

from sb3_pg.zoo.config.parsing import HyperparameterConfig


def serialize_config(config: HyperparameterConfig) -> HyperparameterConfig:
    """Convert ``config`` to YAML's types, with classes written as the Zoo reads them."""
    return {key: _serialize_value(key, value) for key, value in config.items()}


def describe_config(config: HyperparameterConfig) -> HyperparameterConfig:
    """As ``serialize_config``, but a value that YAML cannot hold, such as a function, becomes its ``repr``."""
    description = {}
    for key, value in config.items():
        try:
            description[key] = _serialize_value(key, value)
        except ValueError:
            description[key] = re.sub(r" at 0x\w+", "", repr(value))  # addresses differ each time
    return description


def serialize_config_for_json(config: HyperparameterConfig) -> HyperparameterConfig:
    """As ``serialize_config``, but a dict whose keys JSON would convert to strings becomes an expression."""
    return {
        key: _format_expression(key, value) if key.endswith("_kwargs") and not _has_string_keys(value) else value
        for key, value in serialize_config(config).items()
    }


def format_config_as_yaml(env_id: str, config: HyperparameterConfig) -> str:
    return yaml.safe_dump({env_id: serialize_config(config)}, sort_keys=False)


def get_qualified_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__name__}"


def _serialize_value(key: str, value: Any) -> Any:
    if isinstance(value, str | int | float | None):
        return value
    if key.endswith(("_kwargs", "replay_buffer_class")) and not _is_yaml_data(value):
        return _format_expression(key, value)
    if isinstance(value, type):
        return get_qualified_name(value)
    if isinstance(value, dict):
        return {name: _serialize_value(key, item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_serialize_value(key, item) for item in value]
    raise ValueError(f"Cannot serialize {key}={value!r}. Write it as in a YAML file: lin_0.01, or a class's full name.")


def _is_yaml_data(value: Any) -> bool:
    if isinstance(value, dict | list):
        return all(map(_is_yaml_data, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str | int | float | None)


def _has_string_keys(value: Any) -> bool:
    if isinstance(value, dict):
        return all(isinstance(name, str) and _has_string_keys(item) for name, item in value.items())
    return not isinstance(value, list) or all(map(_has_string_keys, value))


def _format_expression(key: str, value: Any) -> str:
    """Return Python code that ``evaluate_expression`` converts back to ``value``."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{name!r}: {_format_expression(key, item)}" for name, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        items = ", ".join(_format_expression(key, item) for item in value)
        return f"[{items}]" if isinstance(value, list) else f"tuple([{items}])"
    if isinstance(value, type):
        is_in_nn = getattr(th.nn, value.__name__, None) is value
        return f"nn.{value.__name__}" if is_in_nn else f"get_class_by_name({get_qualified_name(value)!r})"
    return repr(_serialize_value(f"{key} item", value))
