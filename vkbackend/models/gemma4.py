"""Gemma 4: Gemma 3 with two head sizes, layers that share a cache, and an input of its own for each layer."""

import math
from functools import partial

import numpy as np

from vkbackend.graph.tensor import Tensor
from vkbackend.kernels.attention import Sight
from vkbackend.kernels.builder import Builder
from vkbackend.kernels.cache import LayerCache
from vkbackend.kernels.linear import project
from vkbackend.kernels.router import Router, Scores
from vkbackend.kernels.rows import add_normalised, gelu_times, output_rows, rms_norm
from vkbackend.kernels.weights import Matrix, embed
from vkbackend.models.decoder import Block, Decoder, Layer
from vkbackend.models.inventory import Inventory
from vkbackend.models.layers.blocks import AttentionStyle, Branch, FeedForward, SelfAttention, head_size
from vkbackend.models.layers.moe import MoE
from vkbackend.models.layers.rope import load_rope


class Gemma4(Decoder):
    def __init__(self, store: Inventory) -> None:
        numbers = store.numbers
        width, layers = numbers.count("embedding_length"), numbers.count("block_count")
        self._input_width = numbers.count("embedding_length_per_layer_input", 0, least=0)
        with_cache = layers - numbers.count("attention.shared_kv_layers", 0, least=0, most=layers - 1)
        styles = {slides: _style(store, slides) for slides in (False, True)}
        caches: dict[bool, LayerCache] = {}
        blocks: list[Block] = []
        for index in range(layers):
            slides = bool(numbers.count("attention.sliding_window_pattern", least=0, most=1, layer=index))
            numbers.require(
                index < with_cache or slides in caches, "a layer with no earlier cache of its kind to share"
            )
            mix = SelfAttention(store, index, styles[slides], caches[slides] if index >= with_cache else None)
            caches[slides] = mix.heads.cache
            blocks.append((mix, self._rest_of_block(store, index)))
        super().__init__(store, blocks, embedding_scale=math.sqrt(width))

        if self._input_width:
            columns = layers * self._input_width
            self._input_embd = store.matrix("per_layer_token_embd.weight", self.vocab_size, columns)
            self.lookup_tables.append(self._input_embd)
            self._input_proj = store.matrix("per_layer_model_proj.weight", columns, width)
            # The projection should be divided by √width, which a norm notices only in its epsilon.
            norm = store.norm("per_layer_proj_norm.weight", self._input_width)
            self._input_norm = norm._replace(epsilon=norm.epsilon * width)
            self._half_root = store.table(1, lambda _: np.array([0.5**0.5], np.float32))

    def embed(self, g: Builder) -> Tensor:
        x = super().embed(g)
        if self._input_width:
            self._inputs = embed(g, self._input_embd, math.sqrt(self._input_width))
            projected = project(g, x, self._input_proj).tensor
            rows = x.rows * len(self.blocks)
            inputs, projected = (
                each._replace(rows=rows, width=self._input_width) for each in (self._inputs, projected)
            )
            add_normalised(g, inputs, projected, self._input_norm, self._half_root)
        return x

    def resume(self, g: Builder) -> list[Tensor]:
        if self._input_width:
            self._inputs = g.temporary(g.shape.rows, len(self.blocks) * self._input_width)
        return self.carried(*super().resume(g))

    def carried(self, x: Tensor) -> list[Tensor]:
        return [x, self._inputs] if self._input_width else [x]

    def _output_rows(self, g: Builder, x: Tensor) -> Tensor:
        if self._input_width:
            self._inputs = output_rows(g, self._inputs)
        return output_rows(g, x)

    def _rest_of_block(self, store: Inventory, index: int) -> Layer:
        block, width = f"blk.{index}", store.numbers.count("embedding_length")
        mixed, name = store.numbers.get("expert_count"), f"{block}.layer_output_scale.weight"
        feed_forward = _DenseAndExperts(store, index) if mixed else FeedForward(store, index, gemma=True)
        factor = store.floats(store.info(name, 1)) if name in store.tensors else None
        if not self._input_width:
            feed_forward.output = feed_forward.output._replace(factor=factor)
            return feed_forward
        gate = store.matrix(f"{block}.inp_gate.weight", self._input_width, width)
        proj = store.matrix(f"{block}.proj.weight", width, self._input_width)
        output = Branch(proj, store.norm(f"{block}.post_norm.weight", width), factor)
        return partial(self._with_own_input, feed_forward, gate, output, index)

    def _with_own_input(
        self, feed_forward: FeedForward, gate: Matrix, output: Branch, index: int, g: Builder, x: Tensor
    ) -> None:
        feed_forward(g, x)
        output.add(g, x, gelu_times(g, project(g, x, gate).tensor, self._inputs, index * self._input_width))


class _DenseAndExperts(FeedForward):
    """Both read the residual stream, and their normalised results are added up."""

    def __init__(self, store: Inventory, index: int) -> None:
        super().__init__(store, index, gemma=True)
        block, width = f"blk.{index}", store.numbers.count("embedding_length")
        self._norms = [store.norm(f"{block}.post_ffw_norm_{number}.weight", width) for number in (1, 2)]
        factors = store.floats(store.info(f"{block}.ffn_down_exps.scale", store.numbers.count("expert_count")))
        self._experts = MoE(store, index, "pre_ffw_norm_2", router=Router(Scores.SCALED_SOFTMAX, factors), gelu=True)
        weight = store.floats(store.info(f"{block}.ffn_gate_inp.scale", width), factor=width**-0.5)
        self._experts.router_norm = self.norm._replace(weight=weight)

    def __call__(self, g: Builder, x: Tensor) -> None:
        both, mixed = g.temporary(x.rows, x.width), g.temporary(x.rows, x.width)
        rms_norm(g, project(g, self.hidden(g, x), self.output.matrix).tensor, self._norms[0], both)
        self._experts(g, x, mixed)
        add_normalised(g, both, mixed, self._norms[1])
        assert self.output.norm
        add_normalised(g, x, both, self.output.norm, self.output.factor)


def _style(store: Inventory, slides: bool) -> AttentionStyle:
    size, sliding = head_size(store, "_swa" * slides), store.numbers.count("attention.sliding_window") * slides
    rope = load_rope(store, size, halves=True, sliding=slides)
    # The small models, which are those with an input for each layer, read an image causally.
    sight = Sight.IMAGES if slides and not store.numbers.get("embedding_length_per_layer_input") else Sight.CAUSAL
    return AttentionStyle(size, rope, True, sliding=sliding, scale=1.0, value_norm=True, post_norm=True, sight=sight)
