"""Products with weights, against gguf's dequantization and float64."""

import numpy as np
import pytest

from tests.kernels.multiplying import FLOAT, bound, check_add, check_projection, check_swiglu, operand
from tests.reference import ops
from tests.support.bounds import assert_close
from tests.support.variants import builds_of, skip_on_software, skip_where_emulated, slow_except
from vkbackend.kernels.linear import add_linear, project
from vkbackend.kernels.rows import rms_norm
from vkbackend.kernels.weights import WEIGHT_TYPES

FEW_TOKENS = [*builds_of("matvec"), "integer"]
BATCH = [*(variant for variant in builds_of("matmul") if variant != "subgroup"), "int8"]
# Up to four matrices share a pipeline, so these cover every type in a few.
TYPE_GROUPS = ["Q4_K+Q6_K+Q5_K", "Q4_0+Q5_0+Q8_0", "F32+F16+BF16"]
RARER_GROUPS = [
    "Q4_1+Q5_1+IQ4_NL+MXFP4",
    "Q2_K+Q3_K+IQ4_XS",
    "IQ3_S+IQ3_XXS+IQ2_S",
    "IQ2_XS+IQ2_XXS+IQ1_S+IQ1_M",
    "TQ1_0+TQ2_0+PTQ1_0",
    "NVFP4+Q1_0",
]
ROUTES = [(route, 1) for route in FEW_TOKENS] + [(route, 37) for route in BATCH]


@pytest.fixture
def rig_for(make_rig):
    def make(route, limits=None, **facts):
        return make_rig(route, limits, {"fast_integer_dot": route in ("integer", "int8"), **facts})

    return make


def test_the_groups_hold_every_weight_type():
    assert sorted("+".join(TYPE_GROUPS + RARER_GROUPS).split("+")) == sorted(WEIGHT_TYPES)


@pytest.mark.parametrize("types", slow_except(TYPE_GROUPS, TYPE_GROUPS[0]))
@pytest.mark.parametrize(("route", "tokens"), slow_except(ROUTES, ("baseline", 1), ("integer", 1), ("baseline", 37)))
def test_every_weight_type_on_ragged_rows(rig_for, route, tokens, types):
    """The widths are odd numbers of blocks, so rows of 18, 34 and 210 bytes a block start at odd places."""
    rig = rig_for(route)
    check_projection(rig, route, tokens, 768 if "K" in types else 352, zip((1, 131, 47), types.split("+"), strict=True))
    check_projection(rig, route, tokens, 768 if "K" in types else 352, zip((131, 47, 1), types.split("+"), strict=True))
    if route == "integer" and "F16" not in types:
        assert all(constants["INTEGER"] for constants in rig.ran("matvec"))
    assert bool(rig.ran("matmul_integer")) == (route == "int8" and "F16" not in types)


@pytest.mark.slow
@pytest.mark.parametrize("types", RARER_GROUPS)
@pytest.mark.parametrize(("route", "tokens"), ROUTES)
def test_every_rarer_weight_type(rig_for, route, tokens, types):
    """The embedding's test decodes each of them too, so a software driver is spared most of these."""
    if route not in ("integer", "int8") and (types != RARER_GROUPS[1] or route == "subgroup"):
        skip_on_software()
    shapes = zip((131, 47, 1, 20), types.split("+"), strict=False)
    check_projection(rig_for(route), route, tokens, 320 if "MXFP4" in types else 768, shapes)


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [2, 3, 7])
@pytest.mark.parametrize("route", FEW_TOKENS)
def test_a_few_tokens_at_once(rig_for, route, tokens):
    kind = {2: "Q6_K", 3: "Q4_K", 7: "Q5_0"}[tokens]
    check_projection(rig_for(route), route, tokens, 512, [(75, kind)], with_norm=tokens != 3)


@pytest.mark.slow
@pytest.mark.any_width
@pytest.mark.parametrize("tokens", [2, 3, 8])
def test_a_few_tokens_rounded_to_8_bits(rig_for, tokens):
    rig = rig_for("int8", {"max_compute_shared_memory_size": 16384})
    check_swiglu(rig, "int8", tokens, 512, 150, "Q4_K", "Q6_K")
    check_add(rig, "int8", tokens, 5632, 48, "Q5_0")
    assert [constants["BYTES"] for constants in rig.ran("matvec")] == [1, 1]
    assert rig.ran("matvec")[1]["CHUNK"] < 5632 // 32


