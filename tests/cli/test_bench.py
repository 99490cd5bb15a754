import csv
import json
import re
import shutil
import statistics
import subprocess
from argparse import Namespace
from unittest.mock import Mock

import pytest

import compare_speed
from tests.support.models import tiny_model
from tests.support.tools import peer_program
from vkbackend.engine.model_runner import ModelRunner
from vkinfer.sweeps import sweep

pytestmark = pytest.mark.slow

SMALL = ["-p", 8, "-n", 4, "-r", 2]


@pytest.mark.parametrize(
    ("texts", "values"),
    [(["1,2", "2,5"], "1 2 5"), (["1-3"], "1 2 3"), (["0-40+16"], "0 16 32"), (["auto,2-8*2"], "auto 2 4 8")],
)
def test_lists_and_ranges(texts, values):
    assert sweep("-d", texts) == values.split()


def test_the_tests_and_fields_are_llama_benchs(vkinfer, tiny):
    job = ["-m", tiny, *SMALL, "-d", "0,16", "-ub", "4,8", "-fa", 1, "-t", 1, "-o", "json"]
    ours = vkinfer("bench", *job).json()
    peer = subprocess.run([peer_program("llama-bench"), *map(str, job)], capture_output=True, check=True)
    same = ["model_filename", "model_size", "model_n_params", "n_batch", "n_ubatch", "type_k", "type_v", "flash_attn"]
    same += ["n_prompt", "n_gen", "n_depth"]
    measured = ["gpu_info", "test_time", "avg_ns", "stddev_ns", "avg_ts", "stddev_ts", "samples_ns", "samples_ts"]
    for our, their in zip(ours, json.loads(peer.stdout), strict=True):
        assert [our[name] for name in same] == [their[name] for name in same]
        assert [type(our[name]) for name in measured] == [type(their[name]) for name in measured]
        tokens = our["n_prompt"] + our["n_gen"]
        assert our["samples_ts"] == pytest.approx([1e9 * tokens / sample for sample in our["samples_ns"]])
        assert our["avg_ts"] == pytest.approx(statistics.mean(our["samples_ts"])) and len(our["samples_ts"]) == 2


@pytest.mark.costly("prefill-qwen35-tiny")
@pytest.mark.parametrize("shape", ["llama-tiny", "qwen35-tiny"])
@pytest.mark.parametrize("fill", ["prefill", "random"])
def test_every_sample_runs_at_its_depth_after_one_warm_up(shape, fill, vkinfer, monkeypatch):
    feeds, submit = [], ModelRunner.submit

    def watched(self, batch, *rest):
        feeds.extend((span.position, span.length) for span in batch.spans)
        return submit(self, batch, *rest)

    monkeypatch.setattr(ModelRunner, "submit", watched)
    vkinfer("bench", "-m", tiny_model(shape), "-p", 8, "-n", 0, "-r", 2, "-d", "20,50,0", "--fill", fill).ok()
    fills = ([(0, 20)], [(20, 30)]) if fill == "prefill" else ([], [])
    assert feeds == [*fills[0], *[(20, 8)] * 3, *fills[1], *[(50, 8)] * 3, *[(0, 8)] * 3]


def test_a_sweep_loads_each_distinct_setting_once(vkinfer, tiny, loads):
    lines = vkinfer("bench", "-m", tiny, *SMALL, "-d", "0,9", "-fa", "1,on,0", "-ctk", "f16,q8_0", "-o", "jsonl").ok()
    results = [json.loads(line) for line in lines.out.splitlines()]
    assert len(loads) == 4 and len(results) == 16
    assert len({(r["flash_attn"], r["type_k"], r["n_gen"], r["n_depth"]) for r in results}) == 16


def test_forced_splits_are_reported(vkinfer, tiny):
    job = ["-p", 0, "-n", 2, "-r", 1, "-d", 2048, "--fill", "random", "--kv-splits", "auto,1,4", "-o", "csv"]
    rows = list(csv.DictReader(vkinfer("bench", "-m", tiny, *job).ok().out.splitlines()))
    assert [row["kv_splits"] for row in rows] == ["auto", "1", "4"]
    assert [row["kv_splits_used"] for row in rows[1:]] == ["1", "4"] and int(rows[0]["kv_splits_used"]) >= 1


@pytest.mark.parametrize("depths", ["16", "0,16"])
def test_the_table_and_the_plot(depths, vkinfer, tiny, tmp_path):
    table = vkinfer("bench", "-m", tiny, *SMALL, "-d", depths, "-ub", "4,8", "--plot", tmp_path / "speed.svg").ok().out
    assert [cell.strip() for cell in table.splitlines()[0].split("|")[1:-1]] == ["model", "n_ubatch", "test", "t/s"]
    assert re.search(r"\| +8 \| +tg4 @ d16 \| +[\d.]+ ± [\d.]+ \|\n$", table)
    chart = (tmp_path / "speed.svg").read_text()
    assert all(label in chart for label in ("pp8", "tg4", "n_ubatch 4", "n_ubatch 8", "tokens a second"))


