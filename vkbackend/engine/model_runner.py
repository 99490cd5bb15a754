"""Runs the scheduler's batches on the devices, and reads their results."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping
from collections.abc import Sequence as Items
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, takewhile

import numpy as np
from numpy.typing import NDArray

from vkbackend.engine.generation import Generation, Logits, not_finite
from vkbackend.engine.image_encoder import ImageEncoder
from vkbackend.engine.sampler import Sampler
from vkbackend.engine.stage_runner import StageRunner
from vkbackend.engine.step_buffer import Entry
from vkbackend.graph.memory import Memory
from vkbackend.graph.program import Program
from vkbackend.kernels.sampling import DOUBTFUL
from vkbackend.kernels.step_shape import StepShape, row_bucket
from vkbackend.planning.plan import Plan
from vkbackend.planning.step_graphs import RESULT_RING, Output
from vkbackend.scheduler.batch import Batch, Copy, Span
from vkbackend.scheduler.sequence import Sequence


@dataclass(eq=False)
class Step:
    """A batch that has been submitted."""

    batch: Batch
    samplers: list[Sampler]
    """For each span."""
    drafts: Mapping[Sequence, list[int]]
    shape: StepShape
    output: Output
    steady: bool = False
    """Whether the step before it leaves the headers ready for it."""
    tickets: list[int] = field(default_factory=list)
    """One for each stage that it has reached."""
    held: Program | None = None
    """Its program, if that has been submitted only up to the logits."""


class ModelRunner:
    """One device takes steps as they come. Of several, each has one step at a time, and the host hands it on."""

    def __init__(self, plan: Plan, memories: Items[Memory]) -> None:
        self.stages = [StageRunner(stage.steps, memory) for stage, memory in zip(plan.stages, memories, strict=True)]
        self._last, self._settings = self.stages[-1], plan.settings
        self.steps, self.memory, self.device = self._last.steps, self._last.memory, self._last.device
        self.programs = self._last.programs
        self.images = ImageEncoder(plan.projector, self.stages[0]) if plan.projector else None
        self._results = self.memory.view(self.steps.results).cast("I")
        self._unfinished: deque[Step] = deque()
        self._lanes: list[Sequence] = []
        """The sequences whose headers the last step leaves ready for their next token."""

    def copy(self, copies: Items[Copy]) -> None:
        """Submits the copies that come before a batch."""
        if copies:
            self.catch_up()
            for stage in self.stages:
                stage.copy(copies)

    def catch_up(self) -> None:
        """Work that goes straight to a later device must come after every step that is on its way there."""
        while self._unfinished and len(self.stages) > 1:
            self.wait(self._unfinished[0])

    def submit(self, batch: Batch, generations: Mapping[Sequence, Generation], hold: bool = False) -> Step:
        """With `hold`, the step stops at its logits, and nothing else may be submitted until `sample`."""
        drafts = self._draft(batch, generations) if self._settings.drafts else {}
        samplers = [generations[span.sequence].sampler for span in batch.spans]
        step = Step(batch, samplers, drafts, *self._choose_program(batch, drafts, generations))
        lanes = [] if batch.pieces or drafts else [span.sequence for span in batch.decodes]
        step.steady = bool(lanes) and lanes == self._lanes and not any(span.new_pages for span in batch.decodes)
        self._lanes = lanes
        if len(self.stages) == 1 or not self._unfinished:
            self._advance(step, hold)
        self._unfinished.append(step)
        return step

    def sample(self, step: Step) -> None:
        assert step.held
        step.tickets[-1], step.held = step.held.submit_tail(), None

    def wait(self, step: Step) -> None:
        """The next step enters the first device as soon as that is free and the step's tokens are known."""
        if step not in self._unfinished:
            return
        following = self._unfinished[1] if len(self._unfinished) > 1 else None
        while len(step.tickets) < len(self.stages):
            self._advance(step)
            if following and not following.tickets and not any(map(_awaits_token, following.batch.decodes)):
                self._advance(following)
        self._last.wait(step.tickets[-1])
        self._unfinished.popleft()
        for span, sampler in zip(step.batch.spans, step.samplers, strict=True):
            if span.samples and span.sequence.request.sampling.mirostat:
                (state,) = self.results(span._replace(position=span.position + RESULT_RING // 2), 1)
                sampler.chain["mirostat_mu"] = np.uint32(state).view(np.float32)
        if following and not following.tickets:
            self._advance(following)

    def describe(self, step: Step) -> None:
        """Puts a step's spans in the step buffers, for a benchmark that runs it again."""
        self._lanes = []
        for stage in self.stages:
            stage.buffer.send(_entries(step))

    def recover(self) -> None:
        """Waits for whatever a failed step has submitted, and forgets what it left on the devices."""
        self._lanes = []
        self._unfinished.clear()
        if self.images:
            self.images.forget()
        for stage in self.stages:
            stage.recover()

    def close(self) -> None:
        with ExitStack() as devices:
            for stage in self.stages:
                devices.enter_context(stage.device)

    def results(self, span: Span, count: int) -> list[int]:
        """The tokens that a finished step sampled after this span."""
        ring, first = span.slot * RESULT_RING, span.position + span.length
        return [self._results[ring + position % RESULT_RING] for position in range(first, first + count)]

    def pooled_rows(self, step: Step) -> dict[Sequence, Logits]:
        """The pooler's result for each piece of a finished step, if it was such a step."""
        pooler, tensor, spans = self.steps.model.pooler, self.steps.pooled, step.batch.pieces
        if not (pooler and tensor and step.output is Output.POOLED):
            return {}
        ends = list(accumulate(1 if pooler.reduction is not None else span.length for span in spans))
        rows = np.frombuffer(self.memory.view(tensor), np.float32).reshape(tensor.rows, -1)
        parts = np.split(rows[: ends[-1], : pooler.outputs].copy(), ends[:-1])
        return {span.sequence: part for span, part in zip(spans, parts, strict=True)}

    def set_mask(self, slot: int, allowed: NDArray[np.uint32] | None) -> None:
        words = -(-self.steps.model.vocab_size // 32)
        mask = np.frombuffer(self.memory.view(self.steps.transfers[1]), np.uint32, words, 4 * slot * words)
        mask[:] = 0xFFFFFFFF if allowed is None else allowed

    def sampled_logits(self, slot: int) -> Logits:
        """The logits that a finished step sampled this slot's token from."""
        logits: Logits = self._reported(range(slot, slot + 1))[0]
        return logits

    def hidden_logits(self, rows: range) -> Iterator[Logits]:
        """The logits of rows that the last step kept, a few at a time."""
        steps = self.steps
        for first in rows[:: steps.logit_rows]:
            count = min(steps.logit_rows, rows.stop - first)
            start = min(first, steps.hidden.rows - (size := row_bucket(count)))
            program, _ = self.programs.get((start, size), partial(steps.read_logits, start, size))
            self.device.wait(program.submit())
            if not np.isfinite(logits := self._reported(range(first - start, first - start + count))).all():
                raise not_finite()
            yield logits

    def _advance(self, step: Step, hold: bool = False) -> None:
        """Submits a step to its next device, once the one before has finished it."""
        stage, decodes = self.stages[index := len(step.tickets)], step.batch.decodes
        program = stage.program(step.shape, step.output)
        if self.images and not index and step.shape.image and (image := (span := step.batch.pieces[0]).image):
            self.images.provide(image, span.sequence.tokens[image.start])
        if not step.steady:
            stage.buffer.send(_entries(step))
        if stage is not self._last:
            stage.buffer.relay(decodes, list(map(self._token_of, decodes)))
        if index:
            self.stages[index - 1].wait(step.tickets[-1])
            stage.take_over(self.stages[index - 1], step.shape.rows)
        step.tickets.append(program.submit_head() if hold else program.submit())
        step.held = program if hold else None

    def _token_of(self, span: Span) -> int:
        if not _awaits_token(span):
            return span.sequence.tokens[span.position]
        token: int = self._results[span.slot * RESULT_RING + span.position % RESULT_RING]
        return min(token, self.steps.model.vocab_size - 1)

    def _reported(self, rows: range) -> Logits:
        model = self.steps.model
        values = np.frombuffer(self.memory.view(self.steps.transfers[0]), np.float32, rows.stop * model.output.columns)
        return values.reshape(rows.stop, -1)[rows.start :, : model.vocab_size].copy()

    def _choose_program(
        self, batch: Batch, drafts: Mapping[Sequence, list[int]], generations: Mapping[Sequence, Generation]
    ) -> tuple[StepShape, Output]:
        buckets, spans, output = self.steps.buckets, batch.spans, Output.TOKEN
        longest = max(map(len, drafts.values()), default=0)
        end, first = longest + max(span.position + span.length for span in spans), spans[0]
        if not batch.pieces:
            shape = buckets.decode(len(spans), 1 + longest, end)
            output = Output.PLAIN_TOKEN if shape.rows == 1 and generations[first.sequence].plain else output
        elif first.sequence.request.pooled:
            shape, output = buckets.pooled(sum(span.length for span in spans), end), Output.POOLED
        elif first.image:
            shape, output = buckets.image(first.length, end), Output.NOTHING
        elif len(spans) > 1:
            rows = len(batch.decodes) * buckets.mixed_lane_rows + sum(span.length for span in batch.pieces)
            shape = buckets.mixed(rows, len(batch.pieces), end)
        else:
            request = first.sequence.request
            every_row = bool(request.on_logits) and end > request.first_logits
            shape = buckets.prefill(first.length, end, every_row=every_row, samples=first.samples)
            if shape.every_row:
                output = Output.HIDDEN_ROWS
            elif not first.samples and first.length == self.steps.batch_tokens:
                output = Output.NOTHING
        if any(span.samples and generations[span.sequence].sampler.chained for span in spans):
            output = Output.CHAINED_TOKEN
        return _placed(shape, spans), output

    def _draft(self, batch: Batch, generations: Mapping[Sequence, Generation]) -> dict[Sequence, list[int]]:
        if not (spans := [span for span in batch.decodes if span.drafts]):
            return {}
        if self._settings.spec_type == "ngram":
            guesses = [generations[span.sequence].ngrams.draft(span.sequence.tokens, span.drafts) for span in spans]
        else:
            guesses = self._draft_with_head(spans)
        return {span.sequence: own for span, own in zip(spans, guesses, strict=True) if own}

    def _draft_with_head(self, spans: list[Span]) -> list[list[int]]:
        """The head feeds itself on the device, with no wait between its steps."""
        sampler, end = Sampler.for_drafts(self._settings.spec_draft_p_min), max(s.position + s.drafts for s in spans)
        shape = _placed(self.steps.buckets.decode(len(spans), 1, end), spans)
        entries = [Entry(span, sampler, lane, steps=span.drafts) for lane, span in enumerate(spans)]
        self._lanes = []
        self.catch_up()
        self._last.buffer.send([*entries, *[None] * (shape.lanes - len(spans))])
        for _ in range(max(span.drafts for span in spans)):
            ticket = self._last.program(shape, Output.DRAFT).submit()
        self.device.wait(ticket)
        return [list(takewhile(lambda token: token < DOUBTFUL, self.results(span, span.drafts))) for span in spans]


def _awaits_token(span: Span) -> bool:
    return span.position >= len(span.sequence.tokens)


def _placed(shape: StepShape, spans: list[Span]) -> StepShape:
    return shape._replace(rotated=True) if any(span.sequence.first_segment for span in spans) else shape


def _entries(step: Step) -> list[Entry | None]:
    """Lanes come first, and a mixed step's pieces after all of them. Rows leave no gap for the lanes not in use."""
    batch, shape = step.batch, step.shape
    sizes = [shape.output_rows] * len(batch.decodes) + [span.length for span in batch.pieces]
    entries: list[Entry | None] = [
        Entry(span, sampler, first_row, step.drafts.get(span.sequence, ()))
        for span, sampler, first_row in zip(batch.spans, step.samplers, accumulate(sizes, initial=0), strict=False)
    ]
    if shape.pieces:
        entries[len(batch.decodes) : len(batch.decodes)] = [None] * (shape.lanes - len(batch.decodes))
    return entries + [None] * (shape.spans - len(entries))
