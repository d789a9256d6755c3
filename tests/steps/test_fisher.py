from operator import itemgetter
from unittest.mock import Mock

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from gymnasium.wrappers import TransformAction
from helpers import ActionValidatingEnv, get_all_inputs, get_policy_name, get_trainable_actor_parameters
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy

from sb3_pg import ActorCritic
from sb3_pg.policies.network import Network, get_component_distributions
from sb3_pg.policies.reparameterization import use_standard_units
from sb3_pg.steps.fisher import (
    compute_kl_divergences,
    create_difference_product,
    create_gauss_newton_product,
    create_hessian_product,
    solve_linear_system,
)

VECTOR = spaces.Box(5, 9, (3,))
ACTION_BOX = spaces.Box(np.float32([-3, 10]), np.float32([7, 11]))


def create_trained_model(observation_space, action_space, mask_counts=None, policy=None, **policy_kwargs):
    env = ActionValidatingEnv(observation_space, action_space, (5,), mask_counts)
    policy = policy or get_policy_name(observation_space)
    return ActorCritic(policy, env, n_steps=20, seed=0, policy_kwargs={"net_arch": [5, 4]} | policy_kwargs).learn(40)


def create_both_products(model):
    network, parameters = Network(model.policy), get_trainable_actor_parameters(model)
    observations, _, masks = get_all_inputs(model)
    with th.no_grad():
        old = get_component_distributions(network.get_distribution(observations, masks))
    kl = compute_kl_divergences(old, get_component_distributions(network.get_distribution(observations, masks))).mean()
    multiply_hessian = create_hessian_product(lambda: kl, parameters)
    return create_gauss_newton_product(network, parameters, observations, old), multiply_hessian


@pytest.mark.parametrize(
    ("observation_space", "action_space", "arguments"),
    [
        (VECTOR, spaces.Discrete(3), {}),
        (VECTOR, spaces.Discrete(3), {"net_arch": []}),
        (VECTOR, ACTION_BOX, {}),
        (VECTOR, ACTION_BOX, {"net_arch": []}),
        (VECTOR, spaces.MultiBinary(3), {"activation_fn": th.nn.ReLU}),
        (spaces.Discrete(4), spaces.MultiDiscrete([2, 4]), {"mask_counts": (2, 4)}),
        (spaces.Dict({"a": VECTOR, "b": spaces.Discrete(2)}), spaces.Discrete(5), {"mask_counts": (5,)}),
        (VECTOR, spaces.MultiBinary(2), {"mask_counts": (2, 2), "policy": MaskableActorCriticPolicy}),
    ],
)
def test_gauss_newton_product_equals_hessian_product(observation_space, action_space, arguments):
    assert_products_equal(create_trained_model(observation_space, action_space, **arguments))


def test_gauss_newton_product_covers_mixed_actions():
    env = TransformAction(
        ActionValidatingEnv(VECTOR, ACTION_BOX), itemgetter(1), spaces.Tuple([spaces.Discrete(3), ACTION_BOX])
    )
    env.action_masks = lambda: [True, False, True]
    assert_products_equal(ActorCritic("MlpPolicy", env, n_steps=20, seed=0, policy_kwargs={"net_arch": [4]}).learn(40))


def assert_products_equal(model):
    with use_standard_units(model.get_unit_transforms()):
        multiply_gauss_newton, multiply_hessian = create_both_products(model)
        for vector in th.randn(3, sum(parameter.numel() for parameter in get_trainable_actor_parameters(model))):
            th.testing.assert_close(multiply_gauss_newton(vector), multiply_hessian(vector), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    "modify_policy",
    [
        lambda policy: policy.action_net.register_forward_hook(lambda _, inputs, output: output.flip(1)),
        lambda policy: policy.mlp_extractor.policy_net.__setitem__(1, th.nn.Softmax(1)),
        lambda policy: policy.mlp_extractor.policy_net[0].requires_grad_(False),
        lambda policy: policy.features_extractor.add_module("flatten", th.nn.LayerNorm(3)),
    ],
)
def test_modified_perceptron_has_no_gauss_newton_product(modify_policy):
    model = create_trained_model(VECTOR, spaces.Discrete(3))
    modify_policy(model.policy)
    assert create_both_products(model)[0] is None


def test_difference_product_approximates_hessian_product_of_cnn():
    model = create_trained_model(spaces.Box(0, 1, (5, 5, 2), bool), spaces.Discrete(3), policy="CnnPolicy", net_arch=[])
    network, parameters = Network(model.policy), get_trainable_actor_parameters(model)
    observations = get_all_inputs(model).observations
    with th.no_grad():
        old = get_component_distributions(network.get_distribution(observations))

    def compute_kl():
        return compute_kl_divergences(old, get_component_distributions(network.get_distribution(observations))).mean()

    multiply_hessian = create_hessian_product(compute_kl, parameters)
    vector = multiply_hessian(th.randn(sum(map(th.numel, parameters))))
    expected = multiply_hessian(vector)
    error = create_difference_product(network, compute_kl, parameters)(vector) - expected
    assert error.norm() < 0.05 * expected.norm()


@pytest.mark.parametrize("max_steps", [1, 2, 20])
def test_solver_minimizes_over_krylov_space(max_steps):
    factor = th.randn(4, 4, generator=th.Generator().manual_seed(0), dtype=th.float64)
    matrix, target = factor @ factor.T + th.eye(4), th.full((4,), 0.5, dtype=th.float64)
    basis = th.stack([matrix.matrix_power(power) @ target for power in range(min(max_steps, 4))], dim=1)
    expected = basis @ th.linalg.solve(basis.T @ matrix @ basis, basis.T @ target)
    solution, curvature = solve_linear_system(matrix.mv, target, max_steps)
    th.testing.assert_close(solution, expected)
    th.testing.assert_close(curvature, expected @ matrix @ expected)


@pytest.mark.parametrize(("max_steps", "expected_product_count"), [(10, 3), (np.int64(100), 6)])
def test_solver_stops_at_tolerance(max_steps, expected_product_count):
    """With a condition number of 2, the residual falls by (√2 − 1) / (√2 + 1) = 0.17 in each step."""
    eigenvalues, target = th.linspace(1, 2, 100), th.full((100,), 0.1)
    multiply = Mock(side_effect=eigenvalues.mul)
    solution = solve_linear_system(multiply, target, max_steps)[0]
    assert multiply.call_count == expected_product_count
    assert (target - eigenvalues * solution).norm() < 1 / max_steps**2
