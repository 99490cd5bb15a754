"""Sampling on the device, against llama.cpp's order of filters in NumPy: top-k, top-p, min-p, then temperature."""

from collections import Counter

import numpy as np
import pytest

from tests.support.bounds import assert_close
from tests.support.variants import slow_except
from vkalloc import align_up
from vkbackend.graph.tensor import Role, Tensor
from vkbackend.kernels.sampling import NOT_FINITE, penalize, sample
from vkbackend.kernels.step import MAX_BANNED

SMALL, LARGE = 1003, 248_319
VOCABULARIES = pytest.mark.parametrize("vocabulary", slow_except([SMALL, LARGE], SMALL))
# So hot that every token that passes the filters is about as likely as any other.
EVEN = 1e6


def draw(rig, logits, count=1, *, seed=1, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    """Tokens for `count` successive positions, all from these logits. The row's padding holds NaN."""
    g, results = rig.builder(), Tensor.new(Role.HOST, 1, 1 << count.bit_length())
    rig.step.set(seed=seed, temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
    sample(g, rig.tensor(logits, g.temporary(1, align_up(len(logits), 16))), len(logits), results)
    *once, pick = g.dispatches
    g.dispatches = [*once, *[pick] * count]
    rig.run(g)
    return rig.bytes(results).view(np.uint32)[1 : count + 1].tolist()


def survivors(logits, top_k=0, top_p=1.0, min_p=0.0):
    order = np.argsort(-logits, kind="stable")[: top_k or None]
    weights = np.exp(logits[order].astype(np.float64) - logits.max())
    enough = np.searchsorted(np.cumsum(weights) / weights.sum(), top_p) + 1
    return order[:enough][weights[:enough] >= min_p]


@VOCABULARIES
def test_greedy_takes_the_first_of_the_largest(make_rig, vocabulary):
    rig = make_rig()
    for best in (0, 63, 64, vocabulary // 2, vocabulary - 1):
        logits = rig.normal(vocabulary) - 20 * (best % 2)
        logits[[best, vocabulary - 1]] = logits.max() + 1e-3
        assert draw(rig, logits, temperature=0) == draw(rig, logits, top_k=1) == [best]


@VOCABULARIES
@pytest.mark.parametrize(
    "filters",
    [
        {"top_k": 7},
        {"top_p": 0.7},
        {"min_p": 0.1},
        {"top_p": 0.0},
        {"min_p": 1.0},
        {"top_k": 20, "top_p": 0.8},
        {"top_k": 40, "top_p": 0.95, "min_p": 0.05},
    ],
    ids=lambda filters: ",".join(f"{name}={value}" for name, value in filters.items()),
)
def test_the_tokens_drawn_are_those_that_pass_the_filters(make_rig, vocabulary, filters):
    rig = make_rig()
    logits = rig.normal(vocabulary) - 16
    logits[rig.rng.choice(vocabulary, 60, replace=False)] = 1.5 - np.arange(60) / 5
    expected = survivors(logits, **filters)
    assert set(draw(rig, logits, 12 * len(expected), temperature=EVEN, **filters)) == set(expected)


@pytest.mark.slow
@pytest.mark.parametrize("filters", [{"top_k": 300}, {"top_p": 0.7}, {"top_k": 5000, "min_p": 0.05}], ids=str)
def test_filters_that_pass_hundreds_of_tokens(make_rig, filters):
    rig = make_rig()
    logits = rig.normal(SMALL)
    expected = survivors(logits, **filters)
    assert len(expected) > 256
    assert set(draw(rig, logits, 12 * len(expected), temperature=EVEN, **filters)) == set(expected)


@pytest.mark.parametrize(("temperature", "top_k"), slow_except([(0.7, 10), (1.5, 0)], (0.7, 10)))
def test_draws_follow_the_softmax(make_rig, temperature, top_k):
    rig, draws = make_rig(), 3000
    logits = rig.normal(SMALL) - 40
    logits[rig.rng.choice(SMALL, 10, replace=False)] = np.linspace(0, 2.5, 10)
    kept = survivors(logits, 10)
    weights = np.exp(logits[kept].astype(np.float64) / temperature)
    expected, counts = (
        draws * weights / weights.sum(),
        Counter(draw(rig, logits, draws, temperature=temperature, top_k=top_k)),
    )
    assert set(counts) == set(kept)
    # With nine degrees of freedom, a fair sampler passes 27.9 for one seed in a thousand.
    assert (([counts[token] for token in kept] - expected) ** 2 / expected).sum() < 27.9


def test_a_seed_decides_the_draws(make_rig):
    rig = make_rig()
    logits = rig.normal(SMALL)
    first, again, other = (draw(rig, logits, 20, seed=seed, top_p=0.9) for seed in (5, 5, 6))
    assert first == again != other


@VOCABULARIES
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_logit_that_is_not_finite_is_reported(make_rig, vocabulary, bad):
    rig = make_rig()
    for token, temperature in ((0, 0.0), (vocabulary - 1, 0.8)):
        logits = rig.normal(vocabulary)
        logits[token] = bad
        assert draw(rig, logits, temperature=temperature, top_k=40) == [NOT_FINITE]


@pytest.mark.parametrize(("length", "window"), [(5, 64), (1100, 300), (40, 0)])
def test_penalties_and_banned_tokens(make_rig, length, window):
    rig = make_rig()
    logits, tokens = rig.normal(SMALL), rig.rng.integers(0, 200, length)
    banned, g = [int(tokens[-1]), SMALL - 1], rig.builder(3, length - 3)
    rig.step.set_tokens(max(0, length - 1024), tokens[-1024:])
    rig.step.set(penalty_window=window, repeat_penalty=1.3, presence_penalty=0.4, frequency_penalty=0.15)
    rig.step.set(banned_count=len(banned), banned=banned + [0] * (MAX_BANNED - len(banned)))
    tensor = rig.tensor(logits)
    penalize(g, tensor, 512)
    rig.run(g)

    expected, ours = logits.astype(np.float64), rig.read(tensor)[0]
    for token, times in Counter(tokens[max(0, length - window) :]).items():
        expected[token] = expected[token] * (1 / 1.3 if expected[token] > 0 else 1.3) - 0.4 - 0.15 * times
    assert_close(np.delete(ours, banned), np.delete(expected, banned), 1e-6)
    assert not set(banned) & set(draw(rig, ours, 8, temperature=EVEN))
    assert ours[banned].max() < -1e20
