"""Products with weights, as models call them. See shaders/matmul/linear.glsl."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from vkbackend.device.capabilities import Tier
from vkbackend.formats.tensor_types import FLOAT_TYPES
from vkbackend.graph.tensor import Role, Tensor
from vkbackend.kernels.builder import Builder
from vkbackend.kernels.linear_shape import Product
from vkbackend.kernels.matmul import matmul
from vkbackend.kernels.matmul_small import MOST_TOKENS, matmul_small
from vkbackend.kernels.matvec import can_rotate, matvec
from vkbackend.kernels.rotation import Rotation, rotate
from vkbackend.kernels.rows import Norm, as_operand, copy, rms_norm
from vkbackend.kernels.target import DECODE_ROWS
from vkbackend.kernels.weights import Matrix, Part

_MATRICES_AT_ONCE = 4
_TOKENS_IN_ONE_TILE = 64


class Projection(NamedTuple):
    """Several products side by side, and the column where each starts."""

    tensor: Tensor
    columns: tuple[int, ...]


def project(g: Builder, x: Tensor, *matrices: Matrix, norm: Norm | None = None, exact: bool = False) -> Projection:
    *columns, width = accumulate((matrix.columns for matrix in matrices), initial=0)
    y = g.temporary(x.rows, width)
    # Products that need no rotation come first, and run beside it.
    for rotation in sorted(dict.fromkeys(matrix.rotation for matrix in matrices), key=bool):
        placed = [
            (matrix, column) for matrix, column in zip(matrices, columns, strict=True) if matrix.rotation == rotation
        ]
        products = [product._replace(exact=exact) for product in _side_by_side(g, x, placed, add=False)]
        multiply(g, x, y, products, norm, rotation, fills_y=len(products) == 1 and len(placed) == len(matrices))
    return Projection(y, tuple(columns))


def add_linear(g: Builder, residual: Tensor, x: Tensor, matrix: Matrix) -> None:
    """residual += x Wᵀ"""
    products = _side_by_side(g, x, [(matrix, 0)], add=True)
    multiply(g, x, residual, products, None, matrix.rotation, fills_y=len(products) == 1)


def swiglu(g: Builder, x: Tensor, gate: Matrix, up: Matrix, *, norm: Norm | None = None, gelu: bool = False) -> Tensor:
    y, pairs = g.operand(x.rows, gate.columns), zip(gate.parts, up.parts, strict=True)
    products = [Product(pair, (pair[0].rows.start,), gated=True, gelu=gelu) for pair in pairs]
    multiply(g, x, y, products, norm, gate.rotation, fills_y=len(products) == 1)
    return y


def normalised_once(g: Builder, x: Tensor, norm: Norm) -> tuple[Tensor, Norm | None]:
    """Returns the input and the norm for several products. Only those for a few tokens normalise for nothing."""
    return (rms_norm(g, x, norm), None) if x.rows > DECODE_ROWS else (x, norm)


def multiply(
    g: Builder,
    x: Tensor,
    y: Tensor,
    products: Sequence[Product],
    norm: Norm | None,
    rotation: Rotation | None = None,
    *,
    fills_y: bool = False,
) -> None:
    """`fills_y` says that one product writes all of y."""
    if rotation:
        products = [product._replace(rotated=True) for product in products]
        # Beside another product, a dispatch that rotates costs no time.
        if fills_y and can_rotate(g.target, x, y, products[0], rotation):
            matvec(g, x, y, products[0], norm, rotation=rotation)
            return
        x, norm = rotate(g, x, rotation, norm), None
    routing = products[0].routing
    batched = routing.tile_tokens if routing else not _row_by_row(g, x)
    if not batched:
        for product in products:
            matvec(g, x, y, product, norm)
    else:
        x = rms_norm(g, x, norm) if norm else as_operand(g, x)
        for product in products:
            if g.target.tier == Tier.COOPMAT and not routing and x.rows <= MOST_TOKENS:
                matmul_small(g, x, y, product)
            else:
                matmul(g, x, y, _on_device(g, x, product), may_split=fills_y)


def _row_by_row(g: Builder, x: Tensor) -> bool:
    """For a few tokens in f32, a dispatch that made an operand of them would cost more than matrix cores save."""
    return x.item_bytes == 4 and x.rows <= g.target.matvec_rows


def _on_device(g: Builder, x: Tensor, product: Product) -> Product:
    """Each tile of tokens reads all the weights. So for several, those in host memory cross the bus first, once."""
    if product.routing or x.rows <= _TOKENS_IN_ONE_TILE or not g.target.has_bus:
        return product
    parts = list(product.parts)
    for index, part in enumerate(parts):
        if part.tensor.buffer.role is Role.HOST_WEIGHTS:
            parts[index] = part._replace(tensor=g.temporary(part.tensor.rows, part.tensor.width, 1))
            copy(g, part.tensor, parts[index].tensor, part.tensor.size)
    return product._replace(parts=parts)


def _side_by_side(g: Builder, x: Tensor, placed: Sequence[tuple[Matrix, int]], *, add: bool) -> list[Product]:
    # Beside floats, quantized weights would lose their integer path.
    kinds: dict[bool, list[tuple[Part, int]]] = {}
    for matrix, column in placed:
        apart = (_row_by_row(g, x) or g.target.rounds_batches) and matrix.parts[0].type.name in FLOAT_TYPES
        kinds.setdefault(apart, []).extend((part, column + part.rows.start) for part in matrix.parts)
    products = []
    for members in kinds.values():
        for first in range(0, len(members), _MATRICES_AT_ONCE):
            parts, starts = zip(*members[first : first + _MATRICES_AT_ONCE], strict=True)
            products.append(Product(parts, starts, add=add))
    return products
