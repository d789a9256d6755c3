"""SB3's model interface apart from training: envs, seeds, the policy, ``predict``, ``save`` and ``load``."""

import copy
import inspect
import io
import os
import warnings
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any, ClassVar, Self

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium.vector import VectorEnv
from sb3_contrib.common.recurrent.policies import (
    RecurrentActorCriticCnnPolicy,
    RecurrentActorCriticPolicy,
    RecurrentMultiInputActorCriticPolicy,
)
from stable_baselines3.common.base_class import maybe_make_env
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.policies import (
    ActorCriticCnnPolicy,
    ActorCriticPolicy,
    BasePolicy,
    MultiInputActorCriticPolicy,
)
from stable_baselines3.common.save_util import load_from_zip_file
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.vec_env import VecEnv

from sb3_pg.algorithms.checkpoint import CheckpointMetadata, File, read_checkpoint, read_zip, write_checkpoint
from sb3_pg.algorithms.defaults import complete_policy_kwargs
from sb3_pg.algorithms.portable_policy import create_portable_policy_class
from sb3_pg.algorithms.training_state import TrainingState
from sb3_pg.envs import VectorEnvAdapter
from sb3_pg.envs.call_tracking import count_unwrapped_resets
from sb3_pg.envs.composite.observations import convert_to_flat_dict, wrap_nested_observations
from sb3_pg.envs.normalization import MISSING_STATISTICS_MESSAGE, NormalizerSnapshot, restore_normalization
from sb3_pg.envs.outputs import OutputValidator
from sb3_pg.envs.spaces import check_spaces
from sb3_pg.envs.vec_env import has_action_masks
from sb3_pg.policies.actors import NumpyActor
from sb3_pg.policies.export import ObservationLayout, export_policy
from sb3_pg.policies.factory import create_policy
from sb3_pg.policies.images.extractors import create_portable_extractor_policy
from sb3_pg.policies.prediction import Predictor
from sb3_pg.policies.recurrent import create_constructible_class, create_network
from sb3_pg.policies.sets.policy import SetPolicy
from sb3_pg.policies.sets.spaces import find_resized_spaces
from sb3_pg.utils.validation import check_choice, evaluate_schedule, find_superseded_arguments, format_name_suggestion

# SB3 saves and restores these constructor arguments itself.
_SB3_ARGUMENTS = {
    *("policy", "env", "use_sde", "sde_sample_freq", "stats_window_size", "tensorboard_log", "policy_kwargs"),
    *("verbose", "seed", "device", "_init_setup_model"),
}


