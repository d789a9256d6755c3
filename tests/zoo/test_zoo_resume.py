"""Interrupted runs are saved, leave no process, and finish with ``--resume``."""

import multiprocessing
import os
import select
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from stable_baselines3 import A2C, TD3
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.monitor import Monitor, load_results

from sb3_pg import ActorCritic
from sb3_pg.zoo.training import checkpoints
from sb3_pg.zoo.training.run_directory import lock_run_directory

RUN_DIRECTORY = Path("logs/actor_critic/Faulty-v0_1")


class SnapshotCallback(BaseCallback):
    """Copies the logs at timestep 135, which is what SIGKILL would leave."""

    def _on_step(self):
        if self.num_timesteps == 135 and not Path("snapshot").exists():
            shutil.copytree("logs", "snapshot")
        return True


def write_faulty_config(cli, fault, step=75, **config):
    env_kwargs = {"fault": fault, "step": step, "marker": "marker"}
    cli.write_config(**{"n_steps": 10, "env_kwargs": env_kwargs, **config})
    return f"{cli.train_command} --algo actor_critic --env Faulty-v0"


@pytest.mark.parametrize(
    ("fault", "expected_status"), [("SIGTERM", 143), ("SIGINT", 130), ("SIGHUP", 129), ("raise", 2), ("nan", 2)]
)
@pytest.mark.parametrize("name", ["actor_critic", "a2c"])
def test_stopped_run_is_saved_with_nonzero_status(cli, name, fault, expected_status):
    status, _ = cli.get_failure(f"{write_faulty_config(cli, fault, step=25)} --algo {name}")
    assert status == expected_status
    model = A2C.load(f"logs/{name}/Faulty-v0_1/Faulty-v0.zip")
    assert model.num_timesteps in (24, 25)
    assert np.isfinite(model.policy.parameters_to_vector()).all()
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


def test_resume_continues_counters_schedules_and_logs(cli, models):
    command = write_faulty_config(
        cli, "SIGTERM", 71, normalize=True, ent_coef="lin_0.2", callback="zoo_helpers.ModelRecorderCallback"
    )
    cli.get_failure(f"{command} --eval-freq 50 --save-freq 60 -tb tb --resume")
    Path("tb/Faulty-v0/ActorCritic_2").mkdir()  # another run's
    assert "from timestep 70 of 200" in cli(f"{command} --resume")

    assert os.listdir(RUN_DIRECTORY.parent) == [RUN_DIRECTORY.name]
    model = models[1]
    assert (model.num_timesteps, model._total_timesteps, model._n_updates) == (200, 200, 20)
    assert model.ent_coef(0.5) == 0.1
    assert model.get_vec_normalize_env().obs_rms.count == pytest.approx(200, abs=3)
    assert model.logger.get_dir() == models[0].logger.get_dir()
    assert np.load(RUN_DIRECTORY / "evaluations.npz")["timesteps"].tolist() == [50, 100, 150, 200]
    assert {path.name for path in RUN_DIRECTORY.glob("rl_*.zip")} == {f"rl_model_{n}_steps.zip" for n in (60, 120, 180)}
    assert load_results(RUN_DIRECTORY).l.sum() == 200
    assert "already finished" in cli(f"{command} --resume")
    assert len(models) == 2


@pytest.mark.parametrize(
    ("flags", "recovery_interval", "expected_timestep"),
    [("--save-freq 100", 1000, 100), ("", 0, 134), ("", 1000, 0)],
    ids=["numbered_checkpoint", "recovery_checkpoint", "no_checkpoint"],
)
def test_resume_after_kill_counts_each_episode_once(cli, monkeypatch, flags, recovery_interval, expected_timestep):
    if recovery_interval == 0:
        monkeypatch.setattr(checkpoints, "time", type("Clock", (), {"monotonic": lambda: 0}))
    monkeypatch.setattr(checkpoints, "RECOVERY_INTERVAL_SECONDS", recovery_interval)
    save_checkpoint = checkpoints.save_checkpoint
    monkeypatch.setattr(
        checkpoints,
        "save_checkpoint",
        lambda model, *args: model.num_timesteps in (100, 134) and save_checkpoint(model, *args),
    )
    cli.write_config(n_steps=10, callback=f"{__name__}.SnapshotCallback")
    cli.train(f"--algo actor_critic --eval-freq -1 {flags}")
    shutil.rmtree("logs")
    shutil.copytree("snapshot", "logs")

    assert f"from timestep {expected_timestep} of" in cli.train("--algo actor_critic --resume")
    (directory,) = Path("logs/actor_critic").iterdir()
    assert 200 <= ActorCritic.load(directory / "Target-v0.zip").num_timesteps < 210
    assert load_results(directory).l.sum() == 200
    assert not (directory / "last_model.zip").exists()


