"""What an engine records, replays and compiles, on a device on paper."""

from contextlib import contextmanager
from random import Random

import pytest

from tests.support.engines import token_ids
from tests.support.models import tiny_model
from tests.support.paper import PaperRuntime, paper_plan
from tests.support.requests import Traffic, greedy, run_one
from vkbackend.device import device
from vkbackend.engine.engine import Engine
from vkbackend.formats.gguf.file import GGUFFile
from vkbackend.scheduler.request import Request
from vkbackend.settings import Sampling


@pytest.fixture
def runtime(monkeypatch):
    paper = PaperRuntime()
    monkeypatch.setattr(device, "VulkanRuntime", lambda *_: paper)
    return paper


@contextmanager
def on_paper(shape="llama-tiny", **settings):
    with GGUFFile(tiny_model(shape)) as file, Engine(file, paper_plan(file, kernels="baseline", **settings)) as engine:
        yield engine


@pytest.mark.parametrize("shape", ["llama-tiny", pytest.param("qwen35-tiny", marks=pytest.mark.slow)])
def test_a_crowd_records_nothing_once_the_usual_steps_are_recorded(runtime, shape):
    random, samplings = Random(0), [Sampling(temp=0), Sampling(repeat_penalty=1.1)]
    with on_paper(shape, parallel=32, ctx_size=32 * 2304) as engine:
        engine.record_ahead()
        programs, traffic = engine.runner.programs, Traffic(engine)
        recorded = programs.recorded
        while len(traffic) < 200 or not engine.idle:
            if len(traffic) < 200 and engine.active + engine.waiting < min(32, 1 + len(traffic) // 2):
                ids = token_ids(random.randint(2, 1800), len(traffic))
                traffic.add(Request(ids, random.choice(samplings), random.randint(1, 60)))
            traffic.step()
        assert programs.recorded == recorded < 64 and programs.replayed > 500


def test_decode_is_replayed_after_a_long_prompt_and_many_lengths(runtime):
    with on_paper() as engine:
        for length in (2100, *range(3, 1400, 70)):
            run_one(engine, greedy(token_ids(length, length), 129))
        programs = engine.report()["programs"]
    assert programs["replayed"] > 21 * 128 and programs["recorded"] < programs["replayed"] / 100


@pytest.mark.parametrize(("length", "depth"), [(8, 4096), (9, 512), (512, 512), (530, 4096)])
def test_a_brief_prompt_has_a_step_of_its_own_in_a_large_context(runtime, length, depth):
    with on_paper(ctx_size=8192, ubatch_size=256) as engine:
        run_one(engine, greedy(token_ids(length), 1))
        assert engine.last_step.shape.depth == depth


@pytest.mark.parametrize("sequences", [1, 3])
def test_a_step_costs_the_host_one_submission_except_at_a_new_page(runtime, sequences):
    with on_paper(parallel=3) as engine:
        traffic = Traffic(engine, *(greedy([index], 300) for index in range(sequences)))
        traffic.step()
        before = len(runtime.submitted)
        assert all([len(update.tokens) for _, update in traffic.step()] == [1] * sequences for _ in range(200))
        assert len(runtime.submitted) - before == 200 + 1


def test_a_text_of_a_thousand_tokens_records_two_steps_for_decoding(runtime):
    with on_paper() as engine:
        run_one(engine, greedy(token_ids(5), 1000))
        assert engine.report()["programs"]["recorded"] == 1 + 2


def test_only_the_pipelines_that_run_are_built(runtime):
    with on_paper() as engine:
        assert {pipeline.shader.name for pipeline in runtime.pipelines} == {"copy", "patch", "repack"}
        run_one(engine, greedy(token_ids(1), 3))
    assert runtime.pipelines == {launch.pipeline for each in runtime.submitted for launch in each.launches}
    assert not any(pipeline.shader.name.startswith("matmul") for pipeline in runtime.pipelines)
