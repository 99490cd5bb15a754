"""Continuing a prompt as text: the checks, the endings and the timings around the engine's tokens."""

from __future__ import annotations

import time
from collections.abc import Generator, Iterable, Sequence
from typing import TYPE_CHECKING

from vkbackend.errors import Error
from vkbackend.text import TextStream, Tokenizer

if TYPE_CHECKING:
    from vkbackend.engine.engine import Engine
    from vkbackend.engine.plan import Plan
    from vkbackend.engine.settings import Sampling
    from vkbackend.formats.progress import Progress


def check_prompt(ids: Sequence[int], plan: Plan, name: str = "the prompt") -> None:
    """Needs only the plan, so a prompt can be refused before any weight is loaded."""
    if not ids:
        raise Error(f"{name} is empty, and this model has no start token to begin from; give it some text")
    if len(ids) > plan.ctx_size:
        raise Error(
            f"{name} has {len(ids):,} tokens, but the context holds {plan.ctx_size:,}; "
            f"shorten it, or raise -c (ctx_size) above {len(ids)}"
        )
    for token in (min(ids), max(ids)):
        if not 0 <= token < plan.vocab_size:
            raise Error(f"{name} has the token {token}; this model's ids run from 0 to {plan.vocab_size - 1}")


class Completion:
    """One prompt's continuation. The counts and times are final once `pieces` has ended."""

    def __init__(self, tokenizer: Tokenizer, ids: Sequence[int], sampling: Sampling, stop: Iterable[str] = ()) -> None:
        self.ids = ids
        self.cached = self.generated = 0
        self._prompt_seconds = 0.0
        self.context_full = False
        self._sampling = sampling
        self._stream = TextStream(tokenizer, stop)
        self._endings = tokenizer.end_of_generation
        self._decode_steps = 0
        self._decode_seconds = 0.0

    @property
    def prompt_per_second(self) -> float | None:
        return (len(self.ids) - self.cached) / self._prompt_seconds if self._prompt_seconds else None

    @property
    def generated_per_second(self) -> float | None:
        """The first token comes with the prompt, so only the later ones count."""
        return self._decode_steps / self._decode_seconds if self._decode_seconds else None

    def pieces(
        self, engine: Engine, max_tokens: int | None, progress: Progress | None = None
    ) -> Generator[str, None, None]:
        """Runs from an empty context, until an ending token, a stop string, `max_tokens` or a full context."""
        engine.reset()
        yield from self._continue(engine, max_tokens, progress, time.perf_counter())

    def _continue(
        self, engine: Engine, max_tokens: int | None, progress: Progress | None, started: float
    ) -> Generator[str, None, None]:
        """The engine already holds the prompt up to its position."""
        unread = self.ids[engine.position :]
        if max_tokens == 0:
            engine.feed(unread, progress)
            self._prompt_seconds = time.perf_counter() - started
            return
        unwanted = {*engine.plan.suppressed_tokens, *(self._endings if self._sampling.ignore_eos else ())}
        banned = sorted(token for token in unwanted if 0 <= token < engine.plan.vocab_size)
        for step, token in enumerate(engine.generate(unread, self._sampling, max_tokens, banned, progress)):
            elapsed = time.perf_counter() - started
            self._prompt_seconds = self._prompt_seconds or elapsed
            self._decode_steps, self._decode_seconds = step, elapsed - self._prompt_seconds
            if token in self._endings:
                break
            self.generated += 1
            if text := self._stream.push(token):
                yield text
            if self._stream.stopped:
                break
        else:
            self.context_full = self.generated != max_tokens
        if text := self._stream.flush():
            yield text
