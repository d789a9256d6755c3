"""``sb3-pg train``."""

import argparse

from sb3_pg.cli.arguments import (
    AGENT_FLAGS,
    add_count_argument,
    add_training_arguments,
    create_script_parser,
    parse_script_arguments,
    split_gym_packages,
)
from sb3_pg.cli.startup import import_libraries
from sb3_pg.zoo.config.options import AUTOMATIC_EVAL_FREQ, TrainOptions

ZOO_FLAGS = f"""{AGENT_FLAGS}\
  -n N                   the budget in env steps
  -params K:V ...        override hyperparameters, such as baseline:leave_one_out gamma:0.98
  --conf-file FILE       a hyperparameter file instead of the default one
  -i AGENT.zip           start a new run from this agent
  --eval-freq N          evaluate every N steps (default: 25000, at most 40 times; -1: never)
  --eval-episodes N      episodes in an evaluation (default: 5)
  --save-freq N          save a checkpoint every N steps
  -tb DIR                log to TensorBoard
  -optimize              tune hyperparameters with Optuna
  --n-trials N           how many trials to add (default: 500)
  --max-total-trials N   or how many the study should have in the end
  --pruner NAME          median (the default), halving or none
  --study-name NAME      the study to create, resume or replay
  --storage URL          its database (default: DIR/studies/studies.db)
  --trial-id N           train with the hyperparameters of this trial
"""


def main(argv: list[str]) -> None:
    parser = create_script_parser("train", "--algo reinforce --env CartPole-v1", ZOO_FLAGS)
    add_training_arguments(parser)
    parser.set_defaults(workers=None)
    add_count_argument(
        parser, "--trial-seeds", help="score a trial as the mean of N runs (default: 1, up to 5 if it leads)"
    )
    add_count_argument(parser, "-n", "--n-timesteps", default=-1, help=argparse.SUPPRESS)  # the Zoo rejects 1e5
    parser.add_argument("--env", default="CartPole-v1", help=argparse.SUPPRESS)
    parser.add_argument(
        "--resume", action="store_true", help="finish the interrupted run with these settings, or start it"
    )
    parser.add_argument(
        "--verbose",
        type=int,
        nargs="?",
        const=1,
        metavar="LEVEL",
        help="print SB3's tables instead of the progress bar (0: print neither)",
    )
    parser.add_argument("--seed", type=int, default=-1, help=argparse.SUPPRESS)
    parser.add_argument("--storage", help=argparse.SUPPRESS)
    plugin_arguments, zoo_arguments = parse_script_arguments(parser, argv)
    options = vars(plugin_arguments)
    env_id, timestep_count, seed = options.pop("env"), options.pop("n_timesteps"), options.pop("seed")
    verbosity = options.pop("verbose")

    import_libraries()
    from sb3_pg.zoo.config.env_ids import check_env_registered, import_packages
    from sb3_pg.zoo.patches import run_train_script

    import_packages(split_gym_packages(zoo_arguments)[0])
    check_env_registered(env_id)
    defaults = ["--algo=reinforce", f"--env={env_id}", f"--n-timesteps={timestep_count}", f"--seed={seed}"]
    defaults += [f"--verbose={verbosity or 0}", f"--eval-freq={AUTOMATIC_EVAL_FREQ}"]
    train_options = TrainOptions(**options, has_seed=seed >= 0, shows_progress=verbosity is None)
    run_train_script([*defaults, *zoo_arguments], train_options)
