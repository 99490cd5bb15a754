#!/usr/bin/env python3
"""Measure this checkout beside llama.cpp's Vulkan back end and an earlier release, and print a Markdown table.

    compare_speed.py --work FOLDER [--llama-bench PATH] [--release FOLDER] [-r 7] [--json FILE] [--chart FILE] [ROW ...]

A ROW is a name below, `main` (the default), `untuned` or `all`.
The release's folder is a checkout, as `git worktree add` makes.
Models with random weights are written to the work folder and reused. Each figure is the median of the samples.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

TOOLS = Path(__file__).resolve().parent
CHECKOUT = TOOLS.parents[1]
TESTS = ("tg128", "pp512")


@dataclass(frozen=True)
class Row:
    shape: str
    weights: str = "Q4_K_M"
    cache: str = "f16"
    depth: int = 0
    coopmat2: bool = True
    matrix_cores: bool = True
    peer_best_prompt: bool = False
    """The peer's short prompts are slowed by its compiling, so its best sample is the fair one."""

    @property
    def file_name(self) -> str:
        return f"{self.shape}-{self.weights}.gguf"

    @property
    def label(self) -> str:
        without = ", no matrix cores" if not self.matrix_cores else ", no coopmat2" * (not self.coopmat2)
        return f"{self.shape} {self.weights}, {self.cache}, {self.depth:,}{without}"

    def bench_flags(self, folder: Path, repetitions: int) -> list[object]:
        """Those that `vkinfer bench` and llama-bench share."""
        flags: list[object] = ["-m", folder / self.file_name, "-p", 512, "-n", 128, "-d", self.depth, "-fa", 1]
        return [*flags, "-ctk", self.cache, "-ctv", self.cache, "-r", repetitions, "-o", "jsonl"]

    @property
    def own_flags(self) -> list[str]:
        limits = [] if self.coopmat2 else ["--limits", "cooperativeMatrix2=false"]
        return ["--fill", "random", *limits, *([] if self.matrix_cores else ["--kernels", "subgroup"])]

    @property
    def peer_variables(self) -> dict[str, str]:
        disabled = ["COOPMAT2"] * (not self.coopmat2) if self.matrix_cores else ["COOPMAT", "COOPMAT2"]
        return {f"GGML_VK_DISABLE_{name}": "1" for name in disabled}


ROWS = {
    "llama-1b": Row("llama-1b", peer_best_prompt=True),
    "llama-8b": Row("llama-8b"),
    "qwen35-2b": Row("qwen35-2b", peer_best_prompt=True),
    "llama-8b-32k": Row("llama-8b", depth=32768),
    "qwen35-2b-128k": Row("qwen35-2b", cache="q8_0", depth=131072),
    "llama-8b-khr": Row("llama-8b", coopmat2=False),
    "qwen35-2b-khr": Row("qwen35-2b", coopmat2=False),
    "qwen35-27b": Row("qwen35-27b"),
    "llama-8b-q8_0": Row("llama-8b", "Q8_0"),
    "llama-8b-q4_0": Row("llama-8b", "Q4_0"),
    "llama-3b": Row("llama-3b"),
    "qwen2-7b": Row("qwen2-7b"),
    "qwen3-4b": Row("qwen3-4b"),
    "llama-8b-iq4_xs": Row("llama-8b", "IQ4_XS"),
    "llama-8b-iq3_s": Row("llama-8b", "IQ3_S"),
    "llama-8b-q3_k": Row("llama-8b", "Q3_K"),
    "qwen3moe-30b": Row("qwen3moe-30b"),
    "qwen35moe-35b": Row("qwen35moe-35b"),
    "gemma3-4b": Row("gemma3-4b"),
    **{
        f"{shape}{suffix}": Row(shape, depth=depth)
        for shape in ("gemma4moe-26b", "gpt-oss-20b", "deepseek2-30b")
        for suffix, depth in (("", 0), ("-16k", 16384))
    },
    "llama-8b-subgroup": Row("llama-8b", matrix_cores=False),
    "llama-8b-subgroup-8k": Row("llama-8b", depth=8192, matrix_cores=False),
    "qwen35-27b-ptq1_0": Row("qwen35-27b", "PTQ1_0"),
}
SETS = {
    "main": [
        *("llama-1b", "llama-8b", "qwen35-2b", "qwen35moe-35b", "llama-8b-iq4_xs", "qwen35-27b-ptq1_0"),
        *("llama-8b-32k", "qwen35-2b-128k", "llama-8b-subgroup", "llama-8b-subgroup-8k"),
    ],
    "untuned": ["llama-3b", "qwen2-7b", "gemma3-4b", "qwen3-4b"],
    "all": list(ROWS),
}


