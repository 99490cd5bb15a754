"""Open devices that pass from test to test with their pipelines, since compiling takes most of a test's time."""

from collections import defaultdict

from vkbackend.device.vulkan_runtime import VulkanRuntime

_idle = defaultdict(list)


class _KeptRuntime(VulkanRuntime):
    def close(self):
        self.shelf.append(self)


def borrow_runtime(capabilities, tier):
    """A Device frees its own blocks and recordings, so the next borrower finds only pipelines."""
    shelf = _idle[capabilities.index, tier, capabilities.has_matrix_conversions]
    runtime = shelf.pop() if shelf else _KeptRuntime(capabilities, tier)
    runtime.shelf = shelf
    return runtime


def close_kept_runtimes():
    for shelf in _idle.values():
        while shelf:
            VulkanRuntime.close(shelf.pop())
