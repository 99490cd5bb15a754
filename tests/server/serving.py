"""`vkinfer serve` on a free port of the loopback, and plain HTTP to it."""

import faulthandler
import http.client
import json
import re
import sys
import threading
import time
from contextlib import closing, contextmanager
from itertools import count
from queue import SimpleQueue
from unittest import mock

from openai import OpenAI
from prometheus_client.parser import text_string_to_metric_families

from vkbackend.device.device import Device
from vkinfer.main import main
from vkinfer.server import responding
from vkinfer.server.hosting import Host

PATIENCE = 300
"""Seconds after which something counts as hanging."""
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
HELLO = [{"role": "user", "content": "Hello"}]
ENDLESS = {"prompt": "a", "max_tokens": 10**6, "ignore_eos": True}


def template(call, opening=""):
    """ChatML that lists the tools, writes a call `c` as `call`, and opens a reply with `opening`."""
    source = (
        "{% if tools %}<|im_start|>system\nTools: {{ tools | tojson }}<|im_end|>\n{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
        "{% for c in m.tool_calls | default([]) | map(attribute='function') %}" + call + "{% endfor %}<|im_end|>\n"
        "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n" + opening + "{% endif %}"
    )
    return ["--override-kv", f"tokenizer.chat_template=str:{source}"]


HERMES = '<tool_call>\n{"name": "{{ c.name }}", "arguments": {{ c.arguments | tojson }}}\n</tool_call>'


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


def fail_once(monkeypatch, call, error, after=0):
    calls, working = count(), getattr(Device, call)

    def failing(*arguments):
        if next(calls) == after:
            raise error
        return working(*arguments)

    monkeypatch.setattr(Device, call, failing)


class Server:
    def __init__(self, port):
        self.port, self.headers = port, {}
        self.client = OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0, timeout=PATIENCE)

    def send(self, path, body=None, method=None, **headers):
        """The connection, on which nothing has been read yet."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        data = json.dumps(body) if isinstance(body, dict | list) else body
        headers = self.headers | {name.replace("_", "-"): value for name, value in headers.items()}
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers)
        connection.path = path
        return connection

    def ask(self, *arguments, **options):
        """The response, with its `text`."""
        return finish(self.send(*arguments, **options))

    def post(self, path, **body):
        response = self.ask(path, body)
        assert response.status == 200, response.text
        return events(response.text) if body.get("stream") else json.loads(response.text)

    def metric(self, name):
        families = text_string_to_metric_families(self.ask("/metrics").text)
        (value,) = (each.value for family in families for each in family.samples if each.name.endswith(":" + name))
        return value

    def settle(self):
        gauges = ("requests_open", "requests_processing", "requests_deferred")
        eventually(lambda: not any(map(self.metric, gauges)))


def finish(connection):
    with closing(connection):
        response = connection.getresponse()
        response.text, response.path = response.read().decode(), connection.path
    return response


def events(text):
    """An event that has a name must have it as its type too."""
    *blocks, rest = text.split("\n\n")
    found = [re.fullmatch(r"(?:event: (.+)\n)?data: (.+)", block) for block in blocks if block != "data: [DONE]"]
    assert not rest and all(found), text
    parsed = [json.loads(each[2]) for each in found]
    assert [each[1] for each in found] == [event.get("type") for event in parsed]
    return parsed


def refusal(response, status, param=None):
    """The message of an error in its protocol's shape, which gives a cause and a way out."""
    assert response.status == status, response.text
    error = (body := json.loads(response.text))["error"]
    if response.path.startswith(MESSAGES):
        assert body["type"] == "error" and error.keys() == {"message", "type"}, body
    else:
        assert error.keys() == {"message", "type", "param", "code"} and error["param"] == param, error
    assert "; " in error["message"] and "\n" not in error["message"]
    return error["message"]


def serve_arguments(model, flags, warm=False):
    flags = (*(["-m", model] if model else []), *([] if warm else ["--no-warmup"]), *flags)
    return [str(word) for word in ("serve", "--port", 0, "--kernels", "baseline", *flags)]


@contextmanager
def serving(model, *flags, warm=False):
    """In a thread of this process, under the validation layers."""
    started, start = SimpleQueue(), Host.startup

    async def announce(host, sockets):
        await start(host, sockets)
        started.put((host, sockets[0].getsockname()[1]))

    def serve():
        try:
            # A heartbeat in a slow first step would be an event that the tests don't expect.
            with mock.patch.object(responding, "HEARTBEAT_SECONDS", PATIENCE):
                main(serve_arguments(model, flags, warm))
        finally:
            started.put((None, None))

    thread = threading.Thread(target=serve, daemon=True)
    with mock.patch.object(Host, "startup", announce):
        thread.start()
        host, port = started.get(timeout=PATIENCE)
    assert host, "the server didn't start"
    server = Server(port)
    try:
        yield server
    finally:
        server.client.close()
        host.should_exit = True
        thread.join(PATIENCE)
    if thread.is_alive():
        faulthandler.dump_traceback(sys.__stderr__)
    assert not thread.is_alive(), "the server didn't stop; its threads' stacks are in the captured stderr"


def until_listening(process):
    """Returns a match of the port and the summary, whose `string` is all that the process has said."""
    said = ""
    while not (found := re.search(r"listening on http://127\.0\.0\.1:(\d+); (.*)", said)):
        line = process.stderr.readline()
        assert line, said
        said += line
    return found
