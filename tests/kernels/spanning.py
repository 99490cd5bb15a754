"""One attention layer that several sequences share, with any mask, beside the float64 reference."""

from typing import NamedTuple

import numpy as np

from tests.kernels.attending import HALF
from tests.reference import ops
from tests.support.bounds import assert_close
from vkbackend.graph.tensor import Role, Tensor
from vkbackend.kernels.attention import Attention, Rope, Sight, attention, write_inputs
from vkbackend.kernels.builder import Builder
from vkbackend.kernels.cache import CacheFormat, LayerCache, Pool, Segment
from vkbackend.kernels.linear import Projection
from vkbackend.kernels.step import UNUSED, StepLayout, StepView
from vkbackend.kernels.step_shape import StepShape

SLOTS, TOKENS, ROWS = 3, 384, 64


class Span(NamedTuple):
    slot: int
    position: int
    count: int
    two_way_end: int = 0
    """Zero where its tokens see no later one."""


class SharedLayer:
    """Its cache is f16. The sequences have their pages in a random order, or each a ring with `sliding`."""

    def __init__(self, rig, size, heads=4, kv_heads=2, *, sliding=0, sight=Sight.CAUSAL, in_order=0):
        """With `in_order`, it holds one sequence in segments of that many tokens, as an image encoder's does."""
        format = CacheFormat(kv_heads, size, ("f16", "f16"), sliding).for_batches(ROWS)
        pool = Pool.holding(SLOTS * TOKENS, 2048)
        layout = StepLayout(4, pool.pages, SLOTS + 1, SLOTS)
        self.rig, self._layout, self._state = rig, layout, Tensor.new(Role.SCRATCH, 1, layout.size, 1)
        self._step = StepView(memoryview(rig.bytes(self._state)), layout)
        cache = LayerCache.new(format, TOKENS, 2048, SLOTS)
        if in_order:
            cache.segments.extend(Segment.new(format, at, at + in_order) for at in range(0, TOKENS, in_order))
        elif not sliding:
            cache.add_pages(pool)
        for slot, pages in enumerate(rig.rng.permutation(pool.pages).reshape(SLOTS, -1)):
            self._step.table(slot)[: len(pages)] = pages
        self._layer = Attention(heads, cache, Rope(self._state), sight=sight)
        self.q = 1.5 * rig.normal(SLOTS, TOKENS, heads, size)
        self.k, self.v = rig.normal(2, SLOTS, TOKENS, kv_heads, size)

    def write(self, *ends):
        """Fills each sequence's cache up to its end, without attending."""
        for slot, end in enumerate(ends):
            for position in range(0, end, ROWS):
                g, inputs = self._begin([Span(slot, position, min(ROWS, end - position))], StepShape(ROWS, TOKENS))
                write_inputs(g, g.shape.groups[0], inputs, self._layer)
                self.rig.run(g)

    def check(self, *spans, rows=ROWS, **shape):
        """Each span is held to the bound alone, so that a short one can't hide. Returns the kernels' names."""
        g, inputs = self._begin(spans, StepShape(rows, TOKENS, **shape))
        y = attention(g, inputs, self._layer)
        self.rig.run(g)
        parts = np.split(self.rig.read(y), np.cumsum([span.count for span in spans]))
        for span, ours in zip(spans, parts[:-1], strict=True):
            assert_close(ours, self._expected(span).reshape(ours.shape), HALF)
        return {dispatch.label for dispatch in g.dispatches}

    def _begin(self, spans, shape):
        self._step.headers["count"], self._step.headers["first_row"], rows = 0, UNUSED, []
        for index, (slot, position, count, two_way_end) in enumerate(spans):
            place = {"position": position, "count": count, "first_row": sum(map(len, rows)), "two_way_end": two_way_end}
            self._step.set(index, **self._layout.slot_fields(slot), **place)
            parts = [part[slot, position : position + count].reshape(count, -1) for part in (self.q, self.k, self.v)]
            rows.append(np.hstack(parts))
        *columns, width = np.cumsum([0, *(part.shape[1] for part in parts)]).tolist()
        g = Builder(self.rig.target, self._state, shape)
        return g, Projection(self.rig.tensor(np.vstack(rows), g.temporary(shape.rows, width)), tuple(columns))

    def _expected(self, span):
        """Each token is given only the keys that it sees, and stands as their last."""
        window, rows = self._layer.cache.format.sliding or TOKENS, []
        for own in range(span.position, span.position + span.count):
            seen = slice(max(0, own + 1 - window), max(own + 1, span.two_way_end))
            q, k, v = self.q[span.slot, own : own + 1], self.k[span.slot, seen], self.v[span.slot, seen]
            rows.append(ops.attention(q, k, v, len(k) - 1, k.shape[-1] ** -0.5))
        return np.concatenate(rows)
