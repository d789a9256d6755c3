"""Access to any ``VecEnv`` that A2C accepts. Only ``reset`` and ``step`` are required to work."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from sb3_pg.envs.outputs import convert_rewards
from sb3_pg.envs.spaces import map_leaves
from sb3_pg.envs.terminal_observations import OverwriteDetector
from sb3_pg.envs.vector import VectorEnvAdapter
from sb3_pg.utils.runtime import override_attribute


def get_layers(env: VecEnv) -> list[VecEnv]:
    """``env`` and each ``VecEnv`` inside it, outermost first.

    Unlike ``env.unwrapped``, it stops at SuperSuit's and EnvPool's wrappers, whose ``venv`` is not a ``VecEnv``.
    """
    layers = [env]
    while isinstance(env, VecEnvWrapper) and isinstance(env.venv, VecEnv):
        layers.append(env := env.venv)
    return layers


def is_standard_method(method: Callable[..., Any]) -> bool:
    """Whether SB3 or this package defines ``method``, so that it follows the ``VecEnv`` specification exactly."""
    return str(getattr(method, "__module__", "")).partition(".")[0] in ("stable_baselines3", "sb3_pg")


def query_attribute(env: VecEnv, name: str) -> list[Any]:
    """Each sub-env's value of an attribute, or [] if they have none or ``env`` cannot tell."""
    try:
        values = env.get_attr(name) if env.has_attr(name) else []
        return [value for value in values if value is not None]
    except Exception:  # a third-party VecEnv may implement these methods as stubs, or not at all
        return []


def has_action_masks(env: VecEnv) -> bool:
    """Whether ``env.env_method("action_masks")`` returns masks."""
    try:
        if not env.has_attr("action_masks"):
            return False
        # The default has_attr is also true if get_attr is a stub that returns None.
        if get_layers(env)[-1].has_attr.__func__ is not VecEnv.has_attr:  # type: ignore[attr-defined]
            return True
        if any(map(callable, query_attribute(env, "action_masks"))):
            return True
        return any(mask is not None for mask in env.env_method("action_masks"))
    except Exception:  # as in query_attribute
        return False


def allows_early_reset(env: VecEnv) -> bool:
    """Whether ``env`` may be reset in the middle of an episode, in order to start a new one."""
    base = get_layers(env)[-1]
    return (
        is_standard_method(base.reset)
        and not (isinstance(base, VectorEnvAdapter) and base.has_lives)
        and not query_attribute(env, "was_real_done")  # SB3's EpisodicLifeEnv
        and all(query_attribute(env, "allow_early_resets"))
    )


def was_reset_effective(env: VecEnv) -> bool:
    """Whether the last ``reset`` of the innermost ``VecEnv`` is known to have started new episodes.

    That of a GPU simulator often only returns the current state, and so does ``EpisodicLifeEnv``'s during a game.
    """
    base = get_layers(env)[-1]
    return (
        is_standard_method(base.reset)
        and (not isinstance(base, VectorEnvAdapter) or base.was_reset_effective)
        and all(query_attribute(env, "was_real_done"))
    )


def create_step_function(env: VecEnv) -> Callable[[np.ndarray], VecEnvStepReturn]:
    """``env.step``, with float rewards and boolean dones, in arrays that no later step overwrites."""
    if type(env) is DummyVecEnv and "step" not in vars(env):
        step_wait = env.step_wait

        def step_directly(actions: np.ndarray) -> VecEnvStepReturn:
            env.actions = actions  # all that step_async does; two fewer calls save 3% of a cheap step
            return step_wait()

        return step_directly
    if all(
        is_standard_method(type(layer).step)
        and is_standard_method(type(layer).step_wait)
        and not isinstance(layer, SubprocVecEnv)  # it stacks whatever types its workers send
        for layer in get_layers(env)
    ):
        return env.step

    def step_and_convert(actions: np.ndarray) -> VecEnvStepReturn:
        observations, rewards, dones, infos = env.step(actions)
        rewards = convert_rewards(rewards, env.num_envs)
        return map_leaves(np.array, observations), rewards, np.asarray(dones).astype(bool).reshape(-1), infos

    return step_and_convert


def check_terminal_observations(env: VecEnv, detector: OverwriteDetector) -> AbstractContextManager[None]:
    """Temporarily pass each step of the innermost ``VecEnv`` to ``detector``, before any wrapper transforms it."""
    base = get_layers(env)[-1]
    if type(base) is DummyVecEnv or isinstance(base, VectorEnvAdapter):  # these are protected already
        return nullcontext()
    name = "step" if base is env else "step_wait"
    return override_attribute(base, name, partial(_step_and_check, getattr(base, name), detector))


def _step_and_check(
    step: Callable[..., VecEnvStepReturn], detector: OverwriteDetector, *args: Any, **kwargs: Any
) -> VecEnvStepReturn:
    observations, _, dones, infos = result = step(*args, **kwargs)
    detector.check_step(observations, dones, infos)
    return result
