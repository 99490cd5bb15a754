"""The attention kernels whose threads set the elements of their matrices. A software driver emulates those."""

import pytest

from tests.kernels.attending import Layer
from tests.kernels.spanning import SharedLayer, Span
from tests.support.known_layout import emulate_known_layout
from tests.support.variants import real_device
from vkbackend.kernels.attention import Sight

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("variant", ["coopmat2"])]

KERNELS = {64: "attention_direct", 256: "attention_direct", 512: "attention_wide"}
"""By head size."""


@pytest.fixture
def rig(make_rig, variant, monkeypatch, validation):
    if real_device().kind != "cpu":
        if not real_device().has_known_matrix_layout:
            pytest.skip("these kernels need NVIDIA's layout of matrices")
        yield make_rig(variant)
        return
    rig = make_rig(variant)
    emulate_known_layout(rig, monkeypatch)
    yield rig
    messages = validation.take_messages().split("Validation Error")[1:]
    assert [message for message in messages if "maxComputeSharedMemorySize" not in message] == []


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
    check(Layer(rig, 400, size=size), "attention_direct", (0, 29), (90, 32), (370, 30))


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
