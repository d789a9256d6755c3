import io

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import ActionValidatingEnv, StepCounterEnv, get_parameter_vector
from sb3_contrib import MaskablePPO
from sb3_contrib.common.maskable.callbacks import MaskableEvalCallback
from sb3_contrib.common.maskable.evaluation import evaluate_policy
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3.common.callbacks import EvalCallback, EveryNTimesteps
from stable_baselines3.common.env_util import make_vec_env

from sb3_pg import ActorCritic
from sb3_pg.envs.spaces import get_category_counts
from sb3_pg.policies.actors import NumpyActor

BOX = spaces.Box(-1, 1, (2,))
ACTION_SPACES = [spaces.Discrete(5), spaces.MultiDiscrete([3, 4]), spaces.MultiBinary(3)]


def make_masked_env(action_space):
    return ActionValidatingEnv(BOX, action_space, mask_counts=get_category_counts(action_space))


@pytest.mark.parametrize("policy", ["MlpPolicy", MaskableActorCriticPolicy])
@pytest.mark.parametrize("action_space", ACTION_SPACES)
def test_contrib_policies_and_evaluation_use_numpy_actor(algorithm, policy, action_space):
    env = make_vec_env(lambda: make_masked_env(action_space), 2)
    eval_callback = MaskableEvalCallback(make_vec_env(lambda: make_masked_env(action_space)), eval_freq=5, verbose=0)
    model = algorithm(policy, env, n_steps=6, natural_gradient=True, seed=0).learn(24, eval_callback)
    assert isinstance(model._collector._actor, NumpyActor)
    assert eval_callback.best_mean_reward > 0
    assert evaluate_policy(model, env, deterministic=False)[0] > 0


@pytest.mark.parametrize("action_space", ACTION_SPACES)
def test_log_probs_match_masked_distribution(action_space):
    model = ActorCritic("MlpPolicy", make_masked_env(action_space), 0.0, n_steps=30, seed=0)
    th.nn.init.zeros_(model.policy.action_net.weight)
    buffer = model.learn(1).rollout_buffer
    legal_action_counts = np.add.reduceat(
        buffer.action_masks[:, 0], np.cumsum([0, *get_category_counts(action_space)[:-1]]), axis=1, dtype=int
    )
    np.testing.assert_allclose(buffer.log_probs[:, 0], -np.log(legal_action_counts).sum(axis=1), atol=1e-5)


@pytest.mark.parametrize("policy", ["MlpPolicy", MaskableActorCriticPolicy])
def test_maskable_ppo_loads_masked_model(policy):
    model, file = ActorCritic(policy, make_masked_env(spaces.Discrete(5)), n_steps=6).learn(12), io.BytesIO()
    model.save(file)
    sb3_model = MaskablePPO.load(file, custom_objects={"policy_class": MaskableActorCriticPolicy})
    batch = model.rollout_buffer.batch
    actions = [
        m.predict(batch.observations, deterministic=True, action_masks=batch.action_masks)[0]
        for m in (model, sb3_model)
    ]
    np.testing.assert_array_equal(*actions)


@pytest.mark.parametrize("activation", [th.nn.Tanh, th.nn.ELU], ids=["numpy", "torch"])
def test_single_legal_action_is_always_selected(algorithm, activation):
    env = ActionMasker(ActionValidatingEnv(BOX, spaces.Discrete(1400)), lambda env: np.arange(1400) == 777)
    model = algorithm("MlpPolicy", env, n_steps=6, ent_coef=0.1, policy_kwargs={"activation_fn": activation})
    th.nn.init.normal_(model.policy.action_net.weight, std=10)
    assert (model.learn(30).rollout_buffer.actions == 777).all()
    assert np.isfinite(get_parameter_vector(model)).all()


@pytest.mark.parametrize(("mask", "message"), [([0, 0], "mask of .* 0 is all false"), ([1, 1, 1], "has 2 flags")])
def test_invalid_action_mask_raises(algorithm, mask, message):
    model = algorithm("MlpPolicy", ActionMasker(StepCounterEnv(), lambda env: mask))
    with pytest.raises(ValueError, match=message):
        model.learn(1)
    with pytest.raises(ValueError, match=message):
        model.predict(np.zeros(2), action_masks=mask)


@pytest.mark.parametrize("wrap_env", [lambda env: env, gym.vector.VectorWrapper])
def test_vector_env_action_masks_are_collected(algorithm, wrap_env):
    env = wrap_env(gym.vector.SyncVectorEnv([lambda: make_masked_env(spaces.Discrete(5))] * 2))
    assert not algorithm("MlpPolicy", env, n_steps=9).learn(50).rollout_buffer.action_masks.all()


def test_learn_rejects_eval_callback_without_masking(algorithm):
    env = make_vec_env(lambda: ActionMasker(StepCounterEnv(), lambda _: [True, False]))
    with pytest.raises(ValueError, match="MaskableEvalCallback"):
        algorithm("MlpPolicy", env).learn(1, [EveryNTimesteps(5, EvalCallback(env))])
