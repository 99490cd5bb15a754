"""PTQ1_0, which the gguf package lacks: 128 values as base-3 digits in 26 bytes, then an f16 scale."""

import numpy as np

_INDEX = np.arange(128)
_RUNS = [_INDEX < 80, _INDEX < 120, _INDEX >= 120]
_BYTE = np.select(_RUNS, [_INDEX % 16, 16 + _INDEX % 8, 24 + _INDEX % 2])
_DIGIT = np.select(_RUNS, [_INDEX // 16, (_INDEX - 80) // 8, (_INDEX - 120) // 2])


def quantize(weights):
    """The blocks' bytes, and the values that they stand for."""
    values = np.reshape(weights, (-1, 128))
    scales = (1.3 * np.abs(values).mean(axis=1, keepdims=True)).astype(np.float16)
    digits = np.clip(np.round(values / scales), -1, 1).astype(int) + 1
    numbers = np.zeros((len(values), 26), int)
    for index in _INDEX:
        numbers[:, _BYTE[index]] += digits[:, index] * 3 ** (4 - _DIGIT[index])
    blocks = np.hstack([(-(-256 * numbers // 243)).astype(np.uint8), scales.view(np.uint8)])
    return blocks, ((digits - 1) * scales.astype(np.float64)).reshape(np.shape(weights))
