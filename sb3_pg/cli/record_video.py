"""``sb3-pg record_video``."""

from sb3_pg.cli.arguments import (
    PLAYBACK_DEFAULTS,
    PLAYBACK_FLAGS,
    create_script_parser,
    parse_script_arguments,
    split_gym_packages,
)
from sb3_pg.cli.startup import import_libraries

ZOO_FLAGS = f"{PLAYBACK_FLAGS}  -o DIR                 the output directory (default: videos, in the run directory)\n"


def main(argv: list[str]) -> None:
    packages, argv = split_gym_packages(argv)  # the Zoo's script lacks this flag
    parser = create_script_parser("record_video", "--algo reinforce --env CartPole-v1 -n 500", ZOO_FLAGS)
    _, zoo_arguments = parse_script_arguments(parser, argv)

    import_libraries()
    from sb3_pg.zoo.config.env_ids import import_packages
    from sb3_pg.zoo.patches import run_record_video_script

    import_packages(packages)
    run_record_video_script([*PLAYBACK_DEFAULTS, *zoo_arguments])
