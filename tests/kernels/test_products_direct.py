"""The products whose threads set the elements of their matrices. A software driver emulates those."""

import pytest

from tests.kernels.multiplying import check_add, check_projection, check_swiglu
from tests.kernels.test_products import RARER_GROUPS, TYPE_GROUPS
from vkbackend.kernels import matmul

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("variant", ["coopmat2"])]


@pytest.fixture
def prefer(monkeypatch):
    """Makes a tile cost nothing, and returns its kernel."""

    def choose(tokens, rows):
        table, kernel = ("_TALL_TILES", "matmul_tall") if tokens == 128 else ("_BROAD_TILES", "matmul_broad")
        monkeypatch.setitem(getattr(matmul, table), (tokens, rows), 0)
        return kernel

    return choose


@pytest.mark.costly("128-coopmat2")
@pytest.mark.parametrize("tokens", [128, 256])
def test_a_large_batch_through_a_gated_pair_of_two_types(make_direct_rig, variant, prefer, tokens):
    rig = make_direct_rig(core_count=3)
    prefer(256, 48)
    check_swiglu(rig, variant, tokens, 256, 150, "Q6_K", "Q4_K")
    assert rig.ran("matmul_tall")


@pytest.mark.costly
@pytest.mark.parametrize(("tokens", "rows"), [(512, 64), (256, 80), (256, 96), (256, 112), (384, 128)])
def test_every_tall_tile(make_direct_rig, variant, prefer, tokens, rows):
    rig, kernel = make_direct_rig(core_count=64), prefer(128, rows)
    check_projection(rig, variant, tokens, 256, [(131, "Q4_K"), (47, "Q6_K")])
    check_swiglu(rig, variant, tokens, 384, 150, "Q4_0", "Q4_0")
    check_add(rig, variant, tokens, 256, 144, "Q8_0")
    check_add(rig, variant, tokens, 2304, 48, "Q5_K")
    assert [constants["TILE_ROWS"] for constants in rig.ran(kernel)] == [rows] * 4
    assert len(rig.ran("sum_splits")) == 1


@pytest.mark.costly("768-coopmat2")
@pytest.mark.parametrize("tokens", [256, 768])
def test_a_broad_tile(make_direct_rig, variant, prefer, tokens):
    """Its rows end inside a tile, and its widths take one page, an odd number of them, and splits."""
    rig, kernel = make_direct_rig(core_count=64), prefer(256, 48)
    check_projection(rig, variant, tokens, 256, [(67, "Q4_K"), (47, "Q6_K")])
    check_add(rig, variant, tokens, 128, 64, "Q8_0")
    check_add(rig, variant, tokens, 384, 48, "Q4_0")
    check_add(rig, variant, tokens, 2304, 16, "Q5_K")
    assert len(rig.ran(kernel)) == 4 and len(rig.ran("sum_splits")) == 1


@pytest.mark.costly
@pytest.mark.parametrize("tile", [(128, 128), (256, 48)], ids=["tall", "broad"])
@pytest.mark.parametrize("types", [TYPE_GROUPS[1], *RARER_GROUPS])
def test_a_large_batch_in_the_other_types(make_direct_rig, variant, prefer, types, tile):
    rig, kernel = make_direct_rig(), prefer(*tile)
    check_projection(rig, variant, 256, 768, zip((131, 47, 1, 20), types.split("+"), strict=False))
    assert rig.ran(kernel)


@pytest.mark.parametrize("tokens", [2, 3])
def test_a_few_tokens_in_floats_keep_their_norm_folded_in_and_leave_halves(make_rig, variant, tokens):
    rig = make_rig(variant, facts={"has_known_matrix_layout": True})
    check_swiglu(rig, variant, tokens, 512, 150, "Q4_K", "Q6_K")
    assert [constants["HALF_OUTPUT"] for constants in rig.ran("matvec")] == [1] and not rig.ran("rms_norm")


@pytest.mark.parametrize(("tokens", "width", "kind"), [(2, 1024, "Q4_K"), (13, 512, "Q8_0")])
def test_a_handful_of_tokens_in_halves(make_direct_rig, variant, tokens, width, kind):
    """The widths give every subgroup as many units, which the emulation's barriers need."""
    rig = make_direct_rig(core_count=3)
    check_add(rig, variant, tokens, width, 48, kind)
    assert rig.ran("matmul_small_direct")
