"""The enumeration of tests/test_exactness.py, with the actions sampled in worker processes."""

import copy
from contextlib import closing

import cloudpickle
import numpy as np
import pytest
import test_exactness
import torch as th
from test_exactness import StopOrContinueEnv, compute_exact_gradient, create_model, get_actor_parameters
from worker_envs import ScriptedActions

from sb3_pg import ActorCritic, WorkerVecEnv
from sb3_pg.estimators.baselines import BASELINES


@pytest.fixture(scope="module")
def env():
    cloudpickle.register_pickle_by_value(test_exactness)  # importing it would take each worker a second
    try:
        env = WorkerVecEnv([lambda: ScriptedActions(StopOrContinueEnv())] * 2, n_workers=2)
    finally:
        cloudpickle.unregister_pickle_by_value(test_exactness)
    with closing(env):
        yield env


def compute_expected_update(model):
    parameters, state = copy.deepcopy((model.policy.state_dict(), model.training_state.state_dict()))
    initial_parameters = get_actor_parameters(model)
    probabilities = model.policy.get_distribution(th.arange(4)).distribution.probs.detach().double().numpy()
    scripts = [[], []]
    mean = total_probability = 0.0
    while True:
        for index, script in enumerate(scripts):
            model.env.env_method("set_actions", script, indices=index)
        model.learn(1)
        transitions = model.env.get_attr("transitions")
        probability = np.prod([probabilities[step] for steps in transitions for step in steps])
        mean += probability * (get_actor_parameters(model) - initial_parameters)
        total_probability += probability
        model.policy.load_state_dict(parameters)
        model.training_state.load_state_dict(copy.deepcopy(state))
        # Increment the workers' action sequences as one binary number.
        scripts = [[action for _, action in steps] for steps in transitions]
        for script in reversed(scripts):
            while script and script[-1] == 1:
                script.pop()
            if script:
                script[-1] = 1
                break
        else:
            assert total_probability == pytest.approx(1, abs=1e-5)
            return mean


@pytest.mark.parametrize(
    "arguments",
    [
        *({"baseline": name, "gamma": 0.8, "discount_gradient": True} for name in BASELINES),
        {"returns": "total", "gamma": 0.8, "baseline": "leave_one_out"},
        {"n_episodes": 1},  # the second worker has no share
        {"group_size": 2},
        {"algorithm": ActorCritic, "gae_lambda": 1.0, "vf_learning_rate": 0.0},
    ],
    ids=str,
)
def test_expected_update_through_workers_equals_gradient(env, arguments):
    model = create_model(env=env, **{"n_episodes": 2} | arguments)
    # The critic outputs 0 for the truncation state, so bootstrapping has no effect.
    model.policy.value_net.weight.data[:] = th.tensor([1.0, -2.0, 3.0, 0.0])
    model.policy.value_net.bias.data.zero_()
    np.testing.assert_allclose(compute_expected_update(model), compute_exact_gradient(model), atol=1e-5)
