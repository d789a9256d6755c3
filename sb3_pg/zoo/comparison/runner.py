"""Planning the runs of a comparison, and executing those that are not yet saved."""

import hashlib
import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
from tqdm import tqdm

from sb3_pg import ActorCritic, Reinforce
from sb3_pg.utils.files import encode_file_name, write_atomically
from sb3_pg.utils.parallel import map_unordered
from sb3_pg.utils.validation import check_integer
from sb3_pg.zoo.comparison.execution import check_run, execute_run
from sb3_pg.zoo.comparison.fingerprint import clear_source_cache, compute_code_digest
from sb3_pg.zoo.comparison.report import Record, summarize_records, write_report
from sb3_pg.zoo.config.env_ids import EnvSource, resolve_env_spec
from sb3_pg.zoo.config.hyperparameters import check_step_size_override
from sb3_pg.zoo.config.methods import MethodSource, resolve_method, split_method
from sb3_pg.zoo.config.parsing import HyperparameterConfig
from sb3_pg.zoo.config.serialization import describe_config
from sb3_pg.zoo.training.session import EvaluationConfig, RunConfig, resolve_device

type Envs = EnvSource | Sequence[EnvSource] | Mapping[str, EnvSource]
type Methods = Sequence[MethodSource] | Mapping[str, MethodSource]


@dataclass(frozen=True)
class _Task:
    #: The env's label and the method's.
    group: tuple[str, str]
    run: RunConfig
    #: The run's settings, which begin its record.
    description: Record
    record_path: Path | None


def compare_methods(
    env: Envs,
    methods: Methods = (Reinforce, ActorCritic),
    *,
    total_timesteps: int | None = None,
    seeds: int | Iterable[int] = 5,
    hyperparameters: HyperparameterConfig | None = None,
    eval_episodes: int = 20,
    deterministic: bool = True,
    workers: int = 1,
    ray_address: str | None = None,
    device: str = "auto",
    output_directory: str | Path | None = None,
    progress_bar: bool = True,
) -> pd.DataFrame:
    """Train each method on each seed, evaluate the final policies, and return one row for each env and method.

    :param env: an env id, or a function or class that creates an env; or several, in a list or by label in a dict
    :param methods: by label in a dict, or in a list. Each is one of:
        an algorithm's class, which starts from its constructor's defaults;
        an algorithm's name, which starts from its configuration for the env, as on the command line;
        a dict of hyperparameters, whose key ``algo`` (by default ``Reinforce``) is such a class or name;
        a function from an observation to an action, which is evaluated as a reference without training
    :param total_timesteps: the budget of each run; by default as configured, or 100,000
    :param seeds: the seeds, or how many of them, from 0
    :param hyperparameters: overrides for every method that has no value of its own, such as ``n_envs``
    :param eval_episodes: the episodes that score a final policy
    :param deterministic: whether those episodes use the policy's most likely actions
    :param workers: how many runs execute at once, each on one thread
    :param ray_address: the Ray cluster to run the workers on
    :param device: the torch device
    :param output_directory: saves each run and the report there, and reuses the runs that are saved
    :param progress_bar: whether to show the number of finished runs
    :return: the columns ``env``, ``method``, ``mean``, ``margin`` (of the 95% interval), ``iqm``, ``worst``, ``steps``,
        ``seconds``, ``seeds``, ``returns``, ``errors`` and ``curves``
    """
    check_integer("eval_episodes", eval_episodes)
    check_integer("workers", workers)
    directory = None if output_directory is None else Path(output_directory)
    shared_overrides = dict(hyperparameters or {}) | (
        {} if total_timesteps is None else {"n_timesteps": total_timesteps}
    )
    evaluation, device = EvaluationConfig(eval_episodes, deterministic), resolve_device(device, ray_address)
    tasks = _plan_tasks(env, methods, shared_overrides, _list_seeds(seeds), evaluation, device, directory)

    paths = {index: task.record_path for index, task in enumerate(tasks)}
    records = {index: _read_record(path) for index, path in paths.items() if path is not None and path.is_file()}
    # Seed by seed, so that an interrupted comparison has as many runs of each method.
    missing_indices = sorted(paths.keys() - records.keys(), key=lambda index: (tasks[index].run.seed, index))
    for run in {tasks[index].group: tasks[index].run for index in missing_indices}.values():
        check_run(run)  # report every method's configuration errors before any run
    if directory is not None:
        (directory / "runs").mkdir(parents=True, exist_ok=True)

    failure_count = 0
    missing_runs = [(index, tasks[index].run) for index in missing_indices]
    with closing(map_unordered(_execute_indexed_run, missing_runs, workers, ray_address)) as outcomes:
        progress = tqdm(outcomes, "Runs", len(tasks), initial=len(records), unit="run", disable=not progress_bar)
        for index, outcome, has_failed in progress:
            records[index] = tasks[index].description | outcome
            failure_count += has_failed
            if not has_failed and (path := paths[index]) is not None:
                write_atomically(path, json.dumps(records[index]).encode())

    groups: dict[tuple[str, str], list[Record]] = {}
    for index, task in enumerate(tasks):
        groups.setdefault(task.group, []).append(record := records[index])
        if record["error"] is not None:
            env_label, label = task.group
            print(f"{label} failed on {env_label} with seed {task.run.seed}: {record['error']}", file=sys.stderr)
    results = summarize_records(groups)
    results.attrs["failure_count"] = failure_count
    if directory is not None:
        write_report(results, directory)
    return results


