"""A mixture of experts, routed on the device. See shaders/moe/route.comp and shaders/moe/group_choices.comp."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from vkbackend.graph.tensor import Tensor
from vkbackend.kernels.builder import Builder, make_pipeline
from vkbackend.kernels.expert_cache import ExpertCache, fetch_listed, gather_ahead, place_chosen
from vkbackend.kernels.linear import Projection, multiply
from vkbackend.kernels.linear_shape import Product, Routing
from vkbackend.kernels.matmul import expert_tile_tokens
from vkbackend.kernels.router import Router
from vkbackend.kernels.rows import Norm
from vkbackend.kernels.target import DECODE_ROWS, Target, ceil_div, halvings
from vkbackend.kernels.weights import Matrix

MOST_EXPERTS, MOST_USED = 1024, 64
# With this many choices for each expert nearly all are used, so they are fetched before the routing is known.
_CHOICES_TO_FETCH_AHEAD = 32


class Experts(NamedTuple):
    """Each matrix holds all experts, one after another, and splits only between them."""

    total: int
    used: int
    gate: Matrix
    up: Matrix
    """The same as `gate` where each expert holds both."""
    down: Matrix
    cache: ExpertCache | None = None
    """For experts in host memory that the device doesn't read in place."""
    router: Router = Router()
    gelu: bool = False
    gate_biases: Tensor | None = None
    """For each expert, the gate's and then the up projection's. They come with gpt-oss's clamped activation."""
    down_biases: Tensor | None = None

    def held_in(self, total: int, matrices: Sequence[Matrix]) -> "Experts":
        return self._replace(total=total, gate=matrices[0], up=matrices[-2], down=matrices[-1], cache=None)


def add_experts(
    g: Builder,
    x: Tensor,
    router: Projection,
    experts: Experts,
    norm: Norm | None,
    shared: Callable[[], Tensor] | None = None,
    y: Tensor | None = None,
    *,
    adds: bool = True,
) -> None:
    """Adds the experts' result for norm(x) to y, or writes it there. By default, y is x.

    `router` has their logits, and may then have a gate for the shared expert's output.
    `shared` adds the product that gives that output, which then runs beside the routing.
    """
    target, threads, cache = g.target, g.target.threads(128), experts.cache
    choices = g.temporary(x.rows * experts.used, 2)
    tensors = {"gates": router.tensor, "choices": choices}
    ahead = cache and cache.slots < experts.total <= choices.rows // _CHOICES_TO_FETCH_AHEAD
    if not cache or x.rows > 1:
        route = make_pipeline(
            target, "route", threads, EXPERTS=experts.total, USED=experts.used, **experts.router.constants()
        )
        given = {"logits": router.tensor, "choices": choices, "per_expert": experts.router.per_expert}
        parameters = {"stride": router.tensor.width, "weight_scale": experts.router.scale}
        g.add(route, (x.rows,), given, parameters, bytes=router.tensor.size)
    gathers, fetches = bool(cache and min(choices.rows, experts.total) > cache.slots), None
    if cache and not ahead:
        logits = None if x.rows > 1 else router.tensor
        fetches = place_chosen(g, cache, choices, experts.used, experts.router, logits, gathers=gathers)
    if shared:
        tensors["shared_output"] = shared()
    if cache:
        if fetches:
            fetch_listed(g, cache, fetches, gathers=gathers)
        else:
            gather_ahead(g, cache, cache.matrices[:-1])
        held = [matrix.gathered if gathers else matrix.cached for matrix in cache.matrices]
        experts = experts.held_in(experts.total if gathers else cache.slots, held)

    table, rows, tile = choices, choices.rows, 0
    if x.rows > DECODE_ROWS:
        tile, tiles = _tiles(target, choices.rows, experts.total, 4 * max(x.width, experts.down.width))
        table, rows = g.temporary(tiles, 1 + tile), tiles * tile
        tensors |= {"routing": table, "slots": g.temporary(choices.rows, 1)}
        constants = {"EXPERTS": experts.total, "USED": experts.used, "TILE": tile}
        group = make_pipeline(target, "group_choices", target.threads(1024), **constants)
        g.add(group, (1,), tensors, {"count": choices.rows, "tiles": tiles}, bytes=2 * choices.size + table.size)

    width = experts.down.width
    hidden = g.operand(rows, width) if tile else g.temporary(rows, width)
    routing = Routing(table, experts.gate.rows // experts.total, width, choices.rows, tile, has_slots=bool(tile))
    pairs = zip(experts.gate.parts, experts.up.parts, strict=True)
    gated = Product((), (0,), gated=True, gelu=experts.gelu, routing=routing, biases=experts.gate_biases)
    multiply(g, x, hidden, [gated._replace(parts=pair) for pair in pairs], norm)
    if cache and ahead:
        gather_ahead(g, cache, cache.matrices[-1:])
    outputs, routing = g.temporary(rows, x.width), routing._replace(expert_rows=x.width, output_rows=x.width)
    multiply(g, hidden, outputs, [Product((part,), (0,), routing=routing) for part in experts.down.parts], None)

    constants = {"USED": experts.used, "GROUPED": bool(tile), "BIASES": bool(experts.down_biases), "ADD": adds}
    constants |= {"SHARED": bool(shared), "SHARED_GATE": bool(shared) and len(router.columns) > 1}
    g.add(
        make_pipeline(target, "mix_experts", threads, **constants),
        (ceil_div(x.width // 4, threads), x.rows),
        tensors | {"outputs": outputs, "y": y or x, "biases": experts.down_biases},
        {"quads": x.width // 4, "gate_stride": router.tensor.width, "gate_column": router.columns[-1]},
        bytes=(experts.used + 2) * (y or x).size,
    )


def _tiles(target: Target, choices: int, experts: int, row_bytes: int) -> tuple[int, int]:
    """Returns a tile's tokens and the number of tiles. Smaller ones need fewer spare rows, where a binding is short."""
    for tile in halvings(expert_tile_tokens(target, choices, experts), 16):
        # At worst, every expert in use leaves all but one slot of its last tile empty.
        tiles = (choices + min(experts, choices) * (tile - 1)) // tile
        if tiles * tile * row_bytes <= target.limits.max_binding:
            break
    return tile, tiles
