"""All that a model keeps on the device, declared from the header alone, and where each weight's bytes come from."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vkalloc import Limits, align_up
from vkbackend.formats.gguf_file import GGUFFile, TensorInfo
from vkbackend.formats.tensor_types import FLOAT_TYPES
from vkbackend.graph.tensor import Buffer, Role, Tensor
from vkbackend.kernels.cache import CacheFormat, LayerCache
from vkbackend.kernels.rows import Norm
from vkbackend.kernels.weights import UNIT, WEIGHT_TYPES, Matrix
from vkbackend.models.hyperparameters import Hyperparameters


class ContextOptions(NamedTuple):
    capacity: int
    cache_types: tuple[str, str]
    block_size: int
    rope_scaling: str | None = None
    rope_scale: float | None = None
    rope_freq_base: float | None = None
    yarn_orig_ctx: int | None = None


class Inventory:
    def __init__(
        self, tensors: Mapping[str, TensorInfo], numbers: Hyperparameters, context: ContextOptions, limits: Limits
    ) -> None:
        self.tensors, self.numbers, self.context, self._limits = tensors, numbers, context, limits
        self.buffers: list[Buffer] = []
        self.matrices: dict[TensorInfo, Matrix] = {}
        self.tables: list[tuple[Tensor, Callable[[GGUFFile], NDArray[Any]]]] = []
        self.caches: list[LayerCache] = []
        self.states: list[Tensor] = []
        self.segment_tokens = context.capacity

    def info(self, name: str, *shape: int, types: tuple[str, ...] = FLOAT_TYPES) -> TensorInfo:
        if name not in self.tensors:
            raise self.numbers.error(f"lacks the tensor {name}; download it again, or use another conversion")
        info = self.tensors[name]
        if info.shape != shape:
            raise self.numbers.error(
                f"has {name} of shape {info.shape}, where its metadata implies {shape}; "
                "check any --override-kv, or download it again"
            )
        if info.type.name not in types:
            raise self.numbers.error(
                f"stores {name} as {info.type.name}, which is not supported; use a file with only {', '.join(types)}"
            )
        return info

    def matrix(self, name: str, rows: int, width: int, partner: str | None = None) -> Matrix:
        """A matrix and its `partner` split at the same rows."""
        info = self.info(name, rows, width, types=WEIGHT_TYPES)
        self.numbers.require(width % UNIT == 0, f"rows of {width} values in {name}, not a multiple of {UNIT}")
        if info not in self.matrices:
            other = self.info(partner, rows, width, types=WEIGHT_TYPES).type if partner else None
            self.matrices[info] = Matrix.new(rows, width, info.type, self._limits, other)
            self.buffers += [part.tensor.buffer for part in self.matrices[info].parts]
        return self.matrices[info]

    def table(self, words: int, compute: Callable[[GGUFFile], NDArray[Any]]) -> Tensor:
        """32-bit values that are computed when the model loads."""
        tensor = self._keep(Tensor.new(Role.WEIGHTS, 1, align_up(words, 4)))
        self.tables.append((tensor, compute))
        return tensor

    def floats(self, *infos: TensorInfo) -> Tensor:
        """These tensors as f32, one after another."""
        words = sum(int(np.prod(info.shape)) for info in infos)
        return self.table(words, lambda file: np.concatenate([file.read_floats(info).ravel() for info in infos]))

    def norm(self, name: str, width: int) -> Norm:
        return Norm(self.floats(self.info(name, width)), self.numbers.number("attention.layer_norm_rms_epsilon"))

    def cache(self, kv_heads: int, head_size: int) -> LayerCache:
        format = CacheFormat(kv_heads, head_size, self.context.cache_types)
        self.segment_tokens = format.segment_tokens(self._limits, self.context.block_size)
        cache = LayerCache.new(format, self.context.capacity, self.segment_tokens)
        self.caches.append(cache)
        self.buffers += [side.buffer for segment in cache.segments for side in (segment.keys, segment.values)]
        return cache

    def state(self, rows: int, width: int) -> Tensor:
        """Recurrent state in f32."""
        self.states.append(self._keep(Tensor.new(Role.CACHE, rows, width)))
        return self.states[-1]

    def _keep(self, tensor: Tensor) -> Tensor:
        self._limits.check_binding(tensor.size, "a layer's vector or state")
        self.buffers.append(tensor.buffer)
        return tensor
