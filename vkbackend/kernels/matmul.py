"""The product for a batch. See shaders/matmul.comp and shaders/matmul_coop.comp."""

from math import gcd

from vkbackend.device.capabilities import Tier
from vkbackend.device.runtime import Pipeline
from vkbackend.graph.tensor import Tensor
from vkbackend.kernels.builder import Builder, fits, make_pipeline
from vkbackend.kernels.product_shape import Product
from vkbackend.kernels.target import Target, ceil_div, ceil_power_of_two
from vkbackend.kernels.weights import UNIT

_LEAST_SPLIT_UNITS = 16
_MOST_SPLITS = 8
# Starting a tile and writing its sums take as long as this much of the width.
_TILE_COST_UNITS = 16
# Up to this width, smaller tiles fill the cores more cheaply than splits do.
_NARROW = 4096


def matmul(g: Builder, x: Tensor, y: Tensor, product: Product, *, may_split: bool) -> None:
    """`may_split` says that this product fills all of y, so copies of y can be added up whole."""
    target, units = g.target, x.width // UNIT
    choose = _on_matrix_cores if target.tier == Tier.COOPMAT else _in_plain_floats
    pipeline = choose(target, x, y, product)
    tile = dict(pipeline.constants)
    token_tiles = ceil_div(y.rows, tile["TILE_TOKENS"])
    row_tiles = [ceil_div(rows * (2 if product.gated else 1), tile["TILE_ROWS"]) for rows in product.output_rows]

    splits = 1
    if may_split and not product.gated:
        # Plain tiles are half as large, so a core holds twice as many.
        per_core = target.tuning.matmul_groups_per_core * (1 if target.tier == Tier.COOPMAT else 2)
        most = min(_MOST_SPLITS, units // _LEAST_SPLIT_UNITS, target.limits.max_binding // y.size)
        splits = _best_splits(token_tiles * sum(row_tiles), target.capabilities.cores * per_core, units, most)
    split_units = ceil_div(units // tile["TILE_UNITS"], splits) * tile["TILE_UNITS"]
    splits = ceil_div(units, split_units)
    copies = g.temporary(splits * y.rows, y.width) if splits > 1 else y
    g.add(
        choose(target, x, y, product._replace(add=False)) if splits > 1 else pipeline,
        (token_tiles, sum(row_tiles), splits),
        product.tensors() | {"x": x, "y": copies},
        product.parameters(y, row_tiles) | {"tokens": y.rows, "split_units": split_units},
        **product.work(x),
    )
    if splits > 1:
        threads = target.threads(256)
        g.add(
            make_pipeline(target, "sum_splits", threads, ADD=product.add),
            (ceil_div(y.size, 16 * threads),),
            {"parts": copies, "y": y},
            {"quads": y.size // 16, "splits": splits},
            bytes=copies.size + y.size,
        )


def _best_splits(tiles: int, resident: int, units: int, most: int) -> int:
    """Tiles that leave room on the cores are cut so that several rounds of them leave less."""
    options = range(1, 1 + (max(1, most) if tiles < resident else 1))
    return min(options, key=lambda splits: ceil_div(tiles * splits, resident) * (units / splits + _TILE_COST_UNITS))


def expert_tile_tokens(target: Target, choices: int, experts: int) -> int:
    """Decoding weights is most of a tile's cost, so one tile should usually hold all of an expert's tokens."""
    roomy = target.capabilities.kind != "cpu" and target.limits.max_compute_shared_memory_size >= 32768
    most = 32 if not roomy else 8 * (target.capabilities.matrix_shape or (8,))[0]
    return max(16, min(most, ceil_power_of_two(3 * choices // (2 * experts))))


def _in_plain_floats(target: Target, x: Tensor, y: Tensor, product: Product) -> Pipeline:
    most = 64 if target.capabilities.kind == "cpu" else target.tuning.matmul_tokens  # a CPU has few registers
    tokens = product.routing.tile_tokens if product.routing else min(most, ceil_power_of_two(x.rows))
    while True:
        thread_tokens = 8 if tokens == 128 else min(4, tokens // 8)
        tile = {"TILE_TOKENS": tokens, "TILE_ROWS": 64, "TILE_UNITS": 1, "THREAD_TOKENS": thread_tokens}
        pipeline = make_pipeline(target, "matmul", 128, **product.constants(x.width), **tile)
        if tokens == 16 or product.routing or fits(target, pipeline):
            return pipeline
        tokens //= 2


def _on_matrix_cores(target: Target, x: Tensor, y: Tensor, product: Product) -> Pipeline:
    assert target.capabilities.matrix_shape
    tuning, (m, n, _) = target.tuning, target.capabilities.matrix_shape
    # A subgroup holds a fixed number of matrices, so smaller ones make a smaller tile.
    tokens, rows = min(tuning.matmul_tokens * m // 16, ceil_power_of_two(x.rows)), tuning.matmul_rows * n // 16
    tiles = ceil_div(y.rows, tokens) * sum(ceil_div(part.tensor.rows, rows) for part in product.parts)
    if tiles < target.capabilities.cores * tuning.matmul_groups_per_core and x.width <= _NARROW:
        rows //= 2
    threads = target.threads(tuning.matmul_subgroups * target.subgroup)
    if target.capabilities.kind == "cpu":  # it emulates each matrix, and takes a minute to compile many
        tokens, rows, threads = min(tokens, 4 * m), 4 * n, 4 * target.subgroup
    if product.routing:
        tokens = product.routing.tile_tokens
    units, pages = gcd(x.width // UNIT, tuning.matmul_units), tuning.matmul_pages
    while True:
        token_subgroups = min(2, tokens // m, threads // target.subgroup)
        threads = min(threads, token_subgroups * rows // (2 * n) * target.subgroup)
        tile = {"TILE_TOKENS": tokens, "TILE_ROWS": rows, "TILE_UNITS": units, "PAGES": pages}
        constants = product.constants(x.width) | tile | {"TOKEN_SUBGROUPS": token_subgroups}
        pipeline = make_pipeline(target, "matmul_coop", threads, **constants)
        if fits(target, pipeline) or rows == 2 * n:
            return pipeline
        if units > 1:
            units //= 2
        elif pages > 1:
            pages = 1
        else:
            rows //= 2
