"""Perplexity and the cost of a quantized cache, beside llama-perplexity on the same text."""

import re
import subprocess

import pytest

from tests.cli.running import PROSE
from tests.support.models import tiny_model
from tests.support.smollm import smollm_f16, smollm_k_mix
from tests.support.tools import peer_program

pytestmark = pytest.mark.slow


def one_chunk(tokens):
    return ["-f", PROSE, "-c", tokens, "--chunks", 1, "-b", tokens, "-fa", "on"]


def peer(*arguments):
    command = [peer_program("llama-perplexity"), *map(str, arguments), "-t", "1", "-dev", "none", "--no-escape"]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT).stdout.decode()


def estimate(output):
    return tuple(map(float, re.search(r"Final estimate: PPL = (\S+) \+/- (\S+)", output).groups()))


def divergence(output):
    return float(re.search(r"Mean +KLD: +(\S+)", output)[1])


@pytest.mark.parametrize("add_bos", ["true", "false"])
def test_the_method_is_llama_perplexitys(add_bos, vkinfer):
    job = ["-m", tiny_model("llama-tiny", "F32"), "-f", PROSE, "-c", 256, "--chunks", 3, "-b", 256]
    job += ["--override-kv", f"tokenizer.ggml.add_bos_token=bool:{add_bos}"]
    ours = vkinfer("perplexity", *job, "--kernels", "baseline", "-ub", 100).ok().out
    assert ours.splitlines()[-1].startswith("Final estimate: PPL = ")
    assert estimate(ours) == pytest.approx(estimate(peer(*job)), rel=5e-4)


def test_an_f16_cache_does_not_diverge_from_itself(vkinfer, tiny):
    job = ["perplexity", "-m", tiny, "-f", PROSE, "-c", 64, "--chunks", 2, "--kl-divergence"]
    same, coarse = vkinfer(*job).ok().out, vkinfer(*job, "-ctk", "q4_0", "-ctv", "q4_0").ok().out
    assert divergence(same) == 0 < divergence(coarse)
    assert "Same top p: 100.000" in same and estimate(same) != estimate(coarse)


@pytest.mark.costly("smollm_f16")
@pytest.mark.parametrize("model", [smollm_f16, smollm_k_mix])
def test_smollm_is_within_half_a_percent(model, vkinfer):
    job = ["-m", model(), *one_chunk(512)]
    ours, theirs = estimate(vkinfer("perplexity", *job).ok().out)[0], estimate(peer(*job))[0]
    print(f"perplexity {ours}, llama.cpp {theirs}")
    assert ours == pytest.approx(theirs, rel=0.005)


@pytest.mark.costly("q8_0")
@pytest.mark.parametrize("cache_type", ["q8_0", "q4_0"])
def test_a_quantized_cache_costs_at_most_a_tenth_more_than_llama_cpps(cache_type, vkinfer, tmp_path):
    job, stored = ["-m", smollm_f16(), *one_chunk(256)], ["--kl-divergence-base", tmp_path / "f16.logits"]
    quantized = ["-ctk", cache_type, "-ctv", cache_type, "--kl-divergence"]
    peer(*job, *stored)
    theirs = divergence(peer(*job, *stored, *quantized))
    ours = divergence(vkinfer("perplexity", *job, *quantized).ok().out)
    print(f"mean KL divergence {ours}, llama.cpp {theirs}")
    assert 0 < ours <= 1.1 * theirs
