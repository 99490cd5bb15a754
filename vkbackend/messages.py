"""Putting a stranger's text into a one-line message."""

import logging

NOTICE = logging.INFO + 5
"""The level of a note that the command line shows without -v, and that a program using the library needn't."""


def printable(text: object, limit: int = 200) -> str:
    """`text` with control characters escaped and cut to `limit` characters, so that it can't drive a terminal."""
    full = str(text)
    shown = "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in full[:limit])
    return shown + "..." if len(full) > limit else shown


def reason(error: BaseException) -> str:
    """The first line of what an operating system or library error says."""
    text = getattr(error, "strerror", None) or str(error).strip() or type(error).__name__
    return printable(text.splitlines()[0].rstrip("."))
