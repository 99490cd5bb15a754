"""What one dispatch of a product kernel multiplies by, in the terms of shaders/product.glsl."""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from vkbackend.graph.tensor import Tensor
from vkbackend.kernels.weights import UNIT, Part


class Product(NamedTuple):
    parts: Sequence[Part]
    columns: Sequence[int]
    """Where each output starts in a row of y. A gated pair has one output."""
    gated: bool = False
    add: bool = False

    @property
    def output_rows(self) -> list[int]:
        return [part.tensor.rows for part in self.parts[: len(self.columns)]]

    def constants(self, width: int) -> dict[str, int]:
        types = {f"TYPE{index}": part.type.id for index, part in enumerate(self.parts)}
        return {"UNITS": width // UNIT, "MATRICES": len(self.parts), "GATED": self.gated, "ADD": self.add, **types}

    def tensors(self) -> dict[str, Tensor | None]:
        return {f"w{index}": part.tensor for index, part in enumerate(self.parts)}

    def parameters(self, y: Tensor, groups: Iterable[int]) -> dict[str, Any]:
        """`groups` has the workgroups that each output gets."""
        return {
            "y_stride": y.width,
            "rows": _four(self.output_rows),
            "columns": _four(self.columns),
            "group_ends": _four(list(accumulate(groups))),
        }

    def work(self, x: Tensor) -> dict[str, Any]:
        rows = sum(part.tensor.rows for part in self.parts)
        types = "+".join(dict.fromkeys(part.type.name for part in self.parts))
        return {
            "bytes": sum(part.tensor.size for part in self.parts),
            "flops": 2 * x.rows * x.width * rows,
            "detail": f"{rows}x{x.width} {types}",
        }


def _four(values: Sequence[int]) -> tuple[int, ...]:
    return (*values, *[values[-1]] * (4 - len(values)))
