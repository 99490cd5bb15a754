"""Byte-level BPE, as in GPT-2, Llama 3 and Qwen."""

from vkbackend.text.merging import merge_pairs, rank_merges
from vkbackend.text.pre_tokenizers import find_pre_tokenizer
from vkbackend.text.vocabulary import Vocabulary

# Tokens spell bytes as visible characters: a visible Latin-1 byte is itself, and the others count up from U+0100.
_HIDDEN_BYTES = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_CHARACTERS = [chr(0x100 + _HIDDEN_BYTES.index(byte) if byte in _HIDDEN_BYTES else byte) for byte in range(256)]
_BYTES = {character: bytes([byte]) for byte, character in enumerate(_CHARACTERS)}


class ByteLevelBPE:
    default_bos = default_eos = None
    adds_space = False

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._ids = vocabulary.ids
        self._rules = find_pre_tokenizer(vocabulary.setting("pre", "") or "default")
        self.default_add_bos = self._rules.add_bos
        self._ranks = rank_merges(vocabulary.strings("merges"))

    def split(self, text: str) -> list[str]:
        return self._rules.split(text)

    def encode_word(self, word: str) -> list[int]:
        ids = self._ids
        spelled = word.encode().decode("latin-1").translate(_CHARACTERS)
        if self._rules.whole_words and spelled in ids:
            return [ids[spelled]]
        result = []
        for symbol in merge_pairs(spelled, self._ranks, " "):
            if symbol in ids:
                result.append(ids[symbol])
            else:  # some vocabularies lack a few control bytes, which no tokenizer can then encode
                result += [ids[character] for character in symbol if character in ids]
        return result

    def token_bytes(self, token: str) -> bytes:
        return b"".join([_BYTES.get(character) or character.encode() for character in token])
