"""Scores aggregated over runs and envs, with stratified bootstrap intervals, as the rliable package draws them."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy import stats

from sb3_pg.utils.tables import format_markdown_table
from sb3_pg.zoo.plotting.results import Results, get_methods

type Statistic = Callable[..., np.ndarray]  # of one array for each env, with the runs along ``axis``


def _compute_iqm(*samples: np.ndarray, axis: int) -> np.ndarray:
    return stats.trim_mean(np.concatenate(samples, axis), 0.25, axis)


def _reduce_env_means(reduce: Statistic, *samples: np.ndarray, axis: int) -> np.ndarray:
    return reduce([sample.mean(axis) for sample in samples], axis=0)


def _compute_improvement_probability(*samples: np.ndarray, axis: int) -> np.ndarray:
    """``samples`` alternate between two methods. Ties count as one half."""
    return np.mean(
        [
            stats.mannwhitneyu(x, y, axis=axis, method="asymptotic").statistic / (x.shape[axis] * y.shape[axis])
            for x, y in itertools.batched(samples, 2, strict=True)
        ],
        axis=0,
    )


_STATISTICS: dict[str, Statistic] = {
    "Median": partial(_reduce_env_means, np.median),
    "Interquartile mean": _compute_iqm,
    "Mean": partial(_reduce_env_means, np.mean),
}


class AggregatePlots:
    """With several envs, each env's scores are scaled so that its worst last evaluation is 0 and its best is 1."""

    def __init__(self, results: Results, confidence_level: float) -> None:
        self._confidence_level = confidence_level
        self._score_label = "Score" if len(results) == 1 else "Normalized score"
        #: For each method, one array of (evaluations, runs) for each env.
        self._scores: dict[str, list[np.ndarray]] = {method: [] for method in get_methods(results)}
        for env, summaries in results.items():
            last_scores = np.concatenate([summary["last_evals"] for summary in summaries.values()])
            offset, scale = (0, 1) if len(results) == 1 else (last_scores.min(), np.ptp(last_scores) or 1)
            for method, scores in self._scores.items():
                if (run_count := len(summaries[method]["last_evals"]) if method in summaries else 0) < 2:
                    raise ValueError(f"--rliable needs at least 2 runs of {method} on {env}; got {run_count}.")
                scores.append((summaries[method]["mean_per_eval"] - offset) / scale)
        self._last_scores = {method: [array[-1] for array in arrays] for method, arrays in self._scores.items()}

    def _estimate_interval(self, statistic: Statistic, samples: Sequence[np.ndarray]) -> np.ndarray:
        """Return the estimate and its lower and upper bounds. SciPy resamples each env's runs separately."""
        result = stats.bootstrap(
            samples,
            statistic,
            axis=-1,
            n_resamples=2000,
            confidence_level=self._confidence_level,
            method="percentile",
            rng=0,
        )
        return np.array([statistic(*samples, axis=-1), *result.confidence_interval])

    def plot_statistics(self) -> Figure:
        """Draw the aggregates of the last evaluation, and print them."""
        figure_size = (11, 1.4 + 0.45 * len(self._scores))
        figure, panels = pyplot.subplots(1, len(_STATISTICS), figsize=figure_size, sharey=True, layout="constrained")
        rows = [[method] for method in self._scores]
        for axes, (name, statistic) in zip(panels, _STATISTICS.items(), strict=True):
            intervals = {method: self._estimate_interval(statistic, x) for method, x in self._last_scores.items()}
            _draw_intervals(axes, intervals)
            axes.set_title(name)
            for row, interval in zip(rows, intervals.values(), strict=True):
                row.append("{:.4g} ({:.4g} to {:.4g})".format(*interval))
        figure.supxlabel(f"{self._score_label}, with {self._confidence_level:.0%} bootstrap intervals", size="medium")
        print(format_markdown_table(["Method", *_STATISTICS], rows))
        return figure

    def plot_performance_profiles(self) -> Figure:
        all_scores = np.concatenate([scores for samples in self._last_scores.values() for scores in samples])
        thresholds = np.linspace(all_scores.min(), all_scores.max(), 100)
        curves = {}
        for method, samples in self._last_scores.items():
            indicators = [1.0 * (scores >= thresholds[:, None]) for scores in samples]
            curves[method] = thresholds, self._estimate_interval(_STATISTICS["Mean"], indicators)
        return _plot_bands(curves, f"{self._score_label} τ", "Fraction of runs that score at least τ")

    def plot_improvement_probabilities(self) -> Figure:
        intervals = {}
        for (first, x), (second, y) in itertools.combinations(self._last_scores.items(), 2):
            samples = [sample for pair in zip(x, y, strict=True) for sample in pair]
            intervals[f"{first} > {second}"] = self._estimate_interval(_compute_improvement_probability, samples)
        figure, axes = pyplot.subplots(figsize=(8, 1.4 + 0.45 * len(intervals)), layout="constrained")
        _draw_intervals(axes, intervals)
        axes.set(xlabel="Probability of improvement", xlim=(-0.02, 1.02))
        return figure

    def plot_sample_efficiency(self) -> Figure:
        curves = {}
        for method, arrays in self._scores.items():
            count = min(map(len, arrays))
            indices = np.unique(np.linspace(0, count - 1, 25).astype(int))
            curves[method] = indices + 1, self._estimate_interval(_compute_iqm, [array[indices] for array in arrays])
        return _plot_bands(curves, "Number of evaluations", f"{self._score_label} (interquartile mean)")


def _draw_intervals(axes: Axes, intervals: dict[str, np.ndarray]) -> None:
    for index, (estimate, low, high) in enumerate(intervals.values()):
        axes.barh(index, high - low, 0.6, low, color=f"C{index}", alpha=0.7)
        axes.vlines(estimate, index - 0.3, index + 0.3, color="black")
    axes.use_sticky_edges = False
    axes.set_yticks(range(len(intervals)), list(intervals))
    axes.set_ylim(len(intervals) - 0.5, -0.5)


def _plot_bands(curves: dict[str, tuple[np.ndarray, np.ndarray]], x_label: str, y_label: str) -> Figure:
    figure, axes = pyplot.subplots(layout="constrained")
    lines = []
    for x, (estimate, low, high) in curves.values():
        lines += axes.plot(x, estimate)
        axes.fill_between(x, low, high, color=lines[-1].get_color(), alpha=0.2, lw=0)
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.legend(lines, list(curves))
    return figure
