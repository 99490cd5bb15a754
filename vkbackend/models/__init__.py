"""One short file for each architecture, built from shared layers."""

from collections.abc import Callable

from vkbackend.models.decoder import Decoder
from vkbackend.models.inventory import Inventory
from vkbackend.models.llama import llama
from vkbackend.models.qwen35 import qwen35

ARCHITECTURES: dict[str, Callable[[Inventory], Decoder]] = {"llama": llama, "qwen35": qwen35}
