#!/usr/bin/env python3
"""Compile the kernels with Mesa's compilers for AMD and Intel chips, under the validation layers, and judge the result.

    check_compilers.py [--set sample|standard|wide] [--chips CHIP ...] [--models REGEX] [--only REGEX] [--json FILE]

It prints a Markdown table, and fails if a pipeline spills on AMD, has over 32 spills on Intel, is a product with
under 6 waves a SIMD on RDNA3 or later, or draws a message from the layers. Each chip is checked in every fast tier.
"""

import argparse
import json
import os
import re
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import chips
import shape_model
import shape_projector
from shapes import SHAPES
from validation import layer_variables
from vkbackend.device.capabilities import Capabilities, Tier
from vkbackend.diagnostics.compile_report import compile_report, named_pipelines
from vkbackend.formats.gguf.file import GGUFFile
from vkbackend.kernels.builder import Builder
from vkbackend.kernels.weights import WEIGHT_TYPES
from vkbackend.planning.offloading import plan_for
from vkbackend.planning.targets import find_device, make_target
from vkbackend.settings import Settings

CHIPS = (*chips.AMD_CHIPS, "a770", "b580")
MOST_INTEL_SPILLS, LEAST_WAVES = 32, 6
PRODUCTS = ("matvec", "matmul")
_RESULTS = "pipelines.json"
# Several sequences with drafts have every shape of step, the mixed ones included.
_BUSY = {"parallel": 4, "spec_type": "ngram", "spec_draft_n_max": 7}
_OFFLOADED = _BUSY | {"cpu_moe": True, "expert_cache": "6GiB", "ubatch_size": 1024}
_COLUMNS = ("Chip", "Driver", "Pipelines", "That spill", "Most spills", "Least waves: products", "Attention")


class Job(NamedTuple):
    shape: str
    cache: str = "f16"
    rows: Sequence[int] = (1, 4, 16, 512)
    weights: str = "Q4_K_M"
    changes: Mapping[str, Any] = {}
    settings: Mapping[str, Any] = _BUSY
    sees: bool = False
    """Whether it adds the model's image encoder, and the steps that read an image."""

    @property
    def name(self) -> str:
        return f"mmproj-{self.shape}" if self.sees else self.shape

    def graphs(self, device: Capabilities, tier: Tier, folder: Path) -> list[Builder]:
        chosen = {"ctx_size": 16384, "cache_type_k": self.cache, "cache_type_v": self.cache, **self.settings}
        if self.sees:
            chosen["mmproj"] = projector = folder / f"{self.name}.gguf"
            shape_projector.write(shape_projector.ENCODERS[self.shape], projector, header_only=True)
        settings = Settings(kernels=tier.label, **chosen)
        with GGUFFile(self.header(folder), header_only=True) as file:
            programs = plan_for(file, settings, make_target(settings, device)).steps.every_program()
            return [g for g in programs if g.shape.rows in self.rows or g.shape.image]

    def header(self, folder: Path) -> Path:
        """It is written once for all chips, since a large vocabulary takes seconds."""
        words = (self.shape, self.weights, *(f"{name}{value}" for name, value in self.changes.items()))
        if not (path := folder / f"{'-'.join(words)}.gguf").exists():
            shape_model.write(replace(SHAPES[self.shape], **self.changes), path, self.weights, header_only=True)
        return path


_MODELS = ("llama-8b", "qwen35-27b", "qwen35moe-35b", "gemma3-4b")
_SEEING = ("qwen35-2b", "qwen35-27b", "gemma3-4b", "gemma4moe-26b")
_CACHES = ("f16", "q8_0", "kvarn4")
_EVERY_ROW_COUNT = range(1, 513)
SETS = {
    "sample": [Job("qwen35moe-35b", "kvarn4", (1, 512), settings=_OFFLOADED), Job("llama-8b", "q8_0", (4,))],
    "standard": [
        *(Job(shape, cache) for shape in _MODELS for cache in _CACHES),
        *(Job(shape, settings={}) for shape in _MODELS),
        Job("qwen35moe-35b", rows=(1, 4, 16, 512, 1024), settings=_OFFLOADED),
        *(Job(shape, settings={}) for shape in ("gemma4moe-26b", "gpt-oss-20b", "deepseek2-30b", "qwen3next-80b")),
        *(Job("mistral3-8b", rows=(1, 512), weights=kind) for kind in ("NVFP4", "Q1_0")),
        Job("qwen35-27b", rows=(1, 512), weights="PTQ1_0", settings={}),
        Job("deepseek2-30b", "q8_0", (1, 512)),
        *(Job("bert-22m", weights="F16", changes={"pooling": kind}, settings={"ctx_size": 512}) for kind in (1, 4)),
        Job("qwen3-embedding-600m", weights="Q8_0", settings={}),
        *(Job(shape, rows=(), settings={}, sees=True) for shape in _SEEING),
    ],
    "wide": [
        *(Job(shape, cache, _EVERY_ROW_COUNT) for shape in _MODELS for cache in _CACHES),
        *(Job(shape, "q4_0") for shape in SHAPES if shape not in _MODELS and not SHAPES[shape].pooling),
        *(Job("qwen3moe-30b", rows=(1, 512), weights=kind) for kind in WEIGHT_TYPES if kind != "PTQ1_0"),
        *(Job("llama-1b", rows=(1, 3, 8, 16, 512), weights=kind) for kind in WEIGHT_TYPES),
        *(Job("llama-1b", "f16", changes={"head_size": size}) for size in (80, 96, 192)),
        *(Job("llama-1b", cache, changes={"head_size": 512, "kv_heads": 4}) for cache in _CACHES),
        *(Job(shape, cache) for shape in _MODELS for cache in ("q4_1", "q5_0", "q5_1", "iq4_nl")),
        Job("llama-8b", "f32"),
        Job("qwen35-2b", changes={"draft_head": 1}, settings=_BUSY | {"spec_type": "draft-mtp", "spec_draft_n_max": 3}),
    ],
}


