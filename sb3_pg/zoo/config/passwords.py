"""Redacting database passwords in printed and stored text."""

import re
from collections.abc import Iterable

# In a URL, also with too few slashes; and in a query string or a libpq connection string.
_PASSWORD = re.compile(r"((?::/|//)/?[^:/]*:).*(?=@)|((?:passw(?:or)?d|pwd)\s*=)[^&]*", re.IGNORECASE | re.DOTALL)


def redact_password(text: str) -> str:
    return _PASSWORD.sub(r"\1\2***", text)


def redact_passwords(arguments: Iterable[str]) -> str:
    """Join ``arguments`` with spaces, with ``***`` for every password among them."""
    return " ".join(map(redact_password, arguments))
