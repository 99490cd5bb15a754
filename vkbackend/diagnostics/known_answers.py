"""Each kernel family that differs between tiers, run on inputs from the host and compared with float64 answers."""

from collections.abc import Callable
from typing import NamedTuple

import gguf
import numpy as np

from vkbackend.device.capabilities import Tier
from vkbackend.device.kompute import BorrowedManager
from vkbackend.diagnostics import reference
from vkbackend.diagnostics.reference import Floats
from vkbackend.diagnostics.workbench import Workbench
from vkbackend.graph.tensor import Tensor
from vkbackend.kernels.attention import attention
from vkbackend.kernels.builder import Builder
from vkbackend.kernels.cache import CacheFormat
from vkbackend.kernels.delta import CONVOLUTION_TAPS, delta_net
from vkbackend.kernels.linear import Projection, project, swiglu
from vkbackend.kernels.rows import Norm, copy
from vkbackend.kernels.step_shape import StepShape
from vkbackend.kernels.target import Target
from vkbackend.kernels.weights import Matrix
from vkbackend.planning.verdict_file import Outcome, Verdict

_TOLERANCE = 3e-2
_STEPS = (64, 64, 64, 4, 1)
"""The tokens of each step of one sequence."""
_DIRECT_STEPS = (128, 64, 4, 1)
"""The same tokens, where threads set the elements of matrices: a large batch then has a product of its own."""
_HANDFUL = 8
"""Where four tokens are rounded to 8 bits, this step reaches the small products on matrix cores."""
_TOKENS, _DEPTH, _WIDTH = sum(_STEPS) + _HANDFUL, 256, 512
_SUBNORMAL = 3e-5
_K_QUANT_SCALES = {"Q4_K": (0, 2), "Q6_K": (208,)}
"""The byte offsets of a block's f16 scales."""


class _Family(NamedTuple):
    inputs: Floats
    build: Callable[[Builder, Tensor], Tensor]
    answers: dict[str, Floats]
    """Side by side, as in the output. Each is judged alone, so that large values can't hide wrong small ones."""


def check(target: Target, manager: BorrowedManager | None = None) -> Verdict:
    bench, rng = Workbench(target, manager=manager), np.random.default_rng(0)
    families = [make(bench, rng) for make in (_products, _swiglu, _attention, _delta_net)]
    steps: tuple[int, ...] = _STEPS
    if target.fills_matrices and target.tier == Tier.COOPMAT:  # an f16 cache then has a kernel of its own
        families.append(_attention(bench, rng, "f16"))
        steps = _DIRECT_STEPS
    if target.tier == Tier.COOPMAT and target.matvec_rows >= 4:
        steps = (*steps, _HANDFUL)
    inputs = [bench.shared(max(steps), family.inputs.shape[1]) for family in families]
    graphs = {rows: bench.builder(StepShape(rows, _DEPTH)) for rows in steps}
    outputs = {
        rows: [_kept(bench, g, family.build(g, x.slice(0, rows))) for family, x in zip(families, inputs, strict=True)]
        for rows, g in graphs.items()
    }
    pattern = _normal(rng, 1, 256)
    source, echo, echoing = bench.given(pattern), bench.given(np.zeros_like(pattern)), bench.builder()
    copy(echoing, source, echo, echo.size)
    bench.place(graphs.values())

    with bench:
        bench.run(echoing)
        if not np.array_equal(echoed := bench.read(echo, like=echo), pattern):
            return Verdict(Outcome.WRONG, "a copy") if echoed.any() else Verdict(Outcome.NOTHING)
        bench.device.prepare([dispatch.pipeline for g in graphs.values() for dispatch in g.dispatches])
        position = 0
        for rows in steps:
            span = slice(position, position + rows)
            bench.set_step(position, rows)
            for family, x in zip(families, inputs, strict=True):
                bench.write(x, family.inputs[span])
            bench.run(graphs[rows])
            for family, (kept, y) in zip(families, outputs[rows], strict=True):
                if name := _first_wrong(bench.read(kept, like=y), family.answers, span):
                    return Verdict(Outcome.WRONG, f"{name} for {rows} token{'s' * (rows > 1)}")
            position += rows
    return Verdict(Outcome.RIGHT)


def _first_wrong(ours: Floats, answers: dict[str, Floats], span: slice) -> str | None:
    column = 0
    for name, answer in answers.items():
        own = ours[:, column : column + answer.shape[1]]
        if max(map(reference.relative_error, own, answer[span])) > _TOLERANCE:
            return name
        column += answer.shape[1]
    return None


def _kept(bench: Workbench, g: Builder, y: Tensor) -> tuple[Tensor, Tensor]:
    kept = bench.shared(y.rows, y.width)
    copy(g, y, kept, y.size)
    return kept, y


