"""A made-up runtime fails each call in turn, under the public API. It runs nothing, so larger jobs stay quick."""

from collections import Counter

import pytest

import vkbackend
from tests.support.models import tiny_model
from tests.support.paper import PaperRuntime
from tests.support.variants import real_device
from vkbackend.errors import DeviceLost, OutOfDeviceMemory

pytestmark = pytest.mark.own_device

TEMPLATE = "tokenizer.chat_template=str:{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"


def converse():
    """A recurrent model, in several blocks, whose last turn goes back to a checkpoint."""
    settings = {"ctx_size": 64, "ubatch_size": 8, "ctx_checkpoints": 1, "block_size": "2MiB", "kernels": "baseline"}
    with vkbackend.load(
        tiny_model("qwen35-tiny"), override_kv=TEMPLATE, device=real_device().index, **settings
    ) as model:
        for last in ("b", "c"):
            messages = [{"role": "user", "content": text} for text in ("a" * 9, last)]
            assert "".join(model.chat(messages, max_tokens=2, temp=0))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "kind"), [("allocate", OutOfDeviceMemory), ("record", OutOfDeviceMemory), ("submit", DeviceLost)]
)
def test_a_failure_at_each_call_is_our_error_and_leaks_nothing(method, kind, monkeypatch):
    opened, calls, working = set(), Counter(), getattr(PaperRuntime, method)

    class Failing(PaperRuntime):
        def __init__(self, *_):
            super().__init__()
            opened.add(self)

        def close(self):
            super().close()  # which requires every block and recording to be gone
            opened.remove(self)

    def failing(self, *arguments, **options):
        calls[first_failure] += 1
        if first_failure and calls[first_failure] >= first_failure:
            raise kind("the driver failed; try again")
        return working(self, *arguments, **options)

    monkeypatch.setattr(Failing, method, failing)
    monkeypatch.setattr("vkbackend.device.device.VulkanRuntime", Failing)
    first_failure = None
    converse()
    assert calls[None] > 4
    for first_failure in range(1, calls[None] + 1):
        with pytest.raises(kind, match="try again"):
            converse()
        assert not opened, first_failure
    first_failure = None
    converse()
