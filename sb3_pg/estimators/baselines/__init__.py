"""What is subtracted from the return. To add a baseline, subclass ``Baseline`` and pass the class."""

import inspect
from typing import Any

from sb3_pg.estimators.baselines.averages import LeaveOneOutBaseline, MovingAverageBaseline, NoBaseline, OptimalBaseline
from sb3_pg.estimators.baselines.base import Baseline, NetworkBaseline
from sb3_pg.estimators.baselines.linear import LinearFeatureBaseline
from sb3_pg.estimators.baselines.replay import ReplayValueBaseline
from sb3_pg.estimators.baselines.value import ValueFunctionBaseline
from sb3_pg.policies.network import Network
from sb3_pg.utils.validation import check_choice

BASELINES: dict[str, type[Baseline]] = {
    "none": NoBaseline,
    "moving_average": MovingAverageBaseline,
    "leave_one_out": LeaveOneOutBaseline,
    "linear": LinearFeatureBaseline,
    "value": ValueFunctionBaseline,
    "replay": ReplayValueBaseline,
    "optimal": OptimalBaseline,
}

__all__ = [
    "BASELINES",
    "Baseline",
    "LeaveOneOutBaseline",
    "LinearFeatureBaseline",
    "MovingAverageBaseline",
    "NetworkBaseline",
    "NoBaseline",
    "OptimalBaseline",
    "ReplayValueBaseline",
    "ValueFunctionBaseline",
    "create_baseline",
]


def create_baseline(baseline: Any, network: Network, kwargs: dict[str, Any] | None = None) -> Baseline:
    """An unfitted instance of ``baseline``, which is a key of ``BASELINES`` or a subclass of ``Baseline``."""
    if not (isinstance(baseline, type) and issubclass(baseline, Baseline)):
        check_choice("baseline", baseline, BASELINES, ", or a subclass of sb3_pg.Baseline")
        baseline = BASELINES[baseline]
    signature = inspect.signature(baseline)
    try:
        signature.bind(**(kwargs or {}))
    except TypeError as error:
        raise ValueError(f"baseline_kwargs must fit {baseline.__name__}{signature}: {error}.") from error
    instance = baseline(**(kwargs or {}))
    if isinstance(instance, NetworkBaseline):
        instance.network = network
    return instance
