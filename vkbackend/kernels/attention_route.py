"""How a step attends: which kernel, its tiles, the splits of the keys, and the F16 scratch window."""

from functools import lru_cache
from math import gcd
from typing import NamedTuple

from vkalloc import align_up, format_size
from vkbackend.device.capabilities import Tier
from vkbackend.device.runtime import Pipeline
from vkbackend.errors import Error
from vkbackend.formats.tensor_types import TENSOR_TYPES
from vkbackend.kernels.builder import fits, make_pipeline
from vkbackend.kernels.cache import CacheFormat, is_quantized
from vkbackend.kernels.target import DECODE_ROWS, Target, ceil_div, ceil_power_of_two, floor_power_of_two

WINDOW_MULTIPLE = 64
# Below this, the launches for each window cost more than decoding the cache in place.
_LEAST_USEFUL_WINDOW = 512
_MOST_SPLITS = 1024
_PARTIAL_BYTES = 128 << 20
_SCORE_BYTES = 64 << 20
_SCALAR_THREADS = 128
# No invocation walks further than this in one dispatch.
_SCALAR_KEYS, _MATRIX_KEYS = 4096, 32768
_WHOLE, _EXACT, _RECORDS = range(3)


class Route(NamedTuple):
    """None of it depends on the depth, so neither does a step's scratch."""

    passes: tuple[Pipeline, ...]
    on_matrix_cores: bool
    query_rows: int
    """For each KV head, with padding."""
    row_tiles: int
    groups: int
    """The workgroups of one split of one lane."""
    tile_keys: int
    most_splits: int
    split_keys: int
    """The most keys that a split takes in one dispatch."""
    window: int
    """Keys expanded to F16 at a time; zero where the cache is read as it is."""

    @property
    def exact_passes(self) -> list[Pipeline]:
        """For the exact part of a kvarn4 cache."""
        changes = dict.fromkeys(("K_TYPE", "V_TYPE"), TENSOR_TYPES["F16"].id) | {"PART": _EXACT}
        return [Pipeline(each.shader, tuple((dict(each.constants) | changes).items())) for each in self.passes]


