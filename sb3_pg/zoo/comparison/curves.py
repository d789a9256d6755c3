"""Drawing the learning curves of several methods, each over several seeds."""

import math
import textwrap
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

from sb3_pg.utils.episode_history import EpisodeHistory, average_segments
from sb3_pg.zoo.figures import compress_negative_returns

#: The keys ``steps`` and ``returns``, with one value for each point.
type Curve = dict[str, list[float]]

_SEGMENT_COUNT = 50
_MAX_LABEL_WIDTH = 48
_LINE_STYLES = ("-", "--", "-.")
_CHARACTER_WIDTH_INCHES, _LEGEND_HANDLE_INCHES = 0.09, 0.75


@dataclass(frozen=True)
class CurveSet:
    """The learning curves of one method on one env."""

    runs: list[Curve]
    #: The mean return of a method that is not trained.
    reference_return: float | None = None

    def __repr__(self) -> str:  # short, since it is a cell of a DataFrame
        return f"<{len(self.runs)} curves>" if self.reference_return is None else "<constant>"


def create_curve(history: EpisodeHistory) -> Curve:
    rows = average_segments(history, _SEGMENT_COUNT)
    return {"steps": [row[0] for row in rows], "returns": [row[1] for row in rows]}


def draw_curves(figure: Figure, curve_sets: dict[tuple[str, str], CurveSet]) -> Figure:
    """Draw a panel for each env and a line for each method, and size ``figure`` to fit them and the legend."""
    envs, labels = (list(dict.fromkeys(names)) for names in zip(*curve_sets, strict=True))
    column_count = min(len(envs), 3 if len(envs) != 4 else 2)
    row_count = math.ceil(len(envs) / column_count)
    figure.set_size_inches(3.5 + 4 * column_count, 0.8 + 3.4 * row_count)
    figure.set_layout_engine("constrained")
    reference_labels = {label for (_, label), curves in curve_sets.items() if curves.reference_return is not None}
    styles = {
        label: {"color": f"C{index}", "linestyle": ":" if label in reference_labels else _LINE_STYLES[index // 10 % 3]}
        for index, label in enumerate(labels)
    }
    has_bands = any(len(curves.runs) > 1 for curves in curve_sets.values())
    for index, env in enumerate(envs):
        axes = figure.add_subplot(row_count, column_count, index + 1, xlabel="Env steps")
        if index % column_count == 0:
            axes.set_ylabel("Training return" + " (mean ± standard error)" * has_bands)
        axes.set_title(textwrap.fill(env, _MAX_LABEL_WIDTH), parse_math=False)
        _draw_panel(axes, [(curve_sets[env, label], styles[label]) for label in labels if (env, label) in curve_sets])
    if any(labels):
        _add_legend(figure, styles)
    return figure


def _draw_panel(axes: Axes, methods: list[tuple[CurveSet, dict[str, Any]]]) -> None:
    for curves, style in methods:
        if curves.reference_return is not None:
            axes.axhline(curves.reference_return, linewidth=2, **style)
            continue
        steps, returns = _interpolate_curves(curves.runs)
        mean = returns.mean(axis=0)
        axes.plot(steps, mean, marker="o" if len(steps) == 1 else "", **style)
        if len(returns) > 1:  # unlike a t interval of a few seeds, this band stays within the range of their returns
            error = returns.std(axis=0, ddof=1) / math.sqrt(len(returns))
            opacity = min(0.2, 0.8 / len(methods))
            axes.fill_between(steps, mean - error, mean + error, color=style["color"], alpha=opacity, linewidth=0)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.set_xlim(left=0)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    compress_negative_returns(axes)


def _add_legend(figure: Figure, styles: dict[str, dict[str, Any]]) -> None:
    """Add a legend below the panels, in as many columns as fit, and make the figure taller by its height."""
    wrapped_labels = [textwrap.wrap(label, _MAX_LABEL_WIDTH) or [""] for label in styles]
    label_width = _CHARACTER_WIDTH_INCHES * max(len(line) for lines in wrapped_labels for line in lines)
    column_count = max(1, min(len(styles), int(figure.get_figwidth() / (label_width + _LEGEND_HANDLE_INCHES))))
    legend = figure.legend(
        [Line2D([], [], **style) for style in styles.values()],
        ["\n".join(lines) for lines in wrapped_labels],
        loc="outside lower center",
        ncols=column_count,
        frameon=False,
    )
    for text in legend.get_texts():
        text.set_parse_math(False)
    figure.set_figheight(figure.get_figheight() + legend.get_window_extent().height / figure.dpi)


def _interpolate_curves(curves: list[Curve]) -> tuple[np.ndarray, np.ndarray]:
    """Steps (points,) and returns (seeds, points), over the range of steps in which every seed has episodes."""
    first_step = max(min(curve["steps"], default=math.inf) for curve in curves)
    last_step = min(max(curve["steps"], default=-math.inf) for curve in curves)
    if first_step > last_step:
        return np.empty(0), np.empty((1, 0))
    steps = np.unique(curves[0]["steps"] if len(curves) == 1 else np.linspace(first_step, last_step, 100))
    return steps, np.array([np.interp(steps, curve["steps"], curve["returns"]) for curve in curves])
