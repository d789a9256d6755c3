"""A digest of the code behind a run, so that a saved result is not reused after the code changes."""

import hashlib
import io
import json
import pickle
import re
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import gymnasium as gym

from sb3_pg.zoo.config.serialization import describe_config
from sb3_pg.zoo.training.session import RunConfig

_IMPORT_STATEMENT = re.compile(r"^\s*(?:from\s+(\w+)|import\s+([\w., ]+))", re.MULTILINE)


def compute_code_digest(run: RunConfig) -> str:
    """Hash the env's registration, the code that a notebook or script defines, and the packages that the run names."""
    spec = run.env_spec
    pickler = _StablePickler(content := io.BytesIO())
    try:
        pickler.dump([spec.entry_point, run.implementation, sorted(run.hyperparameters.items())])
    except (pickle.PicklingError, TypeError) as error:
        raise ValueError(f"Saving runs needs an env function and methods that can be pickled: {error}") from error
    named_packages = re.findall(r"""['"]([A-Za-z_]\w*)\.\w""", json.dumps(describe_config(run.hyperparameters)))
    env_modules = [spec.entry_point] if isinstance(spec.entry_point, str) else []
    packages = list({re.split(r"[.:]", name)[0] for name in (*env_modules, *named_packages, *pickler.module_names)})
    for package in packages:  # the list grows to include indirect imports
        packages += _inspect_package(package)[1].difference(packages)
    registration = re.sub(r" at 0x\w+", "", repr([spec.max_episode_steps, spec.kwargs]))  # addresses differ each time
    digests = [_inspect_package(package)[0] for package in sorted(packages)]
    return hashlib.sha256(" ".join([registration, *digests]).encode() + content.getvalue()).hexdigest()[:10]


def clear_source_cache() -> None:
    """Read the source files again. A notebook's process outlives edits to them."""
    _inspect_package.cache_clear()


class _StablePickler(cloudpickle.Pickler):
    """Pickles code that cannot be imported by value, without what differs between two executions of one definition."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        #: The modules of the code that was pickled by reference.
        self.module_names: set[str] = set()

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, type | FunctionType | ModuleType):
            self.module_names.add(value.__name__ if isinstance(value, ModuleType) else value.__module__ or "__main__")
        elif isinstance(value, CodeType):  # without its file name and line numbers
            return value.co_code, value.co_consts, value.co_names
        elif isinstance(value, gym.spaces.Box | gym.spaces.Discrete | gym.spaces.MultiDiscrete):  # without its RNG
            return repr(value)
        elif isinstance(value, str):  # by value instead of by identity, and without cloudpickle's random class ids
            return b"" if re.fullmatch(r"[0-9a-f]{12}4[0-9a-f]{19}", value) else hashlib.sha256(value.encode()).digest()
        return None


@cache
def _inspect_package(name: str) -> tuple[str, set[str]]:
    """Return the digest of a package's source, and the editable packages that it imports if it is editable itself."""
    files = [file for path in _find_locations(name) for file in (path.rglob("*.py") if path.is_dir() else [path])]
    source = b"\n".join(file.read_bytes() for file in sorted(files) if file.is_file())
    statements = _IMPORT_STATEMENT.findall(source.decode(errors="ignore")) if _is_editable(name) else []
    imports = {module for groups in statements for module in re.findall(r"(?:^|,)\s*(\w+)", "".join(groups))}
    return hashlib.sha256(source).hexdigest(), set(filter(_is_editable, imports))


def _find_locations(name: str) -> list[Path]:
    try:
        spec = None if name == "__main__" else find_spec(name)
    except ValueError:  # a module that was created at run time has no spec
        return []
    return [] if spec is None else [Path(path) for path in spec.submodule_search_locations or [str(spec.origin)]]


def _is_editable(name: str) -> bool:
    if name in sys.stdlib_module_names:
        return False
    return any(not {"site-packages", "dist-packages"} & set(path.parts) for path in _find_locations(name))
