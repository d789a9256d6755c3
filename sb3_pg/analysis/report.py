"""The results of a measurement, as records, a table and CSV."""

import csv
import io
from dataclasses import dataclass

import numpy as np

from sb3_pg.analysis.methods import Objective
from sb3_pg.analysis.statistics import Interval
from sb3_pg.utils.tables import format_markdown_table

_METRIC_NAMES = ("variance", "relative_variance", "snr", "cosine", "bias")


@dataclass(frozen=True)
class Measurement:
    """One estimator's metrics, for ĝ from a batch of N episodes."""

    label: str
    #: The gradient g that it is compared with.
    objective: Objective
    #: Whether E ĝ = g in theory, for any baseline values.
    is_unbiased: bool
    #: N · tr Cov(ĝ): the variance per episode, summed over the policy's parameters.
    variance: Interval
    #: ``variance`` divided by that of plain REINFORCE.
    relative_variance: Interval
    #: ‖E ĝ‖² / variance. Signal and noise are equal in a batch of 1 / snr episodes.
    snr: Interval
    #: E cos(ĝ, g).
    cosine: Interval
    #: ‖E ĝ − g‖ / ‖g‖, or None where g is not known exactly.
    bias: Interval | None


@dataclass(frozen=True)
class VarianceReport:
    """``report["linear"]`` is one estimator's measurement, and ``print(report)`` shows them all."""

    measurements: dict[str, Measurement]
    gamma: float
    n_episodes: int
    n_fit_episodes: int
    batch_episodes: int
    mean_return: float
    #: Whether the gradients that the estimators are compared with come from the env's transition table.
    is_exact: bool
    #: If ``is_exact``, the bias due to discounting: ‖surrogate − undiscounted‖ / ‖undiscounted‖.
    surrogate_bias: float | None

    def __getitem__(self, name: str) -> Measurement:
        return self.measurements[name]

    def __str__(self) -> str:
        metric_names = _METRIC_NAMES if self.is_exact else _METRIC_NAMES[:-1]
        rows = []
        for name, row in self.measurements.items():
            cells = [_format_interval(getattr(row, metric_name)) for metric_name in metric_names]
            rows.append([name, row.objective.name.lower(), "yes" if row.is_unbiased else "no", *cells])
        table = format_markdown_table(["estimator", "objective", "unbiased", *metric_names], rows)
        objectives = dict.fromkeys(row.objective for row in self.measurements.values())
        notes = [
            f"{self.n_episodes} episodes in batches of {self.batch_episodes}, mean return {self.mean_return:.4g}, "
            f"gamma {self.gamma:g}. Baselines were fitted on {self.n_fit_episodes} others. Brackets are 95% intervals.",
            "Objectives, computed from the env's transition table:"
            if self.is_exact
            else "Objectives, estimated from the other batches (no transition table describes this env, so no bias):",
            *(f"  {objective.name.lower()}: {objective.value}" for objective in objectives),
        ]
        if self.surrogate_bias:
            notes.append(f"As a gradient of the return, the surrogate itself has a bias of {self.surrogate_bias:.3g}.")
        if not self["plain"].variance.value:
            notes.append("Plain REINFORCE's gradient has zero variance. If rewards are rare, measure more episodes.")
        elif not self["leave_one_out"].variance.value:
            notes.append("All episodes had identical rewards, so the gradient estimates contain noise but no signal.")
        return "\n".join([table, *notes])

    def to_csv(self) -> str:
        """One row for each estimator, with ``_low`` and ``_high`` columns for each metric."""
        text = io.StringIO()
        writer = csv.writer(text, lineterminator="\n")
        suffixes = ("", "_low", "_high")
        writer.writerow(
            [
                "estimator",
                "objective",
                "unbiased",
                *(metric_name + suffix for metric_name in _METRIC_NAMES for suffix in suffixes),
            ]
        )
        for name, row in self.measurements.items():
            numbers = [
                number
                for metric_name in _METRIC_NAMES
                for number in getattr(row, metric_name) or [None] * len(suffixes)
            ]
            writer.writerow([name, row.objective.name.lower(), row.is_unbiased, *numbers])
        return text.getvalue()


def _format_interval(interval: Interval) -> str:
    return "-" if np.isnan(interval.value) else "{:.3g} [{:.3g}, {:.3g}]".format(*interval)
