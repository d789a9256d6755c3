"""Measuring the variance and bias of gradient estimators, at fixed parameters or during training."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sb3_pg.analysis.callback import GradientVarianceCallback
    from sb3_pg.analysis.measure import measure_variance
    from sb3_pg.analysis.plot import plot_variance
    from sb3_pg.analysis.report import Measurement, VarianceReport

__all__ = ["GradientVarianceCallback", "Measurement", "VarianceReport", "measure_variance", "plot_variance"]

# Imported lazily, so that `sb3-pg variance --help` does not import torch.
_MODULE_BY_NAME = dict(zip(__all__, ["callback", "report", "report", "measure", "plot"], strict=True))


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)
