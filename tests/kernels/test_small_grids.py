"""With only two workgroups allowed on an axis, every kernel runs in pieces, and gives the same bits."""

import numpy as np
import pytest

from tests.kernels.attending import Layer
from tests.kernels.recurring import check_steps
from tests.support.variants import MAIN_VARIANTS
from vkbackend.graph.tensor import Role, Tensor
from vkbackend.kernels.cache import fill_cache
from vkbackend.kernels.product import add_linear, swiglu
from vkbackend.kernels.rows import copy
from vkbackend.kernels.sampling import penalize, sample
from vkbackend.kernels.weights import embed

pytestmark = pytest.mark.slow
FEW_GROUPS = {"max_compute_work_group_count": (2, 2, 2)}


def weights(rig):
    (table, _), (gate, _), (down, _) = (rig.matrix(*shape, "Q4_K") for shape in ((100, 256), (1792, 256), (256, 1792)))
    norm, _ = rig.norm(256)
    for count in (1, 16):
        g = rig.builder(count)
        rig.step.set_tokens(0, range(count))
        x = embed(g, table)
        add_linear(g, x, swiglu(g, x, gate, gate, norm=norm), down)
        copy(g, x, g.temporary(count, 256), x.size)
        rig.run(g)


def attending(rig):
    layer, g = Layer(rig, 300, ("q8_0", "q4_0")), rig.builder()
    fill_cache(g, layer.cache, 283)
    rig.run(g)
    layer.step(283, 16)
    layer.step(299, 1)


def sampling(rig):
    logits, g = rig.tensor(rig.normal(8000)), rig.builder(position=600)
    rig.step.set_tokens(0, range(601))
    rig.step.set(penalty_window=512, repeat_penalty=1.5, temperature=1.0, top_p=1.0)
    penalize(g, logits, 512)
    sample(g, logits, 8000, Tensor.new(Role.HOST, 1, 4))
    rig.run(g)


def recurring(rig):
    check_steps(rig, [9, 1])


@pytest.mark.parametrize(
    ("job", "variant", "wishes"),
    [
        *((weights, variant, {}) for variant in MAIN_VARIANTS),
        *((attending, variant, {"kv_scratch": "on"}) for variant in ("baseline", "coopmat")),
        (attending, "baseline", {"flash_attention": False}),
        (sampling, "baseline", {}),
        (recurring, "subgroup", {}),
    ],
)
def test_a_grid_in_pieces_gives_the_same_bits(make_rig, job, variant, wishes):
    whole, in_pieces = (make_rig(variant, limits, {"core_count": 64}, **wishes) for limits in ({}, FEW_GROUPS))
    job(whole)
    job(in_pieces)
    assert any(max(dispatch.groups) > 2 for dispatch in in_pieces.dispatches)
    for one, other in zip(whole.dispatches, in_pieces.dispatches, strict=True):
        for slot in one.pipeline.shader.written_slots:
            ours, expected = in_pieces.read(other.tensors[slot]), whole.read(one.tensors[slot])
            assert np.array_equal(ours, expected, equal_nan=True), one.label
