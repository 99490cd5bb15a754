import json
import select
import socket
import sys

import openai
import pytest

from tests.cli.running import Outcome
from tests.server.serving import CHAT, HELLO, TEXT, refusal, serving, tool
from vkinfer.main import main
from vkinfer.server import app


def schema(value):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": value}}}


def saying(**message):
    return {"messages": [{"role": "user", "content": "a", **message}]}


STRICT = tool("f", a={"type": "array", "uniqueItems": True})
STRICT["function"]["strict"] = True
BAD_CHATS = [
    ({"messages": None}, "messages"),
    ({"messages": []}, "messages"),
    ({"messages": ["hi"]}, "messages[0]"),
    (saying(role="king"), "messages[0].role"),
    (saying(content=5), "messages[0].content"),
    (saying(content=[{"type": "text"}]), "messages[0].content[0].text"),
    (saying(tool_calls=[{"function": {"arguments": "{"}}]), "messages[0].tool_calls[0].function.arguments"),
    ({"temperature": "hot"}, "temperature"),
    ({"temperature": 10**400}, "temperature"),
    ({"top_p": 2}, "top_p"),
    ({"max_tokens": -2}, "max_tokens"),
    ({"max_tokens": True}, "max_tokens"),
    ({"seed": 1.5}, "seed"),
    ({"stop": [1]}, "stop"),
    ({"stream": "yes"}, "stream"),
    ({"stream_options": {"include_all": True}}, "stream_options.include_all"),
    ({"top_logprobs": 2}, "top_logprobs"),
    ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
    ({"n": 2}, "n"),
    ({"echo": True}, "echo"),
    ({"logit_bias": {"5": 1}}, "logit_bias"),
    ({"functions": [{"name": "f"}]}, "functions"),
    ({"temprature": 0}, "temprature"),
    ({"reasoning_effort": "high"}, "reasoning_effort"),
    ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs.messages"),
    ({"tools": [{"type": "custom"}]}, "tools[0].type"),
    ({"tools": [tool('a"b')]}, "tools[0].function.name"),
    ({"tools": [tool("f"), tool("f")]}, "tools[1].function.name"),
    ({"tools": [STRICT]}, "tools[0].function.parameters"),
    ({"tool_choice": "required"}, "tool_choice"),
    (
        {"tools": [tool("f")], "tool_choice": {"type": "function", "function": {"name": "g"}}},
        "tool_choice.function.name",
    ),
    ({"response_format": {"type": "yaml"}}, "response_format.type"),
    (schema({"type": "bogus"}), "response_format"),
    (schema({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}), "response_format"),
    (schema({"const": "\ud800"}), "response_format"),
    (schema({}) | {"ignore_eos": True}, "ignore_eos"),
]
BAD_PROMPTS = [
    ({"prompt": None}, "prompt"),
    ({"prompt": ""}, "prompt"),
    ({"prompt": ["a", "b"]}, "prompt"),
    ({"prompt": [512]}, "prompt"),
    ({"echo": True, "logprobs": 1}, "echo"),
    ({"suffix": "b"}, "suffix"),
    ({"best_of": 2}, "best_of"),
    ({"tools": [tool("f")]}, "tools"),
]


@pytest.mark.parametrize(
    ("path", "change", "param"), [(CHAT, *case) for case in BAD_CHATS] + [(TEXT, *case) for case in BAD_PROMPTS]
)
def test_a_bad_field_is_named(server, path, change, param):
    body = ({"messages": HELLO} if path == CHAT else {"prompt": "a"}) | change
    assert param in refusal(server.ask(path, body), 400, param)


def test_options_that_ask_for_nothing_are_accepted(server):
    idle = {"n": 1, "logit_bias": {}, "tools": [], "stop": None, "user": "a", "store": False, "typical_p": 1.0}
    assert server.post(CHAT, messages=HELLO, **idle)["choices"] == server.post(CHAT, messages=HELLO)["choices"]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{"messages": ', "not valid JSON"),
        (b'{"a": "\xff"}', "not valid JSON"),
        (b'{"top_p": NaN}', "not valid JSON"),
        (b"[]", "not a JSON object"),
        pytest.param(b"[" * 10**6, "nested more than 64", id="deep body"),
        pytest.param(b'{"json_schema": ' + b'{"items": ' * 64 + b"true" + b"}" * 65, "nested more", id="deep schema"),
    ],
)
def test_a_malformed_body_is_refused(server, body, cause):
    assert cause in refusal(server.ask(CHAT, body), 400)


