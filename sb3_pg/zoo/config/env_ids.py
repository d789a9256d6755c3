"""Resolving an env id, or a function that creates an env, to a Gymnasium spec."""

import importlib
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from importlib.metadata import entry_points
from typing import Any, Self

import gymnasium as gym
import rl_zoo3.import_envs  # noqa: F401  (registers the optional env packages that the Zoo supports)
from gymnasium.envs.registration import EnvSpec

from sb3_pg.utils.validation import format_name_suggestion

type EnvSource = str | Callable[..., gym.Env]


@dataclass(frozen=True)
class EnvFactory:
    """The entry point of an env that the user gave as a function or a class."""

    create_env: Callable[..., gym.Env]
    #: The classes of the env and its wrappers, whose code a saved result depends on.
    env_classes: tuple[type, ...]
    #: The registration behind a ``gym.make`` call in ``create_env``, which a worker process may lack.
    inner_spec: EnvSpec | None = field(repr=False)

    def __call__(self, **kwargs: Any) -> gym.Env:
        if self.inner_spec is None:
            return self.create_env(**kwargs)
        with register_temporarily(self.inner_spec):
            return self.create_env(**kwargs)

    def __deepcopy__(self, _memo: Any) -> Self:
        return self  # every Gymnasium wrapper copies its spec, and the function may hold a data set


def import_packages(packages: Iterable[str]) -> None:
    """Import the ``--gym-packages``, which register their envs on import or, like MinAtar, in an entry point."""
    for package in packages:
        importlib.import_module(package)
        for entry_point in entry_points(group="gymnasium.envs"):  # Gymnasium 1.0 stopped calling these
            if entry_point.module.partition(".")[0] == package and entry_point.attr:
                entry_point.load()()


def check_env_registered(env_id: str) -> None:
    if ":" in env_id and env_id not in gym.registry:
        module, _, name = env_id.partition(":")
        raise ValueError(f"The env id {env_id!r} names a module. Pass {name!r}, and import it: --gym-packages {module}")
    if env_id not in gym.registry:
        raise ValueError(
            f"The env {env_id!r} is not registered.{format_name_suggestion(env_id, gym.registry)} "
            "For a custom env, import the module that registers it; on the command line: --gym-packages MODULE"
        )


def resolve_env_spec(env: EnvSource, env_kwargs: dict[str, Any] | None = None) -> EnvSpec:
    """Return the registered spec of an id, or an unregistered one that is named after the class of a function's env."""
    if isinstance(env, str):
        check_env_registered(env)
        return gym.spec(env)
    if not callable(env):
        raise ValueError(
            f"env must be an env id, or a function or class that creates an env; got {env!r}. Each run needs its own "
            "instance, so pass a function such as `lambda: MyEnv(size=3)`."
        )
    instance, second_instance = (env(**env_kwargs or {}) for _ in range(2))
    if not isinstance(instance, gym.Env):
        raise ValueError(f"The env function must return a single gymnasium.Env; got {type(instance).__name__}.")
    if instance.unwrapped is second_instance.unwrapped:
        raise ValueError("The env function must create a new env on each call; it returned the same instance twice.")
    with closing(instance), closing(second_instance):
        layers = [instance]
        while isinstance(layers[-1], gym.Wrapper):
            layers.append(layers[-1].env)
        inner_spec = gym.registry.get(spec.id) if (spec := instance.unwrapped.spec) else None
    env_id = re.sub(r"\W", "_", type(instance.unwrapped).__name__)
    while env_id in gym.registry:
        env_id += "_"
    factory = EnvFactory(env, tuple(map(type, layers)), inner_spec)
    return EnvSpec(env_id, factory, order_enforce=False, disable_env_checker=True)


@contextmanager
def register_temporarily(spec: EnvSpec) -> Iterator[None]:
    """The Zoo looks envs up by id. A lasting registration would outlive a class that a notebook defines again."""
    previous_spec, gym.registry[spec.id] = gym.registry.get(spec.id), spec
    try:
        yield
    finally:
        if previous_spec is None:
            del gym.registry[spec.id]
        else:
            gym.registry[spec.id] = previous_spec
