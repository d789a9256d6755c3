import copy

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
    get_parameter_vector,
    get_trainable_actor_parameters,
)
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

from sb3_pg import ActorCritic, Reinforce
from sb3_pg.estimators.per_step_gradients import iterate_per_step_gradients
from sb3_pg.policies.network import Network

BOX = spaces.Box(-1, 1, (2,))


class LinearExtractor(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 4)
        self.layer = th.nn.Linear(space.shape[0], 4)

    def forward(self, observations):
        return self.layer(observations).tanh()


def run_one_update(model):
    """Return the actor's parameter change, and the per-step gradients, weights and parameters before the update."""
    recorded = {}

    def record_batch(callback):
        estimate = model.rollout_buffer.get_estimate()
        blocks = iterate_per_step_gradients(Network(model.policy), estimate.batch)
        recorded["gradients"] = th.cat([gradients for _, gradients in blocks]).double().cpu().numpy()
        recorded["weights"] = estimate.step_weights
        recorded["initial_parameters"] = th.nn.utils.parameters_to_vector(
            get_trainable_actor_parameters(model)
        ).detach()

    model.learn(1, FunctionCallback(on_rollout_end=record_batch))
    final_parameters = th.nn.utils.parameters_to_vector(get_trainable_actor_parameters(model)).detach()
    return (final_parameters - recorded["initial_parameters"]).double().cpu().numpy(), recorded


@pytest.mark.parametrize("chunk_rows", [16, 2048])
def test_first_order_update_equals_estimate_with_shared_critic(chunk_rows, monkeypatch):
    monkeypatch.setattr("sb3_pg.estimators.batch._MAX_CHUNK_SIZE", chunk_rows)
    policy_kwargs = {"optimizer_class": th.optim.SGD, "features_extractor_class": LinearExtractor}
    arguments = {**EXACT_GRADIENT_KWARGS, "learning_rate": 0.01, "policy_kwargs": policy_kwargs}
    model = Reinforce(
        "MlpPolicy", ActionValidatingEnv(BOX, BOX, (7, 12)), n_episodes=5, baseline="value", seed=0, **arguments
    )
    parameter_change, recorded = run_one_update(model.learn(100))
    np.testing.assert_allclose(parameter_change, 0.01 * recorded["weights"] @ recorded["gradients"] / 5, atol=1e-6)


def test_max_grad_norm_limits_update():
    model = Reinforce("MlpPolicy", StepCounterEnv((9,)), seed=0, **{**EXACT_GRADIENT_KWARGS, "max_grad_norm": 0.01})
    assert np.linalg.norm(run_one_update(model)[0]) == pytest.approx(0.01, rel=1e-3)


def test_gaussian_actions_are_stored_unclipped():
    model = Reinforce("MlpPolicy", ActionValidatingEnv(BOX, BOX, (50,)), seed=0).learn(1)
    assert np.abs(model.rollout_buffer.actions).max() > 1.5


@pytest.mark.parametrize("action_space", [spaces.Discrete(3), BOX])
def test_natural_gradient_matches_explicit_fisher_matrix(algorithm, action_space):
    arguments = {"natural_gradient": True, "target_kl": 1e-3, "cg_max_steps": 60, "cg_damping": 0.01}
    arguments |= {"ent_coef": 0.0, "normalize_observation": False, "rescale_action": False}
    policy_kwargs = {"net_arch": [], "features_extractor_class": LinearExtractor}
    env = ActionValidatingEnv(BOX, action_space, (10,))
    model = algorithm(
        "MlpPolicy", env, n_episodes=3, normalize_advantage=False, policy_kwargs=policy_kwargs, **arguments
    )
    model.set_random_seed(0)
    th.nn.init.normal_(model.policy.action_net.weight)
    th.nn.init.normal_(model.policy.value_net.weight)
    before = copy.deepcopy(model.policy.state_dict())
    parameter_change, recorded = run_one_update(model)
    model.policy.load_state_dict(before)

    # F = mean over states of E_a[ψ ψᵀ], by summing over actions or by Gauss-Hermite quadrature.
    batch, parameters, fisher = model.rollout_buffer.batch, get_trainable_actor_parameters(model), 0
    nodes, quadrature_weights = np.polynomial.hermite_e.hermegauss(3)
    for observation in th.tensor(batch.observations)[:, None]:
        distribution = model.policy.get_distribution(observation)
        torch_distribution = distribution.distribution
        if isinstance(action_space, spaces.Discrete):
            outcomes = [(th.tensor([a]), torch_distribution.probs[0, a].item()) for a in range(3)]
        else:
            grid = [
                ((x, y), u * v)
                for x, u in zip(nodes, quadrature_weights, strict=True)
                for y, v in zip(nodes, quadrature_weights, strict=True)
            ]
            outcomes = [
                (
                    (torch_distribution.mean + torch_distribution.stddev * th.tensor(z)).detach(),
                    probability / (2 * np.pi),
                )
                for z, probability in grid
            ]
        for action, probability in outcomes:
            gradients = th.autograd.grad(distribution.log_prob(action), parameters, retain_graph=True)
            log_prob_gradient = th.cat([gradient.flatten() for gradient in gradients]).double().cpu().numpy()
            fisher += probability * np.outer(log_prob_gradient, log_prob_gradient) / len(batch)
    weights = model.rollout_buffer.get_estimate().step_weights  # ActorCritic refines them after on_rollout_end
    direction = np.linalg.solve(fisher + 0.01 * np.eye(len(fisher)), weights @ recorded["gradients"])
    np.testing.assert_allclose(
        parameter_change, direction * np.sqrt(2e-3 / (direction @ fisher @ direction)), atol=2e-4
    )


