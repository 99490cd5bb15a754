"""Routing and the experts' products, beside float64."""

import numpy as np
import pytest

from tests.kernels.multiplying import bound, normed
from tests.reference import ops
from tests.support.bounds import assert_close
from tests.support.variants import MAIN_VARIANTS, skip_on_software, slow_except
from vkbackend.kernels.linear import Projection
from vkbackend.kernels.moe import Experts, add_experts

WIDTH, HIDDEN, TOTAL, USED = 128, 96, 11, 3


def check_mixture(rig, variant, logits, *, fused=False, shared=False, clamped=False, size=HIDDEN):
    """`logits` has a last column for the shared expert's gate."""
    tokens, rows = len(logits), size * (1 + fused)
    gate, gate_weight = rig.matrix(TOTAL * rows, WIDTH, "Q8_0", unsplit_rows=rows)
    up, up_weight = (gate, gate_weight) if fused else rig.matrix(TOTAL * rows, WIDTH, "Q4_0", "Q8_0", unsplit_rows=rows)
    down, down_weight = rig.matrix(TOTAL * WIDTH, size, "Q5_0", unsplit_rows=WIDTH)
    g, before, extra = rig.builder(tokens), rig.normal(tokens, WIDTH) / 100, rig.normal(tokens, WIDTH) / 10
    x, norm, inputs = normed(rig, g, before)
    router = Projection(rig.tensor(logits, g.temporary(x.rows, TOTAL + 1)), (0, TOTAL))
    shared_output = rig.tensor(extra, g.temporary(x.rows, WIDTH)) if shared else None
    experts, biases = (
        Experts(TOTAL, USED, gate, up, down),
        [5 * rig.normal(TOTAL, width) for width in (2 * size, WIDTH)],
    )
    if clamped:
        experts = experts._replace(gate_biases=rig.tensor(biases[0]), down_biases=rig.tensor(biases[1]))
    add_experts(g, x, router, experts, norm, (lambda: shared_output) if shared else None)
    rig.run(g)

    gates = np.einsum("tw,ehw->teh", inputs, gate_weight.reshape(TOTAL, rows, WIDTH)[:, :size])
    ups = np.einsum("tw,ehw->teh", inputs, up_weight.reshape(TOTAL, rows, WIDTH)[:, -size:])
    hidden = ops.silu(gates) * ups
    if clamped:
        gates, ups = np.minimum(gates + biases[0][:, :size], 7), np.clip(ups + biases[0][:, size:], -7, 7)
        hidden = gates * ops.sigmoid(1.702 * gates) * (ups + 1)
    outputs = np.einsum("teh,ewh->tew", hidden, down_weight.reshape(TOTAL, WIDTH, size)) + clamped * biases[1]
    places = np.argsort(np.argsort(-logits[:, :TOTAL], kind="stable"))
    weights = np.exp(logits[:, :TOTAL].astype(np.float64)) * (places < USED)
    expected = before + np.einsum("te,tew->tw", weights / weights.sum(axis=1, keepdims=True), outputs)
    # An expert is two products in a row, and in 8 bits each rounds its own input.
    allowed = bound(variant) * (2**0.5 if variant == "int8" else 1)
    assert_close(rig.read(x)[:tokens], expected + shared * ops.sigmoid(logits[:, TOTAL:]) * extra, allowed)
    return gate


@pytest.mark.parametrize("tokens", slow_except([1, 31, 33, 385, 513], 1, 33))
@pytest.mark.parametrize("variant", slow_except([*MAIN_VARIANTS, "integer", "int8"], "baseline"))
def test_no_batch_or_spread_of_tokens_overflows_the_routing(make_rig, variant, tokens):
    if variant != "baseline" and tokens not in (1, 33):
        skip_on_software()
    rig = make_rig(variant, None, {"fast_integer_dot": variant in ("integer", "int8")})
    check_mixture(rig, variant, rig.normal(tokens, TOTAL + 1))
    check_mixture(rig, variant, np.repeat(rig.normal(1, TOTAL + 1), tokens, axis=0))  # all to the same experts
    check_mixture(rig, variant, np.zeros((tokens, TOTAL + 1), np.float32))  # all tied


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [3, 9])
@pytest.mark.parametrize("variant", ["baseline", "coopmat"])
def test_fused_experts_across_buffers_with_a_shared_one(make_rig, variant, tokens):
    if variant != "baseline":
        skip_on_software()
    rig = make_rig(variant, {"max_storage_buffer_range": 160 << 10})
    assert len(check_mixture(rig, variant, rig.normal(tokens, TOTAL + 1), fused=True, shared=True).parts) > 1


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [2, 33, 513])
@pytest.mark.parametrize("variant", ["baseline", "integer", "int8", "coopmat", "coopmat2"])
def test_biases_and_the_clamped_activation(make_rig, variant, tokens):
    if (variant, tokens) not in (("integer", 2), ("coopmat", 33)):
        skip_on_software()
    rig = make_rig(variant, None, {"fast_integer_dot": variant in ("integer", "int8")})
    check_mixture(rig, variant, rig.normal(tokens, TOTAL + 1), clamped=True)


@pytest.mark.slow
def test_tiles_shrink_where_their_spare_rows_would_pass_a_binding(make_rig):
    for binding, tile in ((1 << 20, 64), (384 << 10, 32)):
        rig = make_rig(limits={"max_storage_buffer_range": binding}, facts={"kind": "discrete"})
        check_mixture(rig, rig.variant, rig.normal(84, TOTAL + 1))
        assert rig.ran("group_choices")[0]["TILE"] == tile


@pytest.mark.slow
@pytest.mark.costly("64-coopmat2")
@pytest.mark.parametrize("variant", ["coopmat2"])
@pytest.mark.parametrize("tile", [16, 64])
def test_tiles_that_are_filled_to_every_depth(make_direct_rig, monkeypatch, variant, tile):
    """Token t chooses the two last experts, and expert e if it is among that one's share."""
    monkeypatch.setattr("vkbackend.kernels.moe.expert_tile_tokens", lambda *_: tile)
    rig, shares = make_direct_rig(), [1, 8, 9] if tile == 16 else [1, 16, 17, 32, 33, 48, 49]
    logits = rig.normal(sum(shares), TOTAL + 1) / 4
    logits[:, TOTAL - 2 : TOTAL] += 4
    logits[np.arange(len(logits)), np.repeat(range(len(shares)), shares)] += 4
    check_mixture(rig, variant, logits, size=128)
    assert [constants["HAS_SLOTS"] for constants in rig.ran("matmul_direct")] == [1, 1]
