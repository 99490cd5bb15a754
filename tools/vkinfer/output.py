"""Results go to stdout, and everything else to stderr."""

import json
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from vkbackend.errors import Error, SettingError
from vkbackend.formats.atomic import atomic_path
from vkbackend.formats.splits import part_names
from vkbackend.messages import printable, reason

JSON_VERSION = 1


class ReaderGone(Exception):
    """The program that read our stdout has ended, as `head` does."""


def emit(text: str, end: str = "\n") -> None:
    try:
        print(text, end=end, flush=True)
    except BrokenPipeError:
        raise ReaderGone from None
    except OSError as error:
        note(f"vkinfer: can't write to standard output: {reason(error)}; check where it is redirected")
        raise ReaderGone from None


def note(text: str) -> None:
    if sys.stderr is not None:
        with suppress(OSError):
            print(text, file=sys.stderr, flush=True)


def versioned_json(fields: Mapping[str, Any]) -> str:
    return json.dumps({"version": JSON_VERSION, **fields}, indent=2)


def aligned(pairs: Iterable[tuple[str, object]], indent: str = "") -> str:
    """Names and values in two columns."""
    rows = list(pairs)
    width = max(len(name) for name, _ in rows)
    return "\n".join(f"{indent}{name:<{width}}  {value}" for name, value in rows)


def table_row(cells: Sequence[object], widths: Sequence[int]) -> str:
    """A Markdown row. A negative width aligns left."""
    texts = (str(cell).replace("|", "\\|") for cell in cells)
    padded = (text.ljust(-width) if width < 0 else text.rjust(width) for text, width in zip(texts, widths, strict=True))
    return "| " + " | ".join(padded) + " |"


def table_head(names: Sequence[str], widths: Sequence[int]) -> str:
    rules = ["-" * -width if width < 0 else "-" * (width - 1) + ":" for width in widths]
    return table_row(names, widths) + "\n" + table_row(rules, widths)


@contextmanager
def output_file(flag: str, path: str | None, inputs: Iterable[str | Path | None] = ()) -> Iterator[Path | None]:
    """A draft that becomes `path` if the block succeeds. A path that can't be written fails at once."""
    if path is None:
        yield None
        return
    if not path:
        raise SettingError(f"{flag} is empty; name a file")
    # A model's other parts are inputs too.
    for source in (Path(each).parent / name for each in inputs if each for name in part_names(Path(each).name)):
        with suppress(OSError, ValueError):
            if os.path.isfile(path) and os.path.samefile(source, path):
                raise Error(f"{flag} {printable(path, 1000)} would overwrite this command's input; name another file")
    with atomic_path(path) as draft:
        yield draft
