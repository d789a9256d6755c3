import numpy as np
import pytest
import torch as th
from helpers import FunctionCallback, StepCounterEnv
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_pg import ActorCritic, Reinforce
from sb3_pg.estimators.returns import compute_episode_returns, compute_episode_times, compute_gae, compute_reward_to_go


@st.composite
def generate_rollouts(draw):
    rng = np.random.default_rng(draw(st.integers(0, 1000)))
    shape = draw(st.integers(1, 40)), draw(st.integers(1, 3))
    return rng.normal(size=shape), rng.random(shape) < draw(st.floats(0, 1)), draw(st.floats(0, 1))


def test_returns_and_episode_times_match_known_values():
    rewards, dones = np.array([[1.0], [2], [4], [8]]), np.array([[False], [False], [True], [True]])
    starts = np.array([[True], [False], [False], [True]])
    returns = compute_reward_to_go(rewards, dones, 0.5)
    assert returns.ravel().tolist() == [3, 4, 4, 8]
    assert compute_episode_returns(returns, starts).ravel().tolist() == [3, 3, 3, 8]
    assert compute_episode_times(starts, np.array([0])).ravel().tolist() == [0, 1, 2, 0]
    assert compute_episode_times(starts[1:], np.array([7])).ravel().tolist() == [7, 8, 0]


@given(generate_rollouts())
def test_reward_to_go_satisfies_recurrence(rollout):
    rewards, dones, gamma = rollout
    returns = compute_reward_to_go(rewards, dones, gamma)
    next_returns = np.vstack([returns[1:], np.zeros_like(returns[:1])])
    np.testing.assert_allclose(returns, rewards + gamma * next_returns * ~dones, atol=1e-10)


@given(generate_rollouts())
def test_gae_limits_equal_td_error_and_monte_carlo(rollout):
    rewards, dones, gamma = rollout
    dones[-1] = True
    values = np.cos(rewards)
    next_values = np.roll(values, -1, axis=0) * ~dones
    td_errors, monte_carlo = (
        compute_gae(rewards, values, next_values, dones, gamma, gae_lambda) for gae_lambda in (0, 1)
    )
    np.testing.assert_allclose(td_errors, rewards + gamma * next_values - values, atol=1e-10)
    np.testing.assert_allclose(monte_carlo, compute_reward_to_go(rewards, dones, gamma) - values, atol=1e-10)


def test_actor_critic_advantages_match_sb3_buffer():
    """Fills SB3's RolloutBuffer as its collection loop would, with terminations, truncations and both together."""
    env_fns = [
        lambda: StepCounterEnv((2, 5), False, True),
        lambda: StepCounterEnv((3, 20)),
        lambda: StepCounterEnv((4,), True, True),
    ]
    model = ActorCritic("MlpPolicy", DummyVecEnv(env_fns), n_steps=11, gamma=0.9, gae_lambda=0.7, seed=0)
    th.nn.init.normal_(model.policy.value_net.weight)
    sb3_buffer = RolloutBuffer(11, model.observation_space, model.action_space, "cpu", 0.7, 0.9, n_envs=3)
    advantage_stds = []

    def on_step(callback):
        callback_locals = callback.locals
        rewards = callback_locals["rewards"].copy()
        for index, info in enumerate(callback_locals["infos"]):
            if info["TimeLimit.truncated"]:
                rewards[index] += (
                    0.9 * model.policy.predict_values(th.tensor(info["terminal_observation"])[None]).item()
                )
        sb3_buffer.add(
            model._last_obs,
            callback_locals["actions"],
            rewards,
            model._last_episode_starts,
            callback_locals["values"],
            callback_locals["log_probs"],
        )

    def on_rollout_end(callback):
        sb3_buffer.compute_returns_and_advantage(callback.locals["values"], callback.locals["dones"])
        for name in ("observations", "actions", "episode_starts", "values", "log_probs", "advantages", "returns"):
            np.testing.assert_allclose(
                getattr(model.rollout_buffer, name), getattr(sb3_buffer, name), atol=1e-4, err_msg=name
            )
        advantage_stds.append(sb3_buffer.advantages.std())
        sb3_buffer.reset()

    model.learn(99, FunctionCallback(on_step, on_rollout_end))
    assert len(advantage_stds) == 3
    assert min(advantage_stds) > 0.1


