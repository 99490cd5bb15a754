"""The transform that the input of a rotated matrix needs. See shaders/rows/rotate.comp."""

from typing import NamedTuple

from vkbackend.graph.tensor import Tensor
from vkbackend.kernels.builder import Builder, make_pipeline
from vkbackend.kernels.rows import Norm
from vkbackend.kernels.target import ceil_div

_THREADS = 128
LARGEST_BLOCK = 8 * _THREADS


class Rotation(NamedTuple):
    signs: Tensor
    block: int
    groups: int = 1
    group_heads: int = 1
    """Heads that the input has in turns of `groups`, and the matrix next to each other."""

    def constants(self) -> dict[str, int]:
        """See shaders/include/rotation.glsl."""
        return {"BLOCK": self.block, "GROUPS": self.groups, "GROUP_HEADS": self.group_heads}


def rotate(g: Builder, x: Tensor, rotation: Rotation, norm: Norm | None = None, *, inverse: bool = False) -> Tensor:
    y = g.temporary(x.rows, x.width) if inverse else g.operand(x.rows, x.width)
    g.add(
        make_pipeline(
            g.target,
            "rotate",
            _THREADS,
            **rotation.constants(),
            OCTETS=x.width // 8,
            NORM=bool(norm),
            INVERSE=inverse,
            HALF_INPUT=x.item_bytes == 2,
            HALF_OUTPUT=y.item_bytes == 2,
        ),
        (ceil_div(x.width, LARGEST_BLOCK), x.rows),
        {"x": x, "norm": norm.weight if norm else None, "signs": rotation.signs, "y": y},
        {"epsilon": norm.epsilon if norm else 0.0},
        bytes=x.size + y.size,
    )
    return y
