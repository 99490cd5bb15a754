"""Layers that architectures share. Each declares its weights, and adds its result to the residual stream."""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

from vkbackend.errors import Error
from vkbackend.graph.tensor import Tensor
from vkbackend.kernels.attention import Attention, Latents, Rope, Sight, attention, write_inputs
from vkbackend.kernels.builder import Builder
from vkbackend.kernels.cache import KVARN, KVARN_HEAD_SIZES, LayerCache, is_quantized
from vkbackend.kernels.linear import Projection, add_linear, project, swiglu
from vkbackend.kernels.rows import Norm, add_bias, add_normalised
from vkbackend.kernels.weights import ROW_MULTIPLE, Matrix
from vkbackend.models.inventory import Inventory, Stacked

_LARGEST_HEAD = 512


def head_size(store: Inventory, key_suffix: str = "") -> int:
    numbers = store.numbers
    usual = numbers.count("embedding_length") // numbers.count("attention.head_count")
    size = numbers.count(f"attention.key_length{key_suffix}", usual)
    value_size = numbers.count(f"attention.value_length{key_suffix}", size)
    numbers.require(size == value_size, "keys and values of different sizes")
    numbers.require(size % 8 == 0 and size <= _LARGEST_HEAD, f"heads of size {size}")
    for flag, kind in zip(("-ctk", "-ctv"), store.context.cache_types, strict=True):
        if is_quantized(kind) and size % 32:
            raise Error(f"{flag} {kind} needs a head size that is a multiple of 32, not {size}; use {flag} f16")
    if KVARN in store.context.cache_types and size not in KVARN_HEAD_SIZES:
        other = "f16" if size % 32 else "q4_0"
        raise Error(f"{KVARN} needs a head size of 64, 128, 256 or 512, not {size}; use -ctk {other} -ctv {other}")
    return size


def slides(store: Inventory, index: int, usual_period: int) -> bool:
    """The pattern is a flag for each layer, or the period of those that don't slide."""
    key = "attention.sliding_window_pattern"
    if isinstance(store.numbers.get(key), list):
        return bool(store.numbers.count(key, least=0, most=1, layer=index))
    return (index + 1) % store.numbers.count(key, usual_period) != 0


def project_parts(g: Builder, x: Tensor, stacked: Stacked, norm: Norm | None) -> Projection:
    y, columns = project(g, x, *(matrix for matrix, _ in stacked), norm=norm)
    return Projection(y, tuple(first + row for first, (_, rows) in zip(columns, stacked, strict=True) for row in rows))


class Branch(NamedTuple):
    """The matrix that ends a layer, and what its result passes through on its way to the residual stream."""

    matrix: Matrix
    norm: Norm | None = None
    factor: Tensor | None = None
    """Scales the residual stream afterwards. It needs a norm."""
    bias: Tensor | None = None
    """It excludes a norm."""

    def add(self, g: Builder, x: Tensor, hidden: Tensor) -> None:
        if self.norm:
            add_normalised(g, x, project(g, hidden, self.matrix).tensor, self.norm, self.factor)
        else:
            add_linear(g, x, hidden, self.matrix)
            if self.bias:
                add_bias(g, x, self.bias)


class AttentionStyle(NamedTuple):
    size: int
    rope: Rope
    head_norms: bool = False
    gated: bool = False
    sliding: int = 0
    scale: float | None = None
    value_norm: bool = False
    """Such a layer may lack attn_v, and then takes its values from the keys' projection."""
    post_norm: bool = False
    sinks: bool = False
    biases: bool = False
    """Whether every matrix has one. Otherwise those of the inputs may."""
    sight: Sight = Sight.CAUSAL


class Attending(ABC):
    """A layer that has a KV cache."""

    heads: Attention

    @abstractmethod
    def __call__(self, g: Builder, x: Tensor) -> None: ...

    @abstractmethod
    def _project(self, g: Builder, x: Tensor) -> Projection | Latents: ...

    def fill_cache(self, g: Builder, x: Tensor) -> None:
        """Writes the keys and values, and attends to nothing."""
        qkv = self._project(g, x)
        for group in g.shape.groups:
            write_inputs(g, group, qkv, self.heads)


