"""`vkinfer stress` under limits of a few MiB, where every boundary comes within a few thousand keys."""

import json

import pytest

from tests.support.models import tiny_model
from tests.support.variants import runtime_of, skip_on_software
from vkbackend.diagnostics import stress as stress_module
from vkbackend.diagnostics.stress import CLIFF, Point, fit_line, stress
from vkbackend.errors import Error
from vkbackend.kernels import attention, attention_route
from vkbackend.kernels.cache import CacheFormat
from vkbackend.settings import RUNTIMES, Settings
from vkinfer.main import main

MIB = 1 << 20
SMALL = "maxBufferSize=1MiB,maxMemoryAllocationSize=1MiB"
FLAGS = ["-c", "2100", "-ub", "16", "--kv-scratch", "on", "--limits", SMALL]


def small_stress(ctx_size=2100, **changes):
    usual = {"ubatch_size": 16, "cache_type_k": "q8_0", "cache_type_v": "q8_0", "kv_scratch": "on", "limits": SMALL}
    return stress(Settings(ctx_size, **usual | changes))


@pytest.fixture(autouse=True)
def _forget_routes():
    """They are cached, and some tests break what they are made from."""
    attention_route.choose_route.cache_clear()
    yield
    attention_route.choose_route.cache_clear()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "route"),
    [
        ({}, "scratch"),
        ({"kv_scratch": "off"}, "direct"),
        ({"kernels": "baseline", "cache_type_k": "f16", "cache_type_v": "q4_0"}, "scratch"),
        ({"flash_attn": "off", "limits": "maxBufferSize=2MiB,maxStorageBufferRange=512KiB"}, "unfused"),
    ],
)
@pytest.mark.parametrize("runtime", RUNTIMES)
def test_every_answer_is_right_on_both_sides_of_every_boundary(changes, route, runtime):
    if runtime == "kompute" and changes:
        skip_on_software()
    report = small_stress(runtime=runtime_of(runtime), **changes)
    assert report["passed"]
    assert report["routes"][route] > 10
    assert report["memory"]["kv_cache"] > 2 * MIB >= report["memory"]["largest_allocation"]
    steps = {(point["depth"], point["tokens"]) for point in report["points"]}
    edges = [edge["depth"] for edge in report["boundaries"]]
    assert len(edges) >= 3
    assert {(edge + past, tokens) for edge in edges for past in (-1, 0, 1) for tokens in (1, 16)} <= steps


@pytest.mark.slow
def test_the_command_takes_a_models_shape_and_draws(tmp_path, capsys):
    model, plot = tiny_model("llama-tiny", header_only=True), tmp_path / "depth.png"
    assert main(["stress", "-m", str(model), "--json", "--plot", str(plot), *FLAGS]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["memory"]["kv_cache"] == 17 * 128 * CacheFormat(2, 64, ("q8_0", "q8_0")).bytes_per_token
    assert report["boundaries"][0]["depth"] == MIB // (2 * 2 * 64 * 2)
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_a_window_that_ignores_the_limits_fails(monkeypatch):
    monkeypatch.setattr(attention_route, "window_keys", lambda *_: 2048)
    with pytest.raises(Error, match="maxBufferSize"):
        small_stress(cache_type_k="q4_0", cache_type_v="q4_0")


def test_a_segment_that_ignores_the_limits_fails(monkeypatch):
    monkeypatch.setattr(CacheFormat, "segment_tokens", lambda *_: 4096)
    with pytest.raises(Error, match="maxBufferSize"):
        small_stress()


@pytest.mark.slow
def test_a_key_lost_at_the_end_of_each_range_fails(monkeypatch, capsys):
    whole = attention._readings
    monkeypatch.setattr(
        attention, "_readings", lambda *given: (r._replace(keys=r.keys[:-1] or r.keys) for r in whole(*given))
    )
    assert main(["stress", *FLAGS]) == 1
    assert "WRONG" in capsys.readouterr().out


@pytest.mark.slow
def test_kvarn4_finds_its_needles_and_misses_them_without_records(monkeypatch):
    changes = {"cache_type_k": "kvarn4", "cache_type_v": "kvarn4", "kernels": "baseline", "ctx_size": 2500}
    report = small_stress(**changes)
    assert report["passed"] and report["routes"]["scratch"] > 10
    whole = attention._readings
    monkeypatch.setattr(attention, "_readings", lambda *given: [next(whole(*given))])
    assert not small_stress(**changes | {"ctx_size": 1100})["passed"]


@pytest.mark.slow
def test_a_cliff_fails(monkeypatch, capsys):
    monkeypatch.setattr(
        stress_module, "fit_line", lambda _: fit_line(timed(lambda depth: 21 if depth > 155_000 else 1))
    )
    assert main(["stress", *FLAGS, "-c", "100"]) == 1
    assert "off its line" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("slow_timings", [1, 100])
def test_a_step_that_is_slow_only_once_is_no_cliff(monkeypatch, slow_timings):
    slow = iter([10] * slow_timings)
    monkeypatch.setattr(stress_module, "LINE_FROM", 1)
    monkeypatch.setattr(
        stress_module, "_seconds", lambda _, point, __: (50 + point.depth) * (next(slow, 1) if point.depth == 75 else 1)
    )
    assert small_stress(ctx_size=100)["cliff"] == (slow_timings > 1)


def timed(slowdown):
    return [Point(1 << n, 1, "direct", 1, 0, True, (1e-4 + 1e-9 * 2**n) * slowdown(1 << n)) for n in range(14, 22)]


def test_a_line_is_recovered_and_a_doubling_is_a_cliff():
    assert fit_line(timed(lambda _: 1)) == pytest.approx((1e-4, 1e-9, 0), abs=1e-11)
    assert fit_line(timed(lambda depth: 2 if depth > 1_000_000 else 1)).deviation > CLIFF


def test_a_context_past_the_budget_names_the_largest():
    with pytest.raises(Error, match=r"the largest that fits is -c \d+"):
        small_stress(ctx_size=1 << 30, limits="memoryBudget=64MiB")
