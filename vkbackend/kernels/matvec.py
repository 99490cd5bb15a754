"""The product for a few tokens. See shaders/matvec.comp."""

from math import gcd

from vkbackend.device.capabilities import Tier
from vkbackend.formats.tensor_types import FLOAT_TYPES
from vkbackend.graph.tensor import Tensor
from vkbackend.kernels.builder import Builder, make_pipeline
from vkbackend.kernels.product_shape import Product
from vkbackend.kernels.rows import Norm
from vkbackend.kernels.target import ceil_div, ceil_power_of_two, floor_power_of_two
from vkbackend.kernels.weights import BAND, UNIT

# No workgroup runs long, and none meets the cap that older software drivers put on loop iterations.
_MOST_SWEEPS = 128
_LEAST_SHARE = 0.7
# Every workgroup stages all of x, so on longer rows more of them cost more than they gain.
_SHORT_ROW_UNITS = 256


def matvec(g: Builder, x: Tensor, y: Tensor, product: Product, norm: Norm | None, *, fine: bool = False) -> None:
    """With `fine`, workgroups are small and many, which spreads an awkward number of rows more evenly."""
    target, tuning, units = g.target, g.target.tuning, x.width // UNIT
    shared_bytes = target.limits.max_compute_shared_memory_size
    floats = any(part.type.name in FLOAT_TYPES for part in product.parts)
    integer = target.tier >= Tier.SUBGROUP and target.capabilities.fast_integer_dot and not floats
    # Each choice of an expert is a product of its own, for one token.
    tokens, choices = (1, y.rows) if product.routing else (x.rows, 1)
    threads, rows = (
        target.threads(max(128, tuning.matvec_threads // (4 if fine else 1))),
        choices * sum(product.output_rows),
    )
    sums = tokens * (2 if product.gated else 1)
    while 16 * sums * threads > shared_bytes * min(4, max(1, target.subgroup // BAND)) and threads > target.threads(1):
        threads //= 2
    resident = target.capabilities.cores * tuning.matvec_threads_per_core * (2 if fine else 1)

    # A thread's loads in flight live in registers, and floats take four times as many. Many tokens give
    # enough arithmetic to hide a load, and unrolling it further only slows the compiler.
    many = tokens > (1 if target.capabilities.kind == "cpu" else 4)
    run = 1 if floats or many else gcd(units, max(1, tuning.matvec_run // (2 if product.gated and not fine else 1)))
    lanes = min(threads // BAND, floor_power_of_two(resident // rows), ceil_power_of_two(units // run))
    lanes = max(lanes, min(4, threads // BAND, floor_power_of_two(units // run)))

    unit_bytes = tokens * (80 if integer else 128)
    sums_bytes = 8 * sums * threads // max(1, min(target.subgroup // BAND, lanes))
    room = (shared_bytes - sums_bytes - 4 * threads - 64) // unit_bytes - 2
    while room < units and lanes * run > max(room, 1):
        lanes, run = (lanes, run // 2) if run > 1 else (lanes // 2, run)
    chunk = units if units <= room else max(1, room // (lanes * run)) * lanes * run

    passes = [ceil_div(count * lanes, threads) for count in product.output_rows]
    each = ceil_div(choices * sum(passes) * threads, resident)
    waves = ceil_div(each, max(1, _MOST_SWEEPS // ceil_div(units, lanes * run)))
    groups = [ceil_div(count, ceil_div(each, waves)) for count in passes]
    uneven = target.share_of_cores(choices * sum(groups)) < _LEAST_SHARE and rows * lanes > resident // 2
    if uneven and not fine and threads >= 512 and units <= _SHORT_ROW_UNITS:
        return matvec(g, x, y, product, norm, fine=True)
    tiles = {"TOKENS": tokens, "LANES": lanes, "RUN": run, "CHUNK": chunk, "NORM": bool(norm), "INTEGER": integer}
    g.add(
        make_pipeline(target, "matvec", threads, **product.constants(x.width), **tiles),
        (sum(groups), choices),
        product.tensors() | {"x": x, "y": y, "norm": norm.weight if norm else None},
        product.parameters(y, groups)
        | {"epsilon": norm.epsilon if norm else 0.0, "choices_for_each_x": y.rows // x.rows},
        **product.work(x),
    )
