"""`vkinfer`, which answers each byte of its input with the bytes that it has allocated and not freed.

The resident size can't tell that: it includes the heap's free memory, of which a compiled kernel leaves 100 MiB.
"""

import ctypes
import gc
import os
import sys
import threading

from vkinfer.main import main

_COUNTS = ("arena", "ordblks", "smblks", "hblks", "hblkhd", "usmblks", "fsmblks", "uordblks", "fordblks", "keepcost")


class _MallInfo2(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_size_t) for name in _COUNTS)


def _answer():
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = _MallInfo2
    # A daemon thread that holds the lock of sys.stdin would abort the interpreter's exit.
    while os.read(0, 1):
        gc.collect()
        heap = mallinfo2()
        os.write(1, b"%d\n" % (heap.uordblks + heap.hblkhd))


if __name__ == "__main__":
    threading.Thread(target=_answer, daemon=True).start()
    sys.exit(main())
