"""The choices that measurement decides. Each is a wish: a kernel lowers it to what the shape and the device allow."""

from dataclasses import dataclass, field, fields
from typing import Any


def _one_of(default: int, *others: int) -> Any:
    return field(default=default, metadata={"choices": (default, *others)})


@dataclass(frozen=True)
class Tuning:
    matvec_threads: int = _one_of(1024, 512, 256, 128)
    matvec_threads_per_core: int = _one_of(1024, 512, 2048, 4096)
    """How many threads a product for a few tokens tries to keep on each core."""
    matvec_run: int = _one_of(2, 1, 4)
    """Units of a row that a thread loads at once."""

    handful_least_tokens: int = _one_of(4, 2, 3, 5, 9)
    """From this many tokens, matrix cores pay; from one more, where `matvec` rounds to 8 bits."""
    handful_subgroups_per_core: int = _one_of(32, 16, 64, 128)
    handful_least_percent: int = _one_of(80, 0, 90, 101)
    """Workgroups that would keep less of the cores busy take fewer rows."""

    matmul_subgroups: int = _one_of(4, 8)
    matmul_tokens: int = _one_of(128, 64)
    matmul_rows: int = _one_of(128, 64)
    matmul_units: int = _one_of(2, 1)
    matmul_pages: int = _one_of(1, 2)
    matmul_groups_per_core: int = _one_of(2, 1, 4)
    """With fewer tiles than this, a product takes smaller ones or splits its width."""
    matmul_thread_rows: int = _one_of(8, 4)
    """The rows of weights that a thread keeps in registers, for integer dot products."""

    prefill_subgroups: int = _one_of(8, 4)
    prefill_rows: int = _one_of(64, 32, 128)
    """The query rows of a workgroup, without matrix cores."""
    prefill_keys: int = _one_of(64, 32, 16)
    prefill_columns: int = _one_of(256, 128, 64)
    """The most output columns that one subgroup keeps in registers."""
    prefill_groups_per_core: int = _one_of(2, 1, 4)
    scratch_reads: int = _one_of(16, 4, 8, 32, 64, 256)
    """Expanding a quantized cache first is faster once a batch would decode each key this many times."""
    scratch_mebibytes: int = _one_of(128, 8, 16, 32, 64)

    decode_octets: int = _one_of(8, 4, 2)
    """Of the keys, and of the values, that each thread has on their way from memory."""
    decode_subgroups_per_core: int = _one_of(8, 4, 16, 32)
    decode_columns: int = _one_of(128, 64, 256)
    """The most output columns of one subgroup, when the query rows take more than one matrix."""
    decode_least_keys: int = _one_of(64, 32, 128, 256)
    """A split with fewer keys than this costs more to merge than it saves."""

    delta_step_threads: int = _one_of(512, 256, 1024)
    delta_scan_threads: int = _one_of(128, 64, 256)
    delta_scan_columns: int = _one_of(1, 2)
    """The values of a head that share a thread's loads of the keys."""
    delta_scan_tokens: int = _one_of(4, 1)
    """Tokens that are unrolled, so that their loads overlap."""
    delta_scan_apart: int = _one_of(4, 1)
    """Neighbouring threads that read the same keys, which costs less than reading different ones."""
    delta_scan_lanes: int = _one_of(8, 4, 16)


CHOICES: dict[str, tuple[int, ...]] = {knob.name: knob.metadata["choices"] for knob in fields(Tuning)}