class RareStateEnv(ActionValidatingEnv):
    """One-step episodes. The action earns a reward only in every hundredth, whose observation is 1 instead of 0."""

    def __init__(self):
        super().__init__(spaces.Box(0, 1), spaces.Box(-1e9, 1e9), (1,))

    def get_observation(self):
        return np.float32([self.episode % 100 == 0])

    def compute_reward(self, action):
        return float(action[0]) * (self.episode % 100 == 0)


@pytest.mark.parametrize(("target_kl", "limit"), [(0.04, 1.5), (0.2, 5.0)])
def test_natural_gradient_limits_kl_divergence_in_a_rare_state(target_kl, limit):
    arguments = {"n_episodes": 400, "baseline": "none", "cg_damping": 1e-4, "normalize_observation": False}
    policy_kwargs = {"net_arch": []}
    model = Reinforce(
        "MlpPolicy", RareStateEnv(), target_kl=target_kl, policy_kwargs=policy_kwargs, seed=0, **arguments
    )
    model.policy.log_std.requires_grad_(False)
    old_mean = model.predict(np.ones(1), deterministic=True)[0].item()
    new_mean = model.learn(1).predict(np.ones(1), deterministic=True)[0].item()
    # The full step's divergence is 100 · target_kl there, and each backtracking step multiplies it by 0.7².
    assert 0.7**2 * limit < ((new_mean - old_mean) / model.policy.log_std.exp()) ** 2 / 2 <= limit


def test_natural_gradient_kl_tracks_target_kl_schedule(algorithm):
    model = algorithm(
        "MlpPolicy", "CartPole-v1", natural_gradient=True, target_kl=lambda p: 0.5 * p, n_steps=64, seed=0
    )
    ratios = []

    def record_kl_ratio(callback):
        if "train/kl_divergence" in model.logger.name_to_value:
            ratios.append(model.logger.name_to_value["train/kl_divergence"] / (0.5 * model._current_progress_remaining))

    model.learn(2000, FunctionCallback(on_rollout_end=record_kl_ratio))
    assert 0.3 < max(ratios) <= 1.5


def test_only_first_order_update_applies_value_loss_to_shared_extractor():
    def train_and_get_extractor_weight(**arguments):
        model = ActorCritic(
            "MlpPolicy", "CartPole-v1", policy_kwargs={"features_extractor_class": LinearExtractor}, **arguments
        )
        return model.learn(600).policy.features_extractor.layer.weight

    optimizer_kwargs = {"seed": 0, "natural_gradient": False}
    assert not th.equal(
        train_and_get_extractor_weight(vf_coef=0.0, **optimizer_kwargs),
        train_and_get_extractor_weight(**optimizer_kwargs),
    )
    natural_gradient_kwargs = {"seed": 0, "natural_gradient": True}
    assert th.equal(
        train_and_get_extractor_weight(vf_coef=0.0, **natural_gradient_kwargs),
        train_and_get_extractor_weight(**natural_gradient_kwargs),
    )


def test_schedule_progress_is_clamped_at_zero(algorithm):
    recorded = []

    def schedule(progress):
        recorded.append(progress)
        return 1e-3 * progress

    algorithm("MlpPolicy", StepCounterEnv((7,)), schedule, n_steps=7, ent_coef=schedule).learn(10)
    assert min(recorded) == 0
    assert recorded.count(0) >= 2


