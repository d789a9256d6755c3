"""Plotting the learning curves of models, run directories and comparisons."""

import glob
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gymnasium as gym
import matplotlib
import pandas as pd
from matplotlib import pyplot
from matplotlib.figure import Figure
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.monitor import load_results

from sb3_pg.algorithms.base import PolicyGradient
from sb3_pg.utils.files import report_damaged_file
from sb3_pg.zoo.comparison.curves import Curve, CurveSet, create_curve, draw_curves
from sb3_pg.zoo.comparison.report import CURVES_FILE_NAME, get_curve_sets, load_curve_sets


def plot_learning_curve(source: Any, *args: Any, **kwargs: Any) -> Figure:
    """Plot the returns of training episodes against env steps, and return the pyplot figure.

    :param source: one of:
        a trained or loaded ``Reinforce`` or ``ActorCritic``;
        a directory with monitor files, such as a run of ``sb3-pg train``;
        a list of models or such directories, which are the seeds of one method;
        a dict of any of these by label;
        the result of ``compare_methods``, or its output directory;
        an env id or a function that creates an env, to call ``compare_methods(source, *args, **kwargs)`` first
    """
    is_env_id = isinstance(source, str) and not Path(source).exists() and (args or kwargs or source in gym.registry)
    if is_env_id or callable(source):
        from sb3_pg.zoo.comparison.runner import compare_methods  # deferred, since importing the Zoo patches Gymnasium

        source = compare_methods(source, *args, **kwargs)
    elif args or kwargs:
        raise TypeError(f"plot_learning_curve takes further arguments only after an env; got {[*args, *kwargs]}.")

    if isinstance(source, pd.DataFrame):
        if source.empty or not {"env", "method", "curves"} <= set(source.columns):
            raise ValueError("The DataFrame must have a row, and the columns env, method and curves of a comparison.")
        curve_sets = get_curve_sets(source)
    elif isinstance(source, str | os.PathLike) and Path(source, CURVES_FILE_NAME).is_file():
        curve_sets = load_curve_sets(Path(source))
    else:
        groups = source if isinstance(source, Mapping) and source else {"": source}
        curve_sets = {
            ("", str(label)): CurveSet(list(map(_load_curve, runs if isinstance(runs, list | tuple) else [runs])))
            for label, runs in groups.items()
        }
        if not all(curves.runs for curves in curve_sets.values()):
            raise ValueError("plot_learning_curve got an empty list of runs.")
    return draw_curves(pyplot.figure(FigureClass=_NotebookFigure), curve_sets)


class _NotebookFigure(Figure):
    def _repr_mimebundle_(self, **_kwargs: Any) -> dict[str, Any]:
        """Jupyter shows a cell's value and then every open figure, which would show this one twice."""
        if "inline" in matplotlib.get_backend():
            pyplot.close(self)
        return {}


def _load_curve(run: Any) -> Curve:
    if isinstance(run, PolicyGradient):
        if not run.training_state.episode_history:
            raise ValueError(
                f"The model has recorded no episodes in {run.num_timesteps} timesteps. Call learn() until one ends, "
                "and wrap a VecEnv whose envs have no Monitor in VecMonitor."
            )
        return create_curve(run.training_state.episode_history)
    if isinstance(run, BaseAlgorithm):
        raise ValueError(
            f"{type(run).__name__} keeps no learning curve. Pass the directory of its Monitor, or use compare_methods."
        )
    if not isinstance(run, str | os.PathLike):
        raise ValueError(f"A run must be a model or a directory with monitor files; got {run!r}.")
    episodes = _read_monitor_files(Path(run))
    return create_curve([(step, value, 1) for step, value in zip(episodes["l"].cumsum(), episodes["r"], strict=True)])


def _read_monitor_files(directory: Path) -> pd.DataFrame:
    """The episodes of all envs, in the order in which they ended."""
    if not any(directory.glob("*monitor.csv")):
        raise FileNotFoundError(f"{directory} is not a directory with *monitor.csv files or {CURVES_FILE_NAME}.")
    with report_damaged_file(directory):
        episodes = load_results(glob.escape(str(directory)))
    if episodes.empty:
        raise ValueError(f"The monitor files in {directory} hold no episodes yet.")
    return episodes
