"""The product for a handful of tokens on matrix cores. See shaders/matvec_coop.comp."""

from math import gcd

from vkalloc import align_up
from vkbackend.formats.tensor_types import FLOAT_TYPES
from vkbackend.graph.tensor import Tensor
from vkbackend.kernels.builder import Builder, fits, make_pipeline
from vkbackend.kernels.product_shape import Product
from vkbackend.kernels.target import ceil_div, floor_power_of_two
from vkbackend.kernels.weights import UNIT

MOST_TOKENS = 16


def matvec_coop(g: Builder, x: Tensor, y: Tensor, product: Product) -> None:
    target, tuning, units = g.target, g.target.tuning, x.width // UNIT
    assert target.capabilities.matrix_shape
    cores, least_rows = target.capabilities.cores, target.capabilities.matrix_shape[1]
    # Fewer rows share the work out more evenly, but stage each token more often.
    rows = target.subgroup
    while rows > least_rows and sum(product.output_rows) < rows * cores * tuning.handful_groups_per_core:
        if units % (2 * target.subgroup // rows):
            break
        rows //= 2
    sides, groups = target.subgroup // rows, [ceil_div(count, rows) for count in product.output_rows]
    # Floats take many registers while they load, and a CPU takes long to compile an unrolled loop.
    plain = target.capabilities.kind == "cpu" or any(part.type.name in FLOAT_TYPES for part in product.parts)
    run = 1 if plain else gcd(units // sides, max(1, tuning.handful_run // (2 if product.gated else 1)))
    wanted = min(cores * tuning.handful_subgroups_per_core // sum(groups), units // (sides * run))
    subgroups = max(min(4, units), floor_power_of_two(wanted))
    constants = product.constants(x.width) | {"TOKENS": align_up(x.rows, 8), "ROWS": rows, "RUN": run}
    threads = target.threads(min(subgroups, 16) * target.subgroup)
    while not fits(target, pipeline := make_pipeline(target, "matvec_coop", threads, **constants)):
        if (threads := threads // 2) < target.subgroup:
            break
    tensors, parameters = product.tensors() | {"x": x, "y": y}, product.parameters(y, groups) | {"tokens": x.rows}
    g.add(pipeline, (sum(groups),), tensors, parameters, **product.work(x))
