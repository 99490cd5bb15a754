"""Attention on every route, against the float64 reference with gguf's quantization."""

from itertools import product

import pytest

from tests.kernels.attending import Layer
from tests.support.variants import BASELINES, builds_of, skip_on_software, skip_where_emulated, slow_except
from vkbackend.settings import CACHE_TYPES

BLOCK_TYPES = ["f32", "f16", "q8_0", "q4_0"]
RARER_TYPES = [kind for kind in CACHE_TYPES if kind not in (*BLOCK_TYPES, "kvarn4")]  # kvarn4 has tests of its own
# Each of the rarer types holds keys once and values once.
RARER_PAIRS = list(zip(RARER_TYPES, [*RARER_TYPES[1:], RARER_TYPES[0]], strict=True))
VARIANTS = builds_of("attention")
ROUTES = [(variant, "flash") for variant in VARIANTS] + [(variant, "unfused") for variant in BASELINES]
BY_ROUTE = pytest.mark.parametrize(("variant", "path"), ROUTES)


@pytest.mark.parametrize(
    ("variant", "path", "k", "v"),
    slow_except(
        [(*route, k, v) for route, k, v in product(ROUTES, BLOCK_TYPES, BLOCK_TYPES)],
        ("baseline", "flash", "q8_0", "q4_0"),
    ),
)
def test_every_pair_of_cache_types_with_the_scratch_on_and_off(make_rig, variant, path, k, v):
    if (k, v) != ("q8_0", "q4_0"):
        if k != v or "q" in k:
            skip_where_emulated(variant)
        if k != v and (variant == "kompute" or path == "unfused"):  # they read the cache as baseline's flash does
            skip_on_software()
    for scratch in ("off", "on"):
        # Room for 64 keys of K and V, or 128 of one: the deepest step takes several windows.
        rig = make_rig(variant, flash_attention=path == "flash", kv_scratch=scratch, kv_scratch_bytes=32 << 10)
        layer = Layer(rig, 171, (k, v))
        layer.k[3], layer.v[5] = 0, 0  # blocks whose scale is zero
        layer.write(160, batch=16)
        for position, count in ((0, 13), (55, 16), (160, 11)):
            layer.check(position, count)
        windowed = scratch == "on" and "q" in k + v
        assert layer.routes - {"split"} == {"scratch" if windowed else "direct"} | ({path} - {"flash"})


@pytest.mark.slow
@pytest.mark.parametrize(("k", "v"), RARER_PAIRS)
@pytest.mark.parametrize("variant", [variant for variant in VARIANTS if variant != "kompute"])
def test_the_rarer_cache_types(make_rig, variant, k, v):
    if (k, v) != ("iq4_nl", "q5_1"):
        skip_where_emulated(variant)
    layer = Layer(make_rig(variant, kv_scratch="on" if variant == "baseline" else "off"), 40, (k, v))
    layer.k[3], layer.v[5] = 0, 0
    layer.write(32, batch=16)
    layer.check(23, 16)
    layer.check(39, 1)


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["baseline"])
@pytest.mark.parametrize("types", [("q5_0", "q4_1"), ("iq4_nl", "q8_0"), ("f16", "q5_1")])
def test_the_rarer_cache_types_with_an_odd_number_of_blocks(make_rig, variant, types):
    Layer(make_rig(variant), 13, types, heads=3, kv_heads=3, size=96).check(0, 13)


@pytest.mark.parametrize("kind", slow_except(BLOCK_TYPES, "f16"))
@pytest.mark.parametrize(("variant", "path"), slow_except(ROUTES, ("baseline", "flash")))
def test_decode_at_the_edges_of_tiles(make_rig, monkeypatch, variant, path, kind):
    monkeypatch.setattr("vkbackend.kernels.attention._SHORT_VALUES_PER_CORE", 0)
    layer = Layer(make_rig(variant, facts={"core_count": 8}, flash_attention=path == "flash"), 700, (kind, kind))
    layer.write(700, batch=16)
    for position in (0, 1, 31, 32, 127, 128, 255, 256, 699):
        layer.check(position, 1)
    assert ("split" in layer.routes) == (path == "flash")


@pytest.mark.slow
@pytest.mark.parametrize("hybrid", [False, True])
def test_a_short_cache_takes_one_dispatch(make_rig, hybrid):
    layer = Layer(make_rig("subgroup", facts={"core_count": 64}), 700, hybrid=hybrid)
    layer.write(700, batch=16)
    for position, count in ((0, 1), (1, 1), (127, 1), (128, 1), (255, 1), (699, 1), (0, 3), (126, 4), (696, 4)):
        layer.check(position, count)
        assert [dispatch.label for dispatch in layer.g.dispatches] == ["attention_short"]


@pytest.mark.slow
@pytest.mark.parametrize("size", [256, 576])
def test_a_few_latents_take_one_dispatch(make_rig, size):
    layer = Layer(make_rig("subgroup"), 300, heads=3, kv_heads=1, size=size, rope=False, latent=True)
    for position in (0, 1, 2):
        layer.check(position, 1)
    layer.write(300, batch=16)
    for position in (63, 64, 128, 255):
        layer.check(position, 1)
        assert [dispatch.label for dispatch in layer.g.dispatches] == ["latent_short"]


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
def test_gated_heads_with_norms_and_partial_rope(make_rig, variant):
    layer = Layer(make_rig(variant), 70, heads=8, size=256, hybrid=True)
    for position, count in ((0, 64), (64, 1), (65, 1)):
        layer.check(position, count)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "kind"),
    [(3, 3, 80, "f16"), (7, 1, 128, "q8_0"), (16, 1, 96, "q4_0"), (3, 1, 256, "q4_0")],
)
@pytest.mark.parametrize("variant", VARIANTS)
def test_head_ratios_and_sizes(make_rig, variant, heads, kv_heads, size, kind):
    layer = Layer(make_rig(variant), 45, (kind, kind), heads, kv_heads, size)
    layer.check(0, 42)
    layer.check(42, 3 if heads == 3 else 1)


@pytest.mark.slow
@pytest.mark.parametrize("scratch", ["off", "on"])
@BY_ROUTE
def test_steps_across_segments(make_rig, variant, path, scratch):
    limits = {"max_storage_buffer_range": 64 << 10}
    layer = Layer(make_rig(variant, limits, flash_attention=path == "flash", kv_scratch=scratch), 600, ("q8_0", "f16"))
    edge = layer.segment_tokens
    assert len(layer.cache.segments) == 3
    layer.write(edge - 5, batch=16)
    layer.check(edge - 5, 16)
    layer.write(600, batch=16)
    for position in (edge - 16, edge, 2 * edge - 1, 584):
        layer.check(position, 16)


@pytest.mark.slow
@pytest.mark.any_width
@pytest.mark.parametrize("splits", [1, 3, 37])
@pytest.mark.parametrize("variant", VARIANTS)
def test_forced_splits_and_those_left_empty(make_rig, variant, splits):
    layer = Layer(make_rig(variant, kv_splits=splits), 700)
    layer.write(700, batch=16)
    for position in (0, 130, 699):
        layer.check(position, 1)
        assert layer.g.kv_splits == splits


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_deep_batch_splits_its_keys(make_rig, variant):
    layer = Layer(make_rig(variant, facts={"core_count": 128}), 2100)
    layer.write(2100, batch=16)
    layer.check(2087, 13)
    assert layer.g.kv_splits > 1
