"""Copies of a policy and its env, so that a measurement does not affect later training."""

import copy
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from stable_baselines3.common.utils import check_for_correct_spaces

from sb3_pg.algorithms.base import PolicyGradient
from sb3_pg.analysis.env_copy import copy_env
from sb3_pg.envs.normalization import copy_normalization, require_normalizer
from sb3_pg.policies.network import Network
from sb3_pg.policies.recurrent import create_network
from sb3_pg.policies.reparameterization import standardize_permanently
from sb3_pg.rollouts.collector import Collector
from sb3_pg.utils.runtime import preserve_global_rng_state, seed_torch_rng


def copy_network(model: PolicyGradient, in_standard_units: bool = False) -> Network:
    """A copy of the model's policy and its parameters.

    :param in_standard_units: give it the parameters in which the model computes its updates
    """
    policy = model.policy
    # The cached distribution's tensors cannot be deep-copied, and are shared.
    memo = {id(policy.action_dist): copy.copy(policy.action_dist), id(policy.optimizer): None}
    policy_copy, transforms = copy.deepcopy((policy, model.get_unit_transforms() if in_standard_units else []), memo)
    standardize_permanently(transforms)
    return create_network(policy_copy)


@contextmanager
def create_isolated_collector(model: PolicyGradient, env: Any, rng: np.random.Generator) -> Iterator[Collector]:
    """Yield a collector for a copy of the model's policy, in ``env`` or, if that is None, a copy of ``model.env``."""
    network = copy_network(model)
    with preserve_global_rng_state():
        random.seed(int(rng.integers(2**32)))
        np.random.seed(rng.integers(2**32))
        with seed_torch_rng(rng, model.device):
            if env is None or env is model.env:
                vec_env = copy_env(model.env)
            else:
                vec_env = copy_normalization(model.env, model.wrap_env(env))
                check_for_correct_spaces(vec_env, model.observation_space, model.action_space)
            if model.requires_vec_normalize:
                require_normalizer(vec_env)
            vec_env.seed(int(rng.integers(2**30)))
            yield Collector(vec_env, network, rng, model.sde_sample_freq)
