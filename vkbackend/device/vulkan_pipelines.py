"""Compute pipelines on the `vulkan` runtime: built on demand, in parallel, through a cache on disk."""

import os
import struct
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from vkbackend.device.capabilities import Capabilities
from vkbackend.device.loader import check, create, vulkan
from vkbackend.device.runtime import Pipeline
from vkbackend.device.store import StoredFile

BINDINGS = 8
_PUSH_BYTES = 128
_REQUIRE_FULL_SUBGROUPS = 2
_LARGEST_CACHE = 64 << 20


class Pipelines:
    """All pipelines share one layout, so a recording needs only one kind of descriptor set."""

    def __init__(self, device: Any, capabilities: Capabilities) -> None:
        self._vk = vk = vulkan()
        self._device, self._capabilities = device, capabilities
        self.handles: dict[Pipeline, Any] = {}
        self._closed, self._compiling, self._change = False, 0, threading.Condition()
        compute, action = vk.VK_SHADER_STAGE_COMPUTE_BIT, "preparing pipelines"
        slots = [
            vk.VkDescriptorSetLayoutBinding(slot, vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER, 1, compute)
            for slot in range(BINDINGS)
        ]
        request = vk.VkDescriptorSetLayoutCreateInfo(pBindings=slots)
        self.set_layout = create("vkCreateDescriptorSetLayout", "VkDescriptorSetLayout", device, request, action)
        request = vk.VkPipelineLayoutCreateInfo(
            pSetLayouts=[self.set_layout], pPushConstantRanges=[vk.VkPushConstantRange(compute, 0, _PUSH_BYTES)]
        )
        self.layout = create("vkCreatePipelineLayout", "VkPipelineLayout", device, request, action)

        self._file = StoredFile(capabilities, "pipelines")
        stored = self._file.read() or b""
        self._stored_size = len(stored)
        request = vk.VkPipelineCacheCreateInfo(initialDataSize=len(stored), pInitialData=vk.ffi.from_buffer(stored))
        self._cache = create("vkCreatePipelineCache", "VkPipelineCache", device, request, action)

    def build(self, pipelines: Sequence[Pipeline]) -> None:
        missing = [pipeline for pipeline in dict.fromkeys(pipelines) if pipeline not in self.handles]
        if missing:
            with ThreadPoolExecutor(min(len(missing), os.cpu_count() or 1, 8)) as pool:
                list(pool.map(self._build_unless_closed, missing))

    def close(self) -> None:
        vk, device = self._vk, self._device
        # Ctrl-C during a thread's start leaves that thread running, unknown to its pool.
        with self._change:
            self._closed = True
            self._change.wait_for(lambda: not self._compiling)
        self._save_cache()
        for handle in self.handles.values():
            vk.vkDestroyPipeline(device, handle, None)
        vk.vkDestroyPipelineCache(device, self._cache, None)
        vk.vkDestroyPipelineLayout(device, self.layout, None)
        vk.vkDestroyDescriptorSetLayout(device, self.set_layout, None)

    def _build_unless_closed(self, pipeline: Pipeline) -> None:
        with self._change:
            if self._closed:
                return
            self._compiling += 1
        try:
            self._build(pipeline)
        finally:
            with self._change:
                self._compiling -= 1
                self._change.notify_all()

    def _build(self, pipeline: Pipeline) -> None:
        vk, shader, action = self._vk, pipeline.shader, f"compiling the {pipeline.shader.name} kernel"
        code = vk.VkShaderModuleCreateInfo(codeSize=len(shader.code), pCode=shader.code)
        module = create("vkCreateShaderModule", "VkShaderModule", self._device, code, action)
        names, values = zip(*pipeline.constants, strict=True)
        data = struct.pack(f"<{len(values)}I", *values)
        constants = vk.VkSpecializationInfo(
            pMapEntries=[vk.VkSpecializationMapEntry(shader.constant_ids[n], 4 * i, 4) for i, n in enumerate(names)],
            dataSize=len(data),
            pData=vk.ffi.from_buffer(data),
        )
        width = None
        if shader.uses_subgroups and self._capabilities.can_set_subgroup_size:
            width = vk.VkPipelineShaderStageRequiredSubgroupSizeCreateInfo(
                requiredSubgroupSize=self._capabilities.subgroup_size
            )
        # The request copies this struct but not what it points to, so it must stay named until the call returns.
        stage = vk.VkPipelineShaderStageCreateInfo(
            pNext=width,
            flags=_REQUIRE_FULL_SUBGROUPS if shader.uses_subgroups else 0,
            stage=vk.VK_SHADER_STAGE_COMPUTE_BIT,
            module=module,
            pName="main",
            pSpecializationInfo=constants,
        )
        request, handle = vk.VkComputePipelineCreateInfo(stage=stage, layout=self.layout), vk.ffi.new("VkPipeline*")
        result = vk.lib.vkCreateComputePipelines(
            self._device, self._cache, 1, vk.ffi.addressof(request), vk.ffi.NULL, handle
        )
        vk.vkDestroyShaderModule(self._device, module, None)
        check(result, action)
        self.handles[pipeline] = handle[0]

    def _save_cache(self) -> None:
        ffi, read = self._vk.ffi, self._vk.lib.vkGetPipelineCacheData
        size = ffi.new("size_t*")
        if read(self._device, self._cache, size, ffi.NULL) or size[0] == self._stored_size:
            return
        data = ffi.new("char[]", size[0])
        if not read(self._device, self._cache, size, data):
            # Pipelines of old versions and models pile up, and a driver's cache can't be pruned: start again.
            self._file.write(ffi.buffer(data, size[0])[:] if size[0] <= _LARGEST_CACHE else b"")
