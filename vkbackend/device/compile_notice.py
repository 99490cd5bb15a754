"""A word on why nothing seems to happen: a driver with a cold cache can compile for half a minute."""

import logging

from vkbackend.messages import NOTICE

_log = logging.getLogger("vkbackend")
_PATIENCE_SECONDS = 3.0


class CompileNotice:
    def __init__(self, device_name: str) -> None:
        self._device_name = device_name
        self._seconds, self._given = 0.0, False

    def waited(self, seconds: float) -> None:
        self._seconds += seconds
        if self._seconds >= _PATIENCE_SECONDS and not self._given:
            self._given = True
            _log.log(NOTICE, "Compiling kernels for %s; later runs start sooner", self._device_name)
