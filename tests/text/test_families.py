"""Each architecture's tokenizer beside llama-tokenize."""

import re
import subprocess

import pytest

from tests.support.tools import peer_program
from tests.text.families import FAMILIES, RUNS, TURNS, gemma4
from tests.text.vocabularies import (
    ALL_SAMPLES,
    PROSE,
    SAMPLES,
    SHUFFLED,
    in_memory,
    load_tokenizer,
    peer_ids,
    write_vocabulary,
)


@pytest.fixture(params=FAMILIES)
def family(request, tmp_path):
    settings, end_of_turn = FAMILIES[request.param]
    return write_vocabulary(tmp_path / "v.gguf", settings()), end_of_turn


def test_ids_equal_the_peers(family):
    path, _ = family
    tokenizer, text = load_tokenizer(path), ALL_SAMPLES + RUNS + TURNS + SHUFFLED + PROSE
    assert tokenizer.encode(text) == peer_ids(path, text)
    assert tokenizer.encode(TURNS, parse_special=False) == peer_ids(path, TURNS, "--no-parse-special")


def test_the_tokens_that_end_a_reply_equal_the_peers(family):
    path, end_of_turn = family
    log = subprocess.run([peer_program("llama-tokenize"), "-m", path, "-p", "a"], capture_output=True, check=True)
    tokenizer = load_tokenizer(path)
    assert tokenizer.end_of_generation == set(map(int, re.findall(rb"EOG token += (\d+)", log.stderr)))
    (token,) = tokenizer.encode(end_of_turn, add_special=False)
    assert token in tokenizer.end_of_generation and tokenizer.piece(token) == b""


def test_round_trip(family):
    tokenizer = load_tokenizer(family[0])
    for text in [*SAMPLES.values(), RUNS, TURNS, SHUFFLED, "", " ", "  lead", "\n"]:
        assert tokenizer.decode(tokenizer.encode(text, parse_special=False)) == text


def test_gemma4_round_trips_long_runs():
    tokenizer, text = in_memory(gemma4()), "".join(character * 50_000 for character in "a \n7漢")
    assert tokenizer.decode(tokenizer.encode(text)) == text
