"""The failures that a user can expect. Each message is one line: the cause, then the way out."""

from collections.abc import Iterator
from contextlib import contextmanager

from vkalloc import LimitError
from vkbackend.messages import printable

_LONGEST_END = 750


class Error(Exception):
    """An expected failure: bad input, a job that doesn't fit, or a device that can't serve it."""

    def __str__(self) -> str:
        """One safe line, whatever a file or a flag put into it. The way out is at the end, so the middle is cut."""
        text = super().__str__()
        text = printable(text, len(text))
        return text if len(text) <= 2 * _LONGEST_END else f"{text[:_LONGEST_END]}...{text[-_LONGEST_END:]}"


class SettingError(Error):
    """A setting whose value is wrong whatever the model and device."""


class OutOfDeviceMemory(Error):
    """The driver refused an allocation."""


class DeviceLost(Error):
    """The driver reset the GPU. The model must be loaded again."""


@contextmanager
def limits_as_errors() -> Iterator[None]:
    """The allocator and the gate know nothing of flags, so their refusals gain a way out here."""
    try:
        yield
    except LimitError as error:
        raise Error(f"{error}; raise --limits if it is set, or use a smaller model") from None
