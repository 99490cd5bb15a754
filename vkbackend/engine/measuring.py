"""What a benchmark asks of an idle engine, besides requests."""

from collections.abc import Sequence
from typing import NamedTuple

from vkbackend.engine.engine import Engine
from vkbackend.errors import Error
from vkbackend.graph.dispatch import Dispatch
from vkbackend.graph.program import Program, run_once
from vkbackend.kernels.cache import fill_cache, fill_noise
from vkbackend.scheduler.request import Request


class KernelTime(NamedTuple):
    name: str
    calls: int
    seconds: float
    bytes: int
    flops: int


def fill_random(engine: Engine, ids: Sequence[int]) -> None:
    """Fills the cache with noise, and has the scheduler take that for these tokens. It saves a long prefill."""
    scheduler = engine.scheduler
    for stage in engine.runner.stages:
        g = stage.steps.builder()
        for cache in stage.steps.store.slots.caches:
            fill_cache(g, cache)
        for state in stage.steps.store.slots.states:
            fill_noise(g, state)
        run_once(stage.memory, g.dispatches)
    scheduler.restart()
    scheduler.add(Request(ids, max_tokens=0))
    while batch := scheduler.schedule():
        scheduler.complete(batch, {})


def profile(engine: Engine, request: Request) -> list[KernelTime]:
    """Runs a request, and then its last step again with a barrier and a timestamp after each dispatch.

    That step overwrites the request's state, so the request must not be one that is kept.
    """
    for device in (target.capabilities for target in engine.plan.targets):
        if not device.timestamp_period_ns:
            raise Error(f"{device.name} has no timestamps for compute work; leave --profile out")
    engine.add(request)
    while not engine.idle:
        for _, update in engine.step():
            if update.error:
                raise update.error
    step = engine.last_step
    assert step and not request.keep
    totals: dict[str, KernelTime] = {}
    for stage in engine.runner.stages:
        dispatches = stage.steps.step(step.shape, step.output).dispatches
        program = Program(stage.memory, dispatches, timed=True)
        for _ in range(2):  # the first run warms the caches
            engine.runner.describe(step)
            stage.device.wait(program.submit())
        first = step.batch.spans[0]
        positions = range(first.position, first.position + first.length)
        for dispatch, seconds in zip(dispatches, program.dispatch_seconds(), strict=True):
            name, calls, time, size, flops = totals.get(dispatch.label, (dispatch.label, 0, 0.0, 0, 0))
            positions = positions[-1:] if name == "skip_to_last" else positions
            own_bytes, own_flops = _work_done(dispatch, positions)
            totals[name] = KernelTime(name, calls + 1, time + seconds, size + own_bytes, flops + own_flops)
        program.release()
    return sorted(totals.values(), key=lambda kernel: -kernel.seconds)


def _work_done(dispatch: Dispatch, positions: range) -> tuple[int, int]:
    """Its bytes and operations. Each key that these tokens reach is read once, and meets those from its own on."""
    if not (keys := dispatch.positions):
        return dispatch.bytes, dispatch.flops
    seen = [min(max(position + 1 - keys.start, 0), len(keys)) for position in positions]
    return dispatch.bytes * seen[-1] // len(keys), dispatch.flops * sum(seen) // (len(keys) * len(seen))
