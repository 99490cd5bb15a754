"""One attention layer on a rig, beside the float64 reference."""

import numpy as np

from tests.reference import ops
from tests.support.bounds import assert_close
from tests.support.variants import skip_where_emulated
from vkbackend.kernels.attention import Attention, Latents, Rope, attention
from vkbackend.kernels.cache import CacheFormat
from vkbackend.kernels.heads import Heads
from vkbackend.kernels.linear import Projection
from vkbackend.kernels.rows import Norm
from vkbackend.models.layers.rope import fixed_point_turns

# What rounding allows: f32 throughout, f16 values or scales in the cache (a driver may round them toward zero),
# and f16 queries and weights as well.
FLOAT, HALF_CACHE, HALF = 1e-4, 1.5e-3, 3e-3
_WRITERS = (
    *("attention_inputs", "attention_short", "attention_decode_fused"),
    *("latent_inputs", "latent_short", "cache_balance"),
)


class Layer:
    """`q`, `k` and `v` hold the heads of every position, as projected. Change them before stepping."""

    def __init__(
        self,
        rig,
        tokens,
        types=("f16", "f16"),
        heads=6,
        kv_heads=2,
        size=64,
        *,
        hybrid=False,
        head_norms=True,
        rope=True,
        latent=False,
        segment_tokens=None,
    ):
        """A hybrid layer has a gate, RoPE by halves on only 32 dimensions, and by default head norms.

        A latent one has no RoPE here. Its values are its keys, of which the first 64 dimensions don't count.
        """
        if size not in (64, 80) or (rig.variant == "coopmat2" and (types, size) != (("f16", "f16"), 64)):
            skip_where_emulated(rig.variant)
        self.rig, self.types, self.size, self.hybrid = rig, types, size, hybrid
        format = CacheFormat(kv_heads, size, types, latent=latent).for_batches(64)
        most = segment_tokens or format.segment_tokens(rig.target.limits, rig.target.limits.max_block)
        self.cache = rig.cache(format, tokens, most)
        self.segment_tokens = self.cache.segments[0].tokens
        self._frequencies = ops.rope_frequencies(32 if hybrid else size, 1e4) * rope
        self._magnitude = 1.2 if hybrid else 1.0
        turns = Rope(rig.raw(fixed_point_turns(self._frequencies)), len(self._frequencies), hybrid, self._magnitude)
        norms, self._norm_weights = zip(rig.norm(size), rig.norm(size), strict=True)
        self._layer = Attention(heads, self.cache, turns, norms if hybrid and head_norms else None, hybrid)
        self.q, self.gate = 1.5 * rig.normal(tokens, heads, size), rig.normal(tokens, heads, size)
        self.k, self.v = rig.normal(2, tokens, kv_heads, size)
        if not hybrid and not format.has_records:
            k_block, v_block = ops.cache_rotations(size, *types)
            self.k = self._turned(_clear_of_ties(self._turned(self.k), types[0], k_block), backwards=True)
            self.v = _clear_of_ties(self.v, types[1], v_block)
        self.v, self._first_value = (self.k, 64) if latent else (self.v, 0)
        self.routes = set()

    def step(self, position, count, *, write_only=False):
        """The output [count, heads, size]. Rows of padding hold NaN."""
        rig, span = self.rig, slice(position, position + count)
        self.g = g = rig.builder(count, position)
        q = np.concatenate([self.q[span], self.gate[span]], axis=-1) if self.hybrid else self.q[span]
        parts = [part.reshape(count, -1) for part in (q, self.k[span], self.v[span])]
        *columns, width = np.cumsum([0, *(part.shape[1] for part in parts)]).tolist()
        projected = rig.tensor(np.hstack(parts), g.temporary(g.shape.rows, width))
        inputs = self._latents(span) if self._first_value else Projection(projected, tuple(columns))
        y = attention(g, inputs, self._layer)
        if write_only:
            g.dispatches = [dispatch for dispatch in g.dispatches if dispatch.label in _WRITERS]
        else:
            self.routes |= g.routes
        rig.run(g)
        return rig.read(y)[:count].reshape(count, -1, self.size)

    def write(self, end, batch=64, start=0):
        """Fill the cache up to `end` without attending."""
        for position in range(start, end, batch):
            self.step(position, min(batch, end - position), write_only=True)

    def expected(self, position, count):
        q, k, v = (part[: position + count] for part in (self.q, self.k, self.v))
        if self._layer.head_norms:
            q, k = (ops.rms_norm(part, weight, 1e-5) for part, weight in zip((q, k), self._norm_weights, strict=True))
        q, k = self._turned(q)[position:], self._turned(k)
        out = ops.cached_attention(q, k, v, position, self.size**-0.5, *self.types)
        return out * ops.sigmoid(self.gate[position : position + count]) if self.hybrid else out

    def check(self, position, count):
        ours = self.step(position, count)
        in_halves = ours.dtype == np.float16 or any("MATRIX_M" in dict(d.pipeline.constants) for d in self.g.dispatches)
        bound = HALF if in_halves else FLOAT if self.types == ("f32", "f32") else HALF_CACHE
        assert_close(ours[..., self._first_value :], self.expected(position, count)[..., self._first_value :], bound)
        return ours

    def _latents(self, span):
        """With such an epsilon, the key's norm changes nothing."""

        def heads(values):
            tensor = self.rig.tensor(
                values.reshape(len(values), -1), self.g.temporary(self.g.shape.rows, values[0].size)
            )
            return Heads.of(tensor, *values.shape[1:])

        q, norm = self.q[span], Norm(self.rig.tensor(np.full(self.size - 64, 1e6)), 1e12)
        return Latents(heads(q[..., :64]), heads(q[..., 64:]), heads(np.roll(self.k[span], -64, axis=-1)), norm)

    def _turned(self, heads, *, backwards=False):
        positions = np.arange(len(heads)) * (-1 if backwards else 1)
        return ops.rope(heads, positions, self._frequencies, self.hybrid, self._magnitude)


def _clear_of_ties(heads, cache_type, rotation):
    """Half way to what the cache will hold, so that f32 and float64 can't round a value to different codes."""
    rotated = ops.hadamard(heads, rotation)
    if cache_type == "iq4_nl":  # its codes are chosen with another scale than the one it stores
        held = np.multiply(*ops.iq4_nl_levels(rotated.reshape(-1, 32))).reshape(rotated.shape)
    else:
        held = ops.cache_round_trip(rotated, cache_type)
    return ops.hadamard((rotated + held) / 2, rotation)
