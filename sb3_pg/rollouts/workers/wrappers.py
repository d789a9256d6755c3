"""SB3's ``VecEnv`` wrappers around a ``WorkerVecEnv``, of which each worker builds a replica around its own envs."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from stable_baselines3.common.vec_env import (
    StackedObservations,
    VecCheckNan,
    VecEnv,
    VecExtractDictObs,
    VecFrameStack,
    VecMonitor,
    VecNormalize,
    VecTransposeImage,
)

from sb3_pg.envs.vec_env import get_layers


def _select_attributes(*names: str) -> Callable[[Any], dict[str, Any]]:
    return lambda wrapper: {name: vars(wrapper)[name] for name in names if name in vars(wrapper)}


def _get_channels_order(stack: StackedObservations) -> Any:
    if members := getattr(stack, "sub_stacked_observations", None):
        return {key: _get_channels_order(member) for key, member in members.items()}
    return "first" if stack.channels_first else "last"


#: For each class that can be replicated, the constructor arguments of an instance.
_ARGUMENT_GETTERS: dict[type, Callable[[Any], dict[str, Any]]] = {
    VecCheckNan: _select_attributes("raise_exception", "warn_once", "check_inf"),
    VecExtractDictObs: _select_attributes("key"),
    VecFrameStack: lambda wrapper: {
        "n_stack": wrapper.stacked_obs.n_stack,
        "channels_order": _get_channels_order(wrapper.stacked_obs),
    },
    VecMonitor: _select_attributes("info_keywords"),
    VecNormalize: _select_attributes("norm_obs", "norm_obs_keys", "clip_obs"),
    VecTransposeImage: _select_attributes("skip"),
}
#: The attributes that a replica receives again for each batch.
_get_shared_attributes = _select_attributes("t_start", "training", "obs_rms", "clip_obs", "epsilon")


class WrapperSpec(NamedTuple):
    wrapper_class: type
    arguments: dict[str, Any]
    attributes: dict[str, Any]


def find_unsupported_wrapper(env: VecEnv) -> VecEnv | None:
    """A wrapper in ``env`` that has no replica: an unknown class, a subclass, or a second ``VecNormalize``."""
    wrappers = get_layers(env)[:-1]
    normalizers = [wrapper for wrapper in wrappers if isinstance(wrapper, VecNormalize)]
    return next(
        iter([wrapper for wrapper in wrappers if type(wrapper) not in _ARGUMENT_GETTERS] + normalizers[1:]), None
    )


def describe_wrappers(env: VecEnv) -> list[WrapperSpec]:
    """The wrappers in ``env``, outermost first."""
    return [
        WrapperSpec(type(wrapper), _ARGUMENT_GETTERS[type(wrapper)](wrapper), _get_shared_attributes(wrapper))
        for wrapper in get_layers(env)[:-1]
    ]


def create_replicas(base: VecEnv, specs: Sequence[WrapperSpec]) -> VecEnv:
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # the originals have already warned
        for spec in reversed(specs):
            base = spec.wrapper_class(base, **spec.arguments)
    return base


def update_replicas(env: VecEnv, specs: Sequence[WrapperSpec]) -> None:
    for replica, spec in zip(get_layers(env)[:-1], specs, strict=True):
        vars(replica).update(spec.attributes)


def has_episode_state(specs: Sequence[WrapperSpec]) -> bool:
    """Whether the original wrappers would be wrong about an episode that began in their replicas."""
    return any(spec.wrapper_class in (VecFrameStack, VecMonitor) for spec in specs)


def record_episodes(env: VecEnv, final_infos: Sequence[dict[str, Any]]) -> None:
    """Count and log episodes in each ``VecMonitor`` of ``env``. Replicas write no files."""
    for monitor in get_layers(env):
        if isinstance(monitor, VecMonitor):
            monitor.episode_count += len(final_infos)
            for info in final_infos if monitor.results_writer else ():
                row = {key: info["episode"][key] for key in "rlt"} | {key: info[key] for key in monitor.info_keywords}
                monitor.results_writer.write_row(row)  # type: ignore[union-attr]
