"""The programs that an engine runs, as lists of dispatches, and the buffers that join them to the host."""

from collections.abc import Iterable, Iterator, Sequence
from enum import Enum
from functools import cached_property

from vkalloc import align_up
from vkbackend.device import gate
from vkbackend.graph.dispatch import Dispatch
from vkbackend.graph.scratch import scratch_for
from vkbackend.graph.tensor import Role, Tensor
from vkbackend.kernels.attention import SHORT_ROWS
from vkbackend.kernels.builder import Builder
from vkbackend.kernels.chain import chain_words
from vkbackend.kernels.rows import copy, patch
from vkbackend.kernels.sampling import adjust, constrain, penalize, sample
from vkbackend.kernels.step import StepLayout
from vkbackend.kernels.step_shape import StepShape, row_bucket
from vkbackend.kernels.target import Target, ceil_div, ceil_power_of_two, floor_power_of_two
from vkbackend.kernels.weights import ROW_MULTIPLE, repack
from vkbackend.models.decoder import Decoder
from vkbackend.models.inventory import Inventory
from vkbackend.models.layers.blocks import Attending
from vkbackend.planning.prefix_storage import PrefixStorage
from vkbackend.planning.step_buckets import SHALLOW, StepBuckets
from vkbackend.scheduler.batch import Copy
from vkbackend.settings import MAX_REPEAT_LAST_N

RESULT_RING = 64
_TRANSFER_BYTES = 32 << 20
_PATCH_BYTES, _PATCHES = 64 << 10, 3
_RING_BYTES = 512 << 10
_WEIGHTS = Role.WEIGHTS, Role.HOST_WEIGHTS


class Output(Enum):
    """What a step leaves behind, besides the cache."""

    NOTHING = 0
    TOKEN = 1
    """After any masks, which come from the second transfer buffer, and penalties. Raw logits go to the first."""
    PLAIN_TOKEN = 2
    """With neither, which saves a lone sequence two dispatches."""
    HIDDEN_ROWS = 3
    DRAFT = 4
    """Only the draft head runs."""
    CHAINED_TOKEN = 5
    """As TOKEN, but a span may have a chain of the rarer samplers."""
    POOLED = 6
    """The pooler's rows go to the host."""


