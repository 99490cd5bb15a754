"""A command buffer on the `vulkan` runtime. It is written through the raw library, several times faster."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from vkbackend.device.loader import check, create, vulkan
from vkbackend.device.runtime import Launch, pack_parameters
from vkbackend.device.vulkan_pipelines import BINDINGS, Pipelines

_ACTION = "recording a program"


class VulkanRecording:
    def __init__(self, device: Any, command_pool: Any, tick_seconds: float) -> None:
        self._vk = vk = vulkan()
        self._device, self._command_pool, self._tick_seconds = device, command_pool, tick_seconds
        self._descriptor_pool = self._query_pool = vk.ffi.NULL
        self._stamps = 0
        self.has_new_pipeline = False
        self._commands = vk.ffi.new("VkCommandBuffer[1]")
        self.submission = vk.ffi.new(
            "VkSubmitInfo*",
            {"sType": vk.VK_STRUCTURE_TYPE_SUBMIT_INFO, "commandBufferCount": 1, "pCommandBuffers": self._commands},
        )

    def write(self, launches: Sequence[Launch], pipelines: Pipelines, *, timed: bool) -> None:
        vk, lib, null = self._vk, self._vk.lib, self._vk.ffi.NULL
        sets = self._describe(launches, pipelines.set_layout)
        commands = self._begin(len(launches) + 1 if timed else 0)
        stage, point = vk.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT, vk.VK_PIPELINE_BIND_POINT_COMPUTE
        to_shaders = self._barrier(vk.VK_ACCESS_SHADER_READ_BIT | vk.VK_ACCESS_SHADER_WRITE_BIT)
        for index, launch in enumerate(launches):
            if launch.after_barrier or timed or index == 0:
                lib.vkCmdPipelineBarrier(commands, stage, stage, 0, 1, to_shaders, 0, null, 0, null)
            self._stamp(index)
            push = vk.ffi.from_buffer(pack_parameters(launch.pipeline.shader, launch.parameters))
            lib.vkCmdBindPipeline(commands, point, pipelines.handles[launch.pipeline])
            lib.vkCmdBindDescriptorSets(commands, point, pipelines.layout, 0, 1, sets + index, 0, null)
            lib.vkCmdPushConstants(commands, pipelines.layout, vk.VK_SHADER_STAGE_COMPUTE_BIT, 0, len(push), push)
            lib.vkCmdDispatch(commands, *launch.groups)
        to_host = self._barrier(vk.VK_ACCESS_HOST_READ_BIT)
        lib.vkCmdPipelineBarrier(commands, stage, vk.VK_PIPELINE_STAGE_HOST_BIT, 0, 1, to_host, 0, null, 0, null)
        self._stamp(len(launches))
        check(lib.vkEndCommandBuffer(commands), _ACTION)

    def launch_seconds(self) -> list[float]:
        vk, count = self._vk, self._stamps
        ticks = vk.ffi.new("uint64_t[]", count)
        flags = vk.VK_QUERY_RESULT_64_BIT | vk.VK_QUERY_RESULT_WAIT_BIT
        result = vk.lib.vkGetQueryPoolResults(self._device, self._query_pool, 0, count, 8 * count, ticks, 8, flags)
        check(result, "reading timestamps")
        return [(end - start) * self._tick_seconds for start, end in pairwise(ticks)]

    def release(self) -> None:
        lib, null = self._vk.lib, self._vk.ffi.NULL
        lib.vkFreeCommandBuffers(self._device, self._command_pool, 1, self._commands)
        lib.vkDestroyDescriptorPool(self._device, self._descriptor_pool, null)
        lib.vkDestroyQueryPool(self._device, self._query_pool, null)

    def _begin(self, stamps: int) -> Any:
        vk = self._vk
        request = vk.VkCommandBufferAllocateInfo(commandPool=self._command_pool, commandBufferCount=1)
        check(vk.lib.vkAllocateCommandBuffers(self._device, vk.ffi.addressof(request), self._commands), _ACTION)
        # The next token's step is queued while this one still runs.
        begin = vk.VkCommandBufferBeginInfo(flags=vk.VK_COMMAND_BUFFER_USAGE_SIMULTANEOUS_USE_BIT)
        check(vk.lib.vkBeginCommandBuffer(self._commands[0], vk.ffi.addressof(begin)), _ACTION)
        if stamps:
            request = vk.VkQueryPoolCreateInfo(queryType=vk.VK_QUERY_TYPE_TIMESTAMP, queryCount=stamps)
            self._query_pool = create("vkCreateQueryPool", "VkQueryPool", self._device, request, _ACTION)
            self._stamps = stamps
            vk.lib.vkCmdResetQueryPool(self._commands[0], self._query_pool, 0, stamps)
        return self._commands[0]

    def _stamp(self, index: int) -> None:
        if self._stamps:
            stage = self._vk.VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT
            self._vk.lib.vkCmdWriteTimestamp(self._commands[0], stage, self._query_pool, index)

    def _barrier(self, access: int) -> Any:
        vk = self._vk
        fields = (vk.VK_STRUCTURE_TYPE_MEMORY_BARRIER, vk.ffi.NULL, vk.VK_ACCESS_SHADER_WRITE_BIT, access)
        return vk.ffi.new("VkMemoryBarrier*", fields)

    def _describe(self, launches: Sequence[Launch], set_layout: Any) -> Any:
        """A descriptor set for each launch."""
        vk, ffi, count = self._vk, self._vk.ffi, len(launches)
        storage = vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER
        request = vk.VkDescriptorPoolCreateInfo(
            maxSets=count, pPoolSizes=[vk.VkDescriptorPoolSize(storage, BINDINGS * count)]
        )
        self._descriptor_pool = create("vkCreateDescriptorPool", "VkDescriptorPool", self._device, request, _ACTION)
        request = vk.VkDescriptorSetAllocateInfo(descriptorPool=self._descriptor_pool, pSetLayouts=[set_layout] * count)
        sets = ffi.new("VkDescriptorSet[]", count)
        check(vk.lib.vkAllocateDescriptorSets(self._device, ffi.addressof(request), sets), _ACTION)

        ranges = [
            ffi.new(
                "VkDescriptorBufferInfo[]", [(block.handle.buffer, at, size) for block, at, size in launch.bindings]
            )
            for launch in launches
        ]
        kind = vk.VK_STRUCTURE_TYPE_WRITE_DESCRIPTOR_SET
        writes = [(kind, ffi.NULL, sets[i], 0, 0, len(info), storage, ffi.NULL, info) for i, info in enumerate(ranges)]
        vk.lib.vkUpdateDescriptorSets(self._device, count, ffi.new("VkWriteDescriptorSet[]", writes), 0, ffi.NULL)
        return sets
