"""Weight matrices on the device, in the layout of shaders/weights/layout.glsl."""

from __future__ import annotations

from typing import NamedTuple

from vkalloc import Limits, align_up, split_rows
from vkbackend.formats.tensor_types import FLOAT_TYPES, TensorType
from vkbackend.graph.tensor import Role, Tensor
from vkbackend.kernels.builder import Builder, make_pipeline
from vkbackend.kernels.target import ceil_div

WEIGHT_TYPES = (*FLOAT_TYPES, "Q4_0", "Q5_0", "Q8_0", "Q4_K", "Q5_K", "Q6_K")
UNIT = 32
"""The values of a row that are decoded together."""
BAND = 8
ROW_MULTIPLE = 16


class Part(NamedTuple):
    """The rows of a matrix that one binding holds. The tensor's rows are padded, and counted in bytes."""

    rows: range
    tensor: Tensor
    type: TensorType


class Matrix(NamedTuple):
    rows: int
    width: int
    parts: list[Part]

    @classmethod
    def new(cls, rows: int, width: int, kind: TensorType, limits: Limits, partner: TensorType | None = None) -> Matrix:
        """Two matrices that name each other's type as `partner` split at the same rows."""
        row_bytes = kind.row_bytes(width)
        spans = split_rows(rows, max(row_bytes, (partner or kind).row_bytes(width)), limits, ROW_MULTIPLE)
        tensors = (Tensor.new(Role.WEIGHTS, align_up(len(span), ROW_MULTIPLE), row_bytes, 1) for span in spans)
        return cls(rows, width, [Part(span, tensor, kind) for span, tensor in zip(spans, tensors, strict=True)])

    @property
    def columns(self) -> int:
        """What its product takes in an output row."""
        return align_up(self.rows, ROW_MULTIPLE)


def repack(g: Builder, source: Tensor, part: Part, width: int, first_row: int, rows: int) -> None:
    """`source` holds `rows` rows as in the file. They start at `first_row` of the part, a multiple of 16."""
    threads, units = g.target.threads(128), width // UNIT
    g.add(
        make_pipeline(g.target, "repack", threads, TYPE=part.type.id),
        (ceil_div(units * BAND, threads), align_up(rows, ROW_MULTIPLE) // BAND),
        {"source": source, "target": part.tensor},
        {"units": units, "rows": rows, "first_band": first_row // BAND},
        bytes=2 * source.size,
    )


def embed(g: Builder, matrix: Matrix) -> Tensor:
    y, threads, units = g.temporary(g.shape.rows, matrix.width), g.target.threads(64), matrix.width // UNIT
    for part in matrix.parts:
        g.add(
            make_pipeline(g.target, "embed", threads, UNITS=units, TYPE0=part.type.id),
            (ceil_div(units, threads), y.rows),
            {"w0": part.tensor, "y": y},
            {"first_row": part.rows.start, "rows": len(part.rows)},
            bytes=y.size,
        )
    return y
