"""The software driver and the validation layers that .ci/run installs."""

import json
import os
from pathlib import Path
from unittest import mock

from tests.support import VULKAN_PREFIX
from vkbackend.device.loader import instance
from vkbackend.errors import Error

_GPU_NODES = ("dri/renderD*", "nvidia[0-9]*", "dxg")


def lavapipe_manifest() -> Path | None:
    return next(VULKAN_PREFIX.glob("share/vulkan/icd.d/lvp_icd*.json"), None)


def choose_driver() -> None:
    """Without a GPU, prefer conda's lavapipe to the system's, which may lack the fast tiers."""
    chosen = os.environ.get("VK_DRIVER_FILES") or os.environ.get("VK_ICD_FILENAMES")
    has_gpu = any(any(Path("/dev").glob(pattern)) for pattern in _GPU_NODES)
    if not chosen and not has_gpu and (manifest := lavapipe_manifest()):
        os.environ["VK_DRIVER_FILES"] = str(manifest)


class Validation:
    """Puts the layers, where they are installed, on this process's instance. Child processes run without them."""

    def __init__(self, folder: Path) -> None:
        self._log, self._read = folder / "validation.log", 0
        installed = VULKAN_PREFIX / "share/vulkan/explicit_layer.d/VkLayer_khronos_validation.json"
        if not installed.is_file():
            return
        # The manifest names its library without a folder, and the prefix isn't on the search path.
        manifest = json.loads(installed.read_text())
        manifest["layer"]["library_path"] = str(VULKAN_PREFIX / "lib" / manifest["layer"]["library_path"])
        (folder / installed.name).write_text(json.dumps(manifest))
        settings = {
            "VALIDATE_SYNC": "1",
            "SYNCVAL_SHADER_ACCESSES_HEURISTIC": "1",
            "DEBUG_ACTION": "VK_DBG_LAYER_ACTION_LOG_MSG",
            "LOG_FILENAME": str(self._log),
            "REPORT_FLAGS": "error,warn",
            "ENABLE_MESSAGE_LIMIT": "0",
            "CHECK_SHADERS_CACHING": "0",
        }
        variables = {f"VK_KHRONOS_VALIDATION_{name}": value for name, value in settings.items()}
        variables |= {"VK_LAYER_PATH": str(folder), "VK_INSTANCE_LAYERS": manifest["layer"]["name"]}
        with mock.patch.dict(os.environ, variables):
            try:
                instance()
            except Error:  # the tests that need a device will say so
                return

    @property
    def active(self) -> bool:
        return self._log.exists()

    def take_messages(self) -> str:
        """What the layers have said since the last call."""
        if not self.active:
            return ""
        with self._log.open("rb") as log:
            log.seek(self._read)
            text = log.read()
        self._read += len(text)
        return text.decode(errors="replace").strip()
