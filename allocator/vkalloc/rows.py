"""Split a matrix that is too large for one binding."""

from itertools import pairwise

from vkalloc.limits import Limits
from vkalloc.sizes import align_up


def split_rows(rows: int, row_bytes: int, limits: Limits, multiple: int = 1) -> list[range]:
    """Near-equal parts that each start on a multiple of `multiple`.

    Every part fits one binding, even when its rows are padded to that multiple.
    """
    if rows < 1 or row_bytes < 1 or multiple < 1:
        raise ValueError(f"cannot split {rows} rows of {row_bytes} bytes at multiples of {multiple}")
    limits.check_binding(multiple * row_bytes, "one row" if multiple == 1 else f"a group of {multiple} rows")
    groups = align_up(rows, multiple) // multiple
    groups_per_part = limits.max_binding // (multiple * row_bytes)
    parts = align_up(groups, groups_per_part) // groups_per_part
    # Rounding down keeps the last part, which may end in a short group, among the larger ones.
    edges = [min(rows, part * groups // parts * multiple) for part in range(parts + 1)]
    return [range(start, stop) for start, stop in pairwise(edges)]
