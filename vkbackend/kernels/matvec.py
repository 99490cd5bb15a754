"""The product for a few tokens. See shaders/matmul/matvec.comp."""

from functools import lru_cache
from itertools import count
from math import gcd
from typing import NamedTuple

from vkalloc import align_up
from vkbackend.device.capabilities import Tier
from vkbackend.device.runtime import Pipeline
from vkbackend.graph.tensor import Tensor
from vkbackend.kernels.builder import Builder, make_pipeline, specialized, suits
from vkbackend.kernels.linear_shape import Product
from vkbackend.kernels.rotation import Rotation
from vkbackend.kernels.rows import Norm
from vkbackend.kernels.target import DECODE_ROWS, Target, ceil_div, halvings
from vkbackend.kernels.weights import BAND, UNIT

# No workgroup runs long, and none meets the cap that older software drivers put on loop iterations.
_MOST_SWEEPS = 128
# What waiting for a sweep's loads, and adding up a band, cost a core: as the work of that many more threads.
_SWEEP_COST, _BAND_COST = 256, 600
_LEAST_LANES = 4
_MATRICES_BESIDE_SIGNS = 3
# For each thread. Smaller workgroups would repeat a rotation too often. A gated pair loses to a dispatch sooner.
_MOST_ROTATED_VALUES, _MOST_ROTATED_FOR_A_PAIR = 16, 8
# With fewer bits to a weight, a usual run has too few bytes on their way to hide the time that they take.
_SCANT_BITS = 2
# For addresses, for decoding a unit, and for a unit of x.
_SPARE_REGISTERS = 56


class _Work(NamedTuple):
    bands: tuple[int, ...]
    """Of each output."""
    units: int
    run: int
    choices: int
    sums: int
    """Of each thread."""
    staged_unit_bytes: int
    tokens: int
    registers: int = 0
    """Of each thread, where the device has few."""


class _Layout(NamedTuple):
    """The least is the best."""

    crowded: bool
    """Whether it takes so much shared memory that a core's SIMDs are left short of work."""
    cost: int
    threads: int
    lanes: int
    chunk: int
    groups: tuple[int, ...]


class Pieces(NamedTuple):
    """Where each expert of each token has an input of its own in x, in values."""

    start: int
    stride: int
    size: int


