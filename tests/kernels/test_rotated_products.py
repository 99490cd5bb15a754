"""Products with rotated weights. For one token, `matvec` rotates its own input where shared memory allows."""

import numpy as np
import pytest

from tests.kernels.multiplying import bound
from tests.reference import ops
from tests.support.bounds import assert_close
from vkbackend.kernels.linear import add_linear, project, swiglu
from vkbackend.kernels.rotation import Rotation

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("route", ["integer", "int8"])]


@pytest.fixture
def rig(make_rig, route):
    return make_rig(route, facts={"kind": "discrete"})


def rotated(rig, width, block, *shapes, **heads):
    """Matrices that share a rotation, their weights, and the signs."""
    signs = np.sign(rig.normal(width))
    rotation = Rotation(rig.tensor(signs), block, **heads)
    matrices, weights = zip(*(rig.matrix(rows, width, kind) for rows, kind in shapes), strict=True)
    return [matrix._replace(rotation=rotation) for matrix in matrices], weights, signs


def check_projection(rig, route, width, block, *shapes, tokens=1):
    (matrices, weights, signs), (norm, factors) = rotated(rig, width, block, *shapes), rig.norm(width)
    x, g = rig.normal(tokens, width), rig.builder(tokens)
    x[0, [5, width - 72]] = 3000
    y = project(g, rig.tensor(x), *matrices, norm=norm)
    rig.run(g)
    columns = [first + row for first, weight in zip(y.columns, weights, strict=True) for row in range(len(weight))]
    expected = ops.hadamard(ops.rms_norm(x, factors, norm.epsilon) * signs, block) @ np.vstack(weights).T
    assert_close(rig.read(y.tensor)[:, columns], expected, bound(route))


@pytest.mark.parametrize("kind", ["PTQ1_0", "TQ1_0"])
def test_an_input_with_outliers_meets_ternary_weights(rig, route, kind):
    """On a card, such weights are loaded four units at a time, and ahead."""
    check_projection(rig, route, 3072, 1024, (75, kind))
    (constants,) = rig.ran("matvec")
    assert (constants["BYTES"], constants["LOADS_AHEAD"], constants["RUN"]) == (route == "int8", 1, 4)
    assert not rig.ran("rotate")


def test_a_block_that_one_subgroup_holds(rig, route):
    block = 8 * rig.target.subgroup
    check_projection(rig, route, 3 * max(256, block), block, (9, "Q4_K"), (40, "Q6_K"), (3, "Q8_0"))
    assert not rig.ran("rotate")


@pytest.mark.parametrize(
    ("width", "block", "matrices", "tokens"),
    [(17408, 1024, 1, 1), (1024, 16, 1, 1), (1024, 1024, 4, 1), (1024, 1024, 1, 2)],
    ids=["a long row", "a small block", "no binding left", "two tokens"],
)
def test_other_inputs_are_rotated_first(rig, route, width, block, matrices, tokens):
    check_projection(rig, route, width, block, *[(20, "Q4_0")] * matrices, tokens=tokens)
    assert rig.ran("rotate")


@pytest.mark.parametrize(("rows", "apart"), [(128, False), (16, True)])
def test_a_gated_pair(make_rig, route, rows, apart):
    """It rotates its input only if each thread has a single octet of it."""
    rig = make_rig(route, facts={"kind": "discrete", "core_count": 2})
    (pair, (gate, up), signs), (norm, factors) = rotated(rig, 2048, 1024, *[(rows, "PTQ1_0")] * 2), rig.norm(2048)
    x, g = rig.normal(1, 2048), rig.builder()
    y = swiglu(g, rig.tensor(x), *pair, norm=norm)
    rig.run(g)
    x = ops.hadamard(ops.rms_norm(x, factors, norm.epsilon) * signs, 1024)
    assert_close(rig.read(y), ops.silu(x @ gate.T) * (x @ up.T), bound(route))
    assert bool(rig.ran("rotate")) == apart


def test_heads_are_regrouped_before_the_signs(rig, route):
    (matrix,), (weight,), signs = rotated(rig, 3072, 1024, (32, "PTQ1_0"), groups=8, group_heads=3)
    x, before, g = rig.normal(1, 3072), rig.normal(1, 32), rig.builder()
    add_linear(g, residual := rig.tensor(before), rig.tensor(x), matrix)
    rig.run(g)
    regrouped = x.reshape(3, 8, 128).swapaxes(0, 1).reshape(1, -1)
    assert_close(rig.read(residual), before + ops.hadamard(regrouped * signs, 1024) @ weight.T, bound(route))
    assert not rig.ran("rotate")