def compile_jobs(device: Capabilities, jobs: Sequence[Job], only: str, folder: Path) -> Iterator[dict[str, Any]]:
    """Runs on the chip's driver. A pipeline that two tiers share is compiled once."""
    seen, device = set(), replace(device, limits=replace(device.limits, memory_budget=None))
    for tier in (tier for tier in (Tier.SUBGROUP, Tier.COOPMAT) if not device.obstacle(tier)):
        names = {}
        for job in jobs:
            for pipeline, name in named_pipelines(job.graphs(device, tier, folder)).items():
                if pipeline not in seen and re.search(only, name):
                    names[pipeline] = f"{name} ({job.name}, {job.cache})"
                    seen.add(pipeline)
        target = make_target(Settings(kernels=tier.label), device)
        for pipeline, row in zip(names, compile_report(target, names), strict=True):
            yield row | {"tier": tier.label, "constants": dict(pipeline.constants)}


def faults_of(chip: str, pipelines: Sequence[dict[str, Any]]) -> Iterator[str]:
    for each in pipelines:
        where = f"{chip}, {each['tier']}: {each['name']}"
        if each["spills"] is None:
            yield f"{where} has no count of spills; see STATISTIC_NAMES"
        elif each["spills"] > (MOST_INTEL_SPILLS if chip in chips.INTEL_CHIPS else 0):
            yield f"{where} has {each['spills']} spills"
        if chip in chips.AMD_CHIPS[1:] and each["name"].startswith(PRODUCTS) and each["occupancy"] < LEAST_WAVES:
            yield f"{where} reaches {each['occupancy']} waves a SIMD"


def table_line(chip: str, driver: str, pipelines: Sequence[dict[str, Any]]) -> str:
    spills = [each["spills"] or 0 for each in pipelines]
    cells = [chip, driver, len(pipelines), sum(map(bool, spills)), max(spills, default="-")]
    for family in (PRODUCTS, "attention"):
        waves = [each["occupancy"] for each in pipelines if each["name"].startswith(family) and each["occupancy"]]
        cells.append(min(waves, default="-"))
    return "| " + " | ".join(map(str, cells)) + " |"


def check_chip(chip: str, folder: Path) -> tuple[str, list[dict[str, Any]], list[str]]:
    """Returns the chip's driver, its pipelines and its faults."""
    log = folder / f"{chip}.log"
    layers = layer_variables(chips.prefix().with_name("vkinfer-vulkan"), folder)
    layers["VK_KHRONOS_VALIDATION_LOG_FILENAME"] = str(log)
    done = chips.run_on(chip, [*sys.argv, "--compile-in", folder], layers, capture_output=True)
    if done.returncode:
        return "-", [], [f"{chip}: compiling ended with status {done.returncode}:\n{done.stderr[-2000:]}"]
    driver, pipelines = json.loads((folder / _RESULTS).read_text())
    faults = list(faults_of(chip, pipelines))
    if not pipelines:
        faults.append(f"{chip}: no pipeline matches --models and --only")
    if not log.exists():
        faults.append(f"{chip}: the validation layers didn't load; .ci/run installs them")
    elif messages := log.read_text(errors="replace").strip():
        faults.append(f"{chip}: the validation layers said:\n{messages[:2000]}")
    return driver, pipelines, faults


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--set", choices=SETS, default="standard", help="which models, caches and rows")
    parser.add_argument("--chips", nargs="+", choices=(*chips.AMD_CHIPS, *chips.INTEL_CHIPS), default=CHIPS)
    parser.add_argument("--models", default="", metavar="REGEX", help="the jobs whose model matches, or `mmproj`")
    parser.add_argument("--only", default="", metavar="REGEX", help="the pipelines whose names match")
    parser.add_argument("--json", type=Path, metavar="FILE", help="every pipeline's figures and constants")
    parser.add_argument("--compile-in", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.compile_in:
        device, jobs = find_device(Settings()), [job for job in SETS[args.set] if re.search(args.models, job.name)]
        pipelines = list(compile_jobs(device, jobs, args.only, args.compile_in))
        (args.compile_in / _RESULTS).write_text(json.dumps([device.driver, pipelines]))
        return 0
    if not chips.installed():
        sys.exit(f"there are no drivers in {chips.prefix()}; run tools/dev/install_compilers.sh")

    print(f"| {' | '.join(_COLUMNS)} |", "|---|---|" + "---:|" * (len(_COLUMNS) - 2), sep="\n", flush=True)
    results, faults = {}, []
    with tempfile.TemporaryDirectory() as folder:
        for chip in args.chips:
            driver, results[chip], own = check_chip(chip, Path(folder))
            faults += own
            print(table_line(chip, driver, results[chip]), flush=True)
    if args.json:
        args.json.write_text(json.dumps({"version": 1, "chips": results}, indent=1) + os.linesep)
    print(*faults, sep="\n", file=sys.stderr)
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