def test_a_profile_accounts_for_the_weights_and_the_arithmetic(vkinfer, tiny):
    prompt, generation = vkinfer("bench", "-m", tiny, "-p", 64, "-n", 4, "-r", 1, "--profile", "-o", "json").json()
    # Only the last row goes on from the last layer's keys and values to the logits.
    for_every_row, for_the_last = 256 * (2 * 512 + 256 + 3 * 512), 256 * (256 + 3 * 512 + 512)
    for result, rows in ((prompt, 64), (generation, 1)):
        profile = result["profile"]
        assert profile["rows"] == rows
        assert profile["gpu_seconds"] == pytest.approx(sum(kernel["seconds"] for kernel in profile["kernels"]))
        least = 2 * (rows * for_every_row + for_the_last)
        assert least <= sum(kernel["flops"] for kernel in profile["kernels"]) < 1.5 * least
    assert 0.8 < sum(kernel["bytes"] for kernel in generation["profile"]["kernels"]) / generation["model_size"] < 1.5
    text = vkinfer("bench", "-m", tiny, "-p", 0, "-n", 4, "-r", 1, "--profile").ok().out
    assert all(
        word in text
        for word in ("GB/s", "TFLOP/s", "the host", "ceilings", generation["profile"]["kernels"][0]["name"])
    )


def test_a_profile_counts_only_the_keys_that_attention_reads(vkinfer, tiny):
    job = ["-p", 64, "-n", 0, "-d", "0,100", "-c", 2048, "-r", 1, "--fill", "random", "--kernels", "baseline"]
    for result in vkinfer("bench", "-m", tiny, *job, "--profile", "-o", "json").json():
        (kernel,) = (each for each in result["profile"]["kernels"] if each["name"] == "attention")
        # Two layers have 4 heads of 64, and 2 of keys and of values in f16. In the second, only the last token attends.
        end = result["n_depth"] + 64
        assert kernel["flops"] == 4 * 256 * (sum(range(end - 63, end + 1)) + end)
        assert kernel["bytes"] == 2 * 512 * end


def test_the_comparison_takes_medians_and_refuses_a_peer_on_the_cpu(monkeypatch, tmp_path):
    def prompt_ratio(gpu_info="a card", **row):
        for program, samples in (("vkinfer", [10, 60, 90]), ("output_of", [20, 30, 120])):
            results = ({"n_prompt": n, "n_gen": 128, "samples_ts": samples, "gpu_info": gpu_info} for n in (0, 512))
            monkeypatch.setattr(compare_speed, program, Mock(return_value="\n".join(map(json.dumps, results))))
        args = Namespace(work=tmp_path, repetitions=3, release=None, llama_bench=tmp_path)
        result = compare_speed.measure(compare_speed.Row("llama-1b", **row), args)["pp512"]
        return result["ours"] / result["peer"]

    monkeypatch.setattr(compare_speed, "share_of_ceiling", Mock())
    assert prompt_ratio() == 2
    assert prompt_ratio(peer_best_prompt=True) == 0.5
    with pytest.raises(compare_speed.Failure, match="CPU"):
        prompt_ratio(gpu_info="")


@pytest.mark.parametrize(("n_prompt", "rows", "share"), [(0, 1, 0.6), (512, 512, 0.25)])
def test_decode_is_set_against_the_bandwidth_and_prefill_against_the_arithmetic(n_prompt, rows, share):
    kernels, ceilings = [{"bytes": 3, "flops": 10}] * 2, {"bytes_per_second": 100, "flops_per_second": 800}
    result = {"n_prompt": n_prompt, "samples_ts": [10 * rows], "profile": {"rows": rows, "kernels": kernels}}
    result["profile"]["ceilings"] = ceilings
    assert compare_speed.share_of_ceiling(result) == pytest.approx(share)


def test_several_models_and_a_prompt_with_its_generation(vkinfer, tiny, tmp_path):
    other = shutil.copy(tiny, tmp_path / "other.gguf")
    job = ["-m", tiny, "-m", other, "-p", 0, "-n", 0, "-pg", "4,2", "-r", 1]
    results = vkinfer("bench", *job, "-o", "json").json()
    assert [(each["model_filename"], each["n_prompt"], each["n_gen"]) for each in results] == [
        (str(path), 4, 2) for path in (tiny, other)
    ]
    assert results[0]["avg_ts"] == pytest.approx(6e9 / results[0]["samples_ns"][0])
    assert re.search(r"\| other +\| +pp4\+tg2 \|", vkinfer("bench", *job).ok().out)
