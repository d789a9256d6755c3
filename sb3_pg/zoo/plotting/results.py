"""Aggregating runs' ``evaluations.npz`` files, in the format of the Zoo's ``all_plots`` pickle."""

import pickle
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from sb3_pg.utils.files import report_damaged_file, write_atomically
from sb3_pg.utils.tables import format_markdown_table

type Summary = dict[str, Any]
type Results = dict[str, dict[str, Summary]]  # by env, then by method

_MIN_LENGTH_FRACTION = 0.8


def find_evaluation_logs(algo_directory: Path, env: str) -> list[Path]:
    """Find the logs of the env's runs. As in the Zoo, ``env`` may be part of an id, but an exact match wins."""
    env_name = env.replace("/", "-")
    paths = sorted(algo_directory.glob("*/evaluations.npz"))
    exact_matches = [path for path in paths if path.parent.name.startswith(f"{env_name}_")]
    return exact_matches or [path for path in paths if env_name in path.parent.name]


def summarize_runs(paths: Iterable[Path], key: str, min_timesteps: int | None, max_timesteps: float) -> Summary | None:
    """Average the runs over the timesteps that all of them reached. Returns None if no run has an evaluation."""
    curves = {}
    for path in paths:
        with report_damaged_file(path), np.load(path) as log:
            arrays = dict(log)
        if key not in arrays:
            raise ValueError(f"{path} has no key {key!r}; it has {', '.join(arrays)}.")
        if arrays["timesteps"][0] <= max_timesteps:
            curves[path] = arrays["timesteps"], arrays[key].mean(axis=1)
    if min_timesteps is None:  # one interrupted run would shorten all the others
        longest = max((timesteps[-1] for timesteps, _ in curves.values()), default=0)
        min_timesteps = round(_MIN_LENGTH_FRACTION * min(longest, max_timesteps))
    for path in [path for path, (timesteps, _) in curves.items() if timesteps[-1] < min_timesteps]:
        print(f"Skipping {path.parent}, whose evaluations end before timestep {min_timesteps} (see --min-timesteps).")
        del curves[path]
    if not curves:
        return None
    grids = [timesteps for timesteps, _ in curves.values()]
    grid = max(grids, key=lambda timesteps: timesteps[0])  # that of the least frequent evaluations
    grid = grid[grid <= min(max_timesteps, *(timesteps[-1] for timesteps in grids))]
    if not len(grid):
        return None
    scores = np.column_stack([np.interp(grid, *curve) for curve in curves.values()])  # (evaluations, runs)
    standard_errors = scores.std(axis=1) / np.sqrt(len(curves))  # ddof=0, as in the Zoo's tables
    return {
        "timesteps": grid,
        "mean": scores.mean(axis=1),
        "std_error": standard_errors,
        "last_evals": scores[-1],
        "std_error_last_eval": standard_errors[-1],
        "mean_per_eval": scores,
    }


def get_methods(results: Results) -> list[str]:
    return list(dict.fromkeys(method for summaries in results.values() for method in summaries))


def tabulate_results(results: Results, *, use_median: bool = False) -> tuple[list[str], list[list[str]]]:
    """Return the headers and rows of a table of the last evaluations."""
    methods = get_methods(results)
    rows = [
        [env, *(_format_cell(summaries[method], use_median) if method in summaries else "-" for method in methods)]
        for env, summaries in results.items()
    ]
    return ["Environments", *methods], rows


def _format_cell(summary: Summary, use_median: bool) -> str:
    scores = summary["last_evals"]
    value_format = ".0f" if np.abs(scores).max() >= 100 else ".3g"
    if use_median or len(scores) == 1:
        return format(np.median(scores), value_format)
    return f"{scores.mean():{value_format}} +/- {summary['std_error_last_eval']:{value_format}}"


def print_results(results: Results, *, use_median: bool = False) -> None:
    print(format_markdown_table(*tabulate_results(results, use_median=use_median)))


def save_results(results: Results, path: Path) -> None:
    headers, rows = tabulate_results(results)
    write_atomically(path, pickle.dumps({**results, "results_table": {"headers": headers, "value_matrix": rows}}))


def load_results(path: Path) -> Results:
    with report_damaged_file(path):
        results = pickle.loads(path.read_bytes())
        del results["results_table"]
        for summary in (summary for summaries in results.values() for summary in summaries.values()):
            # The Zoo's own script averages last_evals over the runs if each evaluation has one episode.
            scores = summary["mean_per_eval"][-1]
            summary.update(last_evals=scores, std_error_last_eval=scores.std() / np.sqrt(len(scores)))
    return results
