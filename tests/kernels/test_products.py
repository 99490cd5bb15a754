"""Products with weights, against gguf's dequantization and float64."""

import numpy as np
import pytest

from tests.reference import ops
from tests.support.bounds import assert_close
from tests.support.variants import builds_of, slow_except
from vkbackend.kernels.product import add_linear, project, swiglu
from vkbackend.kernels.weights import WEIGHT_TYPES

# What rounding allows: f32 sums, activations in 16-bit integers, and both operands in f16.
FLOAT, INTEGER, HALF = 1e-5, 1e-4, 2e-3
FEW_TOKENS = [*builds_of("matvec"), "integer"]
BATCH = builds_of("matmul")
# Up to four matrices share a pipeline, so these cover every type in three.
TYPE_GROUPS = ["Q4_K+Q6_K+Q5_K", "Q4_0+Q5_0+Q8_0", "F32+F16+BF16"]
# A route is a variant, or "integer" for the subgroup tier's integer dot products.
ROUTES = [(route, 1) for route in FEW_TOKENS] + [(route, 37) for route in BATCH]


@pytest.fixture
def rig_for(make_rig):
    def make(route, limits=None, **facts):
        integer = route == "integer"
        return make_rig("subgroup" if integer else route, limits, {"fast_integer_dot": integer, **facts})

    return make


def bound(route):
    return HALF if route.startswith("coopmat") else INTEGER if route == "integer" else FLOAT


def operand(rig, g, x):
    """x in the form that a product reads, and its values in that form. Rows of padding hold NaN."""
    tensor = rig.tensor(x, g.operand(g.shape.rows, x.shape[1]))
    return tensor, rig.read(tensor)[: len(x)].astype(np.float64)


def normed(rig, g, x):
    norm, weight = rig.norm(x.shape[1])
    return rig.tensor(x, g.temporary(g.shape.rows, x.shape[1])), norm, ops.rms_norm(x, weight, norm.epsilon)


def check_projection(rig, route, tokens, width, shapes, *, with_norm=True):
    matrices, weights = zip(*(rig.matrix(rows, width, kind) for rows, kind in shapes), strict=True)
    g, norm = rig.builder(tokens), None
    if with_norm:
        tensor, norm, x = normed(rig, g, 3 * rig.normal(tokens, width))
    else:
        tensor, x = operand(rig, g, rig.normal(tokens, width))
    y = project(g, tensor, *matrices, norm=norm)
    rig.run(g)
    columns = [first + row for first, weight in zip(y.columns, weights, strict=True) for row in range(len(weight))]
    assert_close(rig.read(y.tensor)[:tokens, columns], x @ np.vstack(weights).T, bound(route))
    return matrices


def check_add(rig, route, tokens, width, rows, kind):
    matrix, weight = rig.matrix(rows, width, kind)
    g, before = rig.builder(tokens), rig.normal(tokens, rows)
    (tensor, x), residual = operand(rig, g, rig.normal(tokens, width)), g.temporary(g.shape.rows, rows)
    add_linear(g, rig.tensor(before, residual), tensor, matrix)
    rig.run(g)
    assert_close(rig.read(residual)[:tokens], before + x @ weight.T, bound(route))
    return matrix


def check_swiglu(rig, route, tokens, width, rows, gate_type, up_type):
    gate, gate_weight = rig.matrix(rows, width, gate_type, up_type)
    up, up_weight = rig.matrix(rows, width, up_type, gate_type)
    g = rig.builder(tokens)
    tensor, norm, x = normed(rig, g, rig.normal(tokens, width))
    y = swiglu(g, tensor, gate, up, norm=norm)
    rig.run(g)
    assert_close(rig.read(y)[:tokens, :rows], ops.silu(x @ gate_weight.T) * (x @ up_weight.T), bound(route))
    return gate


def test_the_groups_hold_every_weight_type():
    assert sorted("+".join(TYPE_GROUPS).split("+")) == sorted(WEIGHT_TYPES)


@pytest.mark.parametrize("types", slow_except(TYPE_GROUPS, TYPE_GROUPS[0]))
@pytest.mark.parametrize(("route", "tokens"), slow_except(ROUTES, ("baseline", 1), ("integer", 1), ("baseline", 37)))
def test_every_weight_type_on_ragged_rows(rig_for, route, tokens, types):
    """The widths are odd numbers of blocks, so rows of 18, 34 and 210 bytes a block start at odd places."""
    rig = rig_for(route)
    check_projection(rig, route, tokens, 768 if "K" in types else 352, zip((1, 131, 47), types.split("+"), strict=True))
    check_projection(rig, route, tokens, 768 if "K" in types else 352, zip((131, 47, 1), types.split("+"), strict=True))
    if route == "integer" and "F16" not in types:
        assert all(constants["INTEGER"] for constants in rig.ran("matvec"))


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [2, 3, 7])
@pytest.mark.parametrize("route", FEW_TOKENS)
def test_a_few_tokens_at_once(rig_for, route, tokens):
    kind = {2: "Q6_K", 3: "Q4_K", 7: "Q5_0"}[tokens]
    check_projection(rig_for(route), route, tokens, 512, [(75, kind)], with_norm=tokens != 3)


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
    check_add(rig, route, 13, 1792, 48, "Q4_K")
    check_projection(rig, route, 13, 1792, [(41, "Q4_K")], with_norm=False)
    assert len(rig.ran("sum_splits")) == 2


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
