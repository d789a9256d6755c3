"""Plotting a VarianceReport as a 16:9 figure."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.lines import Line2D

from sb3_pg.analysis.methods import Objective
from sb3_pg.analysis.report import Measurement, VarianceReport

_FONT_SIZE = 14
_STYLES = {  # from Okabe and Ito's palette, which is color-blind safe
    Objective.DISCOUNTED: ("#D55E00", "discounted return"),
    Objective.UNDISCOUNTED: ("#009E73", "undiscounted return"),
    Objective.SURROGATE: ("#0072B2", r"surrogate (no $\gamma^t$)"),
}


def plot_variance(report: VarianceReport, title: str = "Policy gradient estimators") -> Figure:
    """Each estimator's relative variance, its cosine and, if known, its bias. Save it with ``savefig``."""
    panels = {
        "relative_variance": "Variance, relative to\nplain REINFORCE",
        "cosine": f"Cosine with the target\n(batch of {report.batch_episodes} episodes)",
    }
    if report.is_exact:
        panels["bias"] = "Bias, relative to\nthe target's length"
    rows = list(report.measurements.values())
    figure = Figure(figsize=(12.8, 7.2), dpi=125, layout=ConstrainedLayoutEngine(w_pad=0.2, h_pad=0.08))
    all_axes = figure.subplots(1, len(panels), sharey=True, width_ratios=[3, 2, 2][: len(panels)])
    for axes, (metric_name, label) in zip(all_axes, panels.items(), strict=True):
        _draw_panel(axes, rows, metric_name)
        axes.set_xlabel(label, fontsize=_FONT_SIZE)
    variance_axes = all_axes[0]
    variance_axes.set_yticks(range(len(rows)), [row.label.replace("γ^t", r"$\gamma^t$") for row in rows])
    variance_axes.set_ylim(len(rows) - 0.5, -0.5)
    _label_ratios(variance_axes, rows)
    details = f"{report.n_episodes} episodes, mean return {report.mean_return:.4g}, γ = {report.gamma:g}, 95% intervals"
    figure.suptitle(f"{title}\n{details}", fontsize=_FONT_SIZE + 3, parse_math=False)
    figure.legend(
        handles=_create_legend_handles(rows),
        loc="outside lower center",
        ncols=4,
        frameon=False,
        fontsize=_FONT_SIZE - 2,
    )
    return figure


def _draw_panel(axes: Axes, rows: list[Measurement], metric_name: str) -> None:
    for row_index, row in enumerate(rows):
        (value, low, high), color = getattr(row, metric_name), _STYLES[row.objective][0]
        if metric_name == "relative_variance" and not value > 0:  # undefined on a log scale
            value = low = high = np.nan
        if high == np.inf:
            axes.axhline(row_index, color=color, linewidth=2.5)
        else:
            axes.plot([low, high], [row_index, row_index], color=color, linewidth=2.5)
        axes.plot(value, row_index, "o", color=color, ms=10, mew=2, mfc=color if row.is_unbiased else "white")
        if row_index % 2 == 0:
            axes.axhspan(row_index - 0.5, row_index + 0.5, color="0.955", linewidth=0, zorder=0)
    axes.axvline(1 if metric_name == "relative_variance" else 0, color="0.4", linewidth=1, zorder=1)
    axes.locator_params(axis="x", nbins=4)
    axes.tick_params(labelsize=_FONT_SIZE, left=False)
    axes.spines[["top", "right", "left"]].set_visible(False)


def _label_ratios(axes: Axes, rows: list[Measurement]) -> None:
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter("")
    for row_index, row in enumerate(rows[1:], start=1):
        text = _format_ratio(row.relative_variance.value)
        axes.text(1.02, row_index, text, transform=axes.get_yaxis_transform(), va="center", size=_FONT_SIZE)


def _format_ratio(ratio: float) -> str:
    if not 0 < ratio < np.inf:
        return "no variance" if ratio == 0 else ""
    factor = float(f"{max(ratio, 1 / ratio):.2g}")
    number = f"{factor:,.{int(factor < 10)}f}" if factor < 1e6 else f"$10^{{{np.log10(factor):.0f}}}$"
    return "same" if factor == 1 else f"{number}× {'lower' if ratio < 1 else 'higher'}"


def _create_legend_handles(rows: list[Measurement]) -> list[Line2D]:
    plotted_objectives = {row.objective for row in rows}
    entries = [(color, color, f"target: {text}") for key, (color, text) in _STYLES.items() if key in plotted_objectives]
    if not all(row.is_unbiased for row in rows):
        entries.append(("0.3", "white", "may be biased"))
    return [
        Line2D([], [], ls="", marker="o", ms=10, mew=2, mec=edge_color, mfc=face_color, label=text)
        for edge_color, face_color, text in entries
    ]
