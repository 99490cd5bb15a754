"""The failures that a user can expect. Each message is one line: the cause, then the way out."""

from collections.abc import Iterator
from contextlib import contextmanager

from vkalloc import LimitError


class Error(Exception):
    """An expected failure: bad input, a job that doesn't fit, or a device that can't serve it."""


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