def window_keys(target: Target, format: CacheFormat) -> int:
    """The keys whose expanded K and V fit one buffer together, padding included, and a binding each."""
    limits, sides = target.limits, sum(map(is_quantized, format.types))
    if not sides or target.kv_scratch == "off":
        return 0
    token_bytes = format.half_token_bytes
    room = min(limits.max_block, target.kv_scratch_bytes or target.tuning.scratch_mebibytes << 20)
    side_bytes = min(room // sides // limits.alignment * limits.alignment, limits.max_binding)
    keys = side_bytes // token_bytes // WINDOW_MULTIPLE * WINDOW_MULTIPLE
    if target.kv_scratch == "on" and not keys:
        needed = format_size(WINDOW_MULTIPLE * token_bytes * sides)
        raise Error(
            f"--kv-scratch on needs {needed} for {WINDOW_MULTIPLE} keys, more than --kv-scratch-size and the "
            "device's limits leave; raise them, or use --kv-scratch auto"
        )
    return keys if target.kv_scratch == "on" or keys >= _LEAST_USEFUL_WINDOW else 0


@lru_cache(maxsize=256)
def choose_route(target: Target, format: CacheFormat, group_heads: int, tokens: int, lanes: int = 1) -> Route:
    """`tokens` counts those of one lane."""
    direct = _route(target, format, group_heads, tokens, lanes, window=0)
    pays = tokens > DECODE_ROWS and direct.row_tiles >= target.tuning.scratch_reads
    window = window_keys(target, format) if pays or (tokens > 1 and target.kv_scratch == "on") else 0
    return _route(target, format, group_heads, tokens, lanes, window) if window and lanes == 1 else direct


def _route(target: Target, format: CacheFormat, group_heads: int, tokens: int, lanes: int, window: int) -> Route:
    read, rows = format.expanded if window else format, tokens * group_heads
    constants = read.constants() | {"GROUP_HEADS": group_heads, "SLIDING": format.sliding, "RING": format.ring or 1}
    constants["PART"] = _RECORDS if format.has_records else _WHOLE
    decoding = tokens <= DECODE_ROWS

    pipeline = None
    if target.flash_attention and target.tier == Tier.COOPMAT and "f32" not in read.types and not read.head_size % 16:
        pipeline = _on_matrix_cores(target, constants, rows, decoding)
    passes = (pipeline,) if pipeline else _in_plain_floats(target, constants, rows)
    tile = dict(passes[0].constants)
    query_rows = align_up(rows, tile["MATRIX_M"] if pipeline else tile["TILE_ROWS"])
    row_tiles = ceil_div(query_rows, tile["TILE_ROWS"])
    groups = row_tiles * format.kv_heads

    if target.flash_attention:
        split_bytes = 4 * lanes * format.kv_heads * query_rows * format.head_size
        # The plain kernel needs half the registers, so its threads take half the room on a core.
        room = tile["THREADS"] // (1 if pipeline else 2)
        # Lanes seldom are equally deep, so each is split as if it were alone.
        most_splits = _most_splits(target, split_bytes, groups, room, decoding)
        split_keys = _MATRIX_KEYS if pipeline else _SCALAR_KEYS
    else:
        key_bytes = 4 * lanes * format.kv_heads * query_rows
        most_splits, split_keys = (
            1,
            min(_SCALAR_KEYS, max(1, min(_SCORE_BYTES, target.limits.max_binding) // key_bytes)),
        )
    tile_keys = tile["TILE_KEYS"]
    return Route(passes, bool(pipeline), query_rows, row_tiles, groups, tile_keys, most_splits, split_keys, window)


def choose_splits(target: Target, route: Route, tokens: int, depth: int) -> int:
    """As many as fill the cores, once each has enough keys to pay for its share of the merge."""
    if tokens > DECODE_ROWS:
        # Even a short range is worth splitting while some cores would have no workgroup at all.
        for_idle_cores = min(target.capabilities.cores // route.groups, depth // 128)
        return max(1, min(route.most_splits, max(for_idle_cores, (depth - tokens) // 512)))
    if target.kv_splits:
        return route.most_splits
    return max(1, min(route.most_splits, depth // max(route.tile_keys, target.tuning.decode_least_keys)))


def _most_splits(target: Target, split_bytes: int, groups: int, threads: int, decoding: bool) -> int:
    allowed = max(1, min(_MOST_SPLITS, min(_PARTIAL_BYTES, target.limits.max_binding) // split_bytes))
    if decoding and target.kv_splits:
        if target.kv_splits > allowed:
            raise Error(f"--kv-splits {target.kv_splits} passes this device's limits; give 1 to {allowed}, or auto")
        return target.kv_splits
    tuning = target.tuning
    per_core = max(1, 32 * tuning.decode_subgroups_per_core // threads) if decoding else tuning.prefill_groups_per_core
    return max(1, min(allowed, target.capabilities.cores * per_core // groups))


def _on_matrix_cores(target: Target, constants: dict[str, int], rows: int, decoding: bool) -> Pipeline | None:
    assert target.capabilities.matrix_shape
    tuning, (m, _, k) = target.tuning, target.capabilities.matrix_shape
    head_size = constants["HEAD_SIZE"]
    if decoding:
        # The time goes to loads, so a tile is as large as its threads can have in flight.
        threads = target.threads(max(2, floor_power_of_two(head_size // 64)) * target.subgroup)
        columns, keys = 16, min(64, max(16, floor_power_of_two(8 * tuning.decode_octets * threads // head_size)))
        columns = tuning.decode_columns if rows > m else columns
    else:
        threads = target.threads(tuning.prefill_subgroups * target.subgroup)
        columns, keys = tuning.prefill_columns, tuning.prefill_keys
    if target.capabilities.kind == "cpu":  # it emulates each matrix, and takes long to compile many
        keys = 16
    subgroups = threads // target.subgroup
    slices = gcd(head_size // 16, subgroups, ceil_power_of_two(ceil_div(head_size, columns)))
    strips = min(subgroups // slices, ceil_div(rows, m))
    while strips:
        tile = {
            "TILE_ROWS": strips * m,
            "TILE_KEYS": keys,
            "SLICES": slices,
        }
        if fits(target, pipeline := make_pipeline(target, "attention_coop", threads, **constants, **tile)):
            return pipeline
        keys, strips = (keys // 2, strips) if keys > max(k, 16) else (keys, strips // 2)
    return None


def _in_plain_floats(target: Target, constants: dict[str, int], rows: int) -> tuple[Pipeline, ...]:
    tile_rows = min(8, ceil_power_of_two(rows))
    while True:
        tile = constants | {"TILE_ROWS": tile_rows, "TILE_KEYS": _SCALAR_THREADS}
        if target.flash_attention:
            passes = [make_pipeline(target, "attention", _SCALAR_THREADS, **tile)]
        else:
            passes = [make_pipeline(target, "attention_unfused", _SCALAR_THREADS, **tile, PASS=i) for i in range(3)]
        if tile_rows == 1 or fits(target, passes[0]):
            return tuple(passes)
        tile_rows //= 2
