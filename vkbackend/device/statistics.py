"""What a driver's compiler makes of pipelines, by VK_KHR_pipeline_executable_properties. Nothing is run."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

from vkbackend.device import gate
from vkbackend.device.capabilities import Capabilities, Tier
from vkbackend.device.compile_notice import CompileNotice
from vkbackend.device.drivers import STATISTIC_NAMES
from vkbackend.device.loader import check, vulkan
from vkbackend.device.physical import PhysicalDevice
from vkbackend.device.runtime import Pipeline
from vkbackend.device.vulkan_pipelines import Pipelines

_AT_ONCE = 16


class Statistics(NamedTuple):
    """Each is None where the driver doesn't say."""

    spills: int | None = None
    registers: int | None = None
    shared_memory: int | None = None
    occupancy: int | None = None

    @classmethod
    def of(cls, reported: Mapping[str, int]) -> "Statistics":
        """Reads the statistics from a driver's own names for them."""
        found = ([reported[name] for name in STATISTIC_NAMES[field] if name in reported] for field in cls._fields)
        return cls(*(sum(values) if values else None for values in found))


def compile_pipelines(capabilities: Capabilities, tier: Tier, pipelines: Sequence[Pipeline]) -> Iterator[Statistics]:
    """Yields each pipeline's statistics, in order."""
    if not pipelines:
        return
    physical = PhysicalDevice(capabilities.index)
    reports = physical.has_statistics
    with ExitStack() as owned:
        device = physical.open(capabilities, tier, statistics=reports)
        owned.callback(vulkan().vkDestroyDevice, device, None)
        built = Pipelines(device, capabilities, CompileNotice(capabilities.name), statistics=reports)
        owned.callback(built.close)
        for first in range(0, len(pipelines), _AT_ONCE):
            some = pipelines[first : first + _AT_ONCE]
            for pipeline in some:
                gate.check_pipeline(capabilities, pipeline)
            built.build(some)
            yield from (Statistics.of(_reported(device, built.handles[each]) if reports else {}) for each in some)


def _reported(device: Any, pipeline: Any) -> dict[str, int]:
    vk, name, action = vulkan(), "vkGetPipelineExecutableStatisticsKHR", "reading a kernel's statistics"
    query = vk.ffi.cast(f"PFN_{name}", vk.lib.vkGetDeviceProcAddr(device, name.encode()))
    executable, count = vk.VkPipelineExecutableInfoKHR(pipeline=pipeline, executableIndex=0), vk.ffi.new("uint32_t*")
    check(query(device, vk.ffi.addressof(executable), count, vk.ffi.NULL), action)
    blank = {"sType": vk.VK_STRUCTURE_TYPE_PIPELINE_EXECUTABLE_STATISTIC_KHR}
    answers = vk.ffi.new("VkPipelineExecutableStatisticKHR[]", [blank] * count[0])
    check(query(device, vk.ffi.addressof(executable), count, answers), action)
    whole = (
        vk.VK_PIPELINE_EXECUTABLE_STATISTIC_FORMAT_INT64_KHR,
        vk.VK_PIPELINE_EXECUTABLE_STATISTIC_FORMAT_UINT64_KHR,
    )
    return {
        vk.ffi.string(answer.name).decode(errors="replace"): answer.value.i64
        for answer in answers[0 : count[0]]
        if answer.format in whole
    }
