"""The pipeline cache on disk can only help, and closing waits for compilers."""

import threading
from dataclasses import replace

import numpy as np
import pytest

from tests.support.variants import real_device
from vkbackend.device.capabilities import Tier
from vkbackend.device.device import Device
from vkbackend.device.runtime import Pipeline
from vkbackend.device.store import StoredFile
from vkbackend.device.vulkan_pipelines import Pipelines
from vkbackend.graph.memory import Memory, Placement
from vkbackend.graph.program import run_once
from vkbackend.graph.tensor import Role, Tensor
from vkbackend.kernels.builder import Builder, load_shader
from vkbackend.kernels.rows import copy
from vkbackend.kernels.target import Target


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.setenv("VKINFER_CACHE", str(tmp_path / "cache"))
    return StoredFile(real_device(), "pipelines")


def run_a_kernel():
    source, target = (Tensor.new(Role.HOST, 1, 64) for _ in range(2))
    with Device(real_device(), Tier.BASELINE) as device:
        memory = Memory(device, Placement([source.buffer, target.buffer], [], device.limits, 1 << 20))
        np.frombuffer(memory.view(source), np.uint8)[:] = range(256)
        g = Builder(Target(real_device(), Tier.BASELINE), source)
        copy(g, source, target, source.size)
        run_once(memory, g.dispatches)
        assert list(memory.view(target)) == list(range(256))


@pytest.mark.parametrize("harm", ["cut short", "one bit", "empty", "foreign"])
def test_a_bad_cache_is_ignored_with_a_note_and_replaced(stored, caplog, harm):
    run_a_kernel()
    good, other = stored.path.read_bytes(), StoredFile(replace(real_device(), identity="another"), "pipelines")
    assert other.write(stored.read()) and not caplog.messages
    harmed = {"cut short": good[:-9], "one bit": good[:-1] + bytes([good[-1] ^ 1]), "empty": b""}
    stored.path.write_bytes(harmed.get(harm, other.path.read_bytes()))
    run_a_kernel()
    assert [str(stored.path) in note for note in caplog.messages] == [True]
    assert stored.read()


def test_a_cache_that_cannot_be_written_is_harmless(stored, tmp_path, caplog):
    (tmp_path / "cache").write_text("a file, since permissions don't stop root")
    run_a_kernel()
    assert ["set VKINFER_CACHE" in note for note in caplog.messages] == [True]


def test_closing_waits_for_a_compiler_that_an_interrupt_left_running(monkeypatch):
    started, proceed, events, build = threading.Event(), threading.Event(), [], Pipelines._build

    def held(self, pipeline):
        started.set()
        proceed.wait()
        events.append("built")
        if "closed" not in events:
            build(self, pipeline)

    monkeypatch.setattr(Pipelines, "_build", held)
    device, pipeline = (
        Device(real_device(), Tier.BASELINE),
        Pipeline(load_shader("copy", "baseline"), (("THREADS", 64),)),
    )
    compiler = threading.Thread(target=device.prepare, args=([pipeline],))
    compiler.start()
    started.wait()
    threading.Timer(0.3, proceed.set).start()
    device.close()
    events.append("closed")
    compiler.join()
    assert events == ["built", "closed"]
