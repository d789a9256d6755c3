"""The report of a study: a summary, the best configuration, a table of trials and two plots."""

from collections import Counter
from pathlib import Path

import numpy as np
import optuna
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from optuna.trial import FrozenTrial, TrialState

from sb3_pg.utils.files import write_atomically
from sb3_pg.zoo.config.serialization import format_config_as_yaml
from sb3_pg.zoo.figures import compress_negative_returns, save_figure
from sb3_pg.zoo.tuning.importance import compute_importances
from sb3_pg.zoo.tuning.trials import UNTUNED_ATTRIBUTE, find_best_trial


def write_report(study: optuna.Study, env_id: str, output_directory: Path, include_plots: bool) -> None:
    """Print the summary and write the files."""
    trials = study.get_trials(deepcopy=False)
    state_counts = Counter(trial.state.name.lower() for trial in trials)
    print(
        f"\nStudy {study.study_name}: "
        + (", ".join(f"{n} {state}" for state, n in state_counts.items()) or "no trials")
    )
    if trials:
        table = study.trials_dataframe().filter(regex="^(?!system_attrs|user_attrs_(task_id|ticket))")
        write_atomically(output_directory / "trials.csv", table.to_csv(index=False).encode())
    if (best_trial := find_best_trial(study)) is None:
        print("No trial is complete, so there is no best one.")
        return

    seeds, scores = best_trial.user_attrs["seeds"], best_trial.user_attrs["scores"]
    text = f"# Trial {best_trial.number} scored {best_trial.value!r}: {scores} on the seeds {seeds}.\n"
    text += format_config_as_yaml(env_id, best_trial.user_attrs["entry"])
    write_atomically(output_directory / "best.yml", text.encode())
    if UNTUNED_ATTRIBUTE in best_trial.user_attrs:
        print("No trial was better than the starting configuration.")
    print(f"{text}\nSaved as {output_directory / 'best.yml'}")
    if include_plots:
        save_figure(_plot_history(trials, env_id), output_directory / "history.png")
        # Pruned trials count at their last score: without them, the worst choices would seem harmless.
        scored_trials = [trial for trial in trials if trial.value is not None and trial.params]
        if len({trial.value for trial in scored_trials}) > 1:
            save_figure(
                _plot_importance(scored_trials, study.user_attrs.get("fixed", [])), output_directory / "importance.png"
            )
        else:
            print("There is no importance plot until two trials have different scores.")


def _plot_history(trials: list[FrozenTrial], env_id: str) -> Figure:
    figure = Figure((7, 4), layout="constrained")
    axes = figure.subplots()
    for state, label, marker, color in (
        (TrialState.PRUNED, "pruned, at its last score", "x", "0.6"),
        (TrialState.COMPLETE, "complete", "o", "C0"),
    ):
        points = np.array([(t.number, t.value) for t in trials if t.state == state and t.value is not None])
        if len(points):
            axes.plot(*points.T, marker, color=color, label=label)
    running_maximum = np.maximum.accumulate(points[:, 1])
    axes.step(
        [*points[:, 0], trials[-1].number],
        [*running_maximum, running_maximum[-1]],
        "C1",
        where="post",
        label="best so far",
    )
    for trial in trials:
        if UNTUNED_ATTRIBUTE in trial.user_attrs and trial.value is not None:
            axes.axhline(trial.value, color="C2", linestyle=":", label="untuned")
    compress_negative_returns(axes)
    axes.set(xlabel="Trial", ylabel="Mean evaluation return")
    axes.set_title(env_id, parse_math=False)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    return figure


def _plot_importance(trials: list[FrozenTrial], fixed_names: list[str]) -> Figure:
    importances = compute_importances(trials)
    # The Zoo's own search spaces also sample what the user has fixed, to no effect.
    names = [name for name in importances if name.removeprefix("one_minus_").removesuffix("_pow") not in fixed_names]
    figure = Figure((7, 1.2 + 0.3 * len(names)), layout="constrained")
    axes = figure.subplots()
    axes.bar_label(axes.barh(names, [importances[name] for name in names]), fmt="%.2f", padding=3)
    axes.invert_yaxis()
    axes.set(xlabel="Share of the variance in scores (ε²)", title=f"Hyperparameter importance in {len(trials)} trials")
    axes.set_xlim(0, 1.1)  # fixed, so that negligible effects look negligible
    return figure
