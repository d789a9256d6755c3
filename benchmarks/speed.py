"""Times sb3-pg and its peers on one core, and prints Markdown tables. Run it on an idle Linux machine.

pip install ".[envpool,box2d,mujoco]"
python -m venv .venv-peers && .venv-peers/bin/pip install -r benchmarks/requirements-peers.txt
python benchmarks/speed.py [learn predict threshold commands side_by_side] [--only CartPole]
"""

import argparse
import os
import sys
import warnings
from functools import partial
from pathlib import Path

import processes
from peer_process import DEFAULT_PEER_PYTHON, PeerProcess

from sb3_pg.utils.tables import format_markdown_table


def format_table(rows: list[dict]) -> str:
    columns = list(dict.fromkeys(key for row in rows for key in row))
    return format_markdown_table(columns, [[row.get(key, "") for key in columns] for row in rows])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sections", nargs="*", help="default: all")
    parser.add_argument("--only", default="", help="run only the rows whose name contains this substring")
    parser.add_argument("--runs", type=int, default=5, help="number of runs or seeds per median")
    parser.add_argument(
        "--peer-python",
        type=Path,
        metavar="PATH",
        default=DEFAULT_PEER_PYTHON,
        help="interpreter that has SBX and Tianshou",
    )
    arguments = parser.parse_args()

    # Set before torch and JAX size their thread pools.
    os.sched_setaffinity(0, {max(processes.ALL_CORES)})
    os.environ["OMP_NUM_THREADS"] = "1"
    import threadpoolctl
    import threshold
    import throughput

    threadpoolctl.threadpool_limits(1)
    warnings.simplefilter("ignore")
    with PeerProcess(arguments.peer_python) as peer_process:
        benchmarks = {
            "learn": partial(throughput.benchmark_learn, peer_process),
            "predict": throughput.benchmark_predict,
            "threshold": partial(threshold.benchmark_time_to_threshold, peer_process),
            "commands": processes.benchmark_commands,
            "side_by_side": processes.benchmark_concurrent_processes,
        }
        if unknown_sections := set(arguments.sections) - benchmarks.keys():
            parser.error(f"sections must be among {list(benchmarks)}; got {sorted(unknown_sections)}.")
        for name in arguments.sections or benchmarks:
            rows = []
            for row in benchmarks[name](arguments.runs, arguments.only):
                print(*row.values(), sep="  ", file=sys.stderr, flush=True)
                rows.append(row)
            print(f"\n{format_table(rows)}\n", flush=True)


if __name__ == "__main__":
    main()
