"""The product for a batch. See matmul.comp and its kin in shaders/matmul."""

from collections.abc import Iterator, Mapping
from itertools import chain
from itertools import product as cartesian
from math import gcd

from vkbackend.device.capabilities import Tier
from vkbackend.device.runtime import Pipeline
from vkbackend.graph.tensor import Tensor
from vkbackend.kernels.builder import MOST_BLOCKS, Builder, first_that_suits, make_pipeline, specialized
from vkbackend.kernels.linear_shape import Product
from vkbackend.kernels.rows import sum_splits
from vkbackend.kernels.target import Target, ceil_div, ceil_power_of_two, halvings
from vkbackend.kernels.weights import UNIT

_LEAST_SPLIT_UNITS = 16
_MOST_SPLITS = 8
# Starting a tile and writing its sums take as long as this much of the width.
_TILE_COST_UNITS = 16
# Adding up the splits takes as long as this much of the width, and loading the tokens as long as this many rows.
_SUM_COST_UNITS, _TOKENS_COST_ROWS = 10, 64
# A last round that leaves each tile a core to itself is shorter by this share.
_LONE_TILE_SAVING = 0.35
# For addresses, and for decoding a unit.
_SPARE_REGISTERS = 40
# With more tokens, sharing a decoded tile through shared memory is faster than decoding straight into matrices.
_MOST_DIRECT_TOKENS = 64
_TALL_TOKENS = 128
# The tokens and rows of a large batch's direct tiles, each with its time in the measure of _TOKENS_COST_ROWS.
_TALL_TILES = {(_TALL_TOKENS, rows): _TOKENS_COST_ROWS + rows for rows in (128, 112, 96, 80, 64)}
_BROAD_TILES = {(256, 48): 152}