def test_entropy_bonus_increases_log_std(algorithm):
    env = gym.wrappers.TransformReward(ActionValidatingEnv(BOX, BOX), lambda reward: 0.0)
    arguments = {"n_steps": 9, "policy_kwargs": {"log_std_init": 0}}
    assert algorithm("MlpPolicy", env, ent_coef=0.1, **arguments).learn(30).policy.log_std.min() > 0
    assert algorithm("MlpPolicy", env, ent_coef=0.0, **arguments).learn(30).policy.log_std.abs().max() == 0


@pytest.mark.parametrize("natural_gradient", [False, True])
@pytest.mark.parametrize("scale", [2.0**-40, 2.0**66])
def test_training_is_invariant_to_reward_scale(algorithm, natural_gradient, scale):
    def train_and_get_actor_weight(factor):
        env = gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda reward: reward * factor)
        model = algorithm("MlpPolicy", env, n_steps=100, natural_gradient=natural_gradient, seed=0).learn(600)
        return model.policy.action_net.weight.detach().numpy()

    np.testing.assert_allclose(train_and_get_actor_weight(scale), train_and_get_actor_weight(1.0), atol=1e-5)


@pytest.mark.parametrize(
    ("reward", "arguments", "message"),
    [
        (1e38, {"normalize_advantage": False, "natural_gradient": False}, "not finite.*largest return"),
        (1e38, {}, "finite"),
        (1.0, {"learning_rate": 1e39}, "rolled back"),
    ],
)
def test_nonfinite_update_raises_and_preserves_parameters(algorithm, reward, arguments, message):
    env = gym.wrappers.TransformReward(StepCounterEnv((30,)), lambda _: reward)
    model = algorithm("MlpPolicy", env, **arguments)
    before = get_parameter_vector(model)
    with pytest.raises(ValueError, match=message):
        model.learn(1)
    np.testing.assert_array_equal(get_parameter_vector(model), before)


def test_learn_works_under_no_grad(algorithm):
    model = algorithm("MlpPolicy", "CartPole-v1", n_steps=8)
    before = get_parameter_vector(model)
    with th.no_grad():
        assert not np.array_equal(get_parameter_vector(model.learn(1)), before)
        assert not th.is_grad_enabled()


def test_subclass_can_override_update_rule():
    class SignUpdateRule:
        takes_critic_gradient = False

        @th.no_grad()
        def apply(self, batch, gradient_norm, rng):
            for parameter in batch.actor_parameters:
                parameter -= parameter.grad.sign() / 4
            return {}

    class SignReinforce(Reinforce):
        def step_rule(self, length):
            return SignUpdateRule()

    model = SignReinforce("MlpPolicy", "CartPole-v1", n_episodes=1, seed=0).learn(1)
    assert model.policy.action_net.bias.abs().tolist() == [0.25, 0.25]


@pytest.mark.parametrize(("width", "expected_learning_rate"), [(64, 0.004), (256, 0.002)])
def test_default_learning_rate_depends_only_on_hidden_width(width, expected_learning_rate):
    env = ActionValidatingEnv(spaces.Box(-1, 1, (256,)), spaces.Discrete(256))
    assert Reinforce("MlpPolicy", env, policy_kwargs={"net_arch": [width] * 2}).learning_rate == expected_learning_rate


def test_only_actor_critic_default_learning_rate_decays_per_learn_call(tmp_path):
    def record_learning_rates(model):
        recorded = []
        callback = FunctionCallback(
            on_rollout_end=lambda _: recorded.append(model.logger.name_to_value["train/learning_rate"])
        )
        model.learn(24, callback, reset_num_timesteps=False)
        return [*recorded[1:], model.logger.name_to_value["train/learning_rate"]]

    assert (
        record_learning_rates(Reinforce("MlpPolicy", StepCounterEnv(), n_episodes=1, natural_gradient=False))
        == [0.004] * 8
    )
    model = ActorCritic("MlpPolicy", StepCounterEnv(), n_episodes=1, natural_gradient=False)
    assert (
        record_learning_rates(model)
        == record_learning_rates(model)
        == pytest.approx([0.004] * 5 + [0.003, 0.002, 0.001])
    )
    model.save(tmp_path / "agent")
    assert record_learning_rates(ActorCritic.load(tmp_path / "agent", StepCounterEnv())) == record_learning_rates(model)
    assert (
        record_learning_rates(ActorCritic.load(tmp_path / "agent", StepCounterEnv(), learning_rate=0.004))
        == [0.004] * 8
    )
