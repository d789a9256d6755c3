"""Which update rule the arguments select, and what the defaults learn in few steps."""

import io

import cloudpickle
import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import ActionValidatingEnv, FunctionCallback, StepCounterEnv
from stable_baselines3 import A2C, PPO
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

from sb3_pg import ActorCritic, Reinforce

BOX = spaces.Box(-1, 1, (2,))


class TargetEnv(ActionValidatingEnv):
    def __init__(self, action_space, compute_reward, length=10):
        super().__init__(spaces.Box(-1, 1, (2,)), action_space, (length,))
        self.compute_reward = compute_reward


def record_metric(model, name, total_timesteps, **learn_kwargs):
    """The value that each update logs under ``name``."""
    values = []
    callback = FunctionCallback(on_rollout_end=lambda _: values.append(model.logger.name_to_value.get(name)))
    model.learn(total_timesteps, callback, **learn_kwargs)
    return [*values[1:], model.logger.name_to_value[name]]


def predict_at_origin(model):
    return model.predict(np.zeros(2), deterministic=True)[0]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({}, "kl_divergence"),
        ({"learning_rate": 0.01}, "learning_rate"),
        ({"natural_gradient": False}, "learning_rate"),
        ({"policy_kwargs": {"optimizer_class": th.optim.RMSprop}}, "learning_rate"),
        ({"policy_kwargs": {"optimizer_kwargs": {"weight_decay": 0.1}}}, "learning_rate"),
        ({"learning_rate": 0.01, "natural_gradient": True}, "kl_divergence"),
    ],
)
def test_arguments_select_update_rule(algorithm, arguments, expected):
    keys = algorithm("MlpPolicy", StepCounterEnv(), **arguments).learn(1).logger.name_to_value.keys()
    assert keys & {"train/kl_divergence", "train/learning_rate"} == {f"train/{expected}"}


def test_assigned_arguments_are_used_and_saved():
    model, file = (
        ActorCritic("MlpPolicy", "CartPole-v1", vf_history=8, normalize_observation=False).learn(1),
        io.BytesIO(),
    )
    model.learning_rate, model.vf_learning_rate = 1e-5, 0.0
    critic_weight = model.policy.mlp_extractor.value_net[0].weight.clone()
    assert set(record_metric(model, "train/learning_rate", 1)) == {1e-5}
    assert model.policy.mlp_extractor.value_net[0].weight.equal(critic_weight)
    model.save(file)
    loaded = ActorCritic.load(file)
    assert (loaded.learning_rate, loaded.vf_learning_rate, loaded.natural_gradient) == (1e-5, 0, False)


def test_assigned_baseline_is_used():
    model = Reinforce("MlpPolicy", StepCounterEnv()).learn(50)
    model.baseline = "none"
    assert not model.learn(1).rollout_buffer.values.any()


def test_learning_rate_assigned_by_callback_is_used(algorithm):
    model = algorithm("MlpPolicy", StepCounterEnv(), learning_rate=0.1)
    model.learn(1, FunctionCallback(lambda _: setattr(model, "learning_rate", 0.25)))
    assert model.logger.name_to_value["train/learning_rate"] == 0.25


def test_update_learning_rate_override_is_honored(algorithm):
    class FrozenHeadModel(algorithm):
        def _update_learning_rate(self, optimizer):
            optimizer.param_groups[0]["lr"], optimizer.param_groups[1]["lr"] = 0.0, 0.1

    model = FrozenHeadModel("MlpPolicy", "CartPole-v1", normalize_observation=False, seed=0)
    layers = model.policy.action_net, model.policy.mlp_extractor.policy_net[0]
    model.policy.optimizer = th.optim.Adam([{"params": layer.parameters()} for layer in layers])
    before = [layer.weight.clone() for layer in layers]
    model.learn(1)
    assert [layer.weight.equal(weight) for layer, weight in zip(layers, before, strict=True)] == [True, False]


def test_default_batch_grows_with_trained_steps():
    sizes = record_metric(ActorCritic("MlpPolicy", StepCounterEnv((4,)), vf_epochs=1), "rollout/batch_steps", 4500)
    assert sizes[0] == 128
    assert sizes[-1] == round(ActorCritic.batch_growth * np.sqrt(sum(sizes[:-1]))) > 128


def test_resumed_call_continues_the_step_size_schedule():
    model, file = ActorCritic("MlpPolicy", StepCounterEnv(), natural_gradient=False, n_episodes=1), io.BytesIO()
    model.learn(24, FunctionCallback(lambda _: model.num_timesteps < 18)).save(file)
    rates = record_metric(ActorCritic.load(file, StepCounterEnv()), "train/learning_rate", 6, reset_num_timesteps=False)
    assert rates == pytest.approx([0.002, 0.001])


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1"])
def test_natural_gradient_reaches_target_kl(algorithm, env_id):
    model = algorithm("MlpPolicy", env_id, target_kl=0.01, seed=0)
    assert np.median(record_metric(model, "train/kl_divergence", 1000)) == pytest.approx(0.01, rel=0.15)


