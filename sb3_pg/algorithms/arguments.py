"""The arguments that both algorithms share: their defaults, their validation, and what is built from them."""

import inspect
import math
import warnings
from abc import abstractmethod
from typing import Any, ClassVar, Self

import torch as th
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.utils import FloatSchedule

from sb3_pg.algorithms.agent import Agent
from sb3_pg.algorithms.buffer import PolicyGradientBuffer
from sb3_pg.algorithms.defaults import (
    LEARNING_RATE,
    PPO_LEARNING_RATE,
    PolicyDefaults,
    compute_ent_coef,
    compute_fixed_n_steps,
    compute_growing_n_steps,
    compute_learning_rate,
    compute_orthogonal_learning_rate,
    select_policy_defaults,
)
from sb3_pg.envs.normalization import find_observation_normalizer
from sb3_pg.estimators.baselines import Baseline, NetworkBaseline, ValueFunctionBaseline
from sb3_pg.policies.action_scaling import supports_action_scaling
from sb3_pg.policies.network import Network
from sb3_pg.policies.recurrent import create_network
from sb3_pg.policies.sets.policy import SetPolicy
from sb3_pg.policies.sets.spaces import find_resized_spaces
from sb3_pg.steps.scaling import Scaling
from sb3_pg.utils.validation import check_flag, check_integer, check_range, evaluate_schedule

_PPO_ARGUMENTS = frozenset({"batch_size", "n_epochs", "clip_range", "clip_range_vf"})


