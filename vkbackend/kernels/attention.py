"""One layer's attention: write the cache, attend to it a range of keys at a time, merge. See shaders/attention."""

import math
from collections.abc import Iterator, Sequence
from enum import Enum
from typing import Any, NamedTuple

from vkalloc import align_up
from vkbackend.device.runtime import Pipeline
from vkbackend.graph.tensor import Tensor
from vkbackend.kernels.attention_route import WINDOW_MULTIPLE, Route, brief_route, choose_route, choose_splits
from vkbackend.kernels.builder import Builder, make_pipeline, specialized, suits
from vkbackend.kernels.cache import RECORD_TOKENS, LayerCache, Segment, balance_tiles, expand, is_quantized
from vkbackend.kernels.heads import Heads
from vkbackend.kernels.linear import Projection
from vkbackend.kernels.rows import Norm
from vkbackend.kernels.step_shape import BRIEF, SpanGroup, StepShape
from vkbackend.kernels.target import DECODE_ROWS, ceil_div, floor_power_of_two, halvings

SHORT_ROWS = 4
"""Up to this many rows, a step with a short cache takes another kernel than one with a long cache."""
_SHORT_VALUES_PER_CORE = 131072
_SHORT_LATENTS = 256
_SHORT_REGISTERS = 64


class Rope(NamedTuple):
    turns: Tensor | None = None
    """For each pair, its angle per position as a 64-bit fraction of a turn. With a `cell`, each one's axis follows."""
    pairs: int = 0
    halves: bool = False
    """Whether dimension j pairs with j + `pairs` instead of with its neighbour."""
    magnitude: float = 1.0
    temperature: float = 0.0
    temperature_span: int = 0
    """Queries are scaled by 1 + temperature × ln(1 + ⌊position / span⌋)."""
    cell: int = 0
    """If pairs turn with an image's rows and columns, the side of the cells that its tokens come in."""

    def constants(self, shape: StepShape) -> dict[str, int]:
        for_images = {"SHIFTED": self.cell > 0, "CELL": self.cell * shape.image}
        return {name: value for name, value in for_images.items() if value} | {
            "ROPE_PAIRS": self.pairs,
            "ROPE_HALVES": self.halves,
            "TEMPERATURE_SPAN": self.temperature_span,
        }


class Sight(Enum):
    """Which tokens see the keys that follow their own."""

    CAUSAL = "none"
    IMAGES = "an image's, within that image"
    TWO_WAY = "all"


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
    sinks: Tensor | None = None
    """Each head's extra score, in base 2, which has no value. They exclude head norms."""
    sight: Sight = Sight.CAUSAL
    padding: int = 0
    """Zeros at the end of each head, which norms don't count and the result leaves out."""

    @property
    def group_heads(self) -> int:
        return self.heads // self.cache.format.kv_heads

    def input_constants(self, shape: StepShape) -> dict[str, int]:
        """For the kernels that turn projected heads into queries, keys and values."""
        return {
            **self.rope.constants(shape),
            **({"PADDING": self.padding} if self.padding else {}),
            "GROUP_HEADS": self.group_heads,
            "HEAD_NORM": bool(self.head_norms),
            "RING": self.cache.format.ring,
            "VALUE_NORM": self.value_norm,
            "ONLY_QUERIES": self.only_queries,
        }


class Latents(NamedTuple):
    """Latent attention's inputs, which come from three products."""

    rotary: Heads
    """Of the queries."""
    absorbed: Heads
    """The rest of each query, as a latent."""
    key: Heads
    """The latent before its norm, and then the rotary part."""
    norm: Norm


class _Reading(NamedTuple):
    """A range of a segment's keys, counted from its start, and what reads them."""

    segment: Segment
    keys: range
    passes: Sequence[Pipeline]
    token_bytes: int
    window: Sequence[Tensor | None] = (None, None)
    """Where the keys, and the values, have been expanded to."""


