"""One layer's attention: write the cache, attend to it a range of keys at a time, merge. See shaders/attention.glsl."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from vkalloc import align_up
from vkbackend.graph.tensor import Tensor
from vkbackend.kernels.attention_route import WINDOW_MULTIPLE, Route, choose_route, choose_splits
from vkbackend.kernels.builder import MATVEC_ROWS, Builder, make_pipeline
from vkbackend.kernels.cache import LayerCache, Segment, expand, is_quantized
from vkbackend.kernels.product import Projection
from vkbackend.kernels.rows import Norm
from vkbackend.kernels.target import ceil_div, floor_power_of_two


class Rope(NamedTuple):
    turns: Tensor
    """For each pair, its angle per position as a 64-bit fraction of a turn."""
    pairs: int
    halves: bool
    """Whether dimension j pairs with j + `pairs` instead of with its neighbour."""
    magnitude: float = 1.0


class Attention(NamedTuple):
    heads: int
    cache: LayerCache
    rope: Rope
    head_norms: tuple[Norm, Norm] | None = None
    """Of each query head and each key head."""
    gated: bool = False
    """Whether each query head is followed by a gate of its size."""
    scale: float | None = None
    """Of the scores; by default 1 / √(head size)."""
    value_norm: bool = False
    only_queries: bool = False
    """Whether the cache is an earlier layer's, which has written it."""

    @property
    def group_heads(self) -> int:
        return self.heads // self.cache.format.kv_heads


def attention(g: Builder, qkv: Projection, layer: Attention) -> Tensor:
    route = choose_route(g.target, layer.cache.format, layer.group_heads, qkv.tensor.rows)
    splits = choose_splits(
        g.target, route, qkv.tensor.rows, min(g.shape.depth, layer.cache.format.ring or g.shape.depth)
    )
    queries = write_inputs(g, qkv, layer)
    partials = _attend(g, queries, layer, route, splits)
    g.kv_splits = splits
    taken = {"direct": not route.window, "scratch": route.window, "split": splits > 1, "unfused": len(route.passes) > 1}
    g.routes.update(name for name, was_taken in taken.items() if was_taken)
    return _merge(g, partials, qkv, layer, route, splits)


