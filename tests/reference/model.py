"""The llama and qwen35 architectures in float64, read with the gguf package: what the device must compute."""

import os
from collections.abc import Sequence

import gguf
import numpy as np

from tests.reference import kvarn, ops


def logits(
    path: str | os.PathLike[str],
    ids: Sequence[int],
    cache_type_k: str = "f32",
    cache_type_v: str = "f32",
    yarn: tuple[float, int] | None = None,
) -> np.ndarray:
    """[len(ids), vocab], from an empty context. `yarn` is (scale, original context)."""
    return _Model(path, cache_type_k, cache_type_v, yarn).logits(ids)


def draft_logits(path: str | os.PathLike[str], ids: Sequence[int], drafts: Sequence[int]) -> np.ndarray:
    """The draft head's logits after the last of `ids`, and after each of `drafts`."""
    model = _Model(path, "f32", "f32", None)
    hidden = model.hidden(ids[:-1])
    before, tokens, rows = np.vstack([np.zeros_like(hidden[:1]), hidden]), [*ids, *drafts], []
    block = f"blk.{model.setting('block_count') - 1}."
    for _ in range(1 + len(drafts)):
        embedded = model.weight("token_embd")[tokens[: len(before)]]
        joined = np.hstack([model.norm(embedded, block + "nextn.enorm"), model.norm(before, block + "nextn.hnorm")])
        z = model.block(model.linear(joined, block + "nextn.eh_proj"), block, model.attention)
        before = np.vstack([before, model.norm(z[-1:], block + "nextn.shared_head_norm")])
        rows.append(model.output(before[-1:])[0])
    return np.array(rows)


class _Model:
    def __init__(self, path, cache_type_k, cache_type_v, yarn):
        self.file = gguf.GGUFReader(path)
        self.tensors = {tensor.name.removesuffix(".weight"): tensor for tensor in self.file.tensors}
        self.arch = self.file.fields["general.architecture"].contents()
        if self.arch not in ("llama", "qwen35"):
            raise ValueError(f"{path}: there is no reference for the {self.arch} architecture")
        self.hybrid = self.arch == "qwen35"
        self.cache_types = cache_type_k, cache_type_v
        self.eps = self.setting("attention.layer_norm_rms_epsilon")
        self.heads = self.setting("attention.head_count")
        self.head_size = self.setting("attention.key_length", self.setting("embedding_length") // self.heads)

        rotated, base = self.setting("rope.dimension_count", self.head_size), self.setting("rope.freq_base", 1e4)
        self.frequencies = ops.yarn_frequencies(rotated, base, *yarn) if yarn else ops.rope_frequencies(rotated, base)
        self.magnitude = ops.yarn_magnitude(yarn[0]) if yarn else 1.0
        if "rope_freqs" in self.tensors:
            self.frequencies /= self.weight("rope_freqs")

    def setting(self, key, default=None):
        field = self.file.get_field(f"{self.arch}.{key}")
        return default if field is None else field.contents()

    def weight(self, name):
        tensor = self.tensors[name]
        return gguf.dequantize(tensor.data, tensor.tensor_type).astype(np.float64)

    def linear(self, x, name):
        return x.reshape(len(x), -1) @ self.weight(name).T

    def norm(self, x, name):
        return ops.rms_norm(x, self.weight(name), self.eps)

    def logits(self, ids):
        return self.output(self.hidden(ids))

    def output(self, hidden):
        return self.linear(hidden, "output" if "output" in self.tensors else "token_embd")

    def block(self, x, block, mixer):
        x = x + mixer(self.norm(x, block + "attn_norm"), block)
        return x + self.feed_forward(
            self.norm(x, block + ("post_attention_norm" if self.hybrid else "ffn_norm")), block
        )

    def hidden(self, ids):
        x = self.weight("token_embd")[list(ids)]
        interval = self.setting("full_attention_interval", 4) if self.hybrid else 1
        for layer in range(self.setting("block_count") - self.setting("nextn_predict_layers", 0)):
            x = self.block(x, f"blk.{layer}.", self.delta_net if (layer + 1) % interval else self.attention)
        return self.norm(x, "output_norm")

    def feed_forward(self, x, block):
        gate, up = self.linear(x, block + "ffn_gate"), self.linear(x, block + "ffn_up")
        return self.linear(ops.silu(gate) * up, block + "ffn_down")

    def attention(self, x, block):
        tokens = len(x)
        q = self.linear(x, block + "attn_q").reshape(tokens, self.heads, -1)
        k = self.linear(x, block + "attn_k").reshape(tokens, -1, self.head_size)
        v = self.linear(x, block + "attn_v").reshape(tokens, k.shape[1], -1)
        if self.hybrid:
            q, gate = np.split(q, 2, axis=-1)
            q, k = self.norm(q, block + "attn_q_norm"), self.norm(k, block + "attn_k_norm")
        q, k = (ops.rope(part, range(tokens), self.frequencies, self.hybrid, self.magnitude) for part in (q, k))
        if "kvarn4" in self.cache_types:
            out = kvarn.cached_attention(q, k, v, 0, self.head_size**-0.5)
        else:
            out = ops.cached_attention(q, k, v, 0, self.head_size**-0.5, *self.cache_types)
        if self.hybrid:
            out = out * ops.sigmoid(gate)
        return self.linear(out, block + "attn_output")

    def delta_net(self, x, block):
        qkv, beta, alpha = (self.linear(x, block + name) for name in ("attn_qkv", "ssm_beta", "ssm_alpha"))
        taps, ssm_a, ssm_dt = (self.weight(block + name) for name in ("ssm_conv1d", "ssm_a", "ssm_dt.bias"))
        out, _, _ = ops.delta_net(qkv, beta, alpha, taps, ssm_a, ssm_dt, self.setting("ssm.group_count"), self.eps)
        gate = self.linear(x, block + "attn_gate").reshape(out.shape)
        return self.linear(ops.gated_norm(out, gate, self.weight(block + "ssm_norm"), self.eps), block + "ssm_out")
