"""A model's `tokenizer.ggml.*` metadata, checked, since it comes from an untrusted file."""

from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from vkbackend.errors import Error

_T = TypeVar("_T")


class TokenKind(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


class Vocabulary:
    """Keys are given without their `tokenizer.ggml.` prefix."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self._metadata = metadata
        self.tokens = list(self.strings("tokens"))
        self.ids = dict(zip(self.tokens, range(len(self.tokens)), strict=True))
        self.kinds = self.numbers("token_type", TokenKind.NORMAL)

    def setting(self, key: str, default: _T) -> _T:
        value = self._get(key, default)
        if type(value) is not type(default):
            raise _damaged(key, f"is not of type {type(default).__name__}")
        return value

    def token_id(self, role: str, default: int | None = None) -> int | None:
        key = f"{role}_token_id"
        if self._get(key) is None:
            return default if default is not None and default < len(self.tokens) else None
        index = self.setting(key, 0)
        # Some converters write -1, or its unsigned form, for a token that the model lacks.
        return index if 0 <= index < len(self.tokens) else None

    def strings(self, key: str) -> Sequence[str]:
        value = self._get(key)
        if not isinstance(value, Sequence) or isinstance(value, str) or (value and not isinstance(value[0], str)):
            raise _damaged(key, "is missing or not a list of strings")
        return value

    def numbers(self, key: str, default: float) -> NDArray[Any]:
        """One for each token, and whole numbers if `default` is one."""
        value = self._get(key)
        if value is None:
            return np.full(len(self.tokens), default)
        if isinstance(value, list) and all(isinstance(item, int | float) for item in value):
            value = np.array(value)
        if not isinstance(value, np.ndarray) or value.shape != (len(self.tokens),):
            raise _damaged(key, "doesn't hold one number for each token")
        if isinstance(default, int) and value.dtype.kind not in "iu":
            raise _damaged(key, "doesn't hold whole numbers")
        if value.dtype.kind not in "iuf" or np.isnan(value).any():
            raise _damaged(key, "holds something that is not a number")
        return value.astype(np.result_type(value, np.int8))

    def _get(self, key: str, default: object = None) -> Any:
        return self._metadata.get(f"tokenizer.ggml.{key}", default)


def _damaged(key: str, fault: str) -> Error:
    return Error(f"the model's tokenizer.ggml.{key} {fault}; check --override-kv, or download the model again")
