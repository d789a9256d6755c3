"""Writes the tables and learning curves of docs/results.md from results.jsonl, which holds one record per run.

    python benchmarks/results.py --out results
    python benchmarks/results.py --merge logs/compare

--merge first adds the records in an output directory of ``sb3-pg compare`` to results.jsonl. Each one replaces the
record with the same section, env, method and seed. To remove a record, delete its line.
"""

import argparse
import json
from collections import defaultdict
from functools import cache
from operator import itemgetter
from pathlib import Path

import yaml
from rl_zoo3.utils import get_class_by_name
from torch import nn

from sb3_pg.zoo.comparison.report import format_results, summarize_records, write_report

BENCHMARK_DIRECTORY = Path(__file__).parent
RECORDS_PATH = BENCHMARK_DIRECTORY / "results.jsonl"
PLUGIN_ALGORITHMS = ("reinforce", "actor_critic")
FIRST_ORDER_METHOD = "reinforce, plain step"
FIRST_ORDER_OVERRIDES = {"natural_gradient": False, "learning_rate": "lin_0.003"}
ENV_IDS_BY_SECTION = {
    "mujoco": ["HalfCheetah-v5", "Hopper-v5", "Walker2d-v5", "Swimmer-v5", "Ant-v5"],
    "envpool": ["Acrobot-v1", "LunarLander-v3", "LunarLanderContinuous-v3", "BipedalWalker-v3"],
}
get_record_key = itemgetter("section", "env", "method", "seed")


@cache
def load_configs(path: Path) -> dict:
    return yaml.safe_load(path.read_text()) if path.is_file() else {}


def normalize_config(config: dict) -> dict:
    """Drops ``vec_env``, which is a flag, and evaluates ``*_kwargs`` code, whose formatting differs between files."""
    namespace = {"nn": nn, "get_class_by_name": get_class_by_name}
    return {
        key: eval(value, namespace) if key.endswith("_kwargs") and isinstance(value, str) else value
        for key, value in config.items()
        if key != "vec_env"
    }


def classify_record(record: dict) -> dict | None:
    """Returns the record's section and method, or None if it matches no current configuration.

    A record matches if each of its hyperparameters has the same value in the configuration. Keys that only the
    configuration has are ignored, so that pinning a constructor's former default does not invalidate a record.
    """
    algorithm, env_id = record["algorithm"], record["env"]
    recorded = normalize_config(record["hyperparameters"])
    if algorithm in PLUGIN_ALGORITHMS:
        section = next((name for name, env_ids in ENV_IDS_BY_SECTION.items() if env_id in env_ids), "classic")
        config_path = BENCHMARK_DIRECTORY.parent / "hyperparams" / f"{algorithm}.yml"
    else:
        section, config_path = "peers", BENCHMARK_DIRECTORY / f"zoo_{algorithm}.yml"
    config = normalize_config(load_configs(config_path).get(env_id, {}))
    if recorded.items() <= config.items():
        return {"section": section, "method": algorithm}
    if (section, algorithm) == ("mujoco", "reinforce") and recorded.items() <= (config | FIRST_ORDER_OVERRIDES).items():
        return {"section": section, "method": FIRST_ORDER_METHOD}
    return None


def round_curve(curve: dict) -> dict:
    """Rounds to integer timesteps and five significant digits, which is below the resolution of the plots."""
    return {
        "steps": [round(timestep) for timestep in curve["steps"]],
        "returns": [float(f"{mean_return:.5g}") for mean_return in curve["returns"]],
    }


def load_records() -> list[dict]:
    return [json.loads(line) for line in RECORDS_PATH.read_text().splitlines()]


def merge_records(run_paths: list[Path]) -> None:
    """Adds the records in ``run_paths`` to results.jsonl. Among files with the same key, the newest is kept."""
    records = {get_record_key(record): record for record in load_records()}
    for path in sorted(run_paths, key=lambda path: path.stat().st_mtime):
        record = json.loads(path.read_text())
        if classification := classify_record(record):
            record = classification | record | {"curve": round_curve(record["curve"])}
            records[get_record_key(record)] = record
        else:
            print(f"Skipped {path}: its hyperparameters match no current configuration.")
    RECORDS_PATH.write_text("".join(json.dumps(records[key], separators=(",", ":")) + "\n" for key in sorted(records)))


def group_records(records: list[dict]) -> dict[str, dict]:
    """Returns ``{section: {(env_id, method): records}}``."""
    sections = defaultdict(dict)
    for record in records:
        if classify_record(record) != {"section": record["section"], "method": record["method"]}:
            raise ValueError(
                f"Record {get_record_key(record)} does not match the current configuration. "
                f"Rerun and merge it, or delete it from {RECORDS_PATH}."
            )
        sections[record["section"]].setdefault((record["env"], record["method"]), []).append(record)
    mujoco_groups, peer_groups = sections["mujoco"], sections["peers"]
    for env_id in ENV_IDS_BY_SECTION["mujoco"]:  # a configuration with first-order updates needs no separate runs
        mujoco_groups.setdefault((env_id, FIRST_ORDER_METHOD), mujoco_groups[env_id, "reinforce"])
    peer_groups |= {
        (env_id, algorithm): mujoco_groups[env_id, algorithm]
        for env_id, _ in peer_groups
        for algorithm in PLUGIN_ALGORITHMS
    }
    return sections


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("results"), metavar="DIR", help="default: results")
    parser.add_argument("--merge", type=Path, metavar="DIR", help="the --out directory of sb3-pg compare")
    arguments = parser.parse_args()
    if arguments.merge:
        run_paths = list(arguments.merge.glob("runs/*.json"))
        if not run_paths:
            parser.error(f"--merge {arguments.merge} contains no runs/*.json files.")
        merge_records(run_paths)
    for section, groups in group_records(load_records()).items():
        output_directory = arguments.out / section
        output_directory.mkdir(parents=True, exist_ok=True)
        results = summarize_records(dict(sorted(groups.items())))
        write_report(results, output_directory)
        print(format_results(results))


if __name__ == "__main__":
    main()
