"""Kernels that move, normalise or map whole rows."""

from typing import NamedTuple

from vkbackend.graph.tensor import Tensor
from vkbackend.kernels.builder import Builder, make_pipeline, specialized
from vkbackend.kernels.step_shape import StepShape, row_bucket
from vkbackend.kernels.target import ceil_div, ceil_power_of_two

_COPY, _ADD_TO_Y, _GELU_TIMES_OTHER, _SOFT_CAP = range(4)
_PATCH_GROUPS = 8
# A thread keeps a quad of each round in registers.
_MOST_SUM_ROUNDS = 8


class Norm(NamedTuple):
    weight: Tensor
    epsilon: float


def copy(g: Builder, source: Tensor, target: Tensor, size: int, source_start: int = 0, target_start: int = 0) -> None:
    """Sizes and starts are in bytes, and multiples of 16."""
    threads = g.target.threads(256)
    g.add(
        make_pipeline(g.target, "copy", threads),
        (ceil_div(size, 16 * threads),),
        {"source": source, "target": target},
        {"words": size // 16, "source_start": source_start // 16, "target_start": target_start // 16},
        bytes=2 * size,
    )


def patch(g: Builder, changes: Tensor) -> None:
    """Applies the host's changes to the step buffer."""
    threads = g.target.threads(256)
    pipeline, tensors = make_pipeline(g.target, "patch", threads), {"changes": changes, "step_state": g.step_state}
    g.add(pipeline, (_PATCH_GROUPS,), tensors, {"stride": _PATCH_GROUPS * threads}, bytes=g.step_state.size)


def output_rows(g: Builder, x: Tensor) -> Tensor:
    """The rows whose output is wanted."""
    shape = g.shape
    if not shape.drops_rows:
        return x
    y, threads = g.temporary(row_bucket(shape.spans * shape.output_rows), x.width), g.target.threads(256)
    g.add(
        make_pipeline(g.target, "gather_outputs", threads),
        (ceil_div(y.row_bytes, 16 * threads), y.rows),
        {"source": x, "target": y},
        {"words": y.row_bytes // 16, "spans": shape.spans, "output_rows": shape.output_rows},
        bytes=2 * y.size,
    )
    return y


def skip_to_last(g: Builder) -> Builder:
    """Returns a builder for the rest of a lone prompt's step, which then decodes its last token."""
    pipeline = make_pipeline(g.target, "skip_to_last", g.target.threads(64))
    g.add(pipeline, (1,), {"step_state": g.step_state}, {}, bytes=16)
    return g.going_on_as(StepShape(depth=g.shape.depth, rotated=g.shape.rotated))


def rms_norm(g: Builder, x: Tensor, norm: Norm, y: Tensor | None = None) -> Tensor:
    """By default into an operand."""
    y = y or g.operand(x.rows, x.width)
    if not _normalised_while_summing(g, x, norm, y):
        _normalise(g, x, norm, {"y": y}, HALF_OUTPUT=y.item_bytes == 2)
    return y


def sum_splits(g: Builder, parts: Tensor, y: Tensor, *, add: bool) -> None:
    """`parts` holds two or more copies of y."""
    threads, quads = g.target.threads(256), y.width // 4
    g.add(
        make_pipeline(g.target, "sum_splits", threads, ADD=add),
        (ceil_div(quads, threads), y.rows),
        {"parts": parts, "y": y},
        {"quads": quads, "rows": y.rows, "splits": parts.rows // y.rows},
        bytes=parts.size + y.size,
    )


def add_normalised(g: Builder, residual: Tensor, x: Tensor, norm: Norm, factor: Tensor | None = None) -> None:
    """residual = (residual + norm(x)) × factor"""
    _normalise(g, x, norm, {"y": residual, "factor": factor}, ADD=True, FACTOR=bool(factor))


def as_operand(g: Builder, x: Tensor) -> Tensor:
    y = g.operand(x.rows, x.width)
    return x if x.item_bytes <= y.item_bytes else _elementwise(g, _COPY, x, y)


def add_bias(g: Builder, x: Tensor, bias: Tensor) -> None:
    _elementwise(g, _ADD_TO_Y, None, x, bias)


def gelu_times(g: Builder, x: Tensor, other: Tensor, column: int) -> Tensor:
    """gelu(x) times as many columns of `other`, from `column` on."""
    y = g.operand(x.rows, x.width)
    return _elementwise(g, _GELU_TIMES_OTHER, x, y, other, other_stride=other.width // 8, other_column=column // 8)


def soft_cap(g: Builder, x: Tensor, cap: float) -> Tensor:
    """cap × tanh(x / cap)"""
    return _elementwise(g, _SOFT_CAP, x, g.temporary(x.rows, x.width), cap=cap)


def _normalised_while_summing(g: Builder, x: Tensor, norm: Norm, y: Tensor) -> bool:
    """If the last dispatch adds up x's splits, it is replaced by one that writes the norm too."""
    if not g.dispatches or (last := g.dispatches[-1]).label != "sum_splits" or last.tensors[1] != x:
        return False
    threads = _row_threads(g, x)
    if (rounds := ceil_div(x.width // 4, threads)) > _MOST_SUM_ROUNDS or y.buffer is x.buffer:
        return False
    g.dispatches.pop()
    g.add(
        specialized(last.pipeline, THREADS=threads, ROUNDS=rounds, NORM=True, HALF_OUTPUT=y.item_bytes == 2),
        (1, x.rows),
        {"parts": last.tensors[0], "y": x, "weight": norm.weight, "normalised": y},
        {**last.parameters, "epsilon": norm.epsilon},
        bytes=last.bytes + y.size,
        detail="with a norm",
    )
    return True


def _row_threads(g: Builder, x: Tensor) -> int:
    """For a workgroup that owns a row."""
    return g.target.threads(min(1024 if x.rows < g.target.capabilities.cores else 256, ceil_power_of_two(x.width // 8)))


def _normalise(g: Builder, x: Tensor, norm: Norm, tensors: dict[str, Tensor | None], **constants: int) -> None:
    g.add(
        make_pipeline(g.target, "rms_norm", _row_threads(g, x), **constants),
        (x.rows,),
        tensors | {"x": x, "weight": norm.weight},
        {"octets": x.width // 8, "epsilon": norm.epsilon},
        bytes=2 * x.size,
    )


def _elementwise(
    g: Builder, operation: int, x: Tensor | None, y: Tensor, other: Tensor | None = None, **parameters: float
) -> Tensor:
    threads = g.target.threads(128)
    g.add(
        make_pipeline(g.target, "elementwise", threads, OPERATION=operation, HALF_OUTPUT=y.item_bytes == 2),
        (ceil_div(y.width // 8, threads), y.rows),
        {"x": x, "other": other, "y": y},
        parameters | {"octets": y.width // 8},
        bytes=(x or y).size + y.size,
    )
    return y
