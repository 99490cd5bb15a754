"""Layers that architectures share. Each declares its weights, and adds its result to the residual stream."""

from vkbackend.errors import Error
from vkbackend.graph.tensor import Tensor
from vkbackend.kernels.attention import Attention, Rope, attention
from vkbackend.kernels.builder import Builder
from vkbackend.kernels.cache import is_quantized
from vkbackend.kernels.product import add_linear, project, swiglu
from vkbackend.models.inventory import Inventory

_LARGEST_HEAD = 512


def head_size(store: Inventory) -> int:
    numbers = store.numbers
    usual = numbers.count("embedding_length") // numbers.count("attention.head_count")
    size = numbers.count("attention.key_length", usual)
    numbers.require(size == numbers.count("attention.value_length", size), "keys and values of different sizes")
    numbers.require(size % 8 == 0 and size <= _LARGEST_HEAD, f"heads of size {size}")
    for flag, kind in zip(("-ctk", "-ctv"), store.context.cache_types, strict=True):
        if is_quantized(kind) and size % 32:
            raise Error(f"{flag} {kind} needs a head size that is a multiple of 32, not {size}; use {flag} f16")
    return size


class SelfAttention:
    def __init__(
        self, store: Inventory, block: str, rope: Rope, *, head_norms: bool = False, gated: bool = False
    ) -> None:
        numbers, size = store.numbers, head_size(store)
        width, heads = numbers.count("embedding_length"), numbers.count("attention.head_count")
        kv_heads = numbers.count("attention.head_count_kv", heads)
        numbers.require(heads % kv_heads == 0, f"{heads} heads over {kv_heads} KV heads")
        self.attn_norm = store.norm(f"{block}.attn_norm.weight", width)
        self.attn_q = store.matrix(f"{block}.attn_q.weight", heads * size * (2 if gated else 1), width)
        self.attn_k = store.matrix(f"{block}.attn_k.weight", kv_heads * size, width)
        self.attn_v = store.matrix(f"{block}.attn_v.weight", kv_heads * size, width)
        self.attn_output = store.matrix(f"{block}.attn_output.weight", width, heads * size)
        norms = None
        if head_norms:
            norms = store.norm(f"{block}.attn_q_norm.weight", size), store.norm(f"{block}.attn_k_norm.weight", size)
        self.heads = Attention(heads, store.cache(kv_heads, size), rope, norms, gated)

    def __call__(self, g: Builder, x: Tensor) -> None:
        qkv = project(g, x, self.attn_q, self.attn_k, self.attn_v, norm=self.attn_norm)
        add_linear(g, x, attention(g, qkv, self.heads), self.attn_output)


class FeedForward:
    def __init__(self, store: Inventory, block: str, norm_name: str = "ffn_norm") -> None:
        width, hidden = store.numbers.count("embedding_length"), store.numbers.count("feed_forward_length")
        gate, up = f"{block}.ffn_gate.weight", f"{block}.ffn_up.weight"
        self.norm = store.norm(f"{block}.{norm_name}.weight", width)
        self.ffn_gate, self.ffn_up = store.matrix(gate, hidden, width, up), store.matrix(up, hidden, width, gate)
        self.ffn_down = store.matrix(f"{block}.ffn_down.weight", width, hidden)

    def __call__(self, g: Builder, x: Tensor) -> None:
        add_linear(g, x, swiglu(g, x, self.ffn_gate, self.ffn_up, norm=self.norm), self.ffn_down)
