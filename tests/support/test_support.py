"""A fault in these helpers would pass other tests, or skip them, without a sign."""

import numpy as np
import pytest

from tests.support.models import peer_logits_for, tiny_model
from tests.support.tools import peer_program


@pytest.mark.parametrize(("required", "outcome"), [("", pytest.skip.Exception), ("1", pytest.fail.Exception)])
def test_a_missing_tool_skips_unless_tools_are_required(monkeypatch, tmp_path, required, outcome):
    monkeypatch.setenv("VKINFER_REQUIRE_TOOLS", required)
    monkeypatch.setenv("PEER_PREFIX", str(tmp_path))
    with pytest.raises((pytest.skip.Exception, pytest.fail.Exception), match="llama-tokenize") as caught:
        peer_program("llama-tokenize")
    assert caught.type is outcome


def test_saved_logits_serve_the_same_request_without_llama_cpp_and_no_other(monkeypatch, tmp_path):
    path, ids = tiny_model("llama-tiny"), list(range(32))
    monkeypatch.setenv("VKINFER_PEER_LOGITS", str(tmp_path / "saved"))
    computed = peer_logits_for(path, ids)

    monkeypatch.setenv("PEER_PREFIX", str(tmp_path / "absent"))
    monkeypatch.setenv("VKINFER_REQUIRE_TOOLS", "1")
    moved = tmp_path / "moved.gguf"
    moved.write_bytes(path.read_bytes())
    np.testing.assert_array_equal(peer_logits_for(moved, np.array(ids)), computed)
    other_model = tiny_model("llama-tiny", seed=1)
    for request in [(other_model, ids), (path, ids[::-1]), (path, ids, "f16"), (path, ids, "f32", (2, 64))]:
        with pytest.raises(pytest.fail.Exception, match="library"):
            peer_logits_for(*request)
