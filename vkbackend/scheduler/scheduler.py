"""Continuous batching: each step has a token of every sequence that decodes, and then pieces of prompts."""

from collections.abc import Collection, Mapping
from collections.abc import Sequence as Items

from vkbackend.scheduler.batch import Batch, Copy, Resources, Span
from vkbackend.scheduler.cache import WORTH_SHARING, CacheManager, Prefix
from vkbackend.scheduler.prefix_tree import common_length
from vkbackend.scheduler.request import Finish, Request
from vkbackend.scheduler.sequence import Sequence


class Scheduler:
    """Batches complete in the order in which they were scheduled, and the next may be scheduled before then."""

    def __init__(self, resources: Resources) -> None:
        self.resources = resources
        self.cache = CacheManager(resources)
        self.waiting: list[Sequence] = []
        self.running: list[Sequence] = []
        """The oldest first."""
        self._in_flight = 0
        self._needs_host = False
        """Whether the host must see the results of the batches in flight before another is scheduled."""
        self._decodes_waited = False
        self._within_image: Sequence | None = None
        """The sequence that has been given only a part of an image so far."""

    def add(self, request: Request, *, pauses: bool = False) -> Sequence:
        """One that `pauses` gets its slot and pages, and then no step until `resume`."""
        self.waiting.append(sequence := Sequence(request, self.resources.context, pauses))
        return sequence

    def skip_to(self, sequence: Sequence, position: int) -> None:
        """Notes that the engine has filled a paused sequence's pages and slot up to this position."""
        sequence.position = position
        sequence.cached = sequence.cached if sequence.has_run else position
        self.cache.publish(sequence)
        if self.resources.stateful:
            self.cache.save(sequence)

    def resume(self, sequence: Sequence, stops: Collection[int] = ()) -> None:
        sequence.paused, sequence.stops = False, stops

    def take_copies(self) -> list[Copy]:
        """Returns what must be copied before anything else touches the cache."""
        copies = self.cache.copies[:]
        self.cache.copies.clear()
        return copies

    def finish(self, sequence: Sequence, finish: Finish) -> None:
        """Ends a sequence at once. A batch in flight may still run it, to no effect. A failed one isn't cached."""
        sequence.finish = finish
        if sequence in self.running:
            self.running.remove(sequence)
            self.cache.release(sequence, trusted=finish != "failed")
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def schedule(self) -> Batch | None:
        """Returns None when there is nothing to run, or nothing until a batch completes."""
        if self._needs_host or not self._make_room():
            return None
        self._admit()
        ready = [sequence for sequence in self.running if not sequence.paused]
        decoding = [sequence for sequence in ready if sequence.decodes]
        prompts = [sequence for sequence in ready if sequence.to_feed and not sequence.decodes]
        if not decoding and not prompts:
            return None
        drafts = {sequence: self._draft_room(sequence) for sequence in decoding}
        # Every page is taken by now. The checkpoints that the spans add are copied after the step, with the next batch.
        copies = self.take_copies()

        # The shortest prompt goes first, and one that is passed over counts as that much shorter.
        # But the device holds one image's embeddings, so an image that has begun is finished before all else.
        prompts.sort(key=lambda sequence: (sequence is not self._within_image, sequence.to_feed - sequence.passed_over))
        # Images, texts to embed and logits for every row have steps of their own, in turn with those that decode.
        alone = bool(prompts and prompts[0].runs_apart and not (decoding and self._decodes_waited))
        self._decodes_waited = alone
        decodes = [] if alone else [self._span(sequence, 1, drafts[sequence]) for sequence in decoding]
        pieces = self._pieces(self._sharing_a_step(prompts, alone), len(decodes))
        if alone:
            sequence = pieces[0].sequence
            self._within_image = sequence if pieces[0].image and sequence.image_at(sequence.position) else None
        rows = sum(span.length for span in pieces)
        for sequence in set(prompts).difference(span.sequence for span in pieces):
            sequence.passed_over += rows

        batch = Batch(copies, decodes, pieces)
        self._in_flight += 1
        self._needs_host = (
            (alone and not pieces[0].image)
            or (bool(self.resources.drafts) and any(span.samples for span in batch.spans))
            or (batch.supervised and not self.resources.samples_late)
        )
        return batch

    def complete(self, batch: Batch, sampled: Mapping[Sequence, Items[int]]) -> None:
        """`sampled` has one token for each span that samples, after any of its drafts that were right."""
        self._in_flight -= 1
        self._needs_host &= bool(self._in_flight)
        for span in batch.spans:
            sequence = span.sequence
            if sequence.finish:
                continue
            if span.samples:
                sequence.awaited -= 1
                for index, token in enumerate(sampled[sequence]):
                    if not sequence.finish:
                        sequence.position += index > 0
                        sequence.append(token)
            elif not sequence.max_tokens and span.position + span.length == len(sequence.tokens):
                sequence.finish = "length"
            if sequence.finish:
                self.finish(sequence, sequence.finish)
            else:
                self.cache.publish(sequence)

    def restart(self, resources: Resources | None = None) -> None:
        """Forgets the cache and the batches in flight, after a failure. Running sequences are computed again."""
        self.resources = resources or self.resources
        for sequence in self.running:
            sequence.slot, sequence.pages, sequence.position, sequence.awaited = None, [], 0, 0
        self.cache, self.waiting, self.running = CacheManager(self.resources), self.running + self.waiting, []
        self._in_flight, self._needs_host = 0, False

    def _make_room(self) -> bool:
        """Gives each sequence a page for its next token. Where there is none, the newest gives its own up and waits."""
        for sequence in list(self.running):
            while (
                sequence.decodes and sequence in self.running and not self.cache.grow(sequence, sequence.position + 1)
            ):
                if self._in_flight:  # its tokens must be known, and some sequence may yet finish
                    return False
                self.cache.release(newest := self.running.pop())
                self.waiting.insert(0, newest)
        return True

    def _admit(self) -> None:
        """In order of arrival. One that doesn't fit holds back those behind it, or it might wait for ever."""
        for sequence in list(self.waiting) if self.cache.free_slots else ():
            if self._follows(sequence):
                continue
            prefix = self.cache.find(sequence)
            if self._finds_leader(sequence, prefix):
                continue
            if not self.cache.admit(sequence, prefix):
                return
            self.waiting.remove(sequence)
            self.running.append(sequence)
            sequence.paused = sequence.pauses
            sequence.cached = sequence.position if sequence.cached is None else sequence.cached
            if not self.cache.free_slots:
                return

    def _follows(self, sequence: Sequence) -> bool:
        if not sequence.leader:
            return False
        leader, shared = sequence.leader
        return leader.slot is not None and leader.position < shared

    def _finds_leader(self, sequence: Sequence, prefix: Prefix) -> bool:
        """A sequence waits, once, for another that is about to compute more of its prompt than is cached."""
        least = prefix.length + WORTH_SHARING
        can_share = not self.resources.stateful or self.cache.checkpoints.can_save
        if sequence.leader or sequence.reusable < least or not can_share:
            return False
        for other in self.running:
            if other.request.keep and other.to_feed > 1:
                shared = min(common_length(sequence.tokens, other.tokens), sequence.reusable)
                if shared >= least and shared > other.position:
                    sequence.leader, least = (other, shared), shared + 1
        if sequence.leader:
            sequence.leader[0].checkpoint_at.add(sequence.leader[1])
        return bool(sequence.leader)

    def _draft_room(self, sequence: Sequence) -> int:
        """Drafts take only pages that nobody needs. Mirostat has none, as each of its draws depends on the last."""
        serial = sequence.request.supervised or sequence.request.sampling.mirostat
        room = 0 if serial else min(self.resources.drafts, sequence.to_sample - 1)
        self.cache.grow(sequence, sequence.position + 1 + room)
        return min(room, len(sequence.pages) * self.resources.page_tokens - sequence.position - 1)

    def _sharing_a_step(self, prompts: list[Sequence], alone: bool) -> list[Sequence]:
        if not alone:
            return [sequence for sequence in prompts if not sequence.runs_apart][: self.resources.pieces]
        if prompts[0].request.pooled:
            return [sequence for sequence in prompts if sequence.request.pooled][: self.resources.pooled_pieces]
        return prompts[:1]

    def _pieces(self, prompts: list[Sequence], decodes: int) -> list[Span]:
        """Prompts get the rows that the others leave, and never less than half a step."""
        most = self.resources.batch_tokens
        rows, pieces = max(most - decodes * (1 + self.resources.drafts), (most + 1) // 2), []
        for sequence in prompts:
            if length := self._piece_length(sequence, rows):
                pieces.append(self._span(sequence, length))
                rows -= length
        return pieces

    def _piece_length(self, sequence: Sequence, rows: int) -> int:
        """A piece ends at each edge of an image, and wherever state is saved, unless its tokens must stay together."""
        position, image = sequence.position, sequence.image_at(sequence.position)
        if self.resources.whole_texts:
            return sequence.to_feed if sequence.to_feed <= rows else 0
        if image and self.resources.whole_images:
            return image.end - position
        edges = (edge for each in sequence.request.images for edge in (each.start, each.end))
        stops = (*sequence.stops, *edges, self.cache.next_checkpoint(sequence) or 0)
        return min([rows, sequence.to_feed, *(stop - position for stop in stops if stop > position)])

    def _span(self, sequence: Sequence, length: int, drafts: int = 0) -> Span:
        assert sequence.slot is not None
        samples, announced = length == sequence.to_feed and sequence.to_sample > 0, sequence.announced_pages
        pages = [node.place.number for node in sequence.pages[announced:]]
        span = Span(
            sequence, sequence.slot, sequence.position, length, samples, drafts, announced, pages, not announced
        )
        saves = self.cache.next_checkpoint(sequence) == sequence.position + length <= len(sequence.tokens)
        sequence.position, sequence.has_run = sequence.position + length, True
        sequence.awaited += samples
        sequence.announced_pages = len(sequence.pages)
        self.cache.publish(sequence)
        if saves:
            self.cache.save(sequence)
        return span
