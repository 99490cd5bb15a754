"""Seeded random traffic on random resources, with no device. The simulation checks every read, write and page."""

from collections import Counter
from random import Random

import pytest

from tests.scheduler.simulation import VOCABULARY, Simulation, continuation
from vkbackend.scheduler.batch import Resources, Store
from vkbackend.scheduler.request import Request


def random_resources(random):
    page_tokens, segment_pages, segments = random.choice([4, 8, 16]), random.randint(1, 12), random.choice([1, 1, 2, 5])
    stateful, pool = random.random() < 0.6, page_tokens * segment_pages * segments
    return Resources(
        context=random.choice([pool, random.randint(1, pool)]),
        page_tokens=page_tokens,
        segment_pages=segment_pages,
        segments=segments,
        slots=random.randint(1, 6),
        batch_tokens=random.choice([1, 7, 32]),
        pieces=random.randint(1, 4),
        drafts=random.choice([0, 0, 3]),
        stateful=stateful,
        exact_tail=stateful and random.random() < 0.4,
        checkpoints=stateful * random.choice([0, 1, 4]),
        host_checkpoints=stateful * random.choice([0, 0, 3]),
        host_pages=random.choice([0, 0, 1, 20]),
        samples_late=random.random() < 0.5,
    )


def random_request(random, context, earlier):
    """It appends to an earlier text, repeats it, edits it or is new."""
    text = random.choice(earlier[-6:]).tokens if earlier and random.random() < 0.8 else []
    kept = random.choice([text, text[: random.randint(0, len(text))]])
    ids = [*kept, *random.choices(range(VOCABULARY), k=random.choice([not kept, 1, 5, 45, context]))][:context]
    return Request(
        ids,
        max_tokens=random.choice([0, 1, 4, 20, None]),
        endings=random.choice([(), (), (0,)]),
        top_logprobs=random.choice([None] * 5 + [0]),
        checkpoint_at=random.sample(range(len(ids) + 1), min(2, len(ids))),
        reuse=random.random() < 0.9,
        keep=random.random() < 0.9,
        on_logits=random.choice([None] * 12 + [print]),
        first_logits=random.randrange(len(ids)),
    )


def run_traffic(seed, seen):
    random = Random(seed)
    resources = random_resources(random)
    simulation, sequences = Simulation(resources, random, in_flight=random.choice([1, 2, 2])), []
    scheduler = simulation.scheduler
    while len(sequences) < 14 or not simulation.idle:
        while len(sequences) < 14 and (simulation.idle or random.random() < 0.25):
            sequences.append(scheduler.add(random_request(random, resources.context, sequences)))
        if random.random() < 0.02 and not (victim := random.choice(sequences)).finish:
            scheduler.finish(victim, random.choice(["cancelled", "failed"]))
        if random.random() < 0.002:
            simulation.restart()
        simulation.step()

    for sequence in sequences:
        expected, ours = continuation(sequence.request, resources.context), sequence.tokens[len(sequence.request.ids) :]
        assert ours == expected[: len(ours) if sequence.finish in ("cancelled", "failed") else None]
        seen["shared"] += bool(sequence.cached)
        seen[sequence.finish] += 1
    assert not any(node.users for node in scheduler.cache.tree.root.children)
    for batch in simulation.batches:
        seen["mixed"] += bool(batch.decodes and batch.pieces)
        seen["pre-empted"] += any(
            span.is_first and span.position > len(span.sequence.request.ids) for span in batch.spans
        )
        seen["rotated"] += any(span.sequence.first_segment for span in batch.spans)
        seen.update(copy.source.store for copy in batch.copies)


@pytest.mark.costly("200", "300")
@pytest.mark.parametrize("first_seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (100, 200, 300))])
def test_every_request_finishes_as_it_would_alone_and_no_page_leaks_or_is_written_while_shared(first_seed):
    seen = Counter()
    for seed in range(first_seed, first_seed + 100):
        try:
            run_traffic(seed, seen)
        except Exception as error:
            raise AssertionError(f"with the seed {seed}") from error
    wanted = {"shared", "mixed", "pre-empted", "rotated", "ending", "length", "context", "cancelled", "failed", *Store}
    assert wanted <= set(+seen)


@pytest.mark.parametrize("seed", range(8))
def test_a_long_prompt_is_not_starved_by_an_endless_run_of_short_ones(seed):
    random = Random(seed)
    resources = Resources(512, 16, 32, slots=random.randint(2, 6), batch_tokens=32, pieces=random.randint(1, 4))
    simulation = Simulation(resources, random)
    scheduler, long = simulation.scheduler, None
    for step in range(150):
        while len(scheduler.waiting) < 2:
            scheduler.add(
                Request(random.choices(range(1000), k=random.randint(20, 40)), max_tokens=random.randint(1, 3))
            )
        if step == 10:
            long = scheduler.add(Request(random.choices(range(1000), k=random.choice([300, 510])), max_tokens=2))
        simulation.step()
    assert long.finish == "length"
