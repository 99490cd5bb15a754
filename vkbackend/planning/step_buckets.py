"""Rounds each step up to one of a few shapes, so that any traffic replays a few recordings."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

from vkbackend.kernels.attention import SHORT_ROWS
from vkbackend.kernels.attention_route import window_keys
from vkbackend.kernels.step_shape import BRIEF, StepShape, depth_bucket, row_bucket
from vkbackend.kernels.target import DECODE_ROWS, Target, ceil_power_of_two
from vkbackend.models.decoder import Decoder
from vkbackend.models.inventory import Inventory
from vkbackend.planning.prefix_storage import host_counts
from vkbackend.scheduler.batch import Resources
from vkbackend.settings import Settings

SHALLOW = 4096
"""Up to this depth, only brief prompts and the decoding of a few rows are worth recordings of their own."""
_LEAST_MIXED_ROWS, _MOST_PIECES = 32, 4
_LEAST_IMAGE_ROWS = 128


@dataclass(frozen=True)
class StepBuckets:
    """`end` is always one past the deepest position that a step reaches."""

    resources: Resources
    windowed: bool
    """Whether a long batch reads the cache through the F16 scratch."""

    @classmethod
    def serving(cls, store: Inventory, model: Decoder, targets: Sequence[Target], settings: Settings) -> "StepBuckets":
        """`store` has the whole model."""
        context, slots, formats = store.context, store.slots, {cache.format for cache in store.slots.caches}
        # This also refuses a scratch window that can't be had.
        windowed = sum(window_keys(target, format) for target in targets for format in formats) > 0
        host_pages, host_checkpoints = host_counts(slots, settings.cache_ram << 20)
        one_prompt = windowed and targets[0].kv_scratch == "on"
        resources = Resources(
            min(context.capacity, store.numbers.longest_sequence or context.capacity),
            *slots.pool,
            slots=context.slots,
            batch_tokens=context.batch_tokens,
            pieces=1 if one_prompt else min(_MOST_PIECES, context.slots),
            pooled_pieces=0 if not model.pooler else 1 if one_prompt else context.slots,
            whole_texts=not model.generates,
            whole_images=model.reads_images_whole,
            drafts=context.drafts,
            stateful=bool(slots.rollback_states),
            exact_tail=any(cache.exact for cache in slots.caches),
            checkpoints=settings.ctx_checkpoints * context.slots if slots.rollback_states else 0,
            host_checkpoints=host_checkpoints,
            host_pages=host_pages,
            saves=settings.saves_contexts,
            samples_late=len(targets) == 1 and not settings.saves_contexts,
        )
        return cls(resources, windowed)

    @property
    def mixed_lane_rows(self) -> int:
        return 1 + self.resources.drafts

    @property
    def _least_depth(self) -> int:
        return min(SHALLOW, ceil_power_of_two(self.resources.segment_pages * self.resources.page_tokens))

    @property
    def _most_mixed_rows(self) -> int:
        most = self.resources.batch_tokens
        return max(most, (self.resources.slots - 1) * self.mixed_lane_rows + (most + 1) // 2)

    def decode(self, sequences: int, lane_rows: int, end: int) -> StepShape:
        """Each sequence has one token, and up to `lane_rows` - 1 drafts."""
        # Matrix cores take a large batch only in whole tiles.
        bucket = row_bucket if 1 in (sequences, lane_rows) else ceil_power_of_two
        lanes, rows = bucket(sequences), bucket(lane_rows)
        if sequences == 1 or (lanes * rows <= SHORT_ROWS and end <= 1024):
            depth = depth_bucket(end, 256 if end <= 256 else 1024)
        else:
            depth = self._shared_depth(end)
        return StepShape(lanes * rows, depth, rows > 1, lanes, rows if rows > 1 else 0)

    def prefill(self, rows: int, end: int, *, every_row: bool = False, samples: bool = False) -> StepShape:
        brief = samples and end <= BRIEF and rows > DECODE_ROWS
        least = min(BRIEF, self._least_depth) if brief else self._least_depth
        return StepShape(_rows(rows, self.resources.batch_tokens), depth_bucket(end, least), every_row)

    def mixed(self, rows: int, pieces: int, end: int) -> StepShape:
        """It has room for every lane and piece that there may be, since those that aren't used cost almost nothing."""
        lanes, lane_rows = self.resources.slots - 1, self.mixed_lane_rows
        # The scratch holds one sequence's keys, and pays off for a deep one.
        room = 1 if pieces == 1 and self.windowed and end > SHALLOW else self.resources.pieces
        rows = _rows(max(rows, lanes * lane_rows, _LEAST_MIXED_ROWS), self._most_mixed_rows)
        return StepShape(rows, self._shared_depth(end), False, lanes, lane_rows if lane_rows > 1 else 0, room)

    def pooled(self, rows: int, end: int) -> StepShape:
        """For pieces of texts that are embedded or ranked. Nothing else runs beside them."""
        rows = max(_LEAST_MIXED_ROWS, _rows(rows, self.resources.batch_tokens))
        return StepShape(rows, self._shared_depth(end), True, 0, 0, self.resources.pooled_pieces)

    def image(self, rows: int, end: int) -> StepShape:
        """For some or all of one image's tokens. Few buckets serve, since encoding the image takes far longer."""
        return self.prefill(min(max(rows, _LEAST_IMAGE_ROWS), self.resources.batch_tokens), end)._replace(image=True)

    def every_image(self) -> list[StepShape]:
        return list(dict.fromkeys(self.image(rows, 1) for rows in _counts(self.resources.batch_tokens)))

    def every_pooled(self) -> list[StepShape]:
        rows = _counts(self.resources.batch_tokens) if self.resources.pooled_pieces else ()
        return list(dict.fromkeys(self.pooled(count, 1) for count in rows))

    def every_prefill(self, *, samples: bool = False) -> list[StepShape]:
        counts = _counts(self.resources.batch_tokens)
        return list(dict.fromkeys(self.prefill(rows, 1, samples=samples) for rows in counts))

    def every_decode(self, end: int = 1) -> list[StepShape]:
        sizes = product(range(1, self.resources.slots + 1), range(1, self.mixed_lane_rows + 1))
        return list(dict.fromkeys(self.decode(sequences, lane_rows, end) for sequences, lane_rows in sizes))

    def every_mixed(self, end: int = 1) -> list[StepShape]:
        rows = _counts(self._most_mixed_rows) if self.resources.slots > 1 else ()
        return list(dict.fromkeys(self.mixed(count, pieces, end) for count in rows for pieces in (1, 2)))

    def _shared_depth(self, end: int) -> int:
        depth = self._least_depth
        while depth < end:
            depth *= 4
        return depth


def _rows(count: int, most: int) -> int:
    """Above 1,024 rows, each bucket is a half or a third more than the last."""
    if count <= 1024:
        return row_bucket(count)
    rows = ceil_power_of_two(count)
    return min(rows * 3 // 4 if count <= rows * 3 // 4 else rows, row_bucket(most))


def _counts(most: int) -> Iterator[int]:
    """A count of rows in each bucket up to `most`, the largest first."""
    yield most
    yield from (count for count in range(most - 1, 0, -1) if count == row_bucket(count))
