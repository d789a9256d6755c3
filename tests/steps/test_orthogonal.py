import math

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import ActionValidatingEnv, get_parameter_vector
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3 import PPO

from sb3_pg import ActorCritic
from sb3_pg.steps import NaturalGradientStep, OptimizerStep, OrthogonalStep
from sb3_pg.steps.orthogonal import orthogonalize_matrix

GRID, IMAGE = spaces.Box(0, 1, (5, 5, 2), bool), spaces.Box(0, 255, (1, 36, 36), np.uint8)


def create_model(algorithm=ActorCritic, space=GRID, policy="CnnPolicy", **arguments):
    return algorithm(policy, ActionValidatingEnv(space, spaces.Discrete(3)), n_steps=32, seed=0, **arguments)


@given(st.integers(1, 12), st.integers(1, 12), st.sampled_from([1e-6, 1.0, 1e12]))
def test_orthogonalization_keeps_singular_vectors_and_equalizes_values(row_count, column_count, scale):
    random_matrix = th.randn(row_count, column_count, generator=th.Generator().manual_seed(0))
    left, _, right = th.linalg.svd(random_matrix, full_matrices=False)
    matrix = scale * left * th.logspace(0, -2, len(right)) @ right
    core = left.T @ orthogonalize_matrix(matrix) @ right.T
    th.testing.assert_close(core, core.diagonal().diag(), atol=0.02, rtol=0)
    assert 0.65 < core.diagonal().min() <= core.diagonal().max() < 1.25


@pytest.mark.parametrize("value", [0.0, 1e-30])
def test_orthogonalization_of_vanished_momentum_vanishes(value):
    assert orthogonalize_matrix(th.full((3, 5), value)).norm() < 1e-15


def test_orthogonalization_is_bounded_in_reduced_precision():
    """float16 has as many digits as a GPU's TF32. At a low rank, rounding makes eigenvalues of X Xᵀ negative."""
    generator = th.Generator().manual_seed(0)
    left, right, noise = (th.randn(shape, generator=generator) for shape in [(16, 1), (1, 64), (16, 64)])
    assert th.linalg.matrix_norm(orthogonalize_matrix((left @ right + 0.01 * noise).half()).float(), 2) < 1.3


def test_step_differs_from_adam_only_in_matrices_of_extractor():
    """In the first update, the momentum is proportional to the gradient."""

    def train_policy(step_class):
        model = create_model(vf_coef=0.0)
        model.step_rule = lambda length: step_class(length, None)
        initial = {name: parameter.clone() for name, parameter in model.policy.named_parameters()}
        model.learn(32)
        return model, {name: parameter - initial[name] for name, parameter in model.policy.named_parameters()}

    (model, changes), (_, adam_changes) = train_policy(OrthogonalStep), train_policy(OptimizerStep)
    for name, parameter in model.policy.named_parameters():
        if name.startswith("features_extractor") and parameter.ndim > 1:
            momentum = model.policy.optimizer.state[parameter]["exp_avg"].flatten(1)
            length = 0.2 * model.policy.optimizer.param_groups[0]["lr"] * math.sqrt(max(momentum.shape))
            assert momentum.any()
            th.testing.assert_close(
                changes[name].flatten(1), -length * orthogonalize_matrix(momentum), atol=2e-4, rtol=0
            )
        elif not name.startswith("value_net"):  # it is fitted on the new features
            th.testing.assert_close(changes[name], adam_changes[name])


@pytest.mark.parametrize(
    ("arguments", "expected_class"),
    [
        ({}, OrthogonalStep),
        ({"space": IMAGE}, OrthogonalStep),
        ({"space": spaces.Dict(image=IMAGE, grid=GRID), "policy": "MultiInputPolicy"}, OrthogonalStep),
        ({"space": spaces.Dict(grid=GRID), "policy": "MultiInputPolicy", "ent_coef": 0.0}, NaturalGradientStep),
        ({"policy": "CnnLstmPolicy"}, OptimizerStep),
        ({"learning_rate": 1e-3}, OptimizerStep),
        ({"natural_gradient": False}, OptimizerStep),
        ({"policy_kwargs": {"optimizer_class": th.optim.SGD}}, OptimizerStep),
        ({"target_kl": 0.01}, NaturalGradientStep),
    ],
)
def test_arguments_select_update_rule(algorithm, arguments, expected_class):
    assert type(create_model(algorithm, **arguments).learn(1).step_rule(1.0)) is expected_class


def test_saved_agent_continues_with_orthogonal_step(tmp_path):
    model = create_model().learn(64)
    model.save(tmp_path / "agent")
    loaded = ActorCritic.load(tmp_path / "agent", ActionValidatingEnv(GRID, spaces.Discrete(3)))
    assert not np.array_equal(get_parameter_vector(loaded.learn(32)), get_parameter_vector(model))
    assert type(loaded.step_rule(1.0)) is OrthogonalStep
    assert PPO.load(tmp_path / "agent").learning_rate == pytest.approx(3e-4)
