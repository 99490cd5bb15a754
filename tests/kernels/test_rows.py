"""Embedding, norms and copies."""

import numpy as np
import pytest

from tests.reference import ops
from tests.support.bounds import assert_close
from tests.support.rig import POISON
from tests.support.variants import builds_of, slow_except
from vkbackend.formats.tensor_types import TENSOR_TYPES
from vkbackend.kernels.rows import copy, output_rows, rms_norm, skip_to_last
from vkbackend.kernels.weights import WEIGHT_TYPES, embed


@pytest.mark.parametrize("kind", slow_except(WEIGHT_TYPES, "Q4_K", "Q6_K"))
def test_an_embedding_larger_than_a_binding_gives_the_rows_of_gguf(make_rig, kind):
    rig = make_rig(limits={"max_storage_buffer_range": 64 << 10})
    matrix, weight = rig.matrix(
        601, 768 if TENSOR_TYPES[kind].block_values > 32 else 576 if kind == "MXFP4" else 608, kind
    )
    tokens = [77, *(row for part in matrix.parts[-7:] for row in (part.rows[0], part.rows[-1]))]
    g = rig.builder(len(tokens), position=1020)  # across the end of the ring of tokens
    rig.step.set_tokens(1020, tokens)
    y = embed(g, matrix)
    rig.run(g)
    assert len(matrix.parts) > 1
    assert_close(rig.read(y)[: len(tokens)], weight[tokens], 1e-6)
    assert np.isfinite(rig.read(y)).all()


@pytest.mark.any_width
@pytest.mark.parametrize("width", [32, 4128])
@pytest.mark.parametrize("variant", [*builds_of("rms_norm"), "coopmat"])
def test_rms_norm(make_rig, variant, width):
    rig = make_rig(variant)
    x = rig.normal(16, width) * np.geomspace(1e-4, 1e4, 16, dtype=np.float32)[:, None]
    x[5] = 0
    g, (norm, weight) = rig.builder(16), rig.norm(width)
    y = rms_norm(g, rig.tensor(x), norm)
    rig.run(g)
    for ours, expected in zip(rig.read(y), ops.rms_norm(x, weight, norm.epsilon), strict=True):
        assert_close(ours, expected, 1e-3 if y.item_bytes == 2 else 1e-5)


def test_a_copy_touches_only_its_range(make_rig):
    rig = make_rig()
    values, g = rig.normal(1, 3000), rig.builder()
    target = g.temporary(1, 3000)
    copy(g, rig.tensor(values), target, 4 * 2052, source_start=48, target_start=16)
    rig.run(g)
    copied = rig.read(target)[0]
    assert (copied[4:2056] == values[0, 12:2064]).all()
    assert (np.delete(copied, np.s_[4:2056]).view(np.uint32) == POISON).all()


def test_the_output_row_is_the_last_in_use_and_not_padding(make_rig):
    rig = make_rig()
    values, g = rig.normal(16, 1056), rig.builder(11, every_row=False)
    last = output_rows(g, rig.tensor(values))
    rig.run(g)
    assert np.array_equal(rig.read(last), values[10:11])


def test_after_skipping_to_the_last_token_a_step_has_only_that(make_rig):
    rig = make_rig()
    g = rig.builder(11, 300, every_row=False)
    rest = skip_to_last(g)
    rig.run(g)
    header = rig.step.headers[0]
    assert (header["position"], header["count"], rest.shape.rows, rest.shape.depth) == (310, 1, 1, g.shape.depth)
