"""BERT: learnt positions, attention both ways, and a LayerNorm after each layer. It only encodes."""

from vkbackend.graph.tensor import Tensor
from vkbackend.kernels.attention import Attention, Rope, Sight, attention
from vkbackend.kernels.builder import Builder
from vkbackend.kernels.encoding import Function, PositionKind, Positions, activate, add_positions, layer_norm
from vkbackend.kernels.linear import Projection, add_linear, project
from vkbackend.kernels.rows import add_bias
from vkbackend.kernels.weights import UNIT
from vkbackend.models.decoder import Block, Decoder
from vkbackend.models.inventory import Inventory
from vkbackend.models.layers.blocks import Attending, head_size, project_parts


class Bert(Decoder):
    generates = False

    def __init__(self, store: Inventory) -> None:
        numbers = store.numbers
        width, heads = numbers.count("embedding_length"), numbers.count("attention.head_count")
        numbers.require(not numbers.get("attention.causal"), "causal attention in a bert model")
        numbers.require(width % UNIT == 0 and heads * head_size(store) == width, f"{heads} heads in a width of {width}")
        # A text is read in one step, so its keys are dead after each layer, and one cache serves them all.
        layer = Attention(heads, store.slots.cache(heads, width // heads), Rope(), sight=Sight.TWO_WAY)
        blocks: list[Block] = [
            (_SelfAttention(store, f"blk.{index}", layer), _FeedForward(store, f"blk.{index}"))
            for index in range(numbers.count("block_count"))
        ]
        super().__init__(store, blocks)
        tables = {"position_embd": numbers.count("context_length"), "token_types": 2}
        first, second = (store.floats(store.info(f"{name}.weight", rows, width)) for name, rows in tables.items())
        self._positions = Positions(PositionKind.TEXT, first, second)
        self._embedding_norm = store.layer_norm("token_embd_norm", width)

    def embed(self, g: Builder) -> Tensor:
        x = super().embed(g)
        add_positions(g, x, self._positions, g.shape.groups[-1])
        return layer_norm(g, x, self._embedding_norm, in_place=True)

    def normalised(self, g: Builder, hidden: Tensor) -> Tensor:
        return hidden


class _Ending:
    """The matrix that ends a layer, and the norm of the residual stream after it."""

    def __init__(self, store: Inventory, name: str, norm_name: str, inputs: int) -> None:
        width = store.numbers.count("embedding_length")
        self._matrix, self._bias = store.matrix(f"{name}.weight", width, inputs), store.bias(name, width)
        self._norm = store.layer_norm(norm_name, width)

    def add(self, g: Builder, x: Tensor, hidden: Tensor) -> None:
        add_linear(g, x, hidden, self._matrix)
        layer_norm(g, x, self._norm, self._bias, in_place=True)


class _SelfAttention(Attending):
    def __init__(self, store: Inventory, block: str, heads: Attention) -> None:
        width = store.numbers.count("embedding_length")
        parts = dict.fromkeys(("attn_q", "attn_k", "attn_v"), width)
        self.heads, self._inputs = heads, store.stacked(block, width, "attn_qkv", parts)
        biases = parts if len(self._inputs) > 1 else {"attn_qkv": 3 * width}
        self._bias = store.floats(*(store.info(f"{block}.{name}.bias", rows) for name, rows in biases.items()))
        self._ending = _Ending(store, f"{block}.attn_output", f"{block}.attn_output_norm", width)

    def __call__(self, g: Builder, x: Tensor) -> None:
        self._ending.add(g, x, attention(g, self._project(g, x), self.heads))

    def _project(self, g: Builder, x: Tensor) -> Projection:
        qkv = project_parts(g, x, self._inputs, None)
        add_bias(g, qkv.tensor, self._bias)
        return qkv


class _FeedForward:
    def __init__(self, store: Inventory, block: str) -> None:
        width, hidden = store.numbers.count("embedding_length"), store.numbers.count("feed_forward_length")
        self._up, self._bias = (
            store.matrix(f"{block}.ffn_up.weight", hidden, width),
            store.bias(f"{block}.ffn_up", hidden),
        )
        self._ending = _Ending(store, f"{block}.ffn_down", f"{block}.layer_output_norm", hidden)

    def __call__(self, g: Builder, x: Tensor) -> None:
        self._ending.add(g, x, activate(g, project(g, x, self._up).tensor, Function.GELU_ERF, bias=self._bias))
