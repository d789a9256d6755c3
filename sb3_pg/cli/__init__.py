"""The ``sb3-pg`` command. Each subcommand is a module whose ``main(argv)`` imports torch after parsing."""

import argparse
import importlib
import os
import signal
import sys

from sb3_pg.cli.arguments import create_parser
from sb3_pg.zoo.config.passwords import redact_password, redact_passwords
from sb3_pg.zoo.signals import TerminationRequest

COMMANDS = {
    "train": "train an agent, or tune its hyperparameters with -optimize",
    "enjoy": "watch a trained agent",
    "record_video": "record a video of a trained agent",
    "export": "export a trained agent to ONNX",
    "compare": "run several methods over several seeds",
    "variance": "measure the variance of each gradient estimator",
    "plot_train": "plot the returns of training episodes",
    "all_plots": "plot and tabulate the evaluations of many runs",
    "plot_from_file": "plot what all_plots saved",
}

# SB3 and the Zoo check many of their arguments with assert.
USAGE_ERRORS = (argparse.ArgumentError, ValueError, OSError, ImportError, AssertionError)


def main(argv: list[str] | None = None) -> None:
    parser = create_parser(
        "sb3-pg",
        "REINFORCE and an actor-critic for Stable-Baselines3.\n\ncommands:\n"
        + "".join(f"  {name:16}{summary}\n" for name, summary in COMMANDS.items()),
        usage="sb3-pg [--traceback] COMMAND ...",
        epilog="example: sb3-pg train --algo reinforce --env CartPole-v1\n`sb3-pg COMMAND --help` lists its flags.",
    )
    parser.add_argument("--traceback", action="store_true", help="show the traceback of an error")
    parser.add_argument("command", choices=COMMANDS, help=argparse.SUPPRESS)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # for the user's envs and classes; last, so that it shadows no installed package
    argv = sys.argv[1:] if argv is None else argv
    args = argparse.Namespace(traceback=False)
    try:
        parser.parse_args(argv or ["--help"], args)
        importlib.import_module(f"{__name__}.{args.command}").main(args.arguments)
    except USAGE_ERRORS as error:
        if args.traceback:
            raise
        message = str(error) or f"{error!r}; `sb3-pg --traceback {args.command} ...` shows the traceback."
        for argument in argv:  # a password can contain spaces
            message = message.replace(argument, redact_password(argument))
        print("sb3-pg: error:", redact_passwords(message.split()), file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt as interrupt:
        sys.exit(128 + (interrupt.signal_number if isinstance(interrupt, TerminationRequest) else signal.SIGINT))
