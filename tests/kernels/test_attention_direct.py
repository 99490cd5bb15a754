"""The attention kernels whose threads set the elements of their matrices. A software driver emulates those."""

from dataclasses import replace

import pytest

from tests.kernels.attending import Layer
from tests.kernels.spanning import SharedLayer, Span
from vkbackend.kernels.attention import Sight

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("variant", ["coopmat2"])]

KERNELS = {64: "attention_direct", 256: "attention_direct", 512: "attention_wide"}
"""By head size."""


@pytest.fixture
def rig(make_direct_rig, variant):
    return make_direct_rig()


def check(layer, kernel, *steps):
    """Some keys far outscore the earlier ones, so that references move in the middle of a range."""
    layer.k[[100, 230]] *= 4
    layer.write(len(layer.k), batch=16)
    for position, count in steps:
        layer.check(position, count)
        assert kernel in [dispatch.label for dispatch in layer.g.dispatches]


@pytest.mark.costly("64-coopmat2")
@pytest.mark.parametrize("size", [64, 128, 256])
def test_batches(rig, size):
    """The first two are brief, and take smaller tiles."""
    check(Layer(rig, 560, size=size), "attention_direct", (0, 29), (90, 32), (530, 30))
    assert len({constants["TILE_ROWS"] for constants in rig.ran("attention_direct")}) == (2 if size < 256 else 1)


@pytest.mark.costly("5-coopmat2", "64-coopmat2")
@pytest.mark.parametrize("cores", [3, 5, 64])
def test_a_brief_prompts_tiles_are_all_computed_in_any_order(rig, cores):
    """Its eight tiles are more than two for each core, fewer, and fewer than one."""
    rig.target = replace(rig.target, capabilities=replace(rig.target.capabilities, core_count=cores))
    check(layer := Layer(rig, 256, heads=8, kv_heads=2, size=64), "attention_direct", (70, 61))
    assert layer.g.dispatches[-1].groups == (4, 2, 1)


@pytest.mark.costly("64-coopmat2", "256-coopmat2")
@pytest.mark.parametrize("size", [64, 128, 256])
def test_a_batch_whose_keys_are_not_split_needs_no_merge(rig, size):
    rig.target = replace(rig.target, capabilities=replace(rig.target.capabilities, core_count=1))
    check(layer := Layer(rig, 520, heads=6, size=size), "attention_direct", (0, 29), (450, 70))
    assert [dispatch.label for dispatch in layer.g.dispatches] == ["attention_inputs", "attention_direct"]
    padding = rig.read(layer.g.dispatches[-1].tensors[-1])[70:]
    assert len(padding) == 58 and not padding.any()


@pytest.mark.costly("64-q4_0-coopmat2", "128-q5_1-coopmat2", "256-f16-coopmat2")
@pytest.mark.parametrize(("size", "kind"), [(64, "q4_0"), (128, "q5_1"), (256, "f16"), (256, "q8_0")])
def test_decoding(rig, size, kind):
    rig.target = replace(rig.target, kv_splits=2)
    layer = Layer(rig, 700, (kind, kind), size=size, hybrid=kind == "f16")
    check(layer, "attention_decode", (0, 1), (130, 2), (699, 1))


@pytest.mark.costly(
    "64-False-coopmat2", "64-True-coopmat2", "128-False-coopmat2", "256-False-coopmat2", "256-True-coopmat2"
)
@pytest.mark.parametrize("hybrid", [False, True])
@pytest.mark.parametrize("size", [64, 128, 256])
def test_decoding_writes_its_own_keys(rig, size, hybrid):
    """The cache has nothing past each step. The two tokens from 127 fall in two pages, and from 191 in two splits."""
    rig.target = replace(rig.target, kv_splits=4)
    layer, written = Layer(rig, 300, size=size, hybrid=hybrid, head_norms=False), 0
    for position, count in ((0, 1), (1, 2), (127, 2), (191, 2), (193, 1)):
        layer.write(position, batch=16, start=written)
        layer.check(position, count)
        assert [dispatch.label for dispatch in layer.g.dispatches] == ["attention_decode_fused", "attention_merge"]
        written = position + count