def matvec(
    g: Builder,
    x: Tensor,
    y: Tensor,
    product: Product,
    norm: Norm | None,
    pieces: Pieces | None = None,
    rotation: Rotation | None = None,
) -> None:
    """A rotation is one that `can_rotate` allows."""
    inputs = x._replace(width=pieces.size) if pieces else x
    pipeline, groups = _choose(g.target, inputs, y, product, norm, rotation)
    tensors = product.tensors() | {"x": x, "y": y, "norm": norm.weight if norm else None}
    parameters = {"epsilon": norm.epsilon if norm else 0.0, "choices": y.rows // x.rows}
    if pieces:
        pipeline = specialized(pipeline, PIECES=True)
        parameters |= {"x_start": pieces.start // 8, "x_stride": pieces.stride // 8}
    g.add(
        pipeline,
        (sum(groups), y.rows if product.routing else 1),
        tensors | ({"w3": rotation.signs} if rotation else {}),
        product.parameters(y, groups) | parameters,
        **product.work(inputs),
    )


def can_rotate(target: Target, x: Tensor, y: Tensor, product: Product, rotation: Rotation) -> bool:
    """Whether every workgroup can rotate x for itself, which for one token takes less time than a dispatch."""
    if target.tier == Tier.BASELINE or (x.rows, x.item_bytes) != (1, 4) or len(product.parts) > _MATRICES_BESIDE_SIGNS:
        return False
    pipeline, _ = _choose(target, x, y, product, None, rotation)
    tile = dict(pipeline.constants)
    most = _MOST_ROTATED_FOR_A_PAIR if product.gated else _MOST_ROTATED_VALUES
    short = tile["CHUNK"] * UNIT == x.width <= most * tile["THREADS"]
    return short and rotation.block >= 8 * target.subgroup and suits(target, pipeline, 0)


def _choose(
    target: Target, x: Tensor, y: Tensor, product: Product, norm: Norm | None, rotation: Rotation | None
) -> tuple[Pipeline, tuple[int, ...]]:
    """Returns the workgroups of each output too."""
    units, floats = x.width // UNIT, product.has_floats
    integer = target.multiplies_integers and not floats
    # Each choice of an expert is a product of its own, for one token.
    tokens, choices = (1, y.rows) if product.routing else (x.rows, 1)
    bands, sums = tuple(ceil_div(rows, BAND) for rows in product.output_rows), tokens * (2 if product.gated else 1)
    # One token is bound by memory, so 16 bits cost nothing. Rotated weights are ternary, and bound by arithmetic.
    in_bytes = integer and target.rounds_handfuls and not product.exact and (tokens > 1 or product.rotated)
    unit_bytes = 48 if in_bytes else 80 if integer else 128
    emulated = target.capabilities.kind == "cpu"
    scant = product.bits < _SCANT_BITS and tokens == 1 and not target.frugal and not emulated

    # A thread's loads in flight live in registers, and floats take four times as many. Many tokens give
    # enough arithmetic to hide a load, and unrolling it further only slows the compiler.
    run = 1 if floats or (tokens > 1 and emulated) else min(target.tuning.matvec_run, DECODE_ROWS // tokens)
    work = _Work(bands, units, gcd(units, run), choices, sums, tokens * unit_bytes, tokens)
    if scant:
        work = work._replace(run=gcd(units, min(4, 2 * run)))
    elif product.gated and not (tokens <= (3 if in_bytes else 2) and _has_registers_for_two(target, product, work)):
        work = work._replace(run=gcd(units, max(1, run // 2)))
    if target.frugal:
        work = _within_registers(target, product, work)
    layout = _best_layout(target, work)

    tiles = {"TOKENS": tokens, "LANES": layout.lanes, "RUN": work.run, "CHUNK": layout.chunk}
    constants = product.constants(x.width) | tiles | {"NORM": bool(norm), "INTEGER": integer}
    constants |= {"BYTES": in_bytes, "LOADS_AHEAD": scant, "HALF_OUTPUT": y.item_bytes == 2}
    constants |= rotation.constants() if rotation else {}
    return make_pipeline(target, "matvec", layout.threads, **constants), layout.groups


def _within_registers(target: Target, product: Product, work: _Work) -> _Work:
    """Shortens the run until a small workgroup has the registers for it."""
    for run in halvings(work.run):
        loaded = run * (2 if product.gated else 1) * product.unit_registers
        work = work._replace(run=run, registers=loaded + 8 * work.sums + _SPARE_REGISTERS)
        if work.registers <= target.registers(1):
            break
    return work


def _has_registers_for_two(target: Target, product: Product, work: _Work) -> bool:
    """For a whole run of each of a gated pair. The largest workgroups leave each thread the fewest."""
    most_threads = target.threads(target.tuning.matvec_threads)
    return product.light and _best_layout(target, work).threads < most_threads


@lru_cache(maxsize=1024)
def _best_layout(target: Target, work: _Work) -> _Layout:
    """The slowest core sets the time. So a workgroup may have any number of teams, to give all cores the same."""
    threads, shared_bytes = target.threads(target.tuning.matvec_threads), target.limits.max_compute_shared_memory_size
    while target.registers(threads) < min(work.registers, target.registers(1)):
        threads //= 2
    shuffled = min(4, max(1, target.subgroup // BAND))
    while 16 * work.sums * threads > shared_bytes * shuffled and threads > target.threads(BAND * _LEAST_LANES):
        threads //= 2
    # A team takes whole subgroups, or a subgroup whole teams.
    step = max(_LEAST_LANES, target.subgroup // BAND)
    options = {_LEAST_LANES, *range(step, threads // BAND + 1, step)}

    def best(least_share: int) -> _Layout:
        return min(layout for lanes in options if (layout := _layout(target, work, threads, lanes, least_share)).chunk)

    # Two teams to a workgroup stage x once for both.
    return min(first, best(2)) if (first := best(1)).crowded else first


def _layout(target: Target, work: _Work, most_threads: int, lanes: int, least_share: int) -> _Layout:
    """A share is a workgroup's bands. The chunk is 0 if not even one sweep fits in shared memory."""
    cores, team, sweep = target.capabilities.cores, BAND * lanes, lanes * work.run
    resident = max(len(work.bands), cores * target.tuning.matvec_threads_per_core // most_threads // work.choices)
    even_share = max(least_share, ceil_div(sum(work.bands), resident))
    share = next(n for n in count(even_share) if sum(ceil_div(bands, n) for bands in work.bands) <= resident)
    passes, sweeps = ceil_div(share, most_threads // team), ceil_div(work.units, sweep)
    threads = align_up(ceil_div(share, passes) * team, target.subgroup)
    waves = ceil_div(passes, max(1, _MOST_SWEEPS // sweeps))
    groups = tuple(ceil_div(bands, threads // team * ceil_div(passes, waves)) for bands in work.bands)

    sums_bytes = 4 * work.sums * threads // max(1, min(target.subgroup // BAND, lanes))
    other_bytes = sums_bytes + 4 * work.tokens * threads // target.subgroup + 64 + 2 * work.staged_unit_bytes
    share_bytes, least_bytes = target.shared_bytes(threads), other_bytes + sweep * work.staged_unit_bytes
    allowed = min(max(share_bytes, least_bytes), target.limits.max_compute_shared_memory_size)
    room = max(0, allowed - other_bytes) // work.staged_unit_bytes
    chunk = work.units if work.units <= room else room // sweep * sweep
    on_a_core = threads * ceil_div(work.choices * sum(groups), cores * waves)
    cost = passes * (sweeps * (_SWEEP_COST + on_a_core) + _BAND_COST)
    return _Layout(other_bytes + chunk * work.staged_unit_bytes > share_bytes, cost, threads, lanes, chunk, groups)
