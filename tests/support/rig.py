"""Runs a Builder's dispatches on NumPy data.

Every buffer, temporaries included, gets a host block of its own: NaN until written, and followed by guard bytes.
Bindings reach over the guard, since a driver that clips accesses to the binding would hide an overrun.
"""

from dataclasses import replace

import gguf
import numpy as np

import shape_model
from tests.reference import ternary
from tests.support.pooled_kompute import PooledKompute
from tests.support.variants import device_for, tier_of
from vkalloc import align_up
from vkbackend.device.device import Device
from vkbackend.device.runtime import Runtime
from vkbackend.device.vulkan_runtime import VulkanRuntime
from vkbackend.formats.tensor_types import TENSOR_TYPES
from vkbackend.graph.memory import Memory, Placement
from vkbackend.graph.program import run_once
from vkbackend.graph.tensor import Role, Tensor
from vkbackend.kernels.builder import Builder
from vkbackend.kernels.cache import LayerCache, Pool
from vkbackend.kernels.codebooks import CODEBOOK_TYPES, codebook_words
from vkbackend.kernels.rows import Norm
from vkbackend.kernels.step import StepLayout, StepView
from vkbackend.kernels.step_shape import StepShape
from vkbackend.kernels.target import Target
from vkbackend.kernels.weights import Matrix, repack

# NaN as f32 and as two f16, and signalling, so that arithmetic on it never gives the same bits back.
POISON = 0x7FA57DA5
_GUARD_BYTES = 16384
_LAYOUT = StepLayout(ring_tokens=1024, pages=2048)


class _WideRuntime(VulkanRuntime):
    def record(self, launches, *, timed):
        def widened(launch):
            return launch._replace(bindings=[b._replace(size=b.block.size - b.offset) for b in launch.bindings])

        return super().record([widened(launch) for launch in launches], timed=timed)


_runtimes: dict[str, Runtime] = {}
"""One for each variant and process, so that a pipeline is compiled once."""


def close_devices():
    while _runtimes:
        _runtimes.popitem()[1].close()


