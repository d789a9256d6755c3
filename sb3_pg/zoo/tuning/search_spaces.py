"""The search spaces of the plugin's algorithms, in the form of the Zoo's samplers and converters.

``additional_args`` may hold ``n_timesteps`` (the budget), ``entry`` (the hyperparameters to start from) and
``fixed`` (those that the user has set, which are not sampled).
"""

import math
from collections.abc import Sequence
from typing import Any

from optuna import Trial

from sb3_pg.estimators.baselines import BASELINES

_MIN_BATCH_SIZE, _MAX_BATCH_SIZE, _MIN_UPDATE_COUNT = 64, 32_768, 16
_MAX_GROUP_SIZE = 32


def sample_reinforce(trial: Trial, n_actions: int, n_envs: int, additional_args: dict[str, Any]) -> dict[str, Any]:
    fixed = additional_args.get("fixed", {})
    # Groups require an env that repeats its start for a seed, so only a configuration that has them searches them.
    if additional_args.get("entry", {}).get("group_size") or fixed.get("group_size"):
        if "group_size" not in fixed and fixed.get("n_episodes") is None:
            trial.suggest_int("group_size", 2, _MAX_GROUP_SIZE, log=True)
    elif not fixed.keys() & {"baseline", "baseline_kwargs"}:
        episode_count = fixed.get("n_episodes") or math.inf
        names = [name for name, cls in BASELINES.items() if cls.min_episodes <= episode_count]
        if "replay" not in _get_study_baselines(trial, names):  # a study keeps the choices that it began with
            names.remove("replay")
        try:
            trial.suggest_categorical("baseline", names)
        except ValueError as error:  # Optuna rejects a change of a categorical's choices
            raise ValueError(
                f"n_episodes={fixed.get('n_episodes')} permits baseline choices {names}, which differ from the "
                "study's. Use another --study-name."
            ) from error
    return _sample_shared_params(trial, n_actions, n_envs, additional_args)


def _get_study_baselines(trial: Trial, default: list[str]) -> Sequence[Any]:
    distributions: list[Any] = [each.distributions.get("baseline") for each in trial.study.get_trials(deepcopy=False)]
    return next((distribution.choices for distribution in distributions if distribution), default)


def sample_actor_critic(trial: Trial, n_actions: int, n_envs: int, additional_args: dict[str, Any]) -> dict[str, Any]:
    fixed = additional_args.get("fixed", {})
    if "gae_lambda" not in fixed:
        trial.suggest_float("one_minus_gae_lambda", 0.005, 0.3, log=True)
    if "vf_learning_rate" not in fixed:
        trial.suggest_float("vf_learning_rate", 1e-4, 1e-2, log=True)
    if "vf_epochs" not in fixed:
        trial.suggest_int("vf_epochs", 1, 10, log=True)
    return _sample_shared_params(trial, n_actions, n_envs, additional_args)


def _sample_shared_params(trial: Trial, n_actions: int, n_envs: int, additional_args: dict[str, Any]) -> dict[str, Any]:
    fixed, config = additional_args.get("fixed", {}), additional_args.get("entry", {})
    if fixed.get("n_steps") is None and fixed.get("n_episodes") is None:
        max_batch_size = min(_MAX_BATCH_SIZE, additional_args.get("n_timesteps", 100_000) // _MIN_UPDATE_COUNT)
        high = max(1, max_batch_size // n_envs)
        trial.suggest_int("n_steps", max(1, min(_MIN_BATCH_SIZE // n_envs, high // 4)), high, log=True)
    if "gamma" not in fixed:
        trial.suggest_float("one_minus_gamma", 1e-4, 0.1, log=True)
    if "ent_coef" not in fixed:
        trial.suggest_float("ent_coef", 1e-6, 0.05, log=True)
    # log_std_init is in the env's units, so a fixed range would undo the scaling of actions.
    if n_actions and config.get("rescale_action") is False and "log_std_init" not in (fixed.get("policy_kwargs") or {}):
        # gSDE's noise is summed over the last layer's features, so it starts smaller.
        trial.suggest_float("log_std_init", *((-4.0, 0.0) if config.get("use_sde") else (-2.0, 0.5)))
    is_natural = _sample_update_rule(trial, fixed, config)
    return {**convert_sampled_params(trial.params), "natural_gradient": is_natural}


def _sample_update_rule(trial: Trial, fixed: dict[str, Any], config: dict[str, Any]) -> bool:
    """Sample the update rule and its step size. Returns the value of ``natural_gradient``."""
    if "natural_gradient" in fixed:
        is_natural = fixed["natural_gradient"]
    elif "optimizer_class" in (config.get("policy_kwargs") or {}):
        is_natural = False
    elif ("target_kl" in fixed) != ("learning_rate" in fixed):
        is_natural = "target_kl" in fixed  # or the user's value would go unused
    else:
        is_natural = trial.suggest_categorical("natural_gradient", [False, True])
    name, low, high = ("target_kl", 2e-3, 0.2) if is_natural else ("learning_rate", 1e-4, 3e-2)
    if is_natural and "cg_damping" not in fixed:
        trial.suggest_float("cg_damping", 0.03, 3, log=True)
    if name not in fixed:
        trial.suggest_float(name, low, high, log=True)
        trial.suggest_categorical("schedule", ["constant", "linear"])
    return is_natural


def convert_sampled_params(sampled_params: dict[str, Any]) -> dict[str, Any]:
    """Convert a trial's parameters to hyperparameters in their YAML form."""
    config: dict[str, Any] = {}
    for name, value in sampled_params.items():
        if name.startswith("one_minus_"):
            config[name.removeprefix("one_minus_")] = 1 - value
        elif name == "log_std_init":
            config["policy_kwargs"] = {name: value}
        elif name in ("learning_rate", "target_kl") and sampled_params.get("schedule") == "linear":
            config[name] = f"lin_{value!r}"
        elif name != "schedule":
            config[name] = value
    return config


SAMPLERS = {"reinforce": sample_reinforce, "actor_critic": sample_actor_critic}
