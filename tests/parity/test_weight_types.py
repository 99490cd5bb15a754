"""Tiny models in every weight type against llama.cpp, and PTQ1_0 against its unrotated F32 equivalent."""

import gguf
import numpy as np
import pytest

import shape_model
from tests.parity.comparing import DECODED, check_prefill_and_decode, parity_engine, peer_without_rounding
from tests.reference import ops, ternary
from tests.support.engines import token_ids
from tests.support.models import carried_results, made_from, peer_logits_for, tiny_model
from tests.support.rewriting import finish, floats_of, write_floats, writer_like
from tests.support.variants import BASELINES, MAIN_VARIANTS, skip_on_software
from vkbackend.kernels.weights import WEIGHT_TYPES

pytestmark = pytest.mark.slow

IDS = token_ids(32 + DECODED)
ALL_DIFFERENT = (
    "IQ4_XS,attn_q=IQ3_S,attn_k=Q3_K,attn_v=Q6_K,ffn_gate=IQ2_XS,ffn_up=IQ4_NL,ffn_down=Q5_1,token_embd=Q2_K"
)


@pytest.mark.parametrize("mix", [*(name for name in WEIGHT_TYPES if name != "PTQ1_0"), ALL_DIFFERENT])
@pytest.mark.parametrize("variant", BASELINES)
def test_a_model_of_each_type(mix, variant):
    is_costly = (mix, variant) != (ALL_DIFFERENT, "baseline")
    if is_costly and not carried_results():
        skip_on_software()
    path = tiny_model("llama-tiny", mix, layers=1)
    peer = peer_without_rounding(path, IDS)
    if is_costly:
        skip_on_software()
    with parity_engine(path, variant, ubatch_size=32) as engine:
        check_prefill_and_decode(engine, peer, IDS, variant)


def write_scaled(source, path):
    """Gives each NVFP4 matrix a scale, or one for each expert. Returns the weights with those folded in."""
    out, tensors, rng = writer_like(source, path), floats_of(source), np.random.default_rng(0)
    for tensor in gguf.GGUFReader(source).tensors:
        out.add_tensor(name := tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
        if tensor.tensor_type == gguf.GGMLQuantizationType.NVFP4 and name.startswith("blk."):
            scales = rng.uniform(0.5, 1.5, len(tensors[name]) if "_exps" in name else 1).astype(np.float32)
            out.add_tensor(name.replace(".weight", ".scale"), scales)
            out.add_tensor(name.replace(".weight", ".input_scale"), 3 * scales)
            tensors[name] = (tensors[name].T * scales).T
    finish(out)
    return tensors


@pytest.mark.parametrize("variant", ["baseline", "subgroup", "coopmat2"])
def test_nvfp4_scales_multiply_their_matrices(variant, tmp_path):
    """Experts in host memory take theirs along into the cache."""
    source, path = tiny_model("qwen3moe-tiny", "NVFP4", layers=1), tmp_path / "scaled.gguf"
    peer = peer_logits_for(write_floats(source, tmp_path / "folded.gguf", write_scaled(source, path)), IDS)
    if variant not in BASELINES:
        skip_on_software()
    with parity_engine(path, variant, ubatch_size=32, cpu_moe=True, expert_cache="512KiB") as engine:
        check_prefill_and_decode(engine, peer, IDS, variant)


def write_ternary(source, path, equivalent_path=None):
    """Rotates and rounds the source's weights. The equivalent holds the same weights, turned back."""
    tensors, out = floats_of(source), writer_like(source, path)
    widths = {name: w.shape[1] for name, w in tensors.items() if w.ndim == 2 and min(w.shape) >= 128}
    block, signs = shape_model.add_rotations(out, widths, np.random.default_rng(0))
    stored = []
    for name, weights in tensors.items():
        if name not in widths:
            out.add_tensor_info(name, weights.shape, weights.dtype, weights.nbytes)
            stored.append(weights)
            continue
        # The matrix wants value head b × 2 + a of the model at place a × 3 + b.
        order = np.arange(widths[name])
        order = order.reshape(3, 2, -1).swapaxes(0, 1).ravel() if "ssm_out" in name else order
        blocks, rounded = ternary.quantize(ops.hadamard(weights[:, order] * signs[widths[name]], block))
        weights[:, order] = ops.hadamard(rounded, block) * signs[widths[name]]
        shape_model.add_ternary_info(out, name, weights.shape)
        stored.append(blocks)
    if equivalent_path:
        return write_floats(source, equivalent_path, tensors)
    for info, data in zip(out.tensors[0].values(), stored, strict=True):
        info.tensor = data
    return finish(out)


@pytest.mark.parametrize("variant", MAIN_VARIANTS)
def test_a_rotated_ternary_model_matches_its_f32_equivalent(variant, tmp_path):
    source, path = tiny_model("qwen35-tiny", "F32"), tmp_path / "ternary.gguf"
    peer = peer_logits_for(made_from(source, "unrotated", lambda draft: write_ternary(source, None, draft)), IDS)
    if variant != "baseline":
        skip_on_software()
    write_ternary(source, path)
    with parity_engine(path, variant, ubatch_size=32) as engine:
        assert sum(info.type.name == "PTQ1_0" for info in engine.plan.steps.store.matrices) == 26
        check_prefill_and_decode(engine, peer, IDS, variant)
