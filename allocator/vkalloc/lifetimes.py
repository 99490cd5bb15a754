"""Share memory between temporaries that are never in use at the same time."""

from bisect import insort
from collections.abc import Sequence
from typing import NamedTuple

from vkalloc.limits import Limits
from vkalloc.sizes import align_up


class Lifetime(NamedTuple):
    """`size` bytes in use from step `first` to step `last`, both included."""

    size: int
    first: int
    last: int


class Layout(NamedTuple):
    """Each request's (arena, offset), in the order of the requests, and the bytes that each arena needs."""

    places: list[tuple[int, int]]
    arena_sizes: list[int]


class _Tenant(NamedTuple):
    arena: int
    offset: int
    padded_end: int
    last: int


def plan_lifetimes(requests: Sequence[Lifetime], limits: Limits) -> Layout:
    """Sweep in order of first use, giving each request the lowest place that is free.

    A place depends only on the requests alive at that step, never on earlier ones. So a pattern, such as a layer,
    gets the same places whenever it starts with the same ranges alive.
    """
    alignment, capacity = limits.alignment, limits.max_block
    limits.check_binding(max((request.size for request in requests), default=0), "a temporary")
    layout = Layout([(0, 0)] * len(requests), [])
    alive: list[_Tenant] = []
    for index in sorted(range(len(requests)), key=lambda i: requests[i].first):
        size, first, last = requests[index]
        if size < 1 or last < first:
            raise ValueError(f"{requests[index]} is empty")
        alive = [tenant for tenant in alive if tenant.last >= first]
        arena, offset = layout.places[index] = _lowest_place(alive, size, capacity)
        insort(alive, _Tenant(arena, offset, align_up(offset + size, alignment), last))
        if arena == len(layout.arena_sizes):
            layout.arena_sizes.append(0)
        layout.arena_sizes[arena] = max(layout.arena_sizes[arena], offset + size)
    return layout


def _lowest_place(alive: list[_Tenant], size: int, capacity: int) -> tuple[int, int]:
    """`alive` is sorted by place, and `size` fits an empty arena."""
    arena = offset = 0
    for tenant in alive:
        if tenant.arena < arena:
            continue
        if (arena, offset + size) <= (tenant.arena, tenant.offset):
            break
        offset = tenant.padded_end
        if offset + size > capacity:
            arena, offset = arena + 1, 0
    return arena, offset