@pytest.mark.slow
def test_one_token_and_the_logits_keep_16_bits(rig_for):
    rig = rig_for("int8")
    check_projection(rig, "integer", 1, 512, [(75, "Q4_K")])
    (matrix, weight), g, x = rig.matrix(48, 512, "Q4_K"), rig.builder(3), rig.normal(3, 512)
    y = project(g, rig.tensor(x), matrix, exact=True).tensor
    rig.run(g)
    assert_close(rig.read(y), x @ weight.T, bound("integer"))


@pytest.mark.costly("16-132-coopmat")
@pytest.mark.slow
@pytest.mark.parametrize("route", ["coopmat", "coopmat2"])
@pytest.mark.parametrize("cores", [1, 132])
@pytest.mark.parametrize("tokens", [4, 5, 8, 16])
def test_a_handful_of_tokens_on_matrix_cores(rig_for, route, tokens, cores):
    if (route, tokens, cores) not in (("coopmat", 4, 1), ("coopmat", 16, 132)):
        skip_on_software()
    rig = rig_for(route, core_count=cores)
    check_projection(rig, route, tokens, 2304, [(131, "Q4_K"), (1, "Q6_K"), (47, "F16" if tokens == 5 else "Q8_0")])
    check_swiglu(rig, route, tokens, 768, 150, "Q5_K", "IQ4_XS" if tokens == 8 else "Q4_K")
    check_add(rig, route, tokens, 352, 144, "Q5_0")
    assert len(rig.ran("matmul_small")) == 3


@pytest.mark.slow
@pytest.mark.parametrize("types", [*TYPE_GROUPS[1:], *RARER_GROUPS])
@pytest.mark.parametrize("route", ["coopmat", "coopmat2"])
def test_a_handful_of_tokens_in_the_other_types(rig_for, route, types):
    skip_on_software()
    check_projection(rig_for(route), route, 5, 768, zip((131, 47, 1, 20), types.split("+"), strict=False))


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [9, 129, 385])
@pytest.mark.parametrize("route", BATCH)
def test_batches_just_past_a_tile(rig_for, route, tokens):
    check_projection(rig_for(route), route, tokens, 256, [(129, "Q4_K")], with_norm=False)


@pytest.mark.slow
@pytest.mark.any_width
@pytest.mark.parametrize(("route", "tokens"), ROUTES)
def test_gated_pair_of_two_types(rig_for, route, tokens):
    check_swiglu(rig_for(route), route, tokens, 512, 150, "Q4_K", "Q8_0")


@pytest.mark.slow
@pytest.mark.parametrize(("route", "tokens"), ROUTES)
def test_adding_to_the_residual(rig_for, route, tokens):
    check_add(rig_for(route, core_count=1), route, tokens, 256, 144, "Q6_K")


@pytest.mark.slow
@pytest.mark.parametrize(("route", "tokens"), ROUTES)
def test_matrices_split_by_rows(rig_for, route, tokens):
    skip_where_emulated(route)
    rows = 272 if tokens == 1 else 112
    rig = rig_for(route, {"max_storage_buffer_range": 64 << 10})
    projected = check_projection(rig, route, tokens, 256, [(rows * 2 - 3, "F32" if tokens > 1 else "Q8_0")])
    added = check_add(rig, route, tokens, 256, rows, "F32")
    gate = check_swiglu(rig, route, tokens, 256, rows - 5, "Q4_0", "F32")
    assert min(len(matrix.parts) for matrix in (*projected, added, gate)) > 1


@pytest.mark.slow
@pytest.mark.parametrize("route", BATCH)
def test_a_narrow_product_splits_its_width(rig_for, route):
    rig = rig_for(route, core_count=128)
    check_add(rig, route, 19, 1792, 48, "Q4_K")
    check_projection(rig, route, 19, 1792, [(41, "Q4_K")], with_norm=False)
    assert len(rig.ran("sum_splits")) == 2


@pytest.mark.costly("coopmat-1104", "coopmat2-48", "coopmat2-1104")
@pytest.mark.slow
@pytest.mark.parametrize("rows", [48, 1104])
@pytest.mark.parametrize("route", BATCH)
def test_the_norm_after_a_split_product_comes_with_its_sum(rig_for, route, rows):
    rig = rig_for(route, core_count=1024)
    (matrix, weight), (norm, factors) = rig.matrix(rows, 1792, "Q4_K"), rig.norm(rows)
    g, before = rig.builder(32), rig.normal(32, rows)
    (tensor, x), residual = operand(rig, g, rig.normal(32, 1792)), rig.tensor(before)
    add_linear(g, residual, tensor, matrix)
    y = rms_norm(g, residual, norm)
    rig.run(g)
    assert_close(rig.read(residual), before + x @ weight.T, bound(route))
    assert_close(rig.read(y), ops.rms_norm(before + x @ weight.T, factors, norm.epsilon), bound(route))
    assert len(rig.ran("sum_splits")) == 1 and not rig.ran("rms_norm")


