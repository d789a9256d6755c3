"""Resolving a method, which is an algorithm with its hyperparameters or a function that selects actions."""

from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

from gymnasium.envs.registration import EnvSpec
from rl_zoo3.utils import get_class_by_name, get_wrapper_class
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_pg import Reinforce
from sb3_pg.zoo.config.algorithms import get_algorithm_class, get_algorithm_name, get_default_config_path, select_policy
from sb3_pg.zoo.config.errors import translate_config_errors
from sb3_pg.zoo.config.hyperparameters import check_required_keys, merge_configs, validate_config
from sb3_pg.zoo.config.parsing import HyperparameterConfig, load_config

type MethodSource = str | type[BaseAlgorithm] | Callable[..., Any] | Mapping[str, Any]

#: The ``algo`` of a function that selects actions, and is not trained.
REFERENCE = "reference"
DEFAULT_TIMESTEPS = 100_000
_REFERENCE_KEYS = ("env_kwargs", "env_wrapper")


@dataclass(frozen=True)
class Method:
    algo: str
    #: The algorithm's class, or the reference function.
    implementation: Any
    config: HyperparameterConfig
    #: The part of ``config`` that the user has set, which tuning keeps.
    overrides: HyperparameterConfig


def split_method(source: MethodSource) -> tuple[Any, HyperparameterConfig]:
    """Return the algorithm or reference function as the user gave it, and its overrides."""
    if isinstance(source, partial) and _is_algorithm_class(source.func):
        return source.func, dict(zip(["policy"], source.args, strict=False)) | source.keywords
    overrides = dict(source) if isinstance(source, Mapping) else {"algo": source}
    return overrides.pop("algo", Reinforce), overrides


def resolve_method(source: MethodSource, env_spec: EnvSpec, shared_overrides: HyperparameterConfig) -> Method:
    """A name starts from its configuration for the env in the Zoo's files, and a class from its constructor's defaults.

    :param shared_overrides: apply unless the method has its own value
    """
    algorithm, own_overrides = split_method(source)
    if isinstance(algorithm, str) and "." in algorithm.replace(":", "."):
        with translate_config_errors(algorithm):
            algorithm = get_class_by_name(algorithm.replace(":", "."))
    overrides = merge_configs(shared_overrides, own_overrides)
    if not isinstance(algorithm, str) and not _is_algorithm_class(algorithm):
        if not callable(algorithm):
            raise ValueError(
                "A method must be an algorithm's name or class, a dict of hyperparameters with the optional key "
                f"'algo', or a function from an observation to an action; got {algorithm!r}."
            )
        if unused_keys := sorted(own_overrides.keys() - _REFERENCE_KEYS):
            raise ValueError(f"A reference function takes only {' and '.join(_REFERENCE_KEYS)}; got {unused_keys}.")
        config = {key: overrides[key] for key in _REFERENCE_KEYS if key in overrides}
        return Method(REFERENCE, algorithm, config, config)

    algorithm_class = get_algorithm_class(algorithm) if isinstance(algorithm, str) else algorithm
    algo = algorithm if isinstance(algorithm, str) else get_algorithm_name(algorithm)
    config_file = overrides.pop("conf_file", None) or (isinstance(algorithm, str) and get_default_config_path(algo))
    overrides = validate_config(overrides, algo, algorithm_class)
    if config_file:
        base = load_config(str(config_file), env_spec.id, is_atari="AtariEnv" in str(env_spec.entry_point))
    else:
        base = {"policy": overrides.get("policy") or _select_default_policy(algo, env_spec, overrides)}
        base["n_timesteps"] = DEFAULT_TIMESTEPS
    config = merge_configs(validate_config(base, algo, algorithm_class), overrides)
    check_required_keys(config)
    return Method(algo, algorithm_class, config, overrides)


def _is_algorithm_class(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, BaseAlgorithm)


def _select_default_policy(algo: str, env_spec: EnvSpec, config: HyperparameterConfig) -> str:
    wrap_env = get_wrapper_class(config) or (lambda env: env)
    with (
        translate_config_errors(env_spec.id),
        closing(wrap_env(env_spec.make(**config.get("env_kwargs") or {}))) as env,
    ):
        return select_policy(algo, env.observation_space)
