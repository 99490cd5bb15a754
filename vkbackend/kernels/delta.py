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


class _Call(NamedTuple):
    """What the dispatches for one group of spans share."""

    group: SpanGroup
    layer: DeltaNet
    constants: dict[str, int]
    tensors: dict[str, Tensor]
    parameters: dict[str, Any]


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
        (_steps if group.stepwise else _batch)(
            g, _Call(group, layer, constants, tensors, parameters | group.parameters())
        )
    return y


def _steps(g: Builder, call: _Call) -> None:
    group, layer, constants, tensors, parameters = call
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


def _batch(g: Builder, call: _Call) -> None:
    _, _, constants, tensors, parameters = call
    y, threads = tensors["y"], g.target.threads(128)
    results, chunk = _in_chunks(g, call) or (_token_by_token(g, call), 0)
    finish = make_pipeline(g.target, "delta_finish", threads, **constants, CHUNK=chunk, HALF_OUTPUT=y.item_bytes == 2)
    groups = ceil_div(y.width // 8, threads), y.rows
    g.add(finish, groups, tensors | {"results": results}, parameters, bytes=2 * results.size + y.size)


def _in_chunks(g: Builder, call: _Call) -> tuple[Tensor, int] | None:
    """Returns the results and the tokens of a chunk, if the device suits. See shaders/delta/chunks.glsl."""
    group, layer, constants, tensors, parameters = call
    target, y, shape = g.target, tensors["y"], g.target.capabilities.matrix_shape
    if not shape or not target.converts_matrices or not shape[0] == shape[1] <= target.subgroup:
        return None
    if y.item_bytes > 2 or target.capabilities.kind == "cpu":  # which takes a minute to compile so many matrices
        return None
    chunk = shape[0]
    chunks, record_bytes = y.rows // chunk + group.spans, 2 * chunk * (3 * layer.size + chunk) + 128
    records, results = g.temporary(chunks * layer.value_heads, record_bytes, 1), g.temporary(chunks * chunk, y.width)
    prepare, scan = (
        make_pipeline(target, name, layer.size, **constants) for name in ("delta_chunks", "delta_chunk_scan")
    )
    if records.size > target.limits.max_binding or not (fits(target, prepare) and fits(target, scan)):
        return None
    tensors, moved = tensors | {"records": records, "results": results}, records.size + results.size
    groups = layer.key_heads, ceil_div(group.span_rows, chunk), group.spans
    g.add(prepare, groups, tensors, parameters, bytes=moved + 4 * y.rows * layer.history.width)
    groups = target.subgroup // chunk, layer.value_heads, group.spans
    g.add(scan, groups, tensors, parameters, bytes=moved + results.size, flops=2 * y.rows * layer.state_bytes)
    return results, chunk


def _token_by_token(g: Builder, call: _Call) -> Tensor:
    group, layer, constants, tensors, parameters = call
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
    return results
