"""``sb3-pg variance``."""

import csv
import subprocess
import sys

import pytest
from matplotlib.image import imread
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_pg import ActorCritic, cli
from sb3_pg.analysis import measure_variance
from sb3_pg.cli import variance

SMALL_SAMPLE_FLAGS = ["--episodes", "20", "--batch-episodes", "2", "--fit-episodes", "4"]


def run_variance(output_directory, *arguments):
    variance.main([*map(str, arguments), "--out", str(output_directory), *SMALL_SAMPLE_FLAGS])
    return {
        row["estimator"]: row for row in csv.DictReader((output_directory / "variance.csv").read_text().splitlines())
    }


def test_zero_reward_policy_produces_table_and_plot(tmp_path, capsys):
    rows = run_variance(
        tmp_path / "new" / "directory", "--env", "FrozenLake-v1", "--env-kwargs", "map_name:'8x8'", "--gamma", 0.9
    )
    assert float(rows["plain"]["variance"]) == 0
    assert rows["plain"]["bias"]
    printed = capsys.readouterr().out
    assert "gamma 0.9." in printed
    assert "measure more episodes" in printed
    assert imread(tmp_path / "new" / "directory" / "variance.png").shape[:2] == (900, 1600)


def test_saved_model_requires_and_uses_statistics(tmp_path):
    model = ActorCritic("MlpPolicy", VecNormalize(make_vec_env("CartPole-v1")), n_steps=64, seed=0).learn(64)
    model.save(tmp_path / "agent")
    model.env.save(tmp_path / "stats.pkl")
    arguments = ["--env", "CartPole-v1", "--agent", tmp_path / "agent"]
    with pytest.raises(FileNotFoundError, match="--vec-normalize"):
        run_variance(tmp_path, *arguments)
    rows = run_variance(tmp_path, *arguments, "--vec-normalize", tmp_path / "stats.pkl")
    report = measure_variance(model, n_episodes=20, batch_episodes=2, n_fit_episodes=4)
    assert float(rows["model"]["variance_high"]) == report["model"].variance.high


def test_run_directory_restores_training_env(tmp_path, capsys):
    train = "train --algo reinforce --env CartPole-v1 -n 20 --eval-freq -1 --env-kwargs max_episode_steps:5"
    cli.main([*train.split(), "-f", str(tmp_path), "-params", "normalize:True", "frame_stack:2", "n_steps:10"])
    directory = tmp_path / "reinforce" / "CartPole-v1_1"
    run_variance(tmp_path, "--env", "CartPole-v1", "--agent", directory)
    assert "mean return 5," in capsys.readouterr().out

    # The Zoo's own script records --env-kwargs in args.yml alone.
    (directory / "CartPole-v1" / "args.yml").write_text("env_kwargs: {max_episode_steps: 3}")
    run_variance(tmp_path, "--env", "CartPole-v1", "--agent", directory / "CartPole-v1.zip")
    assert "mean return 3," in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--env", "CartPol-v1"], "CartPole"),
        (["--env", "CartPole-v1", "--env-kwargs", "mass:2"], "mass"),
        (["--env", "CartPole-v1", "--agent", "missing.zip"], "missing.zip"),
        (["--env", "CartPole-v1", "--vec-normalize", "stats.pkl"], "--agent"),
    ],
)
def test_usage_error_names_cause(arguments, message, tmp_path):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        run_variance(tmp_path, *arguments)


def test_help_does_not_import_torch():
    code = "import sys; sys.modules['torch'] = None; from sb3_pg.cli.variance import main; main(['--help'])"
    assert "--agent" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
