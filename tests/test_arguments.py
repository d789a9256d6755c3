import copy
import io

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import ActionValidatingEnv, StepCounterEnv
from stable_baselines3.common.buffers import RolloutBuffer

from sb3_pg import ActorCritic, Reinforce

BOX = spaces.Box(-1, 1, (2,))


@pytest.mark.parametrize(
    ("algorithm", "arguments", "message"),
    [
        (Reinforce, {"gamma": 1.5}, r"gamma must be a number in \[0, 1\]; got 1.5"),
        (Reinforce, {"gamma": "0.9"}, "gamma must be a number"),
        (ActorCritic, {"gae_lambda": 2}, r"gae_lambda must be a number in \[0, 1\]"),
        (ActorCritic, {"n_steps": 0}, "n_steps must be an integer of at least 1"),
        (ActorCritic, {"vf_epochs": 1.5}, "vf_epochs must be an integer"),
        (Reinforce, {"n_steps": 5, "n_episodes": 5}, "n_steps or n_episodes, not both"),
        (Reinforce, {"max_grad_norm": 0}, r"max_grad_norm.*\(0, inf\)"),
        (Reinforce, {"learning_rate": -1}, r"learning_rate must be a number in \[0, inf\)"),
        (Reinforce, {"ent_coef": float("nan")}, "ent_coef must be a number"),
        (Reinforce, {"baseline": "leave-one-out"}, "baseline must be one of 'none'.*Did you mean 'leave_one_out'"),
        (Reinforce, {"baseline": "leave_one_out", "n_episodes": 1}, "n_episodes must be an integer of at least 2"),
        (Reinforce, {"baseline_kwargs": {"rigde": 1}}, "baseline_kwargs must fit Linear.*ridge"),
        (Reinforce, {"returns": "togo"}, "returns must be one of 'reward_to_go', 'total'"),
        (Reinforce, {"natural_gradient": "false"}, "natural_gradient must be True or False"),
        (ActorCritic, {"rollout_buffer_class": RolloutBuffer}, "must subclass sb3_pg.PolicyGradientBuffer"),
    ],
)
def test_constructor_and_load_reject_invalid_argument(algorithm, arguments, message):
    with pytest.raises(ValueError, match=message):
        algorithm("MlpPolicy", StepCounterEnv(), **arguments)
    file = io.BytesIO()
    algorithm("MlpPolicy", StepCounterEnv()).save(file)
    with pytest.raises(ValueError, match=message):
        algorithm.load(file, **arguments)


def test_constructor_rejects_unknown_policy_and_conflicting_optimizer(algorithm):
    with pytest.raises(ValueError, match="Did you mean 'MlpPolicy'"):
        algorithm("MLPPolicy", StepCounterEnv())
    with pytest.raises(ValueError, match="natural_gradient=True takes no optimizer"):
        algorithm("MlpPolicy", StepCounterEnv(), natural_gradient=True, policy_kwargs={"optimizer_class": th.optim.SGD})


def test_constructor_names_common_mistakes():
    with pytest.raises(ValueError, match="Call it to create the env"):
        Reinforce("MlpPolicy", StepCounterEnv)
    with pytest.raises(ValueError, match="requires a Dict or Tuple observation"):
        Reinforce("MultiInputPolicy", StepCounterEnv())
    with pytest.warns(UserWarning, match="ignores target_kl") as warnings:
        Reinforce("MlpPolicy", StepCounterEnv(), 3e-4, target_kl=0.01)
    assert warnings[0].filename == __file__


def test_load_rejects_a_change_of_use_sde():
    file = io.BytesIO()
    Reinforce("MlpPolicy", ActionValidatingEnv(BOX, BOX)).save(file)
    with pytest.raises(ValueError, match="has use_sde=False"):
        Reinforce.load(file, use_sde=True)


@pytest.mark.parametrize(
    ("method_name", "result", "message"),
    [
        ("reset", np.zeros(2), r"reset must return \(observation, info\); got ndarray"),
        ("step", (np.zeros(2), 0.0, False, {}), "step must return .* got 4 values"),
        ("step", (np.zeros(3), 0.0, False, False, {}), "observation that does not fit its observation_space"),
    ],
)
def test_learn_names_an_invalid_env_output(method_name, result, message):
    env = StepCounterEnv()
    setattr(env, method_name, lambda *args, **kwargs: result)
    with pytest.raises(ValueError, match=message):
        Reinforce("MlpPolicy", env).learn(1)


def test_policy_kwargs_are_not_mutated(algorithm):
    policy_kwargs = {"normalize_images": False, "features_extractor_kwargs": {}, "net_arch": [4]}
    before = copy.deepcopy(policy_kwargs)
    algorithm("MultiInputPolicy", ActionValidatingEnv(spaces.Dict(a=BOX), BOX), policy_kwargs=policy_kwargs).learn(1)
    assert policy_kwargs == before


@pytest.mark.parametrize(
    "make_env",
    [
        lambda: ActionValidatingEnv(spaces.Dict(outer=spaces.Dict(inner=spaces.Box(0, 1, ()))), BOX),
        lambda: ActionValidatingEnv(spaces.MultiDiscrete([[2, 3], [4, 5]]), BOX),
        lambda: ActionValidatingEnv(BOX, spaces.MultiDiscrete([[2, 3], [4, 5]], start=[[0, -1], [1, 0]])),
        lambda: ActionValidatingEnv(spaces.Box(0, 1, ()), BOX),
        lambda: ActionValidatingEnv(BOX, spaces.MultiBinary((2, 3))),
    ],
)
def test_unsupported_space_error_suggests_wrapper(algorithm, make_env):
    namespace = {"gym": gym, "env": make_env()}
    with pytest.raises(ValueError, match="is not supported") as error:
        algorithm("MlpPolicy", namespace["env"])
    exec(str(error.value).splitlines()[-1], namespace)
    assert algorithm("MlpPolicy", namespace["env"], n_steps=8).learn(16).num_timesteps >= 16


@pytest.mark.parametrize(
    ("action_space", "message"), [(spaces.Box(-np.inf, np.inf), "finite bounds"), (spaces.Text(3), "must be Box")]
)
def test_constructor_rejects_unsupported_action_space(action_space, message):
    with pytest.raises(ValueError, match=message):
        Reinforce("MlpPolicy", ActionValidatingEnv(BOX, action_space))


def test_ppo_arguments_are_rejected_unless_a_subclass_takes_them(algorithm):
    class MinibatchModel(algorithm):
        def __init__(self, policy, env, batch_size):
            super().__init__(policy, env, n_steps=batch_size)

    with pytest.raises(TypeError, match=r"does not take PPO's batch_size, n_epochs.*n_steps sets"):
        algorithm("MlpPolicy", StepCounterEnv(), batch_size=64, n_epochs=10)
    assert MinibatchModel("MlpPolicy", StepCounterEnv(), batch_size=64).n_steps == 64
