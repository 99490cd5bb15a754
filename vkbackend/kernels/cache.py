"""A layer's KV cache: segments that each fit a binding, in the layout of shaders/cache/layout.glsl."""

from __future__ import annotations

from typing import NamedTuple

from vkalloc import Limits, align_up
from vkbackend.formats.tensor_types import TENSOR_TYPES
from vkbackend.graph.tensor import Role, Tensor
from vkbackend.kernels.builder import Builder, make_pipeline
from vkbackend.kernels.target import ceil_div, floor_power_of_two

_BITS = {"f32": 32, "f16": 16, "q8_0": 8, "q4_0": 4}


def is_quantized(cache_type: str) -> bool:
    return _BITS[cache_type] < 16


class CacheFormat(NamedTuple):
    kv_heads: int
    head_size: int
    types: tuple[str, str]
    """Of the keys and of the values."""
    sliding: int = 0
    """How many keys a token sees, its own included; zero for all."""
    ring: int = 0
    """The slots that a sliding layer's keys take in turn: enough for what a batch sees, and the batch."""

    def token_bytes(self, cache_type: str) -> int:
        scales = 4 * ceil_div(self.head_size, 64) if is_quantized(cache_type) else 0
        return align_up(self.kv_heads * (self.head_size * _BITS[cache_type] // 8 + scales), 16)

    @property
    def bytes_per_token(self) -> int:
        return sum(map(self.token_bytes, self.types))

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
        keys, values = (TENSOR_TYPES[kind.upper()].id for kind in self.types)
        return {"HEAD_SIZE": self.head_size, "KV_HEADS": self.kv_heads, "K_TYPE": keys, "V_TYPE": values}

    def segment_tokens(self, limits: Limits, block_size: int) -> int:
        widest = max(map(self.token_bytes, self.types))
        limits.check_binding(widest, "one token of the cache")
        return floor_power_of_two(min(limits.max_binding, block_size) // widest)


class Segment(NamedTuple):
    start: int
    keys: Tensor
    values: Tensor

    @property
    def end(self) -> int:
        return self.start + self.keys.rows


class LayerCache(NamedTuple):
    format: CacheFormat
    segments: list[Segment]

    @classmethod
    def new(cls, format: CacheFormat, capacity: int, segment_tokens: int) -> LayerCache:
        widths = [format.token_bytes(kind) for kind in format.types]
        segments, capacity = [], min(capacity, format.ring or capacity)
        for start in range(0, capacity, segment_tokens):
            keys, values = (Tensor.new(Role.CACHE, min(segment_tokens, capacity - start), w, 1) for w in widths)
            segments.append(Segment(start, keys, values))
        return cls(format, segments)


def expand(g: Builder, format: CacheFormat, segment: Segment, keys: range, window: list[Tensor | None]) -> Segment:
    """These keys of a segment as f16. `window` has scratch for each quantized side; the other is read in place."""
    threads, octets = g.target.threads(256), format.kv_heads * format.head_size // 8
    g.add(
        make_pipeline(g.target, "cache_expand", threads, **format.constants()),
        (ceil_div(len(keys) * octets, threads),),
        {"keys": segment.keys, "values": segment.values, "expanded_keys": window[0], "expanded_values": window[1]},
        {"first_key": keys.start, "end_key": keys.stop, "segment_start": segment.start},
        bytes=len(keys) * (format.bytes_per_token + format.expanded.bytes_per_token),
    )
    in_place = (side.slice(keys.start - segment.start, len(keys)) for side in (segment.keys, segment.values))
    expanded_keys, expanded_values = (scratch or side for scratch, side in zip(window, in_place, strict=True))
    return Segment(keys.start, expanded_keys, expanded_values)


def fill_cache(g: Builder, cache: LayerCache, tokens: range) -> None:
    for segment in cache.segments:
        first, end = max(tokens.start, segment.start) - segment.start, min(tokens.stop, segment.end) - segment.start
        if first < end:
            for side, kind in zip((segment.keys, segment.values), cache.format.types, strict=True):
                fill_noise(g, side, range(first, end), cache.format._replace(types=(kind, kind)))


def fill_noise(g: Builder, tensor: Tensor, rows: range, format: CacheFormat | None = None) -> None:
    """Values between -1 and 1, in the format's key type, or else as f32."""
    threads, words = g.target.threads(256), tensor.row_bytes // 4
    g.add(
        make_pipeline(g.target, "cache_fill", threads, **(format or CacheFormat(1, 8, ("f32", "f32"))).constants()),
        (ceil_div(len(rows) * words, threads),),
        {"segment": tensor},
        {"first_word": rows.start * words, "end_word": rows.stop * words, "seed": len(g.dispatches)},
        bytes=len(rows) * tensor.row_bytes,
    )
