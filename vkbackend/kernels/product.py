"""Products with weights, as models call them. See shaders/product.glsl."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from vkbackend.formats.tensor_types import FLOAT_TYPES
from vkbackend.graph.tensor import Tensor
from vkbackend.kernels.builder import MATVEC_ROWS, Builder
from vkbackend.kernels.matmul import matmul
from vkbackend.kernels.matvec import matvec
from vkbackend.kernels.product_shape import Product
from vkbackend.kernels.rows import Norm, rms_norm
from vkbackend.kernels.weights import Matrix

_MATRICES_AT_ONCE = 4


class Projection(NamedTuple):
    """Several products side by side, and the column where each starts."""

    tensor: Tensor
    columns: tuple[int, ...]


def project(g: Builder, x: Tensor, *matrices: Matrix, norm: Norm | None = None) -> Projection:
    *columns, width = accumulate((matrix.columns for matrix in matrices), initial=0)
    y = g.temporary(x.rows, width)
    _run(g, x, y, _side_by_side(x, matrices, columns, add=False), norm)
    return Projection(y, tuple(columns))


def add_linear(g: Builder, residual: Tensor, x: Tensor, matrix: Matrix) -> None:
    """residual += x Wᵀ"""
    _run(g, x, residual, _side_by_side(x, [matrix], [0], add=True), None)


def swiglu(g: Builder, x: Tensor, gate: Matrix, up: Matrix, *, norm: Norm | None = None) -> Tensor:
    y, pairs = g.operand(x.rows, gate.columns), zip(gate.parts, up.parts, strict=True)
    _run(g, x, y, [Product(pair, (pair[0].rows.start,), gated=True) for pair in pairs], norm)
    return y


def _side_by_side(x: Tensor, matrices: Sequence[Matrix], columns: Sequence[int], *, add: bool) -> list[Product]:
    # Beside floats, quantized weights would lose the integer path for a few tokens.
    kinds: dict[bool, list[tuple[int, int]]] = {}
    for index, matrix in enumerate(matrices):
        apart = x.rows <= MATVEC_ROWS and matrix.parts[0].type.name in FLOAT_TYPES
        kinds.setdefault(apart, []).extend((index, number) for number in range(len(matrix.parts)))
    products = []
    for members in kinds.values():
        for first in range(0, len(members), _MATRICES_AT_ONCE):
            chosen = [(matrices[i].parts[n], columns[i]) for i, n in members[first : first + _MATRICES_AT_ONCE]]
            starts = tuple(column + part.rows.start for part, column in chosen)
            products.append(Product(tuple(part for part, _ in chosen), starts, add=add))
    return products


def _run(g: Builder, x: Tensor, y: Tensor, products: Sequence[Product], norm: Norm | None) -> None:
    if x.rows <= MATVEC_ROWS:
        for product in products:
            matvec(g, x, y, product, norm)
    else:
        x = rms_norm(g, x, norm) if norm else x
        for product in products:
            matmul(g, x, y, product, may_split=len(products) == 1)
