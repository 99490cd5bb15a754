"""argparse, made to read a command line as llama.cpp does and to fail in one line."""

import argparse
import os
from collections.abc import Iterable, Iterator, Sequence
from difflib import get_close_matches
from typing import NoReturn

from vkbackend.errors import SettingError
from vkbackend.messages import printable
from vkinfer.output import emit

_PATHS = ("FILE", "SRC", "OUT.gguf")


def suggestion(word: str, names: Iterable[str], otherwise: str) -> str:
    """The way out of a misspelt name."""
    names = list(names)
    nearest = get_close_matches(word, names, 1, 0.7)
    return f"did you mean {nearest[0]}?" if nearest else f"{otherwise} {', '.join(names)}"


def _path(text: str) -> str:
    return text if os.path.exists(text) else os.path.expanduser(text)


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, summary: str) -> None:
        super().__init__(f"vkinfer {command}", description=summary[0].upper() + summary[1:] + ".", allow_abbrev=False)
        self.add_argument("-v", "--verbose", action="store_true", help="say what is chosen, and why")

    def parse(self, arguments: Sequence[str]) -> argparse.Namespace:
        if not any(action.option_strings == [] for action in self._actions):
            self.usage = "%(prog)s [flags]"
        for action in self._actions:
            if action.choices:
                action.type = action.type or str.lower
            elif action.metavar in _PATHS:  # no Windows shell expands ~, and no shell does after --flag=
                action.type = action.type or _path
        return self.parse_args(list(self._exact(list(arguments))))

    def print_help(self, file: object = None) -> None:
        emit(self.format_help(), end="")

    def error(self, message: str) -> NoReturn:
        raise SettingError(f"{printable(message, 300)}; see `{self.prog} --help`")

    def _exact(self, arguments: list[str]) -> Iterator[str]:
        """Left alone, argparse reads an unknown `-sm` as `-s m`, and takes a value such as `-1e-3` for a flag."""
        flags = self._option_string_actions
        while arguments:
            word = arguments.pop(0)
            if word == "--":
                yield from (word, *arguments)
                return
            if not word.startswith("-") or word == "-":
                yield word
                continue
            flag, equals, value = word.partition("=")
            flag = flag.replace("_", "-")
            if flag not in flags:
                nearest = get_close_matches(flag, flags, 1, 0.8) if flag.startswith("--") else []
                way_out = f"did you mean {nearest[0]}?" if nearest else f"see `{self.prog} --help`"
                raise SettingError(f"`{self.prog}` has no flag {printable(flag, 60)}; {way_out}")
            takes_next = not equals and flags[flag].nargs is None and arguments and arguments[0] not in flags
            if takes_next:
                equals, value = "=", arguments.pop(0)
            if value == "--":  # argparse drops it, even as a value
                self.error(f"{flag} needs a value")
            yield from (flag, "") if equals and not value else (flag + equals + value,)
