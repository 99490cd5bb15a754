"""Choosing the next token on the device. See shaders/sample_pick.comp."""

from vkalloc import align_up
from vkbackend.graph.tensor import Tensor
from vkbackend.kernels.builder import Builder, make_pipeline
from vkbackend.kernels.target import ceil_div

NOT_FINITE = 0xFFFFFFFF
"""The result when a logit is infinite or NaN."""
_MOST_CHUNKS = 2048


def penalize(g: Builder, logits: Tensor, longest_window: int) -> None:
    threads = g.target.threads(128)
    pipeline = make_pipeline(g.target, "penalize", threads)
    g.add(pipeline, (ceil_div(longest_window, threads),), {"logits": logits}, {}, bytes=4 * longest_window)


def sample(g: Builder, logits: Tensor, vocabulary: int, results: Tensor) -> None:
    """Writes the token to `results`, a ring by position, and makes the step buffer describe the step after."""
    chunk = align_up(ceil_div(vocabulary, _MOST_CHUNKS), 64)
    constants, threads = {"VOCABULARY": vocabulary, "CHUNK": chunk}, g.target.threads(256)
    peaks = g.temporary(1, ceil_div(vocabulary, chunk))
    tensors = {"logits": logits, "peaks": peaks, "step_state": g.step_state, "results": results}
    find_peaks = make_pipeline(g.target, "sample_peaks", threads, **constants)
    g.add(find_peaks, (ceil_div(16 * peaks.width, threads),), tensors, {}, bytes=logits.size)
    pick = make_pipeline(g.target, "sample_pick", threads, **constants)
    g.add(pick, (1,), tensors, {"result_mask": results.width - 1}, bytes=peaks.size)
