"""Tiny checkpoints in the Hugging Face layout, and their logits by that layout's own conventions."""

import json

import numpy as np
import safetensors.numpy

from tests.text.vocabularies import train_sentencepiece

CONFIG = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 80,  # no whole number of quantization blocks
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "vocab_size": 910,  # more than the tokenizer has
    "rms_norm_eps": 1e-5,
    "rope_theta": 5000.0,
    "max_position_embeddings": 512,
}


def random_weights(config):
    width, ffn, vocab = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    q, kv = (config[key] * config["head_dim"] for key in ("num_attention_heads", "num_key_value_heads"))
    layer = {"input_layernorm": (width,), "post_attention_layernorm": (width,)}
    layer |= {f"self_attn.{n}_proj": s for n, s in {"q": (q, width), "k": (kv, width), "v": (kv, width)}.items()}
    layer |= {"self_attn.o_proj": (width, q), "mlp.down_proj": (width, ffn)}
    layer |= {"mlp.gate_proj": (ffn, width), "mlp.up_proj": (ffn, width)}
    shapes = {"model.embed_tokens": (vocab, width), "model.norm": (width,)}
    shapes |= {f"model.layers.{i}.{n}": s for i in range(config["num_hidden_layers"]) for n, s in layer.items()}
    if not config.get("tie_word_embeddings"):
        shapes["lm_head"] = (vocab, width)
    rng = np.random.default_rng(0)
    return {
        f"{name}.weight": np.float32(rng.normal(0, s[1] ** -0.5, s) if len(s) == 2 else rng.uniform(0.7, 1.3, s))
        for name, s in shapes.items()
    }


def write_checkpoint(folder, config=CONFIG, weights=None, shards=1):
    folder.mkdir(parents=True, exist_ok=True)
    weights = weights or random_weights(config)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.model").write_bytes(train_sentencepiece())
    files = [f"model-{i}.safetensors" for i in range(shards)] if shards > 1 else ["model.safetensors"]
    weight_map = {name: files[i % shards] for i, name in enumerate(weights)}
    for file in files:
        safetensors.numpy.save_file({n: w for n, w in weights.items() if weight_map[n] == file}, folder / file)
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return folder


def _frequencies(config):
    size, scaling = config["head_dim"], config.get("rope_scaling")
    plain = config["rope_theta"] ** -(np.arange(0, size, 2) / size)
    if not scaling:
        return plain
    slowed = plain / scaling["factor"]
    if scaling["rope_type"] == "linear":
        return slowed
    low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
    original, wavelength = scaling["original_max_position_embeddings"], 2 * np.pi / plain
    smooth = (original / wavelength - low) / (high - low)
    blended = (1 - smooth) * slowed + smooth * plain
    return np.select([wavelength < original / high, wavelength > original / low], [plain, slowed], blended)


def source_logits(config, weights, ids):
    """float64, with each head's halves rotated against each other, as the unconverted weights expect."""
    weights = {name.removesuffix(".weight"): np.float64(value) for name, value in weights.items()}
    count, size = len(ids), config["head_dim"]
    turn = np.exp(1j * np.arange(count)[:, None, None] * _frequencies(config))

    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + config["rms_norm_eps"]) * weights[name]

    def rotate(x):
        turned = (x[..., : size // 2] + 1j * x[..., size // 2 :]) * turn
        return np.concatenate([turned.real, turned.imag], -1)

    x = weights["model.embed_tokens"][ids]
    for layer in (f"model.layers.{i}" for i in range(config["num_hidden_layers"])):
        h = norm(x, f"{layer}.input_layernorm")
        q, k, v = ((h @ weights[f"{layer}.self_attn.{n}_proj"].T).reshape(count, -1, size) for n in "qkv")
        k, v = (np.repeat(part, q.shape[1] // v.shape[1], axis=1) for part in (k, v))
        shares = np.tril(np.exp(np.einsum("thd,shd->hts", rotate(q), rotate(k)) / size**0.5))
        mixed = np.einsum("hts,shd->thd", shares / shares.sum(-1, keepdims=True), v)
        x = x + mixed.reshape(count, -1) @ weights[f"{layer}.self_attn.o_proj"].T
        h = norm(x, f"{layer}.post_attention_layernorm")
        gate, up = (h @ weights[f"{layer}.mlp.{n}_proj"].T for n in ("gate", "up"))
        x = x + (gate / (1 + np.exp(-gate)) * up) @ weights[f"{layer}.mlp.down_proj"].T
    return norm(x, "model.norm") @ weights.get("lm_head", weights["model.embed_tokens"]).T
