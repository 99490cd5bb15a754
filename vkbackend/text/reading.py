"""Reading text as editors and shells save it."""

import codecs
import io
import os
import sys
from pathlib import Path

from vkbackend.errors import Error
from vkbackend.messages import reason

# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "UTF-32"),
    (codecs.BOM_UTF32_BE, "UTF-32"),
    (codecs.BOM_UTF16_LE, "UTF-16"),
    (codecs.BOM_UTF16_BE, "UTF-16"),
)


def read_text(path_or_dash: str | os.PathLike[str]) -> str:
    """The text of a file, or of standard input for "-", without a byte order mark and with CRLF as LF."""
    path = os.fspath(path_or_dash)
    name = "standard input" if path == "-" else path or "''"
    if path == "-" and sys.stdin is None:
        raise Error("standard input is closed; name a file instead of -")
    if path != "-" and os.path.isdir(path):
        raise Error(f"{name} is a folder; name a text file")
    try:
        data = sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes()
    except (OSError, ValueError) as error:
        raise Error(f"can't read {name}: {reason(error)}; check the path and its permissions") from None
    return decode_text(data, name)


def decode_text(data: bytes, name: str) -> str:
    """As `read_text`, for bytes already read. `name` is what a message calls them."""
    encoding = _detect_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        raise Error(
            f"{name} is not valid {encoding} at byte {error.start:,}, so it is damaged or in another encoding "
            "such as Windows-1252; save it as UTF-8"
        ) from None
    if "\0" in text:
        raise Error(f"{name} has NUL bytes, so it is not text or is in an unknown encoding; save it as UTF-8")
    # A shell that pipes a marked file may add a mark of its own.
    return text.lstrip("\ufeff").replace("\r\n", "\n")


def decode_piped_lines() -> None:
    """Makes `input` read a pipe or a file as `read_text` would. It waits for the first bytes, which tell how."""
    stdin = sys.stdin
    if isinstance(stdin, io.TextIOWrapper) and isinstance(stdin.buffer, io.BufferedReader) and not stdin.isatty():
        encoding = _detect_encoding(stdin.buffer.peek())
        stdin.reconfigure(encoding="UTF-8-SIG" if encoding == "UTF-8" else encoding, errors="strict")


def _detect_encoding(data: bytes) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS:
        if data.startswith(mark):
            return encoding
    # UTF-16 without a mark shows in the zero high bytes of its ASCII characters.
    even, odd = data[::2].count(0), data[1::2].count(0)
    if len(data) % 2 == 0 and max(even, odd) > max(len(data) // 16, 4 * min(even, odd)):
        return "UTF-16-LE" if odd > even else "UTF-16-BE"
    return "UTF-8"