@pytest.mark.costly("64-100-coopmat2", "256-0-coopmat2", "256-100-coopmat2")
@pytest.mark.parametrize("sliding", [0, 100])
@pytest.mark.parametrize("size", [64, 256])
def test_several_sequences_decode(rig, size, sliding):
    rig.target = replace(rig.target, kv_splits=2)
    layer = SharedLayer(rig, size, sliding=sliding)
    layer.write(250, 0, 127)
    kernel = "attention_decode" if sliding else "attention_decode_fused"
    assert kernel in layer.check(Span(2, 127, 1), Span(0, 250, 1), Span(1, 0, 1), rows=4, lanes=4)


@pytest.mark.costly
def test_drafts_take_several_tiles_of_rows(rig):
    rig.target = replace(rig.target, kv_splits=2)
    check(Layer(rig, 400, heads=12, size=256), "attention_decode", (0, 2), (126, 3), (396, 4))


@pytest.mark.costly
def test_decoding_resumes_over_segments(rig):
    check(Layer(rig, 700, size=128, segment_tokens=256), "attention_decode_fused", (255, 2), (699, 1))


@pytest.mark.costly("4-q8_0-coopmat2")
@pytest.mark.parametrize(("heads", "kind"), [(16, "f16"), (4, "q8_0")])
def test_heads_of_512(rig, heads, kind):
    layer = Layer(rig, 400, (kind, kind), heads, size=512, rope=False)
    check(layer, "attention_wide", (0, 5), (395, 5))


@pytest.mark.parametrize(("heads", "kind"), [(20, "f16"), (5, "q8_0")])
def test_latents(rig, heads, kind):
    layer = Layer(rig, 400, (kind, kind), heads, 1, 576, rope=False, latent=True)
    check(layer, "attention_wide", (0, 3), (397, 3))


@pytest.mark.costly("64-0-coopmat2", "64-100-coopmat2", "256-0-coopmat2", "512-100-coopmat2")
@pytest.mark.parametrize("sliding", [0, 100])
@pytest.mark.parametrize("size", KERNELS)
def test_pieces_of_several_prompts(rig, size, sliding):
    layer = SharedLayer(rig, size, sliding=sliding)
    layer.write(250, 0, 127)
    assert KERNELS[size] in layer.check(Span(2, 127, 1), Span(0, 250, 37), Span(1, 0, 21), lanes=0, pieces=4)


@pytest.mark.costly("64-0-coopmat2", "64-40-coopmat2", "256-0-coopmat2", "512-40-coopmat2")
@pytest.mark.parametrize("sliding", [0, 40])
@pytest.mark.parametrize("size", KERNELS)
def test_an_images_tokens_see_each_other(rig, size, sliding):
    layer = SharedLayer(rig, size, sliding=sliding, sight=Sight.IMAGES)
    layer.write(0, 110)
    assert KERNELS[size] in layer.check(Span(1, 110, 55, two_way_end=165), image=True)


@pytest.mark.costly
def test_texts_that_are_read_whole(rig):
    layer = SharedLayer(rig, 64, 2, 2, sight=Sight.TWO_WAY)
    spans = (Span(slot, 0, count, two_way_end=count) for slot, count in enumerate((2, 45, 13)))
    assert "attention_direct" in layer.check(*spans, lanes=0, pieces=4)


@pytest.mark.costly("64-coopmat2")
@pytest.mark.parametrize("size", [64, 128])
def test_an_image_encoders_segments(rig, size):
    layer = SharedLayer(rig, size, 2, 2, sight=Sight.TWO_WAY, in_order=128)
    layer.write(301)
    for position, count in ((0, 64), (256, 45)):
        assert "attention_direct" in layer.check(Span(0, position, count, two_way_end=301))
