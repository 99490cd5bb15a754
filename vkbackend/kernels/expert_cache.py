"""Experts that live in host memory, behind a cache on the device. See shaders/moe/expert_cache.glsl."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vkbackend.graph.tensor import Tensor
from vkbackend.kernels.builder import Builder, make_pipeline
from vkbackend.kernels.router import Router
from vkbackend.kernels.rows import copy
from vkbackend.kernels.target import ceil_div
from vkbackend.kernels.weights import Matrix

_HITS, _FIRST_PLACE = 1, 4
_NOWHERE = 0xFFFFFFFF
# Enough workgroups to fill the bus, and few enough to leave the cores to the products beside them.
_FETCHING_GROUPS = 64
# A shorter dispatch would end long before the copy that was given to it.
_LEAST_SHARE = 0.04


class CachedMatrix(NamedTuple):
    """One of an expert's matrices, for all of a layer's experts."""

    host: Matrix
    cached: Matrix
    """It has a slot's rows for each slot, in one part."""
    gathered: Matrix
    """Room for all the experts, in parts like the host's. Every layer uses the same."""


class ExpertCache(NamedTuple):
    experts: int
    slots: int
    table: Tensor
    matrices: Sequence[CachedMatrix]
    """The last is the down projection."""

    @staticmethod
    def first_table(experts: int, slots: int) -> NDArray[np.uint32]:
        """Returns the table of a cache that holds the first experts."""
        places = [*range(slots), *[_NOWHERE] * (experts - slots)]
        return np.array([*[0] * _FIRST_PLACE, *places, *range(slots), *[0] * slots], np.uint32)

    @staticmethod
    def lookups(table: NDArray[np.uint32]) -> tuple[int, int]:
        """Returns the hits and the misses from a table's first four words."""
        return int(table[_HITS]), int(table[_HITS + 1])

    @property
    def slot_bytes(self) -> int:
        return sum(matrix.cached.parts[0].tensor.size for matrix in self.matrices) // self.slots


def fill_slots(g: Builder, cache: ExpertCache) -> None:
    """Copies the experts that `first_table` names."""
    for matrix in cache.matrices:
        target = matrix.cached.parts[0].tensor
        for part in matrix.host.parts:
            if (rows := min(part.rows.stop, target.rows) - part.rows.start) > 0:
                copy(g, part.tensor, target, rows * target.row_bytes, target_start=part.rows.start * target.row_bytes)


def place_chosen(
    g: Builder, cache: ExpertCache, choices: Tensor, used: int, router: Router, logits: Tensor | None, *, gathers: bool
) -> Tensor:
    """Returns the list of experts to fetch. Unless a step `gathers` them all, the choices then name their slots.

    With `logits`, it first routes the only token.
    """
    fetches = g.temporary(1 + min(choices.rows, cache.experts), 2)
    constants = {"EXPERTS": cache.experts, "USED": used, "SLOTS": cache.slots, "LISTS_HITS": gathers}
    constants |= router.constants() if logits else {}
    g.add(
        make_pipeline(g.target, "place_experts", g.target.threads(256), **constants, ROUTES=bool(logits)),
        (1,),
        {
            "logits": logits,
            "choices": choices,
            "table": cache.table,
            "fetches": fetches,
            "per_expert": router.per_expert,
        },
        {"count": choices.rows, "weight_scale": router.scale},
        bytes=cache.table.size + choices.size,
    )
    return fetches


def fetch_listed(g: Builder, cache: ExpertCache, fetches: Tensor, *, gathers: bool) -> None:
    """Most tokens miss nothing, and then pay only for the launch. So one dispatch serves all the matrices."""
    for matrices in [[each] for each in cache.matrices] if gathers else [cache.matrices]:
        _fetch(g, cache, matrices, fetches, range(fetches.rows - 1), gathers=gathers)


def gather_ahead(g: Builder, cache: ExpertCache, matrices: Sequence[CachedMatrix]) -> None:
    """Gathers all experts while the dispatches since the last call run, a share beside each of them."""
    beside, g.dispatches[g.overlapped :] = g.dispatches[g.overlapped :], []
    least = _LEAST_SHARE * sum(dispatch.load for dispatch in beside)
    loads = list(accumulate(dispatch.load * (dispatch.load >= least) for dispatch in beside))
    done = 0
    for dispatch, load in zip(beside, loads, strict=True):
        end, first = round(cache.experts * load / loads[-1]) if loads[-1] else cache.experts, len(g.dispatches)
        if end > done:
            for matrix in matrices:
                _fetch(g, cache, [matrix], cache.table, range(done, end), gathers=True, ahead=True)
            # The copies must start first, since a large grid keeps later dispatches off the cores until its end.
            g.dispatches[first], done = g.dispatches[first]._replace(after_barrier=True), end
        g.dispatches.append(dispatch)
    g.overlapped = len(g.dispatches)


def _fetch(
    g: Builder,
    cache: ExpertCache,
    matrices: Sequence[CachedMatrix],
    fetches: Tensor,
    entries: range,
    *,
    gathers: bool,
    ahead: bool = False,
) -> None:
    """It `gathers` only one matrix at a time."""
    threads = g.target.threads(256)
    pipeline = make_pipeline(g.target, "fetch_experts", threads, GATHERS=gathers, AHEAD=ahead)
    workers = len(entries) if gathers else min(len(entries), _FETCHING_GROUPS)
    largest = max(matrix.cached.parts[0].tensor.size for matrix in matrices) // cache.slots
    # No invocation loops for long, however large an expert is.
    shares = max(ceil_div(_FETCHING_GROUPS // (4 if ahead else 1), workers), ceil_div(largest, 16384 * threads))
    for part in range(max(len(matrix.host.parts) for matrix in matrices)):
        tensors, held, sizes = {"fetches": fetches}, [range(0)] * 3, [0] * 3
        present = [matrix for matrix in matrices if part < len(matrix.host.parts)]
        for index, matrix in enumerate(present):
            host, rows = matrix.host.parts[part], matrix.host.rows // cache.experts
            tensors |= {f"host{index}": host.tensor, f"cache{index}": matrix.cached.parts[0].tensor}
            held[index], sizes[index] = (
                range(host.rows.start // rows, host.rows.stop // rows),
                rows * host.tensor.row_bytes,
            )
        if ahead and (held[0].start >= entries.stop or held[0].stop <= entries.start):
            continue
        g.add(
            pipeline,
            (shares, workers, len(present)),
            tensors | {"gathered": present[0].gathered.parts[part].tensor if gathers else None},
            {
                "first_experts": tuple(each.start for each in held),
                "experts": tuple(map(len, held)),
                "words": tuple(size // 16 for size in sizes),
                "first_entry": entries.start,
                "entries": len(entries),
                "word_stride": shares * threads,
                "entry_stride": workers,
            },
            bytes=sum(min(len(entries), len(each)) * size for each, size in zip(held, sizes, strict=True)),
        )
