"""Plans from a header alone: their sizes, and that every program of a plan passes the gate."""

import re
from dataclasses import replace

import pytest

from tests.support.models import tiny_model
from tests.support.paper import PROFILE, header, paper_memory, paper_plan, step_at
from tests.support.variants import device_for, slow_except
from vkbackend.device.profiles import BUILT_IN
from vkbackend.errors import Error
from vkbackend.formats.gguf.file import GGUFFile
from vkbackend.graph.program import Program
from vkbackend.planning.fit import draft_plan, make_plan, plan_report
from vkbackend.planning.step_graphs import Output
from vkbackend.settings import Settings

pytestmark = pytest.mark.slow

MIB, LONGEST = 1 << 20, 2_097_152
QUANTIZED = {"cache_type_k": "q8_0", "cache_type_v": "q8_0"}


@pytest.fixture(scope="module")
def qwen():
    with header("qwen35-2b") as file:
        yield file


@pytest.fixture(scope="module")
def tiny():
    with GGUFFile(tiny_model("llama-tiny")) as file:
        yield file


def record_steps(plan, steps):
    """The gate raises unless each block, pipeline, binding, grid and constant is within the plan's limits."""
    memory, runtime = paper_memory(plan)
    for position, count in steps:
        Program(memory, step_at(plan, position, count, Output.TOKEN).dispatches)
    Program(memory, step_at(plan, *steps[0], Output.HIDDEN_ROWS).dispatches)
    Program(memory, plan.steps.read_logits(0, plan.steps.logit_rows).dispatches)
    assert memory.device.largest_binding <= plan.to_json()["memory"]["largest_binding"]
    return runtime


@pytest.mark.parametrize("profile", slow_except(BUILT_IN, "strix-halo-windows"))
def test_two_million_tokens_respect_every_profile_with_little_scratch(qwen, profile):
    plan = paper_plan(qwen, profile, ctx_size=LONGEST, ubatch_size=1024, **QUANTIZED)
    memory, limits = plan.to_json()["memory"], plan.capabilities.limits
    assert plan.fits and memory["scratch"] < 512 * MIB
    assert memory["kv_cache"] >= LONGEST * 6 * 2 * 2 * 256 * 34 // 32
    assert memory["largest_allocation"] <= limits.max_block and memory["largest_binding"] <= limits.max_binding
    record_steps(plan, [(0, 1024), (LONGEST - 1024, 1024), (LONGEST - 1, 1)])


@pytest.mark.parametrize(
    "settings",
    slow_except([{}, QUANTIZED, QUANTIZED | {"flash_attn": "off"}, {"cache_type_k": "f32"}], QUANTIZED),
    ids=lambda settings: "-".join(settings.values()) or "f16",
)
def test_scratch_does_not_grow_with_the_context(qwen, settings):
    plans = (paper_plan(qwen, ctx_size=size, ubatch_size=1024, **settings) for size in (1024, 65536, LONGEST))
    short, long, longest = (plan.to_json()["memory"]["scratch"] for plan in plans)
    assert short - MIB < long < 512 * MIB and abs(longest - long) < MIB


@pytest.mark.parametrize("profile", BUILT_IN)
@pytest.mark.parametrize("shape", ["llama-8b", "qwen35-27b"])
def test_every_profile_gets_a_full_set_of_kernels_in_each_of_its_tiers(shape, profile):
    with header(shape, layers=4, vocab=32000) as file:
        best = paper_plan(file, profile, ubatch_size=1).tier
        for tier in ("baseline", "subgroup", "coopmat")[: best + 1]:
            plan = paper_plan(file, profile, kernels=tier, ubatch_size=128, cache_type_v="q4_0")
            runtime = record_steps(plan, [(3000, count) for count in (128, 1, 2, 4, 8, 16, 64)])
            width = plan.steps.target.subgroup
            assert all(dict(pipeline.constants)["THREADS"] % width == 0 for pipeline in runtime.pipelines)


@pytest.mark.parametrize("settings", [{}, QUANTIZED, {"flash_attn": "off"}], ids=["f16", "q8_0", "unfused"])
@pytest.mark.parametrize("tier", slow_except(["baseline", "subgroup"], "baseline"))
def test_heads_of_256_fit_the_least_shared_memory_and_workgroup(tier, settings):
    limits = f"{PROFILE},maxComputeSharedMemorySize=16KiB,maxComputeWorkGroupInvocations=128,maxPushConstantsSize=128"
    with header("qwen35-27b", layers=4, vocab=32000) as file:
        plan = paper_plan(file, limits, kernels=tier, ubatch_size=64, **settings)
    runtime = record_steps(plan, [(1000, count) for count in (64, 1, 3, 8)])
    assert 0 < max(each.shader.shared_bytes(dict(each.constants)) for each in runtime.pipelines) <= 16384


