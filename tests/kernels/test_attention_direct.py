"""The attention kernels whose threads set the elements of their matrices. A software driver emulates those."""

import pytest

from tests.kernels.attending import Layer
from tests.support.known_layout import emulate_known_layout
from tests.support.variants import real_device

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("variant", ["coopmat2"])]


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
