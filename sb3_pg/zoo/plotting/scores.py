"""Plots of each env's evaluation scores."""

import pandas as pd
import seaborn
from matplotlib import pyplot
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from sb3_pg.zoo.plotting.results import Results, get_methods


def plot_learning_curves(results: Results, legend_location: str = "best", *, use_prefixes: bool) -> list[Figure]:
    """Draw one figure for each env, with a band of one standard error around each mean."""
    figures, methods = [], get_methods(results)
    for env, summaries in results.items():
        figure, axes = pyplot.subplots(layout="constrained")
        lines = []
        for method, summary in summaries.items():
            timesteps, mean, error = summary["timesteps"], summary["mean"], summary["std_error"]
            color = f"C{methods.index(method)}"
            lines += axes.plot(timesteps, mean, color=color, marker="o" if len(timesteps) == 1 else "")
            axes.fill_between(timesteps, mean - error, mean + error, color=color, alpha=0.2, lw=0)
        axes.set(title=env, xlabel="Timesteps", ylabel="Score (mean ± standard error)")
        axes.xaxis.set_major_formatter(EngFormatter(sep="") if use_prefixes else "{x:.0f}")
        axes.legend(lines, list(summaries), loc=legend_location)  # type: ignore[call-overload]
        figures.append(figure)
    return figures


def plot_final_scores(results: Results, legend_location: str, *, as_boxes: bool) -> Figure:
    rows = [
        (env, method, score)
        for env, summaries in results.items()
        for method, summary in summaries.items()
        for score in summary["last_evals"]
    ]
    table = pd.DataFrame(rows, columns=["Environment", "Method", "Score"])
    figure, axes = pyplot.subplots(layout="constrained")
    plot = seaborn.boxplot if as_boxes else seaborn.barplot
    plot(table, x="Environment", y="Score", hue="Method", ax=axes)
    axes.set_title("Last evaluation" if as_boxes else "Last evaluation (mean and 95% bootstrap interval)")
    seaborn.move_legend(axes, legend_location)
    return figure
