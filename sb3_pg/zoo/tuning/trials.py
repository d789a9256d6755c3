"""One trial of a study, as a worker runs it: sample, train, report, record."""

import traceback
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import lru_cache
from pathlib import Path

import numpy as np
import optuna
from optuna.pruners import BasePruner
from optuna.samplers import BaseSampler
from optuna.trial import FrozenTrial, TrialState
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback

from sb3_pg.zoo.config.hyperparameters import merge_configs
from sb3_pg.zoo.config.parsing import HyperparameterConfig
from sb3_pg.zoo.config.serialization import serialize_config_for_json
from sb3_pg.zoo.training.divergence import is_divergence
from sb3_pg.zoo.training.session import RunConfig, TrainingSession
from sb3_pg.zoo.tuning.storage import StorageLocation, load_study

FINISHED_STATES = (TrialState.COMPLETE, TrialState.PRUNED)
#: By default, a trial becomes the best only with the highest mean over this many seeds.
CONFIRMATION_SEED_COUNT = 5
#: The user attribute of the trial that samples nothing, and runs the study's starting configuration.
UNTUNED_ATTRIBUTE = "is_untuned"


@dataclass(frozen=True)
class StudyConfig:
    """All that a worker needs to add trials to a study."""

    storage: StorageLocation
    study_name: str
    base_run: RunConfig  # its hyperparameters are the starting point, and its seed the root of all others
    overrides: HyperparameterConfig  # the user's values, which no sample replaces
    sample_hyperparameters: Callable[..., HyperparameterConfig]  # as in the Zoo's HYPERPARAMS_SAMPLER
    n_actions: int
    create_sampler: Callable[[int], BaseSampler]  # from a seed
    pruner: BasePruner
    n_evaluations: int
    seed_count: int | None  # None: one, and up to CONFIRMATION_SEED_COUNT while the trial leads
    max_total_trials: int | None
    log_directory: Path | None
    command_id: uuid.UUID = field(default_factory=uuid.uuid4)


def run_trial(study_config: StudyConfig, task_id: str) -> FrozenTrial | None:
    """Add one trial to the study, unless it is full. Repeating a ``task_id`` replaces a trial whose worker died."""
    with suppress_optuna_logging():
        study = _load_cached_study(study_config.storage, study_config.study_name, study_config.command_id)
        study.pruner = study_config.pruner
        mark_trials_failed(study, {task_id})
        while (trial := _find_task_result(study, task_id)) is None:
            if len(study.get_trials(False, FINISHED_STATES)) >= (study_config.max_total_trials or np.inf):
                break
            _optimize_once(study, study_config, task_id)
        return trial


def _optimize_once(study: optuna.Study, study_config: StudyConfig, task_id: str) -> None:
    trial_numbers = []

    def compute_objective(trial: optuna.Trial) -> float:
        trial_numbers.append(trial.number)
        trial.set_user_attr("task_id", task_id)
        try:
            return _compute_objective(study_config, trial)
        except optuna.TrialPruned, optuna.exceptions.UpdateFinishedTrialError:
            raise
        except Exception as error:
            traceback.print_exc()
            trial.set_user_attr("error", f"{type(error).__name__}: {error}")
            raise

    try:
        study.optimize(compute_objective, n_trials=1, gc_after_trial=True)
    except Exception as error:
        # A failed trial has recorded its error, or its heartbeat expired while it was suspended and it is replaced.
        if not any(trial.number in trial_numbers for trial in study.get_trials(False, [TrialState.FAIL])):
            # When the storage cannot be written, an assertion in Optuna's cleanup hides the cause.
            raise (error.__context__ or error) if isinstance(error, AssertionError) else error from None


def mark_trials_failed(study: optuna.Study, task_ids: set[str]) -> None:
    """Mark as failed the trials with these task ids that are still in the running state."""
    for trial in study.get_trials(False, [TrialState.RUNNING]):
        if trial.user_attrs.get("task_id") in task_ids:
            study.tell(trial.number, state=TrialState.FAIL, skip_if_finished=True)


@contextmanager
def suppress_optuna_logging() -> Iterator[None]:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(verbosity)


@lru_cache(maxsize=1)
def _load_cached_study(storage: StorageLocation, name: str, _command_id: uuid.UUID) -> optuna.Study:
    """A worker keeps its study open, or it would read all earlier trials again for each new one."""
    return load_study(storage, name)


def _find_task_result(study: optuna.Study, task_id: str) -> FrozenTrial | None:
    """Find the task's trial that finished, or that failed with an error of its own."""
    for trial in study.get_trials(False, (*FINISHED_STATES, TrialState.FAIL)):
        if trial.user_attrs.get("task_id") == task_id and (
            trial.state in FINISHED_STATES or "error" in trial.user_attrs
        ):
            return trial
    return None


