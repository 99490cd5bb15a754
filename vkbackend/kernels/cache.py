"""A layer's KV cache: a pool of pages, or a ring for each slot, in segments that each fit a binding.

See layout.glsl and pages.glsl in shaders/cache.
"""

from __future__ import annotations

from typing import NamedTuple

from vkalloc import Limits, align_up
from vkbackend.formats.tensor_types import TENSOR_TYPES
from vkbackend.graph.tensor import Role, Tensor
from vkbackend.kernels.builder import Builder, make_pipeline
from vkbackend.kernels.step_shape import SpanGroup, StepShape
from vkbackend.kernels.target import ceil_div, floor_power_of_two

KVARN = "kvarn4"
KVARN_HEAD_SIZES = (64, 128, 256, 512)
RECORD_TOKENS = 128
"""In a kvarn4 tile. See shaders/cache/kvarn.glsl."""
PAGE_TOKENS = RECORD_TOKENS
_KVARN_IDS = (256, 257)
_BITS = {"f32": 32, "f16": 16, "q8_0": 8, "q5_1": 5, "q5_0": 5, "q4_1": 4, "q4_0": 4, "iq4_nl": 4, KVARN: 4}
_WITH_MINIMA = ("q4_1", "q5_1")


def is_quantized(cache_type: str) -> bool:
    return _BITS[cache_type] < 16


