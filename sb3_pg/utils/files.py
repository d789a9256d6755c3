"""Writing, reading and naming files safely."""

import hashlib
import io
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

_MAX_NAME_BYTES = 180  # file systems allow 255, and callers add suffixes


@contextmanager
def open_atomically(path: str | os.PathLike[str]) -> Iterator[io.BufferedIOBase]:
    """Open a file that replaces ``path`` once it is complete, so that a crash leaves the old content or the new."""
    target = Path(path).resolve()  # write through a symlink instead of replacing it
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with temporary_path.open("xb") as file:
            if target.exists():
                shutil.copymode(target, temporary_path)
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(target)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_atomically(path: str | os.PathLike[str], data: bytes) -> None:
    """Replace ``path`` with ``data`` in one step, creating its directory if necessary."""
    with open_atomically(path) as file:
        file.write(data)


@contextmanager
def report_damaged_file(path: str | os.PathLike[str]) -> Iterator[None]:
    """Name ``path`` in any error from parsing it. Parsers of damaged input raise almost any type."""
    try:
        yield
    except OSError, ImportError:
        raise
    except Exception as error:
        raise ValueError(f"{path} is damaged ({type(error).__name__}: {error}).") from error


def encode_file_name(text: str) -> str:
    """Convert ``text`` to one portable path component. Different texts get different names."""
    name = re.sub(r"[^\w.~-]", lambda match: quote(match[0], safe=""), text)
    name = re.sub(r"^\.|\.$|\.(?=\.)|(?<=\.)\.", "%2E", name)
    if len(name.encode()) > _MAX_NAME_BYTES:
        prefix = name.encode()[: _MAX_NAME_BYTES - 11].decode(errors="ignore")
        return f"{prefix}-{hashlib.sha256(text.encode()).hexdigest()[:10]}"
    return name
