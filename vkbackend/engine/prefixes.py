"""Reading a conversation only once: go back to the longest prefix that the context still holds."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vkbackend.engine.engine import Engine
from vkbackend.graph.program import run_once


class _Checkpoint(NamedTuple):
    position: int
    prefix_hash: int


class Prefixes:
    """A full cache can go back to any position. Recurrent state and sliding windows can go only to a saved copy."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._steps = engine, engine.plan.steps
        self._saved: dict[int, _Checkpoint] = {}
        """By slot, oldest first."""

    def resume(self, ids: Sequence[int]) -> int:
        """Moves the engine to the furthest point of `ids` that needs no work, short of the last, and returns it."""
        engine = self._engine
        position = min(common_length(engine.tokens, ids), engine.position, len(ids) - 1)
        if self._steps.store.forgetful and position < engine.position:
            self._saved = {
                slot: saved
                for slot, saved in self._saved.items()
                if saved.position <= position and saved.prefix_hash == hash(tuple(ids[: saved.position]))
            }
            position, slot = max(((saved.position, slot) for slot, saved in self._saved.items()), default=(0, None))
            if slot is not None:
                run_once(engine.memory, self._steps.copy_checkpoint(slot, restore=True).dispatches)
        engine.seek(position)
        return position

    def save(self) -> None:
        """Keeps the present position reachable, at the cost of the oldest checkpoint."""
        engine, slots = self._engine, range(len(self._steps.checkpoints))
        checkpoint = _Checkpoint(engine.position, hash(tuple(engine.tokens[: engine.position])))
        if slots and checkpoint not in self._saved.values():
            slot = next(slot for slot in (*set(slots) - self._saved.keys(), *self._saved))
            self._saved.pop(slot, None)
            run_once(engine.memory, self._steps.copy_checkpoint(slot, restore=False).dispatches)
            self._saved[slot] = checkpoint


def common_length(some: Sequence[int], others: Sequence[int]) -> int:
    length = min(len(some), len(others))
    differing = np.flatnonzero(np.array(some[:length]) != np.array(others[:length]))
    return int(differing[0]) if len(differing) else length
