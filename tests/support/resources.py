"""What this process holds, for the tests that look for leaks."""

import ctypes
import os
import sys
from pathlib import Path

from tests.support.tools import require

_HEAP_FIELDS = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"


class _HeapInfo(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in _HEAP_FIELDS.split()]


def host_memory():
    """Live allocations and shared mappings: lavapipe takes device memory from one or the other, by version.

    The process's size won't do, since malloc keeps a varying few hundred MiB of what was freed.
    """
    heap_info = getattr(ctypes.CDLL(None), "mallinfo2", None) if sys.platform == "linux" else None
    require(heap_info, "glibc 2.33 or later, to count live allocations")
    heap_info.restype = _HeapInfo
    heap = heap_info()
    total = heap.uordblks + heap.hblkhd
    for mapping in Path("/proc/self/maps").read_text().splitlines():
        addresses, permissions = mapping.split()[:2]
        if permissions.endswith("s"):
            start, end = (int(address, 16) for address in addresses.split("-"))
            total += end - start
    return total


def open_files():
    return len(os.listdir("/proc/self/fd")) if sys.platform == "linux" else 0