class Agent(OnPolicyAlgorithm):
    """The base of both algorithms. A subclass keeps each constructor argument in an attribute of the same name."""

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": ActorCriticPolicy,
        "CnnPolicy": ActorCriticCnnPolicy,
        "MultiInputPolicy": MultiInputActorCriticPolicy,
        "MlpLstmPolicy": RecurrentActorCriticPolicy,
        "CnnLstmPolicy": RecurrentActorCriticCnnPolicy,
        "MultiInputLstmPolicy": RecurrentMultiInputActorCriticPolicy,
        "SetPolicy": SetPolicy,
    }
    #: The algorithm's name in saved files.
    algorithm: ClassVar[str]
    training_state: TrainingState

    def __init__(self, policy: Any, env: Any, *, policy_kwargs: Any, device: th.device | str, **kwargs: Any) -> None:
        if isinstance(policy, str):
            check_choice("policy", policy, self.policy_aliases, ", or a policy class")
        if not isinstance(policy_kwargs, dict | None):
            raise ValueError(f"policy_kwargs must be a dict or None; got {policy_kwargs!r}.")
        # SB3's policies write into the dicts that they are given.
        copied_kwargs = {k: dict(v) if type(v) is dict else v for k, v in (policy_kwargs or {}).items()}
        super().__init__(policy, env, policy_kwargs=copied_kwargs, device=device, _init_setup_model=False, **kwargs)
        self._uses_default_device = device == "auto"
        self._predictor: Predictor | None = None
        self.training_state = TrainingState()
        self._normalizer_snapshot: NormalizerSnapshot | None = None
        self._normalizes_in_predict = self._was_trained_with_masks = False
        self._saved_layout = ObservationLayout()

    @classmethod
    def wrap_env(cls, env: Any) -> VecEnv:
        """``env`` as the constructor wraps it."""
        return cls._wrap_env(env)

    @staticmethod
    def _wrap_env(env: Any, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        if inspect.isclass(env) or inspect.isroutine(env):
            raise ValueError(f"env must be an env instance or its id; got {env!r}. Call it to create the env.")
        env = maybe_make_env(env, verbose)
        if isinstance(env, VectorEnv):
            env = VectorEnvAdapter(env)
        if isinstance(env, gym.Env | VecEnv):
            check_spaces(env.observation_space, env.action_space)
            env = wrap_nested_observations(env)
        if isinstance(env, gym.Env) and not is_wrapped(env, Monitor):
            env = OutputValidator(env)  # under the Monitor that SB3 adds
        return OnPolicyAlgorithm._wrap_env(env, verbose, monitor_wrapper)

    @property
    def requires_vec_normalize(self) -> bool:
        """Whether the policy was trained on observations that ``VecNormalize`` had normalized."""
        return self.training_state.requires_vec_normalize

    def set_env(self, env: Any, force_reset: bool = True) -> None:
        """Replace the env, as in SB3. A model that was trained under ``VecNormalize`` keeps its statistics."""
        self._normalizer_snapshot = self._get_normalizer_snapshot()
        super().set_env(env, force_reset)
        self._restore_normalization()

    def _get_normalizer_snapshot(self) -> NormalizerSnapshot | None:
        if not self.requires_vec_normalize:
            return None
        return NormalizerSnapshot.from_env(self.env) or self._normalizer_snapshot

    def _restore_normalization(self) -> None:
        if self.requires_vec_normalize and self.env is not None:
            self._normalizes_in_predict = restore_normalization(self.env, self._normalizer_snapshot)

    def learn(self, total_timesteps: int, callback: MaybeCallback = None, *args: Any, **kwargs: Any) -> Self:
        self._was_trained_with_masks = self.env is not None and has_action_masks(self.env)
        # A callback may hold the bare gym env that the model's VecEnv wraps.
        with nullcontext() if self.env is None or callback is None else count_unwrapped_resets(self.env):
            return super().learn(total_timesteps, callback, *args, **kwargs)

    def set_random_seed(self, seed: int | None = None) -> None:
        """Seed as SB3 does, and also the model's own generators, which nothing else draws from."""
        super().set_random_seed(seed)
        self._seed_generators(seed)

    def _seed_generators(self, seed: int | None) -> None:
        entropy = np.random.randint(2**31, size=4) if seed is None else seed
        self.training_state.rng, self._prediction_rng = np.random.default_rng(entropy).spawn(2)
        self._predictor = None

    def _setup_policy(self) -> None:
        if not hasattr(self, "observation_space"):
            raise ValueError("env must be an environment or its id; got None.")
        self.policy_kwargs = complete_policy_kwargs(self.policy_class, self.observation_space, self.policy_kwargs)
        policy = create_policy(
            self.policy_class,
            self.observation_space,
            self.action_space,
            self.lr_schedule,
            self.use_sde,
            self.policy_kwargs,
        )
        if self._uses_default_device and NumpyActor.supports_policy(policy):
            self.device = th.device("cpu")
        self.policy = policy.to(self.device)

    def _get_predictor(self) -> Predictor:
        if self._predictor is None or self._predictor.network.policy is not self.policy:
            self._predictor = Predictor(create_network(self.policy), self._prediction_rng)
        return self._predictor

    def predict(
        self,
        observation: np.ndarray | dict[str, Any] | tuple[Any, ...],
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """The action for one observation or for a batch, as in SB3.

        :param state: for a recurrent policy, the state that the previous call returned
        :param episode_start: for a recurrent policy, one flag for each observation, true where an episode starts
        :param action_masks: the legal actions, as the env's ``action_masks()`` gives them
        """
        predictor, observation = self._get_predictor(), convert_to_flat_dict(observation, self.observation_space)
        if action_masks is None and self._was_trained_with_masks:
            warnings.warn(
                "The model was trained with action masks, but predict got no action_masks, so it may return illegal "
                "actions. Pass them, or use sb3_contrib.common.maskable.evaluation.evaluate_policy.",
                stacklevel=2,
            )
        if self._normalizes_in_predict and self._normalizer_snapshot is not None:
            predictor.convert_to_batch(observation)  # validates it, before clipping can hide an infinity
            observation = self._normalizer_snapshot.normalize_observations(observation)
        return predictor(observation, state, episode_start, deterministic, action_masks)

    def export_onnx(self, path: str | os.PathLike[str]) -> Path:
        """Write ``predict(deterministic=True)`` as an ONNX file, and return its path.

        The file takes a batch of raw observations and returns legal actions. A failure leaves any older file intact.
        """
        snapshot = NormalizerSnapshot.from_env(self.env) or self._get_normalizer_snapshot()
        if snapshot is None and self.requires_vec_normalize:
            raise ValueError(MISSING_STATISTICS_MESSAGE)
        has_masks = self._was_trained_with_masks or (self.env is not None and has_action_masks(self.env))
        return export_policy(path, self.policy, self._get_observation_layout(), snapshot, has_masks)

    def _get_observation_layout(self) -> ObservationLayout:
        return self._saved_layout if self.env is None else ObservationLayout.from_env(self.env)

    def set_parameters(
        self, load_path_or_dict: Any, exact_match: bool = True, device: th.device | str = "auto"
    ) -> None:
        """Load parameters, as in SB3. The state of another kind of optimizer, such as A2C's RMSprop, is skipped."""
        parameters = load_path_or_dict
        if not isinstance(parameters, dict):
            _, parameters, _ = load_from_zip_file(read_zip(parameters), device=device, load_data=False)
        optimizer = self.policy.optimizer
        if "policy.optimizer" in parameters and not _has_same_options(optimizer, parameters["policy.optimizer"]):
            parameters = {**parameters, "policy.optimizer": optimizer.state_dict() | {"state": {}}}
        super().set_parameters(parameters, exact_match, device)

    @classmethod
    def _get_argument_names(cls) -> list[str]:
        """The constructor arguments that ``CheckpointMetadata`` holds."""
        algorithm = next(base for base in cls.__mro__ if "algorithm" in vars(base))
        return [name for name in inspect.signature(algorithm).parameters if name not in _SB3_ARGUMENTS]

    def _get_saved_arguments(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._get_argument_names()}

    def _compute_sb3_learning_rate(self) -> float:
        """The rate with which stock SB3 continues to train the saved agent."""
        return evaluate_schedule(self.learning_rate, 1.0)

    def _excluded_save_params(self) -> list[str]:
        return [
            *super()._excluded_save_params(),
            "_uses_default_device",
            "_predictor",
            "_prediction_rng",
            "training_state",
            "_normalizer_snapshot",
            "_normalizes_in_predict",
            "_was_trained_with_masks",
            "_saved_layout",
        ]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_predictor": None}  # an actor is a view of this model's weights, not of a copy's

    def save(self, path: File, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None) -> None:
        """Save to a zip that ``A2C.load`` and ``PPO.load`` open too. A failure leaves any older file intact."""
        exclude = set(exclude or ())
        arguments = {name: value for name, value in self._get_saved_arguments().items() if name not in exclude}
        sb3_model = copy.copy(self)
        for name in ("lr_schedule", "vf_coef", *self._get_argument_names()):
            vars(sb3_model).pop(name, None)
        vars(sb3_model).update(
            learning_rate=self._compute_sb3_learning_rate(),
            ent_coef=evaluate_schedule(self.ent_coef, self._current_progress_remaining),
            max_grad_norm=self.max_grad_norm or float("inf"),
            n_steps=int(self.n_steps),
            gamma=float(self.gamma),
            gae_lambda=float(self.gae_lambda),
        )
        policy_class = create_portable_extractor_policy(self.policy_class, self.observation_space, self.policy_kwargs)
        policy_class = create_constructible_class(policy_class, self.observation_space)
        sb3_model.policy_class = create_portable_policy_class(policy_class, self.observation_space, self.action_space)
        if sb3_model.policy_class is not self.policy_class:
            arguments["policy_class"] = self.policy_class
        snapshot = self._get_normalizer_snapshot()
        state = self.training_state.state_dict() | {
            "vec_normalize": snapshot and asdict(snapshot),
            "was_trained_with_masks": self._was_trained_with_masks,
            "observation_layout": asdict(self._get_observation_layout()),
        }
        if isinstance(self.policy, SetPolicy):
            state["set_spaces"] = self.observation_space, self.action_space
        sb3_zip = io.BytesIO()
        OnPolicyAlgorithm.save(sb3_model, sb3_zip, exclude, include)
        write_checkpoint(path, sb3_zip, CheckpointMetadata(self.algorithm, arguments, state))

    @classmethod
    def load(
        cls,
        path: File,
        env: Any = None,
        device: th.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        **kwargs: Any,
    ) -> Self:
        """Load a saved agent, as in SB3. ``kwargs`` replace constructor arguments.

        Counters, optimizers, the baseline and the generator are restored; a ``seed`` here starts a new random stream.
        """
        valid = sorted({*cls._get_argument_names(), *_SB3_ARGUMENTS} - {"policy", "_init_setup_model"})
        for name in kwargs.keys() - {*valid, *inspect.signature(cls).parameters} | kwargs.keys() & {"policy"}:
            suggestion = format_name_suggestion(name, valid)
            raise ValueError(f"load got an unknown argument {name!r}.{suggestion} It takes {', '.join(valid)}.")
        content, metadata = read_checkpoint(path, custom_objects, kwargs)
        if metadata.algorithm != cls.algorithm:
            raise ValueError(f"{path} holds an agent of {metadata.algorithm}. Load it with {metadata.algorithm}.load.")
        overrides = {**(custom_objects or {}), **kwargs}
        superseded = find_superseded_arguments(metadata.arguments, overrides) - overrides.keys()
        arguments = {**metadata.arguments, **dict.fromkeys(superseded), **kwargs}
        if "stats_window_size" in arguments:
            arguments["_stats_window_size"] = arguments.pop("stats_window_size")
        if "policy_class" in arguments:
            custom_objects = {**(custom_objects or {}), "policy_class": arguments.pop("policy_class")}
        resized_spaces: dict[str, Any] = {}
        if env is not None and "set_spaces" in metadata.state:
            env = cls._wrap_env(env)
            if resized_spaces := find_resized_spaces(metadata.state["set_spaces"], env):
                custom_objects, force_reset = (custom_objects or {}) | resized_spaces, True
        model = super().load(content, env, device, custom_objects, print_system_info, force_reset, **arguments)
        # The state of one kind of baseline means nothing to another, but a class that is passed again may be renamed.
        is_same_baseline = type(model.training_state.baseline).__name__ == metadata.state["baseline_name"]
        is_same_baseline |= isinstance((custom_objects or {}).get("baseline"), type)
        is_same_baseline &= not resized_spaces
        if is_same_baseline and isinstance(metadata.state["baseline"], dict):
            baseline = model.training_state.baseline
            for name in overrides.get("baseline_kwargs") or ():  # a custom baseline's state may hold its arguments
                if name in metadata.state["baseline"]:
                    metadata.state["baseline"][name] = baseline.state_dict()[name]
        model.training_state.load_state_dict(metadata.state, include_baseline=is_same_baseline)
        if overrides.get("seed") is not None:
            model._seed_generators(overrides["seed"])
        model._was_trained_with_masks = metadata.state.get("was_trained_with_masks", False)
        model._saved_layout = ObservationLayout(**metadata.state.get("observation_layout", {}))
        if snapshot := metadata.state.get("vec_normalize"):
            model._normalizer_snapshot = NormalizerSnapshot(**snapshot)
        model._restore_normalization()
        return model


def _has_same_options(optimizer: th.optim.Optimizer, state_dict: dict[str, Any]) -> bool:
    """Whether ``state_dict`` is of the same kind of optimizer. Another version of torch may have more options."""
    names, saved_names = optimizer.param_groups[0].keys(), state_dict["param_groups"][0].keys()
    return names <= saved_names or saved_names <= names
