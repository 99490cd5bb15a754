"""One DeltaNet layer on a rig, beside the float64 reference."""

import numpy as np

from tests.reference import ops
from tests.support.bounds import assert_close
from vkalloc import align_up
from vkbackend.graph.tensor import Role, Tensor
from vkbackend.kernels.delta import CONVOLUTION_TAPS, DeltaNet, delta_net
from vkbackend.kernels.linear import Projection

SIZE, EPSILON = 128, 1e-6


def check_steps(rig, counts, key_heads=2, value_heads=6, gate_scale=1.0, outlier=1.0):
    """Steps of these sizes, twice from position 0: first over a state of NaN, then over a stale one."""
    tokens, channels = sum(counts), (2 * key_heads + value_heads) * SIZE
    qkv, gate = rig.normal(tokens, channels), rig.normal(tokens, value_heads * SIZE)
    qkv[::3, ::100] *= outlier
    beta, alpha = gate_scale * rig.normal(2, tokens, value_heads)
    taps, ssm_dt = rig.normal(channels, CONVOLUTION_TAPS) / 2, rig.normal(value_heads)
    ssm_a = -np.geomspace(0.01, 1, value_heads, dtype=np.float32)
    norm, weight = rig.norm(SIZE, EPSILON)
    mixed, _, _ = ops.delta_net(qkv, beta, alpha, taps, ssm_a, ssm_dt, key_heads, EPSILON)
    expected = ops.gated_norm(mixed, gate.reshape(mixed.shape), weight, EPSILON).reshape(tokens, -1)

    history, state = Tensor.new(Role.CACHE, CONVOLUTION_TAPS, channels), Tensor.new(Role.CACHE, gate.shape[1], SIZE)
    layer = DeltaNet(key_heads, value_heads, SIZE, rig.raw(taps), rig.raw([ssm_a, ssm_dt]), norm, history, state)
    padding = np.full((tokens, align_up(value_heads, 16) - value_heads), np.nan)
    projected = np.hstack([qkv, gate, beta, padding, alpha, padding])
    columns = tuple(np.cumsum([0, channels, gate.shape[1], align_up(value_heads, 16)]).tolist())
    for _ in range(2):
        for position, count in zip(np.cumsum([0, *counts]).tolist(), counts, strict=False):
            g, span = rig.builder(count, position), slice(position, position + count)
            inputs = rig.tensor(projected[span], g.temporary(g.shape.rows, projected.shape[1]))
            y = delta_net(g, Projection(inputs, columns), layer)
            rig.run(g)
            # Chunks round their operands to f16, and later tokens meet that in the state.
            assert_close(
                rig.read(y)[:count], expected[span], 1e-3 if y.item_bytes == 2 or rig.ran("delta_chunk") else 1e-4
            )
