"""Qwen 3.5: Gated DeltaNet blocks, with gated attention in every few."""

from vkbackend.graph.tensor import Tensor
from vkbackend.kernels.builder import Builder
from vkbackend.kernels.delta import CONVOLUTION_TAPS, HEAD_SIZES, DeltaNet, delta_net
from vkbackend.kernels.product import add_linear, project
from vkbackend.models.decoder import Decoder, Layer
from vkbackend.models.inventory import Inventory
from vkbackend.models.layers import FeedForward, SelfAttention, head_size
from vkbackend.models.rope import load_rope


def qwen35(store: Inventory) -> Decoder:
    numbers, rope = store.numbers, load_rope(store, head_size(store), halves=True)
    interval, count = numbers.count("full_attention_interval", 4), numbers.count("block_count")
    blocks: list[tuple[Layer, Layer]] = []
    # A draft head comes last, and the trunk skips it.
    for index in range(count - numbers.count("nextn_predict_layers", 0, least=0, most=count - 1)):
        name, attends = f"blk.{index}", (index + 1) % interval == 0
        mix = SelfAttention(store, name, rope, head_norms=True, gated=True) if attends else GatedDeltaNet(store, name)
        blocks.append((mix, FeedForward(store, name, "post_attention_norm")))
    return Decoder(store, blocks)


class GatedDeltaNet:
    def __init__(self, store: Inventory, block: str) -> None:
        numbers = store.numbers
        width, size = numbers.count("embedding_length"), numbers.count("ssm.state_size")
        key_heads, value_heads = numbers.count("ssm.group_count"), numbers.count("ssm.time_step_rank")
        numbers.require(size in HEAD_SIZES, f"DeltaNet heads of size {size}")
        numbers.require(value_heads % key_heads == 0, f"{value_heads} value heads over {key_heads} key heads")
        values, channels = value_heads * size, (2 * key_heads + value_heads) * size
        self.attn_norm = store.norm(f"{block}.attn_norm.weight", width)
        self.attn_qkv = store.matrix(f"{block}.attn_qkv.weight", channels, width)
        self.attn_gate = store.matrix(f"{block}.attn_gate.weight", values, width)
        self.ssm_beta = store.matrix(f"{block}.ssm_beta.weight", value_heads, width)
        self.ssm_alpha = store.matrix(f"{block}.ssm_alpha.weight", value_heads, width)
        self.ssm_out = store.matrix(f"{block}.ssm_out.weight", width, values)
        self.heads = DeltaNet(
            key_heads,
            value_heads,
            size,
            taps=store.floats(store.info(f"{block}.ssm_conv1d.weight", channels, CONVOLUTION_TAPS)),
            rates=store.floats(*(store.info(f"{block}.{name}", value_heads) for name in ("ssm_a", "ssm_dt.bias"))),
            norm=store.norm(f"{block}.ssm_norm.weight", size),
            history=store.state(CONVOLUTION_TAPS, channels),
            state=store.state(values, size),
        )

    def __call__(self, g: Builder, x: Tensor) -> None:
        projected = project(g, x, self.attn_qkv, self.attn_gate, self.ssm_beta, self.ssm_alpha, norm=self.attn_norm)
        add_linear(g, x, delta_net(g, projected, self.heads), self.ssm_out)
