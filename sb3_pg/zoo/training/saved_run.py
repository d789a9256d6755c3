"""The configuration and statistics that a run saved beside its model."""

import sys
from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from sb3_pg.utils.files import write_atomically
from sb3_pg.zoo.config.hyperparameters import ZOO_KEYS, validate_config
from sb3_pg.zoo.config.parsing import HyperparameterConfig
from sb3_pg.zoo.config.passwords import redact_password, redact_passwords
from sb3_pg.zoo.training.normalization import find_config_directory, find_statistics


@dataclass(frozen=True)
class SavedRun:
    model_path: Path
    env_name: str

    @property
    def config_directory(self) -> Path:
        return find_config_directory(self.model_path, self.env_name)

    @property
    def statistics_path(self) -> Path | None:
        return find_statistics(self.model_path, self.env_name)

    def load_arguments(self) -> dict[str, Any]:
        """Load the run's command-line arguments; empty for a model saved outside the Zoo."""
        return _load_mapping(self.config_directory / "args.yml")

    def load_raw_config(self) -> HyperparameterConfig:
        return _load_mapping(self.config_directory / "config.yml")

    def check_readable(self) -> None:
        self.load_arguments()
        self.load_raw_config()

    def load_config(self, algo: str) -> HyperparameterConfig:
        """Load the run's validated hyperparameters; empty for a model saved outside the Zoo."""
        if (saved_algo := self.load_arguments().get("algo", algo)) != algo:
            raise ValueError(f"{self.model_path} was trained with --algo {saved_algo}, not {algo}.")
        config = self.load_raw_config()
        return validate_config(config, algo) if "policy" in config else {}

    def check_compatible(self, algo: str, config: HyperparameterConfig, overrides: HyperparameterConfig) -> None:
        """Reject a ``config`` that the saved weights cannot be trained under."""
        saved = self.load_config(algo) or {key: config[key] for key in config.keys() - overrides.keys()}
        for key in ("policy", "policy_kwargs"):
            if config.get(key) and config[key] != saved.get(key):
                raise ValueError(
                    f"{key} cannot change when an agent is continued; the saved value is {saved.get(key)}."
                )
        if config.get("normalize") and saved.get("normalize") and _get_norm_obs(config) != _get_norm_obs(saved):
            raise ValueError(
                f"norm_obs={_get_norm_obs(config)} differs from the saved norm_obs={_get_norm_obs(saved)}."
            )
        has_statistics = self.statistics_path is not None
        # A VecNormalize in vec_env_wrapper also uses them.
        if has_statistics != bool(config.get("normalize")) and not (
            has_statistics and config.get("vec_env_wrapper") and not saved.get("normalize")
        ):
            raise ValueError(
                f"{self.model_path} has {'' if has_statistics else 'no '}VecNormalize statistics, "
                f"so it must continue with normalize:{has_statistics}."
            )


def write_run_config(directory: Path, config: HyperparameterConfig, arguments: dict[str, Any]) -> None:
    """Write the files that the Zoo writes for a run, without any database password."""
    command = redact_passwords(sys.orig_argv)
    arguments = arguments | {"storage": arguments.get("storage") and redact_password(arguments["storage"])}
    if "command" in arguments:  # --track adds it
        arguments["command"] = command
    write_atomically(directory / "command.txt", command.encode(errors="backslashreplace"))
    # args.yml is last: it marks the configuration as complete.
    for name, mapping in (("config.yml", select_storable_keys(config)), ("args.yml", arguments)):
        write_atomically(directory / name, yaml.dump(OrderedDict(sorted(mapping.items()))).encode())


def select_storable_keys(config: HyperparameterConfig) -> HyperparameterConfig:
    """Select what the Zoo can read back from ``config.yml``. The model's zip holds the algorithm's arguments anyway."""
    return {key: value for key, value in config.items() if _is_storable(key, value)}


def _is_storable(key: str, value: Any) -> bool:
    if key in ZOO_KEYS:
        return value is not None
    try:
        yaml.unsafe_load(yaml.dump(value))
    except yaml.YAMLError:  # a lambda, or a class that cannot be imported
        return False
    return True


def _load_mapping(path: Path) -> dict[str, Any]:
    if not path.is_file():
        return {}
    try:
        mapping = yaml.unsafe_load(path.read_bytes())  # the Zoo writes Python tags
    except yaml.YAMLError as error:
        raise ValueError(f"{path} is damaged, or names a class that cannot be imported: {error}") from error
    if not isinstance(mapping, dict):
        raise ValueError(f"{path} is damaged: it must contain a mapping; got {mapping!r}.")
    return dict(mapping)


def _get_norm_obs(config: HyperparameterConfig) -> bool:
    return config["normalize"].get("norm_obs", True) if isinstance(config["normalize"], dict) else True
