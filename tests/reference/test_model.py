"""The reference is only worth trusting because it agrees with llama.cpp."""

import numpy as np
import pytest

from tests.reference import model, ops
from tests.support.models import peer_logits_for, tiny_model

IDS = np.random.default_rng(0).integers(0, 512, 48).tolist()
# llama.cpp computes in float32; the errors seen are about 1e-6.
FLOAT32_ERROR = 2e-5


@pytest.mark.parametrize(
    ("shape", "mix", "changes", "yarn"),
    [
        pytest.param("llama-tiny", "Q4_K_M", {}, None, id="llama"),
        pytest.param("llama-tiny", "MIXED", {"tied": 1, "rope_freqs": 1}, None, id="llama-tied-rope-freqs"),
        pytest.param("llama-tiny", "F16", {"heads": 6, "head_size": 128}, (4, 64), id="llama-wide-heads-yarn"),
        pytest.param("qwen35-tiny", "Q4_K_M", {}, None, id="qwen35-three-value-heads-a-key-head"),
        pytest.param("qwen35-tiny", "MIXED", {"delta_v_heads": 2, "tied": 0}, (8, 262144), id="qwen35-yarn"),
    ],
)
def test_logits_match_llama_cpp(shape, mix, changes, yarn):
    path = tiny_model(shape, mix, **changes)
    peer = peer_logits_for(path, IDS, yarn=yarn)
    assert ops.relative_error(model.logits(path, IDS, yarn=yarn), peer) < FLOAT32_ERROR


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "wrong_blocks"),
    [("llama-tiny", [(1, 64), (64, 1)]), ("qwen35-tiny", [(64, 64), (256, 256)])],
)
def test_a_quantized_cache_is_rotated_as_llama_cpp_rotates_it(monkeypatch, shape, wrong_blocks):
    """llama.cpp also rounds the queries to int8, so the match is not exact: it must be far the best."""
    path = tiny_model(shape)
    peer = peer_logits_for(path, IDS, "q4_0")
    error = ops.relative_error(model.logits(path, IDS, "q4_0", "q4_0"), peer)
    for blocks in wrong_blocks:
        monkeypatch.setattr(ops, "cache_rotations", lambda *_, blocks=blocks: blocks)
        assert ops.relative_error(model.logits(path, IDS, "q4_0", "q4_0"), peer) > 5 * error


def test_each_cache_type_costs_more_than_the_finer_one_for_keys_and_values_alike():
    path = tiny_model("llama-tiny", "F16", layers=1)
    exact = model.logits(path, IDS)
    for side in ("cache_type_k", "cache_type_v"):
        f16, q8_0, q4_0 = (
            ops.relative_error(model.logits(path, IDS, **{side: kind}), exact) for kind in ("f16", "q8_0", "q4_0")
        )
        assert 0 < 5 * f16 < q8_0 < q4_0 / 5
