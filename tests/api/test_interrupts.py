"""A KeyboardInterrupt at each line of a call in turn, and then another call, which must be right."""

import sys
import threading
from collections import Counter
from functools import partial
from pathlib import Path
from queue import SimpleQueue

import pytest

import vkbackend
from tests.api.models import GREEDY, SMALL, requests_in
from tests.server.serving import HERMES, PATIENCE, template
from vkbackend.api import client
from vkbackend.engine.thread import EngineThread

PACKAGE = str(Path(vkbackend.__file__).parent)
SHORT = {"max_tokens": 2, **GREEDY}
CALLS = {
    "generate": lambda model, text: "".join(model.generate(text, **SHORT)),
    "chat": lambda model, text: "".join(model.chat([{"role": "user", "content": text}], **SHORT)),
    "complete": lambda model, text: [reply.text for reply in model.complete([text, text[::-1]], **SHORT)],
    "stream": lambda model, text: "".join(delta.text for delta in model.stream(text, **SHORT)),
    "logits": lambda model, text: model.logits([*text.encode()]).tobytes(),
}


def traced(call, interrupt_at=None):
    """Counts how often each of the package's lines runs. `interrupt_at` is a line, and which of its runs to stop."""
    runs = Counter()

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        if event == "line":
            runs[line := (frame.f_code.co_filename, frame.f_lineno)] += 1
            if (line, runs[line]) == interrupt_at:
                raise KeyboardInterrupt
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    finally:
        sys.settrace(previous)
    return runs


def sweep(model, call, results):
    expected = call(model, "The next")
    stopped = partial(call, model, "Stopped")
    assert expected != stopped()
    runs = traced(stopped)
    # A loop's first and last rounds stand for the others.
    for point in [(line, run) for line, count in runs.items() for run in {1, count}]:
        kept = None
        try:
            traced(stopped, point)
        except KeyboardInterrupt as interruption:
            kept = interruption  # as a shell keeps its traceback, so that nothing is tidied by the collector
        results.put((point, kept is not None, call(model, "The next") == expected))


@pytest.mark.costly("chat-False", "stream-False")
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(("name", "inline"), [*((name, False) for name in CALLS), ("generate", True)])
def test_an_interrupt_anywhere_leaves_the_next_call_right(tiny, name, inline, monkeypatch, record_property):
    def work():
        try:
            sweep(model, CALLS[name], results)
            results.put(None)
        except BaseException as error:
            results.put((error, False, False))

    monkeypatch.setattr(client, "EngineThread", lambda engine, **_: EngineThread(engine, inline=inline))
    results, interrupted = SimpleQueue(), 0
    with vkbackend.load(tiny, override_kv=template(HERMES)[1], **SMALL) as model:
        threading.Thread(target=work, daemon=True).start()  # so that a hang fails the test
        while result := results.get(timeout=PATIENCE):
            point, was_interrupted, right = result
            assert right, point
            interrupted += was_interrupted
        assert not requests_in(model)
    record_property("points", interrupted)
    assert interrupted > 50
