import gc
import re
import shlex
import signal
import sys
from pathlib import Path

import matplotlib
import pytest
import yaml
import zoo_helpers

from sb3_pg.cli import main
from sb3_pg.zoo.tuning.storage import load_study, parse_storage

matplotlib.use("agg")


class CommandRunner:
    """Runs ``sb3-pg`` in this process, in an empty directory."""

    def __init__(self, capsys):
        self._capsys = capsys
        self.write_config()

    def __call__(self, line):
        self._capsys.readouterr()
        main(shlex.split(line))
        return self._capsys.readouterr().out

    def get_error(self, line):
        """Run a command that must fail with a usage error, and return its one-line message."""
        with pytest.raises(SystemExit) as exit_info:
            self(line)
        assert exit_info.value.code == 2
        (message,) = self._capsys.readouterr().err.splitlines()
        return message

    def get_failure(self, line):
        """Run a command that must exit with a non-zero status, and return that status and all its output."""
        with pytest.raises(SystemExit) as exit_info:
            self(line)
        assert exit_info.value.code
        return exit_info.value.code, "".join(self._capsys.readouterr())

    def write_config(self, **config):
        Path("conf.yml").write_text(yaml.safe_dump({"default": {"policy": "MlpPolicy", "n_timesteps": 200, **config}}))

    train_command = "train --env Target-v0 --conf-file conf.yml --seed 1"
    tune_command = f"{train_command} -optimize -n 40 --study-name s --n-trials 2 --trial-seeds 1 --no-optim-plots"

    def train(self, flags=""):
        return self(f"{self.train_command} {flags}")

    def tune(self, flags=""):
        self.output = self(f"{self.tune_command} {flags}")
        return self.load_study()

    @staticmethod
    def load_study(storage="sqlite:///logs/studies/studies.db", name="s"):
        return load_study(parse_storage(storage), name)

    @staticmethod
    def parse_score(output):
        return float(re.search(r"Final score: (\S+)", output)[1])


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))  # the command adds its directory
    gc.freeze()  # every trial ends with a collection, which would otherwise walk through all of torch
    yield CommandRunner(capsys)
    gc.unfreeze()


@pytest.fixture
def models():
    """The models trained by configurations that have ``callback: zoo_helpers.ModelRecorderCallback``."""
    zoo_helpers.ModelRecorderCallback.models.clear()
    return zoo_helpers.ModelRecorderCallback.models


@pytest.fixture(params=["reinforce", "actor_critic"])
def algo(request):
    return request.param


@pytest.fixture(autouse=True)
def default_signal_handlers():
    """A test run under nohup or in a shell's background inherits ignored signals, which the commands respect."""
    defaults = {"SIGINT": signal.default_int_handler, "SIGTERM": signal.SIG_DFL, "SIGHUP": signal.SIG_DFL}
    numbers = {getattr(signal, name): handler for name, handler in defaults.items() if hasattr(signal, name)}
    previous = {number: signal.signal(number, handler) for number, handler in numbers.items()}
    yield
    for number, handler in previous.items():
        signal.signal(number, handler)
