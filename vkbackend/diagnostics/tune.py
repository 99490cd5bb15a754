"""Measure each tuning choice in turn on typical shapes, and keep those that are clearly faster."""

from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from statistics import geometric_mean
from time import perf_counter
from typing import NamedTuple

from vkbackend.device.runtime import Pipeline
from vkbackend.device.statistics import compile_pipelines
from vkbackend.diagnostics.tuning_cases import MOST_SCRATCH, Case, typical_cases
from vkbackend.diagnostics.workbench import Workbench
from vkbackend.formats.progress import Progress
from vkbackend.graph.dispatch import Dispatch
from vkbackend.graph.program import Program
from vkbackend.kernels.target import Target
from vkbackend.kernels.tuning import CHOICES, Tuning

_CLEAR_GAIN = 1.02
_ROUNDS = 3


class Finding(NamedTuple):
    name: str
    default: int
    chosen: int
    speed_up: float


class _Trial(NamedTuple):
    case: Case
    graphs: list[list[Dispatch]]
    """One for each value of a choice, the default first."""


def tune(
    target: Target, seconds: float, progress: Progress | None = None
) -> Generator[tuple[Finding, Tuning], None, None]:
    """Yields each finding with the tuning so far, which starts as the target's. It stops when the time runs out."""
    bench, best, start = Workbench(target), target.tuning, perf_counter()
    cases = list(typical_cases(bench))
    bench.place([], spare_scratch=min(MOST_SCRATCH, target.limits.max_block))
    with bench:
        for index, (name, values) in enumerate(CHOICES.items()):
            tunings = [replace(best, **{name: value}) for value in values]
            own = [case for case in cases if name.startswith(case.family)]
            trials = [_Trial(case, [case.dispatches(bench, tuning) for tuning in tunings]) for case in own]
            measured, gains = _gains(bench, trials), []
            for done in range(len(trials)):
                if (spent := (perf_counter() - start) / seconds) >= 1:
                    return
                if progress:
                    progress("Tuning", max(spent, (index + done / len(trials)) / len(CHOICES)), 1)
                gains.append(next(measured))
            # With a geometric mean, no shape outweighs the others.
            means = [geometric_mean(each) for each in zip(*gains, strict=True)]
            winner = _winner(target, trials, means)
            best = tunings[winner]
            yield Finding(name, values[0], values[winner], means[winner]), best


def _gains(bench: Workbench, trials: Sequence[_Trial]) -> Iterator[list[float]]:
    """Yields each trial's speed-ups over the default. Values with the same work share a time, so noise picks none."""
    twins = [_first_alike(trial.graphs) for trial in trials]
    contested = [trial for trial, firsts in zip(trials, twins, strict=True) if any(firsts)]
    bench.device.prepare([each.pipeline for trial in contested for graph in trial.graphs for each in graph])
    for trial, firsts in zip(trials, twins, strict=True):
        if not any(firsts):
            yield [1.0] * len(firsts)
            continue
        programs = {first: Program(bench.memory, trial.graphs[first]) for first in dict.fromkeys(firsts)}
        bench.set_step(trial.case.position, trial.case.rows)
        if trial is contested[0]:
            bench.warm_up(programs[0])
        # In turns, so that a drifting clock favours none.
        rounds = [{first: bench.seconds(program, 2) for first, program in programs.items()} for _ in range(_ROUNDS)]
        for program in programs.values():
            program.release()
        least = [min(times[first] for times in rounds) for first in firsts]
        yield [least[0] / time for time in least]


def _first_alike(graphs: Sequence[Sequence[Dispatch]]) -> list[int]:
    """For each graph, the index of the first that does the same work."""
    work = [[(each.pipeline, each.groups, each.parameters) for each in graph] for graph in graphs]
    return [work.index(each) for each in work]


def _winner(target: Target, trials: Sequence[_Trial], gains: Sequence[float]) -> int:
    """The index of the fastest value that gains clearly and spills no more registers, or else of the default."""
    sets = [{each.pipeline for trial in trials for each in trial.graphs[index]} for index in range(len(gains))]
    for index in sorted(range(len(gains)), key=lambda index: -gains[index]):
        if gains[index] > _CLEAR_GAIN:
            spills = _most_spills(target, sets[index] - sets[0])
            if not spills or spills <= _most_spills(target, sets[0] - sets[index]):
                return index
    return 0


def _most_spills(target: Target, pipelines: set[Pipeline]) -> int:
    """Zero where the driver doesn't count them. Counting takes a second compilation."""
    counted = compile_pipelines(target.capabilities, target.tier, list(pipelines))
    return max((each.spills or 0 for each in counted), default=0)
