"""Text to tokens and back."""

from vkbackend.text.reading import read_text
from vkbackend.text.stream import TextStream
from vkbackend.text.tokenizer import Tokenizer

__all__ = ["TextStream", "Tokenizer", "read_text"]
