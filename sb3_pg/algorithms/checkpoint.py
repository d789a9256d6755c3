"""The saved agent: SB3's zip, plus two members that SB3's loader ignores.

``data``, ``policy.pth`` and ``policy.optimizer.pth`` are what A2C would write, and refer to no class of this package.
``sb3_pg/arguments.json`` holds the format version, the algorithm and its constructor arguments, in the encoding of
``data``. ``sb3_pg/state.pkl`` holds ``TrainingState.state_dict()`` and what ``predict`` needs to know about the env.
"""

import base64
import io
import json
import os
import re
import sysconfig
import zipfile
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
from stable_baselines3.common.save_util import data_to_json, json_to_data, open_path

from sb3_pg.algorithms.migrations import migrate_version_1, unpickle_with_current_names
from sb3_pg.utils.files import write_atomically

FORMAT_VERSION = 2
_SB3_MEMBER, _ARGUMENTS_MEMBER, _STATE_MEMBER = "data", "sb3_pg/arguments.json", "sb3_pg/state.pkl"
_ZIP_SIGNATURE = b"PK"
_BYTECODE_MARKER = b"CodeType"  # cloudpickle writes it for a lambda, or a function or class of the main script

type File = str | Path | io.BufferedIOBase


class CheckpointMetadata(NamedTuple):
    algorithm: str
    arguments: dict[str, Any]
    state: dict[str, Any]


def write_checkpoint(file: File, sb3_zip: io.BytesIO, metadata: CheckpointMetadata) -> None:
    """Add ``metadata`` to SB3's zip, and write it atomically. As in SB3, a path without a suffix gets ``.zip``."""
    header = {"format_version": FORMAT_VERSION, "algorithm": metadata.algorithm}
    with zipfile.ZipFile(sb3_zip, "a") as archive:
        archive.writestr(_ARGUMENTS_MEMBER, data_to_json({**header, **metadata.arguments}))
        archive.writestr(_STATE_MEMBER, cloudpickle.dumps(metadata.state, protocol=4))
    if isinstance(file, str | os.PathLike):
        write_atomically(file if Path(file).suffix else f"{file}.zip", sb3_zip.getvalue())
    else:
        file.write(sb3_zip.getvalue())


def read_checkpoint(
    file: File, custom_objects: dict[str, Any] | None = None, overrides: dict[str, Any] | None = None
) -> tuple[io.BytesIO, CheckpointMetadata]:
    """The whole zip, for SB3's loader, and its metadata in the current format.

    :param custom_objects: replaces saved objects, which are then not unpickled
    :param overrides: constructor arguments, which replace saved ones that this Python cannot run
    """
    content = read_zip(file)
    with zipfile.ZipFile(content) as archive:
        if _ARGUMENTS_MEMBER not in archive.namelist():
            raise ValueError(
                f"{file} was not saved by sb3-pg. To start from its parameters, create a model and call "
                "model.set_parameters(path)."
            )
        if (version := json.loads(archive.read(_ARGUMENTS_MEMBER))["format_version"]) > FORMAT_VERSION:
            raise ValueError(f"{file} has format version {version}, from a newer sb3-pg. Upgrade to load it.")
        sb3_data, replacements = json.loads(archive.read(_SB3_MEMBER)), custom_objects or {}
        if "use_sde" in sb3_data and (overrides or {}).get("use_sde", sb3_data["use_sde"]) != sb3_data["use_sde"]:
            raise ValueError(
                f"{file} has use_sde={sb3_data['use_sde']}, which determines its layers and cannot change."
            )
        if (python_version := _read_python_version(archive)) != sysconfig.get_python_version():
            bytecode_fields = _find_bytecode_fields(archive, _ARGUMENTS_MEMBER)
            replacements = {k: v for k, v in (overrides or {}).items() if k in bytecode_fields} | replacements
            _check_bytecode_compatibility(archive, replacements, f"{file} contains Python {python_version} bytecode")
        pickles = _read_pickled_fields(archive, _ARGUMENTS_MEMBER)
        objects = {name: unpickle_with_current_names(pickles[name]) for name in pickles.keys() - replacements.keys()}
        arguments = json_to_data(archive.read(_ARGUMENTS_MEMBER).decode(), objects | replacements)
        state = unpickle_with_current_names(archive.read(_STATE_MEMBER))
        if version == 1:
            arguments, state = migrate_version_1(arguments, state, sb3_data)
    del arguments["format_version"]
    return content, CheckpointMetadata(arguments.pop("algorithm"), arguments, state)


def read_zip(file: File) -> io.BytesIO:
    """The content of ``file``, after checking that it is a complete zip file with correct checksums."""
    if isinstance(file, str | os.PathLike):
        with open_path(Path(file), "r", suffix="zip") as opened:
            data = opened.read()
    else:
        file.seek(0)
        data = file.read()
    if not _ZIP_SIGNATURE.startswith(data[: len(_ZIP_SIGNATURE)]):
        raise ValueError(f"{file} is not a zip file, so it is not a saved agent.")
    content = io.BytesIO(data)
    try:
        with zipfile.ZipFile(content) as archive:
            # A .pth member is itself a zip, whose directory a truncated file may end with.
            is_intact = any(member.header_offset == 0 for member in archive.infolist()) and archive.testzip() is None
    except zipfile.BadZipFile, zlib.error, EOFError, ValueError, NotImplementedError:
        is_intact = False
    if not is_intact:
        raise ValueError(f"{file} is damaged: the zip file is truncated or corrupt ({len(data)} bytes).")
    return content


def _read_python_version(archive: zipfile.ZipFile) -> str:
    """The Python that saved ``archive``, such as ``3.14``."""
    return re.findall(r"Python: (\d+\.\d+)", archive.read("system_info.txt").decode())[0]


def _read_pickled_fields(archive: zipfile.ZipFile, member: str) -> dict[str, bytes]:
    """The values of a JSON member that SB3 stored as pickles."""
    return {
        name: base64.b64decode(value[":serialized:"])
        for name, value in json.loads(archive.read(member)).items()
        if isinstance(value, dict) and ":serialized:" in value
    }


def _find_bytecode_fields(archive: zipfile.ZipFile, member: str) -> set[str]:
    return {name for name, data in _read_pickled_fields(archive, member).items() if _BYTECODE_MARKER in data}


def _check_bytecode_compatibility(archive: zipfile.ZipFile, replacements: dict[str, Any], message_prefix: str) -> None:
    """Another Python's bytecode would crash the interpreter, so none of it may be unpickled."""
    if _BYTECODE_MARKER in archive.read(_STATE_MEMBER):
        raise ValueError(f"{message_prefix} in its baseline's state. A2C.load(path) loads its policy.")
    names = _find_bytecode_fields(archive, _SB3_MEMBER)
    if "policy_class" in json.loads(archive.read(_ARGUMENTS_MEMBER)):  # it replaces the class made for stock SB3
        names.discard("policy_class")
    names |= _find_bytecode_fields(archive, _ARGUMENTS_MEMBER)
    if missing_names := sorted(names - replacements.keys()):
        example = ", ".join(f'"{name}": ...' for name in missing_names)
        raise ValueError(f"{message_prefix}; pass replacements: load(path, custom_objects={{{example}}}).")
