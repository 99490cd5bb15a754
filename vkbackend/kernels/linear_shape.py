"""What one dispatch of a product kernel multiplies by, in the terms of shaders/matmul/linear.glsl."""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from vkbackend.formats.tensor_types import FLOAT_TYPES, TensorType
from vkbackend.graph.tensor import Tensor
from vkbackend.kernels.target import Target, ceil_div
from vkbackend.kernels.weights import UNIT, Part


class Routing(NamedTuple):
    """For parts that hold experts."""

    table: Tensor | None
    """The choices for a few tokens; for a batch, their tiles and slots. With none, each token takes every expert."""
    expert_rows: int
    output_rows: int
    """Half of `expert_rows` where an expert holds both of a gated pair."""
    choices: int
    tile_tokens: int = 0
    has_slots: bool = False
    """Whether the table goes on with each slot's token."""


class Product(NamedTuple):
    parts: Sequence[Part]
    columns: Sequence[int]
    """Where each output starts in a row of y. A gated pair has one output."""
    gated: bool = False
    add: bool = False
    gelu: bool = False
    routing: Routing | None = None
    biases: Tensor | None = None
    """Of routed gated pairs, which then take gpt-oss's clamped activation."""
    exact: bool = False
    """Whether its input must not be rounded to 8 bits."""
    rotated: bool = False
    """Whether its input has passed through a Hadamard transform, which leaves it no outliers."""

    @property
    def output_rows(self) -> list[int]:
        if self.routing:
            return [self.routing.output_rows]
        return [part.tensor.rows for part in self.parts[: len(self.columns)]]

    @property
    def has_floats(self) -> bool:
        return any(part.type.name in FLOAT_TYPES for part in self.parts)

    @property
    def bits(self) -> float:
        """The most that a weight takes."""
        return max(8 * part.type.block_bytes / part.type.block_values for part in self.parts)

    @property
    def light(self) -> bool:
        """Whether a weight takes no more bits than in Q4_K."""
        return self.bits <= 4.5

    @property
    def unit_registers(self) -> int:
        """The most that a unit of these weights takes as loaded: its own bits, and all that its block shares."""
        return max(_unit_registers(part.type) for part in self.parts)

    def suits_direct_kernels(self, target: Target, width: int) -> bool:
        """Floats would take too many registers, and have nothing to decode. See shaders/include/direct.glsl."""
        return target.fills_matrices and not self.has_floats and width % (4 * UNIT) == 0

    def constants(self, width: int) -> dict[str, int]:
        types = {f"TYPE{index}": part.type.id for index, part in enumerate(self.parts)}
        return {"UNITS": width // UNIT, "MATRICES": len(self.parts), "GATED": self.gated, "ADD": self.add, **types} | {
            "GELU_GATE": self.gelu,
            "CLAMPED": bool(self.biases),
            "ROUTED": bool(self.routing),
        }

    def tensors(self) -> dict[str, Tensor | None]:
        codebook = next((part.codebook for part in self.parts if part.codebook), None)
        weights = {f"w{index}": part.tensor for index, part in enumerate(self.parts)}
        return {"w2": self.biases, "w3": self.routing.table if self.routing else None, "codebook": codebook, **weights}

    def parameters(self, y: Tensor, groups: Iterable[int]) -> dict[str, Any]:
        """`groups` has the workgroups that each output gets."""
        experts = {}
        if routing := self.routing:
            held = self.parts[0].rows
            experts = {
                "first_expert": held.start // routing.expert_rows,
                "experts": len(held) // routing.expert_rows,
                "expert_rows": routing.expert_rows,
                "partner_row": routing.expert_rows - routing.output_rows,
            }
        return experts | {
            "y_stride": y.width,
            "rows": _four(self.output_rows),
            "columns": _four(self.columns),
            "group_ends": _four(list(accumulate(groups))),
        }

    def work(self, x: Tensor) -> dict[str, Any]:
        rows, tokens = sum(part.tensor.rows for part in self.parts), x.rows
        sizes = [part.tensor.size for part in self.parts]
        if routing := self.routing:
            rows, tokens = routing.output_rows * len(self.parts), routing.choices
            read = routing.output_rows * min(tokens, len(self.parts[0].rows) // routing.expert_rows)
            sizes = [read * part.tensor.row_bytes for part in self.parts]
        types = "+".join(dict.fromkeys(part.type.name for part in self.parts))
        return {
            "bytes": sum(sizes),
            "flops": 2 * tokens * x.width * rows,
            "detail": f"{rows}x{x.width} {types}",
        }


def _unit_registers(kind: TensorType) -> int:
    own = (
        ceil_div(kind.block_bytes * UNIT, 4 * max(UNIT, kind.block_values))
        if kind.block_values > 1
        else 8 * kind.block_bytes
    )
    return own + (4 if kind.block_values > UNIT else 0)


def _four(values: Sequence[int]) -> tuple[int, ...]:
    return (*values, *[values[-1]] * (4 - len(values)))
