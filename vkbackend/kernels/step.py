"""The step buffer: all that changes between replays. Shaders get these fields' places from the build."""

from typing import Any

import numpy as np

from vkalloc import align_up

MAX_BANNED = 32
STEP_HEADER = np.dtype(
    [
        ("position", "<u4"),  # of the step's first token
        ("count", "<u4"),  # rows in use; the rest of a batch is padding
        ("token_mask", "<u4"),
        ("seed", "<u4"),
        ("temperature", "<f4"),
        ("top_k", "<u4"),
        ("top_p", "<f4"),
        ("min_p", "<f4"),
        ("penalty_window", "<u4"),
        ("repeat_penalty", "<f4"),
        ("presence_penalty", "<f4"),
        ("frequency_penalty", "<f4"),
        ("banned_count", "<u4"),
        ("banned", "<u4", MAX_BANNED),
    ]
)


def word_offsets() -> dict[str, int]:
    fields: Any = STEP_HEADER.fields
    return {name: field[1] // 4 for name, field in fields.items()} | {"tokens": STEP_HEADER.itemsize // 4}


def step_bytes(ring_tokens: int) -> int:
    return align_up(STEP_HEADER.itemsize + 4 * ring_tokens, 16)


class StepView:
    """A step in host memory: the header, then a ring of tokens indexed by position, whose size is a power of two."""

    def __init__(self, memory: memoryview, ring_tokens: int) -> None:
        self._header = np.frombuffer(memory, STEP_HEADER, 1)
        self._ring = np.frombuffer(memory, "<u4", ring_tokens, STEP_HEADER.itemsize)
        self._header[0] = np.zeros((), STEP_HEADER)
        self.set(token_mask=ring_tokens - 1)

    def set(self, **fields: Any) -> None:
        for name, value in fields.items():
            self._header[name] = value

    def set_tokens(self, position: int, tokens: Any) -> None:
        self._ring[np.arange(position, position + len(tokens)) % len(self._ring)] = tokens
