import io
import json
import os
import pickle
import signal
import subprocess
import sys
import time
import zipfile
from collections import defaultdict

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from helpers import ActionValidatingEnv, FunctionCallback, StepCounterEnv, get_parameter_vector
from stable_baselines3 import A2C
from stable_baselines3.common.env_util import make_vec_env

from sb3_pg import ActorCritic, Baseline, PolicyGradientBuffer, Reinforce
from sb3_pg.estimators.baselines import BASELINES

SB3_LOAD_SCRIPT = """
import sys
sys.modules["sb3_pg"] = sys.modules["rl_zoo3"] = sys.modules["sb3_contrib"] = None
import gymnasium as gym
import numpy as np
from stable_baselines3 import A2C, PPO
for path in sys.argv[1:]:
    case = np.load(path + ".npz")
    for sb3_class in (A2C, PPO):
        model = sb3_class.load(path, gym.make(str(case["env"])), n_steps=8)
        actions, _ = model.predict(case["observations"], deterministic=True)
        np.testing.assert_allclose(actions, case["actions"], atol=1e-5)
        model.learn(8)
"""


class TimeIndexedBaseline(Baseline):
    def __init__(self):
        self.means = defaultdict(float)

    def predict(self, batch):
        return np.array([self.means[t] for t in batch.times.tolist()])

    def fit(self, batch, rng):
        self.means.update(zip(batch.times.tolist(), batch.returns.tolist(), strict=True))


class CustomBuffer(PolicyGradientBuffer):
    pass


class IdenticalEpisodeEnv(StepCounterEnv):
    """All episodes are identical, so a new instance is equivalent to a used one."""

    def get_observation(self):
        return np.array([self.t, 1], dtype=np.float32)

    def compute_reward(self, action):
        return float(action == self.t % 2)


def test_sb3_loads_checkpoint_without_plugin(tmp_path):
    from rl_zoo3 import linear_schedule

    schedule = linear_schedule(0.01)
    models = [
        Reinforce("MlpPolicy", "CartPole-v1", schedule, n_episodes=2, baseline=TimeIndexedBaseline, max_grad_norm=None),
        Reinforce("MlpPolicy", "Pendulum-v1", baseline="value", natural_gradient=True, target_kl=schedule),
        ActorCritic("MlpPolicy", "Pendulum-v1", use_sde=True, ent_coef=schedule, rollout_buffer_class=CustomBuffer),
    ]
    paths = [str(tmp_path / f"agent{index}") for index in range(len(models))]
    for model, path in zip(models, paths, strict=True):
        model.learn(300).save(path)
        observations = np.random.default_rng(0).normal(size=(100, *model.observation_space.shape))
        actions = model.predict(observations, deterministic=True)[0]
        np.savez(path, env=model.env.get_attr("spec")[0].id, observations=observations, actions=actions)
    subprocess.run(
        [sys.executable, "-W", "error::UserWarning:stable_baselines3.common.save_util", "-c", SB3_LOAD_SCRIPT, *paths],
        check=True,
    )


@pytest.mark.parametrize(
    ("algorithm", "arguments"),
    [
        *((Reinforce, {"baseline": baseline}) for baseline in [*BASELINES, TimeIndexedBaseline]),
        (ActorCritic, {}),
        (ActorCritic, {"natural_gradient": True}),
        (ActorCritic, {"policy_kwargs": {"activation_fn": th.nn.ELU}}),
    ],
)
def test_resumed_training_matches_uninterrupted_training(algorithm, arguments):
    model = algorithm("MlpPolicy", IdenticalEpisodeEnv((4,)), n_steps=12, seed=0, **arguments).learn(50)
    first_file, second_file = io.BytesIO(), io.BytesIO()
    model.save(first_file)
    algorithm.load(first_file).save(second_file)  # saving again without training must preserve all state
    loaded = algorithm.load(second_file, IdenticalEpisodeEnv((4,)))
    for candidate in (model, loaded):
        candidate.learn(50, reset_num_timesteps=False)
    np.testing.assert_array_equal(get_parameter_vector(loaded), get_parameter_vector(model))
    assert (loaded.num_timesteps, loaded._n_updates) == (model.num_timesteps, model._n_updates)


def test_load_with_different_n_envs_or_no_env(algorithm, tmp_path):
    algorithm("MlpPolicy", "CartPole-v1", natural_gradient=False).learn(1).save(tmp_path / "new directory" / "agent")
    path = tmp_path / "new directory" / "agent.zip"
    loaded = algorithm.load(path, make_vec_env("CartPole-v1", 4)).learn(1)
    assert loaded.n_steps == 512 // 4
    with pytest.raises(ValueError, match="no env to learn from"):
        algorithm.load(path).learn(1)


