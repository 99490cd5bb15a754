"""Rounding activations to 8 bits changes a trained model's predictions only a little."""

from dataclasses import replace

import numpy as np
import pytest

from tests.cli.running import PROSE
from tests.support.engines import logits_of
from tests.support.smollm import smollm_quantized
from tests.support.variants import device_for, skip_on_software
from vkbackend.engine.engine import Engine
from vkbackend.formats.gguf.file import GGUFFile
from vkbackend.planning.offloading import plan_for
from vkbackend.planning.targets import make_target
from vkbackend.settings import Settings
from vkbackend.text.tokenizer import Tokenizer


@pytest.mark.slow
@pytest.mark.parametrize("step_tokens", [4, 512])
@pytest.mark.parametrize("kind", ["Q4_K_M", "Q4_0", "Q8_0"])
def test_the_mean_kl_divergence_stays_below_two_thousandths(kind, step_tokens):
    skip_on_software()
    device, logprobs = replace(device_for("subgroup"), fast_integer_dot=True), []
    with GGUFFile(smollm_quantized(kind)) as file:
        ids = Tokenizer(file.metadata).encode(PROSE.read_text("utf-8"))[:512]
        for choice in ("off", "auto"):
            settings = Settings(ctx_size=512, ubatch_size=step_tokens, kernels="subgroup", int8_activations=choice)
            with Engine(file, plan_for(file, settings, make_target(settings, device))) as engine:
                logits = logits_of(engine, ids).astype(np.float64)
            logprobs.append(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))
    exact, rounded = logprobs
    divergence = (np.exp(exact) * (exact - rounded)).sum(axis=1).mean()
    print(f"mean KL divergence {divergence}")
    assert 1e-6 < divergence < 0.002
