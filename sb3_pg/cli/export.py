"""``sb3-pg export``."""

import argparse
from pathlib import Path
from typing import Any

from sb3_pg.cli.arguments import add_count_argument, create_parser
from sb3_pg.cli.startup import import_libraries


def main(argv: list[str]) -> None:
    args = _create_parser().parse_args(argv)
    if not (args.agent or args.env):
        raise ValueError("Pass --env to export the agent of a run, or --agent to export a zip file.")
    if args.agent and (args.exp_id or args.load_best or args.load_checkpoint):
        raise ValueError("--exp-id, --load-best and --load-checkpoint select a run's agent; remove them or --agent.")
    if args.agent and args.agent.is_dir() and not args.env:
        raise ValueError(f"--agent {args.agent} is a directory. Pass its zip file, or add --env.")
    if args.out and args.out.suffix == ".zip":
        raise ValueError(f"--out {args.out} could overwrite a saved agent. Give it the suffix .onnx.")

    import_libraries()
    model_path, model = _load_model(args)
    output_path = model.export_onnx(args.out or model_path.with_name(f"{model_path.name.removesuffix('.zip')}.onnx"))
    print(f"Exported {model_path} to {output_path}")


def _load_model(args: argparse.Namespace) -> tuple[Path, Any]:
    """The agent's file, and the agent. With ``--env``, it has its run's env, on which old files rely for statistics."""
    from rl_zoo3.utils import EnvironmentName

    from sb3_pg.zoo.config.env_ids import import_packages
    from sb3_pg.zoo.playback.loading import load_model, load_model_and_env
    from sb3_pg.zoo.playback.steps import Playback

    import_packages(args.gym_packages)
    if not args.env:
        return args.agent, load_model(args.agent)
    env_name, path = EnvironmentName(args.env), args.agent
    if path is None:
        selection = args.exp_id, args.folder, args.algo, env_name, args.load_best, args.load_checkpoint
        path = Path(Playback(records_video=False).find_model_path(*selection, load_last_checkpoint=False)[1])
    elif path.is_dir():
        path /= f"{env_name}.zip"
    model, env = load_model_and_env(path, args.env, {}, None, {})
    model.n_envs = env.num_envs
    model.set_env(env)
    return path, model


def _create_parser() -> argparse.ArgumentParser:
    parser = create_parser(
        "sb3-pg export",
        "Export a trained agent to ONNX. The file takes raw observations and returns deterministic, legal actions.",
        epilog="examples:\n  sb3-pg export --algo reinforce --env CartPole-v1\n  sb3-pg export --agent agent.zip",
    )
    add = parser.add_argument
    add("--algo", choices=("reinforce", "actor_critic"), default="reinforce", help="the run's algorithm (%(default)s)")
    add("--env", metavar="ID", help="the run's Gymnasium env")
    add("-f", "--folder", default="logs", metavar="DIR", help="the log directory (%(default)s)")
    add("--exp-id", type=int, default=0, metavar="N", help="which run (default: the latest that has saved an agent)")
    add("--load-best", action="store_true", help="its best agent instead of its last")
    add_count_argument(parser, "--load-checkpoint", help="its checkpoint from step N")
    add("--agent", type=Path, metavar="PATH", help="a saved agent, in place of a run's")
    add("-o", "--out", type=Path, metavar="FILE", help="the ONNX file (default: beside the agent's zip)")
    add("--gym-packages", nargs="+", default=[], metavar="NAME", help="modules that register envs")
    return parser
