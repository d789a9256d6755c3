"""The values of the arguments that are left at None. docs/defaults.md gives the evidence for them."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal

from gymnasium import spaces
from sb3_contrib.ppo_recurrent import CnnLstmPolicy, MlpLstmPolicy, MultiInputLstmPolicy
from stable_baselines3.common.preprocessing import is_image_space
from torch import nn

from sb3_pg.envs.spaces import get_category_counts, get_leaves
from sb3_pg.policies.images.extractors import has_default_cnn, reads_small_grids
from sb3_pg.policies.network import get_max_hidden_width
from sb3_pg.policies.recurrent import get_lstms
from sb3_pg.policies.sets.policy import SetPolicy

_LSTM_HIDDEN_SIZE = 64
LEARNING_RATE, _REFERENCE_WIDTH = 4e-3, 64
PPO_LEARNING_RATE = 3e-4  # what a saved agent whose update rule is not SB3's gives to stock SB3
_MIN_STEPS_PER_ENV = 8
_OPTIMIZER_BATCH_STEPS = 512
_MIN_BATCH_STEPS, _INITIAL_BATCH_STEPS, _MIN_UPDATE_COUNT = 16, 128, 32
_DECAY_FRACTION = 0.5


@dataclass(frozen=True)
class PolicyDefaults:
    """The defaults that depend on the kind of policy. The values given here are those of a multilayer perceptron."""

    update_rule: Literal["natural_gradient", "orthogonal", "optimizer"] = "natural_gradient"
    #: From this many envs on, ``ActorCritic`` with discrete actions takes first-order updates after all. Each batch
    #: then spans few timesteps, and the policy learns sooner from Adam's cheap updates.
    min_optimizer_envs: int = 64
    #: The weight of a discrete action's entropy, in natural gradient and orthogonal updates.
    ent_coef: float = 0.02

    # For the natural gradient update.
    target_kl: float = 0.06
    cg_damping: float = 1.0
    #: The weight of ``compute_log_barrier``, unless ``ent_coef`` is passed.
    barrier_coef: float = 0.0
    batch_growth_factor: float = 1.0
    #: Whether a batch is never smaller than a first-order update's.
    uses_large_batches: bool = False
    #: The number of batches on which V is fitted.
    vf_history: int = 8
    #: Whether ``ActorCritic`` fits V to a batch before it computes the advantages. A new policy visits new states,
    #: where V would otherwise be an extrapolation.
    fits_critic_first: bool = True

    # For the first-order update, orthogonal or not.
    optimizer_batch_steps: int = _OPTIMIZER_BATCH_STEPS
    optimizer_ent_coef: float = 0.0
    optimizer_baseline: str = "linear"
    #: Whether ``Reinforce`` lowers its learning rate as training ends, as ``ActorCritic`` always does.
    decays_learning_rate: bool = False
    #: How fast the advantage scale falls. Once a task is solved its advantages are only noise, which the optimizer
    #: would amplify if their scale fell at once.
    advantage_scale_decay_rate: float = 0.01


# A sample informs only its own state, so large steps would make each state's action deterministic on a few samples.
# One-hot inputs also have a small Fisher matrix, which the usual damping would dominate.
_TABULAR_DEFAULTS = PolicyDefaults(ent_coef=0.0, target_kl=0.005, cg_damping=0.03, barrier_coef=0.02)
# An update costs several times as much as a perceptron's.
_RECURRENT_DEFAULTS = PolicyDefaults(batch_growth_factor=1.5, vf_history=4, fits_critic_first=False)
# A natural gradient update is costly, and changes the features, so V is better solved for on the latest batch alone.
_CNN_DEFAULTS = PolicyDefaults(
    update_rule="orthogonal", ent_coef=0.04, target_kl=0.03, uses_large_batches=True, vf_history=1
)
# A small network's update is cheap.
_GRID_DEFAULTS = replace(_CNN_DEFAULTS, optimizer_batch_steps=128, optimizer_baseline="value")
# Linear features would treat each position in the set separately. The advantages fall a hundredfold early on, after
# which Adam's steps would vanish if their scale fell slowly.
_SET_DEFAULTS = PolicyDefaults(
    update_rule="optimizer",
    optimizer_ent_coef=0.05,
    optimizer_baseline="replay",
    decays_learning_rate=True,
    advantage_scale_decay_rate=0.2,
)


def select_policy_defaults(policy: Any) -> PolicyDefaults:
    if isinstance(policy, SetPolicy):
        return _SET_DEFAULTS
    if get_lstms(policy):
        defaults = _RECURRENT_DEFAULTS
    elif has_default_cnn(policy):
        return _GRID_DEFAULTS if reads_small_grids(policy) else _CNN_DEFAULTS
    elif isinstance(policy.observation_space, spaces.Discrete) and not isinstance(policy.action_space, spaces.Box):
        defaults = _TABULAR_DEFAULTS
    else:
        defaults = PolicyDefaults()
    return defaults if _supports_natural_gradient(policy) else replace(defaults, update_rule="optimizer")


def _supports_natural_gradient(policy: Any) -> bool:
    """Whether the Fisher-vector products are cheap, and known to work with every layer."""
    layers = [
        module for module in policy.modules() if module is not policy and any(True for _ in module.parameters(False))
    ]
    has_images = any(map(is_image_space, get_leaves(policy.observation_space)))
    return not has_images and all(type(layer) in (nn.Linear, nn.LayerNorm, nn.LSTM) for layer in layers)


def complete_policy_kwargs(policy_class: type, space: spaces.Space, policy_kwargs: dict[str, Any]) -> dict[str, Any]:
    """``policy_kwargs`` with the defaults that differ from sb3-contrib's. They are saved, so it loads the same layers.

    The critic reads the actor's LSTM, except with images, where it needs its own to train the features extractor.
    """
    if policy_class not in (MlpLstmPolicy, CnnLstmPolicy, MultiInputLstmPolicy):
        return policy_kwargs
    defaults: dict[str, Any] = {"lstm_hidden_size": _LSTM_HIDDEN_SIZE}
    configures_critic = policy_kwargs.keys() & {"shared_lstm", "enable_critic_lstm", "share_features_extractor"}
    if not configures_critic and not any(map(is_image_space, get_leaves(space))):
        defaults["shared_lstm"] = True
    if (defaults | policy_kwargs).get("shared_lstm"):
        defaults["enable_critic_lstm"] = False
    return defaults | policy_kwargs


def compute_ent_coef(action_space: spaces.Space, ent_coef: float) -> float:
    """``ent_coef`` for an entropy that sums over the action's components. A Gaussian's noise has a floor instead."""
    component_count = len(get_category_counts(action_space))
    return ent_coef / component_count if component_count else 0.0


def compute_learning_rate(policy: Any) -> float:
    return _scale_learning_rate(get_max_hidden_width(policy))


def compute_orthogonal_learning_rate(policy: Any) -> float:
    """Only the layers after the extractor take Adam's own steps, so their width alone limits the rate."""
    return 2 * _scale_learning_rate(policy.features_dim)


