"""Every architecture through one test against llama.cpp: prefill, decode, past a sliding window, and lowered limits."""

import numpy as np
import pytest

from shapes import SHAPES
from tests.parity.comparing import (
    DECODED,
    check_generation,
    check_prefill_and_decode,
    parity_engine,
    peer_without_rounding,
    row_errors,
)
from tests.support.engines import logits_in_steps, logits_of, token_ids
from tests.support.models import peer_logits_for, tiny_model
from tests.support.rewriting import f32_copy, floats_of, write_floats
from tests.support.variants import BASELINES, MAIN_VARIANTS, VARIANTS, skip_on_software
from vkbackend.models import ARCHITECTURES

pytestmark = pytest.mark.slow

CASES = {name: (f"{name}-tiny", {}) for name in ARCHITECTURES} | {
    "qwen35moe-fused": ("qwen35moe-tiny", {"fused": 1}),
    "qwen3moe-every-expert": ("qwen3moe-tiny", {"experts_used": 8}),
    "qwen35moe-fused-every-expert": ("qwen35moe-tiny", {"fused": 1, "experts_used": 8}),
    "gemma4-keys-as-values": ("gemma4-tiny", {"keys_as_values": 1, "per_layer_width": 0, "shared_kv_layers": 0}),
    "gemma4moe": ("gemma4moe-tiny", {}),
    "qwen3next-interleaved": ("qwen3next-tiny", {"interleaved": 1}),
    "deepseek2-yarn": ("deepseek2-tiny", {"yarn_original": 512, "sharpness": 1}),  # YaRN doubles its scores
    "gemma3-27b": ("gemma3-27b-tiny", {}),
}
ON_KOMPUTE = ("llama", "qwen35moe")
"""Those that a software driver runs on both runtimes."""
# Long enough for a sliding layer's ring to wrap twice.
IDS = token_ids(4 * 32 + 21 + DECODED)


def model_and_peer(name):
    shape, changes = CASES[name]
    path = tiny_model(shape, "Q8_0" if name == "gemma3-27b" else "Q4_K", **changes)  # its rows are too short for Q4_K
    return path, peer_without_rounding(path, IDS)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("name", CASES)
def test_prefill_and_decode(name, variant):
    path, peer = model_and_peer(name)
    if variant not in BASELINES or name.endswith("every-expert") or (variant == "kompute" and name not in ON_KOMPUTE):
        skip_on_software()
    with parity_engine(path, variant, ubatch_size=32, ctx_size=len(IDS) + 8) as engine:
        check_prefill_and_decode(engine, peer, IDS, variant)
        rings = {cache.segments[-1].end for cache in engine.plan.steps.store.slots.caches if cache.format.sliding}
        assert rings == ({64} if name.startswith(("gemma", "gpt-oss")) else set())
        check_generation(engine, peer, IDS, variant)


@pytest.mark.parametrize("variant", MAIN_VARIANTS)
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_under_lowered_limits(name, variant):
    path, peer = model_and_peer(name)
    if (name, variant) not in (("gemma4", "baseline"), ("qwen3moe", "baseline"), ("qwen3moe", "kompute")):
        skip_on_software()
    recurs = SHAPES[f"{name}-tiny"].hybrid
    # A layer's recurrent state must fit, and so must one of gpt-oss's experts.
    binding = "512KiB" if recurs else "128KiB" if name == "gpt-oss" else "64KiB"
    limits = f"maxBufferSize=1MiB,maxStorageBufferRange={binding}"
    with parity_engine(path, variant, limits=limits, block_size="32KiB", ubatch_size=8, ctx_size=len(IDS)) as engine:
        store = engine.plan.steps.store
        assert any(len(cache.segments) > 1 for cache in store.slots.caches)
        assert recurs or any(len(matrix.parts) > 1 for matrix in store.matrices.values())
        check_prefill_and_decode(engine, peer, IDS, variant)
        if name == "gemma4" or variant not in BASELINES:
            check_generation(engine, peer, IDS, variant)


@pytest.mark.parametrize("variant", ["baseline", "subgroup", "coopmat"])
@pytest.mark.parametrize("kv_scratch", ["on", "off"])
def test_quantized_latents(variant, kv_scratch):
    """They are stored once, as keys, and lose about as much as llama.cpp's do."""
    path, peer = model_and_peer("deepseek2")
    if (variant, kv_scratch) != ("baseline", "on"):
        skip_on_software()
    settings = {"cache_type_k": "q8_0", "kv_scratch": kv_scratch, "ubatch_size": 32, "ctx_size": 256}
    with parity_engine(path, variant, **settings) as engine:
        assert engine.plan.to_json()["memory"]["kv_cache"] == 2 * 256 * 352
        ours, theirs = logits_in_steps(engine, IDS, DECODED), peer_logits_for(f32_copy(path), IDS, "q8_0")
    assert row_errors(ours, peer).mean() < 1.25 * row_errors(theirs, peer).mean()
    assert row_errors(ours, peer).max() < 1.5 * row_errors(theirs, peer).max()


def test_fused_delta_net_tensors_equal_separate_ones(tmp_path):
    """llama.cpp b9222 can't load them, so the separate form, which it can, is the reference."""
    source = f32_copy(tiny_model("qwen35-tiny", "Q4_K"))
    tensors = floats_of(source)
    for block in ("blk.0", "blk.1", "blk.2"):
        for whole, parts in {
            "attn_qkv_gate": ("attn_qkv", "attn_gate"),
            "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
        }.items():
            tensors[f"{block}.{whole}.weight"] = np.vstack([tensors.pop(f"{block}.{part}.weight") for part in parts])

    def list_the_layers(out):
        out.add_array("qwen35.attention.recurrent_layers", [True, True, True, False])

    path, ids = write_floats(source, tmp_path / "fused.gguf", tensors, list_the_layers), IDS[: 32 + DECODED]
    peer = peer_logits_for(source, ids)
    with parity_engine(path, "baseline", ubatch_size=32, override_kv="qwen35.full_attention_interval=int:2") as engine:
        check_prefill_and_decode(engine, peer, ids, "baseline")
        assert np.isfinite(logits_of(engine, [1])).all()
