"""Compatibility with the SB3 callbacks, wrappers and utilities that A2C supports."""

from contextlib import nullcontext

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import (
    EXACT_GRADIENT_KWARGS,
    ActionValidatingEnv,
    FunctionCallback,
    StepCounterEnv,
    get_all_inputs,
    get_parameter_vector,
)
from stable_baselines3.common import callbacks
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import configure
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    SubprocVecEnv,
    VecEnvWrapper,
    VecFrameStack,
    VecMonitor,
    VecNormalize,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from sb3_pg import ActorCritic, PolicyGradientBuffer
from sb3_pg.policies.network import Network

BOX = spaces.Box(-1, 1, (2,))


def test_evaluation_and_checkpoints_under_vec_normalize(algorithm, tmp_path):
    env, eval_env = (VecNormalize(make_vec_env("CartPole-v1", n), training=n > 1) for n in (2, 1))
    eval_callback = callbacks.EvalCallback(eval_env, eval_freq=100, best_model_save_path=tmp_path, verbose=0)
    checkpoint_callback = callbacks.CheckpointCallback(70, tmp_path, save_vecnormalize=True)
    algorithm("MlpPolicy", env, n_steps=32, seed=0).learn(400, [eval_callback, checkpoint_callback])
    assert eval_callback.best_mean_reward >= 8
    statistics = VecNormalize.load(tmp_path / "rl_model_vecnormalize_140_steps.pkl", make_vec_env("CartPole-v1"))
    assert statistics.training
    assert statistics.obs_rms.count > 10
    for name in ("best_model", "rl_model_140_steps"):
        assert algorithm.load(tmp_path / name, statistics).learn(10).num_timesteps >= 10


@pytest.mark.parametrize(
    ("make_callback", "expected_timesteps"),
    [
        (lambda env: callbacks.StopTrainingOnMaxEpisodes(4), 12),
        (lambda env: callbacks.EvalCallback(env, callbacks.StopTrainingOnRewardThreshold(3), eval_freq=7), 7),
        (lambda env: callbacks.EvalCallback(env, None, callbacks.StopTrainingOnNoModelImprovement(1), eval_freq=7), 21),
        (lambda env: lambda callback_locals, _: callback_locals["self"].num_timesteps < 5, 5),
    ],
)
def test_stopping_callbacks(algorithm, make_callback, expected_timesteps):
    assert (
        algorithm("MlpPolicy", StepCounterEnv())
        .learn(callback=make_callback(make_vec_env(StepCounterEnv)))
        .num_timesteps
        == expected_timesteps
    )


def test_logging(algorithm, tmp_path, capsys):
    model = algorithm(
        "MlpPolicy", ActionValidatingEnv(BOX, BOX), 0.001, n_steps=6, tensorboard_log=str(tmp_path)
    ).learn(30, progress_bar=True)
    assert "100%" in capsys.readouterr().out
    events = EventAccumulator(str(tmp_path / f"{algorithm.__name__}_1")).Reload()
    train_keys = ["policy_loss", "value_loss", "entropy_loss", "explained_variance", "learning_rate", "std"]
    assert {"rollout/ep_rew_mean", "time/fps", *(f"train/{key}" for key in train_keys)} <= set(events.Tags()["scalars"])
    assert {event.value for event in events.Scalars("rollout/ep_len_mean")} == {3}

    model.set_logger(configure(str(tmp_path), ["csv"]))
    model.learn(30, callbacks.LogEveryNTimesteps(10), log_interval=None)
    assert len((tmp_path / "progress.csv").read_text().splitlines()) == 1 + 3


def test_callback_locals_are_correct_and_lazy(algorithm):
    model = algorithm("MlpPolicy", make_vec_env(lambda: ActionValidatingEnv(BOX, BOX), 2), n_steps=6, seed=0).learn(12)
    calls = []
    model.policy.value_net.register_forward_hook(lambda *_: calls.append(1))

    def check_locals(callback):
        callback_locals = dict(callback.locals)
        assert (callback_locals["env"], callback_locals["rollout_buffer"]) == (model.env, model.rollout_buffer)
        assert (callback_locals["n_steps"], callback_locals["n_rollout_steps"]) == (callback.n_calls - 1, 6)
        np.testing.assert_array_equal(callback_locals["obs_tensor"], model._last_obs)
        np.testing.assert_array_equal(callback_locals["clipped_actions"], callback_locals["actions"].clip(-1, 1))
        np.testing.assert_allclose(callback_locals["rewards"], callback_locals["clipped_actions"].sum(1))
        values, log_probs, _ = model.policy.evaluate_actions(
            callback_locals["obs_tensor"], th.tensor(callback_locals["actions"])
        )
        th.testing.assert_close((callback_locals["values"], callback.locals.get("log_probs")), (values, log_probs))
        assert callback_locals["dones"].tolist() == ["episode" in info for info in callback_locals["infos"]]
        assert callback_locals["new_obs"].shape == (2, 2)

    model.learn(1, [FunctionCallback(check_locals)])
    calls.clear()
    model.learn(100, FunctionCallback(lambda callback: callback.n_calls < 5))
    assert not calls