class ConfiguredAgent(Agent):
    """Replaces each argument that is None with its default. An argument that is assigned later takes effect too."""

    rollout_buffer: PolicyGradientBuffer
    #: With the natural gradient, the default batch has this many times √(steps trained so far) steps.
    batch_growth: ClassVar[float]
    _network: Network
    _scaling: Scaling
    _policy_defaults: PolicyDefaults
    #: The arguments that the user left at None, whose attributes hold their defaults.
    _default_names: frozenset[str] = frozenset()
    #: The arguments that were assigned since they last took effect, and all that may be.
    _assigned_names: frozenset[str] = frozenset()
    _tracked_names: frozenset[str] = frozenset()

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # Python's own error would suggest vf_batch_size or vf_epochs, which configure only the critic.
        if names := _PPO_ARGUMENTS.intersection(kwargs):
            signature = inspect.getfullargspec(cls.__init__)
            if not signature.varkw and (names := names.difference(signature.args, signature.kwonlyargs)):
                raise TypeError(
                    f"{cls.__name__} does not take PPO's {', '.join(sorted(names))}, because it makes one update on "
                    "the whole batch. n_steps sets the size of the batch, and target_kl the size of the update."
                )
        return super().__new__(cls)

    def __init__(
        self,
        policy: Any,
        env: Any,
        *,
        n_episodes: int | None,
        max_episode_length: int | None,
        discount_gradient: bool,
        normalize_advantage: bool,
        normalize_observation: bool | None,
        rescale_action: bool | None,
        natural_gradient: bool | None,
        target_kl: float | Schedule | None,
        cg_max_steps: int,
        cg_damping: float | None,
        **kwargs: Any,
    ) -> None:
        super().__init__(policy, env, **kwargs)
        self.n_episodes = n_episodes
        self.max_episode_length = max_episode_length
        self.discount_gradient = discount_gradient
        self.normalize_advantage = normalize_advantage
        self.normalize_observation = normalize_observation
        self.rescale_action = rescale_action
        self.natural_gradient = natural_gradient
        self.target_kl: Any = target_kl
        self.cg_max_steps = cg_max_steps
        self.cg_damping: Any = cg_damping
        if natural_gradient is None and kwargs["learning_rate"] is not None and (target_kl, cg_damping) != (None, None):
            warnings.warn(
                "Passing learning_rate selects the first-order update, which ignores target_kl and cg_damping. Omit "
                "learning_rate to use them, or pass natural_gradient=False to confirm.",
                stacklevel=3,
            )

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in self._tracked_names:
            vars(self).update(
                _default_names=self._default_names - {name}, _assigned_names=self._assigned_names | {name}
            )

    @abstractmethod
    def create_baseline(self, network: Network) -> Baseline:
        """An unfitted baseline of this model's kind, which may evaluate ``network``."""

    def _check_arguments(self) -> None:
        check_integer("n_steps", self.n_steps, optional=True)
        check_integer("n_episodes", self.n_episodes, optional=True)
        if self.n_episodes is not None and not self._uses_default("n_steps"):
            raise ValueError(f"Pass n_steps or n_episodes, not both; got {self.n_steps} and {self.n_episodes}.")
        check_integer("max_episode_length", self.max_episode_length, optional=True)
        check_integer("cg_max_steps", self.cg_max_steps)
        check_integer("stats_window_size", self._stats_window_size)
        check_range("gamma", self.gamma, 0, 1)
        check_range("cg_damping", self.cg_damping, 0, exclude_low=True)
        for name, low in (("learning_rate", 0), ("target_kl", 0), ("ent_coef", -math.inf)):
            check_range(name, evaluate_schedule(getattr(self, name), 1.0), low)
        if self.max_grad_norm is not None and self.max_grad_norm != math.inf:
            check_range("max_grad_norm, unless None,", self.max_grad_norm, 0, exclude_low=True)
        for name in (
            "discount_gradient",
            "normalize_advantage",
            "natural_gradient",
            "use_sde",
            "normalize_observation",
            "rescale_action",
        ):
            check_flag(name, getattr(self, name))
        if self.natural_gradient and "optimizer_class" in self.policy_kwargs:
            raise ValueError("natural_gradient=True takes no optimizer: remove it or policy_kwargs['optimizer_class'].")
        buffer_class = self.rollout_buffer_class or PolicyGradientBuffer
        if not (isinstance(buffer_class, type) and issubclass(buffer_class, PolicyGradientBuffer)):
            raise ValueError(f"rollout_buffer_class must subclass sb3_pg.PolicyGradientBuffer; got {buffer_class!r}.")

    def _setup_model(self) -> None:
        # `load` sets attributes and then calls this, so arguments are validated and resolved here.
        self.set_random_seed(self.seed)
        vars(self).update(lr_schedule=FloatSchedule(LEARNING_RATE), _tracked_names=frozenset())  # until it is resolved
        self._setup_policy()
        self._apply_arguments()
        self.training_state.scaling = self._scaling.prepare_new_policy("log_std_init" in self.policy_kwargs)

    def set_env(self, env: Any, force_reset: bool = True) -> None:
        """Replace the env. That of a ``SetPolicy`` may have another number of items."""
        if isinstance(self.policy, SetPolicy):
            env = self._wrap_env(env, self.verbose)
            resized_spaces = find_resized_spaces((self.observation_space, self.action_space), env)
            if resized_spaces and env.num_envs == self.n_envs:  # otherwise SB3 rejects the env
                vars(self).update(resized_spaces, _last_obs=None)
                vars(self.policy).update(resized_spaces)
                self.rollout_buffer = self._create_rollout_buffer()
                self.training_state.reset_estimates(self.create_baseline(self._network))
        super().set_env(env, force_reset)

    def _uses_default(self, name: str) -> bool:
        return name in self._default_names or getattr(self, name) is None

    def _configures_optimizer(self) -> bool:
        """Whether the user has set up the optimizer in any way, which selects it as the update rule."""
        return (
            not self._uses_default("learning_rate")
            or bool(self.policy_kwargs.keys() & {"optimizer_class", "optimizer_kwargs"})
            or type(self.policy.optimizer) is not th.optim.Adam
            or len(self.policy.optimizer.param_groups) > 1
            or type(self)._update_learning_rate is not Agent._update_learning_rate
        )

    def _prefers_natural_gradient(self) -> bool:
        """The update rule where no argument selects one."""
        return self._policy_defaults.update_rule == "natural_gradient"

    def _select_natural_gradient(self) -> bool:
        if not self._uses_default("natural_gradient"):
            return bool(self.natural_gradient)
        if self._configures_optimizer():
            return False
        return not self._uses_default("target_kl") or self._prefers_natural_gradient()

    def _uses_orthogonal_step(self) -> bool:
        """Whether it is the policy's default rule, and no argument selects another."""
        has_rule_argument = not (self._uses_default("natural_gradient") and self._uses_default("target_kl"))
        return self._policy_defaults.update_rule == "orthogonal" and not (
            has_rule_argument or self._configures_optimizer()
        )

    def _compute_defaults(self, uses_natural_gradient: bool) -> dict[str, Any]:
        """The value of each argument that may be None, for this update rule."""
        # Unnormalized SGD is the request for θ ← θ + α ĝ on the policy's own parameters.
        allows_scaling = self.normalize_advantage or not isinstance(self.policy.optimizer, th.optim.SGD)
        uses_vec_normalize = self.requires_vec_normalize or find_observation_normalizer(self.env) is not None
        defaults = {
            "natural_gradient": uses_natural_gradient,
            "learning_rate": compute_learning_rate(self.policy),
            "target_kl": self._policy_defaults.target_kl,
            "cg_damping": self._policy_defaults.cg_damping,
            "ent_coef": self._policy_defaults.optimizer_ent_coef if self.normalize_advantage else 0.0,
            "n_steps": compute_fixed_n_steps(self.n_envs, self._policy_defaults.optimizer_batch_steps),
            "normalize_observation": allows_scaling and not uses_vec_normalize,
            "rescale_action": allows_scaling and supports_action_scaling(self.policy),
        }
        ent_coef = compute_ent_coef(self.action_space, self._policy_defaults.ent_coef)
        if uses_natural_gradient:
            defaults.update(ent_coef=ent_coef, n_steps=self._compute_growing_n_steps())
        elif self._uses_orthogonal_step():
            defaults.update(ent_coef=ent_coef, learning_rate=compute_orthogonal_learning_rate(self.policy))
        return defaults

    def _compute_growing_n_steps(self) -> int:
        state = self.training_state
        budget = self._total_timesteps - state.schedule_start or math.inf
        growth = self.batch_growth * self._policy_defaults.batch_growth_factor
        n_steps = compute_growing_n_steps(self.n_envs, state.trained_steps, budget, growth)
        # A cloned policy is already good, so its gradient is as noisy as a trained one's.
        needs_large_batch = state.remaining_warmup_updates or self._policy_defaults.uses_large_batches
        return max(n_steps, compute_fixed_n_steps(self.n_envs)) if needs_large_batch else n_steps

    def _apply_arguments(self) -> None:
        """Resolve and validate the arguments, and rebuild what depends on them."""
        is_first_call, previous_rule = not self._tracked_names, self.natural_gradient
        if "lr_schedule" in self._assigned_names and "learning_rate" not in self._assigned_names:
            self.learning_rate = self.lr_schedule
        self._policy_defaults = select_policy_defaults(self.policy)
        defaults = self._compute_defaults(self._select_natural_gradient())
        defaults = {name: value for name, value in defaults.items() if self._uses_default(name)}
        # gamma defines the objective, so it keeps its first value even if the update rule changes.
        vars(self).update(defaults, _default_names=frozenset(defaults) - {"gamma"})
        if self.natural_gradient != previous_rule:
            vars(self).update(_assigned_names=self._assigned_names | {"natural_gradient"})
        self._check_arguments()
        cache = None if is_first_call else self._network.activation_cache  # its memory is slow to map again
        self._network = create_network(self.policy)
        self._network.activation_cache = cache
        flags = bool(self.normalize_observation), bool(self.rescale_action)
        if is_first_call or not self._scaling.matches_configuration(self.policy, *flags):
            self._scaling = Scaling(self._network, *flags, not self._uses_default("normalize_observation"))
        self._update_baseline(
            is_first_call
            or any(name.startswith(("baseline", "group_", "vf_", "natural_")) for name in self._assigned_names)
        )
        if is_first_call or self._assigned_names & {"rollout_buffer_class", "rollout_buffer_kwargs"}:
            self.rollout_buffer = self._create_rollout_buffer()
        vars(self).update(
            lr_schedule=FloatSchedule(self.learning_rate),
            _assigned_names=frozenset(),
            _tracked_names=frozenset(["lr_schedule", *self._get_argument_names()]),
        )

    def _update_baseline(self, has_new_arguments: bool) -> None:
        """A critic that is replaced by one of the same class passes on its state."""
        old = self.training_state.baseline
        if has_new_arguments:
            new = self.training_state.baseline = self.create_baseline(self._network)
            if isinstance(new, ValueFunctionBaseline) and type(new) is type(old):
                new.load_state_dict(old.state_dict())
        elif isinstance(old, NetworkBaseline):
            old.network = self._network

    def _create_rollout_buffer(self) -> PolicyGradientBuffer:
        buffer_class: Any = self.rollout_buffer_class or PolicyGradientBuffer
        return buffer_class(
            self.n_steps,
            self.observation_space,
            self.policy.action_space,
            device=self.device,
            gamma=self.gamma,
            gae_lambda=self.gae_lambda,
            n_envs=self.n_envs,
            **(self.rollout_buffer_kwargs or {}),
        )

    def _get_saved_arguments(self) -> dict[str, Any]:
        # Defaults are resolved again on loading. An optimizer that the user assigned is not there to select the rule.
        has_assigned_optimizer = self._uses_default("learning_rate") and self._configures_optimizer()
        names = self._default_names - {"natural_gradient"} if has_assigned_optimizer else self._default_names
        return super()._get_saved_arguments() | dict.fromkeys(names)

    def _compute_sb3_learning_rate(self) -> float:
        # SB3's optimizer works in the env's units, where a step on a weight is multiplied by the size of its input.
        statistics = self.training_state.scaling.statistics
        input_size = 1.0 if statistics is None else float((abs(statistics.mean) + statistics.scale).max(initial=1.0))
        has_own_rule = self.natural_gradient or self._uses_orthogonal_step()
        return (PPO_LEARNING_RATE if has_own_rule else super()._compute_sb3_learning_rate()) / input_size

    def _excluded_save_params(self) -> list[str]:
        derived = ["_default_names", "_assigned_names", "_tracked_names", "_network", "_scaling", "_policy_defaults"]
        return [*super()._excluded_save_params(), *derived]