def test_half_a_surrogate_pair_and_a_wrong_route_are_refused(server):
    assert "not valid Unicode" in refusal(server.ask(CHAT, saying(content="\ud83d")), 400, "messages")
    refusal(server.ask("/v1/embeddings", {}), 404)
    refusal(server.ask(CHAT), 405)


def test_a_prompt_past_the_context_gets_both_lengths(server):
    with pytest.raises(openai.BadRequestError, match=r"1,025 tokens.* 1,024") as caught:
        server.client.chat.completions.create(model="", stream=True, **saying(content="a" * 1006))
    assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "messages")


def test_the_body_limit_admits_two_million_tokens(server, monkeypatch):
    body = json.dumps({"prompt": [511] * 2**21}).encode().ljust(64 << 20)
    assert "2,097,152 tokens" in refusal(server.ask(TEXT, body), 400, "prompt")
    assert "64 MiB" in refusal(server.ask(TEXT, body + b" "), 413)
    monkeypatch.setattr(app, "MAX_BODY", 1000)
    refusal(server.ask(TEXT, iter([b" " * 600] * 2)), 413)  # in chunks, so its length isn't known beforehand


def test_no_url_is_fetched_and_no_path_is_opened(server, tmp_path):
    (tmp_path / "schema.json").write_text("{}")
    with socket.create_server(("127.0.0.1", 0)) as bait:
        for url in (f"http://127.0.0.1:{bait.getsockname()[1]}/", (tmp_path / "schema.json").as_uri()):
            image = saying(content=[{"type": "image_url", "image_url": {"url": url}}])
            refusal(server.ask(CHAT, image), 400, "messages[0].content[0].type")
            refusal(server.ask(CHAT, saying() | schema({"$ref": url})), 400, "response_format")
        assert select.select([bait], [], [], 0)[0] == []


def test_a_web_page_is_refused_by_default(server):
    for method in ("POST", "OPTIONS"):
        response = server.ask(TEXT, {"prompt": "a"}, method, origin="https://page.example", content_type="text/plain")
        assert "--allow-origin" in refusal(response, 403) and not response.getheader("access-control-allow-origin")


def test_a_key_and_an_allowed_origin(tiny):
    page = "https://page.example"
    with serving(tiny, "-c", 64, "--api-key", "first,second", "--allow-origin", page + "/") as server:
        for wrong in ("", "Bearer ", "Bearer firs", "Bearer first,second", "Basic first", "Bearer é"):
            refusal(server.ask("/tokenize", {}, authorization=wrong), 401)
        refusal(server.ask("/metrics"), 401)
        assert server.ask("/health").status == 200
        with pytest.raises(openai.AuthenticationError):
            server.client.models.list()
        assert server.client.with_options(api_key="second").models.list().data[0].id == tiny.name
        preflight = server.ask(CHAT, method="OPTIONS", origin=page, access_control_request_method="POST")
        for response in (preflight, server.ask("/tokenize", {}, origin=page, authorization="Bearer first")):
            assert (response.status, response.getheader("access-control-allow-origin")) == (200, page)
        refusal(server.ask("/health", origin=page + ".other.example"), 403)


@pytest.fixture
def serve(capsys, tmp_path):
    """Names a model that isn't there, so it ends before serving anything."""

    def run(*flags):
        return Outcome(main(["serve", "-m", str(tmp_path / "none.gguf"), *map(str, flags)]), *capsys.readouterr())

    return run


def test_a_server_that_cannot_start_says_why(serve, server, monkeypatch):
    serve("--port", server.port).refused(1, server.port, "in use", "--port")
    serve("--port", 65536).refused(2, "--port")
    serve("--api-key", "").refused(2, "--api-key")
    monkeypatch.setitem(sys.modules, "fastapi", None)
    serve().refused(1, "fastapi", "vkinfer[server]")


def test_an_exposed_server_without_a_key_warns(serve, monkeypatch):
    assert "warning" not in serve("--port", 0).err
    monkeypatch.setattr(socket.socket, "getsockname", lambda _: ("0.0.0.0", 8080))  # in truth, still the loopback
    assert "anyone who can reach 0.0.0.0" in serve("--port", 0).err
    monkeypatch.setenv("VKINFER_API_KEY", "secret")
    assert "warning" not in serve("--port", 0).err
