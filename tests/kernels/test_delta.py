"""Gated DeltaNet, a token at a time and in batches, against the float64 reference."""

import pytest

from tests.kernels.recurring import check_steps
from tests.support.variants import builds_of, slow_except

VARIANTS = builds_of("delta_step", "delta_scan")


@pytest.mark.parametrize("variant", slow_except(VARIANTS, "subgroup"))
def test_a_token_at_a_time(make_rig, variant):
    check_steps(make_rig(variant), [1] * 7)


@pytest.mark.any_width
@pytest.mark.parametrize("variant", slow_except([*VARIANTS, "coopmat"], "subgroup"))
def test_batches_and_single_tokens_share_history_and_state(make_rig, variant):
    check_steps(make_rig(variant), [2, 1, 37, 3, 1, 1, 9, 5, 130])


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
def test_gates_far_into_saturation(make_rig, variant):
    check_steps(make_rig(variant), [17, 1, 1, 6], gate_scale=60)


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
def test_as_many_key_heads_as_value_heads_on_the_smallest_device(make_rig, variant):
    limits = {"max_compute_shared_memory_size": 16384, "max_compute_work_group_invocations": 128}
    check_steps(make_rig(variant, limits), [11, 1, 4], key_heads=3, value_heads=3)


@pytest.mark.slow
@pytest.mark.costly
@pytest.mark.parametrize("variant", ["coopmat2"])
@pytest.mark.parametrize("case", [{}, {"gate_scale": 60}, {"outlier": 300}, {"value_heads": 2}], ids=str)
def test_batches_in_chunks_on_matrix_cores(make_rig, variant, case):
    rig = make_rig(variant, facts={"kind": "discrete"})
    check_steps(rig, [17, 1, 37, 3, 1, 16, 5, 130], **case)
    assert rig.ran("delta_chunk_scan") and rig.ran("delta_chunks")
