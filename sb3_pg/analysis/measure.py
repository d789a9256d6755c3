"""Measuring every estimator on the same episodes."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from tqdm import tqdm

from sb3_pg.algorithms.base import PolicyGradient
from sb3_pg.analysis.exact import TabularMdp
from sb3_pg.analysis.gradients import sum_weighted_gradients
from sb3_pg.analysis.isolation import copy_network, create_isolated_collector
from sb3_pg.analysis.methods import (
    Method,
    Objective,
    create_model_method,
    create_reference_methods,
    create_standard_methods,
)
from sb3_pg.analysis.report import Measurement, VarianceReport
from sb3_pg.analysis.statistics import (
    GradientAccumulator,
    Interval,
    compute_jackknife_interval,
    compute_log_jackknife_interval,
    estimate_mean_norm,
    widen_cosine_interval,
)
from sb3_pg.envs.spaces import count_values
from sb3_pg.estimators.baselines.groups import compute_group_indices
from sb3_pg.estimators.batch import Batch
from sb3_pg.policies.network import Network
from sb3_pg.rollouts.collector import Collector
from sb3_pg.utils.runtime import limit_blas_threads
from sb3_pg.utils.validation import check_integer, check_range

_MIN_GROUPS, _MAX_GROUPS = 10, 50
_DEFAULT_BATCH_EPISODES, _MAX_DEFAULT_EPISODES = 8, 1000
_DEFAULT_STEPS, _DEFAULT_FIT_STEPS, _MAX_FIT_VALUES = 100_000, 50_000, 2**27


def measure_variance(
    model: PolicyGradient,
    env: Any = None,
    *,
    n_episodes: int | None = None,
    n_fit_episodes: int | None = None,
    batch_episodes: int | None = None,
    group_size: int | None = None,
    gae_lambdas: Sequence[float] = (1.0, 0.95, 0.8, 0.0),
    seed: int = 0,
    progress_bar: bool = False,
) -> VarianceReport:
    """The variance, signal-to-noise ratio, cosine and bias of each estimator at the model's current parameters.

    The model and its env are not modified.

    :param env: the env to sample episodes from; by default a copy of the model's env
    :param n_episodes: the episodes measured, rounded up to equal groups of batches; by default about 100,000 steps
    :param n_fit_episodes: separate episodes for fitting baselines and critics; by default about 50,000 steps
    :param batch_episodes: N, the episodes in one ĝ; by default 8, rounded up to a multiple of the number of envs
    :param group_size: K; also measure the group baseline, on as many other episodes in groups that share a reset seed.
        By default it is the model's. ``batch_episodes`` must be a multiple of it, and by default is K times ``n_envs``
    :param gae_lambdas: the values of λ at which GAE is measured
    """
    if not isinstance(model, PolicyGradient):
        raise ValueError(f"model must be a Reinforce or an ActorCritic; got {type(model).__name__}.")
    check_integer("n_episodes", n_episodes, optional=True)
    check_integer("n_fit_episodes", n_fit_episodes, minimum=2, optional=True)
    check_integer("batch_episodes", batch_episodes, minimum=2, optional=True)
    check_integer("seed", seed, minimum=0)
    check_integer("group_size", group_size, minimum=2, optional=True)
    model_group_size = getattr(model, "group_size", None)
    group_size = group_size or model_group_size
    batch_multiple = math.lcm(group_size or 1, model_group_size or 1)
    if batch_episodes is not None and batch_episodes % batch_multiple:
        raise ValueError(f"batch_episodes={batch_episodes} must be a multiple of the group size, {batch_multiple}.")
    for gae_lambda in gae_lambdas:
        check_range("Each of gae_lambdas", gae_lambda, 0, 1)

    rng = np.random.default_rng(seed)
    with create_isolated_collector(model, env, rng) as collector, limit_blas_threads():
        sampler = _EpisodeSampler(model, collector)
        network, gamma, n_envs = copy_network(model, in_standard_units=True), model.gamma, collector.env.num_envs
        batch_episodes = batch_episodes or _round_up(_DEFAULT_BATCH_EPISODES, n_envs * batch_multiple)
        # Derive episode counts from a pilot batch. Stopping at a step count would oversample short episodes.
        mean_episode_length = len(sampler.collect_batch(batch_episodes)) / batch_episodes
        n_episodes = n_episodes or min(math.ceil(_DEFAULT_STEPS / mean_episode_length), _MAX_DEFAULT_EPISODES)
        fit_steps = min(_DEFAULT_FIT_STEPS, _MAX_FIT_VALUES // count_values(model.observation_space))
        n_fit_episodes = n_fit_episodes or int(np.clip(fit_steps / mean_episode_length, 2, _MAX_DEFAULT_EPISODES // 2))

        methods = create_standard_methods(model, network, gae_lambdas, group_size)
        reference_methods = create_reference_methods(gamma)
        for size, subset in _index_by_group_size(methods, reference_methods).items():
            _fit_baselines(subset, sampler.collect_batch(_round_up(n_fit_episodes, size), size), rng)
        methods["model"] = create_model_method(model, network)

        n_batches = max(math.ceil(n_episodes / batch_episodes), _MIN_GROUPS)
        group_batches = math.ceil(n_batches / _MAX_GROUPS)
        n_groups = math.ceil(n_batches / group_batches)
        accumulators: dict[Method, GradientAccumulator] = {}
        for _ in tqdm(range(n_groups * group_batches), "Measuring", unit="batch", disable=not progress_bar):
            for size, subset in _index_by_group_size(methods, reference_methods).items():
                _add_batch(accumulators, subset, network, sampler.collect_batch(batch_episodes, size), n_groups)

        targets = {objective: accumulators[method].compute_means() for objective, method in reference_methods.items()}
        exact_gradients = sampler.mdp.compute_gradients(network, gamma) if sampler.mdp else {}
        targets |= {objective: np.tile(gradient, (n_groups, 1)) for objective, gradient in exact_gradients.items()}

    # gSDE reuses its noise across steps, so the log-probabilities do not sum to the episode's log-likelihood.
    has_exact_log_probs = not model.use_sde or model.sde_sample_freq == 1
    with np.errstate(divide="ignore", invalid="ignore"):  # the gradient is 0 if every reward is 0
        plain_variances = accumulators[methods["plain"]].compute_variances()
        measurements = {
            name: _create_measurement(
                method,
                accumulators[method],
                plain_variances,
                targets[method.objective],
                bool(exact_gradients),
                has_exact_log_probs,
            )
            for name, method in methods.items()
        }
        undiscounted, surrogate = exact_gradients.get(Objective.UNDISCOUNTED), exact_gradients.get(Objective.SURROGATE)
        surrogate_bias = (
            None
            if undiscounted is None
            else float(np.linalg.norm(surrogate - undiscounted) / np.linalg.norm(undiscounted))
        )
    return VarianceReport(
        measurements,
        gamma=gamma,
        n_episodes=n_groups * group_batches * batch_episodes,
        n_fit_episodes=n_fit_episodes,
        batch_episodes=batch_episodes,
        mean_return=sampler.total_reward / sampler.n_episodes,
        is_exact=bool(exact_gradients),
        surrogate_bias=surrogate_bias,
    )


class _EpisodeSampler:
    """Samples complete episodes with the training collector, and checks them against the env's transition table."""

    def __init__(self, model: PolicyGradient, collector: Collector) -> None:
        self._model, self._collector = model, collector
        # The table describes only policies that depend on the current state alone.
        self.mdp = None if collector.network.is_recurrent else TabularMdp.from_env(collector.env)
        self.n_episodes, self.total_reward = 0, 0.0

    def collect_batch(self, n_episodes: int, group_size: int = 1) -> Batch:
        criterion = self._model.create_episode_criterion(n_episodes, self._collector.env.num_envs)
        if group_size > 1:
            criterion = criterion.split_into_groups(group_size, self._collector.rng)
        rollout = self._collector.collect_rollout(criterion)
        assert rollout is not None
        self._collector.state.final_infos.clear()
        batch = Batch.from_rollout(rollout)
        if self.mdp is not None and not self.mdp.matches_batch(batch):
            self.mdp = None
        self.n_episodes += n_episodes
        self.total_reward += float(rollout.rewards[rollout.valid_steps].sum())
        return batch


