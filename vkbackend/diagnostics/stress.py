"""One real attention layer at every depth where a buffer could pass a limit, checked against known answers."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from vkalloc import format_size
from vkbackend.diagnostics.needles import Needles
from vkbackend.diagnostics.self_check import verified_target
from vkbackend.diagnostics.workbench import Workbench
from vkbackend.errors import Error, limits_as_errors
from vkbackend.formats.gguf.file import GGUFFile
from vkbackend.formats.progress import Progress
from vkbackend.graph.memory import DEFAULT_BLOCK_SIZE
from vkbackend.graph.program import Program
from vkbackend.graph.tensor import Role
from vkbackend.kernels.attention_route import window_keys
from vkbackend.kernels.cache import CacheFormat, Pool, is_quantized
from vkbackend.kernels.target import Target
from vkbackend.models.hyperparameters import Hyperparameters
from vkbackend.models.inventory import Inventory
from vkbackend.models.layers.blocks import head_size
from vkbackend.models.slots import ContextOptions
from vkbackend.settings import Settings

DEEPEST = 2_097_152
LINE_FROM = 16384
"""Shallower steps are too short to tell a cliff from noise."""
CLIFF = 0.25
_QWEN35_2B = 8, 2, 256
_MOST_SEGMENT_EDGES = 6
_SHORT_STEP_SECONDS, _RETRIES = 0.005, 3


@dataclass
class Point:
    """A step whose last token makes the context `depth` long."""

    depth: int
    tokens: int
    route: str
    splits: int
    error: float
    correct: bool
    seconds: float = 0.0


class Line(NamedTuple):
    """seconds = fixed + per_key × depth, and the furthest that a point lies from it, as a fraction."""

    fixed: float
    per_key: float
    deviation: float


def stress(settings: Settings, file: GGUFFile | None = None, progress: Progress | None = None) -> dict[str, Any]:
    cache_types = settings.cache_type_k, settings.cache_type_v
    target = verified_target(settings)
    if not settings.kv_scratch_size:  # a small budget should go to the cache
        window = min(target.tuning.scratch_mebibytes << 20, (target.limits.memory_budget or 0) // 4)
        target = replace(target, kv_scratch_bytes=max(window, 1))
    heads, kv_heads, size = _shape_of(file, cache_types, target) if file else _QWEN35_2B
    format = CacheFormat(kv_heads, size, cache_types)
    with limits_as_errors():
        needles = _lay_out(settings, target, heads, format)
        edges = boundaries(target, needles)
        with needles.bench as bench:
            points = _visit(needles, edges, progress)
            longest = bench.device.longest_submission
            largest_binding = bench.device.largest_binding
    lines = {name: _line_of(points, tokens) for name, tokens in (("decode", 1), ("prefill", needles.batch))}
    placement, cliff = bench.placement, any(line and line.deviation > CLIFF for line in lines.values())
    return {
        "settings": {
            "ctx_size": needles.capacity,
            "ubatch_size": needles.batch,
            "flash_attn": target.flash_attention,
            "cache_type_k": settings.cache_type_k,
            "cache_type_v": settings.cache_type_v,
            "kernels": target.tier.label,
            "runtime": settings.runtime,
            "device": target.capabilities.name,
        },
        "memory": {
            "kv_cache": placement.role_bytes[Role.CACHE],
            "total": placement.device_bytes,
            "largest_allocation": max(placement.block_sizes.values()),
            "largest_binding": largest_binding,
            "allocations": len(placement.block_sizes),
        },
        "boundaries": [{"depth": depth, "reason": reason} for depth, reason in edges.items()],
        "points": [asdict(point) for point in points],
        "routes": dict(Counter(point.route for point in points)),
        "lines": {name: line and line._asdict() for name, line in lines.items()},
        "longest_submission_ms": 1000 * longest,
        "cliff": cliff,
        "passed": not cliff and all(point.correct for point in points),
    }


def boundaries(target: Target, needles: Needles) -> dict[int, str]:
    """Our own edges, and the depths where a buffer that grew with the context would reach a limit."""
    format, limits = needles.layer.cache.format, target.limits
    growing = {
        "K": format.token_bytes[0],
        "V": format.token_bytes[1],
        "K and V together": format.bytes_per_token,
        "an F16 mask": 2 * needles.batch,
    }
    if any(map(is_quantized, format.types)):
        growing |= {
            "an F16 copy of K": format.half_token_bytes,
            "F16 copies of K and V": 2 * format.half_token_bytes,
        }
    found: dict[int, list[str]] = {}
    for what, token_bytes in growing.items():
        for name, limit in {
            limits.block_limit_name: limits.max_block,
            limits.binding_limit_name: limits.max_binding,
        }.items():
            found.setdefault(limit // token_bytes, []).append(f"{what} would reach {name}")
    segments = needles.layer.cache.segments[1:]
    for segment in segments[:: max(1, len(segments) // _MOST_SEGMENT_EDGES)]:
        found.setdefault(segment.start, []).append("a cache segment starts")
    found.setdefault(window_keys(target, format), []).append("a scratch window ends")
    return {depth: "; ".join(found[depth]) for depth in sorted(found) if 1 < depth <= needles.capacity}


def fit_line(points: list[Point]) -> Line | None:
    """Least squares on relative error, so that deep steps don't drown the shallow ones."""
    if len({point.depth.bit_length() for point in points}) < 3:
        return None
    depths, seconds = np.array([(point.depth, point.seconds) for point in points]).T
    per_key, fixed = np.polyfit(depths, seconds, 1, w=1 / seconds)
    line = np.maximum(fixed + per_key * depths, 1e-12)
    return Line(float(fixed), float(per_key), float(np.abs(seconds / line - 1).max()))


