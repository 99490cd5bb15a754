"""Products with a matrix for each head, which run as a mixture whose experts are the heads."""

from typing import NamedTuple

from vkalloc import align_up
from vkbackend.graph.tensor import Tensor
from vkbackend.kernels.builder import Builder, make_pipeline
from vkbackend.kernels.linear import multiply
from vkbackend.kernels.linear_shape import Product, Routing
from vkbackend.kernels.matmul import expert_tile_tokens
from vkbackend.kernels.matvec import Pieces, matvec
from vkbackend.kernels.target import DECODE_ROWS
from vkbackend.kernels.weights import Matrix


class Heads(NamedTuple):
    """Where a piece of each head of each token lies in a tensor. Sizes count values, and are multiples of 8."""

    tensor: Tensor
    tokens: int
    heads: int
    size: int
    start: int
    token_stride: int
    head_stride: int

    @classmethod
    def of(cls, tensor: Tensor, heads: int, size: int) -> "Heads":
        """Each row starts with one token's heads."""
        return cls(tensor, tensor.rows, heads, size, 0, tensor.width, size)

    def piece(self, start: int, size: int) -> "Heads":
        return self._replace(start=self.start + start, size=size)

    @property
    def in_token_order(self) -> bool:
        """Whether one stride leads through all the heads of all the tokens."""
        return self.tokens == 1 or self.token_stride == self.heads * self.head_stride

    @property
    def octets(self) -> tuple[int, int, int]:
        return self.start // 8, self.token_stride // 8, self.head_stride // 8


def project_heads(g: Builder, x: Heads, matrix: Matrix) -> Heads:
    """`matrix` has the rows of one head after another's."""
    return (_for_a_batch if x.tokens > DECODE_ROWS else _for_a_few)(g, x, matrix, matrix.rows // x.heads)


def as_rows(g: Builder, x: Heads) -> Tensor:
    """Returns a tensor with a row for each token, for a product."""
    width = x.heads * x.size
    if x.in_token_order and x.head_stride == x.size and not x.start:
        return x.tensor._replace(rows=x.tokens, width=width)
    return _move(g, x, Heads.of(g.operand(x.tokens, width), x.heads, x.size)).tensor


def _for_a_few(g: Builder, x: Heads, matrix: Matrix, size: int) -> Heads:
    """Each head of each token is a product of its own, which reads its input where it lies."""
    if x.tensor.item_bytes == 2 or not x.in_token_order:
        x = _move(g, x, Heads.of(g.temporary(x.tokens, x.heads * x.size), x.heads, x.size))
    y = g.temporary(x.tokens * x.heads, size)
    routing, pieces = Routing(None, size, size, y.rows), Pieces(x.start, x.head_stride, x.size)
    for part in matrix.parts:
        matvec(g, x.tensor, y, Product((part,), (0,), routing=routing), None, pieces)
    return Heads.of(y._replace(rows=x.tokens, width=x.heads * size), x.heads, size)


def _for_a_batch(g: Builder, x: Heads, matrix: Matrix, size: int) -> Heads:
    """The input is sorted by head, and so is the result."""
    tile = expert_tile_tokens(g.target, x.tokens * x.heads, x.heads)
    tokens = align_up(x.tokens, tile)
    rows = x.heads * tokens

    def by_head(tensor: Tensor) -> Heads:
        return Heads(tensor, tokens, x.heads, tensor.width, 0, tensor.width, tokens * tensor.width)

    inputs, y = g.operand(rows, x.size), g.temporary(rows, size)
    routing = Routing(g.temporary(rows // tile, 2), size, size, x.heads * x.tokens, tile)
    _move(g, x, by_head(inputs), routing)
    multiply(g, inputs, y, [Product((part,), (0,), routing=routing) for part in matrix.parts], None)
    return by_head(y)._replace(tokens=x.tokens)


def _move(g: Builder, source: Heads, target: Heads, routing: Routing | None = None) -> Heads:
    """See shaders/attention/move_heads.comp."""
    constants = {"HALF_INPUT": source.tensor.item_bytes == 2, "HALF_OUTPUT": target.tensor.item_bytes == 2}
    g.add(
        make_pipeline(g.target, "move_heads", 64, **constants, TILE=routing.tile_tokens if routing else 0),
        (target.heads, target.tokens),
        {"x": source.tensor, "y": target.tensor, "routing": routing.table if routing else None},
        {"octets": source.size // 8, "source": source.octets, "tokens": source.tokens, "target": target.octets}
        | {"padded_tokens": target.tokens},
        bytes=8 * target.tokens * target.heads * source.size,
    )
    return target