def write_inputs(g: Builder, qkv: Projection, layer: Attention) -> Tensor:
    """Puts the step's keys and values in the cache, and returns its queries."""
    route = choose_route(g.target, layer.cache.format, layer.group_heads, qkv.tensor.rows)
    format, rope, norms, tokens = layer.cache.format, layer.rope, layer.head_norms, qkv.tensor.rows
    queries = g.temporary(format.kv_heads * route.query_rows, format.head_size, 2 if route.on_matrix_cores else 4)
    threads, octets = g.target.threads(128), format.head_size // 8
    pipeline = make_pipeline(
        g.target,
        "attention_inputs",
        threads,
        **format.constants(),
        GROUP_HEADS=layer.group_heads,
        ROPE_PAIRS=rope.pairs,
        ROPE_HALVES=rope.halves,
        HEAD_NORM=bool(norms),
        HALF_QUERIES=route.on_matrix_cores,
        K_ROTATION=format.rotations[0],
        V_ROTATION=format.rotations[1],
        RING=format.ring,
        VALUE_NORM=layer.value_norm,
        ONLY_QUERIES=layer.only_queries,
    )
    tensors = {"projected": qkv.tensor, "turns": rope.turns, "queries": queries}
    if norms:
        tensors |= {"query_norm": norms[0].weight, "key_norm": norms[1].weight}
    parameters = {
        "stride": qkv.tensor.width // 8,
        "columns": tuple(column // 8 for column in qkv.columns),
        "query_stride": octets * (2 if layer.gated else 1),
        "query_rows": route.query_rows,
        "query_scale": math.log2(math.e) * (layer.scale or format.head_size**-0.5),
        "rope_magnitude": rope.magnitude,
        "epsilon": norms[0].epsilon if norms else 0.0,
    }
    segments, written = layer.cache.segments, g.shape.written
    if layer.only_queries:
        segments = segments[:1]
    elif not format.ring:
        segments = segments[written.start // segments[0].end : ceil_div(written.stop, segments[0].end)]
    heads = layer.heads + (0 if layer.only_queries else 2 * format.kv_heads)
    for segment in segments:
        g.add(
            pipeline,
            (ceil_div(heads, threads // octets), tokens),
            tensors | {"keys": segment.keys, "values": segment.values},
            parameters | {"segment_start": segment.start, "segment_tokens": segment.keys.rows},
            bytes=qkv.tensor.size + queries.size,
        )
    return queries


def _attend(g: Builder, queries: Tensor, layer: Attention, route: Route, splits: int) -> dict[str, Tensor]:
    format, rows = layer.cache.format, route.most_splits * queries.rows
    partials = {"partial_values": g.temporary(rows, format.head_size), "partial_sums": g.temporary(rows, 2)}
    tensors = partials | {"queries": queries}
    if len(route.passes) > 1:
        tensors |= {"scores": g.temporary(queries.rows, route.split_keys), "fades": g.temporary(queries.rows, 1)}
    token_bytes = (format.expanded if route.window else format).bytes_per_token
    for source, keys in _ranges(g, layer.cache, route, route.split_keys * splits):
        parameters = {"first_key": keys.start, "end_key": keys.stop, "segment_start": source.start}
        for pipeline in route.passes:
            g.add(
                pipeline,
                (route.row_tiles, format.kv_heads, splits),
                tensors | {"keys": source.keys, "values": source.values},
                parameters | {"query_rows": route.query_rows, "splits": splits},
                bytes=len(keys) * token_bytes // len(route.passes),
                flops=4 * len(keys) * g.shape.rows * layer.heads * format.head_size // len(route.passes),
            )
    return partials


def _ranges(g: Builder, cache: LayerCache, route: Route, most_keys: int) -> Iterator[tuple[Segment, range]]:
    """Each range of keys and where to read it. A window is expanded just before its ranges are given."""
    window_keys = min(route.window, align_up(cache.segments[0].end, WINDOW_MULTIPLE))
    window = [
        g.temporary(window_keys, cache.format.token_bytes("f16"), 1) if route.window and is_quantized(kind) else None
        for kind in cache.format.types
    ]
    for segment in cache.segments:
        if segment.start >= g.shape.depth:
            break
        in_use = range(segment.start, min(segment.end, g.shape.depth))
        for keys in _pieces(in_use, window_keys or len(in_use)):
            source = expand(g, cache.format, segment, keys, window) if route.window else segment
            yield from ((source, piece) for piece in _pieces(keys, most_keys))


def _pieces(keys: range, size: int) -> Iterator[range]:
    return (keys[first : first + size] for first in range(0, len(keys), size))


def _merge(
    g: Builder, partials: dict[str, Tensor], qkv: Projection, layer: Attention, route: Route, splits: int
) -> Tensor:
    format, tokens = layer.cache.format, qkv.tensor.rows
    y, threads = g.operand(tokens, layer.heads * format.head_size), g.target.threads(128)
    lanes = min(threads // 8, floor_power_of_two(route.most_splits // 2)) if tokens <= MATVEC_ROWS else 1
    g.add(
        make_pipeline(
            g.target,
            "attention_merge",
            threads,
            HEAD_SIZE=format.head_size,
            KV_HEADS=format.kv_heads,
            GROUP_HEADS=layer.group_heads,
            SPLIT_LANES=lanes,
            V_ROTATION=format.rotations[1],
            GATE=layer.gated,
            HALF_OUTPUT=y.item_bytes == 2,
        ),
        (ceil_div(tokens * layer.heads * ceil_div(format.head_size, 64) * 8 * lanes, threads),),
        partials | {"projected": qkv.tensor, "y": y},
        {
            "tokens": tokens,
            "query_rows": route.query_rows,
            "splits": splits,
            "gate_stride": qkv.tensor.width // 8,
            "gate_column": (qkv.columns[0] + format.head_size) // 8,
        },
        bytes=4 * splits * y.rows * y.width + y.size,
    )
    return y
