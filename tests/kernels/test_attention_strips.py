"""attention_staged where each subgroup has a whole strip of rows, and scores overlap the tile before."""

import pytest

from tests.kernels.attending import Layer
from tests.kernels.spanning import SharedLayer, Span
from tests.support.variants import real_device
from vkbackend.kernels.attention import Sight

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("variant", ["coopmat"])]


@pytest.fixture
def rig(make_rig, variant):
    rig = make_rig(variant, kv_scratch="on", kv_scratch_bytes=256 << 10)
    if rig.target.frugal:
        pytest.skip(f"{real_device().name} has too few registers for whole strips")
    return rig


def took_whole_strips(rig):
    return any(constants.get("WHOLE_STRIPS") for constants in rig.ran("attention_staged"))


def skip_unless_held(rig, size):
    if size > 16 * rig.target.capabilities.matrix_shape[1]:
        pytest.skip("this device's matrices are too small for such heads")


@pytest.mark.costly("96-f16-coopmat", "128-q8_0-coopmat", "256-f16-coopmat", "256-q8_0-coopmat")
@pytest.mark.parametrize(("size", "kind"), [(80, "f16"), (96, "f16"), (128, "q8_0"), (256, "f16"), (256, "q8_0")])
def test_references_move_and_ranges_resume(rig, size, kind):
    skip_unless_held(rig, size)
    layer = Layer(rig, 400, (kind, kind), size=size, segment_tokens=256)
    layer.k[[100, 230, 300]] *= 4
    layer.write(400, batch=64)
    for position, count in ((0, 37), (220, 64), (350, 50)):
        layer.check(position, count)
    assert took_whole_strips(rig)


@pytest.mark.costly
@pytest.mark.parametrize("sliding", [0, 100])
@pytest.mark.parametrize("size", [128, 256])
def test_pieces_of_several_prompts_and_an_image(rig, size, sliding):
    skip_unless_held(rig, size)
    layer = SharedLayer(rig, size, sliding=sliding, sight=Sight.IMAGES)
    layer.write(250, 110, 127)
    layer.check(Span(2, 127, 1), Span(0, 250, 58), lanes=0, pieces=4)
    layer.check(Span(1, 110, 55, two_way_end=165), image=True)
    assert took_whole_strips(rig)
