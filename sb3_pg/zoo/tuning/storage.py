"""Parsing ``--storage``, and opening the Optuna storage that it names."""

import os
import re
import warnings
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import optuna
from filelock import FileLock
from optuna.storages import BaseStorage, JournalStorage, RDBStorage
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock
from sqlalchemy import URL, make_url
from sqlalchemy.exc import ArgumentError, SQLAlchemyError

from sb3_pg.utils.validation import format_name_suggestion
from sb3_pg.zoo.config.passwords import redact_password

#: An SQLite or journal file, or a database server.
type StorageLocation = Path | URL

# A running trial without a heartbeat for the grace period is marked as failed when the next trial starts.
HEARTBEAT_INTERVAL_SECONDS, GRACE_PERIOD_SECONDS = 10, 60

_MALFORMED_URL = re.compile(
    r"^(postgres|mysql|mariadb|mssql|oracle|sqlite)[\w+]*:|:.*@|(^|\s)(host|dbname|password)\s*="
)
_UNESCAPED_AT_SIGN = re.compile(r"://[^:/]*:[^@]*@.*@", re.DOTALL)


def parse_storage(text: str) -> StorageLocation:
    """Parse a database URL or a file path. Errors omit ``text``, since a malformed URL cannot be redacted reliably."""
    if text.startswith("sqlite:///"):
        if "?" in text:
            raise ValueError("An SQLite URL takes no options after '?'. For a file with that character, pass its path.")
        return Path(unquote(text.removeprefix("sqlite:///"))).expanduser().absolute()
    if "://" not in text and not _MALFORMED_URL.search(text):
        return Path(text).expanduser().absolute()
    if _UNESCAPED_AT_SIGN.search(text):
        raise ValueError("--storage has an '@' in its password. Write that character as %40.")
    try:
        return make_url(text)
    except ArgumentError:
        raise ValueError("--storage must be a file path or a URL such as postgresql://USER@HOST/NAME.") from None


def resolve_storage(storage: str | Path | None, log_directory: str | Path) -> StorageLocation:
    return parse_storage(str(storage)) if storage else Path(log_directory, "studies", "studies.db").absolute()


def format_storage(location: StorageLocation) -> str:
    """Format ``location`` for output, without its password."""
    return str(location) if isinstance(location, Path) else redact_password(location.render_as_string())


def open_storage(location: StorageLocation) -> BaseStorage:
    try:
        if isinstance(location, URL):
            # A server or firewall may close a connection that is idle during a trial.
            return _open_database(location.render_as_string(hide_password=False), pool_pre_ping=True)
        location.parent.mkdir(parents=True, exist_ok=True)
        if location.suffix == ".log":
            return JournalStorage(JournalFileBackend(str(location), _RepairingJournalLock(location)))
        with FileLock(f"{location}.lock"):  # two processes would both create a new file's tables
            return _open_database(f"sqlite:///{quote(str(location))}", connect_args={"timeout": 60})
    except ImportError as error:
        raise ImportError(f"{error.__cause__}. For PostgreSQL: pip install 'psycopg[binary]'") from None
    except SQLAlchemyError as error:
        cause = getattr(error, "orig", error)
        raise ValueError(f"Cannot open the storage {format_storage(location)}: {cause}") from None


def _open_database(url: str, **engine_kwargs: Any) -> RDBStorage:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
        return RDBStorage(
            url, engine_kwargs, heartbeat_interval=HEARTBEAT_INTERVAL_SECONDS, grace_period=GRACE_PERIOD_SECONDS
        )


class _RepairingJournalLock(JournalFileOpenLock):
    """Removes the partial record of a failed write, which would corrupt the journal once another is appended.

    Optuna's default lock is a symlink, which Windows lets only privileged users create.
    """

    def __init__(self, path: Path) -> None:
        super().__init__(str(path))
        self._journal_path = path

    def acquire(self) -> bool:
        is_acquired = super().acquire()
        with self._journal_path.open("r+b") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - 1, 0))
            if file.read() not in (b"", b"\n"):
                file.seek(0)
                file.truncate(file.read().rfind(b"\n") + 1)
        return is_acquired


def load_study(location: StorageLocation, name: str) -> optuna.Study:
    if isinstance(location, Path) and not location.is_file():
        raise FileNotFoundError(f"The storage {location} does not exist.")
    storage = open_storage(location)
    names = optuna.get_all_study_names(storage)
    if name not in names:
        raise ValueError(f"{format_storage(location)} has no study {name!r}.{format_name_suggestion(name, names)}")
    return optuna.load_study(study_name=name, storage=storage)
