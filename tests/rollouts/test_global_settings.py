import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import numpy as np
import pytest
import torch as th
from threadpoolctl import threadpool_info, threadpool_limits

from sb3_pg.utils.runtime import (
    disable_distribution_validation,
    limit_blas_threads,
    limit_torch_threads,
    seed_torch_rng,
)


def get_settings():
    blas_threads = [library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"]
    return th.distributions.Distribution._validate_args, blas_threads, th.get_num_threads()


def run_in_new_thread(function):
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(function).result()


@pytest.mark.parametrize("override", [disable_distribution_validation, limit_blas_threads, limit_torch_threads])
def test_overlapping_threads_restore_settings(override):
    first, second = ExitStack(), ExitStack()
    # OpenBLAS's limit can be changed only by the thread that holds it, so set it from one that then exits.
    original_limits = run_in_new_thread(partial(threadpool_limits, 2, "blas")).get_original_num_threads()
    th.set_num_threads(2)
    try:
        expected = get_settings()
        with ThreadPoolExecutor(1) as other_thread:
            first.enter_context(override())
            other_thread.submit(lambda: second.enter_context(override())).result()
            overridden = get_settings()
            first.close()
            other_thread.submit(second.close).result()
        assert overridden != get_settings() == expected
    finally:
        th.set_num_threads(1)
        run_in_new_thread(partial(threadpool_limits, original_limits))


def test_threads_sample_from_their_own_seeds():
    has_entered, has_sampled = threading.Event(), threading.Event()

    def sample(seed, before_sampling=lambda: None):
        with seed_torch_rng(np.random.default_rng(seed), th.device("cpu")):
            before_sampling()
            return th.rand(1).item()

    def wait_for_first_thread():
        has_entered.set()
        has_sampled.wait()

    def start_second_thread():
        executor.submit(sample, 1, wait_for_first_thread)
        has_entered.wait(timeout=0.05)  # it cannot enter while this thread holds the generator

    with ThreadPoolExecutor(1) as executor:
        try:
            actual = sample(0, start_second_thread)
        finally:
            has_sampled.set()
    assert actual == sample(0)


def test_mps_generator_is_seeded_and_restored(monkeypatch):
    generator = th.Generator()
    monkeypatch.setattr(th.mps, "manual_seed", generator.manual_seed)
    monkeypatch.setattr(th.mps, "get_rng_state", lambda device: generator.get_state())
    monkeypatch.setattr(th.mps, "set_rng_state", lambda new_state, device: generator.set_state(new_state))
    initial_state, samples = generator.get_state(), []
    for seed in (0, 0, 1):
        with seed_torch_rng(np.random.default_rng(seed), th.device("mps")):
            samples.append(th.rand(1, generator=generator).item())
    assert samples[0] == samples[1] != samples[2]
    assert th.equal(generator.get_state(), initial_state)
