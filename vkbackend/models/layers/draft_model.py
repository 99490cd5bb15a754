"""A smaller model that guesses the next tokens. It shares the step buffer and the page tables of the one it serves."""

from vkbackend.graph.tensor import Tensor
from vkbackend.kernels.builder import Builder
from vkbackend.models.decoder import Decoder
from vkbackend.models.hyperparameters import Hyperparameters

# Sizes of one family pad their vocabularies differently.
_MOST_PADDING = 512


class DraftModel:
    def __init__(self, model: Decoder) -> None:
        self._model, self._layers, self.vocab_size = model, range(len(model.blocks)), model.vocab_size

    def follow(self, g: Builder, _: Tensor) -> None:
        """Reads the step's tokens too, so that its cache holds all that the other's does."""
        self._model.fill_caches(g, self._model.embed(g), self._layers)

    def logits(self, g: Builder) -> Tensor:
        return self._model.logits(g, self._model.run(g, self._model.embed(g), self._layers))


def require_same_vocabulary(draft: Hyperparameters, model: Hyperparameters) -> None:
    ours, theirs = (list(each.metadata.get("tokenizer.ggml.tokens", ())) for each in (draft, model))
    differing = next((index for index, pair in enumerate(zip(ours, theirs, strict=False)) if pair[0] != pair[1]), None)
    if differing is not None or abs(len(ours) - len(theirs)) > _MOST_PADDING:
        how = f"{len(ours):,} tokens, not {len(theirs):,}" if differing is None else f"another token {differing}"
        raise draft.error(f"can't draft for this model, as its vocabulary has {how}; use one of the same family")