def _line_of(points: list[Point], tokens: int) -> Line | None:
    return fit_line([point for point in points if point.tokens == tokens and point.depth >= LINE_FROM])


def _shape_of(file: GGUFFile, cache_types: tuple[str, str], target: Target) -> tuple[int, int, int]:
    numbers = Hyperparameters(file.path, file.metadata)
    heads = numbers.count("attention.head_count")
    kv_heads = numbers.count("attention.head_count_kv", heads)
    numbers.require(heads % kv_heads == 0, f"{heads} heads over {kv_heads} KV heads")
    return (
        heads,
        kv_heads,
        head_size(Inventory(file.tensors, numbers, ContextOptions(1, cache_types, 1), target.limits)),
    )


def _lay_out(settings: Settings, target: Target, heads: int, format: CacheFormat) -> Needles:
    """Without a -c, as deep as the memory allows."""
    capacity, budget = settings.ctx_size or DEEPEST, target.limits.memory_budget or 0
    if capacity * format.bytes_per_token > budget and settings.ctx_size:
        capacity = budget // format.bytes_per_token + 1
    block_size = min(settings.block_size or DEFAULT_BLOCK_SIZE, target.limits.max_block)
    while True:
        pages = Pool.holding(capacity, format.segment_tokens(target.limits, block_size)).pages
        bench = Workbench(target, block_size, pages=pages)
        bench.scattered = True
        batch = min(settings.ubatch_size, capacity)
        needles = Needles(bench, bench.attention(heads, format.for_batches(batch), capacity), capacity, batch)
        spare = budget - bench.place(needles.largest_graphs()).device_bytes
        if spare >= 0 and capacity == (settings.ctx_size or capacity):
            return needles
        capacity = (capacity + min(spare, -1) // format.bytes_per_token) // 256 * 256
        if settings.ctx_size or capacity <= 0:
            way_out = f"the largest that fits is -c {capacity}" if capacity > 0 else "use a smaller -ub"
            raise Error(f"one layer of this context needs more than the {format_size(budget)} there is; {way_out}")


def _steps(needles: Needles, edges: dict[int, str]) -> Iterator[tuple[int, int]]:
    """(depth, tokens): just below, at and past each edge, across it, and on a ladder up to the capacity."""
    depths = {needles.capacity >> shift for shift in range(8)} | {
        (3 * needles.capacity) >> shift for shift in range(2, 8)
    }
    depths |= {edge + beyond for edge in edges for beyond in (-1, 0, 1, needles.batch // 2)}
    for depth in sorted(depths):
        yield from ((depth, tokens) for tokens in sorted({1, needles.batch}) if tokens <= depth <= needles.capacity)


def _visit(needles: Needles, edges: dict[int, str], progress: Progress | None) -> list[Point]:
    bench, steps, points = needles.bench, list(_steps(needles, edges)), []
    work = np.cumsum([depth * (tokens + 32) for depth, tokens in steps]).tolist()
    programs: list[Program] = []
    for (depth, tokens), done in zip(steps, work, strict=True):
        g, program, error = needles.ask(depth - tokens, tokens)
        route = "unfused" if "unfused" in g.routes else "scratch" if "scratch" in g.routes else "direct"
        points.append(Point(depth, tokens, route, g.kv_splits, min(error, 1e9), error <= needles.tolerance))
        programs.append(program)
        if progress:
            progress("Checking", done, work[-1])

    # Timing comes last and runs without a pause, deepest first, so that the GPU's clocks stay up.
    bench.set_step(steps[-1][0] - steps[-1][1], steps[-1][1])
    bench.warm_up(programs[-1])
    for index in reversed(range(len(points))):
        points[index].seconds = _seconds(bench, points[index], programs[index])
        if progress:
            progress("Timing", work[-1] - (work[index - 1] if index else 0), work[-1])
    # A busy host or a hot card slows a step once, and a cliff every time.
    for _ in range(_RETRIES):
        lines = {tokens: _line_of(points, tokens) for tokens in (1, needles.batch)}
        for point, program in zip(points, programs, strict=True):
            line = lines[point.tokens]
            if line and line.deviation > CLIFF and point.seconds > line.fixed + line.per_key * point.depth:
                point.seconds = min(point.seconds, _seconds(bench, point, program))
    return points


def _seconds(bench: Workbench, point: Point, program: Program) -> float:
    bench.set_step(point.depth - point.tokens, point.tokens)
    once = bench.seconds(program, 1)
    return bench.seconds(program, 5) if point.depth >= LINE_FROM and once < _SHORT_STEP_SECONDS else once
