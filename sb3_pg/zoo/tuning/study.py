"""Running a study: opening it, and distributing its trials to workers."""

import itertools
import json
import sys
import uuid
from collections.abc import Iterable
from contextlib import closing
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_pg.utils.parallel import map_unordered
from sb3_pg.zoo.config.hyperparameters import merge_configs, validate_config
from sb3_pg.zoo.config.passwords import redact_passwords
from sb3_pg.zoo.config.serialization import serialize_config
from sb3_pg.zoo.training.session import TrainingSession
from sb3_pg.zoo.tuning.storage import StorageLocation, open_storage
from sb3_pg.zoo.tuning.trials import (
    FINISHED_STATES,
    UNTUNED_ATTRIBUTE,
    StudyConfig,
    find_best_trial,
    mark_trials_failed,
    run_trial,
    suppress_optuna_logging,
)

MAX_CONSECUTIVE_FAILURES = 5
#: A study of fewer trials samples all of them.
_MIN_TRIALS_FOR_UNTUNED_TRIAL = 5


class TuningStudy(optuna.Study):
    """An Optuna study that can also train its best configuration."""

    config: StudyConfig
    #: How many of the trials that were last added have failed.
    failure_count = 0

    @property
    def best_trial(self) -> FrozenTrial:
        return find_best_trial(self) or super().best_trial

    @property
    def best_method(self) -> dict[str, Any]:
        """The algorithm's class, as ``algo``, and all the best trial's hyperparameters, for ``compare_methods``."""
        run = self.config.base_run
        config = validate_config(self.best_trial.user_attrs["entry"], run.algo, run.implementation)
        return {"algo": run.implementation} | merge_configs(config, self.config.overrides)

    def train_best_model(self, total_timesteps: int | None = None, seed: int = 0) -> BaseAlgorithm:
        """Train a new model with the best trial's hyperparameters, by default for the budget of a trial."""
        config = self.best_method | ({} if total_timesteps is None else {"n_timesteps": total_timesteps})
        del config["algo"]
        session = TrainingSession(replace(self.config.base_run, hyperparameters=config, seed=seed))
        session.learn([])
        return session.model


def create_study(location: StorageLocation, name: str | None, name_prefix: str) -> TuningStudy:
    """Load or create the study ``name``. Without a name, create one named ``name_prefix`` plus the next free number."""
    storage = open_storage(location)
    names: Iterable[str] = [name] if name else (f"{name_prefix}_{number}" for number in itertools.count(1))
    for candidate in names:
        try:
            with suppress_optuna_logging():
                study = optuna.create_study(
                    storage=storage, study_name=candidate, direction="maximize", load_if_exists=bool(name)
                )
            break
        except optuna.exceptions.DuplicatedStudyError:
            continue
    return TuningStudy(study.study_name, storage)


def optimize_study(study: TuningStudy, n_trials: int, workers: int, ray_address: str | None) -> None:
    """Run ``n_trials`` trials, or as many as are needed to reach ``max_total_trials``."""
    study_config = study.config
    _check_comparable(study, study_config)
    study.set_user_attr("command", redact_passwords(sys.orig_argv))
    study.set_user_attr("fixed", [*study_config.overrides, *(study_config.overrides.get("policy_kwargs") or {})])
    if study_config.max_total_trials is not None:
        n_trials = study_config.max_total_trials - len(study.get_trials(False, FINISHED_STATES))
    if n_trials >= _MIN_TRIALS_FOR_UNTUNED_TRIAL and not any(map(_is_untuned_trial, study.get_trials(False))):
        study.enqueue_trial({}, {UNTUNED_ATTRIBUTE: True})  # the score that a sampled configuration must exceed
    task_ids = [uuid.uuid4().hex for _ in range(n_trials)]
    study.failure_count = consecutive_failure_count = 0
    try:
        with closing(map_unordered(partial(run_trial, study_config), task_ids, workers, ray_address)) as trials:
            for trial in filter(None, trials):
                print(_format_trial(trial), flush=True)
                has_failed = trial.state == TrialState.FAIL
                study.failure_count += has_failed
                consecutive_failure_count = consecutive_failure_count + 1 if has_failed else 0
                if consecutive_failure_count == MAX_CONSECUTIVE_FAILURES:
                    print(f"Stopping after {MAX_CONSECUTIVE_FAILURES} consecutive failed trials.")
                    break
    finally:
        with suppress_optuna_logging():
            mark_trials_failed(study, set(task_ids))


def _is_untuned_trial(trial: FrozenTrial) -> bool:
    return UNTUNED_ATTRIBUTE in trial.user_attrs and trial.state != TrialState.FAIL


def _check_comparable(study: optuna.Study, study_config: StudyConfig) -> None:
    """Refuse to rank scores from different tasks or budgets against each other."""
    base_run = study_config.base_run
    settings = {
        "algorithm": base_run.algo,
        "env": base_run.env_spec.id,
        "env_kwargs": serialize_config(base_run.hyperparameters).get("env_kwargs"),
        "n_timesteps": base_run.hyperparameters["n_timesteps"],
        "evaluation": asdict(base_run.evaluation),
        "n_evaluations": study_config.n_evaluations,
        "trial_seeds": study_config.seed_count,
    }
    if study.get_trials(False, FINISHED_STATES):
        if "settings" not in study.user_attrs:
            raise ValueError(
                f"The study {study.study_name!r} was not created by sb3-pg, so its scores may not be comparable. "
                "Use another study name."
            )
        for name, saved_value in study.user_attrs["settings"].items():
            if (value := json.loads(json.dumps(settings[name]))) != saved_value:
                raise ValueError(
                    f"The study {study.study_name!r} has {name}={saved_value}, not {value}, so its scores would not be "
                    "comparable. Use another study name."
                )
    study.set_user_attr("settings", settings)


def _format_trial(trial: FrozenTrial) -> str:
    if trial.state == TrialState.COMPLETE:
        seed_count = len(trial.user_attrs["scores"])
        outcome = f"scored {trial.value:.6g}" + f" over {seed_count} seeds" * (seed_count > 1)
    else:
        outcome = "was pruned" if trial.state == TrialState.PRUNED else "failed"
    if "error" in trial.user_attrs:
        outcome += f" ({trial.user_attrs['error']})"
    params = (
        f"{key}={value:.3g}" if isinstance(value, float) else f"{key}={value}" for key, value in trial.params.items()
    )
    return f"Trial {trial.number} {outcome}: {' '.join(params) or 'untuned' * (UNTUNED_ATTRIBUTE in trial.user_attrs)}"
