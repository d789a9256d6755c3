"""``sb3-pg enjoy``."""

from sb3_pg.cli.arguments import PLAYBACK_DEFAULTS, PLAYBACK_FLAGS, create_script_parser, parse_script_arguments
from sb3_pg.cli.startup import import_libraries

ZOO_FLAGS = PLAYBACK_FLAGS


def main(argv: list[str]) -> None:
    parser = create_script_parser("enjoy", "--algo reinforce --env CartPole-v1", ZOO_FLAGS)
    _, zoo_arguments = parse_script_arguments(parser, argv)

    import_libraries()
    from sb3_pg.zoo.patches import run_enjoy_script

    run_enjoy_script([*PLAYBACK_DEFAULTS, *zoo_arguments])
