"""The product for a handful of tokens on matrix cores. See shaders/handful.glsl."""

from vkalloc import align_up
from vkbackend.formats.tensor_types import FLOAT_TYPES
from vkbackend.graph.tensor import Tensor
from vkbackend.kernels.builder import Builder, fits, make_pipeline
from vkbackend.kernels.product_shape import Product
from vkbackend.kernels.target import Target, ceil_div, floor_power_of_two
from vkbackend.kernels.weights import UNIT

MOST_TOKENS = 16


def handful(g: Builder, x: Tensor, y: Tensor, product: Product) -> None:
    target, tuning, units = g.target, g.target.tuning, x.width // UNIT
    assert target.capabilities.matrix_shape
    cores, direct = target.capabilities.cores, _decodes_into_registers(target, product, units)
    # Half the rows share the work out more evenly, but read the tokens twice as often.
    rows, total = target.subgroup, sum(product.output_rows)
    if rows > target.capabilities.matrix_shape[1] and units % 2 == 0:
        uneven = target.share_of_cores(ceil_div(total, rows)) < tuning.handful_least_percent / 100
        rows //= 2 if uneven or (direct and product.gated) else 1
    groups = [ceil_div(count, rows) for count in product.output_rows]
    most = min(16, units // (4 if direct else target.subgroup // rows))
    subgroups = min(most, max(2, cores * tuning.handful_subgroups_per_core // sum(groups)))
    threads = target.threads(floor_power_of_two(subgroups) * target.subgroup)
    kernel = "handful_direct" if direct else "handful_staged"
    constants = product.constants(x.width) | {"TOKENS": align_up(x.rows, 8), "ROWS": rows}
    while not fits(target, pipeline := make_pipeline(target, kernel, threads, **constants)):
        if (threads := threads // 2) < target.subgroup:
            break
    tensors, parameters = product.tensors() | {"x": x, "y": y}, product.parameters(y, groups) | {"tokens": x.rows}
    g.add(pipeline, (sum(groups),), tensors, parameters, **product.work(x))


def _decodes_into_registers(target: Target, product: Product, units: int) -> bool:
    """Floats would take too many registers, and have nothing to decode."""
    device, floats = target.capabilities, any(part.type.name in FLOAT_TYPES for part in product.parts)
    return device.has_matrix_conversions and device.has_known_matrix_layout and not floats and units % 4 == 0
