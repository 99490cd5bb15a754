"""How long work reports its progress."""

from collections.abc import Callable

Progress = Callable[[str, float, float], None]
"""Called with a label, the amount done and the total."""
