"""A study on a real Ray cluster with a real PostgreSQL server, both started here and on loopback only."""

import getpass
import importlib.util
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from optuna.trial import TrialState

from sb3_pg.utils.parallel import connect_to_ray, map_unordered

PASSWORD = "correct-horse"

RAY_HEAD = """
import sys
import ray
from ray._private.node import Node

# Even with the dashboard and usage statistics off, this server asks cloud metadata addresses where it runs.
assert Node.start_api_server
Node.start_api_server = lambda *args, **kwargs: None
context = ray.init(
    "local", num_cpus=2, num_gpus=0, resources={"TPU": 0}, include_dashboard=False, log_to_driver=False,
    object_store_memory=10**8, _temp_dir=sys.argv[1],
)
print(context.address_info["gcs_address"], flush=True)
sys.stdin.read()
ray.shutdown()
"""


@pytest.fixture
def postgres():
    """The URL of a new server."""
    pytest.importorskip("psycopg", reason="the cluster test needs psycopg: pip install '.[ray]'")
    directories = [os.environ["PATH"], *map(str, Path("/usr/lib/postgresql").glob("*/bin"))]
    if (initdb := shutil.which("initdb", path=os.pathsep.join(directories))) is None:
        pytest.skip("the cluster test needs a PostgreSQL server's initdb and pg_ctl")
    user = "postgres" if getpass.getuser() == "root" else None  # the server refuses to run as root
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    with tempfile.TemporaryDirectory() as directory:

        def run_program(program, *arguments):
            command = [Path(initdb).with_name(program), "-D", "data", *arguments]
            subprocess.run(command, cwd=directory, user=user, check=True, stdout=subprocess.DEVNULL)

        Path(directory, "password").write_text(PASSWORD)
        if user:
            shutil.chown(directory, user)
        run_program(
            "initdb", "-U", "tuner", "--pwfile=password", "--auth=scram-sha-256", "--encoding=UTF8", "--no-sync"
        )
        run_program("pg_ctl", "start", "-l", "log", "-o", f"-h 127.0.0.1 -p {port} -k ''")
        yield f"postgresql://tuner:{PASSWORD}@127.0.0.1:{port}/postgres"
        run_program("pg_ctl", "stop", "-m", "immediate")


@pytest.fixture
def ray_address(monkeypatch):
    if importlib.util.find_spec("ray") is None:
        pytest.skip("the cluster test needs Ray: pip install '.[ray]'")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # on any system, this keeps Ray to loopback
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_worker_niceness", "0")  # by default, other tests would starve the workers
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent))
    from ray._private.ray_constants import ENABLE_RAY_CLUSTER

    assert not ENABLE_RAY_CLUSTER
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory,
        subprocess.Popen([sys.executable, "-c", RAY_HEAD, directory], **pipes) as head,
    ):
        address = head.stdout.readline().strip()
        assert address.startswith("127.0.0.1:")
        yield address


def test_cluster_study_replaces_trial_of_killed_worker(cli, postgres, ray_address, monkeypatch):
    starts = Path("starts").absolute()
    cli.write_config(
        callback={"zoo_helpers.FaultInjectionCallback": {"log_path": str(starts), "run_number": 3, "fault": "kill"}}
    )
    monkeypatch.setattr(sys, "orig_argv", ["sb3-pg", "train", "--storage", postgres])
    in_study = f"--storage {postgres} --study-name s"
    output = cli.train(
        f"-optimize {in_study} --n-trials 4 --trial-seeds 1 --no-optim-plots --workers 2 --ray {ray_address}"
    )

    study = cli.load_study(postgres)
    assert sorted(trial.state.name for trial in study.trials) == ["COMPLETE"] * 4 + ["FAIL"]
    workers = starts.read_text().split()
    assert len(workers) == 5, "only the killed trial ran twice"
    assert str(os.getpid()) not in workers
    assert workers[2] not in workers[3:]

    first = study.get_trials(states=[TrialState.COMPLETE])[0]
    output += cli(f"train --env Target-v0 {in_study} --trial-id {first.number} --seed {first.user_attrs['seeds'][0]}")
    assert cli.parse_score(output) == first.value

    output += cli.get_error(f"train --env Target-v0 --trial-id 0 {in_study.replace(PASSWORD, PASSWORD + 'x')}")
    assert "password authentication failed" in output
    assert PASSWORD not in output + str(study.user_attrs)
    assert not [path for path in Path("logs").rglob("*") if path.is_file() and PASSWORD.encode() in path.read_bytes()]


def test_ray_propagates_task_exception(ray_address):
    with pytest.raises(ValueError, match=r"^invalid literal"):
        list(map_unordered(int, ["x"], ray_address=ray_address))


def test_ray_connection_keeps_sigterm_handler(ray_address):
    handler = signal.getsignal(signal.SIGTERM)
    with connect_to_ray(ray_address):
        assert signal.getsignal(signal.SIGTERM) is handler


def test_ray_stops_after_max_retries(ray_address):
    with pytest.raises(ChildProcessError, match="failed after 3 retries"):
        list(map_unordered(os._exit, [1], ray_address=ray_address))