def find_best_trial(study: optuna.Study) -> FrozenTrial | None:
    """Find the complete trial with the highest score. A tie goes to the one with the most seeds."""
    trials = [trial for trial in study.get_trials(False, [TrialState.COMPLETE]) if "entry" in trial.user_attrs]
    return max(trials, key=lambda trial: (trial.values[0], len(trial.user_attrs["scores"])), default=None)


def _compute_objective(study_config: StudyConfig, trial: optuna.Trial) -> float:
    # Trial numbers are unique in a study, so workers and later commands that share a --seed still differ.
    seed_sequence = np.random.SeedSequence([study_config.base_run.seed, trial.number])
    seed_values = seed_sequence.generate_state(1 + (study_config.seed_count or CONFIRMATION_SEED_COUNT))
    sampler_seed, *seeds = (seed_values % 10**9).tolist()
    trial.study.sampler = study_config.create_sampler(sampler_seed)
    is_untuned = UNTUNED_ATTRIBUTE in trial.user_attrs
    config = study_config.base_run.hyperparameters if is_untuned else _sample_config(study_config, trial)
    trial.set_user_attr("entry", serialize_config_for_json(config))
    trial.set_user_attr("scoring", serialize_config_for_json(asdict(study_config.base_run.evaluation)))

    scores: list[float] = []
    for seed_count, seed in enumerate(seeds, start=1):
        trial.set_user_attr("seeds", seeds[:seed_count])
        run = replace(study_config.base_run, hyperparameters=config, seed=seed)
        scores.append(_train_and_evaluate(study_config, trial, run, is_first_seed=seed_count == 1))
        trial.set_user_attr("scores", scores)
        trial.report(mean_score := float(np.mean(scores)), study_config.n_evaluations + seed_count - 1)
        if study_config.seed_count is None:
            # The best score only rises, so a trial that stops here with fewer seeds can never be the best.
            if (best_trial := find_best_trial(trial.study)) is not None and mean_score <= best_trial.values[0]:
                break
        elif seed_count < len(seeds) and trial.should_prune():
            raise optuna.TrialPruned
    return mean_score


def _sample_config(study_config: StudyConfig, trial: optuna.Trial) -> HyperparameterConfig:
    config = study_config.base_run.hyperparameters
    additional_args = {
        "n_timesteps": config["n_timesteps"],
        "entry": config,
        "fixed": study_config.overrides,
        "using_her_replay_buffer": config.get("replay_buffer_class") in ("HerReplayBuffer", HerReplayBuffer),
        "her_kwargs": dict(config.get("replay_buffer_kwargs") or {}),
    }
    sampled = study_config.sample_hyperparameters(
        trial, study_config.n_actions, config.get("n_envs", 1), additional_args
    )
    if "noise_type" in trial.params:  # the Zoo samples a noise object, which a configuration holds as these two keys
        sampled.pop("action_noise", None)
        sampled["noise_type"] = trial.params["noise_type"]
        sampled["noise_std"] = trial.params["noise_std"]
    return merge_configs(merge_configs(config, sampled), study_config.overrides)


def _train_and_evaluate(study_config: StudyConfig, trial: optuna.Trial, run: RunConfig, is_first_seed: bool) -> float:
    with closing(TrainingSession(run)) as session, ExitStack() as stack:
        manager = session.manager
        callbacks: list[BaseCallback] = []
        if is_first_seed and not isinstance(study_config.pruner, optuna.pruners.NopPruner):
            callbacks.append(_PruningCallback(trial, session, study_config.n_evaluations))
        if is_first_seed and study_config.log_directory is not None:
            output_directory = study_config.log_directory / f"trial_{trial.number}"
            evaluation = manager.create_evaluation_callback(
                output_directory, manager.n_timesteps // study_config.n_evaluations
            )
            stack.callback(evaluation.eval_env.close)
            callbacks.append(evaluation)
        try:
            session.learn(callbacks)
            return manager.evaluate_model(session.model, final=True)
        except Exception as error:
            if not is_divergence(error, session.model):
                raise
            trial.set_user_attr("error", str(error))
            raise optuna.TrialPruned from error


class _PruningCallback(BaseCallback):
    """Reports the mean return after the first update past each fraction of the budget, and prunes a poor trial."""

    def __init__(self, trial: optuna.Trial, session: TrainingSession, n_evaluations: int) -> None:
        super().__init__()
        self._trial, self._manager, self._n_evaluations = trial, session.manager, n_evaluations
        self._last_reported_step = 0

    def _on_rollout_start(self) -> None:
        progress = self.model.num_timesteps / self._manager.n_timesteps
        due_step = min(int(progress * self._n_evaluations), self._n_evaluations - 1)  # the last is the final policy's
        if due_step > self._last_reported_step:
            score = self._manager.evaluate_model(self.model, final=False)
            for step in range(self._last_reported_step + 1, due_step + 1):
                self._trial.report(score, step)
            self._last_reported_step = due_step
            if self._trial.should_prune():
                raise optuna.TrialPruned

    def _on_step(self) -> bool:
        return True