def _scale_bytes(cache_type: str, head_size: int) -> int:
    """Bytes of one head's scales. A word holds two blocks' scales, or one block's scale and minimum."""
    return 4 * ceil_div(head_size, 32 if cache_type in _WITH_MINIMA else 64) if is_quantized(cache_type) else 0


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
    latent: bool = False
    """Whether the keys are the values too, and are stored once."""

    @property
    def side_types(self) -> tuple[str, ...]:
        """Of what is stored."""
        return self.types[:1] if self.latent else self.types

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
        heads = (size * _BITS[kind] // 8 + _scale_bytes(kind, size) for kind in self.types)
        return [align_up(self.kv_heads * head, 16) for head in heads]

    @property
    def bytes_per_token(self) -> int:
        return sum(self.token_bytes[: len(self.side_types)])

    @property
    def rotations(self) -> tuple[int, int]:
        """The Hadamard sizes for keys and for values. They spread outliers, which a shared scale serves badly."""
        keys, values = (is_quantized(kind) and self.head_size % 64 == 0 for kind in self.types)
        return (64 if self.latent else self.head_size & -self.head_size) if keys else 0, 64 if values else 0

    @property
    def expanded(self) -> CacheFormat:
        keys, values = ("f16" if is_quantized(kind) else kind for kind in self.types)
        return self._replace(types=(keys, values))

    def constants(self) -> dict[str, int]:
        keys, values = _KVARN_IDS if self.has_records else (TENSOR_TYPES[kind.upper()].id for kind in self.types)
        sizes = {"HEAD_SIZE": self.head_size, "KV_HEADS": self.kv_heads}
        return sizes | {"K_TYPE": keys, "V_TYPE": values} | ({"LATENT": True} if self.latent else {})

    def segment_tokens(self, limits: Limits, block_size: int, slots: int = 1) -> int:
        """The most tokens of a segment: of the pool, or for a sliding layer of each slot's ring."""
        widest, least = (slots if self.sliding else 1) * max(self.token_bytes), RECORD_TOKENS if self.has_records else 1
        limits.check_binding(widest * least, "one tile of the cache" if self.has_records else "one token of the cache")
        if self.has_records:
            limits.check_binding(slots * (RECORD_TOKENS + self.ring) * self.half_token_bytes, "kvarn4's exact tokens")
        return max(least, floor_power_of_two(min(limits.max_binding, block_size) // widest))


class Pool(NamedTuple):
    """How the cache is cut into pages, and those into equal segments. It is the same for every layer."""

    page_tokens: int
    segment_pages: int
    segments: int

    @classmethod
    def holding(cls, tokens: int, most_segment_tokens: int) -> Pool:
        """A page is smaller than usual only where a segment has to be."""
        page_tokens = min(PAGE_TOKENS, most_segment_tokens)
        segments = ceil_div(tokens, most_segment_tokens)
        return cls(page_tokens, ceil_div(tokens, page_tokens * segments), segments)

    @property
    def pages(self) -> int:
        return self.segments * self.segment_pages

    @property
    def segment_tokens(self) -> int:
        return self.segment_pages * self.page_tokens


class Segment(NamedTuple):
    """Some pages of the pool; or the same places of every slot's ring, one slot's after another's."""

    start: int
    end: int
    keys: Tensor
    values: Tensor
    pool: Pool | None

    @classmethod
    def new(
        cls,
        format: CacheFormat,
        start: int,
        end: int,
        slots: int = 1,
        pool: Pool | None = None,
        role: Role = Role.CACHE,
    ) -> Segment:
        keys, values = (Tensor.new(role, slots * (end - start), width, 1) for width in format.token_bytes)
        return cls(start, end, keys, keys if format.latent else values, pool)

    @property
    def sides(self) -> tuple[Tensor, ...]:
        return (self.keys,) if self.values is self.keys else (self.keys, self.values)

    @property
    def tokens(self) -> int:
        return self.end - self.start

    def positions(self, keys: range) -> range:
        """Of keys that are counted from its start, for a sequence that starts in the first segment."""
        return range(self.start + keys.start, self.start + keys.stop)

    def parameters(self) -> dict[str, int]:
        own, pool = {"segment_start": self.start, "segment_tokens": self.tokens}, self.pool
        if not pool:
            return own
        return own | {"pool_tokens": pool.pages * pool.page_tokens, "page_shift": pool.page_tokens.bit_length() - 1}


class LayerCache(NamedTuple):
    format: CacheFormat
    segments: list[Segment]
    exact: Segment | None = None
    """A kvarn4 cache's first tile and its tail."""

    @classmethod
    def new(cls, format: CacheFormat, capacity: int, segment_tokens: int, slots: int = 1) -> LayerCache:
        """One that isn't a ring has no pages until `add_pages`."""
        exact = Segment.new(format.expanded, 0, RECORD_TOKENS + format.ring, slots) if format.has_records else None
        ring = min(capacity, format.ring) if format.sliding else 0
        starts = range(0, ring, segment_tokens)
        return cls(format, [Segment.new(format, at, min(at + segment_tokens, ring), slots) for at in starts], exact)

    def add_pages(self, pool: Pool) -> None:
        starts = range(0, pool.segments * pool.segment_tokens, pool.segment_tokens)
        self.segments.extend(Segment.new(self.format, at, at + pool.segment_tokens, pool=pool) for at in starts)

    @property
    def tensors(self) -> list[Tensor]:
        return [side for segment in (*self.segments, self.exact) if segment for side in segment.sides]

    @property
    def in_order(self) -> bool:
        """Whether it has one sequence's tokens with no pages and no ring, as an image encoder's has."""
        return not (self.format.sliding or self.segments[0].pool)

    @property
    def rings(self) -> list[Segment]:
        """Those that later tokens overwrite."""
        return [self.exact] if self.exact else self.segments if self.format.sliding else []

    def reached(self, shape: StepShape) -> list[tuple[Segment, int]]:
        """Each segment that a step's sequences may have tokens in, with the most that one has there."""
        if shape.rotated and not self.format.sliding:
            return [(segment, min(segment.tokens, shape.depth)) for segment in self.segments]
        segments = self.segments[: ceil_div(shape.depth, self.segments[0].tokens)]
        return [(segment, min(segment.tokens, shape.depth - segment.start)) for segment in segments]


def balance_tiles(g: Builder, group: SpanGroup, cache: LayerCache) -> None:
    """Writes the kvarn4 records of the tiles that these spans move out of the exact tail."""
    assert cache.exact
    format = cache.format
    pipeline = make_pipeline(g.target, "cache_balance", RECORD_TOKENS, **format.constants(), EXACT_RING=format.ring)
    tiles, parts = ceil_div(group.span_rows, RECORD_TOKENS), format.kv_heads * ceil_div(format.head_size, 128)
    exact = {"exact_keys": cache.exact.keys, "exact_values": cache.exact.values}
    for segment, _ in cache.reached(g.shape):
        g.add(
            pipeline,
            (tiles, parts, 2 * group.spans),
            exact | {"keys": segment.keys, "values": segment.values},
            segment.parameters() | {"first_span": group.first},
            bytes=2 * group.rows * format.half_token_bytes,
        )


def expand(
    g: Builder, span: int, format: CacheFormat, segment: Segment, keys: range, window: list[Tensor | None]
) -> None:
    """Writes a span's keys as f16, counted from the segment's start. `window` has scratch for each quantized side."""
    threads, octets = g.target.threads(256), format.kv_heads * format.head_size // 8
    g.add(
        make_pipeline(g.target, "cache_expand", threads, **format.constants()),
        (ceil_div(len(keys) * octets, threads),),
        {"keys": segment.keys, "values": segment.values, "expanded_keys": window[0], "expanded_values": window[-1]},
        {"first_span": span, "first_key": keys.start, "keys": len(keys), **segment.parameters()},
        bytes=len(keys) * (format.bytes_per_token + format.expanded.bytes_per_token),
        positions=segment.positions(keys),
    )


def fill_cache(g: Builder, cache: LayerCache) -> None:
    """Fills every page and ring with noise."""
    constants = cache.format.constants()
    for segment in cache.segments:
        for side, kind in zip(segment.sides, ("K_TYPE", "V_TYPE"), strict=False):
            _fill(g, side, constants | {"K_TYPE": constants[kind]})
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
