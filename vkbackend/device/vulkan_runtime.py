"""The default runtime, on the `vulkan` package."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple, cast

from vkalloc import format_size
from vkbackend.device.capabilities import Capabilities, Tier
from vkbackend.device.compile_notice import CompileNotice
from vkbackend.device.loader import check, create, create_owned, vulkan
from vkbackend.device.physical import PhysicalDevice
from vkbackend.device.runtime import Block, Launch, Pipeline, Recording
from vkbackend.device.selection import rank_memory_types
from vkbackend.device.vulkan_pipelines import Pipelines
from vkbackend.device.vulkan_recording import VulkanRecording
from vkbackend.errors import OutOfDeviceMemory

_IN_FLIGHT = 8
# Waking this often lets Python see Ctrl-C.
_WAIT_SLICE_NS = 100_000_000


class _Memory(NamedTuple):
    buffer: Any
    memory: Any
    heap: int


class VulkanRuntime:
    def __init__(self, capabilities: Capabilities, tier: Tier) -> None:
        self._vk = vk = vulkan()
        self._capabilities = capabilities
        physical = PhysicalDevice(capabilities.index)
        self._notice = CompileNotice(capabilities.name)
        with ExitStack() as owned:
            self._device = device = physical.open(capabilities, tier)
            owned.callback(vk.vkDestroyDevice, device, None)
            self._queue = vk.vkGetDeviceQueue(device, physical.queue_family, 0)
            request = vk.VkCommandPoolCreateInfo(queueFamilyIndex=physical.queue_family)
            self._command_pool = create_owned(owned, "CommandPool", device, request)
            fences = [create_owned(owned, "Fence", device, vk.VkFenceCreateInfo()) for _ in range(_IN_FLIGHT)]
            self._fences = vk.ffi.new("VkFence[]", fences)
            self._pipelines = Pipelines(device, capabilities, self._notice)
            owned.callback(self._pipelines.close)
            self._owned = owned.pop_all()
        self._heap_room = [heap.available for heap in capabilities.heaps]
        self._submitted = self._finished = 0
        self._recorded: set[Pipeline] = set()
        self._last_first_run = 0
        """The ticket of the last submission with a new pipeline. A software driver compiles it only then."""

    def allocate(self, size: int, *, host: bool) -> Block:
        vk, device, action = self._vk, self._device, f"allocating {format_size(size)}"
        request = vk.VkBufferCreateInfo(size=size, usage=vk.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT)
        buffer = create("vkCreateBuffer", "VkBuffer", device, request, action)
        try:
            memory, heap = self._allocate_memory(vk.vkGetBufferMemoryRequirements(device, buffer), host, action)
        except BaseException:
            vk.vkDestroyBuffer(device, buffer, None)
            raise
        block = Block(size, _Memory(buffer, memory, heap))
        self._heap_room[heap] -= size
        try:
            check(vk.lib.vkBindBufferMemory(device, buffer, memory, 0), action)
            if host:
                address = vk.ffi.new("void**")
                check(vk.lib.vkMapMemory(device, memory, 0, size, 0, address), action)
                block.mapped = memoryview(vk.ffi.buffer(address[0], size))
        except BaseException:
            self.free(block)
            raise
        return block

    def free(self, block: Block) -> None:
        block.mapped = None
        self._heap_room[block.handle.heap] += block.size
        self._vk.vkDestroyBuffer(self._device, block.handle.buffer, None)
        self._vk.vkFreeMemory(self._device, block.handle.memory, None)

    def prepare(self, pipelines: Sequence[Pipeline]) -> None:
        self._pipelines.build(pipelines)

    def record(self, launches: Sequence[Launch], *, timed: bool) -> Recording:
        pipelines = [launch.pipeline for launch in launches]
        self.prepare(pipelines)
        recording = VulkanRecording(self._device, self._command_pool, self._capabilities.timestamp_period_ns * 1e-9)
        try:
            recording.write(launches, self._pipelines, timed=timed)
        except BaseException:
            recording.release()
            raise
        recording.has_new_pipeline = not self._recorded.issuperset(pipelines)
        self._recorded.update(pipelines)
        return recording

    def submit(self, recording: Recording) -> int:
        ticket, lib, commands = self._submitted + 1, self._vk.lib, cast(VulkanRecording, recording)
        self.wait(ticket - _IN_FLIGHT)
        fence = self._fences + ticket % _IN_FLIGHT
        check(lib.vkResetFences(self._device, 1, fence), "submitting work")
        check(lib.vkQueueSubmit(self._queue, 1, commands.submission, fence[0]), "submitting work")
        if commands.has_new_pipeline:
            self._last_first_run, commands.has_new_pipeline = ticket, False
        self._submitted = ticket
        return ticket

    def finished(self, ticket: int) -> bool:
        return self._wait_for(ticket, 0)

    def wait(self, ticket: int) -> None:
        while not self._wait_for(ticket, _WAIT_SLICE_NS):
            if self._capabilities.kind == "cpu" and ticket <= self._last_first_run:
                self._notice.waited(_WAIT_SLICE_NS * 1e-9)

    def drain(self) -> None:
        # A lost device returns an error here, and has stopped just the same.
        self._vk.lib.vkDeviceWaitIdle(self._device)

    def close(self) -> None:
        self._owned.close()

    def _wait_for(self, ticket: int, timeout_ns: int) -> bool:
        if ticket > self._finished:
            result = self._vk.lib.vkWaitForFences(self._device, 1, self._fences + ticket % _IN_FLIGHT, True, timeout_ns)
            check(result, "running a program")
            if result == self._vk.VK_SUCCESS:
                self._finished = ticket
        return ticket <= self._finished

    def _allocate_memory(self, needs: Any, host: bool, action: str) -> tuple[Any, int]:
        types = self._capabilities.memory_types
        allowed = [
            index for index in rank_memory_types(self._capabilities, host=host) if needs.memoryTypeBits >> index & 1
        ]
        refusal = OutOfDeviceMemory(f"no kind of memory is suitable for {action}; update the driver")
        # Some drivers overcommit a full heap instead of refusing, so heaps with room come first.
        for index in sorted(allowed, key=lambda i: self._heap_room[types[i].heap] < needs.size):
            request = self._vk.VkMemoryAllocateInfo(allocationSize=needs.size, memoryTypeIndex=index)
            try:
                return create("vkAllocateMemory", "VkDeviceMemory", self._device, request, action), types[index].heap
            except OutOfDeviceMemory as error:
                refusal = error
        raise refusal
