"""Storage locations, passwords, and paths or names with special characters."""

import os
import shlex
import sys
from pathlib import Path
from unittest.mock import MagicMock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sb3_pg.utils.files import encode_file_name
from sb3_pg.zoo.config.passwords import redact_passwords
from sb3_pg.zoo.tuning import storage


@given(st.text(st.characters(min_codepoint=32, max_codepoint=255), min_size=1))
def test_passwords_are_redacted(password):
    arguments = [f"--storage=postgresql://me:{password}@db:1/x", "-n"]
    assert redact_passwords(arguments) == "--storage=postgresql://me:***@db:1/x -n"
    assert redact_passwords(["postgresql://me@db:1/x?password=abc&a=b"]) == "postgresql://me@db:1/x?password=***&a=b"


@pytest.mark.parametrize("flag", ["-optimize --storage", "--storage", "--storgae"])
@pytest.mark.parametrize(
    "location",
    [
        "postgresql://me:xx@secret@localhost/db",
        "postgresql:/me:secret@localhost/db",
        "postgresql//me:secret@localhost/db",
        "postgresql:/me:a secret@localhost/db",
        "host=localhost password=secret",
    ],
)
def test_malformed_storage_is_rejected_without_its_password(cli, flag, location):
    assert "secret" not in cli.get_error(f"{cli.train_command} {flag} {shlex.quote(location)}")
    assert os.listdir() == ["conf.yml"]


def test_tracking_service_receives_no_password(cli, monkeypatch):
    location = "postgresql://me:secret@localhost/db"
    monkeypatch.setitem(sys.modules, "wandb", wandb := MagicMock())
    monkeypatch.setattr(sys, "orig_argv", ["--storage", location])
    cli.train(f"-n 5 --eval-freq -1 --track --storage {location}")
    assert "me:***@" in str(wandb.mock_calls)
    assert "secret" not in str(wandb.mock_calls)


def test_server_connections_are_checked_before_use(monkeypatch):
    monkeypatch.setattr(storage, "RDBStorage", constructor := MagicMock())
    storage.open_storage(storage.parse_storage("postgresql://me:a{b}@localhost/db"))
    assert constructor.call_args.args == ("postgresql://me:a%7Bb%7D@localhost/db", {"pool_pre_ping": True})


def test_log_directory_may_contain_special_characters(cli):
    directory = "lr_{x} my%20logs what? [1] $a$"
    flags = f"-f {shlex.quote(directory)}"
    output = cli(f"{cli.tune_command} --n-trials 1 -n 10 {flags}")
    for _ in range(2):
        cli(f"{output.split('with: sb3-pg')[1]} --save-freq 5")
    assert "Target-v0_2" in cli(f"enjoy --env Target-v0 --no-render -n 5 --load-last-checkpoint {flags}")
    assert "no display" in cli(f"plot_train -a reinforce -e Target-v0 -w 2 {flags}")
    assert set(os.listdir()) == {"conf.yml", directory}
    assert Path(directory, "studies/studies.db").stat().st_size


@pytest.mark.parametrize("name", ["強化学習" * 25, "studies.db", "-s"], ids=["long", "database", "dash"])
def test_any_study_name_gets_a_report(cli, name):
    output = cli(f"{cli.tune_command} --n-trials 1 -n 10 --study-name={name}")
    assert len(list(Path("logs/studies").glob("*/best.yml"))) == 1
    assert "Final score" in cli(output.split("with: sb3-pg")[1])


@given(st.text(st.characters(exclude_categories=["Cs"]) | st.sampled_from("./%"), min_size=1, max_size=300))
def test_encoded_file_name_is_one_short_component(text):
    name = encode_file_name(text)
    assert Path(name).parts == (name,)
    assert name.strip(".") == name
    assert len(name.encode()) <= 180
    assert name != encode_file_name(f"{text}x")


def test_env_id_may_contain_a_dot(cli):
    cli.train("--env Target0.5-v0 -n 5 --eval-freq -1")
    assert "Target0.5-v0.zip" in cli("enjoy --env Target0.5-v0 --no-render -n 5")


def test_journal_survives_full_disk(cli, monkeypatch):
    def reject_symlink(*_args):
        raise PermissionError("as on Windows")

    def write_partial_record(descriptor):
        os.ftruncate(descriptor, os.fstat(descriptor).st_size - 5)
        raise OSError(28, "No space left on device")

    def fill_disk(*_args, **_kwargs):
        disk_patch.setattr(os, "fsync", write_partial_record)
        return 0.0

    monkeypatch.setattr(os, "symlink", reject_symlink)
    command = f"{cli.tune_command} -n 10 --n-trials 1 --storage s.log"
    cli(command)
    with monkeypatch.context() as disk_patch:
        disk_patch.setattr("sb3_pg.zoo.tuning.trials._train_and_evaluate", fill_disk)
        assert "No space left" in cli.get_failure(command)[1]
    cli(command)
    assert [trial.state.name for trial in cli.load_study("s.log").trials[::2]] == ["COMPLETE"] * 2
