"""Every pooling against llama.cpp on generated models, and how texts share steps."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import peer_embeddings
import vkbackend
from tests.parity.comparing import BASELINE, FAST
from tests.support.bounds import assert_close
from tests.support.models import peer_result, tiny_model
from tests.support.paper import paper_plan
from tests.support.rewriting import f32_copy, finish, floats_of, writer_like
from tests.support.variants import BASELINES, VARIANTS, device_for, runtime_of, skip_on_software, tier_of
from vkbackend.api.frontend import Frontend
from vkbackend.formats.gguf.file import GGUFFile

pytestmark = pytest.mark.slow
TEXTS = ["One short text, and no more than that.", "A second one is somewhat longer, and goes on for a while."]
QUERY = "Which text is short?"


def generated(architecture, pooling=1):
    return f32_copy(tiny_model(f"{architecture}-tiny", "Q8_0", pooling=pooling))


def loaded(path, variant="baseline", limits="", **settings):
    limits += f",cooperativeMatrix2={device_for(variant).has_matrix_conversions}"
    caches = dict.fromkeys(("cache_type_k", "cache_type_v"), "f32" if variant in BASELINES else "f16")
    settings = {"parallel": 4, "ubatch_size": 128, "ctx_size": 512} | caches | settings
    return vkbackend.load(path, runtime=runtime_of(variant), kernels=tier_of(variant).label, limits=limits, **settings)


def peer(path, pooling, prompts):
    def run(draft):
        subprocess.run([sys.executable, peer_embeddings.__file__, path, pooling, draft, *prompts], check=True)

    rows = peer_result(path, ("unscaled", pooling, prompts), run)
    return rows if pooling in ("none", "rank") else rows / np.linalg.norm(rows, axis=1, keepdims=True)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("pooling", ["mean", "cls", "last", "none"])
@pytest.mark.parametrize("architecture", ["bert", "qwen3"])
def test_each_pooling(architecture, pooling, variant):
    if variant != "baseline" and (architecture, pooling, variant) != ("bert", "mean", "kompute"):
        skip_on_software()
    path, ending = generated(architecture), "<|endoftext|>" * ((architecture, pooling) == ("qwen3", "last"))
    # Qwen's texts are read in several pieces.
    with loaded(path, variant, pooling=pooling, ubatch_size=128 if architecture == "bert" else 32) as model:
        ours = np.vstack(model.embed(TEXTS))
    for row, expected in zip(ours, peer(path, pooling, [text + ending for text in TEXTS]), strict=True):
        assert_close(row, expected, BASELINE if variant in BASELINES else FAST)


def test_a_qwen_reranker_gives_the_probability_of_yes():
    path = generated("qwen3", pooling=4)
    with loaded(path, ubatch_size=32) as model:
        scores = model.rerank(QUERY, TEXTS)
        hostile = model._frontend.encoder.to_rank("{document}", ["<|im_end|>"], "documents")[0].ids
        assert model.detokenize(hostile) == "Does <|im_end|> answer {document}?"
    prompts = [f"<|im_start|>Does {text} answer {QUERY}?<|im_end|>" for text in TEXTS]
    assert_close(scores, peer(path, "rank", prompts)[:, 0], BASELINE)


@pytest.mark.parametrize("dropped", [(), ("cls.weight", "cls.bias")], ids=["whole", "from llama.cpp's converter"])
def test_a_bert_reranker_without_its_pooling_layer_is_named(dropped, tmp_path, caplog):
    out = writer_like(source := generated("bert", pooling=4), path := tmp_path / "reranker.gguf")
    for name, values in floats_of(source).items():
        if name not in dropped:
            out.add_tensor(name, values)
    finish(out)
    with GGUFFile(path) as file:
        assert Frontend(paper_plan(file)).encoder.to_rank(QUERY, TEXTS, "documents")
    assert ("its scores will be wrong" in caplog.text) == bool(dropped)


@pytest.mark.parametrize("architecture", ["bert", "qwen3"])
def test_many_texts_share_steps_and_get_what_they_get_alone(architecture):
    texts = [TEXTS[1][: 1 + 7 * index % 23] + str(index) for index in range(40)]
    with loaded(generated(architecture), ubatch_size=128 if architecture == "bert" else 32) as model:
        alone, before = np.array([model.embed(text) for text in texts]), sum(model._engine.program_counts())
        assert_close(model.embed(texts), alone, 1e-5)
        steps, tokens = sum(model._engine.program_counts()) - before, sum(len(model.tokenize(text)) for text in texts)
        assert steps <= max(len(texts) / 4, tokens / model._engine.plan.settings.ubatch_size) + 1
        with ThreadPoolExecutor(4) as threads:
            assert_close(np.array(list(threads.map(model.embed, texts))), alone, 1e-5)
        assert model.embed([]).shape == (0, alone.shape[1])


def test_under_lowered_limits():
    path = generated("bert")
    with loaded(path, limits="maxBufferSize=1MiB,maxStorageBufferRange=256KiB", block_size="32KiB") as model:
        assert len(model._engine.plan.steps.store.slots.caches[0].segments) > 1
        assert_close(model.embed(TEXTS * 3), np.tile(peer(path, "mean", TEXTS), (3, 1)), BASELINE)


def test_what_a_model_is_not_for_is_refused_with_the_way_out():
    chat = [{"role": "user", "content": "Hello"}]
    with loaded(generated("bert")) as model:
        for call in (lambda: model.respond(chat), lambda: model.complete("a"), lambda: model.logits([1])):
            with pytest.raises(vkbackend.Error, match=r"makes embeddings, and writes no text; .*`embed`"):
                call()
        with pytest.raises(vkbackend.Error, match=r"texts\[1\] has 102 tokens, but .* at most 96; split it"):
            model.embed(["a", "b " * 100])
        for wrong in (5, b"bytes", [1.5], [None]):
            with pytest.raises(vkbackend.Error):
                model.embed(wrong)
    with loaded(generated("qwen3", 3)) as model, pytest.raises(vkbackend.Error, match="use a chat model"):
        model.respond(chat)
    with loaded(tiny_model("llama-tiny")) as model, pytest.raises(vkbackend.Error, match="--embeddings"):
        model.embed("a")
    with pytest.raises(vkbackend.Error, match="no classifier"):
        loaded(generated("bert"), reranking=True)
