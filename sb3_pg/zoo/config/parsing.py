"""Parsing hyperparameters from files and from the command line."""

import argparse
import contextlib
import importlib
import re
import runpy
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml
from rl_zoo3 import exp_manager

from sb3_pg.utils.validation import format_name_suggestion

type HyperparameterConfig = dict[str, Any]


class _ConfigLoader(yaml.SafeLoader):
    """YAML in which ``1e-3`` is a number, ``None`` is null and a repeated key is an error."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen_keys = set()
        for key, _ in node.value:
            if str(key.value) in seen_keys and key.value != "<<":
                raise yaml.MarkedYAMLError(problem=f"{key.value!r} appears twice", problem_mark=key.start_mark)
            seen_keys.add(str(key.value))
        return node


_FLOAT = re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)[eE][-+]?\d+$|[-+]\.\d+$")
_ConfigLoader.add_implicit_resolver("tag:yaml.org,2002:float", _FLOAT, list("-+.0123456789"))
_ConfigLoader.add_implicit_resolver("tag:yaml.org,2002:null", re.compile("None$"), ["N"])

_BARE_TOKEN = re.compile(r"[\w.+/~-]+")


def load_config(source: str, env_id: str, *, is_atari: bool = False) -> HyperparameterConfig:
    """Load the env's configuration, or else the default one, from a YAML file, a Python file or a module."""
    configs = load_configs(source)
    for key in configs:
        if key != env_id and _normalize_name(key) == _normalize_name(env_id):
            raise ValueError(f"{source} has the key {key!r}. Spell it {env_id!r}.")
    for key, value in configs.items():
        if not isinstance(value, dict):
            raise ValueError(
                f"{source}: the value of {key!r} must be a mapping; got {type(value).__name__}. "
                "Indent hyperparameters under an env id or 'default:'."
            )
    for key in (env_id, *["atari"] * is_atari, "default"):
        if key in configs:
            return dict(configs[key])
    suggestion = format_name_suggestion(env_id, map(str, configs))
    raise ValueError(f"{source} has no configuration for {env_id} and no 'default' one.{suggestion}")


def load_configs(source: str) -> dict[Any, Any]:
    path = Path(source).expanduser()
    if path.suffix != ".py" and (path.is_file() or path.suffix in (".yml", ".yaml") or "/" in source):
        try:
            with path.open("rb") as file:
                configs = yaml.load(file, _ConfigLoader)
        except yaml.YAMLError as error:
            raise ValueError(f"{source} is not valid YAML: {error}. Look for tabs and non-breaking spaces.") from error
    else:
        names = runpy.run_path(str(path)) if path.suffix == ".py" else vars(importlib.import_module(source))
        configs = names.get("hyperparams")
    if not isinstance(configs, dict):
        raise ValueError(f"{source} holds no hyperparameters: it must map env ids, or 'default', to mappings.")
    return configs


def _normalize_name(name: Any) -> str:
    return re.sub(r"[\W_]", "", str(name)).casefold()


def parse_scalar(text: str) -> Any:
    """Return the number, boolean or None that ``text`` represents, or else ``text``."""
    if _BARE_TOKEN.fullmatch(text.strip()):
        with contextlib.suppress(yaml.YAMLError, ValueError):
            value = yaml.load(text, _ConfigLoader)
            if isinstance(value, int | float | None):
                return value
    return text


def evaluate_expression(key: str, code: str) -> Any:
    """Evaluate Python code such as ``dict(activation_fn=nn.ReLU)``, with the names that the Zoo allows."""
    try:
        return eval(code, {**vars(exp_manager), **vars(importlib.import_module("rl_zoo3.utils"))})
    except Exception as error:
        raise ValueError(f"Cannot evaluate {key}: {code} ({type(error).__name__}: {error})") from error


def parse_kwargs(key: str, value: Any) -> dict[str, Any]:
    """Parse a saved ``..._kwargs`` value, which is a dict, an expression for one, or None."""
    return evaluate_expression(key, value) if isinstance(value, str) else value or {}


def parse_overrides(pairs: Iterable[str]) -> dict[str, Any]:
    """Parse ``["gamma:0.9", "baseline:linear"]``. Values are Python, but single words need no quotes."""
    values = {}
    for pair in pairs:
        key, colon, text = pair.partition(":")
        if not (key.isidentifier() and colon and text):
            raise ValueError(f"Expected KEY:VALUE with no spaces, such as gamma:0.9; got {pair!r}.")
        try:
            values[key] = evaluate_expression(key, text) if not text.isidentifier() else parse_scalar(text)
        except ValueError:
            if not _BARE_TOKEN.fullmatch(text):
                raise
            values[key] = parse_scalar(text)
    return values


class StoreOverrides(argparse.Action):
    """Replaces the Zoo's ``StoreDict``. A repeated flag adds to the earlier one."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        setattr(namespace, self.dest, {**(getattr(namespace, self.dest) or {}), **parse_overrides(values)})