class Rig:
    def __init__(self, variant="baseline", limits=None, facts=None, **wishes):
        """`limits` lower the device's, `facts` replace its capabilities, and `wishes` are fields of Target.

        Beside the variants there are two routes through the subgroup tier: "integer" has integer dot products for a few
        tokens, and "int8" also rounds several tokens to 8 bits.
        """
        wishes["int8_activations"] = variant == "int8"
        if variant in ("integer", "int8"):
            variant, facts = "subgroup", {"fast_integer_dot": True, **(facts or {})}
        real, tier = device_for(variant), tier_of(variant)
        if variant not in _runtimes:
            _runtimes[variant] = PooledKompute(real) if variant == "kompute" else _WideRuntime(real, tier)
        self.variant, self._runtime = variant, _runtimes[variant]
        capabilities = replace(real, limits=real.limits.lowered(**limits or {}), **facts or {})
        self.target = Target(capabilities, tier, **wishes)
        self.device = Device(capabilities, tier, self._runtime)
        self.memory = Memory(self.device, Placement([], [], capabilities.limits, capabilities.limits.max_block))
        self.rng = np.random.default_rng(0)
        self.dispatches = []
        """All that have run."""
        self._state = Tensor.new(Role.SCRATCH, 1, _LAYOUT.size, 1)
        self.step = StepView(memoryview(self.bytes(self._state)), _LAYOUT)

    def close(self):
        self._runtime.drain()
        for block, _ in self.memory.places.values():
            self._runtime.free(block)

    def bytes(self, tensor):
        """A view that can be written."""
        buffer = tensor.buffer
        if buffer not in self.memory.places:
            self.device.limits.check_block(buffer.size, "a buffer")
            block = self._runtime.allocate(align_up(buffer.size, 4) + _GUARD_BYTES, host=True)
            np.frombuffer(block.mapped, np.uint32)[:] = POISON
            self.memory.places[buffer], buffer.role = (block, 0), Role.HOST
        return np.frombuffer(self.memory.view(tensor), np.uint8)

    def read(self, tensor):
        values = self.bytes(tensor).view(np.float16 if tensor.item_bytes == 2 else np.float32)
        return values.reshape(tensor.rows, -1).copy()

    def tensor(self, values, like=None):
        """`values` as the first rows of `like`, by default of a new f32 tensor of their size."""
        values = np.atleast_2d(values)
        tensor = like or Tensor.new(Role.SCRATCH, *values.shape)
        data = np.ascontiguousarray(values, np.float16 if tensor.item_bytes == 2 else np.float32).view(np.uint8).ravel()
        self.bytes(tensor)[: len(data)] = data
        return tensor

    def raw(self, values):
        data = np.ascontiguousarray(values).view(np.uint8).ravel()
        tensor = Tensor.new(Role.SCRATCH, 1, align_up(len(data), 16), 1)
        self.bytes(tensor)[: len(data)] = data
        return tensor

    def normal(self, *shape):
        return self.rng.standard_normal(shape, np.float32)

    def norm(self, width, epsilon=1e-5):
        weight = self.rng.uniform(0.5, 1.5, width).astype(np.float32)
        return Norm(self.tensor(weight), epsilon), weight

    def matrix(self, rows, width, type_name, partner=None, values=None, **options):
        """A repacked matrix, random unless `values` are given, and what gguf says that it holds."""
        stored, weights = self._quantized(rows, width, type_name, values)
        if type_name in CODEBOOK_TYPES:
            options["codebook"] = self.raw(codebook_words())
        matrix = Matrix.new(
            rows, width, TENSOR_TYPES[type_name], self.target.limits, TENSOR_TYPES.get(partner), **options
        )
        g = Builder(self.target, self._state)
        for part in matrix.parts:
            repack(g, self.raw(stored[part.rows.start : part.rows.stop]), part, width, 0, len(part.rows))
        self.run(g)
        return matrix, weights

    def _quantized(self, rows, width, type_name, values):
        if type_name == "PTQ1_0":
            blocks, weights = ternary.quantize(self.normal(rows, width) / 16)
            return blocks.reshape(rows, -1), weights
        kind = gguf.GGMLQuantizationType[type_name]
        if values is None:
            pool = shape_model.block_pool(kind, 1 / 16, 0)
            stored = pool[self.rng.integers(0, len(pool), rows * width // gguf.GGML_QUANT_SIZES[kind][0])]
        else:
            stored = gguf.quantize(np.asarray(values, np.float32), kind).view(np.uint8)
        stored = stored.reshape(rows, -1)
        return stored, shape_model.dequantize(stored, kind).astype(np.float64)

    def builder(self, count=1, position=0, every_row=True):
        """For a step of `count` tokens, which may be padded to more rows."""
        self.step.set(position=position, count=count, outputs=1)
        return Builder(self.target, self._state, StepShape.covering(position, count, every_row))

    def cache(self, format, tokens, most_segment_tokens):
        """A layer's cache, whose pages the sequence takes in a random order within each segment."""
        cache, pool = LayerCache.new(format, tokens, most_segment_tokens), Pool.holding(tokens, most_segment_tokens)
        cache.add_pages(pool)
        pages = np.arange(pool.pages).reshape(pool.segments, -1)
        self.step.table()[: pool.pages] = np.random.default_rng(0).permuted(pages, axis=1).ravel()
        return cache

    def run(self, g):
        tensors = {tensor.buffer: tensor for dispatch in g.dispatches for tensor in dispatch.tensors}
        for tensor in tensors.values():
            self.bytes(tensor)
        run_once(self.memory, g.dispatches)
        self.dispatches += g.dispatches
        for buffer in tensors:
            guard = np.frombuffer(self.memory.places[buffer][0].mapped, np.uint32)[-_GUARD_BYTES // 4 :]
            assert (guard == POISON).all(), f"a write past {buffer} in {[d.label for d in g.dispatches]}"

    def ran(self, kernel):
        """The constants of each dispatch so far whose kernel's name starts like this."""
        return [dict(d.pipeline.constants) for d in self.dispatches if d.pipeline.shader.name.startswith(kernel)]
