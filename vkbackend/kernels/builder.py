"""The list of dispatches that a step's kernels append to."""

from collections.abc import Iterable, Mapping
from copy import copy
from functools import cache
from importlib.resources import files
from typing import Any

from vkbackend.device.capabilities import Tier
from vkbackend.device.runtime import Pipeline
from vkbackend.device.spirv import Shader
from vkbackend.formats.tensor_types import FLOAT_TYPES, TENSOR_TYPES
from vkbackend.graph.dispatch import Dispatch
from vkbackend.graph.tensor import Role, Tensor
from vkbackend.kernels.step_shape import StepShape
from vkbackend.kernels.target import Target

COMMON_TYPES = (*FLOAT_TYPES, "Q4_0", "Q5_0", "Q8_0", "Q4_K", "Q5_K", "Q6_K")
"""The weight types in a kernel's smaller build, which a driver compiles faster."""
MOST_BLOCKS = 4
"""The most matrices that a subgroup's rectangle of sums has on a side. See REPEAT_4 in shaders/include/coopmat.glsl."""
_COMMON_TYPE_IDS = {TENSOR_TYPES[name].id for name in COMMON_TYPES}


@cache
def load_shader(kernel: str, variant: str) -> Shader | None:
    file = files(__package__).joinpath("spirv").joinpath(f"{kernel}.{variant}.spv")
    return Shader(kernel, file.read_bytes()) if file.is_file() else None


def make_pipeline(target: Target, kernel: str, threads: int, **constants: int) -> Pipeline:
    """The kernel's best variant for the target, with the device's own constants added."""
    device, variants = target.capabilities, [tier.label for tier in Tier if tier <= target.tier]
    m, n, k = device.matrix_shape or (0, 0, 0)
    if target.converts_matrices:
        variants.append("coopmat2")
    common = all(value in _COMMON_TYPE_IDS for name, value in constants.items() if name.startswith("TYPE"))
    builds = (variant if common else f"{variant}.all" for variant in reversed(variants))
    shader = next(found for build in builds if (found := load_shader(kernel, build)))
    facts = {"THREADS": threads, "SUBGROUP": target.subgroup, "MATRIX_M": m, "MATRIX_N": n, "MATRIX_K": k}
    facts["LOCKSTEP"] = device.kind == "cpu"
    facts["KEEPS_SUBNORMALS"] = device.keeps_subnormals and target.tier > Tier.BASELINE
    facts["FRUGAL"] = target.frugal
    used = {name: value for name, value in facts.items() if name in shader.constant_ids}
    return Pipeline(shader, tuple((name, int(value)) for name, value in (used | constants).items()))


def specialized(pipeline: Pipeline, **changes: int) -> Pipeline:
    """The same pipeline with other values for some constants."""
    constants = dict(pipeline.constants) | changes
    return Pipeline(pipeline.shader, tuple((name, int(value)) for name, value in constants.items()))


def fits(target: Target, pipeline: Pipeline) -> bool:
    return _shared_bytes(pipeline) <= target.limits.max_compute_shared_memory_size


def suits(target: Target, pipeline: Pipeline, registers: int) -> bool:
    """Whether a pipeline that needs about this many registers neither spills nor leaves the SIMDs short of work."""
    threads = dict(pipeline.constants)["THREADS"]
    return _shared_bytes(pipeline) <= target.shared_bytes(threads) and registers <= target.registers(threads)


def first_that_suits(target: Target, candidates: Iterable[tuple[Pipeline, int]]) -> Pipeline:
    """Takes pipelines with their registers, the fastest first. If none suits, the last is the most modest."""
    for pipeline, registers in candidates:
        if suits(target, pipeline, registers):
            break
    return pipeline


@cache
def _shared_bytes(pipeline: Pipeline) -> int:
    return pipeline.shader.shared_bytes(dict(pipeline.constants))


class Builder:
    def __init__(self, target: Target, step_state: Tensor, shape: StepShape | None = None) -> None:
        self.target, self.step_state, self.shape = target, step_state, shape or StepShape()
        self.dispatches: list[Dispatch] = []
        self.routes: set[str] = set()
        self.kv_splits = 1
        self.abridged = False
        """Whether one block may stand for all of its make, as in a graph that is only planned."""
        self.overlapped = 0
        """The first dispatch that has no copy from the host beside it yet."""

    def going_on_as(self, shape: StepShape) -> "Builder":
        """Returns a builder that appends to the same list. The step's routes stay those of its own shape."""
        rest = copy(self)
        rest.shape, rest.routes = shape, set()
        return rest

    def temporary(self, rows: int, width: int, item_bytes: int = 4) -> Tensor:
        return Tensor.new(Role.TEMPORARY, rows, width, item_bytes)

    def operand(self, rows: int, width: int) -> Tensor:
        """A temporary in the form that a product reads: f16 on matrix cores."""
        return self.temporary(rows, width, 2 if self.target.takes_halves(rows, width) else 4)

    def add(
        self,
        pipeline: Pipeline,
        groups: tuple[int, ...],
        tensors: Mapping[str, Tensor | None],
        parameters: Mapping[str, Any],
        *,
        bytes: int,
        flops: int = 0,
        detail: str = "",
        positions: range | None = None,
    ) -> None:
        """`tensors` go by the shader's names. Vulkan wants every slot bound, so those left out get a stand-in."""
        shader = pipeline.shader
        given = {slot: tensor for name, slot in shader.bindings.items() if (tensor := tensors.get(name))}
        output = next(given[slot] for slot in shader.written_slots if slot in given)
        bound = [
            given.get(slot, output if slot in shader.written_slots else self.step_state)
            for slot in range(len(shader.bindings))
        ]
        x, y, z = (*groups, 1, 1)[:3]
        on_bus = min(bytes, sum(each.size for each in given.values() if each.buffer.role is Role.HOST_WEIGHTS))
        load = self.target.load(bytes, flops, on_bus, on_matrix_cores="MATRIX_M" in shader.constant_ids)
        label = f"{shader.name} {detail}".rstrip()
        self.dispatches.append(Dispatch(pipeline, bound, parameters, (x, y, z), label, bytes, flops, load, positions))
