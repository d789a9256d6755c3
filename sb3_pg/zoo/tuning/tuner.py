"""Tuning a method on an env: the function behind ``sb3-pg train -optimize``."""

import re
import warnings
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import optuna
from rl_zoo3.exp_manager import ExperimentManager
from rl_zoo3.hyperparams_opt import HYPERPARAMS_SAMPLER

from sb3_pg import Reinforce
from sb3_pg.utils.files import encode_file_name
from sb3_pg.utils.validation import check_choice, check_integer
from sb3_pg.zoo.config.env_ids import EnvSource, resolve_env_spec
from sb3_pg.zoo.config.methods import REFERENCE, Method, MethodSource, resolve_method, split_method
from sb3_pg.zoo.config.parsing import HyperparameterConfig
from sb3_pg.zoo.config.serialization import serialize_config
from sb3_pg.zoo.training.session import EvaluationConfig, RunConfig, TrainingSession, resolve_device
from sb3_pg.zoo.tuning.report import write_report
from sb3_pg.zoo.tuning.search_spaces import SAMPLERS
from sb3_pg.zoo.tuning.storage import format_storage, resolve_storage
from sb3_pg.zoo.tuning.study import TuningStudy, create_study, optimize_study
from sb3_pg.zoo.tuning.trials import FINISHED_STATES, StudyConfig


