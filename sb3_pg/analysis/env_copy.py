"""Copying a vector env, with its wrappers and its state."""

import io
import pickle
from typing import Any

import cloudpickle
from gymnasium.utils import EzPickle
from gymnasium.vector import AsyncVectorEnv
from stable_baselines3.common.monitor import ResultsWriter
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv, VecEnvWrapper

from sb3_pg.envs.vec_env import query_attribute


def copy_env(env: VecEnv | None) -> VecEnv:
    """Return an independent copy of ``env``. Stepping it affects neither ``env`` nor its monitor files."""
    if env is None:
        raise ValueError("model.env is None; pass the env to sample episodes from as env=.")
    pickler = _EnvPickler(data := io.BytesIO())
    try:
        pickler.dump(env)
        unpickler = _EnvUnpickler(io.BytesIO(data.getvalue()))
        unpickler.shared_objects = pickler.shared_objects
        env_copy = unpickler.load()
    except (TypeError, RuntimeError, ValueError, pickle.PicklingError) as error:
        raise ValueError(
            f"The model's env cannot be copied ({error}), and stepping it would alter training. "
            "Pass a separate instance as env=."
        ) from error
    if query_attribute(env_copy, "allow_early_resets"):  # the original may be mid-episode
        env_copy.env_method("set_wrapper_attr", "allow_early_resets", True)
    return env_copy


class _EnvPickler(cloudpickle.Pickler):
    """Unlike ``deepcopy``, it also copies what a wrapper's lambda refers to, which is often the env itself."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.shared_objects: list[Any] = []

    def persistent_id(self, item: Any) -> int | None:
        """Share classes, which cloudpickle would redefine in place if from ``__main__``. Omit monitor files."""
        if isinstance(item, SubprocVecEnv | AsyncVectorEnv):
            raise TypeError("it runs in subprocesses")
        if not isinstance(item, type | ResultsWriter):
            return None
        self.shared_objects.append(None if isinstance(item, ResultsWriter) else item)
        return len(self.shared_objects) - 1

    def reducer_override(self, item: Any) -> Any:
        if isinstance(item, EzPickle):  # EzPickle (Box2D, MuJoCo) calls __init__ again, which loses later changes
            scalar_attributes = {
                name: value for name, value in vars(item).items() if isinstance(value, int | float | str)
            }
            return _reconstruct_env, (type(item), item.__getstate__(), scalar_attributes, _serialize_mujoco_model(item))
        if not isinstance(item, VecEnvWrapper):
            return super().reducer_override(item)
        # With default pickling, VecNormalize drops its venv and other wrappers recurse infinitely on loading.
        attributes = {**vars(item), "class_attributes": dict.fromkeys(item.class_attributes)}
        return _create_uninitialized, (type(item),), attributes, None, None, _set_attributes


class _EnvUnpickler(pickle.Unpickler):
    shared_objects: list[Any]

    def persistent_load(self, index: int) -> Any:
        return self.shared_objects[index]


def _serialize_mujoco_model(env: Any) -> bytes | None:
    """Return the pickled ``MjModel`` (masses, frictions and so on), or None if ``env`` has none."""
    model = getattr(env, "model", None)
    return pickle.dumps(model) if type(model).__name__ == "MjModel" else None


def _reconstruct_env(
    object_class: type, state: dict[str, Any], scalar_attributes: dict[str, Any], mujoco_model: bytes | None
) -> Any:
    env = _create_uninitialized(object_class)
    env.__setstate__(state)
    vars(env).update(scalar_attributes)
    if _serialize_mujoco_model(env) != mujoco_model:
        raise ValueError("its MuJoCo model was changed after construction")
    return env


def _create_uninitialized(object_class: type) -> Any:
    return object.__new__(object_class)


def _set_attributes(item: Any, attributes: dict[str, Any]) -> None:
    vars(item).update(attributes)