def _list_seeds(seeds: int | Iterable[int]) -> list[int]:
    if not isinstance(seeds, Iterable):
        check_integer("seeds", seeds)
        return list(range(seeds))
    seed_list = list(seeds)
    for seed in seed_list:
        check_integer("Each seed", seed, minimum=0)
    if not seed_list or len(set(seed_list)) < len(seed_list):
        raise ValueError(f"seeds must hold at least one seed, and none twice; got {seed_list}.")
    return list(map(int, seed_list))


def _plan_tasks(
    envs: Envs,
    methods: Methods,
    shared_overrides: HyperparameterConfig,
    seeds: list[int],
    evaluation: EvaluationConfig,
    device: str,
    directory: Path | None,
) -> list[_Task]:
    env_kwargs = shared_overrides.get("env_kwargs")
    if isinstance(envs, Mapping):
        specs = {label: resolve_env_spec(env, env_kwargs) for label, env in envs.items()}
    else:
        spec_list = [resolve_env_spec(env, env_kwargs) for env in _convert_to_list(envs)]
        specs = index_by_label("envs", [(spec.id, spec) for spec in spec_list])
    if not isinstance(methods, Mapping):
        methods = index_by_label("methods", [(_create_label(method), method) for method in _convert_to_list(methods)])
    if not specs or not methods:
        raise ValueError(f"A comparison needs an env and a method; got {len(specs)} envs and {len(methods)} methods.")

    clear_source_cache()
    tasks = []
    for env_label, spec in specs.items():
        for label, source in methods.items():
            method = resolve_method(source, spec, shared_overrides)
            check_step_size_override(method.algo, method.config, method.overrides)
            runs = [
                RunConfig(method.algo, spec, method.config, seed, evaluation, device, method.implementation)
                for seed in seeds
            ]
            code_digest = None if directory is None else compute_code_digest(runs[0])
            for run in runs:
                description = _describe_run(run) | {"code": code_digest}
                path = None if directory is None else directory / "runs" / _get_record_name(description)
                tasks.append(_Task((str(env_label), str(label)), run, description, path))
    return tasks


def _convert_to_list(values: Any) -> list[Any]:
    return list(values) if isinstance(values, list | tuple) else [values]


def index_by_label[Value](description: str, pairs: Iterable[tuple[str, Value]]) -> dict[str, Value]:
    values = {}
    for label, value in pairs:
        if label in values:
            raise ValueError(f"Two {description} have the label {label!r}. Give each its own label.")
        values[label] = value
    return values


def _create_label(method: MethodSource) -> str:
    algorithm, overrides = split_method(method)
    name = getattr(getattr(algorithm, "func", algorithm), "__name__", algorithm)
    return " ".join([str(name), *(f"{key}:{value}" for key, value in describe_config(overrides).items())])


def _describe_run(run: RunConfig) -> Record:
    return {
        "algorithm": run.algo,
        "env": run.env_spec.id,
        "seed": run.seed,
        "hyperparameters": describe_config(run.hyperparameters),
        "eval_episodes": run.evaluation.episodes,
        "deterministic": run.evaluation.deterministic,
    }


def _get_record_name(description: Record) -> str:
    """The name depends on the run's settings and code, so that an outdated record is never reused."""
    digest = hashlib.sha256(json.dumps(description, sort_keys=True).encode()).hexdigest()[:10]
    return f"{encode_file_name(description['env'])}_{description['algorithm']}_{description['seed']}_{digest}.json"


def _read_record(path: Path) -> Record:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is damaged ({error}). Delete it to repeat that run.") from error


def _execute_indexed_run(task: tuple[int, RunConfig]) -> tuple[int, Record, bool]:
    return task[0], *execute_run(task[1])
