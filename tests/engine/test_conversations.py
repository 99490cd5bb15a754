"""Slots, prefix reuse, drafts and cancellation all at once, in a seeded random order, against cold runs."""

from random import Random

import pytest

from tests.parity.comparing import parity_engine
from tests.support.jobs import greedy, run_all
from tests.support.models import tiny_model
from tests.support.variants import skip_on_software
from vkbackend.engine.drafts import Ngrams
from vkbackend.engine.scheduler import Scheduler

pytestmark = pytest.mark.slow

JOBS, CONTEXT = 36, 110


def cold_answers(scheduler, random):
    """Prompts that append to a recent text, regenerate it or edit it, each with what it gives when read afresh."""
    answers, turns = {}, []
    for index in range(JOBS):
        # A wrong cache seldom changes a tiny model's token, but does change its probability. Asking for that stops
        # the drafts, so the jobs take turns.
        options = {"top_logprobs": 0} if index % 2 else {}
        if index == 0:
            ids, count = random.choices(range(512), k=32), 12
        elif index % 12 == 0:  # a new text, which runs into the context's end
            ids, count = random.choices(range(512), k=CONTEXT - 14), None
        else:
            prompt, text = random.choice(turns[-2:])
            kept = random.choice([text, text, prompt, prompt, text[: random.randint(1, len(text))]])
            added = random.choices(range(512), k=random.choice([0, 0, 2]))
            ids, count = [*kept, *added][:CONTEXT], 2 if options else 8
        (drawn,) = run_all(scheduler, greedy(ids, count, reuse=False, **options))
        answers[greedy(ids, count, **options)] = drawn
        turns.append((ids, [*ids, *(each.token for each in drawn)]))
    return answers


def run_at_random_times(scheduler, random, jobs):
    coming, drawn = list(jobs), {}
    while coming or not scheduler.idle:
        if coming and (scheduler.idle or random.random() < 0.3):
            scheduler.add(job := coming.pop(0))
            drawn[job] = []
        if (unfinished := [job for job in drawn if job.max_tokens and not job.finish]) and random.random() < 0.05:
            scheduler.cancel(random.choice(unfinished))
        for job, tokens in scheduler.step():
            drawn[job] += tokens
    return drawn


def draft_mostly_right(monkeypatch, random, answers):
    texts = [[*job.ids, *(each.token for each in drawn)] for job, drawn in answers.items()]

    def draft(_, tokens, most):
        known = max((text[len(tokens) :] for text in texts if text[: len(tokens)] == tokens), key=len, default=[])
        return [token ^ (random.random() < 0.2) for token in known[: random.randint(0, most)]]

    monkeypatch.setattr(Ngrams, "draft", draft)


@pytest.mark.parametrize("architecture", ["qwen35", "llama", "gemma4"])
def test_every_job_gives_what_a_cold_run_gives(architecture, monkeypatch):
    if architecture != "qwen35":
        skip_on_software()
    path, random = tiny_model(f"{architecture}-tiny", "Q4_K"), Random(0)
    with parity_engine(path, "baseline", ubatch_size=32, ctx_size=CONTEXT) as engine:
        answers = cold_answers(Scheduler(engine), random)
    draft_mostly_right(monkeypatch, random, answers)
    sharing = {"parallel": 3, "ctx_size": 3 * CONTEXT, "spec_type": "ngram", "ctx_checkpoints": 2}
    with parity_engine(path, "baseline", ubatch_size=32, **sharing) as engine:
        results = run_at_random_times(Scheduler(engine), random, answers)
    for job, drawn in results.items():
        expected = answers[job][: len(drawn) if job.finish == "cancelled" else None]
        assert [each.token for each in drawn] == [each.token for each in expected]
        assert [each.logprob for each in drawn] == pytest.approx([each.logprob for each in expected], abs=1e-4)
    assert {job.finish for job in results} == {"length", "context", "cancelled"}
    assert sum(bool(job.cached) for job in results) > JOBS / 3
    assert 0 < sum(job.draft_n_accepted for job in results) < sum(job.draft_n for job in results)