def test_load_accepts_overrides_and_rejects_unknown_arguments(tmp_path):
    path = tmp_path / "agent.zip"
    Reinforce("MlpPolicy", StepCounterEnv(), n_steps=9, baseline_kwargs={"ridge": 1.0}).learn(9).save(path)
    loaded = Reinforce.load(
        path, StepCounterEnv(), gamma=0.5, n_episodes=2, baseline="none", stats_window_size=1
    ).learn(1)
    assert loaded.rollout_buffer.advantages.ravel().tolist() == [1.75, 1.5, 1] * 2
    assert len(loaded.ep_info_buffer) == 1
    custom_objects = {"learning_rate": 0.0, "lr_schedule": lambda _: 0.0, "clip_range": lambda _: 0.0}
    assert Reinforce.load(path, custom_objects=custom_objects).lr_schedule(1) == 0
    with pytest.raises(ValueError, match=r"unknown argument 'gama'\. Did you mean 'gamma'"):
        Reinforce.load(path, gama=0.5)


def test_load_rejects_incompatible_checkpoint(tmp_path):
    path = tmp_path / "agent.zip"
    A2C("MlpPolicy", StepCounterEnv()).save(path)
    with pytest.raises(ValueError, match="not saved by sb3-pg"):
        Reinforce.load(path)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("sb3_pg/arguments.json", json.dumps({"format_version": 99}))
    with pytest.raises(ValueError, match="newer sb3-pg"):
        Reinforce.load(path)
    ActorCritic("MlpPolicy", StepCounterEnv()).save(path)
    with pytest.raises(ValueError, match=r"ActorCritic\.load"):
        Reinforce.load(path)


def test_load_preserves_space_offsets(algorithm):
    env = ActionValidatingEnv(spaces.Discrete(3, start=-1), spaces.Discrete(3, start=-5))
    model, file = algorithm("MlpPolicy", env, seed=0).learn(1), io.BytesIO()
    model.save(file)
    expected = model.policy.predict(np.array([0, 1, 2]), deterministic=True)[0] - 5
    np.testing.assert_array_equal(algorithm.load(file).predict(np.array([-1, 0, 1]), deterministic=True)[0], expected)


@pytest.mark.parametrize("failing_function", ["torch.save", "os.fsync"])
def test_failed_save_preserves_existing_file(failing_function, tmp_path, monkeypatch):
    model, path = Reinforce("MlpPolicy", StepCounterEnv()), tmp_path / "agent.zip"
    model.save(path)
    original_bytes = path.read_bytes()

    def raise_disk_full(*args):
        raise OSError("disk full")

    monkeypatch.setattr(failing_function, raise_disk_full)
    with pytest.raises(OSError, match="disk full"):
        model.learn(1).save(path)
    assert path.read_bytes() == original_bytes
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_save_is_atomic_under_sigkill(tmp_path):
    model, path = Reinforce("MlpPolicy", StepCounterEnv()), tmp_path / "agent.zip"
    model.save(path)
    for delay in np.random.default_rng(0).uniform(0, 0.05, size=25):
        read_fd, write_fd = os.pipe()
        if (child_pid := os.fork()) == 0:
            try:
                while True:
                    model.save(path)
                    os.write(write_fd, b".")
            finally:
                os._exit(1)
        os.close(write_fd)
        assert os.read(read_fd, 1)
        time.sleep(delay)
        os.kill(child_pid, signal.SIGKILL)
        os.waitpid(child_pid, 0)
        os.close(read_fd)
        np.testing.assert_array_equal(get_parameter_vector(Reinforce.load(path)), get_parameter_vector(model))


def test_model_is_usable_after_keyboard_interrupt(algorithm):
    """Raises KeyboardInterrupt at lines spaced evenly over two updates, including torch's optimizer."""
    line_count = 0

    def trace_lines(frame, event, argument):
        nonlocal line_count
        name = frame.f_code.co_filename
        if ("sb3_pg" not in name and "adam.py" not in name) or "runtime.py" in name:
            return None
        line_count += event == "line"
        if line_count == interrupt_line:
            raise KeyboardInterrupt
        return trace_lines

    def train_until_interrupt():
        model = algorithm("MlpPolicy", IdenticalEpisodeEnv(), n_steps=3, policy_kwargs={"net_arch": []}, seed=0)
        sys.settrace(trace_lines)
        try:
            model.learn(6)
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(None)
        return model

    interrupt_line = -1
    train_until_interrupt()
    for interrupt_line in np.linspace(1, line_count, 60, dtype=int):  # noqa: B007
        line_count, file = 0, io.BytesIO()
        model = train_until_interrupt()
        assert th.is_grad_enabled()
        model.save(file)
        for candidate in (model, algorithm.load(file, IdenticalEpisodeEnv())):
            update_count = candidate._n_updates
            assert candidate.learn(3, reset_num_timesteps=False)._n_updates == update_count + 1
            assert candidate.rollout_buffer.batch.times.tolist() in ([0, 1, 2], [0, 1, 2] * 2)