def attention(g: Builder, qkv: Projection | Latents, layer: Attention, groups: Sequence[SpanGroup] = ()) -> Tensor:
    """By default for all the step's groups of spans."""
    format = layer.cache.format
    projected = qkv if isinstance(qkv, Projection) else Projection(qkv.rotary.tensor, (0,))
    y = g.operand(projected.tensor.rows, layer.heads * (format.head_size - layer.padding))
    depth = min(g.shape.depth, format.ring) if format.sliding else g.shape.depth
    for group in groups or g.shape.groups:
        if pipeline := _for_a_short_cache(g, group, layer, y):
            segment = layer.cache.segments[0]
            tensors, parameters = _projected(group, qkv, layer)
            tensors |= {"keys": segment.keys, "values": segment.values, "y": y}
            tensors |= {"query_norm": layer.sinks} if layer.sinks else {}
            keys, per_key = min(depth, segment.tokens), group.rows * layer.heads * format.head_size
            moved, parameters = group.spans * keys * format.bytes_per_token, parameters | segment.parameters()
            grid = layer.heads, group.rows
            g.add(pipeline, grid, tensors, parameters, bytes=moved, flops=4 * keys * per_key, positions=range(keys))
            g.routes.add("direct")
            continue
        route, splits, least_keys = _route_and_splits(g, group, layer, depth)
        if pipeline := _with_its_inputs(g, group, layer, route):
            route, (tensors, parameters) = route._replace(passes=(pipeline,)), _projected(group, qkv, layer)
            tensors["queries"] = projected.tensor
        else:
            tensors, parameters = {"queries": write_inputs(g, group, qkv, layer)}, {}
        if finishes := splits == 1 and _can_finish(g, group, layer, route):
            route = route._replace(passes=(specialized(route.passes[0], FINISHES=True),))
        partials = _attend(g, group, tensors | {"y": y}, parameters, layer, route, splits, least_keys)
        if not finishes:
            _merge(g, group, partials | {"y": y}, projected, layer, route, splits)
        g.kv_splits = splits
        taken = {
            "direct": not route.window,
            "scratch": route.window,
            "split": splits > 1,
            "unfused": len(route.passes) > 1,
        }
        g.routes.update(name for name, was_taken in taken.items() if was_taken)
    return y


def _route_and_splits(g: Builder, group: SpanGroup, layer: Attention, depth: int) -> tuple[Route, int, int]:
    """The last is the fewest keys of a split."""
    route = choose_route(g.target, layer.cache.format, layer.group_heads, group)
    if layer.cache.in_order:  # it is read as a window is
        route = route._replace(passes=tuple(specialized(each, EXPANDED=0b11) for each in route.passes))
    if layer.sight is Sight.TWO_WAY or (layer.sight is Sight.IMAGES and g.shape.image):
        route = route._replace(passes=tuple(specialized(each, TWO_WAY=True) for each in route.passes))
    elif g.shape.depth <= BRIEF and (brief := brief_route(g.target, route, group)):
        return brief, 1, BRIEF
    return route, *choose_splits(g.target, route, group, depth)


def _with_its_inputs(g: Builder, group: SpanGroup, layer: Attention, route: Route) -> Pipeline | None:
    """Returns the kernel that needs no `write_inputs`, if it serves. See attention_decode_fused.comp."""
    format, (pipeline, *_) = layer.cache.format, route.passes
    if pipeline.shader.name != "attention_decode" or route.row_tiles > 1 or group.ragged or g.shape.image:
        return None
    # Head norms would need a ninth binding.
    plain = not (layer.head_norms or layer.value_norm or layer.only_queries or layer.sight is Sight.TWO_WAY)
    if not plain or format.types != ("f16", "f16") or format.sliding:
        return None
    constants = dict(pipeline.constants) | layer.rope.constants(g.shape) | {"TOKENS": group.span_rows}
    return make_pipeline(g.target, "attention_decode_fused", constants["THREADS"], **constants)


