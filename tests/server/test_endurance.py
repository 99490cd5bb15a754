"""Full queues, dropped connections, failed steps and a lost device."""

import gc

import pytest

from tests.server.serving import (
    ENDLESS,
    TEXT,
    eventually,
    fail_once,
    finish,
    refusal,
    serving,
)
from tests.support.requests import lose_the_device_at
from vkbackend.engine.engine import MOST_REOPENINGS
from vkbackend.errors import DeviceLost
from vkbackend.scheduler.request import Request
from vkinfer.server.app import MAX_WAITING

pytestmark = pytest.mark.slow

SHORT = {"prompt": "Once", "max_tokens": 4, "ignore_eos": True}


def test_a_full_queue_gets_a_429_and_then_drains(server, steps):
    waiting = [server.send(TEXT, {"prompt": "a", "max_tokens": 1}) for _ in range(2 + MAX_WAITING)]
    eventually(lambda: server.metric("requests_open") == len(waiting))
    response = server.ask(TEXT, {"prompt": "a"})
    assert "queue" in refusal(response, 429) and response.getheader("retry-after")
    assert server.ask("/health").status == 200
    steps.release(10**6)
    assert {finish(connection).status for connection in waiting} == {200}
    server.settle()


@pytest.mark.parametrize("stream", [False, True])
def test_a_dropped_connection_frees_its_place_at_once(server, steps, stream):
    """Two run and one waits. The engine gets too few steps for any to end by itself."""
    connections = [server.send(TEXT, ENDLESS | {"stream": stream, "seed": 77}) for _ in range(3)]
    eventually(lambda: server.metric("requests_open") == 3)
    steps.release(6)
    eventually(lambda: server.metric("requests_processing"))
    for connection in connections:
        connection.close()
    eventually(lambda: server.metric("requests_open") == 0)
    steps.release(1)
    server.settle()
    steps.release(10**6)
    server.post(TEXT, prompt="a")
    gc.collect()
    assert not [each for each in gc.get_objects() if type(each) is Request and each.sampling.seed == 77]


@pytest.mark.parametrize(("call", "after"), [("submit", 0), ("submit", 9), ("wait", 5)])
def test_a_failed_step_fails_its_requests_and_the_next_is_answered(server, monkeypatch, call, after):
    expected = server.post(TEXT, **SHORT)["choices"]
    server.settle()
    fail_once(monkeypatch, call, ValueError("a step went wrong"), after)
    assert "a step went wrong" in refusal(server.ask(TEXT, ENDLESS), 500)
    assert server.ask("/health").status == 200 and server.post(TEXT, **SHORT)["choices"] == expected
    fail_once(monkeypatch, call, ValueError("another went wrong"), after)
    assert "another went wrong" in server.post(TEXT, **ENDLESS, stream=True)[-1]["error"]["message"]
    assert server.post(TEXT, **SHORT)["choices"] == expected
    server.settle()


@pytest.mark.own_device
def test_a_lost_device_is_opened_again_until_it_has_been_lost_too_often(tiny, monkeypatch):
    with serving(tiny, "-np", 1, "-c", 256, "-ub", 32, "--temp", 0) as server:
        expected = server.post(TEXT, **SHORT)["choices"]
        fail_once(monkeypatch, "submit", DeviceLost("the device was lost; load the model again"), 3)
        assert server.post(TEXT, **SHORT)["choices"] == expected
        lose_the_device_at(monkeypatch, 9)
        for _ in range(MOST_REOPENINGS):
            assert "device was lost" in refusal(server.ask(TEXT, ENDLESS), 500)
            assert server.ask("/health").status == 200 and server.post(TEXT, **SHORT)["choices"] == expected
        for response in (server.ask(TEXT, ENDLESS), server.ask("/health"), server.ask(TEXT, SHORT | {"stream": True})):
            assert "device was lost" in refusal(response, 503)
        server.settle()
