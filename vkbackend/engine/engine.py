"""A loaded model at work: it takes requests, runs the scheduler's batches, and goes on after a failure."""

from __future__ import annotations

import logging
from collections import Counter, deque
from contextlib import ExitStack
from functools import partial
from time import perf_counter
from typing import TYPE_CHECKING, Any

from vkbackend.device.device import Device
from vkbackend.device.kompute import BorrowedManager
from vkbackend.diagnostics.self_check import verified
from vkbackend.engine.generation import Generation
from vkbackend.engine.loading import load_model
from vkbackend.engine.model_runner import Step
from vkbackend.engine.sampler import Sampler
from vkbackend.errors import DeviceLost, Error, limits_as_errors
from vkbackend.formats.gguf.file import GGUFFile
from vkbackend.formats.progress import Progress
from vkbackend.messages import reason
from vkbackend.planning.plan import Plan, total_memory
from vkbackend.planning.prompts import check_prompt
from vkbackend.scheduler.batch import Batch, Span
from vkbackend.scheduler.request import Request, Update, Usage
from vkbackend.scheduler.scheduler import Scheduler
from vkbackend.scheduler.sequence import Sequence

if TYPE_CHECKING:
    from vkbackend.engine.saving.keeper import Keeper

_log = logging.getLogger("vkbackend")
_ROUTES = ("direct", "scratch", "split", "unfused")
# The next step is queued before the last one's tokens are read, so the device never waits for Python.
_STEPS_IN_FLIGHT = 2
MOST_REOPENINGS = 3
"""After losses of the device that cost a request. Those that every request survives don't count."""


