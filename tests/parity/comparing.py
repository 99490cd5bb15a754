"""What agreeing with llama.cpp means."""

import numpy as np

from tests.reference.ops import relative_error
from tests.support.bounds import assert_close
from tests.support.engines import engine_for, logits_in_steps
from tests.support.models import peer_logits_for
from tests.support.requests import centred, greedy, run_one
from tests.support.rewriting import f32_copy
from tests.support.variants import BASELINES

# With an f32 cache on the baseline tier, and with an f16 cache on the others.
BASELINE, FAST = 2e-3, 3e-2
DECODED = 4


def peer_without_rounding(path, ids):
    """llama.cpp's logits. Where its rounding of activations would use up the bound, those for dequantized weights."""
    direct, exact = peer_logits_for(path, ids), peer_logits_for(f32_copy(path), ids)
    return direct if row_errors(direct, exact).max() < BASELINE / 2 else exact


def parity_engine(path, variant, **settings):
    kind = "f32" if variant in BASELINES else "f16"
    return engine_for(path, variant, **{"cache_type_k": kind, "cache_type_v": kind} | settings)


def row_errors(ours, peer):
    return np.array([relative_error(row, expected) for row, expected in zip(ours, peer, strict=True)])


def check_prefill_and_decode(engine, peer, ids, variant):
    """Each row is held to the bound, so that one wrong position can't hide among right ones."""
    for row, expected in zip(logits_in_steps(engine, ids, DECODED), peer, strict=True):
        assert_close(row, expected, BASELINE if variant in BASELINES else FAST)


def check_generation(engine, peer, ids, variant):
    """Generation runs other programs, in which only the prompt's last token gets past the last cache."""
    outcome = run_one(engine, greedy(ids[:-DECODED], 1, reuse=False, top_logprobs=len(peer[0])))
    last = peer[-DECODED - 1]
    assert_close(outcome.logits[0], centred(last), BASELINE if variant in BASELINES else FAST)
    assert last.max() - last[outcome.tokens[0]] < 0.05
