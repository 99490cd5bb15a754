"""One kernel over one grid, and the scratch that a list of them needs."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from vkalloc import Layout, Lifetime, Limits, plan_lifetimes
from vkbackend.device.runtime import Pipeline
from vkbackend.graph.tensor import Buffer, Role, Tensor

Grid = tuple[int, int, int]


class Dispatch(NamedTuple):
    pipeline: Pipeline
    tensors: Sequence[Tensor]
    """By binding slot. The shader says which it writes."""
    parameters: Mapping[str, Any]
    groups: Grid
    label: str
    bytes: int
    flops: int
    load: float
    """Its estimated time, as a share of the longest that a submission should take."""
    positions: range | None = None
    """Of the keys that its bytes and operations are counted for. A step may reach only some."""
    after_barrier: bool = False
    """Whether it waits for the dispatches before it even where it needn't."""
    starts_tail: bool = False
    """Whether it and all later dispatches can be submitted apart, once the host has given them their inputs."""


def place_temporaries(dispatches: Sequence[Dispatch], limits: Limits) -> tuple[list[Buffer], Layout]:
    spans: dict[Buffer, list[int]] = {}
    for index, dispatch in enumerate(dispatches):
        for tensor in dispatch.tensors:
            if tensor.buffer.role is Role.TEMPORARY:
                spans.setdefault(tensor.buffer, [index, index])[1] = index
    return list(spans), plan_lifetimes([Lifetime(buffer.size, *span) for buffer, span in spans.items()], limits)