class Engine:
    """For one thread. Nothing runs between calls of `step`, except the work that the device already has."""

    def __init__(
        self, file: GGUFFile, plan: Plan, progress: Progress | None = None, manager: BorrowedManager | None = None
    ) -> None:
        """The file must stay open, since a lost device is loaded again from it."""
        self._file, self._manager = file, manager
        with ExitStack() as held:
            self.keeper = _keeper(file, plan, held)
            with limits_as_errors():
                plan = verified(file, plan, manager)
            self.plan, self.runner = load_model(file, plan, progress, manager)
            self._held = held.pop_all()
        self.scheduler = Scheduler(self.plan.steps.resources)
        self._attach_keeper()
        self.last_step: Step | None = None
        self._generations: dict[Sequence, Generation] = {}
        self._batches: deque[Batch] = deque()
        """Those that are scheduled and not complete. All but a failing one are in `_steps` too."""
        self._steps: deque[Step] = deque()
        self._refused: list[tuple[Request, Update]] = []
        self._changed: dict[Generation, None] = {}
        self._reopenings, self._open = 0, True

    def __enter__(self) -> Engine:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """First saves what unfinished prompts have read, where there is a file for that."""
        with self._held:
            try:
                if self._open and self.keeper:
                    self.keeper.interrupt(self.scheduler.running)
                    self.keeper.transfers.collect()
            except Error as error:
                _log.warning("the last checkpoint wasn't saved: %s", error)
            finally:
                self._close_devices()

    @property
    def device(self) -> Device:
        """The last one, which samples."""
        return self.runner.device

    @property
    def active(self) -> int:
        return len(self.scheduler.running)

    @property
    def waiting(self) -> int:
        return len(self.scheduler.waiting)

    @property
    def idle(self) -> bool:
        return not (self._generations or self._steps or self._refused)

    def add(self, request: Request) -> None:
        """A request that can't run fails at the next step."""
        try:
            if request.errand is None or request.errand.saves:  # one that restores computes nothing
                check_prompt(
                    request.ids, self.plan, pooled=request.pooled, images=bool(request.images or request.errand)
                )
            sampler = Sampler.for_request(request, self.plan)
        except Exception as error:
            self._refused.append((request, Update((), Usage(len(request.ids)), "failed", _as_error(error))))
        else:
            sequence = self.scheduler.add(request, pauses=bool(self.keeper and self.keeper.concerns(request)))
            self._generations[sequence] = Generation(sequence, sampler, self.plan.pooler)

    def cancel(self, request: Request) -> Update:
        """Frees its slot and pages at once, and returns its last update."""
        for sequence in [sequence for sequence in self._generations if sequence.request is request]:
            try:
                if self.keeper:
                    self.keeper.interrupt([sequence])
            except Exception as error:
                self._recover(error)
            self.scheduler.finish(sequence, "cancelled")
            self._changed.pop(self._generations[sequence], None)
            return self._retire(sequence).update()
        self._refused = [pair for pair in self._refused if pair[0] is not request]
        return Update((), Usage(len(request.ids)), "cancelled")

    def step(self) -> list[tuple[Request, Update]]:
        """Waits for one step, and returns the news of its requests. It raises only if the engine can't go on."""
        if not self._open:
            raise Error("the model is closed; load it again")
        try:
            self._submit_all()
            for sequence, position in self.keeper.attend(idle=not self._steps) if self.keeper else ():
                self._generations[sequence].restore(position)
                self._changed[self._generations[sequence]] = None
            if self.keeper:
                self._submit_all()
            if self._steps:
                self._complete(self._steps[0])
            if self._steps and self._steps[0].held:
                self._set_masks(self._steps[0].batch)
                self.runner.sample(self._steps[0])
            if self.keeper and not (self._steps or any(sequence.paused for sequence in self.scheduler.running)):
                self.keeper.transfers.collect()
        except Exception as error:
            self._recover(error)
        news, self._refused = self._refused, []
        for generation in self._changed:
            news.append((generation.request, generation.update()))
            if generation.sequence.finish:
                self._retire(generation.sequence)
        self._changed.clear()
        return news

    def flush_saves(self) -> None:
        """Hands the writer all that is still on its way from the devices."""
        try:
            if self.keeper:
                self.keeper.transfers.collect()
        except Exception as error:
            self._recover(error)
            raise

    def record_ahead(self) -> None:
        """Records the steps that traffic soon needs, so that no request waits for that. A CPU would take too long."""
        for stage in self.runner.stages:
            for shape, output in stage.steps.usual_steps() if stage.device.capabilities.kind != "cpu" else ():
                stage.program(shape, output, ahead=True)

    def report(self) -> dict[str, Any]:
        report, stages, last = self.plan.to_json(), self.runner.stages, self.runner.stages[-1]
        for entry, stage in zip(report["devices"], stages, strict=True):
            entry["memory"]["largest_binding"] = stage.device.largest_binding
            if blocks := stage.device.blocks:
                largest = max(block.size for block in blocks)
                entry["memory"] |= {
                    "total": sum(blocks.values()),
                    "largest_allocation": largest,
                    "allocations": len(blocks),
                }
        lookups = sum((stage.expert_lookups() for stage in stages if self._open), Counter[str]())
        return report | {
            "memory": total_memory([entry["memory"] for entry in report["devices"]]),
            "routes": {route: max(stage.routes[route] for stage in stages) for route in _ROUTES},
            "programs": {"recorded": last.programs.recorded, "replayed": last.programs.replayed},
            "longest_submission_ms": 1000 * max(stage.device.longest_submission for stage in stages),
            "images_encoded": self.runner.images.encoded if self.runner.images else 0,
            "kv_splits": max(stage.kv_splits for stage in stages),
            "expert_lookups": {"hits": lookups["hits"], "misses": lookups["misses"]},
            "expert_hit_rate": lookups["hits"] / lookups.total() if lookups else None,
        }

    def _submit_all(self) -> None:
        while len(self._steps) < _STEPS_IN_FLIGHT and (batch := self.scheduler.schedule()):
            self._submit(batch)

    def _submit(self, batch: Batch) -> None:
        self._batches.append(batch)
        self.runner.copy(batch.copies)
        for span in batch.spans:
            generation = self._generations[span.sequence]
            generation.started = generation.started or perf_counter()
        # Its masks depend on the tokens of the step in flight, so they are computed while it finds its logits.
        hold = bool(self._steps) and batch.supervised and self.scheduler.resources.samples_late
        if not hold:
            self._set_masks(batch)
        self._steps.append(self.runner.submit(batch, self._generations, hold))
        if self.keeper:
            self.keeper.follow(batch)

    def _set_masks(self, batch: Batch) -> None:
        for span in batch.spans:
            if span.samples and (constraint := span.sequence.request.constraint) is not None:
                try:
                    self.runner.set_mask(span.slot, None if span.sequence.finish else constraint.allowed())
                except Exception as error:
                    self.runner.set_mask(span.slot, None)
                    self._fail(span.sequence, error)

    def _complete(self, step: Step) -> None:
        self.runner.wait(step)
        if self.keeper:
            self.keeper.transfers.collect(step.tickets)
        now, sampled = perf_counter(), {}
        pooled = self.runner.pooled_rows(step)
        for span in step.batch.spans:
            if not span.sequence.finish:
                try:
                    if pooled:
                        self._generations[span.sequence].pool(pooled[span.sequence], span.position)
                    sampled[span.sequence] = self._take(step, span, now)
                except DeviceLost:
                    raise
                except Exception as error:
                    self._fail(span.sequence, error)
        self.scheduler.complete(step.batch, sampled)
        self._batches.popleft()
        self.last_step = self._steps.popleft()

    def _take(self, step: Step, span: Span, now: float) -> list[int]:
        generation, runner = self._generations[span.sequence], self.runner
        request, self._changed[generation] = generation.request, None
        generation.advance(span.position + span.length, now)
        if request.on_logits:
            for logits in runner.hidden_logits(range(max(0, request.first_logits - span.position), span.length)):
                request.on_logits(logits)
        if not span.samples:
            return []
        drafts = step.drafts.get(span.sequence, [])
        return generation.take(runner.results(span, 1 + len(drafts)), drafts, partial(runner.sampled_logits, span.slot))

    def _fail(self, sequence: Sequence, error: Exception) -> None:
        if not sequence.finish:
            self.scheduler.finish(sequence, "failed")
            generation = self._generations[sequence]
            generation.error, self._changed[generation] = _as_error(error), None

    def _retire(self, sequence: Sequence) -> Generation:
        if self.keeper:
            self.keeper.forget(sequence)
        return self._generations.pop(sequence)

    def _recover(self, error: Exception) -> None:
        """The cache is suspect, so requests start again, from what is on disk of them.

        Those of the steps that were under way fail, unless the device was lost.
        """
        _log.warning("a step failed: %s", _as_error(error))
        _log.debug("its traceback", exc_info=error)
        concerned = {span.sequence for batch in self._batches for span in batch.spans} or set(self._generations)
        survivors = set()
        for sequence, generation in self._generations.items():
            if sequence in concerned and isinstance(error, DeviceLost) and generation.survives_loss():
                survivors.add(sequence)
            elif sequence in concerned or not generation.can_start_again:
                self._fail(sequence, error)
        self._batches.clear()
        self._steps.clear()
        self.scheduler.restart()
        try:
            if isinstance(error, DeviceLost):
                raise error
            self.runner.recover()
            if self.keeper:
                self.keeper.transfers.abandon()
        except DeviceLost as lost:
            self._reopen(lost, counts=not survivors or any(each.finish == "failed" for each in concerned))
        self._attach_keeper()

    def _reopen(self, lost: DeviceLost, *, counts: bool) -> None:
        """A caller's own Manager isn't ours to make again."""
        self._close_devices()
        self._reopenings += counts
        if self._manager or self._reopenings > MOST_REOPENINGS:
            raise lost
        if counts:
            _log.warning("opening the device again, for time %d of at most %d", self._reopenings, MOST_REOPENINGS)
        else:
            _log.warning("opening the device again, to go on")
        self.plan, self.runner = load_model(self._file, self.plan, None, None)
        self.scheduler.restart(self.plan.steps.resources)
        self._open = True

    def _close_devices(self) -> None:
        if self._open:
            self._open = False
            self.runner.close()

    def _attach_keeper(self) -> None:
        if self.keeper:
            self.keeper.attach(self.plan, self.runner, self.scheduler)


def _keeper(file: GGUFFile, plan: Plan, held: ExitStack) -> Keeper | None:
    if not plan.settings.saves_contexts:
        return None
    from vkbackend.engine.saving.keeper import Keeper  # most jobs start without it

    keeper = Keeper(file, plan)
    held.callback(keeper.archive.close)
    return keeper


def _as_error(error: Exception) -> Error:
    return error if isinstance(error, Error) else Error(f"the request failed: {reason(error)}; send it again")
