"""The shapes of the models that tests and benchmarks generate."""

from __future__ import annotations

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Shape:
    arch: str
    layers: int
    width: int
    ffn: int
    heads: int
    kv_heads: int
    head_size: int
    vocab: int
    context: int
    tied: int = 0
    delta_k_heads: int = 0
    delta_v_heads: int = 0
    delta_size: int = 128
    rope_freqs: int = 0
    experts: int = 0
    experts_used: int = 0
    """With experts, `ffn` is the width of each, and of a shared one."""
    dense_ffn: int = 0
    """The width of Gemma 4's dense layer beside its experts, or of deepseek2's first layer."""
    fused: int = 0
    """Whether each expert's gate and up matrices share a tensor."""
    sliding: int = 0
    sliding_period: int = 6
    sliding_head_size: int = 0
    shared_kv_layers: int = 0
    per_layer_width: int = 0
    keys_as_values: int = 0
    global_kv_heads: int = 0
    latent: int = 0
    query_rank: int = 0
    yarn_original: int = 0
    """The context that YaRN stretches to `context`."""
    interleaved: int = 0
    """Whether a DeltaNet has one input matrix, as in early Qwen3-Next files."""
    draft_head: int = 0
    logit_cap: int = 0
    sees: int = 0
    """Whether its vocabulary has the marks of every family's images."""
    pooling: int = 0
    """A file's `pooling_type`. With 4 it has a classifier."""
    sharpness: int = 3
    """The standard deviation of attention scores. At 3 a query picks a few keys, so a fault in one of them shows."""
    fixture: int = 0
    """Whether the weights are drawn so that a fault shows in the logits. A benchmark needs only their sizes."""

    @property
    def hybrid(self) -> bool:
        return self.arch in ("qwen35", "qwen35moe", "qwen3next")

    @property
    def head_norms(self) -> bool:
        return self.arch.startswith(("qwen3", "gemma"))

    @property
    def rotated_dimensions(self) -> int:
        return 64 if self.hybrid or self.latent else self.head_size

    def slides(self, layer: int) -> bool:
        return bool(self.sliding and (layer + 1) % self.sliding_period)

    def kv_heads_of(self, layer: int) -> int:
        return self.kv_heads if self.slides(layer) else self.global_kv_heads or self.kv_heads

    def has_experts(self, layer: int) -> bool:
        return bool(self.experts) and not (self.arch == "deepseek2" and layer == 0)

    def ffn_of(self, layer: int) -> int:
        """Layers that share a cache make up for it with a wider feed-forward layer."""
        return (self.dense_ffn or self.ffn) * (2 if 0 < self.layers - layer <= self.shared_kv_layers else 1)


