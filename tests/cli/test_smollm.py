"""A real model answers: from a fresh install outside the checkout, and with a very large context."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cli.running import CHECKOUT, in_new_process
from tests.support.smollm import smollm_f16, smollm_k_mix
from tests.support.tools import cache_dir, require

pytestmark = pytest.mark.slow

QUESTION = ["-p", "The capital of France is", "-n", 4, "--temp", 0]


def lavapipe(distribution):
    prefix = {"debian": Path("/usr"), "conda-forge": cache_dir().parent / "vkinfer-vulkan"}[distribution]
    manifests = sorted(prefix.glob("share/vulkan/icd.d/lvp_icd*.json"))
    require(manifests, f"{distribution}'s lavapipe in {prefix} (.ci/run installs it)")
    return os.pathsep.join(map(str, manifests))


def pip(*arguments):
    done = subprocess.run([sys.executable, "-m", "pip", *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.costly("wheel-conda-forge")  # pip builds a wheel from the git URL too
@pytest.mark.parametrize(("source", "distribution"), [("git", "debian"), ("wheel", "conda-forge")])
def test_a_fresh_install_says_paris(source, distribution, tmp_path):
    driver, model = lavapipe(distribution), smollm_f16()
    if source == "wheel":
        pip("wheel", "--no-deps", "--wheel-dir", tmp_path, CHECKOUT)
        (package,) = tmp_path.glob("vkinfer-*-py3-none-any.whl")
    else:
        require((CHECKOUT / ".git").exists(), "a git checkout")
        package = f"git+{CHECKOUT.as_uri()}"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    pip("--python", tmp_path / "venv", "install", "--no-compile", package)

    program, job = [tmp_path / "venv" / "bin" / "vkinfer"], ["run", "-m", model, *QUESTION]
    outcome = in_new_process(*job, program=program, cwd=tmp_path, VK_DRIVER_FILES=driver, PYTHONPATH="")
    assert outcome.ok().out.startswith(" Paris")


def test_a_context_whose_layers_pass_the_binding_range_runs(vkinfer, tmp_path):
    """One layer's keys take 132 MiB, and the whole cache 7.7 GiB, most of which is never touched."""
    job = ["run", "-m", smollm_k_mix(), *QUESTION, "--limits", "maxStorageBufferRange=128MiB"]
    deep = vkinfer(*job, "-c", 360448, "--report", tmp_path / "report.json").ok()
    assert deep.out.startswith(" Paris")
    memory = json.loads((tmp_path / "report.json").read_text())["memory"]
    assert memory["kv_cache"] >= 30 * 2 * 132 * 2**20 and memory["largest_binding"] <= 128 * 2**20


@pytest.mark.costly
def test_most_ngram_drafts_of_a_repeated_passage_are_accepted(vkinfer, tmp_path):
    passage = "The ferry leaves the north pier at seven, calls at both islands, and is back before the market opens.\n"
    job = ["run", "-m", smollm_k_mix(), "-p", 2 * passage + "The ferry", "-n", 20, "--temp", 0]
    drafted = vkinfer(*job, "--spec-type", "ngram", "--report", tmp_path / "report.json").ok()
    report = json.loads((tmp_path / "report.json").read_text())
    assert passage.startswith("The ferry" + drafted.out) and report["generated_tokens"] == 20
    assert report["draft_n_accepted"] > 0.8 * report["draft_n"] > 10
    assert f"{report['draft_n_accepted']} accepted" in drafted.err
