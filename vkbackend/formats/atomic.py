"""Writing a file so that it is either complete or untouched."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from vkbackend.errors import Error
from vkbackend.messages import printable, reason


@contextmanager
def atomic_path(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields an empty file beside `path` to write, which becomes `path` if the block succeeds and is removed if not.

    The file is created on entry, so a destination that can't be written fails before any long work.
    """
    shown = printable(path, limit=1000)
    try:
        if os.path.isdir(path):
            raise Error(f"can't write {shown}: it is a folder; name a file")
        if os.path.exists(path) and not os.path.isfile(path):
            yield Path(path)  # a device or pipe, such as /dev/stdout, which a rename would destroy
            return
        target = Path(os.path.realpath(path))  # a symbolic link stays one
        temporary = target.with_name(f".{target.name[:40]}.{os.urandom(6).hex()}.tmp")
        try:
            temporary.touch(exist_ok=False)
            if target.exists():
                if not os.access(target, os.W_OK):  # a rename would ignore that
                    raise Error(f"can't write {shown}: it is read-only; name another file, or delete that one")
                with suppress(OSError):  # some file systems have no modes
                    shutil.copymode(target, temporary)
            yield temporary
            with temporary.open("rb+") as written:
                os.fsync(written.fileno())
            os.replace(temporary, target)
        finally:
            with suppress(OSError):
                temporary.unlink()
    except OSError as error:
        raise Error(
            f"can't write {shown}: {reason(error)}; check that its folder exists, is writable and has space"
        ) from None
