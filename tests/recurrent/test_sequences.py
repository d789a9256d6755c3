"""Batched evaluation of a recurrent policy agrees with acting, and with sb3-contrib's step-by-step code."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import ActionValidatingEnv, FunctionCallback
from hypothesis import given
from hypothesis import strategies as st
from sb3_contrib.common.recurrent.type_aliases import RNNStates
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_pg import ActorCritic, PolicyGradientBuffer, Reinforce
from sb3_pg.policies.actors import NumpyActor, RecurrentTorchActor
from sb3_pg.policies.network import get_component_distributions
from sb3_pg.policies.recurrent import create_network
from sb3_pg.policies.reparameterization import use_standard_units
from sb3_pg.policies.sequences import run_lstm
from sb3_pg.steps.fisher import compute_kl_divergences, create_difference_product, create_hessian_product
from sb3_pg.steps.whitening import create_whitening_transforms

BOX = spaces.Box(-1, 1, (3,))
CRITICS = {
    "own": {"enable_critic_lstm": True, "shared_lstm": False},
    "shared": {"enable_critic_lstm": False, "shared_lstm": True},
    "feedforward": {"enable_critic_lstm": False, "shared_lstm": False},
}


def create_model(algorithm=ActorCritic, critic="own", policy_kwargs=None, **arguments):
    """Two envs whose truncated episodes cross segment and rollout boundaries, and a policy with large weights."""
    env = DummyVecEnv(
        [lambda lengths=lengths: ActionValidatingEnv(BOX, BOX, lengths) for lengths in [(3, 50, 1), (21,)]]
    )
    policy_kwargs = {"lstm_hidden_size": 5, "net_arch": [4], **CRITICS[critic], **(policy_kwargs or {})}
    model = algorithm("MlpLstmPolicy", env, policy_kwargs=policy_kwargs, seed=0, **arguments)
    for parameter in model.policy.parameters():
        th.nn.init.normal_(parameter, std=0.7)
    return model


@given(st.lists(st.integers(1, 40) | st.integers(200, 300), min_size=1, max_size=12), st.integers(1, 2))
def test_padded_calls_equal_separate_calls(lengths, layer_count):
    th.manual_seed(0)
    lstm, features = th.nn.LSTM(2, 3, layer_count), th.randn(sum(lengths), 2)
    states = th.randn(len(lengths), 2, layer_count, 3)
    expected = [
        lstm(sequence, tuple(state))[0] for sequence, state in zip(features.split(lengths), states, strict=True)
    ]
    th.testing.assert_close(run_lstm(lstm, features, np.array(lengths), states.numpy()), th.cat(expected))


def test_padding_is_linear_when_one_sequence_is_far_longer():
    lstm, lengths, step_counts = th.nn.LSTM(1, 1), np.array([3] * 500 + [5000] + [7] * 500), []
    lstm.register_forward_pre_hook(lambda _, inputs: step_counts.append(inputs[0].numel()))
    run_lstm(lstm, th.zeros(lengths.sum(), 1), lengths, np.zeros((len(lengths), 2, 1, 1), np.float32))
    assert sum(step_counts) <= 2.5 * lengths.sum()
    assert len(step_counts) <= 3


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("policy_kwargs", [{}, {"n_lstm_layers": 2}, {"lstm_kwargs": {"bias": False}}], ids=str)
def test_actors_agree_with_sb3_contrib_over_whole_sequences(policy_kwargs, training):
    policy, rng = create_model(policy_kwargs=policy_kwargs).policy, np.random.default_rng(0)
    actors = (
        NumpyActor(policy, rng, training=training),
        RecurrentTorchActor(create_network(policy), rng, training=training),
    )
    zeros = (th.zeros(policy.lstm_actor.num_layers, 3, 5),) * 2
    expected_state, states = RNNStates(zeros, zeros), [None, None]
    for _ in range(30):
        observations, starts = rng.normal(size=(3, 3)).astype(np.float32), rng.random(3) < 0.15
        with th.no_grad():
            expected, _, _, expected_state = policy(
                th.tensor(observations), expected_state, th.tensor(starts).float(), True
            )
        for index, actor in enumerate(actors):
            actions, states[index] = actor.sample_actions(observations, None, states[index], starts, deterministic=True)
            np.testing.assert_allclose(actions, expected, atol=1e-5)
            np.testing.assert_allclose(
                states[index], th.stack([*expected_state.pi, *expected_state.vf * training]), atol=1e-5
            )


@pytest.mark.parametrize("critic", CRITICS)
def test_batch_equals_step_by_step_evaluation_across_rollouts(critic):
    """Hidden state continues over rollouts and calls of learn, and restarts with each episode."""
    model = create_model(critic=critic, n_steps=20, learning_rate=0.0, vf_learning_rate=0.0, gae_lambda=0.0, gamma=0.9)
    model.train = lambda: None
    policy, zeros, rows = model.policy, (th.zeros(1, 2, 5),) * 2, []
    state = RNNStates(zeros, zeros)

    @th.no_grad()
    def record_step(callback):
        nonlocal state
        step, starts = callback.locals, th.tensor(model._last_episode_starts).float()
        values, log_probs, _ = policy.evaluate_actions(step["obs_tensor"], th.tensor(step["actions"]), state, starts)
        state = policy(step["obs_tensor"], state, starts)[3]
        following = [
            info.get("terminal_observation", new) for info, new in zip(step["infos"], step["new_obs"], strict=True)
        ]
        next_values = policy.predict_values(th.tensor(np.array(following)), state.vf, th.zeros(2))
        th.testing.assert_close((step["values"], step["log_probs"]), (values, log_probs), atol=1e-4, rtol=1e-4)
        rows.append((values[:, 0], log_probs, th.tensor(step["rewards"]) + 0.9 * next_values[:, 0]))

    for call in range(3):
        rows.clear()
        model.learn(40, FunctionCallback(record_step), reset_num_timesteps=call == 0)
        buffer = model.rollout_buffer
        for actual, expected in zip(
            (buffer.values, buffer.log_probs, buffer.returns), zip(*rows, strict=True), strict=True
        ):
            np.testing.assert_allclose(actual, th.stack(expected), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("arguments", [{"n_steps": 45}, {"n_episodes": 5}], ids=str)
def test_sampled_segments_and_chunks_equal_the_whole_batch(arguments):
    model = create_model(**arguments)
    model.train = lambda: None
    batch, network = model.learn(150).rollout_buffer.batch, create_network(model.policy)
    expected = th.stack(
        [each.flatten() for each in network.evaluate_actions(next(batch.iterate_chunks(len(batch))).inputs)]
    )
    sample = batch.sample_inputs(60, np.random.default_rng(0))
    assert 60 <= len(sample) < 76
    for chunk in [sample, *sample.split_evenly(3), *batch.iterate_chunks(10)]:
        actual = th.stack([each.flatten() for each in network.evaluate_actions(chunk.inputs)])
        th.testing.assert_close(actual, expected[:, chunk.indices], atol=1e-4, rtol=1e-4)


def test_finite_difference_equals_fisher_product(monkeypatch):
    monkeypatch.setattr(th.backends.mkldnn, "enabled", False)  # the unfused LSTM has a second derivative
    model = create_model(Reinforce, n_episodes=3, learning_rate=0.0).learn(1)
    network, batch = create_network(model.policy), model.rollout_buffer.batch
    parameters, sequences = (
        network.partition_parameters(batch.example_inputs).actor,
        next(batch.iterate_chunks()).inputs[0],
    )
    with th.no_grad():
        old = get_component_distributions(network.get_distribution(sequences))

    def compute_kl():
        return compute_kl_divergences(old, get_component_distributions(network.get_distribution(sequences))).mean()

    vector = th.randn(sum(map(th.numel, parameters)))
    expected = create_hessian_product(compute_kl, parameters)(vector)
    assert (
        create_difference_product(network, compute_kl, parameters)(vector) - expected
    ).norm() < 0.02 * expected.norm()


def test_buffer_may_not_discard_a_step_that_later_ones_depend_on():
    class SkippingBuffer(PolicyGradientBuffer):
        def compute_returns_and_advantage(self, *args):
            self.counted[1] = False
            super().compute_returns_and_advantage(*args)

    with pytest.raises(ValueError, match="needs every earlier step"):
        create_model(rollout_buffer_class=SkippingBuffer, n_steps=8).learn(1)


def test_whitening_keeps_the_function_and_equalizes_the_readers_inputs():
    model = create_model(critic="shared", n_steps=45)
    model.train = lambda: None
    batch, network = model.learn(90).rollout_buffer.batch, create_network(model.policy)
    inputs, layer_inputs = next(batch.iterate_chunks()).inputs, []
    expected = network.evaluate_actions(inputs)
    with use_standard_units(create_whitening_transforms(network, [batch], np.random.default_rng(0))):
        for layers in model.policy.mlp_extractor.children():
            layers[0].register_forward_pre_hook(lambda _, arguments: layer_inputs.append(arguments[0]))
        th.testing.assert_close(network.evaluate_actions(inputs), expected, atol=1e-4, rtol=1e-4)
    assert len(layer_inputs) == 2
    for values in layer_inputs:
        th.testing.assert_close(values.T @ values / len(values), th.eye(5) / 4, atol=0.03, rtol=0)
