"""Parsers and flags that several commands share."""

import argparse
from typing import Any

from sb3_pg.zoo.config.options import BACKENDS

AGENT_FLAGS = """\
  --algo NAME            reinforce (the default), actor_critic, or any of the Zoo's
  --env ID               the Gymnasium env (default: CartPole-v1)
  -f DIR                 the log directory (default: logs)
  --seed N               the random seed
  --env-kwargs K:V ...   arguments for the env
  --gym-packages M ...   modules that register your own envs
"""
PLAYBACK_FLAGS = f"""{AGENT_FLAGS}\
  -n N                   how many steps to play (default: 1000)
  --exp-id N             which run (default: the latest that has saved an agent)
  --load-best            its best agent instead of its last
  --load-checkpoint N    its checkpoint from step N
  --stochastic           sample actions
  --no-render            open no window
"""
PLAYBACK_DEFAULTS = ["--algo", "reinforce", "--folder", "logs"]


def create_parser(program: str, description: str, **kwargs: Any) -> argparse.ArgumentParser:
    """Create a parser that raises ``ArgumentError`` instead of exiting."""
    return argparse.ArgumentParser(
        program,
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        exit_on_error=False,
        **kwargs,
    )


def create_script_parser(command: str, example: str, zoo_flags: str) -> argparse.ArgumentParser:
    """Create the parser of a command that passes its unknown arguments to one of the Zoo's scripts.

    The Zoo builds its own parsers inside those scripts, after importing torch, which is too slow for ``--help``.
    """
    description = f"example: sb3-pg {command} {example}\n\nRL Zoo's most used flags:\n{zoo_flags}"
    parser = create_parser(f"sb3-pg {command}", description, usage="%(prog)s [FLAGS]", allow_abbrev=False)
    parser.add_argument("--all-flags", action="store_true", help="list all of RL Zoo's flags, which work here too")
    return parser


def parse_script_arguments(parser: argparse.ArgumentParser, argv: list[str]) -> tuple[argparse.Namespace, list[str]]:
    """Split ``argv`` into the plugin's parsed arguments and the Zoo's unparsed ones."""
    plugin_arguments, zoo_arguments = parser.parse_known_args(argv)
    return plugin_arguments, ["--help"] if vars(plugin_arguments).pop("all_flags") else zoo_arguments


def split_gym_packages(argv: list[str]) -> tuple[list[str], list[str]]:
    """Return the values of ``--gym-packages``, which the Zoo lets users abbreviate, and the other arguments."""
    parser = create_parser("sb3-pg", "", add_help=False)
    parser.add_argument("--gym-packages", nargs="+", default=[])
    args, other_arguments = parser.parse_known_args(argv)
    return args.gym_packages, other_arguments


def parse_positive_integer(text: str) -> int:
    """An argparse type for an integer of at least 1, which may be written as 1e5."""
    number = float(text)
    if not number.is_integer() or number < 1:
        raise argparse.ArgumentTypeError(f"must be an integer of at least 1; got {text}")
    return int(number)


def add_count_argument(parser: argparse.ArgumentParser, *flags: str, **kwargs: Any) -> None:
    parser.add_argument(*flags, type=parse_positive_integer, metavar="N", **kwargs)


def add_training_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags that ``train`` and ``compare`` have in common."""
    parser.add_argument("--vec-env", choices=BACKENDS, help="the training envs' back end (default: as configured)")
    parser.add_argument("--stochastic-eval", action="store_true", help="sample actions when evaluating")
    workers_help = "concurrent trials or runs, one thread each; in a single run, the processes of --vec-env workers"
    add_count_argument(parser, "--workers", default=1, help=workers_help)
    parser.add_argument("--ray", metavar="ADDRESS", help="run the workers on this Ray cluster ('auto': this node's)")
