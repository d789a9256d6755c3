"""Gymnasium's vector envs and EnvPool as an SB3 ``VecEnv``."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import partial
from operator import itemgetter
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from stable_baselines3.common.monitor import Monitor, ResultsWriter
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvObs, VecEnvStepReturn

from sb3_pg.envs.ale import AleEpisodeStatistics, expose_raw_rewards, get_ale_arguments, is_ale_vector_env
from sb3_pg.envs.composite.actions import stack_actions
from sb3_pg.envs.composite.observations import flatten_observation_space, is_nested, select_leaves
from sb3_pg.envs.episodes import EnvPoolAtariStatistics, EpisodeStatistics
from sb3_pg.envs.infos import LazyInfos, extract_env_info
from sb3_pg.envs.outputs import convert_rewards
from sb3_pg.envs.spaces import get_leaves, map_leaves
from sb3_pg.envs.tensors import convert_to_arrays, convert_to_tensors, find_device
from sb3_pg.envs.terminal_observations import CopyTerminalObservation, OverwriteDetector
from sb3_pg.utils.runtime import override_attribute


class VectorEnvAdapter(VecEnv):
    """Presents a ``gymnasium.vector.VectorEnv`` or an EnvPool env as an SB3 ``VecEnv``.

    It reports ``info["episode"]`` as ``Monitor`` does, so it needs no ``VecMonitor``. ``reset_infos`` holds
    the infos of the last ``reset`` alone.

    SB3 expects a finished env to be reset within the same step, and that is what happens wherever single
    envs can be reset. A natively vectorised or wrapped env in next-step mode cannot do it: there,
    ``has_reset_steps`` is true, and the autoreset step after an episode's end ignores its action, has reward 0 and
    returns the new episode's first observation. Episode statistics and our algorithms leave that step out.

    If the env's ``reset`` returns torch tensors, it gets its actions as tensors on their device.

    :param env: the vector env, in any autoreset mode
    :param monitor_file: where to write one row for each episode, in ``Monitor``'s format
    """

    def __init__(self, env: VectorEnv, monitor_file: str | None = None) -> None:
        if not isinstance(env, VectorEnv):
            raise ValueError(f"env must be a gymnasium VectorEnv, or come from envpool.make_gymnasium; got {env!r}.")
        self.vector_env: Any = env
        self._is_envpool = hasattr(env.unwrapped, "all_env_ids")
        config = env.unwrapped.config if self._is_envpool else {}  # type: ignore[attr-defined]
        if config.get("batch_size", getattr(env.unwrapped, "batch_size", None)) not in (None, env.num_envs):
            raise ValueError("A vector env must step all its envs together: leave batch_size unset.")
        if config.get("max_num_players", 1) > 1:
            raise ValueError(f"Only envs with one player are supported; this one has {config['max_num_players']}.")
        # Sync and async envs may share one metadata dict, so their attribute is the one to trust.
        declared = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._mode = AutoresetMode(getattr(env.unwrapped, "autoreset_mode", declared))
        self._is_ale = is_ale_vector_env(env.unwrapped)
        #: Whether an episode may be one life of a game, which an early reset would restart.
        self.has_lives = bool(config.get("episodic_life"))
        self._episode_statistics = (EnvPoolAtariStatistics if "episodic_life" in config else EpisodeStatistics)(
            env.num_envs
        )
        if self._is_ale:
            self._configure_ale()
        is_next_step = self._mode is AutoresetMode.NEXT_STEP
        # Without shared memory, an async worker performs its pending autoreset even after an explicit reset.
        self._keeps_pending_autoresets = is_next_step and (
            isinstance(env.unwrapped, AsyncVectorEnv) and not env.unwrapped.shared_memory
        )
        supports_partial_reset = _has_sub_envs(env) or hasattr(env, "all_env_ids")
        self.has_reset_steps = is_next_step and (
            self.has_lives or self._keeps_pending_autoresets or not supports_partial_reset
        )
        #: (n_envs,): false for the envs whose next step is an autoreset step.
        self.valid_step_mask = np.ones(env.num_envs, dtype=bool)
        #: False if the last ``reset`` may only have returned the current state, as a GPU simulator's does.
        self.was_reset_effective = True
        self._observations: Any = None
        #: The device of the env's tensors, or None if it uses NumPy.
        self._device: Any = None
        self._copying_envs: list[gym.Env] = []
        if self._mode is AutoresetMode.SAME_STEP and isinstance(base := env.unwrapped, SyncVectorEnv):
            self._copying_envs = [CopyTerminalObservation(sub_env) for sub_env in base.envs]
        self._overwrite_detector = OverwriteDetector()
        self._is_nested = is_nested(env.single_observation_space)
        super().__init__(env.num_envs, flatten_observation_space(env.single_observation_space), env.single_action_space)
        header: dict[str, Any] = {
            "t_start": self._episode_statistics.start_time,
            "env_id": str(getattr(env.spec, "id", None)),
        }
        self._writer = None if monitor_file is None else ResultsWriter(monitor_file, header=header)

    def _configure_ale(self) -> None:
        env = self.vector_env.unwrapped
        if (arguments := get_ale_arguments(env)) is not None:
            expose_raw_rewards(env, arguments)
        self.has_lives = arguments is None or bool(arguments.get("life_loss_info"))
        self._episode_statistics = AleEpisodeStatistics(env.num_envs, arguments, self._mode is AutoresetMode.SAME_STEP)

    def set_options(self, options: list[dict[str, Any]] | dict[str, Any] | None = None) -> None:
        if isinstance(options, list):
            raise ValueError("A vector env takes one dict of options for all its envs, not a list.")
        super().set_options(options)

    def reset(self) -> VecEnvObs:
        seed = None if self._seeds[0] is None else int(self._seeds[0])
        if seed is not None and self._is_ale:
            seed %= 2**31 - self.num_envs  # its seeds are 32-bit and signed
        # EnvPool takes its seed when it is made, and accepts no options.
        arguments = {} if self._is_envpool else {"seed": seed, "options": self._options[0] or None}
        result = self.vector_env.reset(**arguments)
        self._device = find_device(result[0])
        observations, infos = self._convert_from_env(result)
        if not isinstance(infos, dict):
            raise ValueError(f"reset() must return infos as a dict; got {type(infos).__name__}. Remove DictInfoToList.")
        self.reset_infos = list(LazyInfos(infos, self.num_envs))
        self._reset_seeds()
        self._reset_options()
        self._episode_statistics.reset()
        if not self._keeps_pending_autoresets:
            self.valid_step_mask[:] = True
        previous, self._observations = self._observations, map_leaves(np.array, self._flatten_structure(observations))
        self.was_reset_effective = (
            previous is None
            or self._is_envpool
            or _has_sub_envs(self.vector_env.unwrapped)
            or not all(map(np.array_equal, get_leaves(previous), get_leaves(self._observations), strict=True))
        )
        return self._observations

    def _flatten_structure(self, observations: Any) -> Any:
        return select_leaves(observations, self.observation_space) if self._is_nested else observations

    def _convert_from_env(self, values: Any) -> Any:
        return values if self._device is None else convert_to_arrays(values)

    def _convert_to_env(self, values: Any) -> Any:
        return values if self._device is None else convert_to_tensors(values, self._device)

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = stack_actions(actions, self.action_space)

    def step_wait(self) -> VecEnvStepReturn:
        is_same_step = self._mode is AutoresetMode.SAME_STEP
        step = self._step_with_terminal_copies if self._copying_envs else self.vector_env.step
        result = step(self._convert_to_env(self._actions))
        observations, rewards, terminated, truncated, columns = self._convert_from_env(result)
        observations = self._flatten_structure(observations)
        observations = self._observations = map_leaves(np.array, observations)  # the env may reuse its arrays
        rewards, dones = convert_rewards(rewards, self.num_envs), np.logical_or(terminated, truncated)
        self._episode_statistics.record_step(rewards, columns, self.valid_step_mask)
        if self.has_reset_steps:
            self.valid_step_mask = ~dones
        infos = LazyInfos(columns, self.num_envs)
        ended = dones.nonzero()[0]
        final = columns.get("final_obs", columns.get("final_observation"))  # ManiSkill uses Gymnasium's former key
        if final is not None and "autoreset_mode" not in self.vector_env.metadata and not is_same_step:
            raise ValueError(
                "The env's infos hold a final observation, so it resets within the step, but it does not declare "
                "that. Set env.metadata['autoreset_mode'] = gymnasium.vector.AutoresetMode.SAME_STEP."
            )
        for index in ended.tolist():
            if "final_info" in columns:
                infos[index] = extract_env_info(columns["final_info"], index)
            info = infos[index]
            if not is_same_step:
                info["terminal_observation"] = _copy_row(observations, index)
            elif final is not None:  # EnvPool's same-step envs do not provide it
                info["terminal_observation"] = deepcopy(self._flatten_structure(map_leaves(itemgetter(index), final)))
            info["TimeLimit.truncated"] = not terminated[index]
            if episode := self._episode_statistics.record_episode_end(index, info, columns):
                info["episode"] = info["episode"] | episode if isinstance(info.get("episode"), dict) else episode
                if self._writer is not None:
                    self._writer.write_row(episode)
        if is_same_step:
            if not self._copying_envs:
                self._overwrite_detector.check_step(observations, dones, infos)
        elif len(ended) and not self.has_reset_steps:
            self._reset_finished_envs(dones, observations)
        return observations, rewards, dones, infos  # type: ignore[return-value]

    def _step_with_terminal_copies(self, actions: np.ndarray) -> tuple[Any, ...]:
        base = self.vector_env.unwrapped
        envs, base.envs = base.envs, self._copying_envs
        try:
            return self.vector_env.step(actions)
        finally:
            base.envs = envs

    def _reset_finished_envs(self, dones: np.ndarray, observations: Any) -> None:
        env, options = self.vector_env, self._convert_to_env({"reset_mask": dones.copy()})
        if env is env.unwrapped:
            result = env.reset(options=options)
        else:
            # Gymnasium's envs remove reset_mask from options, which wrappers would then take for a full reset.
            with override_attribute(env.unwrapped, "reset", partial(_reset_with_copied_options, env.unwrapped.reset)):
                result = env.reset(options=options)
        reset_observations, infos = self._convert_from_env(result)
        reset_observations = self._flatten_structure(reset_observations)
        # EnvPool returns only the envs that it reset; Gymnasium returns them all.
        targets, sources = (infos["env_id"], slice(None)) if self._is_envpool else (dones, dones)
        map_leaves(lambda part, new: part.__setitem__(targets, new[sources]), observations, reset_observations)

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()
        self.vector_env.close()

    def get_images(self) -> Sequence[np.ndarray | None]:
        if self._is_envpool:  # it would draw only its first env
            return self.vector_env.unwrapped.render(env_ids=np.arange(self.num_envs))
        return self.vector_env.render()

    def _find_attribute_owner(self, name: str) -> Any:
        """The outermost vector wrapper that adds this attribute, or else the vector env itself."""
        env = self.vector_env
        while isinstance(env, VectorWrapper) and (hasattr(VectorWrapper, name) or not hasattr(env, name)):
            env = env.env
        return env

    def has_attr(self, attr_name: str) -> bool:
        owner = self._find_attribute_owner(attr_name)
        if _has_sub_envs(owner):  # reading a missing attribute would terminate async workers
            return all(owner.call("has_wrapper_attr", attr_name))
        return hasattr(owner, attr_name)

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        if not self.has_attr(attr_name):
            raise AttributeError(f"{self.vector_env} has no attribute {attr_name!r}")
        if _has_sub_envs(owner := self._find_attribute_owner(attr_name)):
            return self.env_method("get_wrapper_attr", attr_name, indices=indices)
        return [getattr(owner, attr_name) for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        self._require_all_indices(indices)
        if _has_sub_envs(owner := self._find_attribute_owner(attr_name)):
            owner.set_attr(attr_name, [value] * self.num_envs)
        else:
            setattr(owner, attr_name, value)

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        """Call a method of every env. That of a vector wrapper or a native env must return one row for each."""
        if method_name != "get_wrapper_attr":
            self._require_all_indices(indices)
        if _has_sub_envs(owner := self._find_attribute_owner(method_name)):
            results = owner.call(method_name, *args, **kwargs)
        else:
            results = self._convert_from_env(getattr(owner, method_name)(*args, **kwargs))
        return [None if results is None else results[index] for index in self._get_indices(indices)]

    def _require_all_indices(self, indices: VecEnvIndices) -> None:
        if list(self._get_indices(indices)) != list(range(self.num_envs)):
            raise ValueError(f"indices must be None or all {self.num_envs} envs of a vector env; got {indices}.")

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        return [wrapper_class is Monitor for _ in self._get_indices(indices)]


def _has_sub_envs(env: VectorEnv) -> bool:
    return isinstance(env, SyncVectorEnv | AsyncVectorEnv)


def _reset_with_copied_options(reset: Callable[..., Any], *, options: dict[str, Any], **kwargs: Any) -> Any:
    return reset(options=dict(options), **kwargs)


def _copy_row(observations: Any, index: int) -> Any:
    return map_leaves(lambda leaf: leaf[index].copy(), observations)
