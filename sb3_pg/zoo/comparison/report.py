"""The summary of a comparison's runs, as a DataFrame, a table and files."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy import stats

from sb3_pg.utils.files import report_damaged_file, write_atomically
from sb3_pg.utils.statistics import compute_t_quantile
from sb3_pg.utils.tables import format_markdown_table
from sb3_pg.zoo.comparison.curves import CurveSet, draw_curves
from sb3_pg.zoo.figures import save_figure

type Record = dict[str, Any]

CURVES_FILE_NAME = "curves.json"


def compute_confidence_interval(samples: Any) -> tuple[Any, Any]:
    """Return the mean over the first axis, and the half-width of its 95% Student's t interval (NaN for one sample)."""
    mean, n = np.mean(samples, axis=0), len(samples)
    return mean, compute_t_quantile(n) * stats.sem(samples, axis=0) if n > 1 else mean * np.nan


def summarize_records(groups: dict[tuple[str, str], list[Record]]) -> pd.DataFrame:
    """One row for each (env, method) and its runs."""
    return pd.DataFrame([{"env": env, "method": label} | _summarize_group(groups[env, label]) for env, label in groups])


def _summarize_group(records: list[Record]) -> Record:
    returns = [record["return"] for record in records]
    # Statistics of the successful seeds alone would be biased upwards.
    scores = np.full(len(returns), math.nan) if None in returns else np.array(returns)
    mean, margin = compute_confidence_interval(scores)
    is_reference = all(record["steps"] == 0 for record in records) and None not in returns
    return {
        "mean": mean,
        "margin": margin,
        "iqm": stats.trim_mean(scores, 0.25),
        "worst": scores.min(),
        "steps": np.mean([record["steps"] for record in records]),
        "seconds": np.mean([record["seconds"] for record in records]),
        "seeds": [record["seed"] for record in records],
        "returns": returns,
        "errors": {record["seed"]: record["error"] for record in records if record["error"] is not None},
        "curves": CurveSet([record["curve"] for record in records], float(mean) if is_reference else None),
    }


def get_curve_sets(results: pd.DataFrame) -> dict[tuple[str, str], CurveSet]:
    return {(row["env"], row["method"]): row["curves"] for row in results.to_dict("records")}


def write_report(results: pd.DataFrame, output_directory: Path) -> None:
    table = results.drop(columns=["errors", "curves"])
    rows = table.astype(object).where(table.notna(), None).to_dict("records")
    write_atomically(output_directory / "results.json", json.dumps(rows, indent=1).encode())
    write_atomically(output_directory / "results.md", format_results(results).encode())
    curve_sets = get_curve_sets(results)
    curve_rows = [{"env": env, "method": label} | vars(curves) for (env, label), curves in curve_sets.items()]
    write_atomically(output_directory / CURVES_FILE_NAME, json.dumps(curve_rows).encode())
    save_figure(draw_curves(Figure(), curve_sets), output_directory / "curves.png")


def load_curve_sets(output_directory: Path) -> dict[tuple[str, str], CurveSet]:
    with report_damaged_file(path := output_directory / CURVES_FILE_NAME):
        rows = json.loads(path.read_bytes())
        return {(row["env"], row["method"]): CurveSet(row["runs"], row["reference_return"]) for row in rows}


def format_results(results: pd.DataFrame) -> str:
    cells = []
    for row in results.to_dict("records"):
        if row["errors"]:
            statistics = [f"{len(row['errors'])} of {len(row['seeds'])} failed", "-", "-"]
        else:
            number_format = ".1f" if abs(row["mean"]) >= 10 else ".3f" if abs(row["mean"]) >= 0.1 else ".3g"
            mean, margin, iqm, worst = (format(row[key], number_format) for key in ("mean", "margin", "iqm", "worst"))
            statistics = [f"{mean} ± {margin}" if len(row["seeds"]) > 1 else mean, iqm, worst]
        costs = [str(len(row["seeds"])), f"{row['steps']:,.0f}", f"{row['seconds']:.1f} s"]
        cells.append([row["env"], row["method"], *statistics, *costs])
    headers = ["Env", "Method", "Return (95% interval)", "IQM", "Worst seed", "Seeds", "Steps", "Training time"]
    return format_markdown_table(headers, cells)
