"""A loaded model: its memory on a device, and the steps that feed it tokens and draw new ones."""

from __future__ import annotations

import logging
import secrets
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vkalloc import format_size
from vkbackend.device.device import Device, open_runtime
from vkbackend.device.kompute import BorrowedManager
from vkbackend.engine.plan import Plan, plan_with_smaller_blocks
from vkbackend.engine.self_check import verified
from vkbackend.engine.settings import Sampling
from vkbackend.engine.steps import RESULT_RING, Output
from vkbackend.engine.upload import upload
from vkbackend.errors import Error, OutOfDeviceMemory, limits_as_errors
from vkbackend.formats.gguf_file import GGUFFile
from vkbackend.formats.progress import Progress
from vkbackend.graph.memory import Memory
from vkbackend.graph.program import Program, run_once
from vkbackend.graph.replay import ReplayCache
from vkbackend.kernels.builder import Builder, row_bucket
from vkbackend.kernels.cache import fill_cache, fill_noise
from vkbackend.kernels.sampling import NOT_FINITE
from vkbackend.kernels.step import MAX_BANNED, StepView

_log = logging.getLogger("vkbackend")
_ROUTES = ("direct", "scratch", "split", "unfused")
_STEPS_QUEUED = 2


class KernelTime(NamedTuple):
    name: str
    calls: int
    seconds: float
    bytes: int
    flops: int


