"""Detection of resets and steps by anyone but the collector, such as an evaluation on the training env."""

import copy
import operator
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import update_wrapper
from typing import Any

import gymnasium as gym
from gymnasium.vector import VectorWrapper
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_pg.envs.vec_env import get_layers
from sb3_pg.envs.vector import VectorEnvAdapter
from sb3_pg.utils.runtime import override_attribute


@dataclass(slots=True)
class CallCounter:
    """The number of calls that have changed the state of an env."""

    value: int = 0


class _CountedMethod:
    """Replaces a method of one object. A copy or pickle of the object gets the original method."""

    def __init__(self, owner: Any, name: str, counter: CallCounter) -> None:
        method = getattr(owner, name)
        update_wrapper(self, method, updated=())
        self._owner, self._method, self.counter = owner, method, counter
        #: The counter's value at the latest call.
        self.call_index = 0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.call_index = self.counter.value = self.counter.value + 1
        return self._method(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((self._method,), 0)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        # An env that snapshots its own __dict__ must not get back a method that is bound to a copy.
        return copy.deepcopy(self._method, memo) if id(self._owner) in memo else self


class _CountedEnvMethod(_CountedMethod):
    """``VecEnv.env_method``, which counts only if it resets or steps the sub-envs."""

    def __call__(self, method_name: str, *args: Any, **kwargs: Any) -> Any:
        self.counter.value += method_name in ("reset", "step")
        return self._method(method_name, *args, **kwargs)


def install_call_counter(env: VecEnv) -> CallCounter:
    """Count the resets and steps of ``env`` from now on. Models that share an env share its counter."""
    base = get_layers(env)[-1]
    names = ["reset", "step_async", "env_method", *(["step"] if type(base).step is not VecEnv.step else [])]
    # A second VecEnv around the same gym env, as EvalCallback creates, still passes through its innermost wrapper.
    wrappers = filter(None, map(_find_innermost_wrapper, _get_inner_envs(base)))
    targets = [*((base, name) for name in names), *((wrapper, "reset") for wrapper in wrappers)]
    installed = (vars(owner).get(name) for owner, name in targets)
    counter = next((method.counter for method in installed if isinstance(method, _CountedMethod)), CallCounter())
    for owner, name in targets:
        if not isinstance(vars(owner).get(name), _CountedMethod):
            vars(owner)[name] = (_CountedEnvMethod if name == "env_method" else _CountedMethod)(owner, name, counter)
        vars(owner)[name].counter = counter
    return counter


@contextmanager
def count_unwrapped_resets(env: VecEnv) -> Iterator[None]:
    """Also count resets of the unwrapped envs in ``env``. It is temporary, since their attributes are the user's."""
    counter = install_call_counter(env)
    with ExitStack() as stack:
        for inner in _get_inner_envs(get_layers(env)[-1]):
            owner = inner.unwrapped
            stack.enter_context(override_attribute(owner, "reset", _CountedMethod(owner, "reset", counter)))
        yield


def has_stepped_since_reset(env: VecEnv) -> bool:
    """Whether the innermost ``VecEnv`` has been stepped since its last reset, as far as its counter has seen."""
    attributes = vars(get_layers(env)[-1])
    reset_index, *step_indices = (
        getattr(attributes.get(name), "call_index", 0) for name in ("reset", "step_async", "step")
    )
    return max(step_indices) > reset_index


def _get_inner_envs(base: VecEnv) -> list[Any]:
    if isinstance(base, VectorEnvAdapter):
        return [base.vector_env]
    return base.envs if isinstance(base, DummyVecEnv) else []


def _find_innermost_wrapper(env: Any) -> Any:
    wrapper = None
    while isinstance(env, gym.Wrapper | VectorWrapper):
        wrapper, env = env, env.env
    return wrapper
