from math import prod

import gguf
import numpy as np
import pytest

import shape_model
from tests.support.models import tiny_model
from tests.support.rewriting import floats_of


def types_in(path):
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}


@pytest.mark.parametrize(
    ("shape", "billions"), [("llama-1b", 1.24), ("llama-3b", 3.21), ("llama-8b", 8.03), ("qwen3-4b", 4.02)]
)
def test_shapes_have_the_published_number_of_weights(shape, billions):
    weights = sum(prod(size) for _, size in shape_model.tensors(shape_model.SHAPES[shape]))
    assert round(weights / 1e9, 2) == billions


def test_mixed_gives_each_matrix_of_a_layer_its_own_type():
    types = types_in(tiny_model("llama-tiny", "MIXED", tied=1, rope_freqs=1))
    layers = [[kind for name, kind in types.items() if f"blk.{n}." in name and "norm" not in name] for n in (0, 1)]
    assert [len(set(layer)) for layer in layers] == [7, 7]
    assert {*layers[0], *layers[1]} == {"F16", "BF16", "Q4_0", "Q5_0", "Q8_0", "Q4_K", "Q5_K", "Q6_K"}


def test_exceptions_change_only_the_matrices_that_they_name():
    types = types_in(tiny_model("llama-tiny", "F16,ffn_up=Q4_K,output=Q6_K", layers=1))
    quantized = {name: kind for name, kind in types.items() if kind.startswith("Q")}
    assert quantized == {"blk.0.ffn_up.weight": "Q4_K", "output.weight": "Q6_K"}


@pytest.mark.parametrize(("mix", "culprit"), [("Q9", "Q9"), ("F16,ffn_up=Q9", "Q9"), ("F16,up=Q8_0", "up")])
def test_a_wrong_mix_is_refused_before_the_file_is_touched(tmp_path, mix, culprit):
    with pytest.raises(ValueError, match=f"'{culprit}'"):
        shape_model.write(shape_model.SHAPES["llama-tiny"], tmp_path / "model.gguf", mix)
    assert not any(tmp_path.iterdir())


def test_header_only_is_the_whole_file_up_to_its_weights():
    whole, header = tiny_model("llama-tiny"), tiny_model("llama-tiny", header_only=True).read_bytes()
    assert whole.read_bytes().startswith(header)
    assert 0 <= gguf.GGUFReader(whole).data_offset - len(header) < gguf.GGUF_DEFAULT_ALIGNMENT


@pytest.mark.parametrize("name", ["Q2_K", "Q4_K", "Q5_K"])
def test_a_fixtures_sub_blocks_share_no_offset(name):
    """Sixteen independent values have a mean of a quarter of their deviation."""
    kind = gguf.GGMLQuantizationType[name]
    values = gguf.dequantize(shape_model.block_pool(kind, 1.0, 0, centred=True)[:256], kind)
    assert values.reshape(-1, 16).mean(axis=1).std() < 0.3 * values.std()


@pytest.mark.parametrize("seed", range(3))
def test_no_token_of_a_fixture_is_near_a_tie_between_experts(seed):
    """Rounding to f16 moves a router's logits by under a thousandth of their deviation."""
    tensors = floats_of(tiny_model("qwen3moe-tiny", "Q4_K", seed))
    router = tensors["blk.1.ffn_gate_inp.weight"] * tensors["blk.1.ffn_norm.weight"]
    for name in ("blk.0.attn_output.weight", "blk.0.ffn_down_exps.weight", "blk.1.attn_output.weight"):
        assert not (router @ tensors[name]).any()
    logits = np.sort(tensors["token_embd.weight"] @ router.T)
    assert ((logits[:, -3] - logits[:, -4]) / logits.std(axis=1)).min() > 2e-3
