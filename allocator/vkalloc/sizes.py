"""Byte counts: rounding them, and writing and reading them as text."""

import re
from fractions import Fraction

_UNITS = ("B", "KiB", "MiB", "GiB", "TiB")
_SIZE = re.compile(r"(?P<number>\d{1,20}(?:\.\d{1,20})?|\.\d{1,20})\s*(?:(?P<prefix>[KMGT])(?:I?B|I)?|B)?", re.ASCII)


def align_up(n: int, alignment: int) -> int:
    """The least multiple of `alignment` that is at least `n`."""
    return -(-n // alignment) * alignment


def format_size(n: int) -> str:
    """A size for people, to one decimal: "1.5 GiB", "64 KiB", "12 B"."""
    power = 0
    while power < len(_UNITS) - 1 and round(abs(n) / 1024**power, 1) >= 1024:
        power += 1
    number = f"{n / 1024**power:.1f}".removesuffix(".0")
    return f"{number} {_UNITS[power]}"


def parse_size(text: str) -> int:
    """Bytes from "1048576", "64KiB", "2G" or "1.5gb". Every multiple is binary, however it is spelt."""
    if match := _SIZE.fullmatch(text.strip().upper()):
        power = "KMGT".index(match["prefix"]) + 1 if match["prefix"] else 0
        size = Fraction(match["number"]) * 1024**power
        if power or size.denominator == 1:
            return int(size)
    raise ValueError(f"{text!r} is not a size; write it like 1048576, 64KiB or 2GiB")
