"""Scaling and writing the plots of studies and comparisons."""

import io
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator, SymmetricalLogLocator

from sb3_pg.utils.files import write_atomically

_MIN_LOG_SCALE_RATIO = 20


def compress_negative_returns(axes: Axes) -> None:
    """Use a logarithmic y-axis if the plotted returns are all negative, and their magnitudes differ widely.

    Costs shrink towards 0, so a linear axis would hide the differences between the best policies.
    """
    lowest, highest = axes.dataLim.intervaly
    if lowest < _MIN_LOG_SCALE_RATIO * highest < 0:
        threshold, multiples = -highest / 100, [1] if lowest < 1000 * highest else [1, 2, 5]
        axes.set_yscale("symlog", linthresh=threshold)
        axes.yaxis.set_major_locator(SymmetricalLogLocator(subs=multiples, linthresh=threshold, base=10))
        axes.yaxis.set_minor_locator(NullLocator())
        axes.yaxis.set_major_formatter("{x:,.10g}")
        axes.set_ylim(1.3 * lowest, highest / 1.3)


def save_figure(figure: Figure, path: Path) -> None:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=130)
    write_atomically(path, image.getvalue())
