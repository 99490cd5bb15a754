"""Answering a conversation through the model's template."""

import time
from collections.abc import Generator, Iterable, Mapping, Sequence
from typing import Any

from vkbackend.engine.completion import Completion, check_prompt
from vkbackend.engine.engine import Engine
from vkbackend.engine.plan import Plan
from vkbackend.engine.prefixes import Prefixes, common_length
from vkbackend.engine.settings import Sampling
from vkbackend.errors import SettingError
from vkbackend.formats.progress import Progress
from vkbackend.text import Tokenizer
from vkbackend.text.chat_template import ChatTemplate, Message


class Reply(Completion):
    """A completion that runs only the tokens past what the context already holds."""

    def __init__(
        self,
        template: ChatTemplate,
        tokenizer: Tokenizer,
        plan: Plan,
        messages: object,
        sampling: Sampling,
        stop: Iterable[str] = (),
    ) -> None:
        checked = check_messages(messages)
        super().__init__(tokenizer, template.encode(checked), sampling, stop)
        check_prompt(self.ids, plan, "the conversation")
        # Some templates open a reply in a way that they drop from its history, so the next turn parts from here.
        self._lasting = len(self.ids) - 1
        if plan.steps.checkpoints:
            self._lasting = min(self._lasting, common_length(self.ids, template.encode(checked, reply=False)))

    def after(
        self, prefixes: Prefixes, engine: Engine, max_tokens: int | None, progress: Progress | None = None
    ) -> Generator[str, None, None]:
        started = time.perf_counter()
        try:
            self.cached = prefixes.resume(self.ids)
            if engine.plan.steps.checkpoints and self.cached < self._lasting:
                engine.feed(self.ids[self.cached : self._lasting], progress)
                prefixes.save()
            yield from self._continue(engine, max_tokens, progress, started)
        except (Exception, KeyboardInterrupt):
            engine.distrust_last_step()
            raise


def check_messages(messages: object) -> list[Message]:
    """Each as a dict, with a list of text parts joined into one string."""
    if isinstance(messages, str | bytes) or not isinstance(messages, Sequence) or not messages:
        raise SettingError('the messages must be a list that is not empty; give [{"role": "user", "content": TEXT}]')
    checked: list[Message] = []
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise SettingError(f'messages[{index}] has no role; give {{"role": "user", "content": TEXT}}')
        content: Any = message.get("content")
        if isinstance(content, list) and all(
            isinstance(part, Mapping) and part.get("type") == "text" for part in content
        ):
            texts = [part.get("text") for part in content]
            content = "".join(texts) if all(isinstance(text, str) for text in texts) else content
        if not isinstance(content, str):
            raise SettingError(f"messages[{index}].content is not text; give a str, or a list of parts of type text")
        checked.append({**message, "content": content})
    return checked