class AttentionExtractor(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 16)
        self.embedding = th.nn.Linear(1, 8)
        self.encoder = th.nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)

    def forward(self, observations):
        return self.encoder(self.embedding(observations[..., None])).flatten(1)


class InlineDropoutExtractor(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 16)
        self.layer = th.nn.Linear(2, 16)

    def forward(self, observations):
        return th.nn.Dropout(0.2)(self.layer(observations))


@pytest.mark.parametrize("extractor", [AttentionExtractor, InlineDropoutExtractor])
def test_natural_gradient_updates_with_any_extractor(algorithm, extractor):
    env, policy_kwargs = TargetEnv(BOX, lambda action: action.sum()), {"features_extractor_class": extractor}
    model = algorithm("MlpPolicy", env, natural_gradient=True, target_kl=0.01, policy_kwargs=policy_kwargs, seed=0)
    th.nn.init.normal_(model.policy.action_net.weight, std=0.1)
    assert min(record_metric(model, "train/kl_divergence", 200)) > 0.004


@pytest.mark.parametrize("total_timesteps", [500, 2000])
def test_small_budget_learns_trivial_task(algorithm, total_timesteps):
    model = algorithm("MlpPolicy", TargetEnv(spaces.Discrete(4), lambda action: float(action == 2), 1), seed=0)
    actions, _ = model.learn(total_timesteps).predict(np.zeros((200, 2)))
    assert np.mean(actions == 2) > 0.7


def test_action_in_offset_bounds_is_learned(algorithm):
    model = algorithm("MlpPolicy", TargetEnv(spaces.Box(50, 550), lambda action: -abs(action[0] - 400)), seed=0)
    assert predict_at_origin(model.learn(3000)) == pytest.approx(400, abs=25)


def test_mean_converges_inside_the_bounds(algorithm):
    target = np.array([0.5, -0.5, 0])
    env = TargetEnv(spaces.Box(-1, 1, (3,)), lambda action: -np.square(action - target).sum(), 2)
    assert predict_at_origin(algorithm("MlpPolicy", env, seed=0).learn(6000)) == pytest.approx(target, abs=0.05)


def test_pretraining_reproduces_expert_in_raw_units(algorithm):
    stock = np.random.default_rng(0).normal([150, 100], 25, (500, 2))
    orders = (340 - stock.sum(axis=1, keepdims=True)).clip(0, 400)
    env = ActionValidatingEnv(spaces.Box(-1e4, 1e4, (2,)), spaces.Box(0, 400))
    model = algorithm("MlpPolicy", env, seed=0).pretrain(stock, orders)
    assert np.abs(model.predict(stock, deterministic=True)[0] - orders).mean() < 1


def test_sparse_goal_is_found_by_random_restarts():
    """Uniformly random actions never reach MountainCar's goal."""
    model = Reinforce("MlpPolicy", "MountainCar-v0", seed=0)
    model.learn(20_000, FunctionCallback(lambda _: model.training_state.uses_random_restarts))
    assert max(info["r"] for info in model.ep_info_buffer) > -200


class TinyFeatureExtractor(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 4)

    def forward(self, observations):
        return 1e-4 * observations


@pytest.mark.parametrize("vf_history", [1, 8])
def test_critic_stays_near_the_returns_on_tiny_features(vf_history):
    policy_kwargs = {"features_extractor_class": TinyFeatureExtractor}
    model = ActorCritic("MlpPolicy", "CartPole-v1", vf_history=vf_history, policy_kwargs=policy_kwargs, seed=0)
    largest_values = []
    model.learn(
        3000,
        FunctionCallback(on_rollout_end=lambda _: largest_values.append(np.abs(model.rollout_buffer.values).max())),
    )
    assert 5 < max(largest_values) < 150


def test_critic_remembers_earlier_batches():
    """Each batch is one episode in one of two states, whose returns are 1 and −1."""

    class AlternatingEnv(StepCounterEnv):
        def get_observation(self):
            return np.array([self.episode % 2, 0], dtype=np.float32)

        def compute_reward(self, action):
            return 1.0 - 2 * (self.episode % 2)

    model = ActorCritic("MlpPolicy", AlternatingEnv((8,)), n_episodes=1, gamma=0.0, seed=0).learn(400)
    values = model.policy.predict_values(th.tensor([[0.0, 0], [1, 0]])).flatten().tolist()
    assert values == pytest.approx([1, -1], abs=0.15)


