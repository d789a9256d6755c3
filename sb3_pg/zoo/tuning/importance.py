"""How much of the variance in a study's scores each hyperparameter explains."""

from collections.abc import Sequence

import pandas as pd
from optuna.distributions import CategoricalDistribution
from optuna.trial import FrozenTrial

_BIN_COUNT = 3


def compute_importances(trials: Sequence[FrozenTrial]) -> dict[str, float]:
    """Compute each parameter's one-way ANOVA effect size ε², largest first. Numeric values are grouped by quantile.

    Optuna's default, PED-ANOVA, contrasts the best trials with the other complete ones. It gives no importance to a
    choice that is so decisive that the sampler and pruner leave few complete trials without it.
    """
    scores = pd.Series([trial.value for trial in trials], dtype=float)
    total_sum_of_squares = ((scores - scores.mean()) ** 2).sum()
    distributions = {name: distribution for trial in trials for name, distribution in trial.distributions.items()}
    importances = {}
    for name, distribution in distributions.items():
        # A conditional parameter explains variance only among the trials that have it.
        values = pd.Series({i: trial.params[name] for i, trial in enumerate(trials) if name in trial.params})
        if isinstance(distribution, CategoricalDistribution):
            group_labels = values.map(repr)
        else:
            group_labels = (values.rank() - 1) * _BIN_COUNT // len(values)
        subset = scores[values.index]
        groups = subset.groupby(group_labels)
        group_means = groups.transform("mean")
        explained = ((group_means - subset.mean()) ** 2).sum()
        if residual_count := len(subset) - groups.ngroups:
            expected_by_chance = (groups.ngroups - 1) * ((subset - group_means) ** 2).sum() / residual_count
        else:
            expected_by_chance = explained
        importances[name] = max(float((explained - expected_by_chance) / total_sum_of_squares), 0.0)
    return dict(sorted(importances.items(), key=lambda item: -item[1]))