def test_resume_selects_run_by_seed_and_hyperparameters(cli):
    commands = [
        f"{cli.train_command} -n 5 --eval-freq -1 --resume {flags}" for flags in ("-params gamma:0.5", "", "--seed 2")
    ]
    Path("logs/reinforce/Target-v0_1").mkdir(parents=True)  # as a run leaves it if it is killed at once
    for command in commands:
        assert "a new one starts" in cli(command)
    for run_id, command in enumerate(commands, start=1):
        assert f"Target-v0_{run_id} has already finished" in cli(command)


def test_resume_takes_omitted_flags_from_run(cli):
    cli.get_failure(f"{write_faulty_config(cli, 'SIGINT', 11)} -n 30 -params gamma:0.5")
    command = "train --algo actor_critic --env Faulty-v0 --resume"
    lock = lock_run_directory(RUN_DIRECTORY)
    assert "Another process" in cli.get_error(command)
    lock.release()
    cli(command)
    model = ActorCritic.load(RUN_DIRECTORY / "Faulty-v0.zip")
    assert (model.num_timesteps, model.gamma, model.seed) == (30, 0.5, 1)
    assert "already finished" in cli(command)


def test_resume_restores_replay_buffer(cli, models):
    env_kwargs = {"fault": "SIGTERM", "step": 11, "marker": "marker"}
    cli.write_config(env_kwargs=env_kwargs, buffer_size=50, callback="zoo_helpers.ModelRecorderCallback")
    command = f"{cli.train_command} --algo td3 --env Faulty-v0 -n 20 --eval-freq -1 --resume"
    cli.get_failure(command)
    cli(command)
    assert models[1].replay_buffer.size() == TD3.load("logs/td3/Faulty-v0_1/Faulty-v0.zip").num_timesteps == 20
    assert not Path("logs/td3/Faulty-v0_1/replay_buffer.pkl").exists()


def test_failed_setup_closes_files_before_removing_directory(cli, monkeypatch):
    events = []
    close, remove_tree = Monitor.close, shutil.rmtree
    monkeypatch.setattr(Monitor, "close", lambda self: (events.append("close"), close(self)))
    monkeypatch.setattr(shutil, "rmtree", lambda path: (events.append("remove"), remove_tree(path)))
    cli.get_error(f"{cli.train_command} -params gamma:1.5")
    assert events == ["close", "remove"]  # Windows cannot remove an open file


@pytest.mark.parametrize(
    ("fault", "expected_message"), [("raise", "exited with status 1"), ("SIGKILL", "was killed by signal 9")]
)
def test_dead_env_worker_ends_run(cli, monkeypatch, fault, expected_message):
    monkeypatch.setattr(
        multiprocessing, "get_context", lambda _, get=multiprocessing.get_context: get("fork")
    )  # faster
    cli.write_config(n_envs=3, n_steps=10, env_kwargs={"fault": fault, "step": 15, "seed": 2})
    command = f"{cli.train_command} --algo actor_critic --env Faulty-v0 --vec-env subproc --eval-freq -1"
    earlier_children = set(multiprocessing.active_children())
    assert f"env 1 {expected_message}" in cli.get_failure(command)[1]
    assert ActorCritic.load(RUN_DIRECTORY / "Faulty-v0.zip").num_timesteps == 42
    assert set(multiprocessing.active_children()) <= earlier_children


WORKER_SCRIPT = """
import time
from sb3_pg.utils.parallel import map_unordered
from sb3_pg.zoo.signals import raise_on_termination

def block_worker(_):
    print("started\\n", end="", flush=True)  # one write, so that the workers cannot interleave
    time.sleep(120)

with raise_on_termination():
    list(map_unordered(block_worker, [0, 1], workers=2))
"""


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
def test_workers_end_with_their_parent(signal_number, tmp_path):
    # The workers need torch only to limit its threads, and a stub in their working directory imports much faster.
    Path(tmp_path, "torch").mkdir()
    Path(tmp_path, "torch/__init__.py").write_text("def get_num_threads(): return 1")
    Path(tmp_path, "torch/distributions.py").write_text("Distribution = None")
    command = [sys.executable, "-c", WORKER_SCRIPT]
    with subprocess.Popen(
        command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, bufsize=0
    ) as parent:
        assert [parent.stdout.readline(), parent.stdout.readline()] == [b"started\n"] * 2
        parent.send_signal(signal_number)
        # The pipe reaches its end only once every process that inherited it has exited.
        assert select.select([parent.stdout], [], [], 60)[0]
        assert parent.stdout.read() == b""


def test_terminated_study_reports_and_exits_with_signal_status(cli):
    status, output = cli.get_failure(f"{cli.tune_command} --env Faulty-v0 --env-kwargs fault:SIGTERM step:3")
    assert status == 143
    assert "1 fail" in output
