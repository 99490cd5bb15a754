"""The product for up to 16 tokens on matrix cores. See shaders/matmul/matmul_small.glsl."""

from vkalloc import align_up
from vkbackend.graph.tensor import Tensor
from vkbackend.kernels.builder import Builder, fits, make_pipeline
from vkbackend.kernels.linear_shape import Product
from vkbackend.kernels.target import Target, ceil_div, floor_power_of_two
from vkbackend.kernels.weights import UNIT

MOST_TOKENS = 16
_LEAST_SHARE_OF_CORES = 0.9
# For addresses, and for decoding a unit.
_SPARE_REGISTERS = 32


def matmul_small(g: Builder, x: Tensor, y: Tensor, product: Product) -> None:
    target, tuning, units = g.target, g.target.tuning, x.width // UNIT
    cores, direct = target.capabilities.cores, product.suits_direct_kernels(target, x.width)
    rows = _direct_rows(target, product, x.rows) if direct else _staged_rows(target, sum(product.output_rows), units)
    groups = [ceil_div(count, rows) for count in product.output_rows]
    most = min(16, units // (4 if direct else target.subgroup // rows))
    subgroups = min(most, max(4, cores * tuning.handful_subgroups_per_core // sum(groups)))
    threads = target.threads(floor_power_of_two(subgroups) * target.subgroup)
    kernel = "matmul_small_direct" if direct else "matmul_small_staged"
    constants = product.constants(x.width) | {"TOKENS": align_up(x.rows, 8), "ROWS": rows}
    if direct:
        constants["FEW_TOKENS"] = x.rows <= 4 and product.light
    else:
        constants["LOADS_AHEAD"] = _staged_registers(target, product, constants["TOKENS"], rows) <= target.registers(
            threads
        )
    while not fits(target, pipeline := make_pipeline(target, kernel, threads, **constants)):
        if (threads := threads // 2) < target.subgroup:
            break
    tensors, parameters = product.tensors() | {"x": x, "y": y}, product.parameters(y, groups) | {"tokens": x.rows}
    g.add(pipeline, (sum(groups),), tensors, parameters, **product.work(x))


def _direct_rows(target: Target, product: Product, tokens: int) -> int:
    """Two strips of rows share the loads of many tokens, if enough workgroups are left to fill the cores."""
    strip = 8 if product.gated else 16
    fills = sum(product.output_rows) >= 2 * strip * _LEAST_SHARE_OF_CORES * target.capabilities.cores
    return 2 * strip if tokens > (4 if product.gated else 8) and fills else strip


def _staged_registers(target: Target, product: Product, tokens: int, rows: int) -> int:
    """With the next unit of the weights and of the tokens on their way."""
    assert target.capabilities.matrix_shape
    (m, n, _), (left, right, sums), factors = (
        target.capabilities.matrix_shape,
        target.matrix_registers(),
        1 + product.gated,
    )
    matrices = ceil_div(tokens, m) * (factors * rows // n * sums + left) + right
    return matrices + 2 * factors * product.unit_registers + 16 * tokens // rows + _SPARE_REGISTERS


def _staged_rows(target: Target, all_rows: int, units: int) -> int:
    """Half the rows share the work out more evenly, but read the tokens twice as often."""
    assert target.capabilities.matrix_shape
    uneven = 100 * target.share_of_cores(ceil_div(all_rows, target.subgroup)) < target.tuning.handful_least_percent
    halves = uneven and target.subgroup > target.capabilities.matrix_shape[1] and units % 2 == 0
    return target.subgroup // (2 if halves else 1)
