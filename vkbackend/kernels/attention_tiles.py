"""Each attention kernel's tiles, from the head size and the device's registers and shared memory."""

from collections.abc import Iterator
from itertools import product
from math import gcd

from vkbackend.device.capabilities import Tier
from vkbackend.device.runtime import Pipeline
from vkbackend.formats.tensor_types import TENSOR_TYPES
from vkbackend.kernels.builder import MOST_BLOCKS, first_that_suits, fits, make_pipeline, specialized
from vkbackend.kernels.target import Target, ceil_div, ceil_power_of_two, floor_power_of_two, halvings

_SCALAR_THREADS = 128
_MOST_HELD = 16
_DECODE_TILE_ROWS, _MOST_DECODE_TILES = 8, 3
# For addresses, and for decoding an octet.
_SPARE_REGISTERS = 40
# By head size: the subgroups, the strips of each, the keys of a tile, and the chunks of the queries in registers.
_DIRECT_TILES = {64: (4, 2, 64, 0), 128: (4, 2, 32, 0), 256: (8, 1, 32, 6)}


def on_matrix_cores(target: Target, constants: dict[str, int], rows: int, decoding: bool) -> Pipeline | None:
    """Returns None where no tile fits in shared memory."""
    if target.fills_matrices and (pipeline := _direct(target, constants, rows, decoding)) and fits(target, pipeline):
        return pipeline
    if target.converts_matrices and not constants.get("LATENT"):  # whose queries wouldn't fit in registers
        return _in_registers(target, constants, rows, decoding)
    if not decoding and (pipeline := _in_whole_strips(target, constants, rows)) and fits(target, pipeline):
        return pipeline
    candidates = [each for each in _staged(target, constants, rows, decoding) if fits(target, each[0])]
    return first_that_suits(target, candidates) if candidates else None


def in_plain_floats(target: Target, constants: dict[str, int], rows: int, decoding: bool) -> tuple[Pipeline, ...]:
    """Returns one pass for flash attention, and otherwise three."""
    if target.flash_attention and target.tier >= Tier.SUBGROUP and not decoding:
        return (first_that_suits(target, _for_batches(target, constants, rows)),)
    kernel = "attention" if target.flash_attention else "attention_unfused"
    candidates = (
        (
            make_pipeline(target, kernel, _SCALAR_THREADS, **constants, TILE_ROWS=tile_rows, TILE_KEYS=_SCALAR_THREADS),
            18 * tile_rows + _SPARE_REGISTERS // 2,
        )
        for tile_rows in halvings(min(8, ceil_power_of_two(rows)))
    )
    pipeline = first_that_suits(target, candidates)
    return (pipeline,) if target.flash_attention else tuple(specialized(pipeline, PASS=index) for index in range(3))