def tune_hyperparameters(
    env: EnvSource,
    method: MethodSource | Method = Reinforce,
    *,
    total_timesteps: int | None = None,
    n_trials: int = 30,
    max_total_trials: int | None = None,
    search_space: Callable[[optuna.Trial], HyperparameterConfig] | None = None,
    trial_seeds: int | None = None,
    seed: int = 0,
    eval_episodes: int = 20,
    deterministic: bool = True,
    n_eval_envs: int = 1,
    eval_env_kwargs: dict[str, Any] | None = None,
    sampler: str = "tpe",
    pruner: str = "median",
    n_startup_trials: int = 10,
    n_evaluations: int | None = None,
    workers: int = 1,
    ray_address: str | None = None,
    device: str = "auto",
    log_directory: str | Path = "logs",
    storage: str | Path | None = None,
    study_name: str | None = None,
    trial_log_directory: str | Path | None = None,
    save_plots: bool = True,
    on_report: Callable[[TuningStudy], None] | None = None,
) -> TuningStudy:
    """Search for the hyperparameters with the highest final return, write a report, and return the Optuna study.

    The study's ``best_method`` can be passed to ``compare_methods``, and its ``train_best_model()`` trains an agent.

    :param env: an env id, or a function or class that creates an env
    :param method: an algorithm's class or name, or a dict with it as ``algo`` and hyperparameters that stay fixed
    :param total_timesteps: the budget of each run; by default as configured, or 100,000
    :param n_trials: how many trials to add
    :param max_total_trials: instead, how many complete or pruned trials the study should have in the end
    :param search_space: a function from a trial to hyperparameters, which replaces the algorithm's search space
    :param trial_seeds: the runs in each trial; by default one, and up to five while the trial's mean is the highest
    :param seed: the root of every trial's seeds
    :param eval_episodes: the episodes in one evaluation
    :param deterministic: whether those episodes use the policy's most likely actions
    :param n_eval_envs: the envs that play them
    :param eval_env_kwargs: the arguments of those envs; by default, the training env's
    :param sampler: "tpe", "random", or "auto" for OptunaHub's
    :param pruner: "median", "halving" or "none"
    :param n_startup_trials: the trials before TPE and median pruning begin
    :param n_evaluations: the evaluations of a trial's first run; by default one per 100,000 steps, and at least 5
    :param workers: how many trials run at once, each on one thread
    :param ray_address: the Ray cluster to run the workers on
    :param device: the torch device
    :param log_directory: the report is written to ``studies/STUDY_NAME`` in it
    :param storage: a database URL or a file; by default ``studies/studies.db`` in ``log_directory``
    :param study_name: the study to create or resume; by default a new one
    :param trial_log_directory: keeps the evaluations and the best agent of each trial's first run
    :param save_plots: whether the report includes plots
    :param on_report: is called with the study after the report is written, also when the search is interrupted
    """
    env_spec = resolve_env_spec(env, None if isinstance(method, Method) else split_method(method)[1].get("env_kwargs"))
    if not isinstance(method, Method):
        budget = {} if total_timesteps is None else {"n_timesteps": total_timesteps}
        algorithm, overrides = split_method(method)
        method = resolve_method(overrides | budget | {"algo": algorithm}, env_spec, {})
    if method.algo == REFERENCE:
        raise ValueError(f"method must be an algorithm; got the function {method.implementation!r}.")
    config = method.config
    serialize_config(config)  # every trial records its configuration
    if n_evaluations is None:
        n_evaluations = max(5, config["n_timesteps"] // 100_000)
    counts = {"n_evaluations": n_evaluations, "eval_episodes": eval_episodes, "n_eval_envs": n_eval_envs}
    for name, value in (counts | {"workers": workers}).items():
        check_integer(name, value)
    check_integer("n_trials", n_trials, minimum=0)
    check_integer("seed", seed, minimum=0)
    check_integer("trial_seeds", trial_seeds, optional=True)
    check_choice("sampler", sampler, ["tpe", "random", "auto"])
    check_choice("pruner", pruner, ["median", "halving", "none"])
    location = resolve_storage(storage, log_directory)
    if ray_address is not None and isinstance(location, Path):
        raise ValueError("Ray needs a database that every machine can reach as storage: postgresql://USER@HOST/NAME")
    sample_hyperparameters = _get_search_space(method.algo, search_space)

    evaluation = EvaluationConfig(eval_episodes, deterministic, n_eval_envs, eval_env_kwargs)
    device = resolve_device(device, ray_address)
    base_run = RunConfig(method.algo, env_spec, config, seed, evaluation, device, method.implementation)
    with closing(TrainingSession(base_run)) as dry_run:  # report configuration errors before a study exists
        n_actions = dry_run.manager.n_actions

    study = create_study(location, study_name, f"{method.algo}_{dry_run.manager.env_name}")
    print(f"Study {study.study_name} in {format_storage(location)}")
    if trial_seeds is None and study.get_trials(False, FINISHED_STATES):
        trial_seeds = study.user_attrs.get("settings", {}).get("trial_seeds")  # a resumed study keeps its own
    zoo_settings: Any = SimpleNamespace(n_startup_trials=n_startup_trials, n_evaluations=n_evaluations)
    study.config = StudyConfig(
        storage=location,
        study_name=study.study_name,
        base_run=base_run,
        overrides={key: value for key, value in method.overrides.items() if key != "n_timesteps"},
        sample_hyperparameters=sample_hyperparameters,
        n_actions=n_actions,
        create_sampler=partial(_create_sampler, sampler, n_startup_trials),
        pruner=ExperimentManager._create_pruner(zoo_settings, pruner),
        n_evaluations=n_evaluations,
        seed_count=trial_seeds,
        max_total_trials=max_total_trials,
        log_directory=Path(trial_log_directory).absolute() if trial_log_directory else None,
    )

    def report_study() -> None:
        # The default database and its lock files are in the same directory.
        name = re.sub(r"^studies\.(?=db)", "studies%2E", encode_file_name(study.study_name))
        write_report(study, env_spec.id, Path(log_directory, "studies", name), save_plots)
        if on_report is not None:
            on_report(study)

    try:
        optimize_study(study, n_trials, workers, ray_address)
    except KeyboardInterrupt:
        print("Interrupted. Finished trials are kept.")
        report_study()
        raise
    report_study()
    return study


def _get_search_space(algo: str, search_space: Callable[..., Any] | None) -> Callable[..., HyperparameterConfig]:
    """The search space with the signature of the Zoo's samplers."""
    if search_space is not None:
        return lambda trial, *_: search_space(trial)
    samplers = SAMPLERS | {"maskable_ppo": HYPERPARAMS_SAMPLER["ppo"]} | HYPERPARAMS_SAMPLER
    if algo not in samplers:
        raise ValueError(f"The Zoo has no search space for {algo}.")
    return samplers[algo]


def _create_sampler(name: str, n_startup_trials: int, seed: int) -> optuna.samplers.BaseSampler:
    with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
        if name == "tpe":  # without groups, TPE would model jointly only the parameters that every trial has
            return optuna.samplers.TPESampler(
                n_startup_trials=n_startup_trials, seed=seed, multivariate=True, group=True
            )
        zoo_settings: Any = SimpleNamespace(seed=seed)
        return ExperimentManager._create_sampler(zoo_settings, name)
