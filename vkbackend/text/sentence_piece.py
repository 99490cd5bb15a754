"""SentencePiece's BPE with byte fallback, as in Llama 2, Mistral and Gemma."""

import re

import numpy as np

from vkbackend.text.merging import merge_pairs
from vkbackend.text.vocabulary import Vocabulary

_SPACE = "\u2581"


class SentencePiece:
    default_bos, default_eos = 1, 2
    default_add_bos = True

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.adds_space = vocabulary.setting("add_space_prefix", True)
        self._ids = vocabulary.ids
        self._unknown = vocabulary.token_id("unknown", 0) or 0
        _, ranks = np.unique(-vocabulary.numbers("scores", 0.0), return_inverse=True)
        self._ranks = dict(zip(vocabulary.tokens, ranks.tolist(), strict=True))
        # The format merges over the whole text. Cutting before a space changes nothing unless some token has the
        # preceding character before a space, and lets each distinct word be merged once.
        joiners = {
            part[-1] for token in vocabulary.tokens if _SPACE in token[1:] for part in token.split(_SPACE)[:-1] if part
        }
        self._word_start = re.compile(f"(?<![{_SPACE}{re.escape(''.join(joiners))}])(?={_SPACE})")

    def split(self, text: str) -> list[str]:
        return self._word_start.split((" " * self.adds_space + text).replace(" ", _SPACE))

    def encode_word(self, word: str) -> list[int]:
        ids = self._ids
        result = []
        for symbol in merge_pairs(word, self._ranks, ""):
            if symbol in ids:
                result.append(ids[symbol])
            else:
                result += [ids.get(f"<0x{byte:02X}>", self._unknown) for byte in symbol.encode()]
        return result

    def token_bytes(self, token: str) -> bytes:
        return token.replace(_SPACE, " ").encode()
