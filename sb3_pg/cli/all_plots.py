"""``sb3-pg all_plots``, with the flags and output file of the Zoo's script."""

import argparse
import math
from pathlib import Path

from sb3_pg.cli.arguments import add_count_argument, create_parser
from sb3_pg.cli.plotting import add_result_plot_arguments, present_figures

_EXAMPLE = "sb3-pg all_plots -a reinforce actor_critic -e CartPole-v1 -o results"


def main(argv: list[str]) -> None:
    args = _create_parser().parse_args(argv)
    for flag, value in (("-a", args.algos), ("-e", args.env)):
        if not value:
            raise ValueError(f"all_plots needs {flag}. For example: {_EXAMPLE}")
    labels = args.labels or args.exp_folders
    if len(set(labels)) != len(args.exp_folders):
        raise ValueError(f"-l needs a different label for each of the directories {args.exp_folders}; got {labels}.")

    from sb3_pg.zoo.plotting.results import Results, find_evaluation_logs, print_results, save_results, summarize_runs
    from sb3_pg.zoo.plotting.scores import plot_learning_curves

    results: Results = {}
    for env in args.env:
        for algo in args.algos:
            for directory, label in zip(args.exp_folders, labels, strict=True):
                paths = find_evaluation_logs(Path(directory, algo.lower()), env)
                if summary := summarize_runs(paths, args.key, args.min_timesteps, args.max_timesteps):
                    results.setdefault(env, {})[f"{algo.upper()}-{label}"] = summary
                    if args.print_n_trials:
                        print(f"{env}-{algo.upper()}-{label}: {len(summary['last_evals'])}")
        if env not in results:
            raise ValueError(f"No run of {' or '.join(args.algos)} on {env} in {args.exp_folders} has an evaluation.")
    print_results(results, use_median=args.median)
    if args.output is not None:
        save_results(results, path := Path(f"{args.output.removesuffix('.pkl')}.pkl"))
        print(f"Saved {path}")
    with present_figures(args.save, display=not args.no_display):
        plot_learning_curves(results, use_prefixes=not args.no_million)


def _create_parser() -> argparse.ArgumentParser:
    parser = create_parser(
        "sb3-pg all_plots", f"Plot and tabulate the evaluations of many runs.\n\nexample: {_EXAMPLE}"
    )
    add = parser.add_argument
    add("-a", "--algos", nargs="+", metavar="NAME", help="the algorithms")
    add("-e", "--env", nargs="+", metavar="ID", help="the envs")
    add("-f", "--exp-folders", nargs="+", default=["logs"], metavar="DIR", help="the log directories (default: logs)")
    add("-l", "--labels", nargs="+", metavar="LABEL", help="a label for each directory")
    add("-k", "--key", default="results", help="results (the returns, by default), ep_lengths or successes")
    add_count_argument(parser, "-max", "--max-timesteps", default=math.inf, help="ignore later evaluations")
    add("-min", "--min-timesteps", type=int, metavar="N", help="skip shorter runs (default: 80%% of the longest)")
    add("-o", "--output", metavar="NAME", help="save the results as NAME.pkl, for plot_from_file")
    add("-median", "--median", action="store_true", help="tabulate the median instead of the mean")
    add("-print", "--print-n-trials", action="store_true", help="print the number of runs in each result")
    add("--no-display", action="store_true", help="open no window")
    add_result_plot_arguments(parser)
    return parser