def _scale_learning_rate(width: int) -> float:
    """Adam moves every weight by about the same amount, so a layer with more inputs needs a lower rate."""
    return LEARNING_RATE * math.sqrt(_REFERENCE_WIDTH / max(width, _REFERENCE_WIDTH))


def compute_fixed_n_steps(n_envs: int, batch_steps: int = _OPTIMIZER_BATCH_STEPS) -> int:
    """The steps of each env in a batch, for the optimizer."""
    return max(batch_steps // n_envs, _MIN_STEPS_PER_ENV)


def compute_growing_n_steps(n_envs: int, trained_steps: int, budget: float, growth: float) -> int:
    """The steps of each env in a batch of growth · √(trained_steps), for the natural gradient.

    Early gradients have a high signal-to-noise ratio, and later ones need more samples. The first batches are smaller
    still where the ``budget`` of this call of ``learn`` would otherwise allow only a few.
    """
    initial_steps = min(max(budget / _MIN_UPDATE_COUNT, _MIN_BATCH_STEPS), _INITIAL_BATCH_STEPS)
    return max(round(max(growth * math.sqrt(trained_steps), initial_steps) / n_envs), _MIN_STEPS_PER_ENV)


def compute_decay_factor(progress_remaining: float) -> float:
    """A factor on the default step size: 1, and then falling to 0 over the second half of training.

    Near an optimum the gradient is mostly noise, so a constant step size keeps moving the policy away from it.
    """
    return min(1.0, progress_remaining / _DECAY_FRACTION)
