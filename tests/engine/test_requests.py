"""What belongs to one request stays with it: its sampler, its mask, its failure and its cancellation."""

import numpy as np
import pytest

from tests.parity.comparing import parity_engine
from tests.support.engines import logits_of, token_ids
from tests.support.models import tiny_model
from tests.support.requests import Traffic, greedy, run_all, tokens_of
from vkbackend.errors import Error
from vkbackend.scheduler.request import Request
from vkbackend.settings import Sampling

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def engine():
    with parity_engine(
        tiny_model("llama-tiny", "Q4_K"), "baseline", ubatch_size=32, ctx_size=576, parallel=3
    ) as loaded:
        yield loaded


def test_each_keeps_its_own_sampler_and_penalty_window_cached_or_not(engine):
    samplings = [Sampling(temp=0), Sampling(seed=5, repeat_penalty=1.3, top_k=0), Sampling(seed=6, presence_penalty=2)]
    sizes = [(33, 14), (1, 9), (96, 6), (64, 12), (126, 5)]

    def requests(**options):
        return [
            Request(token_ids(size, i), samplings[i % 3], count, **options) for i, (size, count) in enumerate(sizes)
        ]

    alone = [tokens_of(engine, request)[0] for request in requests(reuse=False)]
    assert [len(text) for text in alone] == [count for _, count in sizes]
    assert tokens_of(engine, *requests(reuse=False)) == alone
    assert tokens_of(engine, *requests()[::-1]) == alone[::-1]


def test_a_cancelled_request_frees_its_slot_and_pages_at_once(engine):
    requests = [greedy([index + 10], 20) for index in range(4)]
    alone, traffic = tokens_of(engine, *(greedy(request.ids, 20) for request in requests)), Traffic(engine, *requests)
    for _ in range(6):
        traffic.step()
    available = engine.scheduler.cache.tree.available(0)
    assert (engine.active, engine.waiting) == (3, 1)
    traffic.cancel(requests[1])
    assert engine.scheduler.cache.tree.available(0) == available + 1
    traffic.step(), traffic.step()
    assert traffic[requests[3]].tokens
    outcomes = traffic.finish()
    assert [outcome.finish for outcome in outcomes] == ["length", "cancelled", "length", "length"]
    assert [outcomes[index].tokens for index in (0, 2, 3)] == [alone[index] for index in (0, 2, 3)]


class Cycle:
    """Allows only the tokens of one residue, which moves on with each token."""

    def __init__(self, fails_at=None):
        self.step, self._fails_at = 0, fails_at

    def allowed(self):
        if self.step == self._fails_at:
            raise Error("no token fits")
        return np.packbits(np.arange(512) % 100 == self.step, bitorder="little").view(np.uint32)

    def accept(self, _):
        self.step += 1


def test_masks_logprobs_and_failures_stay_with_their_own_request(engine):
    ids = token_ids(32, 11)
    requests = [greedy(ids, 8, top_logprobs=3), Request(ids, Sampling(seed=1), 8, constraint=Cycle())]
    requests += [Request(ids, Sampling(), 8, constraint=Cycle(fails_at=2)), greedy(token_ids(577), 1)]
    requests += [Request(ids, on_logits=lambda _: 1 / 0)]
    free, masked, failed, too_long, broken = outcomes = run_all(engine, *requests)
    assert [token % 100 for token in masked.tokens] == list(range(8))
    assert [outcome.finish for outcome in outcomes] == ["length", "length", "failed", "failed", "failed"]
    assert len(failed.tokens) == 2 and isinstance(broken.error, Error)
    assert not too_long.tokens and "577 tokens, but the context holds 576" in str(too_long.error)
    assert engine.scheduler.cache.tree.available(0) == engine.plan.steps.resources.segment_pages

    logits = logits_of(engine, [*ids, *free.tokens[:-1]])[len(ids) - 1 :].astype(np.float64)
    for each, row in zip(free.sampled, logits - np.log(np.exp(logits).sum(1, keepdims=True)), strict=True):
        tokens, logprobs = map(list, zip(*each.top, strict=True))
        assert logprobs == pytest.approx(row[tokens], abs=1e-4)
        assert logprobs == pytest.approx(-np.sort(-row)[:3], abs=1e-4)
        assert (each.token, each.logprob) == (row.argmax(), pytest.approx(row.max(), abs=1e-4))


def test_masks_are_computed_while_the_device_finds_the_logits(engine, monkeypatch):
    events, submit, constraint = [], engine.device.submit, Cycle()
    allowed = constraint.allowed
    monkeypatch.setattr(engine.device, "submit", lambda recording: events.append(recording) or submit(recording))
    constraint.allowed = lambda: events.append("mask") or allowed()
    (tokens,) = tokens_of(engine, Request(token_ids(20, 12), Sampling(seed=1), 6, constraint=constraint))
    assert [token % 100 for token in tokens] == list(range(6))
    head, mask, tail = events[-3:]
    assert mask == "mask" and head is not tail and events[-9:] == 3 * [head, mask, tail]
