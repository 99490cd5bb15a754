"""The shapes that tuning choices are measured on."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from vkbackend.diagnostics.workbench import Workbench
from vkbackend.graph.dispatch import Dispatch
from vkbackend.graph.tensor import Tensor
from vkbackend.kernels.attention import Attention, attention
from vkbackend.kernels.builder import Builder
from vkbackend.kernels.cache import KVARN, CacheFormat
from vkbackend.kernels.delta import delta_net
from vkbackend.kernels.linear import Projection, project, swiglu
from vkbackend.kernels.rows import Norm
from vkbackend.kernels.step_shape import StepShape
from vkbackend.kernels.target import floor_power_of_two
from vkbackend.kernels.tuning import Tuning
from vkbackend.kernels.weights import Matrix

MOST_SCRATCH = 320 << 20
"""Covers every case with any choice."""

_VERIFIED_ROWS = 3


class Case(NamedTuple):
    family: str
    """The first word of the choices that it measures."""
    rows: int
    position: int
    build: Callable[[Builder], object]
    repeats: int = 1

    def dispatches(self, bench: Workbench, tuning: Tuning) -> list[Dispatch]:
        shape = StepShape.covering(self.position, self.rows)
        shape = shape._replace(draft_rows=self.rows if self.rows == _VERIFIED_ROWS else 0)
        g = bench.builder(shape, replace(bench.target, tuning=tuning))
        for _ in range(self.repeats):
            self.build(g)
        return g.dispatches


def typical_cases(bench: Workbench) -> Iterator[Case]:
    """A small device gets small shapes, which are what it will run, and a minute is then enough."""
    device = bench.target.capabilities
    width = 256 if device.kind == "cpu" else 4096 if device.cores >= 24 else 2048
    batch, depth = max(64, width // 8), 8 * width
    norm = Norm(bench.noise(1, 4 * width), 1e-5)
    x = bench.noise(batch, 4 * width)

    for scale in (width, width // 2):
        for rows, columns, kind in (
            (3 * scale // 2, scale, "Q4_K"),
            (scale, 3 * scale, "Q6_K"),
            (3 * scale, scale, ""),
        ):
            columns = max(columns // 256, 1) * 256
            # Several copies, as a model's weights never stay in the cache from one use to the next.
            copies = [bench.matrix(rows, columns, kind or "Q4_K") for _ in range(6)]
            multiply = partial(_multiply, x, copies, norm, not kind)
            yield from (Case("matvec", 1, 0, multiply, 4), Case("matmul", batch, 0, multiply))
            if scale == width:
                yield from (Case("handful", tokens, 0, multiply, 2) for tokens in (2, 4, 8))

    for heads, kv_heads, size, kind in ((32, 8, 128, "f16"), (8, 2, 256, "q8_0"), (24, 4, 256, KVARN)):
        format = CacheFormat(kv_heads, size, (kind, kind)).for_batches(2 * batch)
        capacity = min(depth, floor_power_of_two(format.segment_tokens(bench.target.limits, 1 << 30)))
        attend = _attending(bench, bench.attention(heads, format, capacity), 2 * batch)
        yield from (
            Case("decode", rows, capacity // part - 8, attend, 8) for rows in (1, _VERIFIED_ROWS) for part in (1, 4, 32)
        )
        if kind != KVARN:
            yield from (Case("prefill", batch, position, attend) for position in (0, capacity - batch))
        if kind != "f16":
            yield from (Case("scratch", 2 * batch >> shift, capacity - 2 * batch, attend) for shift in range(4))

    layer, inputs = bench.delta_net(width // 256, width // 256, _VERIFIED_ROWS), bench.noise(batch, 2 * width + 128)
    columns_at = (0, 3 * width // 2, 2 * width, 2 * width + 64)

    def recur(g: Builder) -> None:
        delta_net(g, Projection(inputs.slice(0, g.shape.rows), columns_at), layer)

    yield from (Case("delta_step", rows, 0, recur, 8) for rows in (1, _VERIFIED_ROWS))
    yield Case("delta_scan", batch, 0, recur, 8)


def _attending(bench: Workbench, layer: Attention, rows: int) -> Callable[[Builder], object]:
    queries, keys = (count * layer.cache.format.head_size for count in (layer.heads, layer.cache.format.kv_heads))
    qkv = bench.noise(rows, queries + 2 * keys)
    return lambda g: attention(g, Projection(qkv.slice(0, g.shape.rows), (0, queries, queries + keys)), layer)


def _multiply(x: Tensor, matrices: list[Matrix], norm: Norm, gated: bool, g: Builder) -> None:
    inputs = x._replace(rows=g.shape.rows, width=matrices[0].width)
    for first, second in zip(matrices[::2], matrices[1::2], strict=True):
        if gated:
            swiglu(g, inputs, first, second, norm=norm)
        else:
            project(g, inputs, first, norm=norm)
            project(g, inputs, second, norm=norm)
