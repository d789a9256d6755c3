"""Checkpoints of every format version load intact and resume training."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch as th
from helpers import get_parameter_vector
from stable_baselines3 import A2C
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

import sb3_pg
from sb3_pg import ActorCritic, Reinforce

CHECKPOINT_DIRECTORY = Path(__file__).parent / "saved"


@pytest.mark.parametrize("version", [1])
@pytest.mark.parametrize(("name", "algorithm"), [("reinforce", Reinforce), ("actor_critic", ActorCritic)])
def test_released_checkpoint_loads_and_resumes_training(name, algorithm, version):
    path = CHECKPOINT_DIRECTORY / f"v{version}" / f"{name}.zip"
    expected = json.loads(path.with_suffix(".json").read_text())
    env = make_vec_env(expected["env"], 2)
    if path.with_suffix(".pkl").exists():
        env = VecNormalize.load(path.with_suffix(".pkl"), env)
        assert env.obs_rms.count == pytest.approx(expected["num_timesteps"])
    model = algorithm.load(path, env)

    for loaded in (model, A2C.load(path)):
        actions, _ = loaded.predict(np.array(expected["observations"]), deterministic=True)
        np.testing.assert_allclose(actions, expected["actions"], atol=1e-5)
    assert (model.num_timesteps, model.gamma) == (expected["num_timesteps"], 0.98)
    new_baseline = model.create_baseline(model._network)
    assert model.training_state.baseline.state_dict().keys() == new_baseline.state_dict().keys()
    assert str(model.training_state.baseline.state_dict()) != str(new_baseline.state_dict())

    before = get_parameter_vector(model)
    model.learn(100, reset_num_timesteps=False)
    assert model.num_timesteps > expected["num_timesteps"]
    assert not np.array_equal(get_parameter_vector(model), before)


class Softsign(th.nn.Module):
    def forward(self, x):
        return x / (1 + x.abs())


def test_load_requires_custom_objects_for_incompatible_bytecode(tmp_path):
    path = CHECKPOINT_DIRECTORY / "v1" / "python311_code.zip"  # contains a lambda and a class defined in __main__
    expected = json.loads(path.with_suffix(".json").read_text())
    custom_objects = {"target_kl": lambda remaining: 0.04 * remaining}
    with pytest.raises(ValueError, match=r'Python 3\.11 bytecode.*\{"policy_kwargs": \.\.\., "target_kl": \.\.\.\}'):
        ActorCritic.load(path)
    with pytest.raises(ValueError, match=r'\{"policy_kwargs": \.\.\.\}'):
        ActorCritic.load(path, custom_objects=custom_objects)

    custom_objects["policy_kwargs"] = {"net_arch": [4], "activation_fn": Softsign}
    ActorCritic.load(path, custom_objects=custom_objects).save(tmp_path / "agent")
    model = ActorCritic.load(tmp_path / "agent", "Pendulum-v1")

    actions, _ = model.predict(np.array(expected["observations"]), deterministic=True)
    np.testing.assert_allclose(actions, expected["actions"], rtol=1e-4)
    assert (model.num_timesteps, model.target_kl(0.5)) == (expected["num_timesteps"], 0.02)
    before = get_parameter_vector(model)
    model.learn(128, reset_num_timesteps=False)
    assert not np.array_equal(get_parameter_vector(model), before)


def test_load_override_replaces_incompatible_schedule():
    assert ActorCritic.load(CHECKPOINT_DIRECTORY / "v1" / "python311_schedule.zip", target_kl=0.03).target_kl == 0.03


def test_load_rejects_incompatible_bytecode_in_baseline_state(tmp_path, monkeypatch):
    model = Reinforce("MlpPolicy", "CartPole-v1")
    monkeypatch.setattr(model.training_state.baseline, "state_dict", lambda: {"shape": lambda time: time})
    monkeypatch.setattr("platform.python_version", lambda: "3.11.7")
    model.save(tmp_path / "agent")
    with pytest.raises(ValueError, match=r"Python 3\.11 bytecode in its baseline's state"):
        Reinforce.load(tmp_path / "agent")


RESUMED_RUNS = json.loads((CHECKPOINT_DIRECTORY / "v1" / "resume" / "expected.json").read_text())


@pytest.mark.parametrize("name", RESUMED_RUNS)
def test_version_1_agent_takes_the_update_that_version_1_would_take(name):
    """Covers each built-in baseline's state, and a baseline and a buffer class that the saving script defined."""
    expected = RESUMED_RUNS[name]
    env_id = "CartPole-v1" if expected["algorithm"] == "Reinforce" else "Pendulum-v1"
    model = getattr(sb3_pg, expected["algorithm"]).load(CHECKPOINT_DIRECTORY / "v1" / "resume" / f"{name}.zip", env_id)
    model.learn(1, reset_num_timesteps=False)
    assert model.num_timesteps == expected["num_timesteps"]
    assert model.rollout_buffer.values.mean() == pytest.approx(expected["mean_value"], rel=1e-4)
    assert (model.normalize_observation, model.rescale_action, model.ent_coef, model.gamma) == (False, False, 0, 0.99)
    if model.natural_gradient:  # version 1 fell short of target_kl, so the step is now longer
        assert (model.target_kl, model.cg_damping, model.vf_history, model.gae_lambda) == (0.01, 0.1, 1, 0.95)
    else:
        np.testing.assert_allclose(model.policy.action_net.bias.tolist(), expected["action_bias"], atol=1e-4)


def test_baseline_kwargs_override_a_custom_baselines_saved_state():
    model = Reinforce.load(CHECKPOINT_DIRECTORY / "v1" / "resume" / "custom_classes.zip", baseline_kwargs={"rate": 0.9})
    assert model.training_state.baseline.rate == 0.9
    assert model.training_state.baseline.means.any()


def test_version_2_agent_loads_with_its_scaling_and_replay_history():
    expected = json.loads((CHECKPOINT_DIRECTORY / "v2" / "actor_critic.json").read_text())
    model = ActorCritic.load(CHECKPOINT_DIRECTORY / "v2" / "actor_critic.zip", "Pendulum-v1")
    actions, _ = model.predict(np.array(expected["observations"]), deterministic=True)
    np.testing.assert_allclose(actions, expected["actions"], atol=1e-5)
    np.testing.assert_allclose(model.training_state.scaling.statistics.mean, expected["observation_mean"])
    assert len(model.training_state.baseline.earlier_batches) == 7
    assert model.learn(1, reset_num_timesteps=False).num_timesteps > expected["num_timesteps"]
