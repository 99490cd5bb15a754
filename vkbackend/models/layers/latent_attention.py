"""Latent attention: all heads share one short vector for each token, which is both their key and their value."""

from vkbackend.errors import Error
from vkbackend.graph.tensor import Tensor
from vkbackend.kernels.attention import Attention, Latents, Rope, attention
from vkbackend.kernels.builder import Builder
from vkbackend.kernels.cache import KVARN
from vkbackend.kernels.heads import Heads, as_rows, project_heads
from vkbackend.kernels.linear import add_linear, normalised_once, project
from vkbackend.models.inventory import Inventory
from vkbackend.models.layers.blocks import Attending

_LARGEST_LATENT = 512


class LatentAttention(Attending):
    """A cached token is its rotary key and then its latent. Each head's matrices apply to the query and the result."""

    def __init__(self, store: Inventory, index: int, rope: Rope, score_gain: float) -> None:
        numbers, block = store.numbers, f"blk.{index}"
        numbers.require(f"{block}.attn_kv_b.weight" not in store.tensors, "attn_kv_b, as only early conversions do")
        width, heads = numbers.count("embedding_length"), numbers.count("attention.head_count")
        self._latent, self._rotary = numbers.count("attention.kv_lora_rank", most=_LARGEST_LATENT), 2 * rope.pairs
        self._query_size = numbers.count("attention.key_length_mla", least=self._rotary + 1)
        value_size, size = numbers.count("attention.value_length_mla"), self._rotary + self._latent
        numbers.require(self._rotary == 64 and size % 64 == 0, f"latents of {self._latent} + {self._rotary} values")
        numbers.require(value_size % 16 == 0, f"attention.value_length_mla = {value_size}")
        if KVARN in store.context.cache_types:
            raise Error(f"{KVARN} keeps keys and values apart, and this model has only latents; use -ctk q4_0")

        self.attn_norm = store.norm(f"{block}.attn_norm.weight", width)
        self.attn_q_b = None
        if rank := numbers.count("attention.q_lora_rank", 0, least=0):
            self.attn_q = store.matrix(f"{block}.attn_q_a.weight", rank, width)
            self.attn_q_a_norm = store.norm(f"{block}.attn_q_a_norm.weight", rank)
            self.attn_q_b = store.matrix(f"{block}.attn_q_b.weight", heads * self._query_size, rank)
        else:
            self.attn_q = store.matrix(f"{block}.attn_q.weight", heads * self._query_size, width)
        self.attn_kv_a = store.matrix(f"{block}.attn_kv_a_mqa.weight", size, width)
        self.latent_norm = store.norm(f"{block}.attn_kv_a_norm.weight", self._latent)
        self.attn_k_b = store.matrix(f"{block}.attn_k_b.weight", heads, self._latent, self._query_size - self._rotary)
        self.attn_v_b = store.matrix(f"{block}.attn_v_b.weight", heads, value_size, self._latent)
        self.attn_output = store.matrix(f"{block}.attn_output.weight", width, heads * value_size)
        cache = store.slots.cache(1, size, latent=True)
        self.heads = Attention(heads, cache, rope, scale=score_gain * self._query_size**-0.5)

    def __call__(self, g: Builder, x: Tensor) -> None:
        found = Heads.of(attention(g, self._project(g, x), self.heads), self.heads.heads, self._rotary + self._latent)
        values = project_heads(g, found.piece(self._rotary, self._latent), self.attn_v_b)
        add_linear(g, x, as_rows(g, values), self.attn_output)

    def _project(self, g: Builder, x: Tensor) -> Latents:
        count, latent, rotary = self.heads.heads, self._latent, self._rotary
        size, plain = rotary + latent, self._query_size - rotary
        if x.rows == 1:  # a lone row's first columns are a tensor, so one product serves both
            both, (_, column) = project(g, x, self.attn_q, self.attn_kv_a, norm=self.attn_norm)
            queries, key = both._replace(width=column), Heads.of(both, 1, size).piece(column, size)
        else:
            normed, norm = normalised_once(g, x, self.attn_norm)
            key = Heads.of(project(g, normed, self.attn_kv_a, norm=norm).tensor, 1, size)
            queries = project(g, normed, self.attn_q, norm=norm).tensor
        if self.attn_q_b:
            queries = project(g, queries, self.attn_q_b, norm=self.attn_q_a_norm).tensor
        query = Heads.of(queries, count, self._query_size)
        absorbed = project_heads(g, query.piece(0, plain), self.attn_k_b)
        return Latents(query.piece(plain, rotary), absorbed, key, self.latent_norm)
