"""The limits of a runtime that can only bind a block whole."""

from __future__ import annotations

from dataclasses import asdict, dataclass

from vkalloc import Limits

HOST_ATOM = 256
"""Kompute flushes all of a host tensor, which is valid only for a multiple of nonCoherentAtomSize: at most this."""


@dataclass(frozen=True)
class WholeBlockLimits(Limits):
    """A block is a binding, so it also fits maxStorageBufferRange. That keeps it under 4 GiB, where sizes wrap."""

    @classmethod
    def of(cls, limits: Limits) -> WholeBlockLimits:
        return cls(**asdict(limits))

    @property
    def max_block(self) -> int:
        return min(super().max_block, self.max_storage_buffer_range, 2**32 - 1) // HOST_ATOM * HOST_ATOM

    @property
    def block_limit_name(self) -> str:
        if min(self.max_storage_buffer_range, 2**32 - 1) < super().max_block:
            return "maxStorageBufferRange"
        return "maxBufferSize" if super().max_block == self.max_buffer_size else "maxMemoryAllocationSize"
