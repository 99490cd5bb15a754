import io
import json
import sys

import jsonschema
import pytest

from tests.cli.running import Outcome
from tests.server.serving import HERMES, template
from vkinfer.main import main

SCHEMA = {"type": "array", "items": {"enum": ["é", 12, None]}, "minItems": 2, "maxItems": 4}


@pytest.fixture
def command(tiny, capsys):
    def run(name, schema, *flags):
        words = [name, "-m", tiny, "-c", 256, "-ub", 32, "-s", 1, "--kernels", "baseline", "--json-schema", schema]
        return Outcome(main(list(map(str, [*words, *flags]))), *capsys.readouterr())

    return run


def test_run_and_each_turn_of_chat_follow_the_schema(command, monkeypatch):
    jsonschema.validate(command("run", json.dumps(SCHEMA), "-p", "a").json(), SCHEMA)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"one\ntwo\n")))
    first, second = command("chat", json.dumps(SCHEMA), *template(HERMES)).ok().out.splitlines()
    for reply in (first, second):
        jsonschema.validate(json.loads(reply), SCHEMA)


def test_a_schema_that_cannot_serve_is_refused(command, monkeypatch):
    for schema, cause in (("{", "not valid JSON"), ("[]", "not a JSON object"), ('{"type": "list"}', "type: list")):
        command("run", schema, "-p", "a").refused(2, "--json-schema", cause)
    command("run", "{}", "-p", "a", "--ignore-eos").refused(2, "--ignore-eos")
    monkeypatch.setitem(sys.modules, "llguidance", None)
    command("run", "{}", "-p", "a").refused(1, "vkinfer[server]")