class Failure(Exception):
    """A program that this script runs has failed."""


def output_of(command: Sequence[object], environment: Mapping[str, str] | None = None) -> str:
    words = [str(word) for word in command]
    try:
        done = subprocess.run(words, env={**os.environ, **(environment or {})}, capture_output=True, encoding="utf-8")
    except OSError as error:
        raise Failure(f"can't run {words[0]}: {error.strerror}") from None
    if done.returncode:
        raise Failure(f"{' '.join(words)} exited with {done.returncode}:\n{done.stderr[-2000:]}")
    return done.stdout


def vkinfer_command(*arguments: object, checkout: Path = CHECKOUT) -> list[str]:
    """Runs a checkout's code, whatever is installed and wherever it is started."""
    paths = [str(path) for path in (checkout, checkout / "allocator", checkout / "tools")]
    program = f"import sys; sys.path[:0] = {paths}; from vkinfer.main import main; sys.exit(main())"
    return [sys.executable, "-c", program, *map(str, arguments)]


def vkinfer(*arguments: object) -> str:
    return output_of(vkinfer_command(*arguments))


def release_variables(work: Path) -> dict[str, str]:
    """An earlier checkout has device files of its own, since each would find the other's stale."""
    return {"VKINFER_CACHE": str(work / "release-cache")}


def released(*arguments: object, checkout: Path, work: Path) -> str:
    return output_of(vkinfer_command(*arguments, checkout=checkout.resolve()), release_variables(work))


def write_model(row: Row, folder: Path) -> None:
    path = folder / row.file_name
    if not path.exists():
        draft = path.with_suffix(".draft")
        output_of([sys.executable, TOOLS / "shape_model.py", row.shape, draft, "--type", row.weights])
        draft.replace(path)


def write_models(rows: Sequence[Row], folder: Path) -> None:
    """All are written before any is timed, since writing takes the cores and the disk."""
    folder.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda row: write_model(row, folder), {row.file_name: row for row in rows}.values()))


def by_test(jsonl: str) -> dict[str, dict[str, Any]]:
    results = [json.loads(line) for line in jsonl.splitlines() if line.startswith("{")]
    return {f"pp{each['n_prompt']}" if each["n_prompt"] else f"tg{each['n_gen']}": each for each in results}


def measure(row: Row, args: argparse.Namespace) -> dict[str, dict[str, Any]]:
    """For each test, our speed and those of the others that can run it, with every sample."""
    shared = row.bench_flags(args.work, args.repetitions)
    runs = {"ours": by_test(vkinfer("bench", *shared, *row.own_flags, "--profile"))}
    if args.release:
        try:
            runs["release"] = by_test(released("bench", *shared, *row.own_flags, checkout=args.release, work=args.work))
        except Failure as failure:  # it may not know the architecture
            print(f"the release: {failure}", file=sys.stderr, flush=True)
    if args.llama_bench and row.weights != "PTQ1_0":  # which llama.cpp can't load
        runs["peer"] = by_test(output_of([args.llama_bench.resolve(), *shared, "-t", 8], row.peer_variables))
    results: dict[str, dict[str, Any]] = {}
    for test in TESTS:
        samples = {name: run[test]["samples_ts"] for name, run in runs.items()}
        speeds = {name: statistics.median(each) for name, each in samples.items()}
        if "peer" in runs:
            speeds["peer"] = peer_speed(runs["peer"][test], best=row.peer_best_prompt and test == "pp512")
        results[test] = {**speeds, "share_of_ceiling": share_of_ceiling(runs["ours"][test]), "samples": samples}
    return results


def peer_speed(result: Mapping[str, Any], *, best: bool) -> float:
    if not result["gpu_info"]:
        raise Failure("llama-bench found no Vulkan device and ran on the CPU; check its driver")
    return float(max(result["samples_ts"]) if best else statistics.median(result["samples_ts"]))


