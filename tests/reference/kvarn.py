"""The kvarn4 cache in float64."""

import numpy as np

from tests.reference import ops

TILE = 128


def balance(tile):
    """The row and column scales that make the deviations of `tile` most even."""

    def deviations(rows, columns, axis):
        return np.clip((tile / rows / columns).std(axis, ddof=1, keepdims=True), 1e-3, 1e3)

    def imbalance(scales):
        return sum(each.max() / each.min() for each in (deviations(*scales, 0), deviations(*scales, 1)))

    rounds = [(np.ones((len(tile), 1)), np.ones((1, tile.shape[1])))]
    for _ in range(16):
        rows, columns = rounds[-1]
        columns = np.clip(columns * deviations(rows, columns, 0), np.exp(-0.3), np.exp(10))
        rounds.append((np.clip(rows * deviations(rows, columns, 1), np.exp(-0.3), np.exp(10)), columns))
    return min(rounds, key=imbalance)


def tile_round_trip(tile):
    rows, columns = balance(tile)
    balanced = tile / rows / columns
    least = balanced.min(1, keepdims=True)
    step = (balanced.max(1, keepdims=True) - least) / 15
    codes = np.round((balanced - least) / np.where(step > 0, step, np.inf))
    return (codes * _halves(rows * step) + _halves(rows * least)) * _halves(columns)


def round_trip(x, *, keys):
    """What records give back for x[tokens, heads, size], which is already rotated. A last part tile is left alone."""
    out = _halves(x)
    for first, head, channel in np.ndindex(len(x) // TILE, x.shape[1], -(-x.shape[2] // TILE)):
        tile = out[first * TILE :][:TILE, head, channel * TILE :][:, :TILE]
        tile[:] = tile_round_trip(tile.T).T if keys else tile_round_trip(tile)
    return out


def read_records(data, tokens, heads, size, side):
    """One side's bytes, by the layout in shaders/cache/kvarn.glsl, as [tokens, heads, size]. Tile 0 has no record."""
    records, spans = data.reshape(tokens // TILE, heads, -1)[1:], -(-size // TILE)
    code_bytes = records[..., : TILE * size // 2].reshape(len(records), heads, TILE, -1, 4)[..., [0, 2, 1, 3]]
    codes = np.concatenate([code_bytes & 15, code_bytes >> 4], axis=-1).reshape(len(records), heads, TILE, size)
    halves = records[..., TILE * size // 2 :].copy().view(np.float16).astype(np.float64)
    by_token, by_channel = np.split(halves, [spans * TILE * (1 + side)], axis=-1)
    by_token = by_token.reshape(*codes.shape[:2], spans, TILE, -1).swapaxes(2, 3).repeat(size // spans, axis=3)
    if side:
        values = (codes * by_token[..., 0] + by_token[..., 1]) * by_channel[:, :, None]
    else:
        values = (codes * by_channel[:, :, None, :size] + by_channel[:, :, None, size:]) * by_token[..., 0]
    return np.concatenate([np.zeros((TILE, heads, size)), values.swapaxes(1, 2).reshape(-1, heads, size)])


def attention_with_exact_tokens(q, exact, rounded, first_position, scale):
    """Each query sees the first tile and the newest 128 to 255 tokens in `exact`, and the rest in `rounded` (K, V)."""
    ends = np.maximum((first_position + np.arange(len(q)) + 1) // TILE - 1, 1) * TILE
    out = np.empty(np.shape(q))
    for end in np.unique(ends):
        k, v = (np.concatenate([a[:TILE], b[TILE:end], a[end:]]) for a, b in zip(exact, rounded, strict=True))
        rows = np.flatnonzero(ends == end)
        out[rows] = ops.attention(q[rows], k, v, first_position + rows[0], scale)
    return out


def cached_attention(q, k, v, first_position, scale):
    q, k, v = ops.hadamard(q, q.shape[-1]), ops.hadamard(k, k.shape[-1]), ops.hadamard(v, 64)
    rounded = round_trip(k, keys=True), round_trip(v, keys=False)
    return ops.hadamard(attention_with_exact_tokens(q, (_halves(k), _halves(v)), rounded, first_position, scale), 64)


def _halves(x):
    return np.asarray(x).astype(np.float16).astype(np.float64)
