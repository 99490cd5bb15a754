"""A feed-forward layer of experts, with or without a shared one."""

from collections.abc import Callable

import numpy as np

from vkbackend.graph.tensor import Tensor
from vkbackend.kernels.builder import Builder
from vkbackend.kernels.linear import normalised_once, project, swiglu
from vkbackend.kernels.moe import MOST_EXPERTS, MOST_USED, Experts, add_experts
from vkbackend.kernels.router import Router
from vkbackend.kernels.rows import Norm
from vkbackend.kernels.weights import ROW_MULTIPLE
from vkbackend.models.inventory import Inventory

_PLAIN = Router()


class SharedExpert:
    """One that every token uses."""

    def __init__(self, store: Inventory, index: int, hidden: int, *, gated: bool = False) -> None:
        block, width = f"blk.{index}", store.numbers.count("embedding_length")
        self.routers = [store.matrix(f"{block}.ffn_gate_inp_shexp.weight", width)] if gated else []
        self._pair = store.pair(f"{block}.ffn_gate_shexp.weight", f"{block}.ffn_up_shexp.weight", hidden, width)
        self._down = store.matrix(f"{block}.ffn_down_shexp.weight", width, hidden)

    def start(self, g: Builder, x: Tensor, norm: Norm | None) -> Callable[[], Tensor]:
        """Adds its first product, and returns what adds the second."""
        hidden = swiglu(g, x, *self._pair, norm=norm)
        return lambda: project(g, hidden, self._down).tensor


class MoE:
    def __init__(
        self,
        store: Inventory,
        index: int,
        norm_name: str = "ffn_norm",
        *,
        router: Router = _PLAIN,
        shared: SharedExpert | None = None,
        gelu: bool = False,
        clamped: bool = False,
    ) -> None:
        """`clamped` experts have biases too."""
        numbers, block = store.numbers, f"blk.{index}"
        width, count = numbers.count("embedding_length"), numbers.count("expert_count", most=MOST_EXPERTS)
        used = numbers.count("expert_used_count", most=min(count, MOST_USED))
        hidden = numbers.count("expert_feed_forward_length", layer=index)
        self.norm = self.router_norm = store.norm(f"{block}.{norm_name}.weight", width)
        self.shared = shared
        self.routers = [store.matrix(f"{block}.ffn_gate_inp.weight", count, width), *(shared.routers if shared else ())]
        down = store.matrix(f"{block}.ffn_down_exps.weight", count, width, hidden)
        if (fused := f"{block}.ffn_gate_up_exps.weight") in store.tensors:
            gate = up = store.matrix(fused, count, 2 * hidden, width)
        else:
            gate, up = store.pair(f"{block}.ffn_gate_exps.weight", f"{block}.ffn_up_exps.weight", count, hidden, width)
        numbers.require(not (gate.rotation or down.rotation), "rotated experts")
        cache = store.expert_cache([gate, down] if gate is up else [gate, up, down], count)
        self.experts = Experts(count, used, gate, up, down, cache, router, gelu)
        if clamped:
            numbers.require(hidden % ROW_MULTIPLE == 0, f"biases on experts of width {hidden}")
            pair = [store.info(f"{block}.ffn_{name}_exps.bias", count, hidden) for name in ("gate", "up")]
            self.experts = self.experts._replace(
                gate_biases=store.table(
                    2 * count * hidden,
                    lambda file: np.hstack([file.read_floats(each).reshape(count, hidden) for each in pair]).ravel(),
                ),
                down_biases=store.floats(store.info(f"{block}.ffn_down_exps.bias", count, width)),
            )

    def __call__(self, g: Builder, x: Tensor, into: Tensor | None = None) -> None:
        """Adds its result to x, or writes it `into` another tensor."""
        inputs, norm = normalised_once(g, x, self.norm)
        router_inputs, router_norm = (inputs, norm) if self.router_norm is self.norm else (x, self.router_norm)
        router = project(g, router_inputs, *self.routers, norm=router_norm)
        shared = self.shared.start(g, inputs, norm) if self.shared else None
        add_experts(g, inputs, router, self.experts, norm, shared, into or x, adds=not into)
