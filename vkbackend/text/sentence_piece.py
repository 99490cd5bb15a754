"""SentencePiece's BPE with byte fallback, as in Llama 2, Mistral and Gemma 3, and Gemma 4's variant of it."""

import re
from collections.abc import Iterable

import numpy as np

from vkbackend.text.merging import merge_pairs, rank_merges
from vkbackend.text.vocabulary import Vocabulary

_SPACE = "\u2581"


class SentencePiece:
    default_bos: int | None = 1
    default_eos: int | None = 2
    default_add_bos = True

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.adds_space = vocabulary.setting("add_space_prefix", True)
        self._ids = vocabulary.ids
        self._unknown = vocabulary.token_id("unknown", 0) or 0
        _, ranks = np.unique(-vocabulary.numbers("scores", 0.0), return_inverse=True)
        self._ranks = dict(zip(vocabulary.tokens, ranks.tolist(), strict=True))
        self._word_start = re.compile(_word_start(vocabulary.tokens))

    def split(self, text: str) -> list[str]:
        return self._word_start.split((" " * self.adds_space + text).replace(" ", _SPACE))

    def encode_word(self, word: str) -> list[int]:
        return self._with_byte_fallback(merge_pairs(word, self._ranks, ""))

    def _with_byte_fallback(self, symbols: list[str]) -> list[int]:
        ids = self._ids
        result = []
        for symbol in symbols:
            if symbol in ids:
                result.append(ids[symbol])
            else:
                result += [ids.get(f"<0x{byte:02X}>", self._unknown) for byte in symbol.encode()]
        return result

    def token_bytes(self, token: str) -> bytes:
        return token.replace(_SPACE, " ").encode()


class Gemma4BPE(SentencePiece):
    """Ranks pairs by a list of merges instead of by scores, and never merges into or out of a run of newlines."""

    default_bos = default_eos = None

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.adds_space = False
        self._ids = vocabulary.ids
        self._unknown = vocabulary.token_id("unknown", 0) or 0
        merges = vocabulary.strings("merges")
        self._ranks = rank_merges(merges)
        joined = (merge.replace(" ", "") for merge in merges if f" {_SPACE}" in merge)
        self._word_start = re.compile(rf"{_word_start(joined)}|(?<=\n)(?!\n)|(?<!\n)(?=\n)")

    def encode_word(self, word: str) -> list[int]:
        if word.startswith("\n") and word in self._ids:
            return [self._ids[word]]
        return self._with_byte_fallback(merge_pairs(word, self._ranks, " "))


def _word_start(tokens: Iterable[str]) -> str:
    """A pattern for the places before a space that none of `tokens` spans.

    The format merges over the whole text. Cutting there changes nothing, and lets each distinct word be merged once.
    """
    joiners = {part[-1] for token in tokens if _SPACE in token[1:] for part in token.split(_SPACE)[:-1] if part}
    return f"(?<![{_SPACE}{re.escape(''.join(joiners))}])(?={_SPACE})"