class SelfAttention(Attending):
    def __init__(self, store: Inventory, index: int, style: AttentionStyle, shared: LayerCache | None = None) -> None:
        """With `shared`, an earlier layer's cache, this one projects only queries."""
        numbers, block, size = store.numbers, f"blk.{index}", style.size
        width, heads = numbers.count("embedding_length"), numbers.count("attention.head_count", layer=index)
        kv_heads = shared.format.kv_heads if shared else numbers.count("attention.head_count_kv", heads, layer=index)
        numbers.require(heads % kv_heads == 0, f"{heads} heads over {kv_heads} KV heads")
        rows = {
            "attn_q": heads * size * (2 if style.gated else 1),
            "attn_k": kv_heads * size,
            "attn_v": kv_heads * size,
        }
        if shared:
            store.ignore(f"{block}.attn_k", f"{block}.attn_v")
            del rows["attn_k"], rows["attn_v"]
        elif style.value_norm and f"{block}.attn_v.weight" not in store.tensors:
            del rows["attn_v"]

        self.attn_norm = store.norm(f"{block}.attn_norm.weight", width)
        self.inputs = store.stacked(block, width, "attn_qkv", rows)
        self.bias = None
        if style.biases or f"{block}.attn_q.bias" in store.tensors:
            numbers.require(all(count % ROW_MULTIPLE == 0 for count in rows.values()), "biases on so few heads")
            self.bias = store.floats(*(store.info(f"{block}.{name}.bias", count) for name, count in rows.items()))
        post_norm = store.norm(f"{block}.post_attention_norm.weight", width) if style.post_norm else None
        self.output = Branch(store.matrix(f"{block}.attn_output.weight", width, heads * size), post_norm)
        if style.biases:
            self.output = self.output._replace(bias=store.floats(store.info(f"{block}.attn_output.bias", width)))
        norms = None
        if style.head_norms:
            query_norm = store.norm(f"{block}.attn_q_norm.weight", size)
            norms = query_norm, query_norm if shared else store.norm(f"{block}.attn_k_norm.weight", size)
        cache = shared or store.slots.cache(kv_heads, size, style.sliding)
        self.heads = Attention(
            heads, cache, style.rope, norms, style.gated, style.scale, style.value_norm, bool(shared), sight=style.sight
        )
        if style.sinks:
            sinks = store.floats(store.info(f"{block}.attn_sinks.weight", heads), factor=math.log2(math.e))
            self.heads = self.heads._replace(sinks=sinks)

    def __call__(self, g: Builder, x: Tensor) -> None:
        self.output.add(g, x, attention(g, self._project(g, x), self.heads))

    def _project(self, g: Builder, x: Tensor) -> Projection:
        qkv = project_parts(g, x, self.inputs, self.attn_norm)
        if self.bias:
            add_bias(g, qkv.tensor, self.bias)
        columns = (*qkv.columns, qkv.columns[-1], qkv.columns[-1])[:3]
        return Projection(qkv.tensor, columns)


class FeedForward:
    def __init__(self, store: Inventory, index: int, norm_name: str = "ffn_norm", *, gemma: bool = False) -> None:
        """Gemma's gates with GELU, and normalises its result."""
        numbers, block = store.numbers, f"blk.{index}"
        width, hidden = numbers.count("embedding_length"), numbers.count("feed_forward_length", layer=index)
        self.norm, self.gelu = store.norm(f"{block}.{norm_name}.weight", width), gemma
        self.ffn_gate, self.ffn_up = store.pair(f"{block}.ffn_gate.weight", f"{block}.ffn_up.weight", hidden, width)
        post_norm = store.norm(f"{block}.post_ffw_norm.weight", width) if gemma else None
        self.output = Branch(store.matrix(f"{block}.ffn_down.weight", width, hidden), post_norm)

    def __call__(self, g: Builder, x: Tensor) -> None:
        self.output.add(g, x, self.hidden(g, x))

    def hidden(self, g: Builder, x: Tensor) -> Tensor:
        return swiglu(g, x, self.ffn_gate, self.ffn_up, norm=self.norm, gelu=self.gelu)
