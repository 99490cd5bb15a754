"""The Gated DeltaNet mixer. See shaders/delta/delta.glsl."""

from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

from vkbackend.device.capabilities import Tier
from vkbackend.device.runtime import Pipeline
from vkbackend.graph.tensor import Tensor
from vkbackend.kernels.builder import Builder, first_that_suits, fits, make_pipeline
from vkbackend.kernels.linear import Projection
from vkbackend.kernels.rows import Norm
from vkbackend.kernels.step_shape import SpanGroup
from vkbackend.kernels.target import Target, ceil_div, halvings

CONVOLUTION_TAPS = 4
HEAD_SIZES = (128,)


class DeltaNet(NamedTuple):
    key_heads: int
    value_heads: int
    size: int
    taps: Tensor
    rates: Tensor
    """ssm_a for each value head, then ssm_dt."""
    norm: Norm
    history: Tensor
    state: Tensor
    versions: int = 1
    """The states that a slot keeps. Its history has as many rows, and three more."""
    grouped: bool = False
    interleaved: bool = False
    """These two are Qwen3-Next's orders of the heads and of the projection."""

    @property
    def state_bytes(self) -> int:
        return 4 * self.value_heads * self.size**2


def delta_net(g: Builder, projected: Projection, layer: DeltaNet) -> Tensor:
    """`projected` holds the convolution's input, the gate, beta and alpha."""
    y = g.operand(projected.tensor.rows, layer.value_heads * layer.size)
    constants = {"SIZE": layer.size, "KEY_HEADS": layer.key_heads, "VALUE_HEADS": layer.value_heads}
    constants |= {"VERSIONS": layer.versions, "SLOTS": layer.state.size > layer.versions * layer.state_bytes}
    constants |= {"GROUPED": layer.grouped, "INTERLEAVED": layer.interleaved}
    parameters: dict[str, Any] = {
        "stride": projected.tensor.width,
        "columns": projected.columns,
        "epsilon": layer.norm.epsilon,
    }
    tensors = {
        "projected": projected.tensor,
        "taps": layer.taps,
        "rates": layer.rates,
        "norm": layer.norm.weight,
        "history": layer.history,
        "state": layer.state,
        "y": y,
    }
    for group in g.shape.groups:
        (_steps if group.stepwise else _batch)(g, group, layer, constants, tensors, parameters | group.parameters())
    return y


def _steps(
    g: Builder,
    group: SpanGroup,
    layer: DeltaNet,
    constants: dict[str, int],
    tensors: dict[str, Tensor],
    parameters: dict[str, Any],
) -> None:
    y = tensors["y"]
    constants = constants | {"TOKENS": group.span_rows, "PADDED": y.rows > 1, "HALF_OUTPUT": y.item_bytes == 2}
    pipeline = first_that_suits(g.target, _step_candidates(g.target, constants))
    moved, flops = (group.spans + group.rows) * layer.state_bytes, 2 * group.rows * layer.state_bytes
    g.add(pipeline, (layer.value_heads, group.spans), tensors, parameters, bytes=moved, flops=flops)


def _step_candidates(target: Target, constants: dict[str, int]) -> Iterator[tuple[Pipeline, int]]:
    size, tokens = constants["SIZE"], constants["TOKENS"]
    # The state lives in registers, so narrow subgroups must be many.
    most_threads = target.threads(target.tuning.delta_step_threads, most_subgroups=64)
    stagings = [tokens, tokens // 2] if tokens % 2 == 0 else [tokens]
    for threads, staged in product(halvings(most_threads, size), stagings):
        yield make_pipeline(target, "delta_step", threads, **constants, STAGED=staged), size * size // threads


def _batch(
    g: Builder,
    group: SpanGroup,
    layer: DeltaNet,
    constants: dict[str, int],
    tensors: dict[str, Tensor],
    parameters: dict[str, Any],
) -> None:
    target, tuning, y = g.target, g.target.tuning, tensors["y"]
    mixed, results = g.temporary(y.rows, layer.history.width), g.temporary(y.rows, y.width)
    tensors = tensors | {"mixed": mixed, "gates": g.temporary(y.rows, 4 * layer.value_heads), "results": results}
    prepare = make_pipeline(target, "delta_prepare", layer.size, **constants)
    g.add(prepare, (layer.key_heads, y.rows), tensors, parameters, bytes=2 * mixed.size)

    lanes = min(tuning.delta_scan_lanes, target.subgroup) if target.tier >= Tier.SUBGROUP else 1
    # Without subgroups, a thread has all of a value's keys and no room for more.
    columns, at_once = (
        (tuning.delta_scan_columns, tuning.delta_scan_tokens) if lanes >= 8 and not target.frugal else (1, 1)
    )
    threads = target.threads(min(max(tuning.delta_scan_threads, 4 * lanes), layer.size * lanes // columns))
    for tile in halvings(8):
        sizes = {"LANES": lanes, "COLUMNS": columns, "TILE": tile, "AT_ONCE": min(at_once, tile)}
        sizes["APART"] = min(tuning.delta_scan_apart, target.subgroup // lanes)
        if fits(target, scan := make_pipeline(target, "delta_scan", threads, **constants, **sizes)):
            break
    groups = (layer.size * lanes // columns // threads, layer.value_heads, group.spans)
    g.add(scan, groups, tensors, parameters, bytes=mixed.size + results.size, flops=2 * y.rows * layer.state_bytes)

    threads = target.threads(128)
    finish = make_pipeline(target, "delta_finish", threads, **constants, HALF_OUTPUT=y.item_bytes == 2)
    g.add(finish, (ceil_div(y.width // 8, threads), y.rows), tensors, parameters, bytes=2 * results.size + y.size)
