"""``sb3-pg compare``."""

import json
import sys
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import pytest
from markdown_it import MarkdownIt
from stable_baselines3.common.monitor import load_results

from sb3_pg.utils.tables import format_markdown_table
from sb3_pg.zoo.comparison.report import compute_confidence_interval

COMPARE = "compare --env Target-v0 --eval-episodes 5 -m 'a|$=reinforce' conf_file:conf.yml n_episodes:4"


def load_records():
    return [json.loads(path.read_text()) for path in sorted(Path("logs/compare/runs").iterdir())]


def test_confidence_interval_uses_t_distribution():
    assert compute_confidence_interval([1.0, 2.0, 6.0]) == pytest.approx((3, 4.302653 * np.sqrt(7 / 3)))


def test_compare_run_matches_train(cli):
    output = cli(f"{COMPARE} --seeds 2 -m a2c conf_file:conf.yml -m td3 conf_file:conf.yml n_timesteps:102")
    record = load_records()[3]
    assert (record["algorithm"], record["seed"], record["steps"]) == ("reinforce", 1, 200)
    assert record["return"] == cli.parse_score(cli.train("-params n_episodes:4"))
    batches = load_results("logs/reinforce/Target-v0_1").r.to_numpy().reshape(10, 4)
    assert record["curve"] == {"steps": list(range(20, 201, 20)), "returns": pytest.approx(batches.mean(axis=1))}

    rows = json.loads(Path("logs/compare/results.json").read_text())
    assert [row["method"] for row in rows[:2]] == ["a|$", "a2c conf_file:conf.yml"]
    first, second = rows[0]["returns"]
    assert rows[0]["margin"] == pytest.approx(12.7062 * abs(first - second) / 2)
    assert f"{(first + second) / 2:.3f} ± " in output
    assert r"| a\|\$ " in Path("logs/compare/results.md").read_text()
    assert Path("logs/compare/curves.png").stat().st_size > 10_000


def test_compare_executes_only_missing_runs(cli):
    cli.write_config(
        callback={"zoo_helpers.FaultInjectionCallback": {"log_path": "starts", "run_number": 2, "fault": "interrupt"}}
    )
    with pytest.raises(SystemExit):
        cli(f"{COMPARE} --seeds 2")
    assert len(load_records()) == 1
    cli(f"{COMPARE} --seeds 2")
    assert len(Path("starts").read_text().split()) == 3
    cli(f"{COMPARE} gamma:0.5 --seeds 1")
    assert len(Path("starts").read_text().split()) == 4
    assert len(load_records()) == 3


def test_compare_reports_failed_seeds(cli):
    _, output = cli.get_failure(f"{COMPARE} \"env_kwargs:dict(bonus=float('nan'))\" --seeds 2")
    assert "2 of 2 failed" in output
    assert "with seed 1" in output


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        ("-m dqm", "Did you mean 'dqn'?"),
        ("-m dqn conf_file:conf.yml", "only supports"),
        ("-m a2c conf_file:conf.yml gama:1", "Did you mean 'gamma'?"),
        ("-m 'a|$=a2c'", "its own label"),
        ("-m reinforce conf_file:first_order.yml target_kl:0.1", "target_kl is unused"),
        ("--env Target-v9", "Did you mean 'Target-v0'?"),
    ],
)
def test_compare_validates_methods_before_first_run(cli, flags, expected_message):
    Path("first_order.yml").write_text("default: {policy: MlpPolicy, n_timesteps: 10, learning_rate: 0.01}")
    assert expected_message in cli.get_error(f"{COMPARE} {flags}")
    assert not Path("logs").exists()


@pytest.mark.parametrize("edited_module", ["my_wrapper", "my_dependency"])
def test_code_change_invalidates_records(cli, edited_module):
    for name in ("my_wrapper", "my_dependency"):
        sys.modules.pop(name, None)  # imported from another test's directory
    Path("my_wrapper.py").write_text("import os, my_dependency\nfrom gymnasium import Wrapper\n")
    Path("my_dependency.py").write_text("")
    command = f"{COMPARE} env_wrapper:my_wrapper.Wrapper n_timesteps:20 --seeds 1"
    for edit, n_records in (("", 1), ("", 1), ("# edited", 2)):
        with Path(f"{edited_module}.py").open("a") as file:
            file.write(edit)
        cli(command)
        assert len(load_records()) == n_records


def test_divergence_during_evaluation_is_recorded(cli):
    method = "-m a2c conf_file:conf.yml n_timesteps:8 n_steps:8 learning_rate:1e25"
    assert "1 of 1 failed" in cli(f"compare --env Target-v0 --seeds 1 {method}")


def test_interrupted_ars_run_closes_workers(cli, monkeypatch):
    processes = MagicMock()
    monkeypatch.setattr("sb3_pg.zoo.training.experiment.SupervisedAsyncEval", lambda *_: processes)
    cli.write_config(
        n_envs=2,
        callback={"zoo_helpers.FaultInjectionCallback": {"log_path": "starts", "run_number": 1, "fault": "interrupt"}},
    )
    with pytest.raises(SystemExit):
        cli("compare --env Target-v0 --seeds 1 -m ars conf_file:conf.yml")
    processes.close.assert_called_once()


def test_env_error_is_reported_and_repeated_by_next_command(cli):
    command = f"{COMPARE} \"env_kwargs:dict(fault='raise',step=3,marker='marker')\" --env Faulty-v0 --seeds 2"
    _, output = cli.get_failure(command)
    assert "1 of 2 failed" in output
    assert "with seed 0: ValueError: sensor offline" in output
    assert "failed" not in cli(command)
    assert [record["error"] for record in load_records()] == [None, None]


def test_labels_render_as_literal_text():
    labels = ["_x_", "~~x~~", "&amp;", "a|b", r"a\|b", "*x*", "`x`", "<b>", "[a](b)", "__x__", "actor_critic", "007"]
    table = format_markdown_table(["Method"], [[label] for label in labels])
    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(table)
    cells = [[(child.type, child.content) for child in token.children] for token in tokens if token.type == "inline"]
    assert cells[1:] == [[("text", label)] for label in labels]
    assert "actor_critic" in table
