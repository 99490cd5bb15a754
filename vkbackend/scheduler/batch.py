"""What the scheduler has to share out, and the batches that it hands to the engine."""

from collections.abc import Sequence as Items
from enum import Enum
from typing import NamedTuple

from vkbackend.scheduler.request import Image
from vkbackend.scheduler.sequence import Sequence


class Resources(NamedTuple):
    context: int
    """The most tokens of one sequence."""
    page_tokens: int
    segment_pages: int
    segments: int = 1
    slots: int = 1
    """Sequences that run at once."""
    batch_tokens: int = 512
    pieces: int = 1
    """The most prompts that share a step."""
    drafts: int = 0
    stateful: bool = False
    """Whether later tokens overwrite some state, so that a sequence can start only from a checkpoint."""
    exact_tail: bool = False
    """Whether a page is written only once a further page of tokens has followed it, as in kvarn4."""
    checkpoints: int = 0
    host_checkpoints: int = 0
    host_pages: int = 0
    saves: bool = False
    """Whether contexts go to and from files."""
    samples_late: bool = False
    """Whether a step can start before the host has its masks, and wait for them at its logits."""
    pooled_pieces: int = 0
    """The most texts to embed or rank that share a step."""
    whole_texts: bool = False
    """Whether a prompt's tokens see one another both ways, so that they must share a step."""
    whole_images: bool = False
    """Likewise for an image's."""


class Store(Enum):
    PAGE = "page"
    HOST_PAGE = "host page"
    SLOT = "slot"
    CHECKPOINT = "checkpoint"
    HOST_CHECKPOINT = "host checkpoint"


class Place(NamedTuple):
    store: Store
    number: int


class Copy(NamedTuple):
    """Of a page, or of a sequence's state."""

    source: Place
    target: Place
    position: int = 0
    """The tokens that the state has seen."""


class Span(NamedTuple):
    """Consecutive tokens of one sequence in one step."""

    sequence: Sequence
    slot: int
    position: int
    length: int
    samples: bool
    """Whether the token after it is sampled."""
    drafts: int
    """The most drafts that may follow it. Their pages are there."""
    first_new_page: int
    new_pages: Items[int]
    """The part of its page table that no earlier span has brought."""
    is_first: bool
    """Whether its sequence has just been given the slot."""

    @property
    def image(self) -> Image | None:
        """The image that all its tokens belong to, if any does."""
        return self.sequence.image_at(self.position)


class Batch(NamedTuple):
    copies: Items[Copy]
    """These come first, in order."""
    decodes: Items[Span]
    """Each is one token, which may still be on its way from the step before."""
    pieces: Items[Span]
    """Of prompts."""

    @property
    def spans(self) -> list[Span]:
        return [*self.decodes, *self.pieces]

    @property
    def supervised(self) -> bool:
        """Whether the host has a part in some token that it samples."""
        return any(span.samples and span.sequence.request.supervised for span in self.spans)
