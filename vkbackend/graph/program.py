"""Dispatches recorded for replay. Scratch, barriers and the cuts between submissions all follow from the list."""

from collections.abc import Iterator, Sequence
from itertools import product
from math import ceil

from vkalloc import LimitError
from vkbackend.device.runtime import Binding, Launch, Recording
from vkbackend.graph.dispatch import Dispatch, Grid, place_temporaries
from vkbackend.graph.memory import Memory

# Keeps a descriptor pool, and the launch overhead that no estimate counts, small.
_MOST_LAUNCHES = 2048


class Program:
    def __init__(self, memory: Memory, dispatches: Sequence[Dispatch], *, timed: bool = False) -> None:
        self.dispatches, self._memory = dispatches, memory
        self._device = device = memory.device
        device.prepare(list(dict.fromkeys(dispatch.pipeline for dispatch in dispatches)))
        launches = _launches(memory, dispatches)
        self._recordings, self._owners = self._record(launches, timed=timed), [owner for _, owner, _ in launches]
        self._apart: list[list[Recording]] = []

    def submit(self) -> int:
        """Returns the ticket of its last submission."""
        return self._submit(self._recordings)

    def submit_head(self) -> int:
        """No other program may use the scratch until `submit_tail`. The two are recorded when first needed."""
        if len(self._apart) < 2:
            launches = _launches(self._memory, self.dispatches)
            cut = next(index for index, owner in enumerate(self._owners) if self.dispatches[owner].starts_tail)
            for part in (launches[:cut], launches[cut:])[len(self._apart) :]:
                self._apart.append(self._record(part))
        return self._submit(self._apart[0])

    def submit_tail(self) -> int:
        return self._submit(self._apart[1])

    def dispatch_seconds(self) -> list[float]:
        """The GPU time of each dispatch in the last finished run of a timed program."""
        seconds = [0.0] * len(self.dispatches)
        times = (time for recording in self._recordings for time in recording.launch_seconds())
        for owner, time in zip(self._owners, times, strict=True):
            seconds[owner] += time
        return seconds

    def release(self) -> None:
        """Only once its submissions have finished."""
        for recordings in (self._recordings, *self._apart):
            self._release(recordings)

    def _record(self, launches: Sequence[tuple[Launch, int, float]], *, timed: bool = False) -> list[Recording]:
        recordings: list[Recording] = []
        try:
            for submission in cut_submissions([load for _, _, load in launches]):
                recordings.append(self._device.record([launches[i][0] for i in submission], timed=timed))
        except BaseException:
            self._release(recordings)
            raise
        return recordings

    def _submit(self, recordings: Sequence[Recording]) -> int:
        return max([self._device.submit(recording) for recording in recordings])

    def _release(self, recordings: list[Recording]) -> None:
        while recordings:
            self._device.release(recordings.pop())


def run_once(memory: Memory, dispatches: Sequence[Dispatch]) -> None:
    if not dispatches:
        return
    program = Program(memory, dispatches)
    memory.device.wait(program.submit())
    program.release()


def cut_submissions(loads: Sequence[float]) -> Iterator[range]:
    start, total = 0, 0.0
    for index, load in enumerate(loads):
        if index > start and (total + load > 1 or index - start == _MOST_LAUNCHES):
            yield range(start, index)
            start, total = index, 0.0
        total += load
    yield range(start, len(loads))


def cut_grid(dispatch: Dispatch, most_groups: Grid) -> list[tuple[Grid, Grid, float]]:
    """Pieces as (first group, groups, load), each within the device's grid and, if it can be, one submission."""
    groups = dispatch.groups
    if dispatch.load <= 1 and all(count <= most for count, most in zip(groups, most_groups, strict=True)):
        return [((0, 0, 0), groups, dispatch.load)]
    group_load = dispatch.load / (groups[0] * groups[1] * groups[2])
    size = list(map(min, groups, most_groups))
    while group_load * size[0] * size[1] * size[2] > 1 and max(size) > 1:
        size[size.index(max(size))] = ceil(max(size) / 2)
    pieces = []
    for x, y, z in product(*(range(0, count, step) for count, step in zip(groups, size, strict=True))):
        piece = min(size[0], groups[0] - x), min(size[1], groups[1] - y), min(size[2], groups[2] - z)
        pieces.append(((x, y, z), piece, group_load * piece[0] * piece[1] * piece[2]))
    return pieces


def _launches(memory: Memory, dispatches: Sequence[Dispatch]) -> list[tuple[Launch, int, float]]:
    """Each launch with the index of its dispatch and its load."""
    limits, hazards, launches = memory.device.limits, _Hazards(), []
    temporaries, layout = place_temporaries(dispatches, limits)
    planned = [arena.size for arena in memory.arenas] + [0] * len(layout.arena_sizes)
    if any(size > planned[arena] for arena, size in enumerate(layout.arena_sizes)):
        raise LimitError(f"a program needs scratch of {layout.arena_sizes} bytes, which is more than was planned")
    places = {}
    for buffer, (arena, offset) in zip(temporaries, layout.places, strict=True):
        block, start = memory.places[memory.arenas[arena]]
        places[buffer] = block, start + offset

    for index, dispatch in enumerate(dispatches):
        bindings = []
        for tensor in dispatch.tensors:
            block, offset = places.get(tensor.buffer) or memory.places[tensor.buffer]
            bindings.append(Binding(block, offset + tensor.offset, tensor.size))
        written = [bindings[slot] for slot in dispatch.pipeline.shader.written_slots]
        for first, groups, load in cut_grid(dispatch, limits.max_compute_work_group_count):
            parameters = {**dispatch.parameters, "first_group": first} if any(first) else dispatch.parameters
            waits = hazards.barrier_before(bindings, written, forced=dispatch.after_barrier)
            launch = Launch(dispatch.pipeline, bindings, parameters, groups, waits)
            launches.append((launch, index, load))
    return launches


class _Hazards:
    """The byte ranges touched since the last barrier."""

    def __init__(self) -> None:
        self._touched: list[Binding] = []
        self._written: list[Binding] = []

    def barrier_before(self, touched: list[Binding], written: list[Binding], *, forced: bool) -> bool:
        collides = _overlap(self._written, touched) or _overlap(written, self._touched)
        needed = forced or collides or len(self._touched) > 256
        if needed:
            self._touched, self._written = [], []
        self._touched += touched
        self._written += written
        return needed


def _overlap(some: list[Binding], others: list[Binding]) -> bool:
    return any(
        block is other and offset < start + length and start < offset + size
        for block, offset, size in some
        for other, start, length in others
    )
