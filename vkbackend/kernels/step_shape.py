"""All that a step's dispatches depend on. Positions, counts and pages are in the step buffer instead."""

from typing import NamedTuple

from vkbackend.kernels.target import ceil_power_of_two

BRIEF = 512
"""A prompt that ends within this depth has steps of its own, whose attention is bound by latency."""


class SpanGroup(NamedTuple):
    """Spans that the same dispatches serve. See shaders/include/spans.glsl."""

    first: int
    spans: int
    span_rows: int
    """The most that one span has."""
    ragged: bool = False
    stepwise: bool = True
    """Whether recurrent state is kept after each token, as decoding and drafts need."""

    @property
    def lanes(self) -> int:
        """The spans that lie side by side in attention's tensors. A ragged group's lie end to end."""
        return 1 if self.ragged else self.spans

    @property
    def rows(self) -> int:
        return self.lanes * self.span_rows

    def parameters(self) -> dict[str, int]:
        return {"first_span": self.first, "spans": self.spans, "span_rows": 0 if self.ragged else self.span_rows}


class StepShape(NamedTuple):
    rows: int = 1
    """Of all spans together."""
    depth: int = 1
    """No key lies at or past this position."""
    every_row: bool = False
    """Whether the output of every row is wanted, or only of each span's last."""
    lanes: int = 1
    """Spans of equally many rows, which come first."""
    draft_rows: int = 0
    """The rows of each lane where it has a token and drafts, which may be taken back."""
    pieces: int = 0
    """Spans of any length after the lanes, in a mixed step. They start right after the lanes in use."""
    rotated: bool = False
    """Whether some sequence starts in a later segment than the pool's first."""
    image: bool = False
    """Whether its rows are an image's."""

    @property
    def groups(self) -> list[SpanGroup]:
        """The pieces come last, so that their results replace the padding of lanes that aren't in use."""
        if self.pieces:
            pieces = SpanGroup(self.lanes, self.pieces, self.rows, ragged=True, stepwise=False)
            return [SpanGroup(0, self.lanes, self.output_rows), pieces] if self.lanes else [pieces]
        rows = self.rows // self.lanes
        return [SpanGroup(0, self.lanes, rows, stepwise=rows == 1 or bool(self.draft_rows))]

    @property
    def output_rows(self) -> int:
        """The rows of logits that each span has."""
        return self.draft_rows or 1

    @property
    def drops_rows(self) -> bool:
        """Whether it has rows whose output isn't wanted."""
        return not self.every_row and not self.groups[-1].stepwise

    @property
    def spans(self) -> int:
        return self.lanes + self.pieces

    @classmethod
    def covering(cls, position: int, count: int, every_row: bool = False) -> "StepShape":
        """For one span."""
        return cls(row_bucket(count), depth_bucket(position + count), every_row)


def row_bucket(count: int) -> int:
    """The rows of the program that runs `count` tokens."""
    return count if count <= 4 else ceil_power_of_two(count) if count <= 128 else -(-count // 128) * 128


def depth_bucket(end: int, least: int = 256) -> int:
    """The depth of the program that reaches `end` keys."""
    depth = max(least, ceil_power_of_two(end))
    return depth * 3 // 4 if depth > max(least, 4096) and end <= depth * 3 // 4 else depth
