"""Distinguishing configuration errors from bugs."""

from collections.abc import Iterator
from contextlib import contextmanager

import gymnasium as gym


@contextmanager
def translate_config_errors(description: str) -> Iterator[None]:
    """Raise ``ValueError`` for the errors that a wrong name or argument causes while ``description`` is constructed."""
    try:
        yield
    except (AttributeError, NameError, TypeError, gym.error.Error) as error:
        raise ValueError(f"Cannot create {description}: {error}") from error
