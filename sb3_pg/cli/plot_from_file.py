"""``sb3-pg plot_from_file``, with the flags of the Zoo's script."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from sb3_pg.cli.arguments import create_parser
from sb3_pg.cli.plotting import add_result_plot_arguments, present_figures

if TYPE_CHECKING:
    from sb3_pg.zoo.plotting.results import Results

_EXAMPLE = "sb3-pg plot_from_file -i results.pkl --save results.png"


def main(argv: list[str]) -> None:
    args = _create_parser().parse_args(argv)
    if args.input is None:
        raise ValueError(f"plot_from_file needs -i. For example: {_EXAMPLE}")

    from sb3_pg.zoo.plotting.aggregates import AggregatePlots
    from sb3_pg.zoo.plotting.results import get_methods, print_results
    from sb3_pg.zoo.plotting.scores import plot_final_scores, plot_learning_curves

    results = _select_results(args)
    print_results(results)
    style = {"figure.figsize": args.figsize, "font.size": args.fontsize, "text.usetex": args.latex}
    with present_figures(args.save, style=style):
        if not args.skip_timesteps:
            plot_learning_curves(results, args.legend_loc, use_prefixes=not args.no_million)
        if args.rliable or args.versus or args.iqm:
            plots = AggregatePlots(results, args.ci_size)
            plots.plot_statistics()
            plots.plot_performance_profiles()
            if args.versus and len(get_methods(results)) > 1:
                plots.plot_improvement_probabilities()
            if args.iqm:
                plots.plot_sample_efficiency()
        bar_chart = plot_final_scores(results, args.legend_loc, as_boxes=False)
        if args.output is not None:
            bar_chart.savefig(args.output, format=args.format or args.output.suffix[1:] or "svg")
        if args.boxplot:
            plot_final_scores(results, args.legend_loc, as_boxes=True)


def _select_results(args: argparse.Namespace) -> Results:
    """Load and merge the files, filter their envs and methods, and apply the labels."""
    from sb3_pg.zoo.plotting.results import get_methods, load_results

    results: Results = {}
    for name in [args.input, *args.merge]:
        for env, summaries in load_results(Path(f"{name.removesuffix('.pkl')}.pkl")).items():
            if env not in args.skip_envs and env in (args.keep_envs or [env]):
                results.setdefault(env, {}).update(summaries)
    all_methods = get_methods(results)
    methods = [name for name in all_methods if name not in args.skip_keys and name in (args.keep_keys or [name])]
    if not methods:
        raise ValueError(f"There is nothing to plot. The selected envs {list(results)} have the keys {all_methods}.")
    labels = args.labels or methods
    if len(set(labels)) != len(methods):
        raise ValueError(f"-l needs a different label for each of the keys {methods}; got {labels}.")
    return {
        env: {label: summaries[method] for method, label in zip(methods, labels, strict=True) if method in summaries}
        for env, summaries in results.items()
        if summaries.keys() & set(methods)
    }


def _create_parser() -> argparse.ArgumentParser:
    parser = create_parser("sb3-pg plot_from_file", f"Plot what all_plots saved.\n\nexample: {_EXAMPLE}")
    add = parser.add_argument
    add("-i", "--input", metavar="FILE", help="what all_plots saved")
    add("--merge", nargs="+", default=[], metavar="FILE", help="more such files")
    add("-l", "--labels", nargs="+", metavar="LABEL", help="a label for each method")
    add("-skip", "--skip-envs", nargs="+", default=[], metavar="ID", help="envs to leave out")
    add("--keep-envs", nargs="+", default=[], metavar="ID", help="the only envs to plot")
    add("--skip-keys", nargs="+", default=[], metavar="KEY", help="methods to leave out")
    add("--keep-keys", nargs="+", default=[], metavar="KEY", help="the only methods to plot")
    add("--skip-timesteps", action="store_true", help="draw no learning curves")
    add("-b", "--boxplot", action="store_true", help="also draw a box plot")
    add("-r", "--rliable", action="store_true", help="also draw interquartile means and performance profiles")
    add("-vs", "--versus", action="store_true", help="as -r, and the probability of improvement")
    add("-iqm", "--iqm", action="store_true", help="as -r, and the interquartile mean during training")
    add("-ci", "--ci-size", type=float, default=0.95, metavar="LEVEL", help="the confidence level of -r (0.95)")
    add("-o", "--output", type=Path, metavar="IMAGE", help="save the bar chart")
    add("--format", help="the format of -o (default: that of its extension, or svg)")
    add("-loc", "--legend-loc", default="best", metavar="NAME", help="the legend's location")
    add("--figsize", nargs=2, type=float, default=[6.4, 4.8], metavar="INCHES", help="width and height")
    add("--fontsize", type=int, default=11, metavar="POINTS", help="default: 11")
    add("-latex", "--latex", action="store_true", help="render text with LaTeX")
    add_result_plot_arguments(parser)
    return parser
