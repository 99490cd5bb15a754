import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vkalloc import FIELD_NAMES, VULKAN_NAMES, LimitError, Limits, align_up, format_size, parse_size

KIB, MIB, GIB = 2**10, 2**20, 2**30
seeded = settings(derandomize=True, database=None, deadline=None)


@seeded
@given(st.integers(0, 2**70), st.integers(1, 2**20))
def test_align_up_gives_the_next_multiple(n, alignment):
    aligned = align_up(n, alignment)
    assert aligned % alignment == 0
    assert n <= aligned < n + alignment


@pytest.mark.parametrize(
    ("size", "text"),
    [(0, "0 B"), (1023, "1023 B"), (64 * KIB, "64 KiB"), (MIB - 1, "1 MiB"), (3 * GIB // 2, "1.5 GiB")],
)
def test_format_size(size, text):
    assert format_size(size) == text


@pytest.mark.parametrize("text", ["2G", "2GiB", "2gb", "2Gi", " 2 GiB ", "2048m", "2147483648", "2147483648B", "2.0G"])
def test_every_spelling_is_binary(text):
    assert parse_size(text) == 2 * GIB


@pytest.mark.parametrize("text", ["", "GiB", "-1", "1.5", "2iB", "2X", "1e6", "2 G B", "1,024", "nan"])
def test_other_text_is_not_a_size(text):
    with pytest.raises(ValueError, match="is not a size"):
        parse_size(text)


@seeded
@given(st.integers(0, 2**50))
def test_a_formatted_size_reads_back_within_its_rounding(size):
    assert abs(parse_size(format_size(size)) - size) <= 0.05 * size + 1


@pytest.mark.parametrize(
    ("sizes", "block", "binding"),
    [
        ((1, 2, 3), (GIB, "maxBufferSize"), (GIB, "maxBufferSize")),
        ((3, 1, 2), (GIB, "maxMemoryAllocationSize"), (GIB, "maxMemoryAllocationSize")),
        ((2, 3, 1), (2 * GIB, "maxBufferSize"), (GIB, "maxStorageBufferRange")),
        ((8, 8, 8), (8 * GIB, "maxBufferSize"), (4 * GIB - 1, "maxStorageBufferRange")),
    ],
)
def test_the_least_limit_binds_and_is_named(sizes, block, binding):
    limits = Limits(*(size * GIB for size in sizes))
    assert (limits.max_block, limits.block_limit_name) == block
    assert (limits.max_binding, limits.binding_limit_name) == binding
    for check, (most, name) in [(limits.check_block, block), (limits.check_binding, binding)]:
        check(most, "a cache")
        with pytest.raises(LimitError, match=f"^a cache needs .*{most + 1:,} bytes.*{name}.*{most:,} bytes"):
            check(most + 1, "a cache")


def test_lowering_never_raises_a_limit():
    limits = Limits(min_storage_buffer_offset_alignment=64, memory_budget=GIB)
    looser = {"max_buffer_size": 8 * GIB, "min_storage_buffer_offset_alignment": 4, "memory_budget": 2 * GIB}
    assert limits.lowered(**looser) == limits.lowered(memory_budget=None) == limits
    assert limits.alignment == 256


def test_lowering_takes_each_stricter_value():
    lowered = Limits().lowered(
        max_buffer_size=MIB,
        min_storage_buffer_offset_alignment=1024,
        max_compute_work_group_count=(2**31, 4, 8),
        memory_budget=GIB,
    )
    assert (lowered.max_buffer_size, lowered.alignment, lowered.memory_budget) == (MIB, 1024, GIB)
    assert lowered.max_compute_work_group_count == (65535, 4, 8)


def test_defaults_are_the_required_minimums_under_vulkans_names():
    assert Limits().to_vulkan() == {
        "maxBufferSize": GIB,
        "maxMemoryAllocationSize": GIB,
        "maxStorageBufferRange": 128 * MIB,
        "maxMemoryAllocationCount": 4096,
        "minStorageBufferOffsetAlignment": 256,
        "maxComputeSharedMemorySize": 16 * KIB,
        "maxComputeWorkGroupCount": [65535, 65535, 65535],
        "maxComputeWorkGroupInvocations": 128,
        "maxPushConstantsSize": 128,
        "maxPerStageDescriptorStorageBuffers": 4,
        "memoryBudget": None,
    }
    assert VULKAN_NAMES[FIELD_NAMES["maxBufferSize"]] == "maxBufferSize"
