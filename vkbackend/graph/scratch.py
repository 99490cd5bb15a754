"""The scratch that several programs can share, since only one runs at a time."""

from collections.abc import Iterable, Sequence
from itertools import zip_longest

from vkalloc import Limits
from vkbackend.graph.dispatch import Dispatch, place_temporaries


def scratch_for(programs: Iterable[Sequence[Dispatch]], limits: Limits, least: int) -> tuple[list[int], int]:
    """The size of each arena, the first at least `least`, and the size of the largest temporary."""
    sizes, largest = [least], 0
    for dispatches in programs:
        temporaries, layout = place_temporaries(dispatches, limits)
        largest = max([largest, *(buffer.size for buffer in temporaries)])
        sizes = [max(pair) for pair in zip_longest(sizes, layout.arena_sizes, fillvalue=0)]
    return sizes, largest