class StepGraphs:
    def __init__(self, model: Decoder, store: Inventory, target: Target, buckets: StepBuckets, layers: range) -> None:
        """For the layers on one device."""
        self.model, self.store, self.target, self.buckets, self.layers = model, store, target, buckets, layers
        self.resources, self.batch_tokens = buckets.resources, buckets.resources.batch_tokens
        self.samples = layers.stop == len(model.blocks)
        limits, rows, context = target.limits, row_bucket(self.batch_tokens), store.context
        most_bytes = min(_TRANSFER_BYTES, limits.max_binding, context.block_size)
        self.storage = PrefixStorage(store.slots, self.resources, most_bytes)

        ahead, ring_share = max(rows, context.versions), min(_RING_BYTES, most_bytes // 16) // (4 * context.slots)
        self.layout = StepLayout(
            ring_tokens=max(ceil_power_of_two(ahead + MAX_REPEAT_LAST_N), floor_power_of_two(1 + ring_share)),
            pages=ceil_div(context.capacity, store.slots.pool.page_tokens),
            spans=max(ceil_power_of_two(context.slots), context.slots - 1 + self.resources.pieces),
            slots=context.slots,
            chain_words=chain_words(model.vocab_size),
        )
        self.look_back = self.layout.ring_tokens - ahead
        """The most earlier tokens that a sampler can read."""
        self.state = Tensor.new(Role.SCRATCH, 1, self.layout.size, 1)
        self.hidden = Tensor.new(Role.SCRATCH, rows if self.samples else 1, model.width)
        # Several of each, so that the host fills one while the device reads another.
        self.patches = [Tensor.new(Role.HOST, 1, min(_PATCH_BYTES, most_bytes) // 16 * 16, 1) for _ in range(_PATCHES)]
        row_bytes = 4 * (model.output.columns if model.generates else ROW_MULTIPLE)
        weights = [buffer.size for buffer in store.buffers if buffer.role in _WEIGHTS]
        self.projector, stores = model.projector if store.projector else None, [store, *store.companions]
        self._matrices = [matrix for each in stores for matrix in each.matrices.values()]
        least = max(context.slots * row_bytes, *(table.size for each in stores for table, _ in each.tables))
        least = max(least, *(16 * 4 * matrix.width for matrix in self._matrices))
        transfer_bytes = min(max(min(most_bytes, align_up(sum(weights), 1024)), least), limits.max_binding) // 16 * 16
        self.transfers = [Tensor.new(Role.HOST, 1, transfer_bytes, 1) for _ in range(2)]
        self.largest_temporary = 0
        self.results = Tensor.new(Role.HOST, context.slots, RESULT_RING)
        limits.check_binding(context.slots * row_bytes, "a row of logits for each sequence")
        self.logit_rows = min(floor_power_of_two(transfer_bytes // row_bytes), floor_power_of_two(rows), 128)
        self.pooled = None
        if (pooler := model.pooler) and self.samples:
            count = buckets.pooled(self.batch_tokens, 1).rows if pooler.reduction is None else row_bucket(context.slots)
            self.pooled = Tensor.new(Role.HOST, count, pooler.columns)

        self.handoff: list[Tensor] = []
        """What comes from the device before, and then what goes to the next."""
        if len(layers) < len(model.blocks):
            shapes = *buckets.every_prefill(), *buckets.every_decode(), *buckets.every_mixed(), *buckets.every_pooled()
            largest = self.builder(StepShape(max(shape.rows for shape in shapes)))
            self.handoff = [Tensor.new(Role.HOST, each.rows, each.width) for each in model.resume(largest)]
        self.relay = None if self.samples else Tensor.new(Role.HOST, 2 + 2 * context.slots, 2)
        """A patch that each step starts with. It brings the tokens that the last device has sampled."""

    @property
    def tensors(self) -> list[Tensor]:
        on_host = *self.patches, *self.transfers, self.results, *self.handoff, *filter(None, [self.relay, self.pooled])
        return [
            self.state,
            self.hidden,
            *on_host,
            *self.storage.tensors,
            *(self.projector.tensors if self.projector else ()),
        ]

    def work(self, start: int, end: int) -> float:
        """The operations for these positions. Attention's share grows with depth, and the time left with it."""
        for_weights, for_each_key = self._flops_per_token
        return (end - start) * (for_weights + for_each_key * (start + end) / 2)

    @cached_property
    def _flops_per_token(self) -> tuple[int, int]:
        """For the weights, and for each key attended to."""
        dispatches = self.step(StepShape(), Output.NOTHING).dispatches
        blocks = self.model.blocks[self.layers.start : min(self.layers.stop, self.model.last_writer)]
        layers = (mix.heads for mix, _ in blocks if isinstance(mix, Attending))
        growing = (layer.heads * layer.cache.format.head_size for layer in layers if not layer.cache.format.sliding)
        return sum(dispatch.flops for dispatch in dispatches), 4 * sum(growing)

    def builder(self, shape: StepShape | None = None) -> Builder:
        return Builder(self.target, self.state, shape)

    def step(self, shape: StepShape, output: Output, *, abridged: bool = False) -> Builder:
        g, vocabulary = self.builder(shape), self.model.vocab_size
        g.abridged = abridged
        if output is Output.DRAFT:
            drafter = self.model.draft_head
            assert drafter
            sample(g, drafter.logits(g), min(vocabulary, drafter.vocab_size), self.results, draft=True)
            return g
        if output is Output.NOTHING and self.samples:
            self.model.fill_caches(g, self._inputs(g), self.layers)
            return g
        hidden = self.model.run(g, self._inputs(g), self.layers)
        if not self.samples:
            for carried, outbox in zip(self.model.carried(hidden), self.handoff, strict=True):
                copy(g, carried, outbox, carried.size)
        elif output is Output.HIDDEN_ROWS:
            copy(g, hidden, self.hidden, hidden.size)
        elif output is Output.POOLED:
            assert self.model.pooler and self.pooled
            pooled = self.model.pooler(g, self.model.normalised(g, hidden))
            copy(g, pooled, self.pooled, pooled.size)
        else:
            logits, chains = self.model.logits(g, hidden), self.layout if output is Output.CHAINED_TOKEN else None
            if output is not Output.PLAIN_TOKEN:
                constrain(g, logits, vocabulary, masks=self.transfers[1], reported=self.transfers[0])
                g.dispatches[-1] = g.dispatches[-1]._replace(starts_tail=True)
                penalize(g, logits, MAX_REPEAT_LAST_N)
            if chains:
                adjust(g, logits, vocabulary, chains)
            sample(g, logits, vocabulary, self.results, chains=chains)
        return g

    def apply_patch(self, changes: Tensor) -> Builder:
        patch(g := self.builder(), changes)
        return g

    def copy_places(self, copies: Iterable[Copy]) -> Builder:
        g, regions = self.builder(), self.storage.regions
        for source, target, position in copies:
            for here, there in zip(regions(source, position), regions(target, position), strict=True):
                copy(g, here.tensor, there.tensor, here.size, here.start, there.start)
        return g

    def read_logits(self, first_row: int, rows: int) -> Builder:
        """From the hidden rows that a step kept, to the first transfer buffer."""
        g = self.builder()
        hidden = g.temporary(rows, self.model.width)
        copy(g, self.hidden, hidden, hidden.size, source_start=first_row * hidden.row_bytes)
        logits = self.model.logits(g, hidden)
        copy(g, logits, self.transfers[0], logits.size)
        return g

    def arena_sizes(self) -> list[int]:
        """Returns the scratch for any program, once every program has passed the gate."""
        self.target.limits.check_binding(max(self.state.size, self.hidden.size), "a batch")
        programs = self._gated(self.every_program())
        # Weights pass through scratch on their way in.
        sizes, self.largest_temporary = scratch_for(programs, self.target.limits, least=self.transfers[0].size)
        return sizes

    def every_program(self) -> Iterator[Builder]:
        """Yields graphs that between them have every pipeline and the most scratch of any that a job can reach.

        Neither depends on the depth, beyond whether a few rows have a short cache. So shallow steps stand for all, and
        so does one block for others of its make.
        """
        yield from (self.step(shape, Output.POOLED, abridged=True) for shape in self.buckets.every_pooled())
        if self.model.generates:
            yield from self._generating_programs()
        for shape in self.buckets.every_image() if self.model.projector else ():
            yield self.step(shape, Output.NOTHING, abridged=True)
        if projector := self.projector:
            yield from (projector.graph(self.target, bucket, abridged=True) for bucket in projector.every_bucket())
        g = self.apply_patch(self.patches[0])
        for matrix in {matrix.parts[0].type: matrix for matrix in self._matrices}.values():
            repack(g, self.transfers[0], matrix.parts[0], matrix.width, 0, ROW_MULTIPLE)
        yield g

    def _generating_programs(self) -> Iterator[Builder]:
        buckets = self.buckets
        for shape in _short_and_long(buckets.every_prefill()):
            yield self.step(shape._replace(every_row=True), Output.HIDDEN_ROWS, abridged=True)
            if shape.rows <= self.logit_rows and self.samples:
                yield self.read_logits(0, shape.rows)
        for shape in _short_and_long(buckets.every_decode()):
            yield self.step(shape, Output.TOKEN, abridged=True)
            if self.model.draft_head and self.samples and not shape.draft_rows:
                yield self.step(shape, Output.DRAFT, abridged=True)
        # A lone prompt ends as a single row.
        for shape in (*buckets.every_prefill(), *buckets.every_mixed(SHALLOW + 1)):
            yield from (
                self.step(shape._replace(depth=depth), Output.TOKEN, abridged=True) for depth in (1, 2 * SHALLOW)
            )
        yield self.step(buckets.decode(1, 1, 1), Output.CHAINED_TOKEN, abridged=True)

    def usual_steps(self) -> list[tuple[StepShape, Output]]:
        """Those of a server's traffic, up to a depth that most requests stay within."""
        buckets, context = self.buckets, self.resources.context
        if self.model.pooler:
            return [(shape, Output.POOLED) for shape in buckets.every_pooled()]
        shapes = [*buckets.every_prefill(), *buckets.every_prefill(samples=True), *buckets.every_decode()]
        for end in (min(end, context) for end in (SHALLOW // 4, SHALLOW // 2, SHALLOW, SHALLOW + 1)):
            shapes += [*buckets.every_mixed(end), *(each for each in buckets.every_decode(end) if not each.draft_rows)]
        steps = [(shape, Output.TOKEN) for shape in shapes if shape.lanes == 1 or shape.pieces or not shape.draft_rows]
        steps += [(shape, Output.PLAIN_TOKEN) for shape in shapes if shape.rows == 1]
        return list(dict.fromkeys([*steps, (shapes[0], Output.NOTHING)]))

    def _inputs(self, g: Builder) -> Tensor:
        if self.relay:
            patch(g, self.relay)
        if not self.layers.start:
            return self.model.embed(g)
        carried = self.model.resume(g)
        for inbox, tensor in zip(self.handoff, carried, strict=True):
            copy(g, inbox, tensor, tensor.size)
        return carried[0]

    def _gated(self, programs: Iterable[Builder]) -> Iterator[Sequence[Dispatch]]:
        """A plan that fits must run, so what the gate would refuse at a step is refused now."""
        for g in programs:
            for dispatch in g.dispatches:
                gate.check_pipeline(self.target.capabilities, dispatch.pipeline)
                gate.check_parameters(dispatch.pipeline, dispatch.parameters)
            yield g.dispatches


def _short_and_long(shapes: Iterable[StepShape]) -> Iterator[StepShape]:
    for shape in shapes:
        yield from (shape._replace(depth=depth) for depth in ((1, 2 * SHALLOW) if shape.rows <= SHORT_ROWS else (1,)))
