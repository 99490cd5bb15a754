from functools import cache

from gguf.vocab import bytes_to_unicode
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.text.vocabularies import in_memory
from vkbackend.text import TextStream

LONG_TOKENS = ["ab", "ba", "abc", "cab"]


@cache
def tokenizer():
    """An id below 256 is that byte."""
    spelling = bytes_to_unicode()
    return in_memory({"model": "gpt2", "tokens": [spelling[byte] for byte in range(256)] + LONG_TOKENS, "merges": []})


def streamed(ids, stop=()):
    stream = TextStream(tokenizer(), stop)
    return [*map(stream.push, ids), stream.flush()], stream.stopped


def test_an_emoji_in_four_tokens_comes_out_whole():
    assert streamed("🙂".encode()) == (["", "", "", "🙂", ""], False)


def test_stray_and_unfinished_bytes_become_replacement_characters():
    assert streamed(b"a\xffb\xf0\x9f")[0] == ["a", "\ufffd", "b", "", "", "\ufffd"]


def test_a_stop_string_across_tokens_is_never_shown():
    assert streamed(b"xENDy", ["END"]) == (["x", "", "", "", "", ""], True)


def test_text_is_held_only_while_it_may_be_a_stop_string():
    assert streamed(b"ENxE", ["END"]) == (["", "", "ENx", "", "E"], False)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(
    st.lists(st.sampled_from([*"abcé🙂".encode(), 0xFF, *range(256, 260)]), max_size=20),
    st.lists(st.text("abcé", min_size=1, max_size=4), max_size=3),
)
def test_streamed_equals_unstreamed(ids, stops):
    text = tokenizer().decode(ids)
    expected = (text, False)
    for end in reversed(range(len(text) + 1)):
        if lengths := [len(stop) for stop in stops if text[:end].endswith(stop)]:
            expected = (text[: end - max(lengths)], True)
    pieces, stopped = streamed(ids, stops)
    assert ("".join(pieces), stopped) == expected
