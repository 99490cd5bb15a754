"""The failures that a user can expect. Each message is one line: the cause, then the way out."""


class Error(Exception):
    """An expected failure: bad input, a job that doesn't fit, or a device that can't serve it."""


class SettingError(Error):
    """A setting whose value is wrong whatever the model and device."""


class OutOfDeviceMemory(Error):
    """The driver refused an allocation."""


class DeviceLost(Error):
    """The driver reset the GPU. The model must be loaded again."""
