"""A model's numbers, read from its metadata and checked."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vkbackend.errors import Error
from vkbackend.formats.messages import printable


class Hyperparameters:
    """Keys are given without the architecture's prefix."""

    def __init__(self, path: Path, metadata: Mapping[str, Any]) -> None:
        self.path, self.metadata = path, metadata
        self.architecture = str(metadata.get("general.architecture", "unnamed"))

    def get(self, key: str, default: Any = None) -> Any:
        return self.metadata.get(f"{self.architecture}.{key}", default)

    def count(self, key: str, default: int | None = None, *, least: int = 1, most: int = 2**31 - 1) -> int:
        value = self.get(key, default)
        if type(value) is not int or not least <= value <= most:
            raise self._wrong(key, value, f"a whole number from {least} to {most:,}", "int")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not (math.isfinite(value) and 0 < value < 1e38):
            raise self._wrong(key, value, "a number above zero", "float")
        return float(value)

    def error(self, what: str) -> Error:
        return Error(f"{printable(self.path, limit=1000)} {what}")

    def require(self, condition: bool, what: str) -> None:
        if not condition:
            raise self.error(f"has {what}, which is not supported; use another model")

    def _wrong(self, key: str, value: Any, expected: str, override_type: str) -> Error:
        name = f"{self.architecture}.{key}"
        found = f"lacks {name}" if value is None else f"has {name} = {printable(value, 40)}"
        return self.error(f"{found}; it must be {expected}: set it with --override-kv {name}={override_type}:VALUE")
