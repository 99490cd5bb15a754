"""What tests share."""

import ctypes
import os
from pathlib import Path

VULKAN_PREFIX = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "vkinfer-vulkan")
"""Where .ci/run installs lavapipe and the validation layers."""

# The layers need their own, newer C++ library, which can't be loaded once NumPy has brought in the system's.
if (_library := VULKAN_PREFIX / "lib" / "libstdc++.so.6").is_file():
    ctypes.CDLL(str(_library))
