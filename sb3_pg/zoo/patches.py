"""Every patch of RL Zoo. Its scripts build their parsers and managers internally, and take no arguments."""

import argparse
import glob
import runpy
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, NoReturn
from unittest.mock import patch

import rl_zoo3.enjoy
import rl_zoo3.train
from rl_zoo3.hyperparams_opt import HYPERPARAMS_CONVERTER, HYPERPARAMS_SAMPLER
from stable_baselines3.common.monitor import get_monitor_files

from sb3_pg.zoo.config.algorithms import ADDED_ALGORITHMS, PLUGIN_ALGORITHMS
from sb3_pg.zoo.config.options import TrainOptions
from sb3_pg.zoo.config.parsing import StoreOverrides
from sb3_pg.zoo.config.passwords import redact_password
from sb3_pg.zoo.playback.steps import Playback
from sb3_pg.zoo.tuning.manager import TuningManager
from sb3_pg.zoo.tuning.search_spaces import SAMPLERS, convert_sampled_params


@cache
def register_algorithms() -> None:
    """Apply the patches that last for the whole process."""
    rl_zoo3.ALGOS.update(ADDED_ALGORITHMS)
    HYPERPARAMS_SAMPLER.update(SAMPLERS)
    HYPERPARAMS_CONVERTER.update(dict.fromkeys(PLUGIN_ALGORITHMS, convert_sampled_params))
    vars(rl_zoo3.train).update(ExperimentManager=TuningManager, StoreDict=StoreOverrides)
    vars(rl_zoo3.enjoy).update(_create_playback_patches(records_video=False))


def run_train_script(argv: list[str], options: TrainOptions) -> None:
    create_manager = partial(TuningManager, options=options)
    with _patch_arguments("train", argv), patch.object(rl_zoo3.train, "ExperimentManager", create_manager):
        rl_zoo3.train.train()


def run_enjoy_script(argv: list[str]) -> None:
    with _patch_arguments("enjoy", argv):
        rl_zoo3.enjoy.enjoy()


def run_record_video_script(argv: list[str]) -> None:
    patches = _create_playback_patches(records_video=True)
    with _patch_arguments("record_video", argv), patch.multiple("rl_zoo3.utils", **patches):
        runpy.run_module("rl_zoo3.record_video", run_name="__main__")  # the script defines no function


def run_plot_train_script(argv: list[str]) -> None:
    """Run the script, and leave its figure open without showing it."""
    # rl_zoo3.plots imports this optional package whenever it is installed, and the import fails under pandas 3.
    sys.modules.setdefault("rliable", None)  # type: ignore[arg-type]
    from rl_zoo3.plots import plot_train

    with (
        _patch_arguments("plot_train", argv),
        patch("matplotlib.pyplot.show"),
        patch("stable_baselines3.common.monitor.get_monitor_files", lambda path: get_monitor_files(glob.escape(path))),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "No artists with labels")
        plot_train()


def _create_playback_patches(*, records_video: bool) -> dict[str, Any]:
    playback = Playback(records_video=records_video)
    return {
        "get_model_path": playback.find_model_path,
        "create_test_env": playback.create_env,
        "ALGOS": playback.get_model_loaders(),
        "StoreDict": StoreOverrides,
    }


@contextmanager
def _patch_arguments(command: str, argv: list[str]) -> Iterator[None]:
    """Make a script's parser read ``argv``, and raise on a usage error instead of printing all its flags."""
    register_algorithms()
    with (
        patch.object(sys, "argv", [f"sb3-pg {command}", *argv]),
        patch.object(sys, "orig_argv", list(map(redact_password, sys.orig_argv))),  # --track uploads it
        patch.object(argparse.ArgumentParser, "error", _raise_usage_error),
    ):
        yield


def _raise_usage_error(_parser: argparse.ArgumentParser, message: str) -> NoReturn:
    raise ValueError(message)
