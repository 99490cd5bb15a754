"""A long mixed load, on a server in a process of its own."""

import ctypes
import json
import os
import random
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil
import pytest

from tests.cli.running import CHECKOUT
from tests.server.serving import (
    CHAT,
    ENDLESS,
    HELLO,
    HERMES,
    PATIENCE,
    TEXT,
    Server,
    events,
    eventually,
    refusal,
    serve_arguments,
    template,
    tool,
    until_listening,
)
from tests.support.tools import require

pytestmark = pytest.mark.slow

CLIENTS, STRETCH, MOST_STRETCHES = 6, 500, 6
MOST_GROWTH = 1 << 20
"""In a stretch. The regex library's bounded cache, which takes a pattern for each new tool, accounts for most."""


@contextmanager
def metered_server(model, *flags):
    """Ctrl-C must end it without a traceback."""
    command = [sys.executable, "-m", "tests.server.metered", *serve_arguments(model, flags)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    variables = os.environ | {"PYTHONMALLOC": "malloc"}  # so that glibc counts Python's objects too
    with subprocess.Popen(command, cwd=CHECKOUT, env=variables, text=True, **pipes) as process:
        try:
            yield Server(int(until_listening(process)[1])), process
            process.send_signal(signal.SIGINT)
            lines = process.communicate(timeout=PATIENCE)[1].splitlines()
            lines = [line for line in lines if not re.match(r"Compiling kernels|[\d:]{8} #\d+ ", line)]
            assert (process.returncode, lines) == (130, ["vkinfer: interrupted"]), lines
        finally:
            process.kill()


def one_of_a_mix(server, number):
    rng = random.Random(number)
    text = "".join(rng.choices("abc 🙂", k=rng.randrange(1, 40)))
    # Were requests kept, this would make it show.
    chat = {"messages": [{"role": "user", "content": text}], "max_tokens": rng.randrange(1, 9), "seed": number}
    ballast = {"stop": [f"{number}🙂{index}".ljust(256) for index in range(64)]}
    match number % 10:
        case 0 | 1:
            assert server.post(CHAT, **chat, **ballast, logprobs=True)["choices"][0]["finish_reason"]
        case 2 | 3:
            assert server.post(CHAT, **chat, **ballast, stream=True)[-1]["choices"][0]["finish_reason"]
        case 4:
            assert server.post("/completion", prompt=text, n_predict=8, json_schema={"const": number})["stop"]
        case 5:
            assert server.post(CHAT, **chat, tools=[tool(f"f{number}")], tool_choice="required")["usage"]
        case 6:
            connection = server.send(TEXT, ENDLESS | ballast | {"stream": True})
            with connection.getresponse() as response:
                assert response.readline().startswith(b"data: ")
            connection.close()
        case 7:
            server.send(TEXT, ENDLESS | ballast, **rng.choice([{}, {"content_length": "999999"}])).close()
        case 8:
            refusal(server.ask(CHAT, json.dumps(chat | ballast)[: -rng.randrange(1, 99)]), 400)
        case 9:
            refusal(server.ask(TEXT, {"prompt": [1] * 9000}), 400, "prompt")


def test_a_soak_leaves_nothing_behind(tiny):
    require(sys.platform == "linux" and hasattr(ctypes.CDLL(None), "mallinfo2"), "glibc 2.33, to count allocations")
    with metered_server(tiny, "-np", 2, "-c", 1024, "-ub", 32, *template(HERMES)) as (server, process):

        def allocated_after(numbers):
            with ThreadPoolExecutor(CLIENTS) as pool:
                list(pool.map(lambda number: one_of_a_mix(server, number), numbers))
            server.settle()
            print(file=process.stdin, flush=True)
            return int(process.stdout.readline())

        sizes, watched = [allocated_after(range(300))], psutil.Process(process.pid)
        files, threads = watched.num_fds(), watched.num_threads()
        # A leak grows in every stretch. A rare step's kernels are compiled once, and timing decides in which.
        for first in range(300, 300 + MOST_STRETCHES * STRETCH, STRETCH):
            sizes.append(allocated_after(range(first, first + STRETCH)))
            if abs(sizes[-1] - sizes[-2]) < MOST_GROWTH:
                break
        assert abs(sizes[-1] - sizes[-2]) < MOST_GROWTH, sizes
        eventually(lambda: watched.num_fds() <= files and watched.num_threads() <= threads + CLIENTS)
        assert server.post(CHAT, messages=HELLO, max_tokens=1)["usage"]["total_tokens"]
        unfinished = [server.send(TEXT, ENDLESS | {"stream": True}).getresponse() for _ in range(20)]
    assert "shutting down" in events(unfinished[-1].read().decode())[-1]["error"]["message"]