def collect_one_rollout(algorithm, env, **arguments):
    model = algorithm("MlpPolicy", env, gamma=0.5, policy_kwargs={"net_arch": []}, **arguments)
    model.policy.value_net.weight.data[:] = th.tensor([10.0, 1000.0])  # V = 10 t + 1000 episode
    return model.learn(1).rollout_buffer


@pytest.mark.parametrize(
    ("terminates", "truncates", "expected"),
    [(False, True, [6.5, 11]), (True, False, [1.5, 1]), (True, True, [1.5, 1])],
)
def test_only_truncation_bootstraps_from_terminal_observation(terminates, truncates, expected):
    buffer = collect_one_rollout(ActorCritic, StepCounterEnv((2,), terminates, truncates), n_steps=4, gae_lambda=1.0)
    assert buffer.returns[:2, 0].tolist() == expected
    assert buffer.rewards.ravel().tolist() == [1, 1, 1, 1]


def test_reinforce_never_bootstraps():
    buffer = collect_one_rollout(Reinforce, StepCounterEnv((2,), False, True), n_episodes=2, baseline="value")
    assert buffer.returns.ravel().tolist() == [1.5, 1, 1.5, 1]
    assert buffer.values.ravel().tolist() == [0, 10, 1000, 1010]


def test_discount_gradient_counts_time_across_batches():
    model = ActorCritic("MlpPolicy", StepCounterEnv((5,)), n_steps=3, gamma=0.5, discount_gradient=True).learn(6)
    assert model.rollout_buffer.get_estimate().discount_factors.tolist() == [1 / 8, 1 / 16, 1]


def train_on_one_batch(gae_lambda, edit_buffer=lambda buffer: None):
    """The model, and the values that its buffer showed before the update."""
    model = ActorCritic("MlpPolicy", StepCounterEnv((2, 5, 3)), n_steps=10, gae_lambda=gae_lambda, seed=0)
    th.nn.init.normal_(model.policy.value_net.weight)
    initial_values = []

    def on_rollout_end(_):
        edit_buffer(model.rollout_buffer)
        initial_values.append(model.rollout_buffer.values.copy())

    return model.learn(1, FunctionCallback(on_rollout_end=on_rollout_end)), initial_values[0]


def test_update_uses_the_critic_after_it_is_fitted_to_the_batch():
    model, initial_values = train_on_one_batch(gae_lambda=0.5)
    buffer = model.rollout_buffer
    values = model.policy.predict_values(th.as_tensor(buffer.observations[:, 0])).detach().numpy()
    next_values = np.roll(values, -1) * ~buffer.dones
    expected = compute_gae(buffer.rewards, values, next_values, buffer.dones, model.gamma, 0.5)
    np.testing.assert_allclose(buffer.advantages, expected, atol=1e-4)
    assert np.abs(values - initial_values).max() > 0.1


def test_monte_carlo_baseline_has_not_seen_the_batch():
    model, initial_values = train_on_one_batch(gae_lambda=1.0)
    np.testing.assert_array_equal(model.rollout_buffer.values, initial_values)


@pytest.mark.parametrize("name", ["advantages", "returns"])
def test_fitting_the_critic_keeps_edited_estimates(name):
    model, _ = train_on_one_batch(0.5, lambda buffer: getattr(buffer, name).fill(7))
    assert (getattr(model.rollout_buffer, name) == 7).all()


def test_critic_targets_have_a_longer_horizon_than_the_advantages():
    """With V = 0 and reward 1, the λ-return of an episode's first step is Σ_t (γλ)^t."""
    model = ActorCritic("MlpPolicy", StepCounterEnv((2, 3)), n_steps=5, gamma=1.0, gae_lambda=0.0).learn(1)
    model.training_state.baseline.reset_values()
    targets = model.create_estimator().compute_critic_targets(model.rollout_buffer.batch).returns
    np.testing.assert_allclose(targets, [1.7, 1, 2.19, 1.7, 1])
