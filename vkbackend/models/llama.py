"""Llama and its relatives: grouped-query attention and SwiGLU."""

from vkbackend.models.decoder import Decoder
from vkbackend.models.inventory import Inventory
from vkbackend.models.layers import FeedForward, SelfAttention, head_size
from vkbackend.models.rope import load_rope


def llama(store: Inventory) -> Decoder:
    numbers = store.numbers
    numbers.require(not numbers.get("expert_count"), "a mixture of experts")
    numbers.require(not any(name.endswith(".bias") for name in store.tensors), "biases in a llama model")
    rope = load_rope(store, head_size(store), halves=False)
    names = (f"blk.{index}" for index in range(numbers.count("block_count")))
    return Decoder(store, [(SelfAttention(store, name, rope), FeedForward(store, name)) for name in names])