def share_of_ceiling(result: Mapping[str, Any]) -> float:
    """Of the measured arithmetic rate for a prompt, and of the measured bandwidth otherwise."""
    profile, work = result["profile"], "flops" if result["n_prompt"] else "bytes"
    steps_per_second = statistics.median(result["samples_ts"]) / profile["rows"]
    each_step = sum(kernel[work] for kernel in profile["kernels"])
    return float(each_step * steps_per_second / profile["ceilings"][f"{work}_per_second"])


def table_line(label: str, results: Mapping[str, Any]) -> str:
    cells = [label]
    for result in (results[test] for test in TESTS):
        ratios = [f"{result['ours'] / result[other]:.2f}" if other in result else "" for other in ("peer", "release")]
        cells += [f"{result['ours']:,.0f}", *ratios, f"{result['share_of_ceiling']:.0%}"]
    return "| " + " | ".join(cells) + " |"


def draw(rows: Mapping[str, Any], device: str, path: Path) -> None:
    from matplotlib.figure import Figure

    rows = {name: row for name, row in rows.items() if "peer" in row[TESTS[0]]}
    figure = Figure((9, 1 + 0.3 * len(rows)), layout="constrained")
    figure.suptitle(f"vkinfer's speed as a multiple of llama.cpp b9222 Vulkan, on one {device}")
    for axes, test in zip(figure.subplots(1, 2, sharey=True), TESTS, strict=True):
        ratios = [row[test]["ours"] / row[test]["peer"] for row in rows.values()]
        bars = axes.barh([ROWS[name].label for name in rows], ratios)
        axes.bar_label(bars, fmt="{:.2f}", padding=3)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set(title=test, xmargin=0.15, ylim=(len(rows) - 0.4, -0.6))
    figure.savefig(path)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=", ".join(ROWS))
    parser.add_argument("--llama-bench", type=Path, metavar="PATH", help="of llama.cpp b9222")
    parser.add_argument("--release", type=Path, metavar="FOLDER")
    parser.add_argument("--work", required=True, type=Path, metavar="FOLDER", help="where the models are kept")
    parser.add_argument("-r", "--repetitions", type=int, default=7)
    parser.add_argument("--json", type=Path, metavar="FILE", help="every sample; written again after each row")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw the ratios to llama.cpp")
    args = parser.parse_args()
    args.rows = list(dict.fromkeys(name for word in args.rows or ["main"] for name in SETS.get(word, [word])))
    if unknown := [name for name in args.rows if name not in ROWS]:
        parser.error(f"there is no row {unknown[0]}; choose from {', '.join([*SETS, *ROWS])}")
    if args.chart and not args.llama_bench:
        parser.error("--chart draws the ratios to llama.cpp; give --llama-bench too")
    if args.llama_bench and not args.llama_bench.is_file():
        parser.error(f"{args.llama_bench} does not exist; give the path of llama-bench")
    return args


def main() -> int:
    args = parse_arguments()
    device = next(each for each in json.loads(vkinfer("probe", "--json"))["devices"] if each["selected"])
    write_models([ROWS[name] for name in args.rows], args.work)

    print(f"{device['deviceName']}, {device['driver']}. Tokens a second, medians of {args.repetitions}.\n")
    print("| Model, cache, depth |" + "".join(f" {test} | × llama.cpp | × release | Of ceiling |" for test in TESTS))
    print("|---|" + "---:|" * 4 * len(TESTS), flush=True)
    rows: dict[str, Any] = {}
    for name in args.rows:
        try:
            rows[name] = measure(ROWS[name], args)
        except Failure as failure:
            print(f"{name}: {failure}", file=sys.stderr, flush=True)
            continue
        print(table_line(ROWS[name].label, rows[name]), flush=True)
        if args.json:
            record = {"version": 2, "device": device["deviceName"], "driver": device["driver"], "rows": rows}
            args.json.write_text(json.dumps(record, indent=2) + "\n")
    if args.chart and rows:
        draw(rows, device["deviceName"], args.chart)
    return int(len(rows) < len(args.rows))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (Failure, OSError) as error:
        sys.exit(str(error))
