"""Parity is worth only the faults that it notices. Each test here makes one, and requires the logits to show it."""

from importlib import import_module

import numpy as np
import pytest

from tests.parity.comparing import BASELINE, DECODED, FAST, parity_engine, row_errors
from tests.reference import model as reference
from tests.reference import ops
from tests.support.engines import logits_in_steps, token_ids
from tests.support.models import peer_logits_for, tiny_model
from tests.support.rewriting import f32_copy, floats_of, write_floats
from tests.support.variants import skip_on_software
from vkbackend.models import ARCHITECTURES
from vkbackend.models.layers import blocks, rope

pytestmark = pytest.mark.slow

IDS = token_ids(4 * 32 + 21 + DECODED)
# Far enough past the loosest bound that no tier's rounding could hide the fault.
LOUD = 3 * FAST
ON_SOFTWARE = ("llama", "qwen35", "qwen3moe", "gemma4")


@pytest.fixture
def assert_loud(request):
    """Also puts the error into pytest's --junitxml report."""

    def check(error):
        request.node.user_properties.append(("fault", float(error)))
        assert LOUD < error < np.inf

    return check


def peer_of(path):
    return peer_logits_for(f32_copy(path), IDS)


def errors_of(path, peer, **settings):
    with parity_engine(path, "baseline", ubatch_size=32, ctx_size=len(IDS) + 8, **settings) as engine:
        return row_errors(logits_in_steps(engine, IDS, DECODED), peer)


@pytest.mark.parametrize("pace", [0, 1 + 1 / len(IDS)], ids=["no-rope", "one-position-over-the-text"])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_rope_at_a_wrong_pace(name, pace, monkeypatch, assert_loud):
    if name not in ON_SOFTWARE:
        skip_on_software()
    path, turns = tiny_model(f"{name}-tiny", "Q4_K"), rope.fixed_point_turns
    monkeypatch.setattr(rope, "fixed_point_turns", lambda radians: turns(pace * radians))
    assert_loud(errors_of(path, peer_of(path)).max())


@pytest.mark.parametrize("name", [name for name in ARCHITECTURES if name != "deepseek2"])
def test_the_oldest_keys_dropped(name, monkeypatch, assert_loud):
    """Layers that should see the whole text get a window. Rows within it are still right."""
    if name not in ON_SOFTWARE:
        skip_on_software()
    path, window, build = tiny_model(f"{name}-tiny", "Q4_K"), 128, blocks.SelfAttention.__init__

    def with_a_window(self, store, index, style, *rest):
        build(self, store, index, style._replace(sliding=style.sliding or window), *rest)

    monkeypatch.setattr(blocks.SelfAttention, "__init__", with_a_window)
    errors = errors_of(path, peer_of(path))
    assert errors[:window].max() < BASELINE
    assert_loud(errors[window:].max())


@pytest.mark.parametrize("name", ["qwen3moe", "qwen35moe"])
def test_a_row_sent_to_one_wrong_expert(name, tmp_path, assert_loud):
    """An expert of the last layer holds its neighbour's weights, and a row's other experts stay right.

    No layer follows, so each row's error is its own. Even the least of them must fail on every tier.
    """
    source = tiny_model(f"{name}-tiny", "Q4_K")
    tensors, peer = floats_of(source), peer_of(source)
    for key in [key for key in tensors if "_exps" in key][-3:]:
        tensors[key][0] = tensors[key][1]
    path = write_floats(source, tmp_path / "wrong.gguf", tensors)
    routed = row_errors(peer_logits_for(path, IDS), peer) > 0
    if name not in ON_SOFTWARE:
        skip_on_software()
    errors = errors_of(path, peer)
    assert errors[~routed].max() < BASELINE and errors[routed].min() > FAST
    assert_loud(np.median(errors[routed]))


def test_gemma3_27b_with_the_attention_scale_of_the_smaller_ones(monkeypatch, assert_loud):
    """The scales differ by 12% here, and by 15% in the real model."""
    path = tiny_model("gemma3-27b-tiny", "Q8_0")
    monkeypatch.setattr(import_module("vkbackend.models.gemma3"), "_BLOCKS_OF_THE_27B", None)
    assert_loud(errors_of(path, peer_of(path)).max())