def _for_batches(target: Target, constants: dict[str, int], rows: int) -> Iterator[tuple[Pipeline, int]]:
    """See shaders/attention/attention_batch.comp."""
    head_size, lanes = constants["HEAD_SIZE"], min(16, target.subgroup)
    columns = 4 * ceil_div(head_size, 4 * lanes)
    tile = {"TILE_KEYS": 4 * lanes, "CHUNK": gcd(4, head_size // 8)}
    tile["VALUE_KEYS"] = min(4 * lanes, max(4, floor_power_of_two(2048 // head_size)))
    most_rows = 32 if target.capabilities.kind == "cpu" else target.tuning.prefill_rows  # a CPU has few registers
    all_threads = dict.fromkeys(map(target.threads, (128, 256)))
    for tile_rows, threads in product(halvings(min(most_rows, ceil_power_of_two(rows)), 8), all_threads):
        threads = min(threads, tile_rows * lanes)
        registers = tile_rows * lanes // threads * (columns + 8) + columns + _SPARE_REGISTERS // 2
        yield make_pipeline(target, "attention_batch", threads, **constants, **tile, TILE_ROWS=tile_rows), registers


def _direct(target: Target, constants: dict[str, int], rows: int, decoding: bool) -> Pipeline | None:
    """See attention_direct.comp, attention_decode.glsl and attention_wide.comp in shaders/attention."""
    head_size, latent = constants["HEAD_SIZE"], constants.get("LATENT")
    if head_size == (576 if latent else 512) and not constants["PART"]:
        tile = {"TILE_ROWS": 16 if rows <= 16 else 32, "TILE_KEYS": 32}
        return make_pipeline(target, "attention_wide", 8 * target.subgroup, **constants, **tile)
    if latent or head_size not in _DIRECT_TILES:
        return None
    # Each further tile of rows decodes the keys again, which only the largest heads in f16 repay.
    tiles = _MOST_DECODE_TILES if head_size > 128 and _reads_halves(constants) else 1
    if rows <= tiles * _DECODE_TILE_ROWS and decoding and not constants["PART"]:
        return _for_decoding(target, constants)
    if decoding or not _reads_halves(constants):
        return None
    subgroups, strips, keys, held = _DIRECT_TILES[head_size]
    tile = {"TILE_ROWS": 16 * strips * subgroups, "TILE_KEYS": keys, "HELD": held}
    return make_pipeline(target, "attention_direct", subgroups * target.subgroup, **constants, **tile)


def for_a_brief_prompt(target: Target, pipeline: Pipeline) -> Pipeline | None:
    """With so few keys, the longest rows set the time. So tiles have fewer rows, and more keys in each round."""
    head_size = dict(pipeline.constants)["HEAD_SIZE"]
    if pipeline.shader.name != "attention_direct" or head_size > 128:
        return None
    tile = {"TILE_ROWS": 64, "TILE_KEYS": 64, "HELD": head_size // 32, "CORES": target.capabilities.cores}
    return specialized(pipeline, THREADS=4 * target.subgroup, **tile)


def _for_decoding(target: Target, constants: dict[str, int]) -> Pipeline:
    """A subgroup's tile is as large as its registers can have on the way from memory."""
    tile = {"TILE_ROWS": _DECODE_TILE_ROWS, "TILE_KEYS": 16 if constants["HEAD_SIZE"] > 128 else 32}
    return make_pipeline(target, "attention_decode", target.threads(4 * target.subgroup), **constants, **tile)


def _reads_halves(constants: dict[str, int]) -> bool:
    return {constants["K_TYPE"], constants["V_TYPE"]} == {TENSOR_TYPES["F16"].id}


def _in_registers(target: Target, constants: dict[str, int], rows: int, decoding: bool) -> Pipeline | None:
    """See shaders/attention/attention_coop.comp."""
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
    kernel = "attention_coop_halves" if decoding and _reads_halves(constants) else "attention_coop"
    while strips:
        tile = {"TILE_ROWS": strips * m, "TILE_KEYS": keys, "SLICES": slices}
        if fits(target, pipeline := make_pipeline(target, kernel, threads, **constants, **tile)):
            return pipeline
        keys, strips = (keys // 2, strips) if keys > max(k, 16) else (keys, strips // 2)
    return None


def _in_whole_strips(target: Target, constants: dict[str, int], rows: int) -> Pipeline | None:
    """See attention_staged.comp. It needs registers for all the queries, and for a tile of keys and one of values."""
    assert target.capabilities.matrix_shape
    (m, n, k), head_size = target.capabilities.matrix_shape, constants["HEAD_SIZE"]
    if target.frugal or constants.get("LATENT") or not _reads_halves(constants) or head_size <= 64:
        return None
    # A software driver emulates each matrix, and takes long to compile many.
    emulated, strips = target.capabilities.kind == "cpu", 8 if head_size > 128 else 4
    threads, keys = strips * target.subgroup, 16 if emulated else 128 // strips
    if head_size > n * MOST_BLOCKS**2 or target.subgroup // m not in (1, 2):
        return None
    if rows <= (strips - 1) * m or threads != target.threads(threads):
        return None
    tile = {"TILE_ROWS": strips * m, "TILE_KEYS": keys, "HELD": 0 if emulated else min(_MOST_HELD, head_size // k)}
    return make_pipeline(target, "attention_staged", threads, **constants, **tile, WHOLE_STRIPS=True)


def _staged(target: Target, constants: dict[str, int], rows: int, decoding: bool) -> Iterator[tuple[Pipeline, int]]:
    """See shaders/attention/attention_staged.comp. Many rows come first, since they share the loading of each key."""
    assert target.capabilities.matrix_shape
    tuning, (m, n, k), (left, right, sums) = target.tuning, target.capabilities.matrix_shape, target.matrix_registers()
    head_size, least_subgroups = constants["HEAD_SIZE"], 4
    if not decoding:  # each subgroup then has two blocks of columns
        least_subgroups = max(4, floor_power_of_two(head_size // (2 * n)))
    most_keys = 8 * tuning.decode_octets if decoding else tuning.prefill_keys
    if target.capabilities.kind == "cpu":  # it emulates each matrix, and takes long to compile many
        most_keys = 16
    # A quantized octet comes in two loads, and is decoded beside the others.
    octet_registers = 4 if _reads_halves(constants) else 10
    if constants.get("LATENT"):  # no values are decoded beside the keys
        octet_registers = min(octet_registers, 8)
    for strips, keys in product(
        halvings(min(MOST_BLOCKS, ceil_power_of_two(ceil_div(rows, m)))), halvings(most_keys, 16)
    ):
        for threads in reversed(halvings(target.threads(1024), target.threads(least_subgroups * target.subgroup))):
            subgroups = threads // target.subgroup
            blocks, across = ceil_div(keys // n * strips, subgroups), ceil_div(head_size // n, subgroups)
            carried = (octet_registers + 2) * ceil_div(keys * head_size // 8, threads)
            passing = max(
                blocks * (sums + right) + left, across * right + max(left, sums), keys * strips * m // threads
            )
            registers = strips * across * sums + carried + passing + _SPARE_REGISTERS
            if max(blocks, across) <= MOST_BLOCKS and registers <= target.registers(threads):
                break
        held = min(_MOST_HELD, head_size // k, max(0, target.registers(threads) - registers) // left)
        tile = {"TILE_ROWS": strips * m, "TILE_KEYS": keys, "HELD": 0 if target.capabilities.kind == "cpu" else held}
        if max(blocks, across) <= MOST_BLOCKS and subgroups >= strips and threads >= strips * m:
            yield make_pipeline(target, "attention_staged", threads, **constants, **tile), registers