def test_callbacks_can_modify_rewards_and_buffer(algorithm):
    def compute_update(**callback_kwargs):
        model = algorithm("MlpPolicy", StepCounterEnv(), n_episodes=4, seed=0, **EXACT_GRADIENT_KWARGS)
        before = model.policy.action_net.weight.detach().clone()
        return model.learn(1, FunctionCallback(**callback_kwargs)).policy.action_net.weight.detach() - before

    def make_doubling_hook(name):
        return lambda callback: getattr(callback.model.rollout_buffer, name).__imul__(2)

    def double_and_recompute(callback):
        make_doubling_hook("rewards")(callback)
        callback.model.rollout_buffer.compute_returns_and_advantage(callback.locals["values"], callback.locals["dones"])

    assert compute_update().abs().max() > 0.1
    th.testing.assert_close(
        compute_update(on_step=lambda callback: callback.locals["rewards"].__imul__(2)), 2 * compute_update()
    )
    for modify_buffer in (make_doubling_hook("advantages"), make_doubling_hook("rewards"), double_and_recompute):
        th.testing.assert_close(compute_update(on_rollout_end=modify_buffer), 2 * compute_update())


def test_buffer_views_remain_valid_after_resize(algorithm):
    views = []
    model = algorithm("MlpPolicy", StepCounterEnv((60,)), n_episodes=1)
    model.learn(
        1,
        FunctionCallback(lambda callback: views.append(model.rollout_buffer.observations[callback.locals["n_steps"]])),
    )
    assert [view[0, 0] for view in views] == model.rollout_buffer.observations[:, 0, 0].tolist() == list(range(60))


def test_buffer_subclass_yields_sb3_samples(algorithm):
    class ConstantAdvantageBuffer(PolicyGradientBuffer):
        def __init__(self, *args, advantage, **kwargs):
            super().__init__(*args, **kwargs)
            self.advantage = advantage

        def compute_returns_and_advantage(self, last_values, dones):
            super().compute_returns_and_advantage(last_values, dones)
            self.advantages[:] = self.advantage

    env = ActionValidatingEnv(spaces.Dict(a=BOX), BOX)
    model = algorithm(
        "MultiInputPolicy",
        env,
        n_episodes=2,
        rollout_buffer_class=ConstantAdvantageBuffer,
        rollout_buffer_kwargs={"advantage": 7},
    )
    samples = list(model.learn(1).rollout_buffer.get(4))
    assert [sample.advantages.tolist() for sample in samples] == [[7] * 4, [7] * 2]
    assert samples[0].observations["a"].shape == samples[0].actions.shape == (4, 2)


def test_frame_stack_and_vec_monitor(algorithm):
    env = VecFrameStack(VecMonitor(DummyVecEnv([lambda: StepCounterEnv((3,), False, True)])), 2)
    model = algorithm("MlpPolicy", env, n_episodes=2).learn(1)
    assert model.rollout_buffer.observations[:, 0, ::2].tolist() == [[0, 0], [0, 1], [1, 2]] * 2
    assert [info["l"] for info in model.ep_info_buffer] == [3, 3]
    assert evaluate_policy(model, env) == (3, 0)


def test_subproc_vec_env_matches_dummy_vec_env(algorithm):
    envs = (
        make_vec_env("CartPole-v1", 2),
        make_vec_env("CartPole-v1", 2, vec_env_cls=SubprocVecEnv, vec_env_kwargs={"start_method": "fork"}),
    )
    np.testing.assert_array_equal(
        *(get_parameter_vector(algorithm("MlpPolicy", env, n_steps=32, seed=0).learn(200)) for env in envs)
    )
    envs[1].close()


def test_set_env(algorithm):
    model = algorithm("MlpPolicy", StepCounterEnv((3,)), n_episodes=1).learn(1)
    model.set_env(StepCounterEnv((5,)))
    assert len(model.learn(1, reset_num_timesteps=False).rollout_buffer.batch) == 5


def test_set_parameters_and_policy_save_round_trip(algorithm, tmp_path):
    source, target = (
        algorithm("MlpPolicy", ActionValidatingEnv(BOX, BOX), n_steps=6, seed=seed).learn(12) for seed in (0, 1)
    )
    observations = np.random.default_rng(0).normal(size=(9, 2))
    target.predict(observations)
    target.set_parameters(source.get_parameters())
    source.policy.save(tmp_path / "policy.pth")
    for candidate in (target, ActorCriticPolicy.load(tmp_path / "policy.pth")):
        np.testing.assert_allclose(
            *(m.predict(observations, deterministic=True)[0] for m in (source, candidate)), atol=1e-6
        )


class BatchNormDropoutExtractor(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 8)
        self.layers = th.nn.Sequential(th.nn.Linear(2, 8), th.nn.BatchNorm1d(8), th.nn.Dropout(0.5))

    def forward(self, observations):
        return self.layers(observations)


