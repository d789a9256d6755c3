"""Tests of confidence intervals and gradient sums on data with known statistics."""

import numpy as np
import pytest
import torch as th
from helpers import get_all_inputs, get_trainable_actor_parameters
from hypothesis import given
from hypothesis import strategies as st

from sb3_pg import Reinforce
from sb3_pg.analysis.gradients import MAX_GRADIENT_SIZE, sum_weighted_gradients
from sb3_pg.analysis.statistics import (
    GradientAccumulator,
    compute_jackknife_interval,
    compute_log_jackknife_interval,
    estimate_mean_norm,
    widen_cosine_interval,
)
from sb3_pg.policies.network import Network


def create_accumulator(batches, n_groups, is_coupled):
    accumulator = GradientAccumulator(n_groups, batches.shape[2], is_coupled)
    for batch in batches:
        accumulator.add_gradients(batch)
    return accumulator


@given(st.integers(3, 8), st.integers(1, 3), st.integers(2, 5), st.integers(0, 1000))
def test_accumulator_matches_sample_variance(n_groups, group_batches, n_episodes, seed):
    batches = np.random.default_rng(seed).normal(3, 1, (n_groups * group_batches, n_episodes, 4))
    variances = create_accumulator(batches, n_groups, False).compute_variances()
    assert variances[0] == pytest.approx(batches.reshape(-1, 4).var(axis=0, ddof=1).sum())
    without_first = np.delete(batches, slice(0, None, n_groups), axis=0)
    assert variances[1] == pytest.approx(without_first.reshape(-1, 4).var(axis=0, ddof=1).sum())
    by_batch = n_episodes * batches.mean(axis=1).var(axis=0, ddof=1).sum()
    assert create_accumulator(batches, n_groups, True).compute_variances()[0] == pytest.approx(by_batch)


def test_variance_intervals_cover_when_episodes_are_coupled():
    rng, covered_count = np.random.default_rng(0), 0
    for _ in range(300):
        batches = rng.normal(size=(30, 4, 3)) + rng.normal(size=(30, 1, 3))  # noise shared within a batch
        _, low, high = compute_log_jackknife_interval(create_accumulator(batches, 30, True).compute_variances())
        covered_count += low <= 3 * (1 + 4) <= high
    assert 0.91 < covered_count / 300 < 0.985


@pytest.mark.parametrize("scales", [[1], [1, 0.2, 0.2], [0.2, 1], [1] * 200], ids=["1", "along", "across", "200"])
@pytest.mark.parametrize("true_norm", [0, 0.25, 2])
def test_norm_intervals_cover_in_any_dimension(scales, true_norm):
    samples = np.random.default_rng(0).normal(0, scales, (200, 30, len(scales)))
    samples[..., 0] += true_norm
    values, lows, highs = np.array([estimate_mean_norm(sample) for sample in samples]).T
    assert np.mean((lows <= true_norm) & (true_norm <= highs)) > 0.91
    if true_norm == 2:
        assert values.mean() == pytest.approx(2, rel=0.05)
        assert np.median(highs - lows) < 2.5


def test_cosine_excludes_own_group_from_reference():
    accumulator = create_accumulator(np.random.default_rng(0).normal(size=(20, 2, 2000)), 20, False)
    assert (
        abs(compute_jackknife_interval(accumulator.compute_cosines(accumulator.compute_means())).value) < 0.03
    )  # with its own group included it is 0.22


@pytest.mark.parametrize("layers", [[8], [256, 256]], ids=["full", "sketched"])
def test_summed_gradients_match_autograd(layers):
    model = Reinforce("MlpPolicy", "CartPole-v1", n_episodes=3, policy_kwargs={"net_arch": layers}, seed=0).learn(1)
    batch, network = model.rollout_buffer.batch, Network(model.policy)
    weights = np.random.default_rng(0).normal(size=(2, len(batch)))
    expected = []
    for episode, row in np.ndindex(3, 2):
        loss = (
            network.compute_log_probs(get_all_inputs(model))[0]
            @ th.tensor(weights[row] * (batch.episodes == episode)).float()
        )
        expected.append(
            th.cat(
                [gradient.flatten() for gradient in th.autograd.grad(loss, get_trainable_actor_parameters(model))]
            ).numpy()
        )
    expected, actual = (
        np.array(expected),
        sum_weighted_gradients(network, batch, weights, batch.episodes).reshape(6, -1),
    )
    if expected.shape[1] <= MAX_GRADIENT_SIZE:
        np.testing.assert_allclose(actual, expected, atol=1e-4)
    else:
        norms = np.linalg.norm(expected, axis=1)
        assert actual.shape[1] == MAX_GRADIENT_SIZE
        assert np.abs((actual @ actual.T - expected @ expected.T) / np.outer(norms, norms)).max() < 0.04


@pytest.mark.parametrize("true_norm", [0.3, 1, 3])
def test_cosine_interval_covers_true_value_with_noisy_reference(true_norm):
    rng, signal = np.random.default_rng(0), true_norm * np.eye(200)[0]
    samples = signal + rng.normal(size=(20_000, 200)) / np.sqrt(2)  # batches of two
    expected, covered = np.mean(samples[:, 0] / np.linalg.norm(samples, axis=1)), []
    for _ in range(40):
        accumulator = create_accumulator(signal + rng.normal(size=(20, 2, 200)), 20, False)
        _, low, high = widen_cosine_interval(
            compute_jackknife_interval(accumulator.compute_cosines(accumulator.compute_means())),
            accumulator.compute_means(),
        )
        covered.append(low <= expected <= high)
    assert np.mean(covered) >= 0.9
    assert true_norm < 3 or high - low < 0.2