_BENCHMARKS = {
    "llama-1b": Shape("llama", 16, 2048, 8192, 32, 8, 64, 128256, 131072, tied=1),
    "llama-3b": Shape("llama", 28, 3072, 8192, 24, 8, 128, 128256, 131072, tied=1),
    "llama-8b": Shape("llama", 32, 4096, 14336, 32, 8, 128, 128256, 131072),
    "qwen2-7b": Shape("qwen2", 28, 3584, 18944, 28, 4, 128, 152064, 32768),
    "qwen3-4b": Shape("qwen3", 36, 2560, 9728, 32, 8, 128, 151936, 40960, tied=1),
    "qwen35-2b": Shape("qwen35", 24, 2048, 6144, 8, 2, 256, 248320, 262144, 1, 16, 16),
    "qwen35-27b": Shape("qwen35", 64, 5120, 17408, 24, 4, 256, 248320, 262144, 0, 16, 48),
    "qwen3moe-30b": Shape("qwen3moe", 48, 2048, 768, 32, 4, 128, 151936, 262144, experts=128, experts_used=8),
    "qwen35moe-35b": Shape(
        "qwen35moe", 40, 2048, 512, 16, 2, 256, 248320, 262144, 0, 16, 32, experts=256, experts_used=8
    ),
    "gemma3-4b": Shape("gemma3", 34, 2560, 10240, 8, 4, 256, 262144, 131072, tied=1, sliding=1024),
    "gemma4moe-26b": replace(
        Shape("gemma4", 30, 2816, 704, 16, 8, 512, 262144, 262144, tied=1, experts=128, experts_used=8, fused=1),
        dense_ffn=2112,
        rope_freqs=1,
        sliding=1024,
        sliding_head_size=256,
        global_kv_heads=2,
        keys_as_values=1,
        logit_cap=30,
    ),
    "gpt-oss-20b": replace(
        Shape("gpt-oss", 24, 2880, 2880, 64, 8, 64, 201088, 131072, experts=32, experts_used=4),
        sliding=128,
        sliding_period=2,
        yarn_original=4096,
    ),
    "qwen3next-80b": Shape(
        "qwen3next", 48, 2048, 512, 16, 2, 256, 151936, 262144, 0, 16, 32, experts=512, experts_used=10
    ),
    "bert-22m": Shape("bert", 6, 384, 1536, 12, 12, 32, 30522, 512, tied=1, pooling=1),
    "qwen3-embedding-600m": Shape("qwen3", 28, 1024, 3072, 16, 8, 128, 151669, 32768, tied=1, pooling=3),
    "mistral3-8b": Shape("mistral3", 34, 4096, 14336, 32, 8, 128, 131072, 262144, yarn_original=16384),
    "deepseek2-30b": replace(
        Shape("deepseek2", 47, 2048, 1536, 20, 1, 256, 154880, 202752, experts=64, experts_used=4),
        dense_ffn=10240,
        latent=512,
        query_rank=768,
    ),
}
# Depth and experts amplify rounding, so those fixtures attend less sharply to stay within half of the parity bounds.
_FIXTURES = {
    "bert-tiny": Shape("bert", 2, 128, 256, 4, 4, 32, 512, 96, tied=1, pooling=1),
    "llama-tiny": Shape("llama", 2, 256, 512, 4, 2, 64, 512, 131072),
    "qwen35-tiny": Shape("qwen35", 4, 256, 512, 4, 2, 256, 512, 262144, 1, 2, 6, sharpness=2),
    "qwen2-tiny": Shape("qwen2", 2, 256, 512, 4, 2, 64, 512, 32768),
    "qwen3-tiny": Shape("qwen3", 2, 256, 512, 8, 2, 64, 512, 32768, tied=1),
    "qwen3moe-tiny": Shape("qwen3moe", 2, 256, 256, 4, 2, 64, 512, 32768, experts=8, experts_used=3, sharpness=2),
    "qwen35moe-tiny": Shape(
        "qwen35moe", 4, 256, 256, 4, 2, 256, 512, 262144, 1, 2, 6, experts=8, experts_used=3, sharpness=2
    ),
    "gemma3-tiny": Shape("gemma3", 6, 256, 512, 4, 2, 64, 512, 32768, tied=1, sliding=24, logit_cap=3, sharpness=2),
    # Its 62 layers mark it as the 27B, whose scores are scaled by the width over the heads: here 40, and not 32.
    "gemma3-27b-tiny": Shape("gemma3", 62, 160, 64, 4, 2, 32, 512, 32768, tied=1, sliding=24, sharpness=2),
    "gemma4-tiny": Shape(
        "gemma4",
        6,
        256,
        256,
        4,
        2,
        128,
        512,
        32768,
        tied=1,
        rope_freqs=1,
        sliding=24,
        sliding_period=2,
        sliding_head_size=64,
        shared_kv_layers=2,
        per_layer_width=256,
        logit_cap=3,
        sharpness=2,
    ),
    "gemma4moe-tiny": replace(
        Shape("gemma4", 2, 256, 96, 4, 2, 128, 512, 32768, tied=1, experts=8, experts_used=3, fused=1, sharpness=2),
        dense_ffn=160,
        rope_freqs=1,
        sliding=24,
        sliding_period=2,
        sliding_head_size=64,
        global_kv_heads=1,
        keys_as_values=1,
        logit_cap=3,
    ),
    "gpt-oss-tiny": replace(
        Shape("gpt-oss", 2, 320, 320, 8, 2, 64, 512, 8192, experts=8, experts_used=3, sharpness=2),
        sliding=24,
        sliding_period=2,
        yarn_original=256,
    ),
    "qwen3next-tiny": Shape(
        "qwen3next", 4, 256, 256, 4, 2, 256, 512, 262144, 1, 2, 6, experts=8, experts_used=3, sharpness=2
    ),
    # Its queries grow several times within a short text.
    "mistral3-tiny": Shape("mistral3", 2, 256, 512, 4, 2, 64, 512, 1024, yarn_original=32),
    "deepseek2-tiny": replace(
        Shape("deepseek2", 2, 256, 256, 4, 1, 160, 512, 32768, experts=8, experts_used=3, sharpness=2),
        dense_ffn=512,
        latent=256,
        query_rank=256,
    ),
}
SHAPES = _BENCHMARKS | {name: replace(shape, fixture=1) for name, shape in _FIXTURES.items()}
