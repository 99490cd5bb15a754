"""Continuing a prompt as text: the checks, the endings and the timings around the engine's tokens."""

from __future__ import annotations

import time
from collections.abc import Generator, Iterable, Sequence
from typing import TYPE_CHECKING

from vkbackend.errors import Error
from vkbackend.kernels.step import MAX_BANNED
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
        self.generated = 0
        self.prompt_seconds = 0.0
        self.decode_seconds = 0.0
        self.context_full = False
        self._sampling = sampling
        self._stream = TextStream(tokenizer, stop)
        self._endings = tokenizer.end_of_generation
        self._decode_steps = 0

    @property
    def prompt_per_second(self) -> float | None:
        return len(self.ids) / self.prompt_seconds if self.prompt_seconds else None

    @property
    def generated_per_second(self) -> float | None:
        """The first token comes with the prompt, so only the later ones count."""
        return self._decode_steps / self.decode_seconds if self.decode_seconds else None

    def pieces(
        self, engine: Engine, max_tokens: int | None, progress: Progress | None = None
    ) -> Generator[str, None, None]:
        """Runs from an empty context, until an ending token, a stop string, `max_tokens` or a full context."""
        engine.reset()
        started = time.perf_counter()
        if max_tokens == 0:
            engine.feed(self.ids, progress)
            self.prompt_seconds = time.perf_counter() - started
            return
        limit = engine.plan.ctx_size if max_tokens is None else min(max_tokens, engine.plan.ctx_size)
        tokens = engine.generate(self.ids, self._sampling, limit, self._banned(engine.plan), progress)
        try:
            for self._decode_steps, token in enumerate(tokens):
                elapsed = time.perf_counter() - started
                self.prompt_seconds = self.prompt_seconds or elapsed
                self.decode_seconds = elapsed - self.prompt_seconds
                if token in self._endings:
                    break
                self.generated += 1
                if text := self._stream.push(token):
                    yield text
                if self._stream.stopped:
                    break
            else:
                self.context_full = self.generated != max_tokens
        finally:
            if isinstance(tokens, Generator):
                tokens.close()  # it may have queued steps ahead
        if text := self._stream.flush():
            yield text

    def _banned(self, plan: Plan) -> list[int]:
        banned = sorted(token for token in self._endings if self._sampling.ignore_eos and token < plan.vocab_size)
        assert len(banned) <= MAX_BANNED, "a tokenizer knows fewer endings than this"
        return banned
