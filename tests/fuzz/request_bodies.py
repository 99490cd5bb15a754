"""Damaged request bodies, sent over the loopback to a server that runs a tiny model in this process."""

import json
from contextlib import contextmanager

from tests.fuzz.mutation import any_json, damaged_bytes, damaged_json
from tests.server.serving import CHAT, HELLO, HERMES, TEXT, events, serving, template, tool
from tests.support.models import tiny_model
from vkbackend import Error

_THINKING = "{% if enable_thinking %}<think>\n{% endif %}"
_SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 4, "pattern": "^[a-z]+$"},
        "sizes": {"type": "array", "items": {"$ref": "#/$defs/size"}, "minItems": 1, "maxItems": 3},
        "kind": {"anyOf": [{"enum": ["a", 1]}, {"type": "null"}]},
    },
    "required": ["name"],
    "additionalProperties": False,
    "$defs": {"size": {"type": "integer", "minimum": 0, "maximum": 9}},
}
_CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}}
_CONVERSATION = [
    {"role": "system", "content": [{"type": "text", "text": "Hi"}]},
    {"role": "assistant", "content": None, "reasoning_content": "Hm", "tool_calls": [_CALL]},
    {"role": "tool", "tool_call_id": "1", "content": "2"},
]
_TOOLS = {"tools": [tool("f", x={"type": "integer"}), tool("g", s={"type": "string"})], "parallel_tool_calls": True}
_BODIES = [
    (CHAT, {"messages": HELLO, "logprobs": True, "top_logprobs": 2, "max_completion_tokens": 4}),
    (CHAT, {"messages": _CONVERSATION, "reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": True}}),
    (CHAT, {"messages": HELLO, **_TOOLS, "tool_choice": {"type": "function", "function": {"name": "f"}}}),
    (CHAT, {"messages": HELLO, **_TOOLS, "tool_choice": "required"}),
    (CHAT, {"messages": HELLO, "response_format": {"type": "json_object"}}),
    (CHAT, {"messages": HELLO, "response_format": {"type": "json_schema", "json_schema": {"schema": _SCHEMA}}}),
    (TEXT, {"prompt": "Once", "echo": True}),
    (TEXT, {"prompt": [1, 2, 3], "logprobs": 2}),
    ("/completion", {"prompt": "Once", "n_predict": 4, "n_probs": 2, "return_tokens": True, "json_schema": _SCHEMA}),
    ("/tokenize", {"content": "a zq<|im_end|>", "add_special": True, "parse_special": False, "with_pieces": True}),
]
_OPTIONS = [
    {"stream": True},
    {"stream": True, "stream_options": {"include_usage": True}},
    {"temperature": 0.7, "top_k": 5, "top_p": 0.9, "min_p": 0.1, "seed": 1},
    {"presence_penalty": 0.5, "frequency_penalty": 0.5, "repeat_penalty": 1.1, "repeat_last_n": 8},
    {"stop": ["a", "]["], "ignore_eos": True, "max_tokens": 4},
    {"model": "tiny", "n": 1, "user": "1", "cache_prompt": False},
]


@contextmanager
def request_bodies():
    """Yields the target. The context is short, as it is all that ends a reply whose limit was damaged."""
    flags = ["-c", 512, "-ub", 16, "-n", 6, "-s", 0, *template(HERMES, _THINKING)]
    with serving(tiny_model("llama-tiny", "F16", layers=1), *flags) as server:
        for path, body in _BODIES:  # which also compiles the kernels, outside any case's time
            server.post(path, **body)
        yield lambda rng, folder: _send(rng, server)


def _send(rng, server):
    path, body = rng.choice(_BODIES)
    for options in rng.sample(_OPTIONS, 0 if path == "/tokenize" else rng.randint(0, 2)):
        body = body | options
    if rng.random() < 0.1:
        body = body | {rng.choice(list(rng.choice(_BODIES)[1])): any_json(rng)}
    data = json.dumps(damaged_json(rng, body)).encode()
    response = server.ask(path, damaged_bytes(rng, data) if rng.random() < 0.1 else data)
    streamed = response.text.startswith("data: ")
    last = events(response.text)[-1] if streamed else json.loads(response.text)
    assert (response.status, "error" in last) in [(200, False), (400, True)], (path, data[:500], last)
    if "error" in last:
        raise Error(last["error"]["message"])
