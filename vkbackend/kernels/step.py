"""The step buffer: all that changes between replays. Shaders get these fields' places from the build."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from vkalloc import align_up

MAX_BANNED = 32
STEP_HEADER = np.dtype(
    [
        ("position", "<u4"),  # of the lane's first token
        ("count", "<u4"),  # its rows in use; the rest are padding
        ("slot", "<u4"),  # whose cache and recurrent state it uses
        ("ring_start", "<u4"),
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
        ("masked", "<u4"),
        ("reports_logits", "<u4"),
        ("banned_count", "<u4"),
        ("banned", "<u4", MAX_BANNED),
    ]
)


def word_offsets() -> dict[str, int]:
    fields: Any = STEP_HEADER.fields
    return {name: field[1] // 4 for name, field in fields.items()} | {"words": STEP_HEADER.itemsize // 4}


def step_bytes(ring_tokens: int, lanes: int = 1) -> int:
    return align_up(lanes * (STEP_HEADER.itemsize + 4 * ring_tokens), 16)


class StepView:
    """A step in host memory: each lane's header, then each lane's ring of tokens by position, a power of two long."""

    def __init__(self, memory: memoryview, ring_tokens: int, lanes: int = 1) -> None:
        self.headers = np.frombuffer(memory, STEP_HEADER, lanes)
        self._rings = np.frombuffer(memory, "<u4", lanes * ring_tokens, self.headers.nbytes).reshape(lanes, -1)
        self.headers[:] = np.zeros((), STEP_HEADER)
        self.headers["ring_start"] = self.headers.nbytes // 4 + ring_tokens * np.arange(lanes)
        self.headers["token_mask"] = ring_tokens - 1

    def set(self, lane: int = 0, **fields: Any) -> None:
        header = self.headers[lane]
        for name, value in fields.items():
            header[name] = value

    def set_tokens(self, position: int, tokens: Sequence[int], lane: int = 0) -> None:
        ring = self._rings[lane]
        start = position % len(ring)
        before_wrap = min(len(tokens), len(ring) - start)
        ring[start : start + before_wrap] = tokens[:before_wrap]
        ring[: len(tokens) - before_wrap] = tokens[before_wrap:]