@pytest.mark.slow
@pytest.mark.any_width
@pytest.mark.parametrize("route", FEW_TOKENS)
def test_rows_too_long_for_shared_memory(rig_for, route):
    rig = rig_for(route, {"max_compute_shared_memory_size": 16384})
    check_projection(rig, route, 2, 4864, [(45, "Q5_K")])
    assert all(constants["CHUNK"] < constants["UNITS"] for constants in rig.ran("matvec"))


@pytest.mark.slow
@pytest.mark.parametrize("route", FEW_TOKENS)
@pytest.mark.parametrize("cores", [1, 128])
def test_a_tall_matrix_on_few_and_on_many_cores(rig_for, route, cores):
    check_projection(rig_for(route, core_count=cores), route, 1, 1024, [(5003, "Q6_K")])


@pytest.mark.slow
@pytest.mark.any_width
@pytest.mark.parametrize("route", FEW_TOKENS)
def test_workgroups_and_teams_of_sizes_that_are_no_power_of_two(rig_for, route):
    rig = rig_for(route, core_count=5)
    for rows, width in ((120, 768), (200, 2304), (960, 768)):
        check_swiglu(rig, route, 1, width, rows, "Q4_K", "Q4_K")
    for size in ("THREADS", "LANES"):
        assert any(constants[size].bit_count() > 1 for constants in rig.ran("matvec"))


@pytest.mark.slow
@pytest.mark.parametrize(("route", "tokens"), ROUTES)
def test_sums_pass_the_largest_half_and_zeros_stay_zeros(rig_for, route, tokens):
    rig, values = rig_for(route), np.full((16, 1024), 8.0)
    values[1] = 0
    matrix, _ = rig.matrix(16, 1024, "Q4_0", values=values)
    g, x = rig.builder(tokens), np.full((tokens, 1024), 16.0)
    y, of_zeros = (project(g, operand(rig, g, inputs)[0], matrix).tensor for inputs in (x, 0 * x))
    rig.run(g)
    assert_close(rig.read(y)[:tokens, 0], np.full(tokens, 131072), FLOAT)
    assert not rig.read(y)[:tokens, 1].any() and not rig.read(of_zeros)[:tokens].any()


@pytest.mark.slow
@pytest.mark.parametrize("route", FEW_TOKENS)
def test_an_outlier_costs_the_other_activations_little(rig_for, route):
    """Rounded to 8 bits under the outlier's scale, its neighbours would be off by about a tenth."""
    rig = rig_for(route)
    values, x = rig.normal(16, 1024), rig.normal(1, 1024)
    values[:, ::32], x[:, ::32] = 0, 40
    matrix, weight = rig.matrix(16, 1024, "Q4_0", values=values)
    g = rig.builder()
    y = project(g, rig.tensor(x), matrix).tensor
    rig.run(g)
    assert_close(rig.read(y), x @ weight.T, 10 * bound(route))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Q4_0", "Q8_0"])
def test_a_batchs_outlier_costs_the_other_half_of_its_unit_nothing(rig_for, kind):
    rig = rig_for("int8")
    values, x = rig.normal(16, 256), rig.normal(37, 256)
    values[:, np.arange(256) % 32 < 16], x[:, ::32] = 0, 100
    (matrix, weight), g = rig.matrix(16, 256, kind, values=values), rig.builder(37)
    y = project(g, operand(rig, g, x)[0], matrix).tensor
    rig.run(g)
    assert_close(rig.read(y)[:37], x @ weight.T, bound("int8"))


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [3, 37])
@pytest.mark.parametrize("outlier", [1e3, 1e9])
def test_tokens_rounded_to_8_bits_stay_finite_and_close_beside_outliers(rig_for, outlier, tokens):
    """Gemma and Qwen have a few channels that are thousands of times the others. Each costs only its own unit."""
    rig = rig_for("int8")
    x = rig.normal(tokens, 1024)
    x[::2, [5, 700]] = outlier
    matrix, weight = rig.matrix(48, 1024, "Q4_K")
    g = rig.builder(tokens)
    y = project(g, operand(rig, g, x)[0], matrix).tensor
    rig.run(g)
    for rows in (slice(0, tokens, 2), slice(1, tokens, 2)):
        assert_close(rig.read(y)[rows], x[rows] @ weight.T, bound("int8"))
