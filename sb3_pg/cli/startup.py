"""Importing torch, SB3 and RL Zoo, which takes most of the time of a short command."""

import gc
import importlib
import sys
from types import ModuleType


def import_libraries() -> None:
    """Import the Zoo without garbage collection or Optuna's plots. A process that has it already is left as it is."""
    if "rl_zoo3" in sys.modules or "optuna" in sys.modules:
        return
    gc.disable()
    # This would import pyplot, for two plots in a method that TuningManager overrides.
    placeholder = sys.modules["optuna.visualization"] = ModuleType("optuna.visualization")
    vars(placeholder).update(plot_optimization_history=None, plot_param_importances=None)
    try:
        importlib.import_module("rl_zoo3.exp_manager")
    finally:
        del sys.modules["optuna.visualization"]
        gc.freeze()  # modules live until exit, so later collections, the one at exit included, can skip them
        gc.enable()
