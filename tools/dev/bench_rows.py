#!/usr/bin/env python3
"""Measure steps that carry several rows: of many sequences, or of one with drafts to verify.

    bench_rows.py sequences MODEL [--batched-bench PATH] [-r 3]
    bench_rows.py drafts MODEL [--depth 2000] [--spec-type ngram]

Each figure is a median, after one untimed round. In that round llama.cpp may compile kernels for a minute.
"""

import argparse
import json
import statistics
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from compare_speed import output_of
from vkbackend.engine.engine import Engine
from vkbackend.engine.measuring import fill_random
from vkbackend.engine.model_runner import Step
from vkbackend.formats.gguf.file import GGUFFile
from vkbackend.planning.fit import make_plan
from vkbackend.scheduler.request import Request
from vkbackend.settings import Sampling, Settings

SEQUENCES = (1, 2, 4, 8, 16)
PROMPT = GENERATED = 128
GREEDY = Sampling(temp=0)


@contextmanager
def loaded(path: Path, **settings: Any) -> Iterator[Engine]:
    with GGUFFile(path) as file, Engine(file, make_plan(file, Settings(**settings))) as engine:
        yield engine


def decode_rate(engine: Engine, prompts: list[list[int]]) -> float:
    """Over the stretch in which every sequence decodes."""
    requests = [Request(ids, GREEDY, GENERATED, reuse=False) for ids in prompts]
    for request in requests:
        engine.add(request)
    while sum(bool(update.tokens) for _, update in engine.step()) < len(requests):
        pass
    started, tokens = time.perf_counter(), 0
    while engine.active == len(requests):
        tokens += sum(len(update.tokens) for _, update in engine.step())
    rate = tokens / (time.perf_counter() - started)
    while not engine.idle:
        engine.step()
    return rate


def peer_rates(program: Path, model: Path, context: int, rounds: int) -> dict[int, float]:
    counts = ",".join(map(str, SEQUENCES * (1 + rounds)))
    flags = ["-c", context, "-fa", "on", "-ngl", 99, "-t", 8, "-npp", PROMPT, "-ntg", GENERATED, "-npl", counts]
    lines = output_of([program, "-m", model, *flags, "--output-format", "jsonl"]).splitlines()
    rows = [json.loads(line) for line in lines if line.startswith("{")][len(SEQUENCES) :]
    return {count: statistics.median(row["speed_tg"] for row in rows if row["pl"] == count) for count in SEQUENCES}


def compare_sequences(args: argparse.Namespace) -> None:
    context, ours = max(SEQUENCES) * (PROMPT + GENERATED), {}
    with loaded(args.model, ctx_size=context, parallel=max(SEQUENCES)) as engine:
        random = np.random.default_rng(0)
        for count in SEQUENCES:
            prompts = random.integers(0, engine.plan.vocab_size, (count, PROMPT)).tolist()
            ours[count] = statistics.median([decode_rate(engine, prompts) for _ in range(1 + args.r)][1:])
            print(f"{count} at once: {ours[count]:,.0f} tokens a second", file=sys.stderr, flush=True)
    peer = peer_rates(args.batched_bench, args.model, context, args.r) if args.batched_bench else {}
    print("| Sequences | Tokens a second | llama.cpp | Ratio |\n|--:|--:|--:|--:|")
    for count, rate in ours.items():
        beside = f"{peer[count]:,.0f} | **{rate / peer[count]:.2f}**" if peer else " | "
        print(f"| {count} | {rate:,.0f} | {beside} |")


def drafted_steps(engine: Engine, depth: int, counts: Sequence[int]) -> list[Step]:
    """Steps of one sequence at this depth, with each count of tokens. The context needs three pages more."""
    fill_random(engine, ids := [1] * depth)
    engine.add(Request([*ids, 1], GREEDY, max(counts), keep=False))
    engine.step()
    step = engine.last_step
    assert step
    (span,), buckets = step.batch.decodes, engine.plan.steps.buckets
    return [
        replace(step, drafts={span.sequence: list(range(2, count + 1))}, shape=buckets.decode(1, count, depth + count))
        for count in counts
    ]


def step_seconds(engine: Engine, step: Step) -> float:
    """From sending its tokens to having its results."""
    started = time.perf_counter()
    engine.runner.describe(step)
    engine.device.wait(engine.runner.stages[0].program(step.shape, step.output).submit())
    return time.perf_counter() - started


def compare_drafts(args: argparse.Namespace) -> None:
    counts = (1, 2, 3, 4, 8)
    with loaded(args.model, ctx_size=args.depth + 384, spec_type=args.spec_type, spec_draft_n_max=7) as engine:
        steps = drafted_steps(engine, args.depth, counts)
        # In turns, so that a drifting clock favours none.
        rounds = [[step_seconds(engine, step) for step in steps] for _ in range(40)][10:]
    medians = np.median(rounds, axis=0)
    print("| Tokens in the step | Milliseconds | Single steps |\n|--:|--:|--:|")
    for count, seconds in zip(counts, medians, strict=True):
        print(f"| {count} | {1000 * seconds:.2f} | {seconds / medians[0]:.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", choices=("sequences", "drafts"))
    parser.add_argument("model", type=Path)
    parser.add_argument("--batched-bench", type=Path, metavar="PATH", help="llama.cpp b9222's llama-batched-bench")
    parser.add_argument("-r", type=int, default=3, help="timed rounds of sequences")
    parser.add_argument("--depth", type=int, default=2000)
    parser.add_argument("--spec-type", default="ngram")
    args = parser.parse_args()
    (compare_sequences if args.rows == "sequences" else compare_drafts)(args)


if __name__ == "__main__":
    main()
