"""A model's own chat template, run in a sandbox: it comes with the file, so it is a stranger's program."""

import json
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime
from types import FrameType
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from vkbackend.errors import Error
from vkbackend.messages import printable
from vkbackend.text.tokenizer import Tokenizer

Message = Mapping[str, Any]

_SECONDS, _SECONDS_FOR_EACH_MESSAGE = 2.0, 0.01
_LONGEST_REPEAT = 1 << 16
_WAY_OUT = "`vkinfer run` needs no template, and --override-kv tokenizer.chat_template=str:... replaces it"
# Unicode sets these aside for a program's own use.
_GUARDS = [chr(code) for code in range(0xFDD0, 0xFDF0)]


class ChatTemplate:
    def __init__(self, metadata: Mapping[str, Any], tokenizer: Tokenizer) -> None:
        source = metadata.get("tokenizer.chat_template")
        if not isinstance(source, str) or not source.strip():
            raise Error(f"the model has no chat template; {_WAY_OUT}")
        self._tokenizer = tokenizer
        environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationBlock])
        environment.filters["tojson"] = _to_json
        environment.globals |= {
            "raise_exception": _refuse,
            "strftime_now": lambda pattern: datetime.now().strftime(pattern),
            "bos_token": tokenizer.name_of(tokenizer.bos),
            "eos_token": tokenizer.name_of(tokenizer.eos),
        }
        with _contained(_SECONDS):
            self._template = environment.from_string(source)

    def encode(self, messages: Sequence[Message], *, reply: bool = True) -> list[int]:
        """With `reply`, the ids end where the assistant's answer begins. Control tokens come only from the template."""
        everything = repr(messages)
        guard = next((guard for guard in _GUARDS if repr(guard)[1:-1] not in everything), None)
        if guard is None:
            raise Error("the messages hold every Unicode noncharacter from U+FDD0 to U+FDEF; leave one out")
        guarded = _each_string(messages, lambda text: self._tokenizer.guard_controls(text, guard))
        with _contained(_SECONDS + _SECONDS_FOR_EACH_MESSAGE * len(messages)):
            text = self._template.render(messages=guarded, add_generation_prompt=reply)
        ids, bos = self._tokenizer.encode(text, add_special=False, guard=guard), self._tokenizer.bos
        return [bos, *ids] if self._tokenizer.add_bos and bos is not None and ids[:1] != [bos] else ids


class _Sandbox(ImmutableSandboxedEnvironment):
    """Two operators can take any time or memory in a single step, which no deadline would catch."""

    intercepted_binops = frozenset(("*", "**"))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        size: float = 1
        for operand in (left, right):
            size *= abs(operand) if isinstance(operand, int | float) else len(operand)
        if size > _LONGEST_REPEAT and (operator == "**" or isinstance(left, Sequence) or isinstance(right, Sequence)):
            raise OverflowError(f"the result of {operator} is too large")
        return super().call_binop(context, operator, left, right)


class _GenerationBlock(Extension):
    """Training templates mark the assistant's text with this block. It changes nothing in the output."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Refusal(TemplateError):
    """The template's own verdict on the messages."""


def _refuse(reason: object) -> NoReturn:
    raise _Refusal(str(reason))


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, and no model was trained on that."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _each_string(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {_each_string(key, change): _each_string(item, change) for key, item in value.items()}
    return [_each_string(item, change) for item in value] if isinstance(value, list | tuple) else value


@contextmanager
def _contained(seconds: float) -> Iterator[None]:
    """Stops a template that runs too long, and turns whatever it raises into one line."""
    deadline, previous = time.monotonic() + seconds, sys.gettrace()

    def watch(frame: FrameType, event: str, argument: object) -> Any:
        if frame.f_code.co_filename != "<template>":
            return None
        if time.monotonic() > deadline:
            raise TimeoutError(f"it ran for over {seconds:.0f} s")
        return watch

    sys.settrace(watch)
    try:
        yield
    except _Refusal as refusal:
        raise Error(f"the model's chat template refuses these messages ({printable(refusal)}); change them") from None
    except Exception as error:
        raise Error(
            f"the model's chat template fails ({printable(error) or type(error).__name__}); {_WAY_OUT}"
        ) from None
    finally:
        sys.settrace(previous)