def write_inputs(
    g: Builder, group: SpanGroup, qkv: Projection | Latents, layer: Attention, *, balance: bool = True
) -> Tensor:
    """Puts these spans' keys and values in the cache, and returns their queries."""
    cache, format = layer.cache, layer.cache.format
    route = choose_route(g.target, format, layer.group_heads, group)
    query_rows = group.lanes * format.kv_heads * route.query_rows
    queries = g.temporary(query_rows, format.head_size, 2 if route.on_matrix_cores else 4)
    threads, octets = g.target.threads(128), format.head_size // 8
    pipeline = make_pipeline(
        g.target,
        "latent_inputs" if format.latent else "attention_inputs",
        threads,
        **(format.expanded if cache.exact else format).constants(),
        **layer.input_constants(g.shape) | ({"HEAD_NORM": True} if format.latent else {}),
        HALF_QUERIES=route.on_matrix_cores,
        K_ROTATION=format.rotations[0],
        V_ROTATION=format.rotations[1],
        EXACT=bool(cache.exact),
    )
    tensors, parameters = _projected(group, qkv, layer)
    tensors["queries"], parameters["tile_rows"] = queries, route.tile_rows
    segments = [cache.exact] if cache.exact else [segment for segment, _ in cache.reached(g.shape)]
    heads = layer.heads + (0 if layer.only_queries else len(format.side_types) * format.kv_heads)
    for index, segment in enumerate(segments[: 1 if layer.only_queries else None]):
        g.add(
            pipeline,
            (ceil_div(heads, threads // octets), group.rows),
            tensors | {"keys": segment.keys, "values": segment.values},
            parameters | segment.parameters() | {"query_rows": 0 if index else route.query_rows},
            bytes=0 if index else tensors["projected"].size + queries.size,
        )
    if cache.exact and balance and not layer.only_queries:
        balance_tiles(g, group, cache)
    return queries


def _projected(group: SpanGroup, qkv: Projection | Latents, layer: Attention) -> tuple[dict[str, Any], dict[str, Any]]:
    """The tensors and parameters of a kernel that reads projected heads."""
    norms, size = layer.head_norms, layer.cache.format.head_size
    parameters: dict[str, Any] = group.parameters() | {
        "query_scale": math.log2(math.e) * (layer.scale or (size - layer.padding) ** -0.5),
        "temperature": layer.rope.temperature,
        "rope_magnitude": layer.rope.magnitude,
    }
    if isinstance(qkv, Latents):
        tensors = {"projected": qkv.rotary.tensor, "absorbed": qkv.absorbed.tensor, "new_keys": qkv.key.tensor}
        return tensors | {"key_norm": qkv.norm.weight, "turns": layer.rope.turns}, parameters | {
            "rotary_place": qkv.rotary.octets,
            "absorbed_strides": qkv.absorbed.octets[1:],
            "key_place": qkv.key.octets[:2],
            "epsilon": qkv.norm.epsilon,
        }
    weights = {"query_norm": norms[0].weight, "key_norm": norms[1].weight} if norms else {}
    return {"projected": qkv.tensor, "turns": layer.rope.turns} | weights, parameters | {
        "stride": qkv.tensor.width // 8,
        "columns": tuple(column // 8 for column in qkv.columns),
        "query_stride": size // 8 * (2 if layer.gated else 1),
        **({"epsilon": norms[0].epsilon} if norms else {}),
    }


def _for_a_short_cache(g: Builder, group: SpanGroup, layer: Attention, y: Tensor) -> Pipeline | None:
    """Returns the kernel that does everything in one dispatch, if it serves. See attention_short.comp."""
    target, format, octets = g.target, layer.cache.format, layer.cache.format.head_size // 8
    if format.types != ("f16", "f16") or not target.flash_attention or target.kv_splits:
        return None
    if target.subgroup % (8 if format.latent else octets) or group.ragged or g.shape.image or group.rows > SHORT_ROWS:
        return None
    if len(reached := layer.cache.reached(g.shape)) > 1:
        return None
    if format.latent:
        return _for_a_few_latents(g, group, layer, y) if reached[0][1] <= _SHORT_LATENTS else None
    values = min(reached[0][1], format.sliding or g.shape.depth) * format.head_size
    if ceil_div(group.rows * layer.heads, target.capabilities.cores) * values > _SHORT_VALUES_PER_CORE:
        return None
    constants = format.constants() | layer.input_constants(g.shape)
    constants |= {"TOKENS": group.span_rows, "SLIDING": format.sliding}
    constants |= {"GATE": layer.gated, "SINKS": bool(layer.sinks), "HALF_OUTPUT": y.item_bytes == 2}
    for threads in halvings(target.threads(512 if values <= 65536 else 1024), target.subgroup):
        pipeline = make_pipeline(target, "attention_short", threads, **constants)
        if threads > 2 * group.span_rows * octets and suits(target, pipeline, _SHORT_REGISTERS):
            return pipeline
    return None


def _for_a_few_latents(g: Builder, group: SpanGroup, layer: Attention, y: Tensor) -> Pipeline | None:
    """See latent_short.comp."""
    target, format, threads = g.target, layer.cache.format, g.target.threads(512)
    if group.span_rows > 1 or threads < format.head_size // 4 or layer.rope.halves:
        return None
    inputs = layer.input_constants(g.shape)
    constants = format.constants() | {name: inputs[name] for name in ("GROUP_HEADS", "ROPE_PAIRS", "TEMPERATURE_SPAN")}
    pipeline = make_pipeline(
        target, "latent_short", threads, **constants, MOST_KEYS=_SHORT_LATENTS, HALF_OUTPUT=y.item_bytes == 2
    )
    return pipeline if suits(target, pipeline, _SHORT_REGISTERS) else None


def _can_finish(g: Builder, group: SpanGroup, layer: Attention, route: Route) -> bool:
    """Whether one dispatch reads all the keys, and a merge would have only a division left to do."""
    (_, keys), *others = layer.cache.reached(g.shape)
    plain = layer.cache.format.types == ("f16", "f16") and not (layer.gated or layer.sinks or layer.padding)
    whole = group.spans == 1 and not group.ragged and not others and keys <= route.split_keys
    return plain and whole and "FINISHES" in route.passes[0].shader.constant_ids


def _attend(
    g: Builder,
    group: SpanGroup,
    tensors: dict[str, Any],
    parameters: dict[str, Any],
    layer: Attention,
    route: Route,
    splits: int,
    least_keys: int,
) -> dict[str, Tensor]:
    """A kernel that can write y is given it at any depth, so that a merge changes no temporary's place."""
    format = layer.cache.format
    split_rows = group.lanes * format.kv_heads * route.query_rows
    rows = route.most_splits * split_rows
    partials = {"partial_values": g.temporary(rows, format.head_size), "partial_sums": g.temporary(rows, 2)}
    tensors = tensors | partials
    if len(route.passes) > 1:
        tensors |= {"scores": g.temporary(split_rows, route.split_keys), "fades": g.temporary(split_rows, 1)}
    parameters = parameters | group.parameters() | {"query_rows": route.query_rows, "split_rows": split_rows}
    parameters |= {"resumes": 0, "splits": splits, "least_keys": least_keys}
    for reading in _readings(g, group, layer.cache, route):
        windows = reading.window[0], reading.window[-1]
        keys, values = windows[0] or reading.segment.keys, windows[1] or reading.segment.values
        own = reading.segment.parameters() | {"window_start": reading.keys.start}
        for piece in _pieces(reading.keys, route.split_keys * splits):
            for pipeline in reading.passes:
                g.add(
                    pipeline,
                    (route.row_tiles, group.lanes * format.kv_heads, splits),
                    tensors | {"keys": keys, "values": values},
                    parameters | own | {"first_key": piece.start, "keys": len(piece)},
                    bytes=group.lanes * len(piece) * reading.token_bytes // len(route.passes),
                    flops=4 * len(piece) * group.rows * layer.heads * format.head_size // len(route.passes),
                    positions=reading.segment.positions(piece),
                )
            parameters["resumes"] = 1
    return partials


def _readings(g: Builder, group: SpanGroup, cache: LayerCache, route: Route) -> Iterator[_Reading]:
    """A window is expanded just before it is given."""
    format = cache.format
    if exact := cache.exact:
        keys = range(min(exact.end, 3 * RECORD_TOKENS + group.span_rows))
        yield _Reading(exact, keys, route.exact_passes, format.expanded.bytes_per_token)
    window_keys = min(route.window, align_up(cache.segments[0].tokens, WINDOW_MULTIPLE))
    window = [
        g.temporary(window_keys, format.half_token_bytes, 1) if route.window and is_quantized(kind) else None
        for kind in format.side_types
    ]
    for segment, tokens in cache.reached(g.shape):
        for keys in _pieces(range(tokens), window_keys or tokens):
            if route.window:
                expand(g, group.first, format, segment, keys, window)
            yield _Reading(
                segment, keys, route.passes, (format.expanded if route.window else format).bytes_per_token, window
            )


def _pieces(keys: range, size: int) -> Iterator[range]:
    return (keys[first : first + size] for first in range(0, len(keys), size))


def _merge(
    g: Builder,
    group: SpanGroup,
    tensors: dict[str, Tensor],
    qkv: Projection,
    layer: Attention,
    route: Route,
    splits: int,
) -> None:
    format, y, threads = layer.cache.format, tensors["y"], g.target.threads(128)
    # Teams share out one row's splits, which only pays while the rows are too few to fill the cores.
    teams = (
        1 if group.span_rows > DECODE_ROWS else floor_power_of_two(route.most_splits // 2 // ceil_div(group.lanes, 2))
    )
    teams = min(threads // 8, teams)
    g.add(
        make_pipeline(
            g.target,
            "attention_merge",
            threads,
            HEAD_SIZE=format.head_size,
            KV_HEADS=format.kv_heads,
            GROUP_HEADS=layer.group_heads,
            TEAMS=teams,
            V_ROTATION=format.rotations[1],
            GATE=layer.gated,
            SINKS=bool(layer.sinks),
            PADDING=layer.padding // 8,
            HALF_OUTPUT=y.item_bytes == 2,
        ),
        (ceil_div(group.rows * layer.heads * ceil_div(format.head_size, 64) * 8 * teams, threads),),
        tensors | {"projected": qkv.tensor if layer.gated else None, "sinks": layer.sinks},
        {
            **group.parameters(),
            "tokens": group.rows,
            "query_rows": route.query_rows,
            "tile_rows": route.tile_rows,
            "split_rows": group.lanes * format.kv_heads * route.query_rows,
            "splits": splits,
            "gate_stride": qkv.tensor.width // 8,
            "gate_column": (qkv.columns[0] + format.head_size) // 8,
        },
        bytes=(4 * splits + y.item_bytes) * group.rows * y.width,
    )
