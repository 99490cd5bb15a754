"""How kernels share their work out among a device's cores, on devices on paper."""

from dataclasses import replace
from itertools import product

import pytest

from vkbackend.device.capabilities import Capabilities, Tier
from vkbackend.device.gate import check_pipeline
from vkbackend.device.profiles import BUILT_IN, parse_limits
from vkbackend.formats.tensor_types import TENSOR_TYPES
from vkbackend.graph.tensor import Role, Tensor
from vkbackend.kernels.attention_route import choose_route, choose_splits
from vkbackend.kernels.builder import Builder, suits
from vkbackend.kernels.cache import CacheFormat
from vkbackend.kernels.linear import add_linear, project, swiglu
from vkbackend.kernels.step_shape import StepShape
from vkbackend.kernels.target import Target, ceil_div
from vkbackend.kernels.tuning import Tuning
from vkbackend.kernels.weights import BAND, Matrix


def target_of(limits="rtx4070-windows", cores=132, tier=Tier.COOPMAT, **wishes):
    return Target(replace(Capabilities.from_profile(parse_limits(limits)), core_count=cores), tier, **wishes)


def dispatches(target, tokens, rows, width, form, kind="Q4_K"):
    g = Builder(target, Tensor.new(Role.SCRATCH, 1, 64), StepShape(tokens))
    x, matrices = g.operand(tokens, width), [Matrix.new(n, width, TENSOR_TYPES[kind], target.limits) for n in rows]
    if form == "gated":
        swiglu(g, x, matrices[0], matrices[0])
    elif form == "added":
        add_linear(g, g.temporary(tokens, rows[0]), x, matrices[0])
    else:
        project(g, x, *matrices)
    return g.dispatches


@pytest.mark.parametrize("cores", [28, 46, 84, 132])
@pytest.mark.parametrize(
    ("rows", "width", "form"),
    [(5120, 17408, "added"), (14336, 4096, "gated"), (17408, 5120, "gated"), (6144, 4096, ""), (151936, 2048, "")],
)
def test_no_core_gets_much_more_of_a_matrix_than_its_share(cores, rows, width, form):
    (dispatch,) = dispatches(target_of(cores=cores), 1, [rows], width, form)
    constants, groups = dict(dispatch.pipeline.constants), dispatch.groups[0]
    teams, bands = constants["THREADS"] // (BAND * constants["LANES"]), rows // BAND
    on_the_busiest = ceil_div(groups, cores) * ceil_div(bands, groups * teams) * teams
    assert on_the_busiest <= 1.15 * bands / cores


@pytest.mark.parametrize(
    ("tokens", "rows", "form", "kernel", "tile_rows", "splits"),
    [
        (512, [14336], "gated", "matmul_tall", 128, 1),  # leaves 104 tiles for a last round, each alone on its core
        (512, [4096, 1024, 1024], "", "matmul_broad", 48, 1),  # fits in one round
        (512, [4096], "added", "matmul_tall", 128, 2),  # fills one round once it is split
        (384, [6144, 1024, 1024], "", "matmul_tall", 96, 1),  # has no whole broad tiles
    ],
)
def test_a_large_batch_takes_the_tiles_that_end_soonest(tokens, rows, form, kernel, tile_rows, splits):
    direct = replace(target_of().capabilities, has_known_matrix_layout=True, has_matrix_conversions=True)
    tiles, *sums = dispatches(Target(direct, Tier.COOPMAT), tokens, rows, 4096, form)
    assert (tiles.pipeline.shader.name, dict(tiles.pipeline.constants)["TILE_ROWS"]) == (kernel, tile_rows)
    assert (tiles.groups[2], len(sums)) == (splits, int(splits > 1))


@pytest.mark.slow
@pytest.mark.parametrize("profile", BUILT_IN)
def test_every_layout_for_a_few_tokens_is_one_that_the_shader_can_run(profile):
    shapes = [([16], 256, ""), ([4096, 1024, 48, 48], 5120, ""), ([2560], 28672, "added"), ([10240], 2560, "gated")]
    for limits, cores, tier, run in product(
        (profile, f"{profile},maxComputeSharedMemorySize=16384"), (1, 132), (Tier.BASELINE, Tier.SUBGROUP), (2, 4)
    ):
        target = target_of(limits, cores, tier, tuning=Tuning(matvec_run=run))
        for tokens, shape, kind in product(range(1, 9), shapes, ("Q4_K", "F16")):
            for dispatch in dispatches(target, tokens, *shape, kind):
                check_pipeline(target.capabilities, dispatch.pipeline)
                c = dict(dispatch.pipeline.constants)
                team = BAND * c["LANES"]
                assert c["THREADS"] % team == c["THREADS"] % target.subgroup == 0
                assert max(team, target.subgroup) % min(team, target.subgroup) == 0
                assert c["CHUNK"] > 0 and (c["CHUNK"] == c["UNITS"] or c["CHUNK"] % (c["LANES"] * c["RUN"]) == 0)


@pytest.mark.parametrize("profile", ["rx7900xtx-radv", "strix-halo-radv"])
@pytest.mark.parametrize("kind", ["Q4_K", "F16"])
def test_a_few_tokens_leave_shared_memory_for_six_waves(profile, kind):
    target = target_of(profile, 48, Tier.SUBGROUP)
    shapes = [([272], 2048, ""), ([2048, 512, 512], 2048, ""), ([2048], 8192, "added"), ([1024], 4096, "gated")]
    for tokens, shape in product(range(1, 9), shapes):
        (dispatch,) = dispatches(target, tokens, *shape, kind)
        assert suits(target, dispatch.pipeline, registers=0), (tokens, shape)


@pytest.mark.parametrize(("rows", "splits"), [(4096, 2), (5120, 3), (8448, 1), (16384, 1)])
def test_a_batch_splits_its_width_so_that_whole_rounds_of_tiles_fill_the_cores(rows, splits):
    assert dispatches(target_of(), 512, [rows], 17408, "added")[0].groups[2] == splits


@pytest.mark.parametrize(("cores", "splits"), [(132, 4), (46, 1)])
def test_a_first_batch_splits_its_keys_only_for_idle_cores(cores, splits):
    target, (group,) = target_of(cores=cores), StepShape(512).groups
    route = choose_route(target, CacheFormat(2, 256, ("f16", "f16")), 4, group)
    assert choose_splits(target, route, group, 512)[0] == splits
