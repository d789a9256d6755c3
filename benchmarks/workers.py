"""Measures the wall time of one study with one worker and with two. Requires two idle cores.

    python benchmarks/workers.py

Random search without pruning makes each trial depend only on its number, so both studies do the same work.
"""

import argparse
import csv
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CONFIG = "default: {policy: MlpPolicy, n_envs: 8}"


def time_study(worker_count: int, trial_count: int, timestep_count: int) -> tuple[float, list[str]]:
    """Returns the study's wall time and its trials' objective values."""
    flags = (
        f"--algo actor_critic --env CartPole-v1 --conf-file config.yml -n {timestep_count} -params n_steps:128 "
        "--seed 0 -optimize --sampler random --pruner none --study-name timed "
        f"--n-trials {trial_count} --workers {worker_count}"
    )
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "config.yml").write_text(CONFIG)
        start = time.perf_counter()
        command = [sys.executable, "-m", "sb3_pg", "train", *flags.split()]
        subprocess.run(command, cwd=directory, check=True, stdout=subprocess.DEVNULL)
        seconds = time.perf_counter() - start
        with Path(directory, "logs/studies/timed/trials.csv").open() as file:
            return seconds, [row["value"] for row in csv.DictReader(file)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trials", type=int, default=24)
    parser.add_argument("--steps", type=int, default=300_000, help="timesteps per trial")
    parser.add_argument("--repeats", type=int, default=1)
    args = parser.parse_args()

    speedups = []
    for _ in range(args.repeats):
        serial_seconds, serial_values = time_study(1, args.trials, args.steps)
        parallel_seconds, parallel_values = time_study(2, args.trials, args.steps)
        assert serial_values == parallel_values, f"Trial values differ: {serial_values} != {parallel_values}."
        speedups.append(serial_seconds / parallel_seconds)
        print(
            f"{args.trials} trials of {args.steps:,} steps: "
            f"{serial_seconds:.1f} s with one worker, {parallel_seconds:.1f} s with two"
        )
    print(f"Speed-up: {statistics.median(speedups):.2f}x (median of {args.repeats})")


if __name__ == "__main__":
    main()
