"""The ggml tensor types and the size of their blocks."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class TensorType:
    """A storage format in which every `block_values` consecutive values of a row take `block_bytes`."""

    id: int
    name: str
    block_values: int
    block_bytes: int

    def row_bytes(self, columns: int) -> int:
        if columns % self.block_values:
            raise ValueError(f"{columns} values are not a whole number of {self.name} blocks")
        return columns // self.block_values * self.block_bytes


TENSOR_TYPES: dict[str, TensorType] = {
    kind.name: kind
    for kind in (
        TensorType(0, "F32", 1, 4),
        TensorType(1, "F16", 1, 2),
        TensorType(2, "Q4_0", 32, 18),
        TensorType(3, "Q4_1", 32, 20),
        TensorType(6, "Q5_0", 32, 22),
        TensorType(7, "Q5_1", 32, 24),
        TensorType(8, "Q8_0", 32, 34),
        TensorType(9, "Q8_1", 32, 40),
        TensorType(10, "Q2_K", 256, 84),
        TensorType(11, "Q3_K", 256, 110),
        TensorType(12, "Q4_K", 256, 144),
        TensorType(13, "Q5_K", 256, 176),
        TensorType(14, "Q6_K", 256, 210),
        TensorType(15, "Q8_K", 256, 292),
        TensorType(16, "IQ2_XXS", 256, 66),
        TensorType(17, "IQ2_XS", 256, 74),
        TensorType(18, "IQ3_XXS", 256, 98),
        TensorType(19, "IQ1_S", 256, 50),
        TensorType(20, "IQ4_NL", 32, 18),
        TensorType(21, "IQ3_S", 256, 110),
        TensorType(22, "IQ2_S", 256, 82),
        TensorType(23, "IQ4_XS", 256, 136),
        TensorType(24, "I8", 1, 1),
        TensorType(25, "I16", 1, 2),
        TensorType(26, "I32", 1, 4),
        TensorType(27, "I64", 1, 8),
        TensorType(28, "F64", 1, 8),
        TensorType(29, "IQ1_M", 256, 56),
        TensorType(30, "BF16", 1, 2),
        TensorType(34, "TQ1_0", 256, 54),
        TensorType(35, "TQ2_0", 256, 66),
        TensorType(39, "MXFP4", 32, 17),
        TensorType(40, "NVFP4", 64, 36),
        TensorType(41, "Q1_0", 128, 18),
        TensorType(143, "PTQ1_0", 128, 28),  # of PrismML's fork
    )
}
TENSOR_TYPES_BY_ID: dict[int, TensorType] = {kind.id: kind for kind in TENSOR_TYPES.values()}
FLOAT_TYPES = ("F32", "F16", "BF16")


def to_float32(raw: NDArray[np.uint8], type_name: str) -> NDArray[np.float32]:
    """The values in the bytes of one of FLOAT_TYPES."""
    if type_name == "BF16":  # the upper half of a float32
        widened = raw.view("<u2").astype(np.uint32)
        widened <<= 16
        return widened.view(np.float32)
    return raw.view({"F32": "<f4", "F16": "<f2"}[type_name]).astype(np.float32, copy=False)
