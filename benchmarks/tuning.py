"""Measures whether the winner of a study holds on new seeds, on the lost-sales inventory task.

    python benchmarks/tuning.py --out tuning

Each study's winner is retrained beside the sampled trial with the best first run, which scoring by one seed selects.
Costs are multiples of the base-stock policy's, on the same evaluation episodes.
"""

import argparse
import contextlib
import sys
from pathlib import Path

import numpy as np
from raw_unit_tasks import Inventory

from sb3_pg import Reinforce, compare_methods, tune_hyperparameters
from sb3_pg.utils.tables import format_markdown_table

TOTAL_TIMESTEPS, TRIAL_COUNT, STUDY_SEEDS, RETRAINING_SEED_COUNT = 10_000, 20, range(3), 8


def measure_cost_ratios(method: object, output_directory: Path) -> np.ndarray:
    """The method's cost on each retraining seed, divided by that of the base-stock policy."""
    methods = {"method": method, "base stock": lambda observation, env: env.select_reference_action(observation)}
    returns, reference_returns = compare_methods(
        Inventory,
        methods,
        total_timesteps=TOTAL_TIMESTEPS,
        seeds=RETRAINING_SEED_COUNT,
        output_directory=output_directory,
        progress_bar=False,
    )["returns"]
    return np.divide(returns, reference_returns)


def format_ratios(ratios: np.ndarray) -> str:
    return f"{ratios.mean():.2f} ({ratios.max():.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("tuning"), metavar="DIR", help="default: tuning")
    directory = parser.parse_args().out
    reference_return = compare_methods(
        Inventory, Inventory().select_reference_action, seeds=RETRAINING_SEED_COUNT, progress_bar=False
    )["mean"][0]
    print("Untuned:", format_ratios(measure_cost_ratios(Reinforce, directory)), flush=True)
    rows = []
    for seed in STUDY_SEEDS:
        with contextlib.redirect_stdout(sys.stderr):
            study = tune_hyperparameters(
                Inventory,
                total_timesteps=TOTAL_TIMESTEPS,
                max_total_trials=TRIAL_COUNT,
                seed=seed,
                study_name=f"inventory_{seed}",
                log_directory=directory,
            )
        sampled_trials = [trial for trial in study.trials if trial.params and "scores" in trial.user_attrs]
        luckiest_trial = max(sampled_trials, key=lambda trial: trial.user_attrs["scores"][0])
        row = [str(seed), str(sum(len(trial.user_attrs["seeds"]) for trial in study.trials))]
        for trial, score in (
            (study.best_trial, study.best_value),
            (luckiest_trial, luckiest_trial.user_attrs["scores"][0]),
        ):
            ratios = measure_cost_ratios(trial.user_attrs["entry"], directory)
            row += [f"{score / reference_return:.2f}", format_ratios(ratios)]
        rows.append(row)
        print(row, file=sys.stderr, flush=True)
    headers = ["Study seed", "Runs", "Winner's score", "Winner, retrained", "Best first run", "That trial, retrained"]
    print(format_markdown_table(headers, rows))


if __name__ == "__main__":
    main()
