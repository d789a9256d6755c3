"""The run directory, studies and comparison that version 0.1.0 wrote under ``tests/saved/v1/zoo`` still load."""

import json
import shutil
from pathlib import Path

import pytest
from optuna.trial import TrialState

from sb3_pg import ActorCritic
from sb3_pg.zoo.comparison.report import summarize_records, write_report

SAVED_DIRECTORY = Path(__file__).parents[1] / "saved/v1/zoo"
AGENT_FLAGS = "--algo actor_critic --env Pendulum-v1"


@pytest.fixture(autouse=True)
def copy_saved_files(cli):
    shutil.copytree(SAVED_DIRECTORY / "output", "logs")
    shutil.copy(SAVED_DIRECTORY / "conf.yml", "conf.yml")


@pytest.mark.parametrize(
    ("flags", "expected_return"), [("", -115.01), ("--load-best", -114.99), ("--load-checkpoint 350", -114.93)]
)
def test_saved_run_plays_with_recorded_return(cli, flags, expected_return):
    assert f"Episode Reward: {expected_return}" in cli(f"enjoy {AGENT_FLAGS} --no-render -n 20 {flags}")


def test_saved_run_continues_with_its_config(cli):
    cli(f"train {AGENT_FLAGS} -i logs/actor_critic/Pendulum-v1_1/Pendulum-v1.zip -n 100 --eval-freq -1")
    model = ActorCritic.load("logs/actor_critic/Pendulum-v1_2/Pendulum-v1.zip")
    assert (model.observation_space.shape, model.n_steps, model.learning_rate(0.5)) == ((6,), 100, 0.005)


@pytest.mark.parametrize("storage", ["logs/studies/studies.db", "logs/studies/studies.log"])
def test_saved_study_resumes_and_replays(cli, storage):
    study_flags = f"{AGENT_FLAGS} --study-name released --storage {storage}"
    cli(f"train {study_flags} --conf-file conf.yml -optimize --max-total-trials 3 --no-optim-plots")
    trials = cli.load_study(storage, "released").trials
    assert [trial.state for trial in trials] == [TrialState.COMPLETE] * 3
    assert trials[1].value == -126.784483
    assert "ticket" not in Path("logs/studies/released/trials.csv").read_text()
    output = cli(f"train {study_flags} --trial-id 1 -n 18")
    assert "scored [-126.784483] on the seeds [18114953]" in output
    assert "n_steps: 9," in output


def test_saved_run_resumes_from_its_checkpoint(cli):
    command = f"train {AGENT_FLAGS} --conf-file conf.yml --resume"
    assert "already finished" in cli(command)
    Path("logs/actor_critic/Pendulum-v1_1/Pendulum-v1.zip").unlink()
    assert "from timestep 350 of 600" in cli(command)
    assert ActorCritic.load("logs/actor_critic/Pendulum-v1_1/Pendulum-v1.zip").num_timesteps == 650


def test_saved_all_plots_results_load(cli):
    assert "ACTOR_CRITIC-logs" in cli("plot_from_file -i logs/results.pkl")


def test_saved_comparison_records_give_saved_results():
    records = [json.loads(path.read_text()) for path in sorted(Path("logs/compare/runs").iterdir())]
    write_report(summarize_records({("Pendulum-v1", "actor_critic conf_file:conf.yml"): records}), Path("report"))
    (expected_row,) = json.loads(Path("logs/compare/results.json").read_text())
    (row,) = json.loads(Path("report/results.json").read_text())
    new_statistics = {"iqm": expected_row["mean"], "worst": min(expected_row["returns"])}
    assert row == expected_row | new_statistics | {"margin": pytest.approx(expected_row["margin"])}
