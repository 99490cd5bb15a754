"""The models' operations in float64 NumPy, written for reading rather than speed. Nothing here uses vkbackend."""

import math

import gguf
import numpy as np


def _f64(x):
    return np.asarray(x, np.float64)


def relative_error(ours, reference) -> float:
    """‖ours − reference‖ / ‖reference‖. A NaN gives infinity, so that it passes no bound."""
    ours, reference = _f64(ours), _f64(reference)
    if ours.shape != reference.shape:
        raise ValueError(f"shapes differ: {ours.shape} against the reference's {reference.shape}")
    if not (np.isfinite(ours).all() and np.isfinite(reference).all()):
        return math.inf
    distance, length = np.linalg.norm(ours - reference), np.linalg.norm(reference)
    if length == 0:
        return math.inf if distance else 0.0
    return float(distance / length)


def rms_norm(x, w, eps):
    """Over the last axis."""
    x = _f64(x)
    return x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + eps) * _f64(w)


def softplus(x):
    return np.logaddexp(0.0, _f64(x))


def sigmoid(x):
    return np.exp(-softplus(-_f64(x)))


def silu(x):
    return _f64(x) * sigmoid(x)


def rope_frequencies(dimensions: int, base: float):
    """Radians per position for each pair of the rotated dimensions."""
    return float(base) ** (-np.arange(0, dimensions, 2) / dimensions)