@pytest.mark.parametrize("shape", ["llama-tiny", "qwen35-tiny"])
@pytest.mark.parametrize("settings", [{}, QUANTIZED | {"kv_scratch": "on"}, QUANTIZED | {"flash_attn": "off"}], ids=str)
def test_the_planned_scratch_serves_every_step_under_small_limits(shape, settings):
    with header(shape) as file:
        plan = paper_plan(file, f"{PROFILE},maxBufferSize=1MiB", ctx_size=20000, ubatch_size=20, **settings)
    edge = plan.steps.store.slots.pool.segment_tokens
    assert edge < 10000
    positions = (0, 700, edge - 2, 2 * edge - 1, 19980)
    record_steps(plan, [(position, count) for position in positions for count in (20, 1, 2, 3, 4, 5, 9)])


def test_a_tensor_of_more_than_four_billion_values_is_split():
    with header("llama-8b", layers=1, width=16384, vocab=270_000) as file:
        plan = paper_plan(file, "arc-a770-anv", ubatch_size=16)
    for matrix in (plan.steps.model.token_embd, plan.steps.model.output):
        assert matrix.rows * matrix.width > 2**32
        assert all(part.tensor.size < 2**32 for part in matrix.parts)
    record_steps(plan, [(0, 16), (16, 1)])


@pytest.mark.parametrize("settings", [{}, QUANTIZED], ids=["f16", "q8_0"])
def test_a_short_prompt_does_the_same_work_at_any_capacity(tiny, settings):
    def work(capacity):
        plan = paper_plan(tiny, ctx_size=capacity, ubatch_size=128, **settings)
        steps = (step_at(plan, *step, Output.TOKEN) for step in ((0, 100), (100, 1), (900, 1)))
        return [(d.pipeline, d.groups, d.bytes, d.flops) for g in steps for d in g.dispatches]

    assert work(1024) == work(131072)


@pytest.mark.parametrize(
    ("shape", "changes", "attending"),
    [("llama-8b", {}, 5), ("qwen35-2b", {"layers": 8}, 1), ("deepseek2-30b", {}, 5), ("gemma4-tiny", {}, 3)],
)
def test_a_prompts_rows_stop_at_the_last_cache(shape, changes, attending):
    """Gemma 4's last two layers read the caches of earlier ones."""
    with header(shape, **{"layers": 6} | changes) as file:
        plan = paper_plan(file, "rx580-radv", ctx_size=4096, ubatch_size=128)
    silent, sampling = (step_at(plan, 3000, 128, output).dispatches for output in (Output.NOTHING, Output.TOKEN))
    assert sum(dispatch.label == "attention_merge" for dispatch in silent) == attending
    assert silent[-1].label.endswith("_inputs")
    one_token = step_at(plan, 3127, 1, Output.TOKEN).dispatches
    assert sum(dispatch.flops for dispatch in sampling) <= sum(dispatch.flops for dispatch in (*silent, *one_token))


def test_depth_compiles_nothing_new_with_a_quantized_cache(qwen):
    plan = paper_plan(qwen, ctx_size=LONGEST, ubatch_size=64, **QUANTIZED)
    for count in (1, 64):
        shallow, deep = (step_at(plan, position, count, Output.TOKEN).dispatches for position in (0, LONGEST - 64))
        assert {dispatch.pipeline for dispatch in shallow} == {dispatch.pipeline for dispatch in deep}


@pytest.mark.parametrize("depth", slow_except([1 << 10, 1 << 14, 1 << 20], 1 << 14))
@pytest.mark.parametrize("profile", ["strix-halo-windows", "uhd620-windows"])
def test_work_in_a_submission_stays_within_the_budget(profile, depth):
    with header("qwen35-2b", layers=8) as file:
        plan = paper_plan(file, profile, ctx_size=depth, **QUANTIZED)
    (memory, runtime), g = paper_memory(plan), step_at(plan, depth - 512, 512, Output.TOKEN)
    Program(memory, g.dispatches).submit()
    # Launches come in the order of the dispatches, and each takes its groups' share of its dispatch's work.
    shares = ((d.load / (d.groups[0] * d.groups[1] * d.groups[2]), d.groups) for d in g.dispatches)
    left = 0
    for recording in runtime.submitted:
        load = 0.0
        for launch in recording.launches:
            if not left:
                group_load, (x, y, z) = next(shares)
                left = x * y * z
            groups = launch.groups[0] * launch.groups[1] * launch.groups[2]
            left, load = left - groups, load + groups * group_load
        assert load <= 1 + 1e-9
    assert left == 0 and next(shares, None) is None
    assert sum(dispatch.flops for dispatch in g.dispatches) >= 4 * 512 * (depth - 512) * 8 * 256


