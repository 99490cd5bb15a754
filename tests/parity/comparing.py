"""What agreeing with llama.cpp means."""

from tests.support.bounds import assert_close
from tests.support.engines import engine_for, logits_of

# With an f32 cache on the baseline tier, and with an f16 cache on the others.
BASELINE, FAST = 2e-3, 3e-2
DECODED = 4


def parity_engine(path, variant, **settings):
    kind = "f32" if variant == "baseline" else "f16"
    return engine_for(path, variant, **{"cache_type_k": kind, "cache_type_v": kind} | settings)


def check_prefill_and_decode(engine, peer, ids, variant):
    """Each row is held to the bound, so that one wrong position can't hide among right ones."""
    prompt = len(ids) - DECODED
    ours = [*logits_of(engine, ids[:prompt]), *(logits_of(engine, [token])[0] for token in ids[prompt:])]
    for row, expected in zip(ours, peer, strict=True):
        assert_close(row, expected, BASELINE if variant == "baseline" else FAST)
