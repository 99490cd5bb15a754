"""Place byte ranges within a Vulkan device's limits. Integers only: nothing here touches a device."""

from vkalloc.lifetimes import Layout, Lifetime, plan_lifetimes
from vkalloc.limits import FIELD_NAMES, VULKAN_NAMES, LimitError, Limits
from vkalloc.rows import split_rows
from vkalloc.sizes import align_up, format_size, parse_size
from vkalloc.suballocator import Range, Suballocator

__all__ = [
    "FIELD_NAMES",
    "VULKAN_NAMES",
    "Layout",
    "Lifetime",
    "LimitError",
    "Limits",
    "Range",
    "Suballocator",
    "align_up",
    "format_size",
    "parse_size",
    "plan_lifetimes",
    "split_rows",
]
