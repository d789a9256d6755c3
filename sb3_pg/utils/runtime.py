"""Temporary overrides of process-wide settings and of attributes."""

import random
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from typing import Any

import numpy as np
import torch as th
from threadpoolctl import ThreadpoolController
from torch.distributions import Distribution

_SETTINGS_LOCK, _TORCH_RNG_LOCK = threading.Lock(), threading.RLock()
#: One entry for each active ``disable_distribution_validation``, in any thread. Each is the original setting.
_validation_settings: list[bool] = []


@contextmanager
def override_attribute(owner: object, name: str, value: Any) -> Iterator[None]:
    """Temporarily set an instance attribute, which may shadow a method."""
    attributes = vars(owner)
    original = {name: attributes[name]} if name in attributes else {}
    try:
        attributes[name] = value
        yield
    finally:
        attributes.pop(name, None)
        attributes.update(original)


@cache
def _get_blas_controller() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


def limit_blas_threads() -> AbstractContextManager[object]:
    """Limit NumPy to one thread: on small matrices, more threads only busy-wait and slow other processes."""
    controller = _get_blas_controller()
    with _SETTINGS_LOCK:
        # A limit of 1 may be another thread's override, which this thread must not restore later.
        if all(library.num_threads == 1 for library in controller.lib_controllers):
            return nullcontext()
        return controller.limit(limits=1)


@contextmanager
def limit_torch_threads() -> Iterator[None]:
    """Limit torch to one thread. Each calling thread has its own limit."""
    threads = th.get_num_threads()
    if threads == 1:
        yield
        return
    th.set_num_threads(1)
    try:
        yield
    finally:
        th.set_num_threads(threads)


@contextmanager
def disable_distribution_validation() -> Iterator[None]:
    """Skip torch's distribution checks, which are slow and reject large masked softmaxes over rounding."""
    with _SETTINGS_LOCK:
        _validation_settings.append(_validation_settings[0] if _validation_settings else Distribution._validate_args)
        Distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        with _SETTINGS_LOCK:
            original = _validation_settings.pop()
            if not _validation_settings:
                Distribution.set_default_validate_args(original)


@contextmanager
def preserve_global_rng_state() -> Iterator[None]:
    """Restore Python's and NumPy's global generators, which some envs use."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def seed_torch_rng(rng: np.random.Generator, device: th.device) -> Iterator[None]:
    """Make torch's sampling depend on ``rng`` alone, and restore its global generator."""
    if device.type in ("cpu", "cuda"):
        generator = th.default_generator
        if device.type == "cuda":
            generator = th.cuda.default_generators[th.cuda.current_device() if device.index is None else device.index]
        get_state, set_state, set_seed = generator.get_state, generator.set_state, generator.manual_seed
    else:  # such as Apple's MPS, whose generator is reached through its module
        module = getattr(th, device.type)
        get_state, set_seed = partial(module.get_rng_state, device), module.manual_seed
        set_state = partial(module.set_rng_state, device=device)
    with _TORCH_RNG_LOCK:  # all threads share the generator
        state = get_state()
        set_seed(int(rng.integers(2**63)))
        try:
            yield
        finally:
            set_state(state)
