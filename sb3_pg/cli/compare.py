"""``sb3-pg compare``."""

from pathlib import Path
from typing import Any

from sb3_pg.cli.arguments import add_count_argument, add_training_arguments, create_parser
from sb3_pg.cli.startup import import_libraries
from sb3_pg.zoo.signals import raise_on_termination

_DESCRIPTION = """\
Train several methods on several seeds. Writes learning curves and a table, and resumes where it stopped.

example: sb3-pg compare --env CartPole-v1 -n 5e4 --workers 2 \\
           -m total_return=reinforce returns:total baseline:none -m reinforce -m actor_critic -m dqn"""


def main(argv: list[str]) -> None:
    parser = create_parser("sb3-pg compare", _DESCRIPTION)
    parser.add_argument("--env", nargs="+", default=["CartPole-v1"], metavar="ID", help="default: CartPole-v1")
    parser.add_argument(
        "-m",
        "--method",
        nargs="+",
        action="append",
        metavar=("[LABEL=]ALGO", "KEY:VALUE"),
        help="an algorithm and its overrides, once for each method (default: reinforce and actor_critic); "
        "conf_file:FILE replaces its default hyperparameters; ALGO may also be MODULE.CLASS, or a MODULE.FUNCTION "
        "from an observation to an action, as a reference",
    )
    add_count_argument(parser, "-n", "--n-timesteps", help="the budget (default: as configured)")
    add_count_argument(parser, "--seeds", default=5, help="how many seeds (default: 5)")
    parser.add_argument("--first-seed", type=int, default=0, metavar="N", help="default: 0")
    add_count_argument(parser, "--eval-episodes", default=20, help="for a final policy (default: 20)")
    parser.add_argument("--out", type=Path, default=Path("logs/compare"), metavar="DIR", help="default: logs/compare")
    add_training_arguments(parser)
    parser.add_argument("--device", default="auto", help="the torch device")
    parser.add_argument("--gym-packages", nargs="+", default=[], metavar="NAME", help="modules that register envs")
    args = parser.parse_args(argv)

    import_libraries()
    from sb3_pg.utils.validation import check_integer
    from sb3_pg.zoo.comparison.report import format_results
    from sb3_pg.zoo.comparison.runner import compare_methods, index_by_label
    from sb3_pg.zoo.config.env_ids import import_packages

    check_integer("--first-seed", args.first_seed, minimum=0)
    import_packages(args.gym_packages)
    with raise_on_termination():
        results = compare_methods(
            list(dict.fromkeys(args.env)),
            index_by_label("methods", map(_parse_method, args.method or [["reinforce"], ["actor_critic"]])),
            total_timesteps=args.n_timesteps,
            seeds=range(args.first_seed, args.first_seed + args.seeds),
            hyperparameters={"vec_env": args.vec_env} if args.vec_env else None,
            eval_episodes=args.eval_episodes,
            deterministic=not args.stochastic_eval,
            workers=args.workers,
            ray_address=args.ray,
            device=args.device,
            output_directory=args.out,
        )
    print(f"\n{format_results(results)}\nSaved results.md, results.json and curves.png in {args.out}")
    if failure_count := results.attrs["failure_count"]:
        raise SystemExit(f"sb3-pg: error: {failure_count} runs failed. Repeat the command to run them again.")


def _parse_method(arguments: list[str]) -> tuple[str, dict[str, Any]]:
    """Convert ``[LABEL=]ALGO KEY:VALUE ...`` to a label and a method."""
    from sb3_pg.zoo.config.parsing import parse_overrides

    name, *pairs = arguments
    label, _, algo = name.rpartition("=")
    return label or " ".join([algo, *pairs]), parse_overrides(pairs) | {"algo": algo}
