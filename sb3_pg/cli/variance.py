"""``sb3-pg variance``."""

import argparse
import io
from pathlib import Path

from sb3_pg.cli.arguments import add_count_argument, create_parser
from sb3_pg.cli.startup import import_libraries
from sb3_pg.utils.files import write_atomically


def main(argv: list[str]) -> None:
    args = _create_parser().parse_args(argv)
    if args.vec_normalize and not args.agent:
        raise ValueError("--vec-normalize needs the --agent whose statistics it holds.")
    args.out.mkdir(parents=True, exist_ok=True)  # fail now, not after the measurement

    import_libraries()
    from sb3_pg.analysis import measure_variance, plot_variance
    from sb3_pg.zoo.config.env_ids import import_packages
    from sb3_pg.zoo.config.parsing import parse_overrides
    from sb3_pg.zoo.playback.loading import create_untrained_model_and_env, load_model_and_env

    import_packages(args.gym_packages)
    env_kwargs, overrides = parse_overrides(args.env_kwargs), {} if args.gamma is None else {"gamma": args.gamma}
    if args.agent:
        model, env = load_model_and_env(args.agent, args.env, env_kwargs, args.vec_normalize, overrides)
    else:
        model, env = create_untrained_model_and_env(args.env, env_kwargs, args.seed, overrides)
    report = measure_variance(
        model,
        env,
        n_episodes=args.episodes,
        n_fit_episodes=args.fit_episodes,
        batch_episodes=args.batch_episodes,
        group_size=args.group_size,
        seed=args.seed,
        progress_bar=True,
    )
    print(report)
    image = io.BytesIO()
    title = f"Policy gradient estimators on {args.env}, {'saved agent' if args.agent else 'untrained policy'}"
    plot_variance(report, title).savefig(image, format="png")
    write_atomically(args.out / "variance.csv", report.to_csv().encode())
    write_atomically(args.out / "variance.png", image.getvalue())
    print(f"\nWrote {args.out / 'variance.csv'} and {args.out / 'variance.png'}")


def _create_parser() -> argparse.ArgumentParser:
    parser = create_parser(
        "sb3-pg variance",
        "Measure the variance of each policy gradient estimator, on the same episodes of one policy.",
        epilog="example: sb3-pg variance --env CartPole-v1 --out variance",
    )
    add = parser.add_argument
    add("--env", required=True, metavar="ID", help="a Gymnasium env")
    add("--out", type=Path, default=Path("variance"), metavar="DIR", help="for variance.csv and .png (%(default)s)")
    add("--agent", type=Path, metavar="PATH", help="a saved agent or its run directory (default: an untrained policy)")
    add("--vec-normalize", type=Path, metavar="FILE", help="the agent's statistics, if not in its run directory")
    add_count_argument(parser, "--episodes", help="episodes to measure (default: about 100,000 steps)")
    add_count_argument(parser, "--fit-episodes", help="other episodes, for fitting baselines (about 50,000 steps)")
    add_count_argument(parser, "--batch-episodes", help="episodes in one gradient estimate (8)")
    add_count_argument(parser, "--group-size", help="also measure groups that share a reset seed (the agent's)")
    add("--gamma", type=float, help="the discount (default: the agent's, or 0.99)")
    add("--env-kwargs", nargs="+", action="extend", default=[], metavar="KEY:VALUE", help="arguments of the env")
    add("--gym-packages", nargs="+", default=[], metavar="NAME", help="modules that register envs")
    add("--seed", type=int, default=0, help="for the untrained policy and the episodes (0)")
    return parser