def matmul(g: Builder, x: Tensor, y: Tensor, product: Product, *, may_split: bool) -> None:
    """`may_split` says that this product fills all of y, so copies of y can be added up whole."""
    target, units = g.target, x.width // UNIT
    rounds = target.rounds_batches and not product.has_floats and not product.exact
    few = (product.routing.tile_tokens if product.routing else x.rows) <= _MOST_DIRECT_TOKENS
    most_splits = 1
    if may_split and not product.gated:
        most_splits = max(1, min(_MOST_SPLITS, units // _LEAST_SPLIT_UNITS, target.limits.max_binding // y.size))
    direct = product.suits_direct_kernels(target, x.width)
    if target.tier < Tier.COOPMAT:
        candidates = (_in_integers if rounds else _in_plain_floats)(target, x, product)
    elif few and direct:
        candidates = _in_registers(target, x, product)
    else:
        candidates = _on_matrix_cores(target, x, y, product, most_splits)
        if direct and not product.routing and x.rows % _TALL_TOKENS == 0:
            candidates = chain(_for_a_large_batch(target, x, product, most_splits), candidates)
    pipeline = first_that_suits(target, candidates)
    tile = dict(pipeline.constants)
    token_tiles = ceil_div(y.rows, tile["TILE_TOKENS"])
    row_tiles = _row_tiles(product, tile["TILE_ROWS"])
    _, splits = _best_splits(target, token_tiles * sum(row_tiles), units, most_splits)
    split_units = ceil_div(units // tile["TILE_UNITS"], splits) * tile["TILE_UNITS"]
    splits = ceil_div(units, split_units)
    copies = g.temporary(splits * y.rows, y.width) if splits > 1 else y
    g.add(
        specialized(pipeline, ADD=False) if splits > 1 else pipeline,
        (token_tiles, sum(row_tiles), splits),
        product.tensors() | {"x": _quantized(g, x) if rounds else x, "y": copies},
        product.parameters(y, row_tiles) | {"tokens": y.rows, "split_units": split_units},
        **product.work(x),
    )
    if splits > 1:
        sum_splits(g, copies, y, add=product.add)


def _quantized(g: Builder, x: Tensor) -> Tensor:
    y, threads = g.temporary(x.rows, 12 * x.width // UNIT), g.target.threads(256)
    octets = x.rows * x.width // 8
    pipeline = make_pipeline(g.target, "quantize", threads)
    g.add(pipeline, (ceil_div(octets, threads),), {"x": x, "y": y}, {"octets": octets}, bytes=x.size + y.size)
    return y


def _row_tiles(product: Product, tile_rows: int) -> list[int]:
    return [ceil_div(rows * (2 if product.gated else 1), tile_rows) for rows in product.output_rows]


def _best_splits(target: Target, tiles: int, units: int, most: int) -> tuple[float, int]:
    """Returns the time, in units, and the splits. They cut tiles that leave room on the cores, so that less is left."""
    # Plain tiles are half as large, so a core holds twice as many.
    per_core = target.tuning.matmul_groups_per_core * (1 if target.tier == Tier.COOPMAT else 2)
    cores = target.capabilities.cores
    resident = cores * per_core
    if tiles >= resident:
        rounds = ceil_div(tiles, resident) - _LONE_TILE_SAVING * (0 < tiles % resident <= cores < resident)
        return rounds * (units + _TILE_COST_UNITS), 1
    return min(
        (
            ceil_div(tiles * splits, resident) * (units / splits + _TILE_COST_UNITS) + _SUM_COST_UNITS * (splits > 1),
            splits,
        )
        for splits in range(1, 1 + most)
    )


def _best_tile(
    target: Target, x: Tensor, product: Product, most_splits: int, costs: Mapping[tuple[int, int], int]
) -> tuple[int, int]:
    """A last round of tiles takes nearly as long as any other, so smaller ones win where they fill it."""

    def time(tile: tuple[int, int]) -> float:
        tiles = ceil_div(x.rows, tile[0]) * sum(_row_tiles(product, tile[1]))
        return costs[tile] * _best_splits(target, tiles, x.width // UNIT, most_splits)[0]

    return min(costs, key=time)


def expert_tile_tokens(target: Target, choices: int, experts: int) -> int:
    """Decoding weights is most of a tile's cost, so one tile should usually hold all of an expert's tokens."""
    roomy = target.capabilities.kind != "cpu" and target.limits.max_compute_shared_memory_size >= 32768
    on_matrix_cores = target.tier == Tier.COOPMAT and target.capabilities.matrix_shape
    most = 32 if not roomy else 8 * on_matrix_cores[0] if on_matrix_cores else 64
    return max(16, min(most, ceil_power_of_two(3 * choices // (2 * experts))))


def _in_plain_floats(target: Target, x: Tensor, product: Product) -> Iterator[tuple[Pipeline, int]]:
    most = 64 if target.capabilities.kind == "cpu" else target.tuning.matmul_tokens  # a CPU has few registers
    sizes = [product.routing.tile_tokens] if product.routing else halvings(min(most, ceil_power_of_two(x.rows)), 16)
    for tokens in sizes:
        thread_tokens = 8 if tokens == 128 else min(4, tokens // 8)
        tile = {"TILE_TOKENS": tokens, "TILE_ROWS": 64, "TILE_UNITS": 1, "THREAD_TOKENS": thread_tokens}
        sums = tokens * 64 // 128
        registers = sums + 4 * (thread_tokens + sums // thread_tokens) + product.unit_registers + _SPARE_REGISTERS
        yield make_pipeline(target, "matmul", 128, **product.constants(x.width), **tile), registers


def _in_integers(target: Target, x: Tensor, product: Product) -> Iterator[tuple[Pipeline, int]]:
    """A thread's share of the tile is as large and as square as can be, since it loads an operand for each side."""
    most = min(32 if target.capabilities.kind == "cpu" else target.tuning.matmul_tokens, ceil_power_of_two(x.rows))
    sizes = [product.routing.tile_tokens] if product.routing else halvings(most, 16)
    rows, most_units = 64, gcd(x.width // UNIT, target.tuning.matmul_units)
    shares = [
        (tokens * rows // threads // thread_rows, thread_rows, tokens, threads)
        for tokens, threads in cartesian(sizes, dict.fromkeys(map(target.threads, (128, 256))))
        for thread_rows in halvings(min(target.tuning.matmul_thread_rows, tokens * rows // threads), 2)
    ]
    shares.sort(key=lambda share: 1 / share[0] + 1 / share[1])
    for (thread_tokens, thread_rows, tokens, threads), units in cartesian(shares, halvings(most_units)):
        tile = {"TILE_TOKENS": tokens, "TILE_ROWS": rows, "TILE_UNITS": units, "THREAD_TOKENS": thread_tokens}
        carried = product.unit_registers * ceil_div(rows * units, threads)
        registers = thread_rows * (thread_tokens + 11) + carried + _SPARE_REGISTERS // 2
        yield make_pipeline(target, "matmul_integer", threads, **product.constants(x.width), **tile), registers


def _in_registers(target: Target, x: Tensor, product: Product) -> Iterator[tuple[Pipeline, int]]:
    """A subgroup takes two matrices of rows, since four would spill."""
    tokens = product.routing.tile_tokens if product.routing else gcd(x.rows, _MOST_DIRECT_TOKENS)
    threads = target.threads(4 * target.subgroup)
    tile = {"TILE_TOKENS": tokens, "TILE_ROWS": threads, "TILE_UNITS": 4}
    tile["HAS_SLOTS"] = bool(product.routing and product.routing.has_slots)
    yield make_pipeline(target, "matmul_direct", threads, **product.constants(x.width), **tile), 0


def _for_a_large_batch(target: Target, x: Tensor, product: Product, most_splits: int) -> Iterator[tuple[Pipeline, int]]:
    """See shaders/matmul/large_tile.glsl."""
    broad = {tile: cost for tile, cost in _BROAD_TILES.items() if x.rows % tile[0] == 0 and not product.gated}
    tokens, rows = _best_tile(target, x, product, most_splits, _TALL_TILES | broad)
    kernel = "matmul_tall" if tokens == _TALL_TOKENS else "matmul_broad"
    tile = {"TILE_TOKENS": tokens, "TILE_ROWS": rows, "TILE_UNITS": 4}
    yield make_pipeline(target, kernel, 4 * target.subgroup, **product.constants(x.width), **tile), 0


def _on_matrix_cores(
    target: Target, x: Tensor, y: Tensor, product: Product, most_splits: int
) -> Iterator[tuple[Pipeline, int]]:
    """A tile is shared among more subgroups before it shrinks, since a large tile decodes each weight least often."""
    assert target.capabilities.matrix_shape
    tuning, (m, n, _), (left, right, sums) = target.tuning, target.capabilities.matrix_shape, target.matrix_registers()
    # A subgroup holds a fixed number of matrices, so smaller ones make a smaller tile.
    tokens, most_rows = min(tuning.matmul_tokens * m // 16, ceil_power_of_two(x.rows)), tuning.matmul_rows * n // 16
    if not product.routing:
        three_blocks = [] if product.gated or target.frugal else [3 * most_rows // 4]
        costs = {(tokens, rows): _TOKENS_COST_ROWS + rows for rows in (most_rows, *three_blocks, most_rows // 2)}
        _, most_rows = _best_tile(target, x, product, most_splits, costs)
    least_subgroups = tuning.matmul_subgroups
    if target.capabilities.kind == "cpu":  # it emulates each matrix, and takes a minute to compile many
        tokens, most_rows, least_subgroups = min(tokens, 4 * m), 4 * n, 4
    if product.routing:
        tokens = product.routing.tile_tokens
    most_units = gcd(x.width // UNIT, tuning.matmul_units)
    slices = dict.fromkeys([(most_units, tuning.matmul_pages), (1, tuning.matmul_pages), (1, 1)])
    sizes = [most_rows, *halvings(ceil_power_of_two(most_rows), 2 * n)[1:]]
    for rows, subgroups in cartesian(sizes, (least_subgroups << shift for shift in range(3))):
        subgroups = target.threads(subgroups * target.subgroup) // target.subgroup
        # A subgroup has at least two blocks of rows, which is what a gated pair takes.
        token_subgroups = min(tokens // m, max(2, subgroups * 2 * n // rows if subgroups > least_subgroups else 0))
        row_subgroups = min(max(1, subgroups // token_subgroups), rows // (2 * n))
        down, across = tokens // m // token_subgroups, rows // n // row_subgroups
        threads = token_subgroups * row_subgroups * target.subgroup
        for units, pages in slices if max(down, across) <= MOST_BLOCKS and across * n * row_subgroups == rows else ():
            tile = {"TILE_TOKENS": tokens, "TILE_ROWS": rows, "TILE_UNITS": units, "PAGES": pages}
            constants = product.constants(x.width) | tile | {"TOKEN_SUBGROUPS": token_subgroups}
            constants["WHOLE_TILES"] = y.rows % tokens == 0 and 4 * tokens * units % threads == 0
            carried = 4 * ceil_div(4 * tokens * units, threads) + product.unit_registers * ceil_div(
                rows * units, threads
            )
            registers = down * (across * sums + left) + right + carried + _SPARE_REGISTERS
            yield make_pipeline(target, "matmul_coop", threads, **constants), registers