def _round_up(count: int, multiple: int) -> int:
    return math.ceil(count / multiple) * multiple


def _index_by_group_size(*method_tables: dict[Any, Method]) -> dict[int, list[Method]]:
    """Methods with the same group size share their episodes. Groups would change the variance of the others."""
    methods = [method for table in method_tables for method in table.values()]
    return {each.group_size: [m for m in methods if m.group_size == each.group_size] for each in methods}


def _fit_baselines(methods: list[Method], batch: Batch, rng: np.random.Generator) -> None:
    for method in {id(method.estimator.baseline): method for method in methods}.values():  # some share a baseline
        method.fit_baseline(batch, rng)


def _add_batch(
    accumulators: dict[Method, GradientAccumulator],
    methods: list[Method],
    network: Network,
    batch: Batch,
    n_groups: int,
) -> None:
    weights = np.array([method.compute_step_weights(batch) for method in methods])
    group_size = methods[0].group_size  # a group is the independent sample
    gradients = sum_weighted_gradients(network, batch, weights / group_size, compute_group_indices(batch, group_size))
    for index, method in enumerate(methods):
        if method not in accumulators:
            accumulators[method] = GradientAccumulator(
                n_groups, gradients.shape[2], is_coupled=method.compares_episodes, row_episodes=group_size
            )
        accumulators[method].add_gradients(gradients[:, index])


def _create_measurement(
    method: Method,
    accumulator: GradientAccumulator,
    plain_variances: np.ndarray,
    target: np.ndarray,
    is_exact: bool,
    has_exact_log_probs: bool,
) -> Measurement:
    """:param target: (G, gradient_size), each group's estimate of the objective's gradient"""
    is_unbiased = has_exact_log_probs and method.estimator.gae_lambda is None
    variances, means = accumulator.compute_variances(), accumulator.compute_means()
    variance = compute_log_jackknife_interval(variances)
    # An unbiased estimator's expectation equals the target, whose estimate is less noisy than the sample mean.
    signal = np.square(estimate_mean_norm(target if is_unbiased else means))
    bias = np.divide(estimate_mean_norm(means - target), np.linalg.norm(target[0]))
    cosine = compute_jackknife_interval(accumulator.compute_cosines(target))
    return Measurement(
        label=method.label,
        objective=method.objective,
        is_unbiased=is_unbiased,
        variance=variance,
        relative_variance=compute_log_jackknife_interval(variances / plain_variances),
        snr=Interval(*(signal / [variance.value, variance.high, variance.low]).tolist()),
        cosine=Interval(*np.clip(cosine if is_exact else widen_cosine_interval(cosine, target), -1, 1).tolist()),
        bias=Interval(*bias.tolist()) if is_exact else None,
    )
