"""``sb3-pg plot_train``."""

from sb3_pg.cli.arguments import create_script_parser, parse_script_arguments
from sb3_pg.cli.plotting import add_save_argument, present_figures
from sb3_pg.cli.startup import import_libraries

ZOO_FLAGS = """\
  -a NAME        the algorithm
  -e ID ...      the envs
  -f DIR         the log directory (default: logs)
  -x AXIS        steps (the default), episodes or time
  -y AXIS        reward (the default), length or success
  -w N           episodes in the rolling mean (default: 100)
"""


def main(argv: list[str]) -> None:
    parser = create_script_parser("plot_train", "-a reinforce -e CartPole-v1 --save returns.png", ZOO_FLAGS)
    add_save_argument(parser)
    args, zoo_arguments = parse_script_arguments(parser, argv)

    import_libraries()
    from matplotlib import pyplot

    from sb3_pg.zoo.patches import run_plot_train_script

    with present_figures(args.save):
        run_plot_train_script(["-f", "logs", *zoo_arguments])
        if not pyplot.gca().has_data():
            raise ValueError("There is nothing to plot: no matching run has as many episodes as the window -w.")