def test_entropy_bonus_widens_squashed_policy(algorithm):
    env, policy_kwargs = TargetEnv(BOX, lambda action: 0.0), {"squash_output": True, "log_std_init": -4}
    model = algorithm(
        "MlpPolicy",
        env,
        0.05,
        n_steps=100,
        use_sde=True,
        sde_sample_freq=1,
        ent_coef=1.0,
        policy_kwargs=policy_kwargs,
        seed=0,
    )
    assert model.learn(1000).policy.log_std.mean() > -3.7


def test_separate_cnn_critic_takes_adams_step():
    """Adam's first step moves each weight against the sign of its own gradient."""
    env = ActionValidatingEnv(spaces.Box(0, 255, (3, 36, 36), np.uint8), spaces.Discrete(2))
    model = ActorCritic("CnnPolicy", env, n_steps=12, policy_kwargs={"share_features_extractor": False}, seed=0)
    weight, gradients = model.policy.vf_features_extractor.cnn[2].weight, []
    weight.register_hook(lambda gradient: gradients.append(gradient.clone()))
    before = weight.detach().clone()
    model.learn(1)
    assert th.cosine_similarity((before - weight).sign().flatten(), gradients[-1].sign().flatten(), dim=0) > 0.95


def test_chunks_allow_for_the_action_count():
    model = ActorCritic("MlpPolicy", ActionValidatingEnv(BOX, spaces.Discrete(50_000)), 0.001, n_steps=50)
    assert [len(chunk) for chunk in model.learn(1).rollout_buffer.batch.iterate_chunks()] == [41, 9]


def test_pickled_model_keeps_its_defaults(algorithm):
    model = cloudpickle.loads(cloudpickle.dumps(algorithm("MlpPolicy", StepCounterEnv())))
    assert "train/kl_divergence" in model.learn(1).logger.name_to_value


def test_assigning_the_default_value_fixes_it():
    model = ActorCritic("MlpPolicy", StepCounterEnv())
    model.n_steps = n_steps = model.n_steps
    assert record_metric(model, "rollout/batch_steps", 200) == [n_steps] * 2


@pytest.mark.parametrize("natural_gradient", [False, True])
def test_load_can_change_the_update_rule(algorithm, natural_gradient):
    model, file = algorithm("MlpPolicy", StepCounterEnv(), natural_gradient=not natural_gradient).learn(1), io.BytesIO()
    model.save(file)
    loaded = algorithm.load(file, StepCounterEnv(), natural_gradient=natural_gradient).learn(1)
    assert ("train/kl_divergence" in loaded.logger.name_to_value, loaded.gamma) == (natural_gradient, model.gamma)


def test_many_envs_with_discrete_actions_select_the_optimizer():
    models = (ActorCritic("MlpPolicy", gym.make_vec(env_id, 64)) for env_id in ("CartPole-v1", "Pendulum-v1"))
    assert [model.natural_gradient for model in models] == [False, True]
    assert ActorCritic("MlpPolicy", gym.make_vec("CartPole-v1", 64), target_kl=0.01).natural_gradient


def test_random_restarts_leave_loaded_parameters_alone(algorithm):
    model, expert = (algorithm("MlpPolicy", TargetEnv(BOX, lambda action: 0.0), seed=seed).learn(50) for seed in (0, 1))
    model.set_parameters(expert.get_parameters())
    assert model.learn(50).policy.action_net.weight.equal(expert.policy.action_net.weight)


def test_edited_advantages_are_trained_on_without_rewards(algorithm):
    def reward_last_action(callback):
        buffer = callback.model.rollout_buffer
        buffer.advantages[:] = (buffer.actions[..., 0] == 3) - 0.25

    model = algorithm("MlpPolicy", TargetEnv(spaces.Discrete(4), lambda action: 0.0, 2), seed=0)
    actions, _ = model.learn(500, FunctionCallback(on_rollout_end=reward_last_action)).predict(np.zeros((200, 2)))
    assert np.mean(actions == 3) > 0.9


def test_small_budget_learns_tabular_task(algorithm):
    env = ActionValidatingEnv(spaces.Discrete(2), spaces.Discrete(3), (1,))  # the reward is the action's index
    model = algorithm("MlpPolicy", env, seed=0).learn(500)
    assert model.target_kl == 0.005
    assert np.mean(model.predict(np.arange(200) % 2)[0] == 2) > 0.7


@pytest.mark.parametrize("sb3_algorithm", [A2C, PPO])
def test_training_in_stock_sb3_does_not_destroy_a_scaled_agent(sb3_algorithm):
    space, file = spaces.Box(9_000, 11_000, (2,)), io.BytesIO()
    env = ActionValidatingEnv(space, BOX)
    model, observations = (
        ActorCritic("MlpPolicy", env, seed=0).learn(500),
        np.array([space.sample() for _ in range(50)]),
    )
    model.save(file)
    continued = sb3_algorithm.load(file, env, n_steps=64).learn(64)
    before, after = (each.policy.get_distribution(th.as_tensor(observations)).mode() for each in (model, continued))
    assert 0 < (after - before).abs().max() < 0.05
