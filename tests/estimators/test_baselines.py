import numpy as np
import pytest
import torch as th
from helpers import StepCounterEnv, get_all_inputs, get_parameter_vector, get_trainable_actor_parameters
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_pg import Baseline, Reinforce
from sb3_pg.estimators.baselines import BASELINES


def train_and_get_buffer(baseline, lengths=(1, 2, 3), total_timesteps=1, **arguments):
    arguments = {"n_episodes": 3, "gamma": 1.0, "learning_rate": 0.0, "seed": 0, **arguments}
    return (
        Reinforce("MlpPolicy", StepCounterEnv(lengths), baseline=baseline, **arguments)
        .learn(total_timesteps)
        .rollout_buffer
    )


def test_leave_one_out_baseline_values():
    assert train_and_get_buffer("leave_one_out").values.ravel().tolist() == [2.5, 2, 1, 1.5, 0.5, 0]
    assert train_and_get_buffer("leave_one_out", returns="total").values.ravel().tolist() == [2.5, 2, 2, 1.5, 1.5, 1.5]


def test_moving_average_is_updated_after_use():
    assert train_and_get_buffer("moving_average", returns="total").values.ravel().tolist() == [0] * 6
    buffer = train_and_get_buffer(
        "moving_average", (2, 4, 1), 7, n_episodes=1, returns="total", baseline_kwargs={"rate": 0.25}
    )
    assert buffer.values.item() == 2.5


def test_linear_baseline_fits_return_linear_in_time():
    buffer = train_and_get_buffer("linear", lengths=(20,), total_timesteps=200)
    np.testing.assert_allclose(buffer.values, buffer.returns, atol=0.1)


def test_value_baseline_predicts_unnormalized_returns():
    buffer = train_and_get_buffer("value", lengths=(10,), total_timesteps=3000, n_episodes=5)
    assert np.abs(buffer.advantages).mean() < 0.2 * buffer.returns.std()


@pytest.mark.parametrize("returns", ["total", "reward_to_go"])
def test_optimal_baseline_weights_by_squared_gradient_norm(returns, monkeypatch):
    monkeypatch.setattr(
        "sb3_pg.estimators.per_step_gradients._MAX_BLOCK_VALUES", 10_000
    )  # two samples per block, so episodes span blocks
    env = DummyVecEnv([lambda: StepCounterEnv((3, 1)), lambda: StepCounterEnv((2, 4))])
    model = Reinforce(
        "MlpPolicy", env, 0.0, n_episodes=4, returns=returns, baseline="optimal", normalize_observation=False, seed=0
    ).learn(1)
    batch = model.rollout_buffer.batch
    log_probs = model.policy.evaluate_actions(*get_all_inputs(model)[:2])[1]
    gradients = [
        th.autograd.grad(log_prob, get_trainable_actor_parameters(model), retain_graph=True) for log_prob in log_probs
    ]
    log_prob_gradients = np.array([th.cat([g.flatten() for g in gradient]).numpy() for gradient in gradients])
    if returns == "total":
        log_prob_gradients = np.array(
            [log_prob_gradients[batch.episodes == episode].sum(0) for episode in batch.episodes]
        )
    squared_norms = (log_prob_gradients**2).sum(1)
    for sample_index, value in enumerate(model.rollout_buffer.values.take(batch.rows)):
        other_episode_mask = (batch.episodes != batch.episodes[sample_index]) & (
            batch.times == batch.times[sample_index] * (returns != "total")
        )
        expected = (
            np.average(batch.returns[other_episode_mask], weights=squared_norms[other_episode_mask])
            if other_episode_mask.any()
            else 0
        )
        assert value == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("baseline", BASELINES)
@pytest.mark.parametrize("lengths", [(1,), (4,)])
def test_constant_rewards_produce_finite_update(baseline, lengths):
    model = Reinforce("MlpPolicy", StepCounterEnv(lengths), n_steps=1, baseline=baseline).learn(20)
    assert np.isfinite(get_parameter_vector(model)).all()


def test_baseline_with_wrong_output_shape_raises():
    class WrongShapeBaseline(Baseline):
        def predict(self, batch):
            return np.zeros((len(batch), 1))

    with pytest.raises(ValueError, match=r"WrongShapeBaseline.predict must return shape \(6,\)"):
        train_and_get_buffer(WrongShapeBaseline)
