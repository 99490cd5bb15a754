"""A conversation is read once, and going back in it gives what a cold run gives."""

import pytest

from tests.parity.comparing import parity_engine
from tests.support.bounds import assert_close
from tests.support.engines import logits_of, token_ids
from tests.support.models import tiny_model
from vkbackend.engine.prefixes import Prefixes
from vkbackend.engine.settings import Sampling

pytestmark = pytest.mark.slow

FIRST, SECOND, EDITED = token_ids(64), token_ids(64, seed=1), token_ids(32, seed=2)


@pytest.mark.parametrize("architecture", ["llama", "qwen35", "gemma3"])
def test_append_regenerate_and_edit_run_only_what_is_new(architecture):
    path, forgets = tiny_model(f"{architecture}-tiny", "Q4_K"), architecture != "llama"
    with parity_engine(path, "baseline", ubatch_size=32, ctx_size=192, ctx_checkpoints=2) as engine:
        prefixes, results = Prefixes(engine), []

        def turn(ids):
            """As a chat does it: a checkpoint before the last token, and then a reply."""
            cached = prefixes.resume(ids)
            if cached < len(ids) - 1:
                logits_of(engine, ids[cached:-1])
            prefixes.save()
            results.append((ids, logits_of(engine, ids[-1:])[0]))
            return cached

        def reply():
            return [7, *engine.generate([7], Sampling(temp=0), 4)]

        assert turn([*FIRST, 1]) == 0
        longer = [*FIRST, 1, *reply()]
        assert turn([*longer, *SECOND]) == len(longer) - 1
        reply()
        assert turn([*longer, *SECOND]) == len(longer) + 63
        assert turn([*longer, *EDITED]) == (64 if forgets else len(longer))
        engine.distrust_last_step()
        assert turn([*longer, *EDITED, 2]) == len(longer) + 31
        assert turn([*FIRST[:32], 3]) == (0 if forgets else 32)
        engine.reset()
        logits_of(engine, SECOND)
        assert turn([*SECOND[:32], 3]) == (0 if forgets else 32), "another text's checkpoint must not serve"

        for ids, logits in results:
            engine.reset()
            assert_close(logits, logits_of(engine, ids)[-1], 1e-4)
        assert engine.report()["memory"]["total"] == engine.plan.to_json()["memory"]["total"]