def _products(bench: Workbench, rng: np.random.Generator) -> _Family:
    x, (norm, weight) = _normal(rng, _TOKENS, _WIDTH), _norm(bench, rng, _WIDTH)
    matrices = {
        "a Q4_K product": _matrix(bench, rng, "Q4_K"),
        "a Q8_0 product": _matrix(bench, rng, "Q8_0"),
        "a Q4_K product with subnormal scales": _matrix(bench, rng, "Q4_K", _SUBNORMAL),
        "a Q6_K product with subnormal scales": _matrix(bench, rng, "Q6_K", _SUBNORMAL),
    }
    normed = reference.rms_norm(x, weight, norm.epsilon)
    return _Family(
        x,
        lambda g, rows: project(g, rows, *(matrix for matrix, _ in matrices.values()), norm=norm).tensor,
        {name: normed @ values.T for name, (_, values) in matrices.items()},
    )


def _swiglu(bench: Workbench, rng: np.random.Generator) -> _Family:
    x, (norm, weight) = _normal(rng, _TOKENS, _WIDTH), _norm(bench, rng, _WIDTH)
    (gate, gate_values), (up, up_values) = _matrix(bench, rng, "Q4_0"), _matrix(bench, rng, "F16")
    normed = reference.rms_norm(x, weight, norm.epsilon)
    answer = reference.silu(normed @ gate_values.T) * (normed @ up_values.T)
    return _Family(x, lambda g, rows: swiglu(g, rows, gate, up, norm=norm), {"SwiGLU": answer})


def _attention(bench: Workbench, rng: np.random.Generator, value_type: str = "q8_0") -> _Family:
    """The answer leaves out the cache's rounding, which is well within the tolerance."""
    heads, size = 4, 64
    layer = bench.attention(heads, CacheFormat(1, size, ("f16", value_type)), _DEPTH)
    qkv, columns = _normal(rng, _TOKENS, (heads + 2) * size), (0, heads * size, (heads + 1) * size)
    q, k, v = np.split(qkv.reshape(_TOKENS, -1, size), [heads, heads + 1], axis=1)
    answer = reference.attention(q, k, v, 0, size**-0.5).reshape(_TOKENS, -1)
    return _Family(qkv, lambda g, rows: attention(g, Projection(rows, columns), layer), {"attention": answer})


def _delta_net(bench: Workbench, rng: np.random.Generator) -> _Family:
    heads, size = 2, 128
    channels, (norm, weight) = (2 + heads) * size, _norm(bench, rng, size)
    taps, rates = _normal(rng, channels, CONVOLUTION_TAPS) / 2, np.array([[-0.02, -0.5], [0.3, -0.3]], np.float32)
    layer = bench.delta_net(1, heads)._replace(taps=bench.given(taps), rates=bench.given(rates), norm=norm)
    columns = (0, channels, channels + heads * size, channels + heads * size + 16)
    inputs = _normal(rng, _TOKENS, columns[-1] + 16)
    qkv, gate, beta, alpha = np.split(inputs, columns[1:], axis=1)
    mixed = reference.delta_net(qkv, beta[:, :heads], alpha[:, :heads], taps, rates[0], rates[1], 1, norm.epsilon)[0]
    answer = reference.gated_norm(mixed, gate.reshape(mixed.shape), weight, norm.epsilon).reshape(_TOKENS, -1)
    return _Family(inputs, lambda g, rows: delta_net(g, Projection(rows, columns), layer), {"DeltaNet": answer})


def _normal(rng: np.random.Generator, rows: int, width: int) -> Floats:
    return rng.standard_normal((rows, width), np.float32)


def _norm(bench: Workbench, rng: np.random.Generator, width: int) -> tuple[Norm, Floats]:
    weight = rng.uniform(0.5, 1.5, (1, width)).astype(np.float32)
    return Norm(bench.given(weight), 1e-5), weight


def _matrix(bench: Workbench, rng: np.random.Generator, type_name: str, scale: float = 3e-4) -> tuple[Matrix, Floats]:
    """A random matrix and its values. gguf can't quantize to a K-quant, so those are random codes around `scale`."""
    kind, rows = gguf.GGMLQuantizationType[type_name], 48
    if offsets := _K_QUANT_SCALES.get(type_name):
        block_values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        blocks = rng.integers(0, 256, (rows * _WIDTH // block_values, block_bytes), np.uint8)
        for offset in offsets:
            scales = scale * rng.uniform(0.5, 1.5, (len(blocks), 1))
            blocks[:, offset : offset + 2] = scales.astype(np.float16).view(np.uint8)
        stored = blocks.reshape(rows, -1)
    else:
        stored = gguf.quantize(_normal(rng, rows, _WIDTH) / 16, kind).view(np.uint8)
    return bench.given_matrix(stored, _WIDTH, type_name), gguf.dequantize(stored, kind)
