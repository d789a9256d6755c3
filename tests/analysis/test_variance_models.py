"""measure_variance supports all models and envs, and does not modify them."""

import random

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils import EzPickle
from helpers import ActionValidatingEnv, FunctionCallback, StepCounterEnv, get_parameter_vector, get_policy_name
from stable_baselines3 import A2C
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecMonitor, VecNormalize

from sb3_pg import ActorCritic, Reinforce
from sb3_pg.analysis import GradientVarianceCallback, measure_variance
from sb3_pg.analysis.env_copy import copy_env

SMALL_SAMPLE_KWARGS = {"n_episodes": 20, "batch_episodes": 2, "n_fit_episodes": 4, "gae_lambdas": (0.9,)}
SMALL_MODEL_KWARGS = {"policy_kwargs": {"net_arch": [8]}, "seed": 0}
BOX = spaces.Box(-1, 1, (2,))


def make_noisy_cartpole():
    """Create a CartPole env whose rewards also consume the global RNGs."""
    env = gym.make("CartPole-v1", max_episode_steps=12)
    return gym.wrappers.TransformReward(env, lambda reward: reward + np.random.rand() + random.random())


def make_normalized_env(**kwargs):
    return VecNormalize(make_vec_env(make_noisy_cartpole, 2, **kwargs))


def test_measurement_does_not_affect_training(algorithm, tmp_path):
    def run_training(monitor_directory, with_measurement):
        model = algorithm(
            "MlpPolicy",
            VecFrameStack(make_normalized_env(monitor_dir=str(monitor_directory)), 2),
            n_steps=15,
            **SMALL_MODEL_KWARGS,
        )
        model.learn(60, GradientVarianceCallback() if with_measurement else None)
        if with_measurement:
            measure_variance(model, **SMALL_SAMPLE_KWARGS)
        model.learn(60, reset_num_timesteps=False)
        returns = [line.split(",")[0] for line in (monitor_directory / "0.monitor.csv").read_text().splitlines()[2:]]
        statistics = model.get_vec_normalize_env().obs_rms
        return get_parameter_vector(model), model.num_timesteps, statistics.mean, returns, len(model.ep_info_buffer)

    np.testing.assert_equal(run_training(tmp_path / "a", True), run_training(tmp_path / "b", False))


def test_measurement_during_rollout_does_not_affect_training():
    def record_report(callback):
        if callback.n_calls in (3, 8):
            reports.append(measure_variance(callback.model, **SMALL_SAMPLE_KWARGS))

    def run_training(callback):
        return get_parameter_vector(
            ActorCritic("MlpPolicy", make_normalized_env(), n_steps=4, **SMALL_MODEL_KWARGS).learn(24, callback)
        )

    reports = []
    np.testing.assert_array_equal(run_training(FunctionCallback(record_report, record_report)), run_training(None))
    assert len(reports) == 3


def test_seed_determines_report():
    model = Reinforce("MlpPolicy", make_noisy_cartpole(), **SMALL_MODEL_KWARGS)
    first, repeated, other_seed = (
        measure_variance(model, seed=seed, **SMALL_SAMPLE_KWARGS).to_csv() for seed in (1, 1, 2)
    )
    assert first == repeated != other_seed


@pytest.mark.parametrize(
    ("observation_space", "action_space", "mask_counts", "options"),
    [
        (spaces.Discrete(3, start=-1), spaces.Discrete(4, start=2), [4], {}),
        (spaces.MultiDiscrete([2, 3]), spaces.MultiDiscrete([3, 2], start=[1, -1]), [3, 2], {}),
        (spaces.MultiBinary(3), spaces.MultiBinary(2), None, {}),
        (spaces.Dict(a=BOX, b=spaces.Discrete(2)), BOX, None, {}),
        (BOX, BOX, None, {"use_sde": True}),
        (spaces.Box(0, 255, (36, 36, 1), np.uint8), spaces.Discrete(2), None, {}),
    ],
    ids=["masks", "multi-discrete masks", "binary", "dict", "gsde", "image"],
)
def test_measurement_supports_all_spaces(observation_space, action_space, mask_counts, options):
    policy = "CnnPolicy" if len(observation_space.shape or ()) == 3 else get_policy_name(observation_space)
    env = ActionValidatingEnv(observation_space, action_space, (2, 3), mask_counts)  # it raises on an illegal action
    model = ActorCritic(policy, env, n_steps=8, **SMALL_MODEL_KWARGS, **options).learn(8, GradientVarianceCallback())
    report = measure_variance(model, **SMALL_SAMPLE_KWARGS)
    assert all(0 < row.variance.low < row.variance.high < np.inf for row in report.measurements.values())
    assert report["plain"].is_unbiased == (not options)


def test_model_statistics_normalize_env_argument(tmp_path):
    model = Reinforce("MlpPolicy", make_normalized_env(), n_steps=15, **SMALL_MODEL_KWARGS).learn(60)
    envs = (None, make_vec_env(make_noisy_cartpole, 2), make_normalized_env())
    assert len({measure_variance(model, env, **SMALL_SAMPLE_KWARGS).to_csv() for env in envs}) == 1
    model.save(tmp_path / "agent")
    with pytest.raises(ValueError, match="trained under VecNormalize"):
        measure_variance(Reinforce.load(tmp_path / "agent"), "CartPole-v1")


