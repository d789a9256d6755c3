"""The estimators that are measured, each with its target gradient."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum

import numpy as np

from sb3_pg.algorithms.base import PolicyGradient
from sb3_pg.analysis.isolation import copy_network
from sb3_pg.estimators.baselines import (
    BASELINES,
    LinearFeatureBaseline,
    NoBaseline,
    ValueFunctionBaseline,
    create_baseline,
)
from sb3_pg.estimators.baselines.groups import GroupBaseline
from sb3_pg.estimators.batch import Batch
from sb3_pg.estimators.estimator import Estimator
from sb3_pg.policies.network import Network

_CRITIC_FIT_ITERATIONS = 5


class Objective(Enum):
    """The three gradients that an estimator can target. With γ = 1 they are the same."""

    UNDISCOUNTED = "the gradient of the expected return"
    DISCOUNTED = "the gradient of the expected discounted return"
    SURROGATE = "the mean of discounted reward-to-go without the factor gamma^t, which is the usual practice"


@dataclass(frozen=True, eq=False)
class Method:
    """An estimator, with its label in reports."""

    label: str
    estimator: Estimator

    @property
    def objective(self) -> Objective:
        estimator = self.estimator
        if estimator.gamma == 1:
            return Objective.UNDISCOUNTED
        return Objective.DISCOUNTED if estimator.total_return or estimator.discount_gradient else Objective.SURROGATE

    @property
    def group_size(self) -> int:
        """The number of episodes that share a reset seed."""
        return self.estimator.baseline.group_size if isinstance(self.estimator.baseline, GroupBaseline) else 1

    @property
    def compares_episodes(self) -> bool:
        """Whether an episode's weights depend on episodes of its batch outside its own group."""
        return self.estimator.gae_lambda is None and self.estimator.baseline.compares_episodes and self.group_size == 1

    def compute_step_weights(self, batch: Batch) -> np.ndarray:
        """Return w_t, of shape (n,). If the baseline cancels the return up to rounding error, return zeros."""
        estimate = self.estimator.compute_advantages(batch)
        is_rounding_error = np.abs(estimate.advantages).max() < 1e-12 * np.abs(estimate.batch.returns).max()
        return estimate.step_weights * (not is_rounding_error)

    def fit_baseline(self, batch: Batch, rng: np.random.Generator) -> None:
        """A critic takes several iterations, as it would in training."""
        estimator = self.estimator
        if estimator.gae_lambda is not None:  # λ = 1 targets depend least on the critic and converge fastest
            estimator = replace(estimator, gae_lambda=1.0)
        for _ in range(_CRITIC_FIT_ITERATIONS if isinstance(estimator.baseline, ValueFunctionBaseline) else 1):
            estimator.fit_baseline(estimator.compute_advantages(batch).batch, rng)


def create_standard_methods(
    model: PolicyGradient, network: Network, gae_lambdas: Sequence[float], group_size: int | None = None
) -> dict[str, Method]:
    """Create the methods from plain REINFORCE to GAE, with unfitted baselines. Critics are fitted on policy copies."""
    gamma, no_baseline = model.gamma, NoBaseline()
    base_estimator = Estimator(no_baseline, gamma, discount_gradient=model.discount_gradient)
    methods = {
        "plain": Method("Plain REINFORCE", Estimator(no_baseline, gamma, total_return=True)),
        "plain_undiscounted": Method("Plain REINFORCE, γ = 1", Estimator(no_baseline, 1.0, total_return=True)),
        "reward_to_go": Method("Reward-to-go, γ = 1", Estimator(no_baseline, 1.0)),
        "discounted": Method("Discounted reward-to-go", Estimator(no_baseline, gamma)),
        "discount_gradient": Method("… weighted by γ^t", replace(base_estimator, discount_gradient=True)),
    }
    for name in BASELINES:
        if name != "none":
            trains_network = issubclass(BASELINES[name], ValueFunctionBaseline)
            baseline = create_baseline(name, copy_network(model, in_standard_units=True) if trains_network else network)
            methods[name] = Method(f"Baseline: {name}", replace(base_estimator, baseline=baseline))
    if group_size is not None:
        estimator = replace(base_estimator, baseline=GroupBaseline(group_size))
        methods["group"] = Method(f"Baseline: groups of {group_size}", estimator)
    critic = create_baseline("value", copy_network(model, in_standard_units=True))
    for gae_lambda in gae_lambdas:
        estimator = replace(base_estimator, baseline=critic, gae_lambda=gae_lambda)
        methods[f"gae_{gae_lambda:g}"] = Method(f"GAE, λ = {gae_lambda:g}", estimator)
    return methods


def create_model_method(model: PolicyGradient, network: Network) -> Method:
    """The model's estimator, with a copy of its baseline in its current state."""
    estimator, baseline = model.create_estimator(), model.create_baseline(network)
    baseline.load_state_dict(copy.deepcopy(estimator.baseline.state_dict()))
    label = f"This model ({model.algorithm if model.num_timesteps else 'untrained'})"
    return Method(label, replace(estimator, baseline=baseline))


def create_reference_methods(gamma: float) -> dict[Objective, Method]:
    """For each objective, an unbiased estimator of low variance, whose mean approximates the exact gradient."""
    discounted = Estimator(LinearFeatureBaseline(), gamma)
    estimators = (discounted, replace(discounted, discount_gradient=True), Estimator(LinearFeatureBaseline(), 1.0))
    return {method.objective: method for method in (Method("", estimator) for estimator in estimators)}
