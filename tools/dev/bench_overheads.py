#!/usr/bin/env python3
"""Measure what the host adds to the kernels: starting, sampling and printing, compiling, and recording.

bench_overheads.py MODEL [-n 128]
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from subprocess import PIPE, Popen

import numpy as np

from bench_rows import GREEDY, loaded
from compare_speed import by_test, vkinfer
from vkbackend.engine.engine import Engine
from vkbackend.scheduler.request import Request

RUNS = 3
LONG_PROMPT, OTHER_PROMPTS = 2100, range(7, 700, 35)
PROMPT = ("-p", "Once upon a time", "-c", "4096", "--ignore-eos")


def bench_rates(model: Path, tokens: int, repetitions: int) -> dict[str, float]:
    results = by_test(vkinfer("bench", "-m", model, "-n", tokens, "-r", repetitions, "-o", "jsonl"))
    return {test: result["avg_ts"] for test, result in results.items()}


def timed_run(model: Path, tokens: int) -> tuple[float, float]:
    """With default sampling and its text printed: the seconds to the first byte, and the tokens a second."""
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        command = [sys.executable, "-m", "vkinfer", "run", "-m", str(model), *PROMPT, "-n", str(tokens)]
        started = time.perf_counter()
        with Popen([*command, "--report", report], stdout=PIPE, stderr=PIPE) as process:
            assert process.stdout
            printed = process.stdout.read(1)
            waited = time.perf_counter() - started
            notes = process.communicate()[1]
        if process.returncode or not printed:
            sys.exit(f"vkinfer run failed, or printed nothing:\n{notes.decode(errors='replace')}")
        return waited, json.loads(report.read_text("utf-8"))["generated_per_second"]


def decode_rate(engine: Engine, prompt_tokens: int, tokens: int) -> float:
    ids = np.random.default_rng(prompt_tokens).integers(0, engine.plan.vocab_size, prompt_tokens).tolist()
    engine.add(Request(ids, GREEDY, tokens, reuse=False))
    while not engine.idle:
        ((_, update),) = engine.step()
    assert update.usage.generated_per_second
    return update.usage.generated_per_second


def after_many_shapes(model: Path, tokens: int) -> Iterator[str]:
    with loaded(model, ctx_size=LONG_PROMPT + tokens) as engine:
        programs = engine.runner.programs

        def usual_rate() -> float:
            end = time.perf_counter() + engine.plan.steps.target.warm_up_seconds
            rates: list[float] = []
            while time.perf_counter() < end or len(rates) <= RUNS:
                rates.append(decode_rate(engine, 16, tokens))
            return statistics.median(rates[-RUNS:])

        first, recorded, replayed = usual_rate(), programs.recorded, programs.replayed
        for length in (LONG_PROMPT, *OTHER_PROMPTS):
            decode_rate(engine, length, tokens)
        recorded, replayed = programs.recorded - recorded, programs.replayed - replayed
        yield f"replays among all steps of 21 prompts: {replayed / (recorded + replayed):.2%}, {recorded} recorded"
        yield f"decode after them: {usual_rate() / first:.3f} of the first {first:,.0f} tokens a second"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("-n", type=int, default=128, help="tokens to generate")
    args = parser.parse_args()
    once, often = (bench_rates(args.model, args.n, repetitions) for repetitions in (1, 10))
    for test, rate in often.items():
        print(f"{test}: -r 1 gives {once[test] / rate:.3f} of -r 10's {rate:,.0f} tokens a second", flush=True)
    timed_run(args.model, 2)  # fills the caches
    for tokens in (args.n, 4 * args.n):
        waited, rate = np.median([timed_run(args.model, tokens) for _ in range(RUNS)], axis=0)
        share = rate / often[f"tg{args.n}"]
        print(f"run -n {tokens}: the first token after {waited:.2f} s, then {share:.3f} of tg{args.n}", flush=True)
    print(*after_many_shapes(args.model, args.n), sep="\n")


if __name__ == "__main__":
    main()
