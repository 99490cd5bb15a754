"""Kernels that move or normalise whole rows."""

from typing import NamedTuple

from vkbackend.graph.tensor import Tensor
from vkbackend.kernels.builder import Builder, make_pipeline
from vkbackend.kernels.target import ceil_div, ceil_power_of_two


class Norm(NamedTuple):
    weight: Tensor
    epsilon: float


def copy(g: Builder, source: Tensor, target: Tensor, size: int, source_start: int = 0, target_start: int = 0) -> None:
    """Sizes and starts are in bytes, and multiples of 16."""
    threads = g.target.threads(256)
    g.add(
        make_pipeline(g.target, "copy", threads),
        (ceil_div(size, 16 * threads),),
        {"source": source, "target": target, "step_state": source},
        {"words": size // 16, "source_start": source_start // 16, "target_start": target_start // 16},
        bytes=2 * size,
    )


def output_rows(g: Builder, x: Tensor) -> Tensor:
    """The rows whose output is wanted. Once the last cache is written, the others can be dropped."""
    if g.shape.every_row or x.rows == 1:
        return x
    last, threads = g.temporary(1, x.width), g.target.threads(256)
    g.add(
        make_pipeline(g.target, "copy", threads, LAST_ROW=True),
        (ceil_div(last.size, 16 * threads),),
        {"source": x, "target": last},
        {"words": last.size // 16},
        bytes=2 * last.size,
    )
    return last


def rms_norm(g: Builder, x: Tensor, norm: Norm) -> Tensor:
    y, threads = g.operand(x.rows, x.width), g.target.threads(min(256, ceil_power_of_two(x.width // 8)))
    g.add(
        make_pipeline(g.target, "rms_norm", threads, HALF_OUTPUT=y.item_bytes == 2),
        (x.rows,),
        {"x": x, "weight": norm.weight, "y": y},
        {"octets": x.width // 8, "epsilon": norm.epsilon},
        bytes=x.size + y.size,
    )
    return y
