"""Help and playback."""

import re
import shutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest
import rl_zoo3.enjoy
from moviepy import VideoFileClip

from sb3_pg.cli import COMMANDS, main
from sb3_pg.zoo.playback.loading import create_playback_env


def test_help_does_not_import_torch():
    script = """
import contextlib, sys
from sb3_pg.cli import COMMANDS, main
for argv in [[], *([name, "--help"] for name in COMMANDS)]:
    with contextlib.suppress(SystemExit):
        main(argv)
assert "torch" not in sys.modules
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert all(f"usage: sb3-pg {name}" in output for name in COMMANDS)


def test_train_imports_no_plotting_or_database_library(tmp_path):
    script = """
import gc, sys
from sb3_pg.cli import main
try:
    main(["train", "--eval-episodes", "0"])  # fails once the manager exists, before torch's slow optimizer imports
except SystemExit:
    print({"matplotlib", "pandas", "sqlalchemy"} & sys.modules.keys(), "rl_zoo3.train" in sys.modules, gc.isenabled())
import optuna.visualization
print(callable(optuna.visualization.plot_slice))
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=tmp_path).stdout
    assert output.splitlines()[-2:] == ["set() True True", "True"]


@pytest.mark.parametrize("command", ["train", "enjoy", "record_video", "plot_train"])
def test_help_lists_only_existing_flags(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--all-flags"])
    zoo_flags = set(re.findall(r"-[\w-]+", capsys.readouterr().out))
    zoo_flags |= {"--gym-packages"} if command == "record_video" else set()  # we add it there
    assert set(re.findall(r"^  (-[\w-]+)", import_module(f"sb3_pg.cli.{command}").ZOO_FLAGS, re.MULTILINE)) <= zoo_flags


def test_enjoy_ignores_incompatible_schedule_bytecode(cli):
    run = Path("logs/actor_critic/Pendulum-v1_1")
    run.mkdir(parents=True)
    shutil.copy(Path(__file__).parents[1] / "saved/v1/python311_schedule.zip", run / "Pendulum-v1.zip")
    assert "Episode Reward" in cli("enjoy --algo actor_critic --env Pendulum-v1 -n 200 --no-render")


def test_enjoy_loads_matching_statistics(cli, monkeypatch):
    counts = []

    def record_sample_count(*args, **kwargs):
        env = create_playback_env(*args, **kwargs)
        counts.append(round(env.obs_rms.count, -1))
        return env

    monkeypatch.setattr("sb3_pg.zoo.playback.steps.create_playback_env", record_sample_count)
    cli.train("--algo actor_critic --eval-freq 125 --save-freq 75 -params normalize:true n_steps:50")
    for which in ("--load-checkpoint 75", "--load-best", "--load-last-checkpoint", ""):
        cli(f"enjoy --algo actor_critic --env Target-v0 --no-render -n 5 {which}")
    assert counts == [50, 100, 100, 200]


def test_enjoy_skips_runs_without_model(cli):
    cli.train()
    cli.tune("--n-trials 1")
    Path("logs/reinforce/Target-v0_2/Target-v0").mkdir(parents=True)  # as the Zoo alone leaves it after a study
    assert "Target-v0_1/Target-v0.zip" in cli("enjoy --env Target-v0 --no-render -n 5")
    assert "bonsu" in cli.get_error("enjoy --env Target-v0 --no-render --env-kwargs bonsu:1")


@pytest.mark.parametrize(
    ("line", "expected_path"),
    [
        ("enjoy", "logs/reinforce"),
        ("enjoy --algo ppo", "logs/ppo"),
        ("enjoy -f rl-trained-agents", "rl-trained-agents/reinforce"),
        ("record_video --exp-id 3", "logs/reinforce/CartPole-v1_3"),
    ],
)
def test_missing_model_does_not_trigger_download(cli, monkeypatch, line, expected_path):
    monkeypatch.setattr(rl_zoo3.enjoy, "download_from_hub", lambda **_: pytest.fail("tried the hub"))
    assert expected_path in cli.get_error(line)


def test_gym_packages_resolve_in_working_directory(cli):
    Path("my_envs.py").write_text("import gymnasium, helpers\ngymnasium.register('Mine-v0', helpers.StepCounterEnv)")
    for command in ("train", "compare"):
        assert "--gym-packages MODULE" in cli.get_error(f"{command} --env Mine-v0")
    assert "No module named 'my_env'" in cli.get_error("train --env Mine-v0 --gym-package my_env")  # abbreviated
    assert cli.parse_score(cli("train --env Mine-v0 -n 10 --gym-packages my_envs")) == 3
    study = cli("train --env Mine-v0 -n 10 --gym-packages my_envs -optimize --n-trials 1 --no-optim-plots")
    assert study.rstrip().endswith("--gym-packages my_envs")
    assert "--no-render" in cli.get_error("enjoy --env Mine-v0")
    assert "No module named 'my_env'" in cli.get_error("record_video --env Mine-v0 --gym-packages my_env")
    assert "Saved" in cli("plot_train -a reinforce -e Mine-v0 -w 2 --save returns.png")


def test_video_of_float_frames_has_their_brightness(cli):
    cli.train("--env FloatFrame-v0 -n 5 --eval-freq -1")
    cli("record_video --env FloatFrame-v0 -n 3 -o videos")
    with VideoFileClip(next(Path("videos").iterdir())) as video:
        assert video.get_frame(0).mean() == pytest.approx(0.8 * 255, abs=4)


@pytest.mark.parametrize("env_id", ["Target-v0", "SingleLegal-v0"])
def test_record_video_error_names_missing_render_mode(cli, env_id):
    cli.train(f"--env {env_id} -n 5 --eval-freq -1")
    message = cli.get_error(f"record_video --env {env_id}")
    assert "record_video needs" in message
    assert "'rgb_array'" in message


@pytest.mark.parametrize("file_name", ["vecnormalize.pkl", "args.yml", "config.yml"])
def test_damaged_run_file_is_named(cli, file_name):
    cli.train("-n 5 --eval-freq -1 -params normalize:true")
    Path("logs/reinforce/Target-v0_1/Target-v0", file_name).write_bytes(b"")
    for command in ("enjoy --no-render", "train -i logs/reinforce/Target-v0_1/Target-v0.zip"):
        assert f"{file_name} is damaged" in cli.get_error(f"{command} --env Target-v0")
