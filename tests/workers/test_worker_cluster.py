"""Workers on a real Ray cluster of three nodes, started here and on loopback only."""

import importlib.util
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest
from helpers import FunctionCallback, get_parameter_vector
from stable_baselines3.common.monitor import load_results
from worker_envs import FaultyEnv

from sb3_pg import Reinforce
from sb3_pg.cli import main
from sb3_pg.rollouts.workers import processes


@pytest.fixture
def cluster(monkeypatch):
    """The process that runs the cluster, with its ``address``."""
    if importlib.util.find_spec("ray") is None:
        pytest.skip("the cluster test needs Ray: pip install '.[ray]'")
    directory = Path(__file__).parent
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # on any system, this keeps Ray to loopback
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_worker_niceness", "0")  # by default, other tests would starve the workers
    monkeypatch.setenv("PYTHONPATH", str(directory), prepend=os.pathsep)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary_directory:
        monkeypatch.setenv("RAY_TMPDIR", temporary_directory)
        with subprocess.Popen([sys.executable, directory / "ray_cluster.py"], **pipes) as process:
            process.address = process.stdout.readline().strip()
            assert process.address.startswith("127.0.0.1:")
            yield process


def test_training_survives_removal_of_a_node(cluster, create_env, monkeypatch, tmp_path):
    monkeypatch.setattr(processes, "_SCHEDULING_TIMEOUT_SECONDS", 1)  # no CPU is left for the replacement
    sigterm_handler = signal.getsignal(signal.SIGTERM)

    def train(env, callback=None):
        return get_parameter_vector(Reinforce("MlpPolicy", env, n_episodes=4, seed=0).learn(100, callback))

    def remove_node(callback):
        if callback.n_calls == 20:
            print(file=cluster.stdin, flush=True)
            assert cluster.stdout.readline() == "removed\n"
            # An actor outlives its node by about a second, in which this short run could finish.
            deadline = time.monotonic() + 60
            while all(process.get_heartbeat() is not None for process in env._pool._processes.values()):
                assert time.monotonic() < deadline, "the removed node's actor is still running"
                time.sleep(0.1)

    env = create_env(FaultyEnv, 2, n_workers=None, ray_address=cluster.address)
    pids = set(env.env_method("get_pid"))
    with pytest.warns(RuntimeWarning, match="terminated"):
        parameters = train(env, FunctionCallback(remove_node))
    np.testing.assert_array_equal(parameters, train(create_env(FaultyEnv)))
    assert len(pids) == 2
    assert len(pids - set(env.env_method("get_pid"))) == 1
    assert all(process.get_heartbeat() > 1 for process in env._pool._processes.values())
    assert signal.getsignal(signal.SIGTERM) is sigterm_handler
    with pytest.raises(KeyError, match="missing joint"):
        env.env_method("raise_key_error")
    env.close()

    flags = f"--vec-env workers --workers 1 --ray {cluster.address} -n 100 --eval-freq -1 -params n_envs:1 n_episodes:2"
    main(["train", "--env", "CartPole-v1", "-f", str(tmp_path), *flags.split()])
    run_directory = tmp_path / "reinforce" / "CartPole-v1_1"
    assert load_results(run_directory).l.sum() == Reinforce.load(run_directory / "CartPole-v1.zip").num_timesteps
