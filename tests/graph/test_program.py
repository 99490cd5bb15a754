"""Barriers, scratch, grids and submissions all follow from a list of dispatches."""

from itertools import combinations, product

import numpy as np
import pytest

from tests.support.paper import PaperRuntime
from vkalloc import LimitError, Limits
from vkbackend.device.capabilities import Capabilities, Tier
from vkbackend.device.device import Device
from vkbackend.graph.dispatch import Dispatch, place_temporaries
from vkbackend.graph.memory import Memory, Placement
from vkbackend.graph.program import Program, cut_grid, cut_submissions
from vkbackend.graph.replay import ReplayCache
from vkbackend.graph.tensor import Role, Tensor
from vkbackend.kernels.builder import Builder
from vkbackend.kernels.rows import copy
from vkbackend.kernels.target import Target

LIMITS = Limits(max_per_stage_descriptor_storage_buffers=8)
TARGET = Target(Capabilities("paper", LIMITS), Tier.BASELINE)


def kept(count):
    return [Tensor.new(Role.SCRATCH, 4, 64) for _ in range(count)]


def copies(*pairs):
    g = Builder(TARGET, pairs[0][0])
    for source, target in pairs:
        copy(g, source, target, min(source.size, target.size))
    return g


def on_paper(tensors, arenas=()):
    runtime, placement = PaperRuntime(), Placement([tensor.buffer for tensor in tensors], arenas, LIMITS, 1 << 20)
    return Memory(Device(TARGET.capabilities, Tier.BASELINE, runtime), placement), runtime


def launches_of(g, tensors):
    memory, runtime = on_paper(tensors, place_temporaries(g.dispatches, LIMITS)[1].arena_sizes)
    Program(memory, g.dispatches).submit()
    return [launch for recording in runtime.submitted for launch in recording.launches]


def test_only_a_hazard_gets_a_barrier():
    a, b, c, d = tensors = kept(4)
    seconds = {
        "read after write": ((b, c), True),
        "write after read": ((c, a), True),
        "write after write": ((c, b), True),
        "write to the last row": ((c, b.slice(3, 1)), True),
        "read after read": ((a, c), False),
        "neighbours in one block": ((c, d), False),
    }
    for name, (second, needed) in seconds.items():
        assert launches_of(copies((a, b), second), tensors)[1].after_barrier == needed, name
    assert not launches_of(copies((a, b.slice(0, 2)), (a, b.slice(2, 2))), tensors)[1].after_barrier


@pytest.mark.parametrize("seed", range(20))
def test_no_two_launches_between_barriers_conflict_even_through_reused_scratch(seed):
    rng, tensors = np.random.default_rng(seed), kept(6)
    pool, pairs = list(tensors), []
    for _ in range(40):
        pool[rng.integers(6)] = Tensor.new(Role.TEMPORARY, int(rng.integers(1, 5)), 64)
        pairs.append([pool[index] for index in rng.choice(6, 2, replace=False)])
    groups = []
    for launch in launches_of(copies(*pairs), tensors):
        touched = [{(block, at) for at in range(start, start + size, 64)} for block, start, size in launch.bindings]
        if launch.after_barrier or not groups:
            groups.append([])
        groups[-1].append((set.union(*touched), set.union(*(touched[s] for s in launch.pipeline.shader.written_slots))))
    assert 1 < len(groups) < 40
    for group in groups:
        for (touched, written), (other_touched, other_written) in combinations(group, 2):
            assert not written & other_touched and not other_written & touched


def test_a_chain_of_temporaries_takes_the_scratch_of_two_and_no_less_will_do():
    (start,), chain = kept(1), [Tensor.new(Role.TEMPORARY, 4, 64) for _ in range(30)]
    g = copies(*zip([start, *chain], chain, strict=False))
    assert place_temporaries(g.dispatches, LIMITS)[1].arena_sizes == [2 * start.size]
    with pytest.raises(LimitError, match="more than was planned"):
        Program(on_paper([start], [start.size])[0], g.dispatches)


@pytest.mark.parametrize(("groups", "most", "load"), [((7, 5, 3), (2, 4, 1), 0.1), ((9, 1, 4), (99, 99, 99), 7.3)])
def test_the_pieces_of_a_grid_cover_each_group_once(groups, most, load):
    pieces = cut_grid(Dispatch(None, (), {}, groups, "", 0, 0, load), most)
    covered = [g for first, size, _ in pieces for g in product(*map(range, first, np.add(first, size)))]
    assert sorted(covered) == list(product(*map(range, groups)))
    assert all(np.less_equal(size, most).all() and share <= 1 for _, size, share in pieces)
    assert sum(share for _, _, share in pieces) == pytest.approx(load)


def test_submissions_are_as_full_as_the_budget_allows():
    assert list(cut_submissions([0.5, 0.5, 0.25, 3.0, 0.25, 0.5])) == [range(2), range(2, 3), range(3, 4), range(4, 6)]


def test_the_replay_cache_is_bounded_and_keeps_what_recurs():
    tensors = kept(2)
    memory, runtime = on_paper(tensors)
    cache, built = ReplayCache(memory, capacity=4), []

    def run(shape):
        cache.get(shape, lambda: built.append(shape) or copies(tensors))[0].submit()
        assert len(runtime.recordings) <= 4
        assert runtime.recordings >= set(runtime.running), "a recording was released while it ran"

    for once in range(100):
        run(once)
        run("decode")
    assert built.count("decode") == 1 and (cache.recorded, cache.replayed) == (101, 99)
    for shape in (*range(100, 200), "late", "late"):
        run(shape)
    assert built.count("late") == 1


def test_recording_a_shape_again_and_again_is_noted(caplog):
    tensors = kept(2)
    cache = ReplayCache(on_paper(tensors)[0], capacity=2)
    with caplog.at_level("INFO", "vkbackend"):
        for shape in "abcabc":
            cache.get(shape, lambda: copies(tensors))
        assert not caplog.messages
        cache.get("a", lambda: copies(tensors))
    assert "recorded 3 times" in caplog.text
