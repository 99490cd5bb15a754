from itertools import combinations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vkalloc import Layout, Lifetime, LimitError, Limits, plan_lifetimes

KIB = 2**10
seeded = settings(derandomize=True, database=None, deadline=None)

lifetimes = st.builds(
    lambda size, first, span: Lifetime(size, first, first + span),
    st.integers(1, 2000) | st.sampled_from([256, 512, 1024]),
    st.integers(0, 15),
    st.integers(0, 5),
)
request_lists = st.lists(lifetimes, max_size=30)
small_limits = st.builds(
    Limits,
    max_buffer_size=st.integers(2000, 6000) | st.just(2048),
    min_storage_buffer_offset_alignment=st.sampled_from([4, 512]),
)


@seeded
@given(request_lists, small_limits)
def test_requests_alive_together_share_no_byte(requests, limits):
    layout = plan_lifetimes(requests, limits)
    placed = list(zip(requests, layout.places, strict=True))
    for (a, (arena_a, at_a)), (b, (arena_b, at_b)) in combinations(placed, 2):
        if arena_a == arena_b and a.first <= b.last and b.first <= a.last:
            assert at_a + a.size <= at_b or at_b + b.size <= at_a
    assert all(offset % limits.alignment == 0 for _, offset in layout.places)
    assert {arena for arena, _ in layout.places} == set(range(len(layout.arena_sizes)))
    for arena, size in enumerate(layout.arena_sizes):
        assert size == max(offset + r.size for r, (home, offset) in placed if home == arena) <= limits.max_block


@seeded
@given(request_lists, small_limits)
def test_a_repeated_pattern_gets_the_same_places(pattern, limits):
    throughout = [Lifetime(700, -1, 1000)]
    once = plan_lifetimes(throughout + pattern, limits)
    repeats = [Lifetime(size, first + 21 * n, last + 21 * n) for n in range(3) for size, first, last in pattern]
    expected = Layout(once.places[:1] + once.places[1:] * 3, once.arena_sizes)
    assert plan_lifetimes(throughout + repeats, limits) == expected


def test_layers_that_hand_on_a_residual_repeat_and_need_no_more_than_the_peak():
    width, ffn = 8 * KIB, 28 * KIB
    q, k, v = Lifetime(width, 1, 2), Lifetime(2 * KIB, 1, 2), Lifetime(2 * KIB, 1, 2)
    attended, halfway = Lifetime(width, 2, 3), Lifetime(width, 3, 5)
    hidden, handed_on = Lifetime(ffn, 4, 5), Lifetime(width, 5, 8)
    layer = [q, k, v, attended, halfway, hidden, handed_on]
    layers = [Lifetime(size, first + 5 * n, last + 5 * n) for n in range(32) for size, first, last in layer]
    layout = plan_lifetimes([Lifetime(width, 0, 3), *layers], Limits())
    assert layout.places[1:] == layout.places[1:8] * 32
    assert layout.arena_sizes == [2 * width + ffn]


def test_memory_is_reused_only_after_the_last_step():
    layout = plan_lifetimes([Lifetime(KIB, 0, 1), Lifetime(KIB, 1, 2), Lifetime(KIB, 2, 2)], Limits())
    assert layout == Layout([(0, 0), (0, KIB), (0, 0)], [2 * KIB])


def test_another_arena_opens_only_past_the_block_limit():
    requests = [Lifetime(KIB, 0, 0), Lifetime(KIB + 1, 0, 0), Lifetime(KIB, 0, 0)]
    layout = plan_lifetimes(requests, Limits(max_memory_allocation_size=2 * KIB))
    assert layout == Layout([(0, 0), (1, 0), (0, KIB)], [2 * KIB, KIB + 1])


def test_a_full_arena_is_left_once_however_many_it_holds():
    requests = [Lifetime(256, 0, 0)] * 3 + [Lifetime(KIB, 0, 0)]
    assert plan_lifetimes(requests, Limits(max_buffer_size=KIB)).places[-1] == (1, 0)


def test_impossible_requests_are_refused():
    with pytest.raises(LimitError, match="maxStorageBufferRange"):
        plan_lifetimes([Lifetime(KIB + 1, 0, 0)], Limits(max_storage_buffer_range=KIB))
    with pytest.raises(ValueError, match="empty"):
        plan_lifetimes([Lifetime(KIB, 1, 0)], Limits())