@pytest.mark.parametrize("shared", [True, False])
def test_custom_extractors_and_optimizers(algorithm, shared):
    policy_kwargs = {
        "features_extractor_class": BatchNormDropoutExtractor,
        "share_features_extractor": shared,
        "optimizer_class": th.optim.RMSprop,
    }
    arguments = {} if algorithm is ActorCritic else {"baseline": "value"}
    model = algorithm(
        "MlpPolicy", ActionValidatingEnv(BOX, BOX), n_steps=12, policy_kwargs=policy_kwargs, seed=0, **arguments
    )
    before = {name: tensor.clone() for name, tensor in model.policy.state_dict().items()}
    model.learn(40)
    assert not [name for name, tensor in model.policy.state_dict().items() if th.equal(tensor, before[name])]
    assert "square_avg" in model.policy.optimizer.state[model.policy.log_std]
    # Dropout is disabled when computing log-probabilities, as it is during collection.
    inputs, network = get_all_inputs(model), Network(model.policy)
    model.policy.set_training_mode(True)
    with network.configure_torch_runtime():
        assert th.equal(network.compute_log_probs(inputs)[0], network.compute_log_probs(inputs)[0])


def test_frozen_layers_are_not_updated(algorithm):
    model = algorithm("MlpPolicy", "CartPole-v1", n_steps=32)
    frozen = model.policy.mlp_extractor.requires_grad_(False)
    before = th.nn.utils.parameters_to_vector(frozen.parameters())
    initial_action_weight = model.policy.action_net.weight.clone()
    model.learn(100)
    assert th.equal(before, th.nn.utils.parameters_to_vector(frozen.parameters()))
    assert not th.equal(initial_action_weight, model.policy.action_net.weight)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("export_format", ["torchscript", "onnx"])
def test_export(algorithm, export_format, tmp_path):
    class DeterministicPolicy(th.nn.Module):
        def __init__(self, policy):
            super().__init__()
            self.policy = policy

        def forward(self, observation):
            return self.policy(observation, deterministic=True)

    model = algorithm("MlpPolicy", gym.make("Pendulum-v1"), seed=0).learn(1)
    module = DeterministicPolicy(model.policy).eval()
    example = th.zeros(1, 3)
    observation = th.tensor([[0.3, -0.5, 2.0]])
    if export_format == "onnx":
        runtime = pytest.importorskip("onnxruntime")
        th.onnx.export(module, example, tmp_path / "policy.onnx", input_names=["input"], dynamo=False)
        actions = runtime.InferenceSession(tmp_path / "policy.onnx").run(None, {"input": observation.numpy()})[0]
    else:
        if not hasattr(th.jit, "trace"):
            pytest.skip("this torch has dropped TorchScript")
        actions = th.jit.freeze(th.jit.trace(module, example))(observation)[0].detach()
    np.testing.assert_allclose(actions, model.predict(observation.numpy(), deterministic=True)[0], atol=1e-5)


def test_set_env_during_rollout(algorithm):
    def switch_env(callback):
        if callback.n_calls == 2:
            callback.model.set_env(StepCounterEnv((5,)))

    model = algorithm("MlpPolicy", StepCounterEnv((3,)), n_episodes=1).learn(4, FunctionCallback(switch_env))
    assert model.rollout_buffer.observations[:, 0, 0].tolist() == [0, 1, 2, 3, 4]


def test_normalized_integer_observations_are_stored_as_policy_inputs(algorithm):
    policy_inputs = []
    env = VecNormalize(make_vec_env(lambda: ActionValidatingEnv(spaces.Box(0, 100, (2,), np.uint8), BOX)))
    env.obs_rms.update(np.array([[0.0, 0.0], [100.0, 100.0]]))
    model = algorithm("MlpPolicy", env, n_episodes=1).learn(
        1, FunctionCallback(lambda callback: policy_inputs.append(callback.locals["obs_tensor"]))
    )
    np.testing.assert_array_equal(model.rollout_buffer.observations, policy_inputs)


def test_learn_requires_vec_normalize_statistics(algorithm):
    for norm_obs in (False, True):
        model = algorithm("MlpPolicy", VecNormalize(make_vec_env(StepCounterEnv), norm_obs=norm_obs), n_steps=3).learn(
            1
        )
        model.set_env(StepCounterEnv())
        with pytest.raises(ValueError, match="trained under VecNormalize") if norm_obs else nullcontext():
            model.learn(1)


def test_callback_can_freeze_statistics_at_training_start(algorithm):
    env, callback = VecNormalize(make_vec_env(StepCounterEnv)), FunctionCallback()
    callback._init_callback = lambda: setattr(env, "training", False)
    algorithm("MlpPolicy", env, n_steps=3).learn(6, callback)
    assert env.obs_rms.count < 1


def test_vec_wrapper_can_flatten_tuple_observations(algorithm):
    class TupleStackingWrapper(VecEnvWrapper):
        def reset(self):
            return np.stack(self.venv.reset(), axis=1)

        def step_wait(self):
            observations, *rest = self.venv.step_wait()
            return np.stack(observations, axis=1), *rest

    env = TupleStackingWrapper(make_vec_env("Blackjack-v1", 2), spaces.Box(0, 32, (3,)))
    assert algorithm("MlpPolicy", env, n_steps=8).learn(1).rollout_buffer.batch.observations[:, 0].min() >= 4
