"""What `--plot` needs. matplotlib is optional and slow to import, so it is imported only to draw."""

from __future__ import annotations

from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from vkbackend.errors import Error, SettingError
from vkbackend.messages import printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FORMATS = ("png", "svg", "pdf")


def plot_format(path: str) -> str:
    """The image format that a path asks for. Call it before the work whose results are to be drawn."""
    suffix = Path(path).suffix.lower().removeprefix(".")
    if suffix not in _FORMATS:
        raise SettingError(f"--plot {printable(path, 1000)} is no known kind of image; end it in .png, .svg or .pdf")
    if find_spec("matplotlib") is None:
        raise Error("--plot needs matplotlib, which is not installed; run `pip install matplotlib`")
    return suffix


def new_figure(width_inches: float, height_inches: float) -> Figure:
    """A figure that needs no display."""
    from matplotlib.figure import Figure

    return Figure((width_inches, height_inches), layout="constrained")
