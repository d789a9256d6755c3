import pickle
import sys

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import ActionValidatingEnv, StepCounterEnv, get_parameter_vector
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3 import PPO
from stable_baselines3.common.torch_layers import NatureCNN

from sb3_pg import ActorCritic, Reinforce
from sb3_pg.policies.images.extractors import SmallCNN

MINATAR, MINIGRID = spaces.Box(0, 1, (10, 10, 4), bool), spaces.Box(0, 255, (7, 7, 3), np.uint8)


@given(st.lists(st.integers(1, 70), min_size=2, max_size=3), st.sampled_from([bool, np.uint8, np.float32]))
def test_small_cnn_accepts_any_shape(shape, dtype):
    extractor = SmallCNN(spaces.Box(0, 255 if dtype is np.uint8 else 1, tuple(shape), dtype), 2, channel_count=1)
    assert extractor(th.zeros(2, *shape)).shape == (2, 2)
    assert extractor.linear[0].in_features <= 4 * 16 * 16


@pytest.mark.parametrize(
    ("shape", "channel_count"),
    [((10, 10, 4), 4), ((10, 10, 10), 10), ((8, 8, 20), 20), ((6, 7, 2), 2), ((2, 6, 7), 2), ((20, 8, 8), 20)],
)
def test_channel_axis_is_inferred_from_shape(shape, channel_count):
    assert SmallCNN(spaces.Box(0, 1, shape)).cnn[1].in_channels == channel_count


@pytest.mark.parametrize(
    ("space", "value", "expected"),
    [
        (spaces.Box(0, 255, (1, 4, 4), np.uint8), 8, [8 / 255, 2]),
        (spaces.Box(0, 255, (1, 4, 4), np.uint8), 255, [1, 4]),
        (spaces.Box(0, 255, (4, 4), np.uint8), 8, [8 / 255, 2]),
        (spaces.Box(-50, 100, (4, 4, 1)), 25, [0.25]),
        (spaces.Box(-np.inf, np.inf, (4, 4, 1)), 3, [3]),
    ],
)
@pytest.mark.parametrize("normalize_images", [True, False])
def test_encoded_values_have_order_one(space, value, expected, normalize_images):
    env = ActionValidatingEnv(space, spaces.Discrete(2))
    policy, inputs = ActorCritic("CnnPolicy", env, policy_kwargs={"normalize_images": normalize_images}).policy, []
    policy.features_extractor.cnn[1].register_forward_pre_hook(lambda _, arguments: inputs.extend(arguments))
    policy.predict(np.full(space.shape, value, space.dtype))
    assert inputs[0][0, :, 0, 0].tolist() == pytest.approx(expected)


@pytest.mark.parametrize(("size", "expected_class"), [(35, SmallCNN), (36, NatureCNN)])
def test_nature_cnn_is_kept_where_it_fits(size, expected_class):
    env = ActionValidatingEnv(spaces.Box(0, 255, (size, 40, 3), np.uint8), spaces.Discrete(2))
    assert type(ActorCritic("CnnPolicy", env).policy.features_extractor) is expected_class


@pytest.mark.parametrize("space", [MINATAR, spaces.Dict(image=MINIGRID, direction=spaces.Discrete(4))])
def test_small_cnn_loads_with_and_without_this_package(space, tmp_path, monkeypatch):
    policy = "CnnPolicy" if space is MINATAR else "MultiInputPolicy"
    model = ActorCritic(policy, ActionValidatingEnv(space, spaces.Box(-9, 9, (2,))), n_steps=8, seed=0, device="cpu")
    model.learn(16).save(tmp_path / "agent")
    loaded, observation = ActorCritic.load(tmp_path / "agent"), space.sample()
    np.testing.assert_array_equal(get_parameter_vector(loaded), get_parameter_vector(model))
    assert type(pickle.loads(pickle.dumps(loaded.policy.features_extractor))) is type(model.policy.features_extractor)
    expected, _ = model.predict(observation, deterministic=True)
    for name in [name for name in sys.modules if name.startswith("sb3_pg")]:
        monkeypatch.setitem(sys.modules, name, None)  # importing it now fails
    actual, _ = PPO.load(tmp_path / "agent", device="cpu").predict(observation, deterministic=True)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


class MarkedCellEnv(StepCounterEnv):
    """One cell of the grid is marked. The rewarded action says whether it is in the second or the sixth column."""

    def __init__(self, observation_space):
        super().__init__((1,))
        self.observation_space = observation_space

    def get_observation(self):
        grid = np.zeros(self.observation_space.shape, self.observation_space.dtype)
        if self.t == 0:
            self.side = int(self.np_random.integers(2))
        grid[self.np_random.integers(len(grid)), 1 + 4 * self.side, 0] = 8  # the goal in MiniGrid
        return grid

    def compute_reward(self, action):
        return float(action == self.side)


@pytest.mark.parametrize("arguments", [{}, {"target_kl": 0.06}], ids=["orthogonal", "natural"])
@pytest.mark.parametrize(("algorithm", "space"), [(ActorCritic, MINATAR), (Reinforce, MINIGRID)])
def test_learns_from_small_grids(algorithm, space, arguments):
    env = MarkedCellEnv(space)
    model = algorithm("CnnPolicy", env, n_steps=64, seed=0, **arguments).learn(768)
    assert model.natural_gradient == bool(arguments)
    assert all(model.predict(env.reset()[0], deterministic=True)[0] == env.side for _ in range(20))


@pytest.mark.parametrize(("arguments", "expected_fraction"), [({}, 128 / 8192), ({"natural_gradient": True}, 1)])
def test_value_head_averages_batches_if_it_trains_extractor(arguments, expected_fraction):
    def fit_value_head(**kwargs):
        kwargs |= {"learning_rate": 0.0, "target_kl": 0.0, "natural_gradient": kwargs.get("natural_gradient", False)}
        model = ActorCritic("CnnPolicy", MarkedCellEnv(MINATAR), n_steps=128, seed=0, **kwargs).learn(1)
        batch = model.rollout_buffer.batch
        assert model.training_state.baseline.predict(batch).mean() == pytest.approx(batch.returns.mean(), abs=1e-5)
        return model.policy.value_net.weight

    solution = fit_value_head(vf_coef=0.0)
    assert solution.norm() > 0.1
    th.testing.assert_close(fit_value_head(**arguments), expected_fraction * solution)
