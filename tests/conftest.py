"""The Vulkan environment of every test: which driver, where caches go, the validation layers, and the kernel rig."""

import os
import signal
import sys
import tempfile
import threading
from pathlib import Path
from unittest import mock

import psutil
import pytest

from tests.support import bounds, drivers
from tests.support.kept_devices import borrowing, close_kept_runtimes
from tests.support.known_layout import emulate_known_layout
from tests.support.rig import Rig, close_devices
from tests.support.variants import BASELINES, real_device, skip_on_software, slow_except
from vkbackend.device.kompute_runtime import KomputeRuntime
from vkbackend.device.vulkan_runtime import VulkanRuntime

_VALIDATION = pytest.StashKey[drivers.Validation]()
_RESIDENT = pytest.StashKey[int]()
_MOST_GROWTH = 4 << 30


def pytest_configure(config):
    folder = tempfile.TemporaryDirectory(prefix="vkinfer-tests-", ignore_cleanup_errors=True)
    config.add_cleanup(folder.cleanup)
    os.environ["VKINFER_CACHE"] = str(Path(folder.name, "cache"))
    # A background job starts with it ignored, and so would the programs that tests interrupt.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    drivers.choose_driver()
    config.stash[_VALIDATION] = drivers.Validation(Path(folder.name))


def pytest_unconfigure():
    close_devices()
    close_kept_runtimes()


def pytest_runtest_setup(item):
    if (mark := item.get_closest_marker("costly")) and (not mark.args or item.callspec.id in mark.args):
        skip_on_software()


def pytest_generate_tests(metafunc):
    """A kernel test that names no variant runs on both runtimes."""
    names = set(metafunc.fixturenames)
    if "make_rig" in names and not names & {"variant", "route"}:
        metafunc.parametrize("default_variant", slow_except(BASELINES, "baseline"))


@pytest.fixture
def default_variant():
    return "baseline"


@pytest.fixture(autouse=True)
def validation(request):
    """Any message from the validation layers fails the test that caused it."""
    layers = request.config.stash[_VALIDATION]
    yield layers
    if messages := layers.take_messages():
        pytest.fail(f"the validation layers said:\n{messages[:4000]}", pytrace=False)


@pytest.fixture(autouse=True, scope="module")
def _no_server_is_left():
    """Its threads would see what later tests patch, and its collector and GIL settings would reach those tests."""
    yield
    assert "engine" not in [thread.name for thread in threading.enumerate()], "a server outlives its test file"


@pytest.fixture(autouse=True, scope="module")
def _bound_kept_pipelines(request):
    """Lavapipe holds megabytes for each, which would add up to 15 GiB over the whole suite."""
    yield
    if psutil.Process().memory_info().rss > request.config.stash.get(_RESIDENT, 0) + _MOST_GROWTH:
        close_devices()
        close_kept_runtimes()
        request.config.stash[_RESIDENT] = psutil.Process().memory_info().rss - _MOST_GROWTH // 2


@pytest.fixture(autouse=True)
def _keep_devices(request):
    if request.path.parent.name == "device" or request.node.get_closest_marker("own_device"):
        yield
    else:
        kept = {kind.__name__: borrowing(kind) for kind in (VulkanRuntime, KomputeRuntime)}
        with mock.patch.multiple("vkbackend.device.device", **kept):
            yield


@pytest.fixture(autouse=True)
def _leave_out_the_self_check(request):
    """On a GPU it would run within whichever test came first, on that test's made-up runtime or broken kernel."""
    if request.node.get_closest_marker("self_check"):
        yield
    else:
        with mock.patch("vkbackend.diagnostics.self_check.is_checked", lambda _: False):
            yield


@pytest.fixture(autouse=True)
def _report_errors(request):
    bounds.measured.clear()
    yield
    if bounds.measured:
        error, bound = max(bounds.measured, key=lambda pair: pair[0] / pair[1])
        request.node.user_properties += [("error", error), ("bound", bound)]


@pytest.fixture
def without_extension(monkeypatch):
    """As with a stock kp."""
    monkeypatch.setitem(sys.modules, "vkinfer_kompute", None)


@pytest.fixture
def make_rig(default_variant):
    rigs = []

    def make(variant=default_variant, *arguments, **options):
        rigs.append(Rig(variant, *arguments, **options))
        return rigs[-1]

    yield make
    for rig in rigs:
        rig.close()


@pytest.fixture
def make_direct_rig(make_rig, monkeypatch, validation):
    """For the kernels that set the elements of their matrices, which a software driver emulates."""
    emulated = real_device().kind == "cpu"
    if not emulated and not real_device().has_known_matrix_layout:
        pytest.skip("these kernels need NVIDIA's layout of matrices")

    def make(**facts):
        rig = make_rig("coopmat2", facts=facts)
        if emulated:
            emulate_known_layout(rig, monkeypatch)
        return rig

    yield make
    if emulated:
        messages = validation.take_messages().split("Validation Error")[1:]
        assert [message for message in messages if "maxComputeSharedMemorySize" not in message] == []