@pytest.mark.parametrize(
    "make_env",
    [
        lambda path: gym.make_vec("CartPole-v1", 2, max_episode_steps=12),
        lambda path: VecMonitor(DummyVecEnv([make_noisy_cartpole] * 2), str(path)),
        lambda path: Monitor(make_noisy_cartpole(), allow_early_resets=False),
    ],
    ids=["native vector env", "VecMonitor", "no early resets"],
)
def test_envs_are_copied_mid_episode(make_env, tmp_path):
    model = ActorCritic("MlpPolicy", make_env(tmp_path), n_steps=5, **SMALL_MODEL_KWARGS).learn(5)
    assert measure_variance(model, **SMALL_SAMPLE_KWARGS)["plain"].variance.low > 0


def test_unpicklable_env_requires_env_argument():
    env = make_noisy_cartpole()
    env.unwrapped.unpicklable_generator = (number for number in range(3))
    model = Reinforce("MlpPolicy", env, **SMALL_MODEL_KWARGS)
    with pytest.raises(ValueError, match=r"cannot be copied.*env="):
        measure_variance(model)
    assert measure_variance(model, make_noisy_cartpole(), **SMALL_SAMPLE_KWARGS).n_episodes == 20


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"batch_episodes": 1}, "batch_episodes"),
        ({"n_episodes": 0}, "n_episodes"),
        ({"gae_lambdas": [2]}, "gae_lambdas"),
        ({"env": "Acrobot-v1"}, "Observation spaces do not match"),
    ],
)
def test_measurement_rejects_invalid_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        measure_variance(Reinforce("MlpPolicy", StepCounterEnv(), **SMALL_MODEL_KWARGS), **arguments)


def test_measurement_rejects_unsupported_algorithm():
    model = A2C("MlpPolicy", StepCounterEnv())
    with pytest.raises(ValueError, match="got A2C"):
        measure_variance(model)
    with pytest.raises(ValueError, match="got A2C"):
        model.learn(5, GradientVarianceCallback())


class BanditEnv(StepCounterEnv):
    """The reward equals the action. At π = ½, ψ · r is ±½ on both biases with probability ½."""

    def get_observation(self):
        return np.zeros(2, dtype=np.float32)

    def compute_reward(self, action):
        return float(action)


def test_identical_episodes_have_exactly_zero_variance():
    report = measure_variance(
        Reinforce("MlpPolicy", StepCounterEnv(lengths=(9,)), **SMALL_MODEL_KWARGS), **SMALL_SAMPLE_KWARGS
    )
    assert report["leave_one_out"].variance.value == report["optimal"].variance.value == 0
    assert "no signal" in str(report)


def test_variance_accounts_for_coupled_episodes():
    # In a pair, both episodes have the same gradient: ±½ on both biases if their actions differ, or else 0.
    model = Reinforce("MlpPolicy", BanditEnv(lengths=(1,)), policy_kwargs={"net_arch": []}, seed=0)
    report = measure_variance(model, **SMALL_SAMPLE_KWARGS | {"n_episodes": 100})
    assert report["discounted"].variance.value == pytest.approx(1 / 8, rel=0.15)
    assert report["leave_one_out"].variance.value == pytest.approx(2 / 8, rel=0.15)


@pytest.mark.parametrize("n_envs", [1, 3])
def test_callback_splits_fixed_length_rollout_into_segments(n_envs):
    env = make_vec_env(lambda: BanditEnv(lengths=(0,)), n_envs)  # episodes never end
    model_kwargs = {"gamma": 0, "vf_learning_rate": 0, "normalize_advantage": False, "n_steps": 48 // n_envs}
    model = ActorCritic("MlpPolicy", env, 0.0, policy_kwargs={"net_arch": []}, seed=0, **model_kwargs)
    model.policy.value_net.requires_grad_(False)
    model.learn(3000, GradientVarianceCallback(smoothing=1.0), log_interval=None)
    # Each step's signal is 2 · (1/4)², and its noise is the same.
    assert model.logger.name_to_value["gradient/suggested_batch_steps"] == pytest.approx(1, rel=0.25)
    assert model.logger.name_to_value["gradient/snr"] == pytest.approx(48, rel=0.25)


def test_ezpickle_env_copy_preserves_modified_attributes():
    class EzPickleEnv(StepCounterEnv, EzPickle):
        def __init__(self):
            StepCounterEnv.__init__(self)
            EzPickle.__init__(self)
            self.step_reward = 1

        def compute_reward(self, action):
            return self.step_reward

    env = EzPickleEnv()
    env.step_reward = 5
    assert measure_variance(Reinforce("MlpPolicy", env), n_episodes=20, n_fit_episodes=4).mean_return == 15


def test_copy_env_rejects_modified_mujoco_model():
    pytest.importorskip("mujoco")
    env = make_vec_env("InvertedPendulum-v5")
    env.reset()
    env.step(np.ones((1, 1)))
    assert copy_env(env).reset().shape == (1, 4)
    env.envs[0].unwrapped.model.opt.gravity[2] = -1
    with pytest.raises(ValueError, match="MuJoCo model was changed"):
        copy_env(env)