def yarn_frequencies(dimensions: int, base: float, scale: float, original_context: int):
    """Pairs that turn often within the original context keep their pace; slow ones are slowed by `scale`."""

    def pair_turning(times):
        return dimensions * math.log(original_context / (2 * math.pi * times)) / (2 * math.log(base))

    low = max(0, math.floor(pair_turning(32)))
    high = min(dimensions - 1, math.ceil(pair_turning(1)))
    slowed = np.clip((np.arange(dimensions // 2) - low) / max(0.001, high - low), 0, 1)
    return rope_frequencies(dimensions, base) * (1 - slowed + slowed / scale)


def yarn_magnitude(scale: float) -> float:
    return 1 + 0.1 * math.log(scale)


def rope(x, positions, frequencies, neox: bool, magnitude=1.0):
    """Rotate the first n = 2·len(frequencies) dimensions of x[tokens, heads, D].

    The pairs are (j, j + n/2) with `neox`, and (2j, 2j + 1) without.
    """
    x = _f64(x)
    pairs = np.arange(len(frequencies))
    first, second = (pairs, pairs + len(pairs)) if neox else (2 * pairs, 2 * pairs + 1)
    angles = _f64(positions)[:, None, None] * _f64(frequencies)
    cos, sin = magnitude * np.cos(angles), magnitude * np.sin(angles)
    out = x.copy()
    out[..., first] = x[..., first] * cos - x[..., second] * sin
    out[..., second] = x[..., first] * sin + x[..., second] * cos
    return out


def hadamard(x, block: int):
    """The normalised Sylvester transform of each `block` values along the last axis. It is its own inverse."""
    x = _f64(x)
    if block.bit_count() != 1 or x.shape[-1] % block:
        raise ValueError(f"{block} is not a power of two that divides {x.shape[-1]}")
    matrix = np.ones((1, 1))
    while len(matrix) < block:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    return (x.reshape(-1, block) @ matrix).reshape(x.shape) / math.sqrt(block)


def attention(q, k, v, first_position: int, scale: float):
    """Causal attention of q[T, H, D] over k and v[N, Hkv, D], giving [T, H, D].

    Query t is at `first_position + t` and key n at n. Keys past the last query are never read.
    """
    tokens, heads, _ = np.shape(q)
    q, k, v = _f64(q), _f64(k[: first_position + tokens]), _f64(v[: first_position + tokens])
    visible = np.arange(len(k)) <= first_position + np.arange(tokens)[:, None]
    out = np.empty((tokens, heads, v.shape[-1]))
    for head in range(heads):
        kv_head = head // (heads // k.shape[1])
        scores = np.where(visible, scale * q[:, head] @ k[:, kv_head].T, -np.inf)
        weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
        out[:, head] = weights @ v[:, kv_head] / weights.sum(axis=-1, keepdims=True)
    return out


def cache_round_trip(x, type: str):
    """What a cache of f32, f16, q8_0 or q4_0 gives back for x. Blocks run along the last axis."""
    kind = gguf.GGMLQuantizationType[type.upper()]
    return _f64(gguf.dequantize(gguf.quantize(np.ascontiguousarray(x, np.float32), kind), kind))


def cache_rotations(head_size: int, cache_type_k: str, cache_type_v: str) -> tuple[int, int]:
    """llama.cpp's Hadamard block sizes for K (with Q) and for V. A block of 1 is no rotation."""
    if head_size % 64:
        return 1, 1
    largest_power_of_two = head_size & -head_size
    return largest_power_of_two if cache_type_k.startswith("q") else 1, 64 if cache_type_v.startswith("q") else 1


def cached_attention(q, k, v, first_position: int, scale: float, cache_type_k="f32", cache_type_v="f32"):
    """`attention` with K and V passed through a cache, rotated first where it is quantized."""
    k_block, v_block = cache_rotations(np.shape(k)[-1], cache_type_k, cache_type_v)
    k = cache_round_trip(hadamard(k, k_block), cache_type_k)
    v = cache_round_trip(hadamard(v, v_block), cache_type_v)
    return hadamard(attention(hadamard(q, k_block), k, v, first_position, scale), v_block)


def causal_conv(x, taps, history=None):
    """DeltaNet's convolution and SiLU of x[T, C] with taps[C, W], of which the last meets the newest token.

    `history` holds the W − 1 rows before x, oldest first. Returns the result and the next history.
    """
    x, taps = _f64(x), _f64(taps)
    channels, width = taps.shape
    rows = np.concatenate([np.zeros((width - 1, channels)) if history is None else _f64(history), x])
    return silu(sum(taps[:, j] * rows[j : j + len(x)] for j in range(width))), rows[len(x) :]


def unit_length(x, eps):
    """Over the last axis. `eps` is a floor under the length."""
    x = _f64(x)
    return x / np.maximum(np.linalg.norm(x, axis=-1, keepdims=True), eps)


def delta_decay(alpha, ssm_a, ssm_dt):
    """The share of its state that each head keeps at each token, from the projection alpha[T, Hv]."""
    return np.exp(_f64(ssm_a) * softplus(_f64(alpha) + _f64(ssm_dt)))


def delta_rule(q, k, v, beta, decay, state=None):
    """The gated delta rule for unit q and k[T, Hk, S], v[T, Hv, S], and beta and decay[T, Hv] in (0, 1).

    `state` is [Hv, value, key]. Returns the output [T, Hv, S] and the next state.
    """
    q, k, v, beta, decay = map(_f64, (q, k, v, beta, decay))
    tokens, heads, size = v.shape
    key_head = np.arange(heads) % k.shape[1]
    state = np.zeros((heads, size, k.shape[-1])) if state is None else _f64(state)
    out = np.empty_like(v)
    for t in range(tokens):
        query, key = q[t, key_head], k[t, key_head]
        state = decay[t, :, None, None] * state
        correction = beta[t, :, None] * (v[t] - np.einsum("hvk,hk->hv", state, key))
        state = state + correction[:, :, None] * key[:, None, :]
        out[t] = np.einsum("hvk,hk->hv", state, query) / math.sqrt(k.shape[-1])
    return out, state


def delta_net(qkv, beta, alpha, taps, ssm_a, ssm_dt, key_heads: int, eps, history=None, state=None):
    """DeltaNet from its raw projections, qkv[T, (2·Hk + Hv)·S] and beta and alpha[T, Hv], up to the output norm.

    Returns the output [T, Hv, S], the next history and the next state.
    """
    tokens, value_heads = np.shape(beta)
    mixed, history = causal_conv(qkv, taps, history)
    q, k, v = np.split(mixed.reshape(tokens, 2 * key_heads + value_heads, -1), [key_heads, 2 * key_heads], axis=1)
    decay = delta_decay(alpha, ssm_a, ssm_dt)
    out, state = delta_rule(unit_length(q, eps), unit_length(k, eps), v, sigmoid(beta), decay, state)
    return out, history, state


def gated_norm(x, gate, w, eps):
    """DeltaNet's output norm, for x and gate[T, Hv, S]."""
    return rms_norm(x, w, eps) * silu(gate)