class Engine:
    def __init__(
        self, file: GGUFFile, plan: Plan, progress: Progress | None = None, manager: BorrowedManager | None = None
    ) -> None:
        self.position = 0
        self.tokens: list[int] = []
        """Those known to be in the context, from its start. The last may be drawn but not yet fed."""
        self._closed = False
        self._routes: Counter[str] = Counter()
        self._kv_splits = 1
        with limits_as_errors():
            plan = verified(file, plan)
            self.device = Device(plan.capabilities, plan.tier, open_runtime(plan.capabilities, plan.tier, manager))
            try:
                self.plan, self.memory = self._allocate(file, plan)
                self._steps = steps = self.plan.steps
                upload(file, steps, self.memory, progress)
                self._uploads = deque(
                    (
                        StepView(self.memory.view(state), steps.ring_tokens),
                        Program(self.memory, steps.upload_state(i).dispatches),
                        0,
                    )
                    for i, state in enumerate(steps.host_states)
                )
            except BaseException:
                self.device.close()
                raise
        self._programs: ReplayCache[Builder] = ReplayCache(self.memory)
        self._results = self.memory.view(steps.results).cast("I")
        self._recent = np.zeros(steps.ring_tokens, np.uint32)
        """The tokens by position, as the step buffer holds them."""
        self._epoch = 0
        """Changes whenever the context does, so that an iterator left behind can tell."""

    def __enter__(self) -> Engine:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self.device.close()

    def reset(self) -> None:
        self.seek(0)

    def seek(self, position: int) -> None:
        """Recurrent state can't go back, so for such a model only 0 gives meaningful results."""
        self.position = 0
        self._begin(0)
        self.device.wait()
        self.position = position
        del self.tokens[position:]
        recent = self.tokens[-len(self._recent) :]
        self._recent[np.arange(len(self.tokens) - len(recent), len(self.tokens)) % len(self._recent)] = recent

    def distrust_last_step(self) -> None:
        """After an interruption, a step may have been submitted only in part."""
        del self.tokens[max(0, self.position - 1) :]
        self.position += 1

    def fill_random(self, depth: int) -> None:
        """Noise in place of `depth` tokens: for measuring speed without a prefill."""
        self.reset()
        self._begin(depth)
        g, store = self._steps.builder(), self._steps.store
        for cache in store.caches:
            fill_cache(g, cache, range(depth))
        for state in store.states:
            fill_noise(g, state, range(state.rows))
        if g.dispatches:
            run_once(self.memory, g.dispatches)
        self.position = depth

    def feed(self, ids: Sequence[int], progress: Progress | None = None) -> None:
        self._check(ids)
        self.device.wait(self._prefill(ids, Output.LAST_LOGITS, {}, progress))

    def logits(
        self, ids: Sequence[int], first: int = 0, progress: Progress | None = None
    ) -> Iterator[NDArray[np.float32]]:
        """The rows from index `first`, a few at a time."""
        self._check(ids)
        epoch, steps, start = self._epoch, self._steps, self.position
        for at in range(0, len(ids), steps.batch_tokens):
            batch = ids[at : at + steps.batch_tokens]
            wanted = at + len(batch) > first
            self._send(batch, {})
            self._run(len(batch), Output.HIDDEN_ROWS if wanted else Output.NOTHING)
            for row in range(max(0, first - at), len(batch), steps.logit_rows):
                yield self._read_logits(row, min(steps.logit_rows, len(batch) - row))
                self._require(epoch)
            if progress:
                progress("Reading", self._work(start, self.position), self._work(start, start + len(ids)))

    def generate(
        self,
        ids: Sequence[int],
        sampling: Sampling,
        max_tokens: int | None,
        banned: Sequence[int] = (),
        progress: Progress | None = None,
    ) -> Iterator[int]:
        """Each step is queued before the last one's token is read, so the device never waits for Python."""
        self._check(ids)
        epoch, fields = self._epoch, _sampler_fields(sampling, banned)
        output = Output.PENALIZED_TOKEN if fields["penalty_window"] or banned else Output.TOKEN
        room = self.plan.ctx_size - self.position - len(ids) + 1
        count = room if max_tokens is None or max_tokens < 0 else min(max_tokens, room)
        end = self.position + len(ids) + count - 1
        if not count:
            return self.feed(ids, progress)
        ticket = self._prefill(ids, output, fields, progress)
        if count > 1:  # recorded while the device still reads the prompt
            self._program(1, output, ahead=True)
        self.device.wait(ticket)
        yield self._token_at(self.position)
        queued: deque[tuple[int, int]] = deque()
        for _ in range(count - 1):
            self._require(epoch)
            while len(queued) < _STEPS_QUEUED and self.position < end:
                queued.append((self._run(1, output), self.position))
            ticket, position = queued.popleft()
            self.device.wait(ticket)
            yield self._token_at(position)

    def profile(self, tokens: int) -> list[KernelTime]:
        """One step at the present position, with a barrier and a timestamp after each dispatch."""
        tokens, output = min(tokens, self._steps.batch_tokens), Output.TOKEN if tokens == 1 else Output.LAST_LOGITS
        self._begin(tokens)
        if not self.plan.capabilities.timestamp_period_ns:
            raise Error(f"{self.plan.capabilities.name} has no timestamps for compute work; leave --profile out")
        g = self._steps.step(self._steps.shape(self.position, tokens, output), output)
        program = Program(self.memory, g.dispatches, timed=True)
        for _ in range(2):  # the first run warms the caches
            self._send([0] * tokens, _sampler_fields(Sampling(), ()))
            self.device.wait(program.submit())
        totals: dict[str, KernelTime] = {}
        for dispatch, seconds in zip(g.dispatches, program.dispatch_seconds(), strict=True):
            name, calls, time, size, flops = totals.get(dispatch.label, (dispatch.label, 0, 0.0, 0, 0))
            totals[name] = KernelTime(name, calls + 1, time + seconds, size + dispatch.bytes, flops + dispatch.flops)
        program.release()
        return sorted(totals.values(), key=lambda kernel: -kernel.seconds)

    def report(self) -> dict[str, Any]:
        report, blocks = self.plan.to_json(), self.device.blocks
        if blocks:
            report["memory"] |= {
                "total": sum(blocks.values()),
                "largest_allocation": max(block.size for block in blocks),
                "allocations": len(blocks),
            }
        report["memory"]["largest_binding"] = self.device.largest_binding
        return report | {
            "routes": {route: self._routes[route] for route in _ROUTES},
            "programs": {"recorded": self._programs.recorded, "replayed": self._programs.replayed},
            "longest_submission_ms": 1000 * self.device.longest_submission,
            "kv_splits": self._kv_splits,
        }

    def _allocate(self, file: GGUFFile, plan: Plan) -> tuple[Plan, Memory]:
        """Some drivers refuse sizes below the maximum that they advertise."""
        while True:
            try:
                return plan, Memory(self.device, plan.placement)
            except OutOfDeviceMemory:
                for block in list(self.device.blocks):
                    self.device.free(block)
                if not (smaller := plan_with_smaller_blocks(file, plan)):
                    raise
                plan = smaller
                _log.info(
                    "the driver refused a block; trying blocks of %s", format_size(plan.capabilities.limits.max_block)
                )

    def _begin(self, count: int) -> None:
        self._require(self._epoch)
        self._epoch += 1
        if self.position + count > self.plan.ctx_size:
            needed = self.position + count
            raise Error(f"{needed:,} tokens don't fit the context of {self.plan.ctx_size:,}; use -c {needed} or more")

    def _require(self, epoch: int) -> None:
        if self._closed:
            raise Error("the model is closed; load it again")
        if epoch != self._epoch:
            raise Error(
                "the model was used for something else since this output began; finish one call before the next"
            )

    def _check(self, ids: Sequence[int]) -> None:
        self._begin(len(ids))
        if not len(ids):
            raise Error("there are no tokens to read; give a prompt that isn't empty")
        if not 0 <= min(ids) <= max(ids) < self.plan.vocab_size:
            raise Error(f"a token id lies outside the vocabulary; give ids from 0 to {self.plan.vocab_size - 1}")

    def _prefill(self, ids: Sequence[int], output: Output, fields: dict[str, Any], progress: Progress | None) -> int:
        start, size, ticket = self.position, self._steps.batch_tokens, 0
        total = self._work(start, start + len(ids))
        for at in range(0, len(ids), size):
            batch, before, position = ids[at : at + size], ticket, self.position
            self._send(batch, fields)
            ticket = self._run(len(batch), output if at + size >= len(ids) else Output.NOTHING)
            if progress:
                self.device.wait(before)
                progress("Reading", self._work(start, position), total)
        if progress:
            self.device.wait(ticket)
            progress("Reading", total, total)
        return ticket

    def _work(self, start: int, end: int) -> float:
        """The operations for these positions. Attention's share grows with depth, and the time left with it."""
        for_weights, for_each_key = self._steps.flops_per_token
        return (end - start) * (for_weights + for_each_key * (start + end) / 2)

    def _send(self, ids: Sequence[int], fields: dict[str, Any]) -> None:
        view, program, ticket = self._uploads[0]
        self.device.wait(ticket)
        self._recent[np.arange(self.position, self.position + len(ids)) % len(self._recent)] = ids
        if self.position <= len(self.tokens):
            self.tokens[self.position :] = ids
        view.set(position=self.position, count=len(ids), **fields)
        view.set_tokens(0, self._recent)
        self._uploads[0] = view, program, program.submit()
        self._uploads.rotate()

    def _program(self, count: int, output: Output, *, ahead: bool = False) -> tuple[Program, Builder]:
        shape = self._steps.shape(self.position, count, output)
        with limits_as_errors():
            return self._programs.get((shape, output), lambda: self._steps.step(shape, output), ahead=ahead)

    def _run(self, count: int, output: Output) -> int:
        program, g = self._program(count, output)
        ticket = program.submit()
        self.position += count
        self._routes.update(g.routes)
        if count == 1:
            self._kv_splits = g.kv_splits
        return ticket

    def _read_logits(self, first_row: int, count: int) -> NDArray[np.float32]:
        steps, rows = self._steps, row_bucket(count)
        start = min(first_row, steps.hidden.rows - rows)
        program, _ = self._programs.get((start, rows), lambda: steps.read_logits(start, rows))
        self.device.wait(program.submit())
        values = np.frombuffer(self.memory.view(steps.transfers[0]), np.float32, rows * steps.model.output.columns)
        logits = values.reshape(rows, -1)[first_row - start :][:count, : self.plan.vocab_size].copy()
        if not np.isfinite(logits).all():
            raise _not_finite()
        return logits

    def _token_at(self, position: int) -> int:
        token = self._results[position % RESULT_RING]
        if token == NOT_FINITE:
            raise _not_finite()
        self._recent[position % len(self._recent)] = token
        if position == len(self.tokens):
            self.tokens.append(token)
        return token


def _not_finite() -> Error:
    return Error(
        "the model's logits are not finite; the file may be damaged, or try --kernels baseline -ctk f32 -ctv f32"
    )


def _sampler_fields(sampling: Sampling, banned: Sequence[int]) -> dict[str, Any]:
    if len(banned) > MAX_BANNED:
        raise Error(f"{len(banned)} tokens would be ruled out, but at most {MAX_BANNED} can be; leave --ignore-eos out")
    penalties = {name: getattr(sampling, name) for name in ("repeat_penalty", "presence_penalty", "frequency_penalty")}
    return penalties | {
        "seed": secrets.randbits(32) if sampling.seed is None else sampling.seed,
        "temperature": sampling.temp,
        "top_k": sampling.top_k,
        "top_p": sampling.top_p,
        "min_p": sampling.min_p,
        "penalty_window": 0 if list(penalties.values()) == [1, 0, 0] else sampling.repeat_last_n,
        "banned_count": len(banned),
        "banned": [*banned, *[0] * (MAX_BANNED - len(banned))],
    }
