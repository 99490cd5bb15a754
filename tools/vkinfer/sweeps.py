"""llama-bench's lists of values: `1,2`, a repeated flag, and the ranges `1-4`, `0-64+16` and `1-64*2`."""

import re
from collections.abc import Iterable, Iterator

from vkbackend.errors import SettingError
from vkbackend.messages import printable

_RANGE = re.compile(r"(\d{1,10})-(\d{1,10})(?:([+*])(\d{1,10}))?", re.ASCII)
_MOST_VALUES = 1000


def sweep(flag: str, texts: Iterable[str]) -> list[str]:
    """Each value once, in the order given."""
    items = (item.strip() for text in texts for item in text.split(","))
    return list(dict.fromkeys(value for item in items for value in _expand(flag, item)))


def _expand(flag: str, item: str) -> Iterator[str]:
    match = _RANGE.fullmatch(item)
    if not match:
        yield item
        return
    value, last, step = int(match[1]), int(match[2]), int(match[4] or 1)
    for _ in range(_MOST_VALUES):
        following = value * step if match[3] == "*" else value + step
        if value > last or following <= value:
            raise SettingError(f"{flag} {printable(item)} doesn't rise; write a range as 1-4, 0-64+16 or 1-64*2")
        yield str(value)
        if following > last:
            return
        value = following
    raise SettingError(f"{flag} {printable(item)} has over {_MOST_VALUES:,} values; give it a step, as in 0-8192+1024")