@pytest.mark.parametrize("settings", [{}, QUANTIZED], ids=["f16", "q8_0"])
def test_the_largest_context_that_is_named_fits_and_little_more_does(tiny, settings):
    settings = Settings(limits=f"{PROFILE},memoryBudget=24MiB", ctx_size=131072, ubatch_size=16, **settings)
    report = plan_report(tiny, draft_plan(tiny, settings))
    largest = report["max_ctx_size"]
    assert report["fits"] is False and f"-c {largest}," in report["refusal"]
    assert plan_report(tiny, draft_plan(tiny, replace(settings, ctx_size=largest)))["fits"]
    assert not plan_report(tiny, draft_plan(tiny, replace(settings, ctx_size=largest + 512)))["fits"]


def test_a_batch_that_passes_a_binding_names_the_largest_that_fits(tiny):
    limits = f"{PROFILE},maxStorageBufferRange=256KiB"
    with pytest.raises(Error, match="the largest that fits is -ub") as refusal:
        paper_plan(tiny, limits, ubatch_size=512)
    largest = int(re.search(r"\d+$", str(refusal.value))[0])
    record_steps(paper_plan(tiny, limits, ubatch_size=largest), [(0, largest)])
    with pytest.raises(Error, match=f"-ub {largest}$"):
        paper_plan(tiny, limits, ubatch_size=largest + 1)


def test_a_forced_split_that_the_limits_forbid_names_the_range(tiny):
    limits = f"{PROFILE},maxStorageBufferRange=256KiB"
    with pytest.raises(Error, match=r"--kv-splits 1000 .* give 1 to \d+") as refusal:
        paper_plan(tiny, limits, ubatch_size=8, kv_splits=1000)
    most = int(re.search(r"1 to (\d+)", str(refusal.value))[1])
    record_steps(paper_plan(tiny, limits, ubatch_size=8, kv_splits=most), [(4000, 8), (4000, 1)])


def test_a_scratch_window_that_cannot_be_had_is_refused_only_if_it_was_demanded(tiny):
    with pytest.raises(Error, match="--kv-scratch on needs 32 KiB for 64 keys"):
        paper_plan(tiny, kv_scratch="on", kv_scratch_size=32767, **QUANTIZED)
    for scratch, size, route in (("on", 32768, "scratch"), ("auto", 32767, "direct")):
        plan = paper_plan(tiny, kv_scratch=scratch, kv_scratch_size=size, **QUANTIZED)
        assert step_at(plan, 0, 512, Output.TOKEN).routes - {"split"} == {route}


@pytest.mark.parametrize("flag", ["k", "v"])
def test_a_cache_type_that_the_heads_cannot_take_is_refused_at_load(flag):
    with header("llama-tiny", head_size=80, heads=16) as file, pytest.raises(Error, match=f"-ct{flag} q4_0 needs"):
        paper_plan(file, **{f"cache_type_{flag}": "q4_0"})


@pytest.mark.parametrize("choice", ["auto", "off"])
def test_the_log_says_which_steps_round_to_8_bits(monkeypatch, caplog, choice):
    monkeypatch.setattr("vkbackend.kernels.target.Target.multiplies_integers", True)
    device_for("subgroup")
    with GGUFFile(tiny_model("llama-tiny")) as file, caplog.at_level("INFO", "vkbackend"):
        make_plan(file, Settings(kernels="subgroup", int8_activations=choice))
    for words in ("steps of 2 to 8 tokens round", "batches are multiplied in integer dot products"):
        assert (words in caplog.text) == (choice == "auto")


@pytest.mark.parametrize("shape", ["llama-tiny", "gemma3-tiny", "qwen3moe-tiny", "qwen35-tiny"])
@pytest.mark.parametrize("batch", [32, 512])
def test_the_planned_scratch_serves_the_direct_kernels_at_any_depth(shape, batch):
    """Their attention needs a merge only once its keys are split."""
    facts = {"has_known_matrix_layout": True, "has_matrix_conversions": True, "core_count": 132}
    with header(shape) as file:
        plan = paper_plan(file, facts=facts, ctx_size=70000, ubatch_size=batch)
    runtime = record_steps(plan, [(position, count) for position in (0, 300, 3000, 69000) for count in (batch, 16, 1)])
    assert "attention_direct" in {pipeline.shader.name for pipeline in runtime.pipelines}