@pytest.mark.parametrize(
    ("name", "suffix", "neutral"),
    [
        ("gpt-oss", "attn_sinks.weight", -1e4),
        ("gpt-oss", "ffn_gate_inp.bias", 0),
        ("gpt-oss", "ffn_gate_exps.bias", 0),
        ("gpt-oss", "ffn_up_exps.bias", 0),
        ("gpt-oss", "ffn_down_exps.bias", 0),
        ("gpt-oss", "attn_output.bias", 0),
        ("deepseek2", "exp_probs_b.bias", 0),
        ("deepseek2", "ffn_down_shexp.weight", 0),
        ("gemma4moe", "ffn_down_exps.scale", 1),
        ("gemma4moe", "ffn_down_exps.weight", 0),
        ("gemma4moe", "ffn_down.weight", 0),
    ],
)
def test_a_tensor_without_its_effect(name, suffix, neutral, tmp_path, assert_loud):
    """llama.cpp reads both files, so this shows what the fixture notices with no kernel of ours."""
    source = tiny_model(f"{name}-tiny", "Q4_K")
    tensors = {
        key: 0 * values + neutral if key.endswith(suffix) else values for key, values in floats_of(source).items()
    }
    without = peer_logits_for(write_floats(source, tmp_path / "without.gguf", tensors), IDS)
    assert_loud(row_errors(without, peer_of(source)).max())


@pytest.mark.parametrize(
    "override",
    [
        "mistral3.attention.temperature_scale=float:0",
        "mistral3.rope.scaling.yarn_log_multiplier=float:0",
        "mistral3.rope.scaling.yarn_beta_fast=float:32",
        "deepseek2.expert_weights_scale=float:1",
        "gpt-oss.attention.sliding_window=int:23",
    ],
)
def test_a_key_without_its_effect(override, assert_loud):
    path = tiny_model(f"{override.partition('.')[0]}-tiny", "Q4_K")
    assert_loud(errors_of(path, peer_of(path), override_kv=override).max())


def test_qwen3next_with_the_head_order_of_qwen35(monkeypatch, assert_loud):
    path, qwen35 = tiny_model("qwen3next-tiny", "Q4_K"), import_module("vkbackend.models.qwen35")
    build = qwen35.DeltaNet
    monkeypatch.setattr(qwen35, "DeltaNet", lambda *given, **named: build(*given, **named | {"grouped": False}))
    assert_loud(errors_of(path, peer_of(path)).max())


def shift_a_position(monkeypatch, place):
    rotate = ops.rope
    monkeypatch.setattr(ops, "rope", lambda x, at, *rest: rotate(x, np.add(at, np.equal(at, place)), *rest))


def read_a_key_from_the_next_place(monkeypatch, place):
    attend = ops.attention

    def misread(q, k, *rest):
        places = np.arange(len(k))
        return attend(q, k[places + (places == place)], *rest)

    monkeypatch.setattr(ops, "attention", misread)


def drop_a_key_from_the_last_batches(monkeypatch, place):
    attend, first = ops.attention, 64

    def forgetful(q, k, v, _, scale):
        late = attend(q[first:], np.delete(k, place, 0), np.delete(v, place, 0), first - 1, scale)
        return np.concatenate([attend(q[:first], k, v, 0, scale), late])

    monkeypatch.setattr(ops, "attention", forgetful)


@pytest.mark.parametrize("fault", [shift_a_position, read_a_key_from_the_next_place, drop_a_key_from_the_last_batches])
@pytest.mark.parametrize(
    ("mix", "seed"), [("Q4_K", 0), *(pytest.param(*case, marks=pytest.mark.slow) for case in [("F16", 1), ("Q8_0", 2)])]
)
@pytest.mark.parametrize("name", ["llama", "qwen35"])
def test_one_wrong_place_in_the_cache(name, mix, seed, fault, monkeypatch, assert_loud):
    """No file can hold so small a fault, so the float64 model makes it."""
    path = tiny_model(f"{name}-tiny", mix, seed)
    peer = peer_of(path)
    fault(monkeypatch, 31)
    errors = row_errors(reference.logits(path, IDS), peer)
    assert errors[:31].max() < BASELINE
    assert_loud(errors.max())
