"""Whole models with a kvarn4 cache, against the NumPy model: llama.cpp has no such cache."""

import numpy as np
import pytest

from tests.parity.comparing import BASELINE, FAST
from tests.reference import kvarn
from tests.reference import model as reference
from tests.reference.ops import relative_error
from tests.support.bounds import assert_close
from tests.support.engines import engine_for, logits_in_steps, logits_of, token_ids
from tests.support.models import tiny_model
from tests.support.requests import centred, forced, run_one
from tests.support.variants import BASELINES, VARIANTS, skip_on_software
from vkbackend.graph.program import run_once
from vkbackend.kernels.rows import copy

pytestmark = pytest.mark.slow

IDS, TYPES = token_ids(650), {"cache_type_k": "kvarn4", "cache_type_v": "kvarn4"}


def records_of(engine):
    """Each attention layer's keys, then its values."""
    steps = engine.plan.steps

    def download(tensor):
        g = steps.builder()
        copy(g, tensor, steps.transfers[0], tensor.size)
        run_once(engine.runner.memory, g.dispatches)
        return np.frombuffer(engine.runner.memory.view(steps.transfers[0]), np.uint8)[: tensor.size].copy()

    for cache in steps.store.slots.caches:
        for side in (0, 1):
            data = np.concatenate([download(segment.sides[side]) for segment in cache.segments])
            yield kvarn.read_records(data, cache.segments[-1].end, cache.format.kv_heads, cache.format.head_size, side)


@pytest.mark.costly("llama-kompute")
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("architecture", ["llama", "qwen35"])
def test_prefill_and_decode_across_tiles_and_segments(architecture, variant, monkeypatch):
    """Noise of a thousandth rounds some values to the next of 16 levels, which moves these logits by 5%.

    So the reference attends to the device's records, once they prove as close to its own keys and values as its own.
    """
    if architecture != "llama" or variant not in BASELINES:
        skip_on_software()
    path = tiny_model(f"{architecture}-tiny", "Q4_K")
    with engine_for(path, variant, ubatch_size=32, ctx_size=700, block_size=32768, **TYPES) as engine:
        ours = logits_in_steps(engine, IDS, 14)[512:]
        assert len(engine.plan.steps.store.slots.caches[0].segments) > 1
        assert engine.report()["memory"]["total"] == engine.plan.to_json()["memory"]["total"]
        with np.errstate(invalid="ignore"):  # records that are not yet written hold anything
            records = list(records_of(engine))
    round_trip, recorded = kvarn.round_trip, slice(128, 512)

    def from_the_device(x, *, keys):
        own, stored = round_trip(x, keys=keys), records.pop(0)[recorded]
        assert relative_error(stored, x[recorded]) < 1.02 * relative_error(own[recorded], x[recorded])
        own[recorded] = stored
        return own

    monkeypatch.setattr(kvarn, "round_trip", from_the_device)
    expected, exact = (reference.logits(path, IDS, kind, kind)[512:] for kind in ("kvarn4", "f16"))
    assert not records
    assert_close(ours, expected, BASELINE if variant in BASELINES else FAST)
    assert relative_error(ours, expected) < relative_error(ours, exact) / 2


def test_a_prompt_whose_last_token_moves_a_tile_into_a_record():
    """With one layer, every run quantizes the same keys."""
    with engine_for(tiny_model("llama-tiny", "Q4_K", layers=1), ubatch_size=32, ctx_size=416, **TYPES) as engine:
        generated = run_one(engine, forced(IDS[:384], IDS[384:387])).logits
        assert_close(generated, centred(logits_of(engine, IDS[:386])[383:]), BASELINE)


def test_sliding_layers_stay_exact_beside_records():
    path, results = tiny_model("gemma4-tiny", "Q4_K"), []
    for types in (TYPES, {}):
        with engine_for(path, ubatch_size=32, ctx_size=416, **types) as engine:
            results.append(logits_of(engine, IDS[:416]))
    before, after = (relative_error(*(each[rows] for each in results)) for rows in (slice(383), slice(383, None)))
    assert before < 2e-3 < after < 0.1