def test_mid_rollout_checkpoint_resumes_with_env_reset():
    file, env = io.BytesIO(), StepCounterEnv((5,))

    def save_and_stop(callback):
        if callback.n_calls == 2:
            callback.model.save(file)
            return False

    Reinforce("MlpPolicy", env, n_episodes=1).learn(10, FunctionCallback(save_and_stop))
    loaded = Reinforce.load(file, env, force_reset=False).learn(1, reset_num_timesteps=False)
    assert loaded.rollout_buffer.observations[:, 0, 0].tolist() == [0, 1, 2, 3, 4]


SB3_OFFSET_SCRIPT = """
import pickle, sys
sys.modules["sb3_pg"] = None
import numpy as np
from stable_baselines3 import PPO
for path, observations, expected in pickle.load(sys.stdin.buffer):
    actions, _ = PPO.load(path).predict(observations, deterministic=True)
    np.testing.assert_array_equal(actions, expected, strict=True)
"""
OFFSET_DISCRETE = spaces.Discrete(3, start=-1)
OFFSET_MULTI_DISCRETE = spaces.MultiDiscrete([2, 3], start=[-7, 4])


def test_sb3_predicts_legal_actions_for_offset_and_integer_spaces(tmp_path):
    cases = []
    for algorithm, policy, observation_space, action_space in [
        (Reinforce, "MlpPolicy", spaces.Box(-1, 1, (2,)), OFFSET_DISCRETE),
        (ActorCritic, "MlpPolicy", OFFSET_DISCRETE, spaces.Box(-3, 3, (2,), np.int64)),
        (ActorCritic, "MultiInputPolicy", spaces.Dict(a=OFFSET_MULTI_DISCRETE), OFFSET_MULTI_DISCRETE),
    ]:
        model = algorithm(policy, ActionValidatingEnv(observation_space, action_space), seed=0)
        th.nn.init.normal_(model.policy.action_net.weight)
        model.save(path := tmp_path / f"agent{len(cases)}")
        observations = batch_space(observation_space, 20).sample()
        cases.append((path, observations, model.predict(observations, deterministic=True)[0]))
    subprocess.run([sys.executable, "-c", SB3_OFFSET_SCRIPT], input=pickle.dumps(cases), check=True)


def test_offset_agent_trains_in_sb3_and_loads_on_another_python(algorithm, tmp_path, monkeypatch):
    env = ActionValidatingEnv(OFFSET_DISCRETE, spaces.Discrete(3, start=-5))
    monkeypatch.setattr("platform.python_version", lambda: "3.11.7")
    algorithm("MlpPolicy", env, n_steps=8).save(tmp_path / "agent")
    assert A2C.load(tmp_path / "agent", env).learn(8).num_timesteps == 8
    assert type(algorithm.load(tmp_path / "agent").policy) is algorithm.policy_aliases["MlpPolicy"]


def test_set_parameters_accepts_a2c_checkpoint(algorithm, tmp_path):
    source = A2C("MlpPolicy", StepCounterEnv()).learn(5)
    source.save(tmp_path / "a2c")
    model = algorithm("MlpPolicy", StepCounterEnv(), n_episodes=2, learning_rate=0.01).learn(1)
    model.set_parameters(tmp_path / "a2c")
    np.testing.assert_array_equal(get_parameter_vector(model), get_parameter_vector(source))
    assert not np.array_equal(get_parameter_vector(model.learn(1)), get_parameter_vector(source))


def test_damaged_checkpoint_error_names_the_cause(algorithm):
    model, file = algorithm("MlpPolicy", StepCounterEnv()), io.BytesIO()
    model.save(file)
    data, middle = file.getvalue(), file.tell() // 2
    truncated = [data[:size] for size in np.linspace(0, len(data) - 1, 20, dtype=int)]
    for content in [*truncated, data[:middle] + bytes(64) + data[middle + 64 :]]:
        for load in (algorithm.load, model.set_parameters):
            with pytest.raises(ValueError, match="is damaged"):
                load(io.BytesIO(content))


def test_predict_without_masks_warns_if_training_used_them(algorithm):
    env, file = ActionValidatingEnv(spaces.Discrete(2), spaces.Discrete(3), mask_counts=[3]), io.BytesIO()
    algorithm("MlpPolicy", env, n_episodes=2, learning_rate=0.01).learn(1).save(file)
    with pytest.warns(UserWarning, match="predict got no action_masks"):
        algorithm.load(file).predict(0)
