"""``plot_train``, ``all_plots`` and ``plot_from_file``."""

import pickle
import re
from pathlib import Path

import numpy as np
import pytest


def write_evaluations(run_name, scores, interval=100):
    """Write a run whose evaluations have one episode each."""
    Path("logs", run_name).mkdir(parents=True)
    timesteps = interval * np.arange(1, len(scores) + 1)
    np.savez(f"logs/{run_name}/evaluations.npz", timesteps=timesteps, results=np.reshape(scores, (-1, 1)))


def test_plot_commands_write_figures(cli):
    cli.train("--eval-freq 50")
    cli.train("--eval-freq 50 --seed 2")
    cli("plot_train -a reinforce -e Target-v0 -f logs -w 5 --save train.png")
    assert "window -w" in cli.get_error("plot_train -a reinforce -e Target-v0 -f logs -w 9999")
    assert "needs -e" in cli.get_error("all_plots -a reinforce")
    assert "--save" in cli("all_plots -a reinforce -e Target-v0 -o results")
    assert len(pickle.loads(Path("results.pkl").read_bytes())["Target-v0"]["REINFORCE-logs"]["last_evals"]) == 2
    cli("plot_from_file -i results.pkl --save results.png")
    assert all(Path(name).stat().st_size > 10_000 for name in ("train.png", "results.png"))


@pytest.mark.parametrize(
    ("last_scores", "expected_cell"), [([293, 9], "151 +/- 100"), ([0.2, 0.4], "0.3 +/- 0.0707"), ([293], "293 ")]
)
def test_all_plots_reports_spread_between_runs(cli, last_scores, expected_cell):
    for index, score in enumerate(last_scores):
        write_evaluations(f"reinforce/Pole-v0_{index}", [0, score], interval=3_000_000)
    write_evaluations("reinforce/DoublePole-v0_1", [1000, 1000], interval=3_000_000)
    assert f" {expected_cell}" in cli("all_plots -a reinforce -e Pole-v0")


def test_all_plots_aligns_runs_and_names_skipped_ones(cli):
    write_evaluations("reinforce/Pole-v0_1", np.arange(1, 11))
    write_evaluations("reinforce/Pole-v0_2", np.arange(1, 21), interval=50)
    write_evaluations("reinforce/Pole-v0_3", [0, 0])
    output = cli("all_plots -a reinforce -e Pole-v0")
    assert " 15 +/- 3.54 " in output
    assert "Skipping logs/reinforce/Pole-v0_3" in output


def test_rliable_flag_reports_interquartile_means_with_intervals(cli):
    for index, score in enumerate([0, 10, 20, 30, 40, 50, 60, 1000]):
        write_evaluations(f"reinforce/Pole-v0_{index}", [0, score])
        write_evaluations(f"a2c/Pole-v0_{index}", [0, 5])
    cli("all_plots -a reinforce a2c -e Pole-v0 -o results")
    output = cli("plot_from_file -i results -r -vs -iqm -b -l 'first $^$' _second --save plot.png")
    estimate, low, high = map(float, re.findall(r"(\S+) \((\S+) to (\S+)\)", output)[1])
    assert low < estimate == 35 < high
    assert len(list(Path().glob("plot*.png"))) == 7
