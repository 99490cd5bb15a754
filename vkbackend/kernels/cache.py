"""A layer's KV cache: segments that each fit a binding, in the layout of shaders/cache/layout.glsl."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from typing import NamedTuple

from vkalloc import Limits, align_up
from vkbackend.formats.tensor_types import TENSOR_TYPES
from vkbackend.graph.tensor import Role, Tensor
from vkbackend.kernels.builder import Builder, make_pipeline
from vkbackend.kernels.target import ceil_div, floor_power_of_two

KVARN = "kvarn4"
KVARN_HEAD_SIZES = (64, 128, 256, 512)
RECORD_TOKENS = 128
"""In a kvarn4 tile. See shaders/cache/kvarn.glsl."""
_KVARN_IDS = (256, 257)
_BITS = {"f32": 32, "f16": 16, "q8_0": 8, "q4_0": 4, KVARN: 4}


def is_quantized(cache_type: str) -> bool:
    return _BITS[cache_type] < 16


def records_end(position: int) -> int:
    """The token at `position` reads a kvarn4 cache's keys below this from records."""
    return (max((position + 1) // RECORD_TOKENS, 2) - 1) * RECORD_TOKENS


class CacheFormat(NamedTuple):
    kv_heads: int
    head_size: int
    types: tuple[str, str]
    """Of the keys and of the values."""
    sliding: int = 0
    """How many keys a token sees, its own included; zero for all."""
    ring: int = 0
    """The places that a sliding layer's keys, or kvarn4's exact ones, take in turn."""

    def for_batches(self, tokens: int) -> CacheFormat:
        """With a ring that holds what a batch sees, and the batch."""
        seen = 2 * RECORD_TOKENS if self.has_records else self.sliding
        return self._replace(ring=align_up(seen + tokens, 64)) if seen else self

    @property
    def has_records(self) -> bool:
        return KVARN in self.types

    @property
    def half_token_bytes(self) -> int:
        return 2 * self.kv_heads * self.head_size

    @property
    def token_bytes(self) -> list[int]:
        """Of the keys and of the values."""
        size = self.head_size
        if self.has_records:
            spans, by_channel = ceil_div(size, 128), 2 * size // RECORD_TOKENS
            return [self.kv_heads * (size // 2 + part) for part in (2 * spans + 2 * by_channel, 4 * spans + by_channel)]
        heads = (size * _BITS[kind] // 8 + 4 * ceil_div(size, 64) * is_quantized(kind) for kind in self.types)
        return [align_up(self.kv_heads * head, 16) for head in heads]

    @property
    def bytes_per_token(self) -> int:
        return sum(self.token_bytes)

    @property
    def rotations(self) -> tuple[int, int]:
        """The Hadamard sizes for keys and for values. They spread outliers, which a shared scale serves badly."""
        keys, values = (is_quantized(kind) and self.head_size % 64 == 0 for kind in self.types)
        return self.head_size & -self.head_size if keys else 0, 64 if values else 0

    @property
    def expanded(self) -> CacheFormat:
        keys, values = ("f16" if is_quantized(kind) else kind for kind in self.types)
        return self._replace(types=(keys, values))

    def constants(self) -> dict[str, int]:
        keys, values = _KVARN_IDS if self.has_records else (TENSOR_TYPES[kind.upper()].id for kind in self.types)
        return {"HEAD_SIZE": self.head_size, "KV_HEADS": self.kv_heads, "K_TYPE": keys, "V_TYPE": values}

    def segment_tokens(self, limits: Limits, block_size: int, slots: int = 1) -> int:
        widest, least = slots * max(self.token_bytes), RECORD_TOKENS if self.has_records else 1
        limits.check_binding(widest * least, "one tile of the cache" if self.has_records else "one token of the cache")
        if self.has_records:
            limits.check_binding(slots * (RECORD_TOKENS + self.ring) * self.half_token_bytes, "kvarn4's exact tokens")
        return max(least, floor_power_of_two(min(limits.max_binding, block_size) // widest))


class Segment(NamedTuple):
    """The same positions of every slot, one slot's after another's."""

    start: int
    end: int
    keys: Tensor
    values: Tensor

    @classmethod
    def new(cls, format: CacheFormat, start: int, end: int, slots: int) -> Segment:
        keys, values = (Tensor.new(Role.CACHE, slots * (end - start), width, 1) for width in format.token_bytes)
        return cls(start, end, keys, values)

    @property
    def sides(self) -> tuple[Tensor, Tensor]:
        return self.keys, self.values

    @property
    def tokens(self) -> int:
        return self.end - self.start

    def parameters(self) -> dict[str, int]:
        return {"segment_start": self.start, "segment_tokens": self.tokens}


class LayerCache(NamedTuple):
    format: CacheFormat
    segments: list[Segment]
    exact: Segment | None = None
    """A kvarn4 cache's first tile and its tail."""

    @classmethod
    def new(cls, format: CacheFormat, capacity: int, segment_tokens: int, slots: int = 1) -> LayerCache:
        exact = None
        if format.has_records:
            exact, capacity = Segment.new(format.expanded, 0, RECORD_TOKENS + format.ring, slots), records_end(capacity)
        elif format.sliding:
            capacity = min(capacity, format.ring)
        starts = range(0, capacity, segment_tokens)
        return cls(format, [Segment.new(format, at, min(at + segment_tokens, capacity), slots) for at in starts], exact)

    @property
    def tensors(self) -> list[Tensor]:
        return [side for segment in (*self.segments, self.exact) if segment for side in segment.sides]

    @property
    def rings(self) -> list[Segment]:
        """Those that later tokens overwrite."""
        return [self.exact] if self.exact else self.segments if self.format.sliding else []

    def segments_among(self, positions: range) -> list[Segment]:
        first = bisect_right(self.segments, positions.start, key=lambda segment: segment.end)
        return self.segments[first : bisect_left(self.segments, positions.stop, key=lambda segment: segment.start)]


def balance_tiles(g: Builder, cache: LayerCache) -> None:
    """Writes the kvarn4 records of the tiles that this step moves out of the exact tail."""
    assert cache.exact
    format, shape = cache.format, g.shape
    pipeline = make_pipeline(g.target, "cache_balance", RECORD_TOKENS, **format.constants(), EXACT_RING=format.ring)
    tiles, spans = ceil_div(shape.lane_rows, RECORD_TOKENS), format.kv_heads * ceil_div(format.head_size, 128)
    exact = {"exact_keys": cache.exact.keys, "exact_values": cache.exact.values}
    for segment in cache.segments_among(range(shape.written.start - 2 * RECORD_TOKENS, shape.written.stop)):
        g.add(
            pipeline,
            (tiles, spans, 2 * shape.lanes),
            exact | {"keys": segment.keys, "values": segment.values},
            segment.parameters(),
            bytes=2 * shape.rows * format.half_token_bytes,
        )


def expand(g: Builder, format: CacheFormat, segment: Segment, keys: range, window: list[Tensor | None]) -> None:
    """Writes these keys of a segment as f16. `window` has scratch for each quantized side."""
    threads, octets = g.target.threads(256), format.kv_heads * format.head_size // 8
    g.add(
        make_pipeline(g.target, "cache_expand", threads, **format.constants()),
        (ceil_div(len(keys) * octets, threads),),
        {"keys": segment.keys, "values": segment.values, "expanded_keys": window[0], "expanded_values": window[1]},
        {"first_key": keys.start, "end_key": keys.stop, **segment.parameters()},
        bytes=len(keys) * (format.bytes_per_token + format.expanded.bytes_per_token),
    )


def fill_cache(g: Builder, cache: LayerCache, depth: int) -> None:
    """Noise in every slot, at least up to `depth`."""
    constants = cache.format.constants()
    for segment in cache.segments_among(range(depth)):
        rows = segment.keys.rows - max(0, segment.end - align_up(depth, RECORD_TOKENS if cache.exact else 1))
        for side, kind in zip(segment.sides, ("K_TYPE", "V_TYPE"), strict=True):
            _fill(g, side.slice(0, rows), constants | {"K_TYPE": constants[kind]})
    for side in cache.exact.sides if cache.exact else ():
        fill_noise(g, side, "f16")


def fill_noise(g: Builder, tensor: Tensor, kind: str = "f32") -> None:
    """Floats between -1 and 1."""
    _fill(g, tensor, CacheFormat(1, 8, (kind, kind)).constants())


def _fill(g: Builder, tensor: Tensor, constants: dict[str, int]) -> None:
    threads = g.target.threads(256)
    g.add(
        make_pipeline(g.target, "cache_fill", threads, **constants),
        (ceil_div(tensor.size // 4, threads),),
        {"segment": tensor},
        {"words": tensor.size // 4, "seed": len(g.dispatches)},
        bytes=tensor.size,
    )
