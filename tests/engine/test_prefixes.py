"""A conversation is read once, and going back in it gives what a cold run gives."""

import numpy as np
import pytest

from tests.parity.comparing import parity_engine
from tests.support.bounds import assert_close
from tests.support.engines import token_ids
from tests.support.jobs import greedy, run_all
from tests.support.models import tiny_model
from vkbackend.engine.scheduler import Scheduler

pytestmark = pytest.mark.slow

FIRST, SECOND, EDITED = token_ids(64), token_ids(64, seed=1), token_ids(32, seed=2)


class Conversation:
    def __init__(self, engine):
        self.scheduler, self._turns = Scheduler(engine), []

    def turn(self, ids):
        """The tokens that were cached. `reply` is then what the model said."""
        job = greedy(ids, 4, top_logprobs=512)
        (drawn,) = run_all(self.scheduler, job)
        self.reply = [each.token for each in drawn]
        self._turns.append((ids, drawn))
        return job.cached

    def check_against_cold_runs(self, bound=1e-4):
        for ids, drawn in self._turns:
            (cold,) = run_all(self.scheduler, job := greedy(ids, 4, top_logprobs=512, reuse=False))
            assert job.cached == 0
            assert_close(_logits(drawn), _logits(cold), bound)


def _logits(drawn):
    logprobs = np.array([[logprob for _, logprob in sorted(each.top)] for each in drawn])
    return logprobs - logprobs.mean(1, keepdims=True)


@pytest.mark.parametrize("architecture", ["llama", "qwen35", "gemma3"])
def test_append_regenerate_and_edit_run_only_what_is_new(architecture):
    path, forgets = tiny_model(f"{architecture}-tiny", "Q4_K"), architecture != "llama"
    with parity_engine(path, "baseline", ubatch_size=32, ctx_size=192, ctx_checkpoints=2) as engine:
        chat = Conversation(engine)
        assert chat.turn([*FIRST, 1]) == 0
        longer = [*FIRST, 1, *chat.reply]
        assert chat.turn([*longer, *SECOND]) == len(longer) - 1
        assert chat.turn([*longer, *SECOND]) == len(longer) + 63
        assert chat.turn([*longer, *EDITED]) == (64 if forgets else len(longer))
        engine.runner.slots[0].distrust_last_step()
        assert chat.turn([*longer, *EDITED, 2]) == len(longer) + (31 if forgets else 32)
        assert chat.turn([*FIRST[:32], 3]) == (0 if forgets else 32)
        engine.reset()
        engine.feed(SECOND)
        assert chat.turn([*SECOND[:32], 3]) == (0 if forgets else 32), "another text's checkpoint must not serve"
        chat.check_against_cold_runs()
        assert engine.report()["memory"]["total"] == engine.plan.to_json()["memory"]["total"]


@pytest.mark.parametrize(("architecture", "cache"), [("llama", "f32"), ("qwen35", "f32"), ("llama", "kvarn4")])
def test_a_shared_start_is_copied_to_another_slot(architecture, cache):
    path, start = tiny_model(f"{architecture}-tiny", "Q4_K"), token_ids(400 if cache == "kvarn4" else 32, seed=3)
    long = [*start, 1, *token_ids(len(start) + 32, seed=4)]
    types = {"cache_type_k": cache, "cache_type_v": cache}
    with parity_engine(
        path, "baseline", ubatch_size=32, ctx_size=2048, parallel=2, ctx_checkpoints=2, **types
    ) as engine:
        chat = Conversation(engine)
        assert chat.turn([*start, 1]) == 0
        assert chat.turn(long) >= len(start)
        reply = chat.reply
        assert chat.turn([*start, 2, 3]) == len(start)
        assert chat.turn([*long, *reply, 4]) == len(long) + 3, "the long text has kept its slot"
        # A key that differs in its last bit may round to another level.
        chat.check_against_cold_runs(3e-2 if cache == "kvarn4" else 1e-4)
