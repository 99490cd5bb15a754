"""The choices that measurement decides. Each is a wish: a kernel lowers it to what the shape and the device allow."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Tuning:
    matvec_threads: int = 256
    matvec_threads_per_core: int = 1024
    """How many threads a product for a few tokens tries to keep on each core."""
    matvec_run: int = 2
    """Units of a row that a thread loads at once."""

    matmul_tokens: int = 128
    matmul_rows: int = 128
    matmul_units: int = 2
    matmul_subgroups: int = 8
    matmul_token_subgroups: int = 2
    matmul_pages: int = 1
    matmul_groups_per_core: int = 1
    """With fewer tiles than this, a product also splits its width."""

    prefill_subgroups: int = 4
    prefill_strips: int = 1
    prefill_keys: int = 32
    prefill_groups_per_core: int = 2
    scratch_rows: int = 64
    """The fewest tokens in a batch for which expanding a quantized cache first is faster."""
    scratch_bytes: int = 32 << 20

    decode_subgroups: int = 4
    decode_keys: int = 32
    decode_groups_per_core: int = 4
    decode_least_keys: int = 32
    """A split with fewer keys than this costs more to merge than it saves."""

    delta_step_threads: int = 512
    delta_scan_threads: int = 128
    delta_scan_lanes: int = 8
    delta_scan_tile: int = 8
