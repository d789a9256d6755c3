"""``sb3-pg train --vec-env workers``."""

import numpy as np
import pytest
from stable_baselines3.common.monitor import load_results

from sb3_pg import Reinforce
from sb3_pg.cli import main


@pytest.fixture
def train(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "conf.yml").write_text("default: {policy: MlpPolicy, n_envs: 3, n_timesteps: 300}")
    return lambda flags: main(["train", "--conf-file", "conf.yml", "--seed", "0", *flags.split()])


def test_run_logs_every_episode_and_evaluates_at_the_requested_interval(train):
    train("--vec-env workers --workers 3 --eval-freq 60 --eval-episodes 1 --save-freq 150 -params normalize:True")
    directory = "logs/reinforce/CartPole-v1_1"
    timestep_count = Reinforce.load(f"{directory}/CartPole-v1.zip").num_timesteps
    assert load_results(directory).l.sum() == timestep_count
    with np.load(f"{directory}/evaluations.npz") as evaluations:
        assert (evaluations["timesteps"] // 3 * 3).tolist() == [*range(60, timestep_count + 1, 60)]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--ray auto", "--ray needs -optimize or --vec-env workers"),
        ("--vec-env workers --workers 4", "n_workers=4 must not exceed the number of envs, 3"),
        ("--vec-env workers --algo ars", "Use --vec-env dummy"),
    ],
)
def test_invalid_flags_are_usage_errors(flags, message, train, capsys):
    with pytest.raises(SystemExit, match="2"):
        train(flags)
    assert message in capsys.readouterr().err
