"""The skeleton that every architecture fills: an embedding, blocks on a residual stream, and the output."""

from collections.abc import Callable, Hashable, Sequence
from typing import Protocol

from vkbackend.graph.tensor import Tensor
from vkbackend.kernels.attention import Sight
from vkbackend.kernels.builder import Builder
from vkbackend.kernels.encoding import take_image_rows
from vkbackend.kernels.linear import project
from vkbackend.kernels.rows import output_rows, rms_norm, skip_to_last, soft_cap
from vkbackend.kernels.weights import embed
from vkbackend.models.inventory import Inventory
from vkbackend.models.layers.blocks import Attending
from vkbackend.models.layers.pooling import Pooler
from vkbackend.models.vision.projector import Projector

Layer = Callable[[Builder, Tensor], None]
Block = tuple[Layer, Layer]


class Drafting(Protocol):
    vocab_size: int

    def follow(self, g: Builder, hidden: Tensor) -> None: ...

    def logits(self, g: Builder) -> Tensor: ...


class Decoder:
    generates = True
    """False for an encoder, which reads each text whole and has no logits."""
    draft_head: Drafting | None = None
    pooler: Pooler | None = None
    projector: Projector | None = None

    def __init__(self, store: Inventory, blocks: Sequence[Block], embedding_scale: float = 1.0) -> None:
        """Each block is a layer that mixes tokens, then one that works on each alone."""
        embedding = store.tensors.get("token_embd.weight")
        self.blocks, self.width = blocks, store.numbers.count("embedding_length")
        self.vocab_size = embedding.shape[0] if embedding else 0
        self.token_embd = store.matrix("token_embd.weight", self.vocab_size, self.width)
        if self.generates:
            self.output_norm = store.norm("output_norm.weight", self.width)
        tied = "output.weight" not in store.tensors
        self.output = self.token_embd if tied else store.matrix("output.weight", self.vocab_size, self.width)
        self.lookup_tables = [] if tied else [self.token_embd]
        """The matrices of which a token reads only one row."""
        self._embedding_scale, capped = embedding_scale, store.numbers.get("final_logit_softcapping")
        self._logit_cap = store.numbers.number("final_logit_softcapping") if capped else None
        self._makes = _makes(store, blocks)
        only_read = [isinstance(mix, Attending) and mix.heads.only_queries for mix, _ in blocks]
        self.last_writer = max(index for index, reads in enumerate(only_read) if not reads)
        """The last block with a cache or a state of its own."""

    def embed(self, g: Builder) -> Tensor:
        x = embed(g, self.token_embd, self._embedding_scale)
        if g.shape.image and self.projector:
            take_image_rows(g, x, self.projector.embeddings)
        return x

    @property
    def reads_images_whole(self) -> bool:
        """Whether an image's tokens see one another both ways, so that they must share a step."""
        sights = (mix.heads.sight for mix, _ in self.blocks if isinstance(mix, Attending))
        return bool(self.projector) and Sight.IMAGES in sights

    def resume(self, g: Builder) -> list[Tensor]:
        """Returns room for all that `carried` gave on the device before this one."""
        return [g.temporary(g.shape.rows, self.width)]

    def carried(self, x: Tensor) -> list[Tensor]:
        """What later blocks need of the earlier ones' work. The residual stream comes first."""
        return [x]

    def run(self, g: Builder, x: Tensor, layers: range) -> Tensor:
        """After the model's last block, only the rows whose output is wanted are left.

        Once a lone prompt has filled every cache, its last token goes on by itself.
        """
        if g.shape.drops_rows and g.shape.spans == 1 and self._stopping_layer(layers):
            self.fill_caches(g, x, layers)
            x = self._output_rows(g, x)
            g, layers = skip_to_last(g), range(self.last_writer, layers.stop)
        for index in self._distinct(layers) if g.abridged else layers:
            (mix, feed_forward), is_last = self.blocks[index], index == len(self.blocks) - 1
            mix(g, x)
            if is_last and not self.draft_head:
                x = self._output_rows(g, x)
            feed_forward(g, x)
            if is_last and self.draft_head:
                self.draft_head.follow(g, x)
                x = self._output_rows(g, x)
        return x

    def fill_caches(self, g: Builder, x: Tensor, layers: range) -> None:
        """For a step with no output. It stops as soon as later tokens have all that they need."""
        if mix := self._stopping_layer(layers):
            self.run(g, x, range(layers.start, self.last_writer))
            mix.fill_cache(g, x)
        else:
            self.run(g, x, layers)

    def _stopping_layer(self, layers: range) -> Attending | None:
        """The layer whose keys and values are the last thing that needs every row, if these layers have one."""
        mix = self.blocks[self.last_writer][0]
        return mix if isinstance(mix, Attending) and layers.stop == len(self.blocks) and not self.draft_head else None

    def _output_rows(self, g: Builder, x: Tensor) -> Tensor:
        return output_rows(g, x)

    def _distinct(self, layers: range) -> list[int]:
        """One block of each make, then the last. They need the same scratch as all of them, and are quicker to plan."""
        return [*{self._makes[index]: index for index in layers[:-1]}.values(), *layers[-1:]]

    @property
    def cuts(self) -> list[int]:
        """The blocks that can be a device's first. Layers that share a cache stay together."""
        users: dict[int, list[int]] = {}
        for index, (mix, _) in enumerate(self.blocks):
            if isinstance(mix, Attending):
                users.setdefault(id(mix.heads.cache), []).append(index)
        return [at for at in range(len(self.blocks)) if not any(each[0] < at <= each[-1] for each in users.values())]

    def normalised(self, g: Builder, hidden: Tensor) -> Tensor:
        """Returns the last block's result as the output matrix, or a pooling, reads it."""
        return rms_norm(g, hidden, self.output_norm, g.temporary(hidden.rows, hidden.width))

    def logits(self, g: Builder, hidden: Tensor) -> Tensor:
        # Rounding this one input to 8 bits would add half as much error as rounding all the others.
        logits = project(g, hidden, self.output, norm=self.output_norm, exact=True).tensor
        return soft_cap(g, logits, self._logit_cap) if self._logit_cap else logits


def _makes(store: Inventory, blocks: Sequence[Block]) -> list[Hashable]:
    """For each block, all that its dispatches depend on."""
    tensors: dict[str, list[object]] = {}
    for name, info in store.tensors.items():
        if name.startswith("blk."):
            number, _, role = name.removeprefix("blk.").partition(".")
            ways = name in store.rotations.names, name in store.offload.on_host
            tensors.setdefault(number, []).append((role, info.shape, info.type, *ways))
    formats = [(mix.heads.cache.format, mix.heads.sight) if isinstance(mix, Attending) else None for mix, _ in blocks]
    return [(format, *tensors[str(index)]) for index, format in enumerate(formats)]
