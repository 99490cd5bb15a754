import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vkalloc import LimitError, Limits, align_up, split_rows


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(st.integers(1, 3000), st.sampled_from([18, 34, 210, 4096]), st.sampled_from([1, 4, 64]), st.integers(0, 50_000))
def test_parts_cover_the_rows_evenly_within_a_binding(rows, row_bytes, multiple, spare):
    limits = Limits(max_storage_buffer_range=multiple * row_bytes + spare)
    parts = split_rows(rows, row_bytes, limits, multiple)
    lengths = [len(part) for part in parts]
    assert [row for part in parts for row in part] == list(range(rows))
    assert all(part.start % multiple == 0 for part in parts)
    assert align_up(max(lengths), multiple) * row_bytes <= limits.max_binding
    assert min(lengths) > 0
    assert max(lengths) - min(lengths) <= multiple
    most_rows = limits.max_binding // row_bytes // multiple * multiple
    assert (len(parts) - 1) * most_rows < rows


def test_a_matrix_past_32_bits_splits_whatever_the_device_allows():
    parts = split_rows(2**20, 2**13, Limits(2**40, 2**40, 2**40), 64)
    assert len(parts) == 3
    assert max(map(len, parts)) * 2**13 < 2**32


def test_a_group_that_fits_no_binding_is_refused():
    with pytest.raises(LimitError, match=r"64 rows needs 128 KiB .* maxBufferSize is 64 KiB"):
        split_rows(1000, 2048, Limits(max_buffer_size=65536), 64)
