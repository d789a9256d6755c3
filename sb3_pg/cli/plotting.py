"""What the plot commands share: their style, and showing or saving their figures."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


def add_save_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--save", type=Path, metavar="IMAGE", help="write the figures to files instead of showing them")


def add_result_plot_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags that ``all_plots`` and ``plot_from_file`` have in common."""
    add_save_argument(parser)
    parser.add_argument("--all-flags", action="help", help="the same as --help")
    parser.add_argument("--no-million", action="store_true", help="label timesteps without a prefix such as k or M")


@contextmanager
def present_figures(path: Path | None, *, display: bool = True, style: dict[str, Any] | None = None) -> Iterator[None]:
    """Save the figures that the block draws to ``path``, numbered from the second on, or else show them."""
    from matplotlib import pyplot

    try:
        # Labels and directory names may contain "$".
        with pyplot.rc_context({"text.parse_math": False} | (style or {})):  # type: ignore[arg-type]
            yield
            figures = list(map(pyplot.figure, pyplot.get_fignums()))
            if path is not None:
                path.parent.mkdir(parents=True, exist_ok=True)
                for number, figure in enumerate(figures, start=1):
                    figure_path = path.with_stem(f"{path.stem}_{number}") if number > 1 else path
                    figure.savefig(figure_path)
                    print(f"Saved {figure_path}")
            elif figures[0].canvas.required_interactive_framework is None:
                print("There is no display. Add --save plot.png to get the figures as files.")
            elif display:
                pyplot.show()
    finally:
        pyplot.close("all")
