"""Formatting tables of results."""

import re

from pytablewriter import MarkdownTableWriter, String

# An underscore between letters or digits is not markup, nor are brackets without a link. The writer escapes "|" itself.
_MARKUP = re.compile(r"[\\*`<$~&]|\](?=\()|(?<![^\W_])_|_(?![^\W_])")


def format_markdown_table(headers: list[str], rows: list[list[str]]) -> str:
    """Format a table whose cells are literal text."""
    escaped_rows = [[_MARKUP.sub(r"\\\g<0>", " ".join(cell.split())) for cell in row] for row in rows]
    type_hints = [String] * len(headers)
    return MarkdownTableWriter(headers=headers, value_matrix=escaped_rows, type_hints=type_hints, margin=1).dumps()
