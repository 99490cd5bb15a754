"""How a step attends: which kernel, the splits of the keys, and the F16 scratch window."""

from functools import lru_cache
from typing import NamedTuple

from vkalloc import align_up, format_size
from vkbackend.device.capabilities import Tier
from vkbackend.device.runtime import Pipeline
from vkbackend.errors import Error
from vkbackend.formats.tensor_types import TENSOR_TYPES
from vkbackend.kernels.attention_tiles import for_a_brief_prompt, in_plain_floats, on_matrix_cores
from vkbackend.kernels.builder import specialized
from vkbackend.kernels.cache import CacheFormat, is_quantized
from vkbackend.kernels.step_shape import SpanGroup
from vkbackend.kernels.target import DECODE_ROWS, Target, ceil_div, floor_power_of_two

WINDOW_MULTIPLE = 64
# Below this, the launches for each window cost more than decoding the cache in place.
_LEAST_USEFUL_WINDOW = 512
_MOST_SPLITS = 1024
# A key of a larger head costs as much as several.
_USUAL_HEAD = 256
_SHARED_ROUNDS, _DEEP_SPLIT_KEYS = 2, 1024
_PARTIAL_BYTES = 128 << 20
_SCORE_BYTES = 64 << 20
# No invocation walks further than this in one dispatch.
_SCALAR_KEYS, _MATRIX_KEYS = 4096, 32768
_WHOLE, _EXACT, _RECORDS = range(3)


class Route(NamedTuple):
    """None of it depends on the depth, so neither does a step's scratch."""

    passes: tuple[Pipeline, ...]
    on_matrix_cores: bool
    query_rows: int
    """For each KV head, with padding."""
    tile_rows: int
    row_tiles: int
    groups: int
    """The workgroups of one split of one span."""
    tile_keys: int
    most_splits: int
    split_keys: int
    """The most keys that a split takes in one dispatch."""
    window: int
    """Keys expanded to F16 at a time; zero where the cache is read as it is."""

    @property
    def exact_passes(self) -> list[Pipeline]:
        """For the exact part of a kvarn4 cache."""
        halves = TENSOR_TYPES["F16"].id
        return [specialized(each, K_TYPE=halves, V_TYPE=halves, PART=_EXACT, EXPANDED=0) for each in self.passes]


def window_keys(target: Target, format: CacheFormat) -> int:
    """The keys whose expanded K and V fit one buffer together, padding included, and a binding each."""
    limits, sides = target.limits, sum(map(is_quantized, format.side_types))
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
def choose_route(target: Target, format: CacheFormat, group_heads: int, group: SpanGroup) -> Route:
    """A window holds one sequence's keys, so several spans read the cache as it is."""
    direct, tokens = _route(target, format, group_heads, group, window=0), group.span_rows
    pays = tokens > DECODE_ROWS and direct.row_tiles >= target.tuning.scratch_reads
    window = window_keys(target, format) if pays or (tokens > 1 and target.kv_scratch == "on") else 0
    return _route(target, format, group_heads, group, window) if window and group.spans == 1 else direct


def _route(target: Target, format: CacheFormat, group_heads: int, group: SpanGroup, window: int) -> Route:
    read, rows = format.expanded if window else format, group.span_rows * group_heads
    constants = read.constants() | {"GROUP_HEADS": group_heads, "SLIDING": format.sliding, "RING": format.ring or 1}
    constants["PART"] = _RECORDS if format.has_records else _WHOLE
    constants["EXPANDED"] = sum(is_quantized(kind) << side for side, kind in enumerate(format.types)) if window else 0
    decoding = group.span_rows <= DECODE_ROWS

    pipeline = None
    if target.flash_attention and target.tier == Tier.COOPMAT and "f32" not in read.types and not read.head_size % 16:
        pipeline = on_matrix_cores(target, constants, rows, decoding)
    passes = (pipeline,) if pipeline else in_plain_floats(target, constants, rows, decoding)
    tile = dict(passes[0].constants)
    tile_rows = tile["TILE_ROWS"]
    if group.ragged:  # each span starts a tile of its own
        query_rows = align_up(rows, tile_rows) + (group.spans - 1) * tile_rows
    else:
        query_rows = align_up(rows, min(tile["MATRIX_M"], tile_rows) if pipeline else tile_rows)
    row_tiles, all_rows = ceil_div(query_rows, tile_rows), group.lanes * format.kv_heads * query_rows
    groups = row_tiles * format.kv_heads

    if target.flash_attention:
        # The plain kernel needs half the registers, so its threads take half the room on a core.
        room = tile["THREADS"] // (1 if pipeline else 2)
        most_splits = _most_splits(target, 4 * all_rows * format.head_size, groups, room, decoding)
        split_keys = _MATRIX_KEYS if pipeline else _SCALAR_KEYS
    else:
        score_keys = min(_SCORE_BYTES, target.limits.max_binding) // (4 * all_rows)
        most_splits, split_keys = 1, min(_SCALAR_KEYS, floor_power_of_two(score_keys))
    sizes = query_rows, tile_rows, row_tiles, groups, tile["TILE_KEYS"]
    return Route(passes, bool(pipeline), *sizes, most_splits, split_keys, window)


def brief_route(target: Target, route: Route, group: SpanGroup) -> Route | None:
    """For a lone prompt with few keys, which are then not split. It has the same scratch."""
    if group.spans > 1 or group.ragged or not (pipeline := for_a_brief_prompt(target, route.passes[0])):
        return None
    tile_rows = dict(pipeline.constants)["TILE_ROWS"]
    return route._replace(passes=(pipeline,), tile_rows=tile_rows, row_tiles=ceil_div(route.query_rows, tile_rows))


def choose_splits(target: Target, route: Route, group: SpanGroup, depth: int) -> tuple[int, int]:
    """Returns how many splits fill the cores, and the fewest keys that pay for a split's share of the merge.

    A sequence that is shallower than `depth` leaves some splits empty.
    """
    if group.span_rows > DECODE_ROWS:
        # Even a short range is worth splitting while some cores would have no workgroup at all.
        least_keys = 128 if target.capabilities.cores >= 2 * route.groups else 512
    elif target.kv_splits:
        return route.most_splits, 1
    else:
        head_size = dict(route.passes[0].constants)["HEAD_SIZE"]
        least_keys = max(route.tile_keys, target.tuning.decode_least_keys // ceil_div(head_size, _USUAL_HEAD))
    # Several sequences fill the cores between them, but one of them may be far deeper than the others.
    wanted = max(ceil_div(_SHARED_ROUNDS * route.most_splits, group.lanes), depth // _DEEP_SPLIT_KEYS)
    return max(1, min(route.most_splits, wanted, depth // least_keys)), least_keys


def _most_splits(target: Target, split_bytes: int, groups: int, threads: int, decoding: bool) -> int:
    allowed = max(1, min(_MOST_SPLITS, min(_PARTIAL_BYTES, target.limits.max_binding) // split_bytes))
    if decoding and target.kv_splits:
        if target.kv_splits > allowed:
            raise Error(f"--kv-splits {target.kv_splits} passes this device's limits; give 1 to {allowed}, or auto")
        return target.kv_splits
    tuning = target.tuning
    per_core = max(1, 32 * tuning.decode_subgroups_per_core // threads)
    if not decoding:
        per_core = tuning.prefill_groups_per_core * (1 if target.tier == Tier.COOPMAT else 2)
    return max(1, min(allowed, target.capabilities.cores * per_core // groups))
