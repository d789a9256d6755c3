"""Pairing every saved model with the ``VecNormalize`` statistics of the same moment."""

import pickle
import re
from pathlib import Path

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecNormalize

from sb3_pg.utils.files import report_damaged_file, write_atomically


def get_statistics_path(model_path: str | Path, env_name: str) -> Path:
    """Return the path of the statistics that belong to the model saved at ``model_path``."""
    model_path = Path(model_path)
    if model_path.stem in ("best_model", "last_model"):
        return model_path.with_name(f"{model_path.stem}_vecnormalize.pkl")
    if checkpoint := re.fullmatch(r"(.*)_(\d+_steps)", model_path.stem):  # as SB3's CheckpointCallback names them
        return model_path.with_name(f"{checkpoint[1]}_vecnormalize_{checkpoint[2]}.pkl")
    return model_path.parent / env_name / "vecnormalize.pkl"


def find_config_directory(model_path: str | Path, env_name: str) -> Path:
    """Find the directory of the run's ``config.yml``. It is named after the run's env, which may differ."""
    directory = Path(model_path).parent / env_name
    arguments_paths = list(directory.parent.glob("*/args.yml"))
    return arguments_paths[0].parent if len(arguments_paths) == 1 and not directory.is_dir() else directory


def find_statistics(model_path: str | Path, env_name: str) -> Path | None:
    """Find the model's own statistics, or else its run's, which are all that the unpatched Zoo saves."""
    candidates = (
        get_statistics_path(model_path, env_name),
        find_config_directory(model_path, env_name) / "vecnormalize.pkl",
    )
    return next((path for path in candidates if path.is_file()), None)


def load_statistics(path: Path) -> VecNormalize:
    """Load a normalizer that wraps no env yet."""
    with report_damaged_file(path):
        normalizer = pickle.loads(path.read_bytes())
    if not isinstance(normalizer, VecNormalize):
        raise ValueError(f"{path} must contain a VecNormalize; got {type(normalizer).__name__}.")
    return normalizer


def save_statistics(model: BaseAlgorithm, model_path: str | Path, env_name: str) -> None:
    if (normalizer := model.get_vec_normalize_env()) is not None:
        write_atomically(get_statistics_path(model_path, env_name), pickle.dumps(normalizer))
