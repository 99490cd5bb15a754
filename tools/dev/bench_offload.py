#!/usr/bin/env python3
"""Measure a mixture of experts that doesn't fit its budget, beside the same model on the device alone.

    bench_offload.py MODEL [--budget 12GiB] [-r 3] [--llama-bench PATH]

Write MODEL with `shape_model.py SHAPE MODEL --set fixture=1`, which routes by the token. In other deep random models,
all tokens go to nearly the same experts. Tokens are drawn at random. The routers' rows are given one length, so that
routing is even, which is the worst case for a cache. For the other routings they are then scaled.
"""

import argparse
import resource
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
from numpy.typing import NDArray

from compare_speed import by_test, output_of
from vkalloc import format_size
from vkbackend.engine.engine import Engine
from vkbackend.engine.upload import upload
from vkbackend.formats.gguf.file import GGUFFile, TensorInfo
from vkbackend.graph.program import Program
from vkbackend.kernels.rows import copy
from vkbackend.planning.fit import draft_plan, make_plan
from vkbackend.scheduler.request import Request
from vkbackend.settings import Sampling, Settings

PROMPT, GENERATED = 4096, 128
_CONTEXT = PROMPT + 256
_AT_RANDOM = Sampling(temp=100, top_k=0, top_p=1, min_p=0)
Scales = Callable[[NDArray[np.int64], int], NDArray[Any]]
ROUTINGS: dict[str, Scales] = {
    "even": lambda rank, _: np.ones(len(rank)),
    "skewed": lambda rank, _: (1 + rank / 16) ** -0.5,
    "within the cache": lambda rank, slots: rank < slots,
}
"""From each expert's rank and the cache's slots, the factors for the router's rows."""


class Result(NamedTuple):
    rate: float
    hit_rate: float
    misses: float
    """For each token."""


def measure(engine: Engine, prompt: int, generated: int, repetitions: int) -> Result:
    """The first run is untimed, and fills the cache."""
    random, rates = np.random.default_rng(0), []
    for index in range(1 + repetitions):
        if index == 1:
            before = engine.report()["expert_lookups"]
        ids = random.integers(0, engine.plan.vocab_size, prompt).tolist()
        engine.add(Request(ids, _AT_RANDOM, generated, keep=False))
        while not engine.idle:
            for _, update in engine.step():
                if update.error:
                    raise update.error
        rates.append(max(prompt, generated) / (update.usage.prompt_seconds + update.usage.decode_seconds))
    hits, misses = (count - before[name] for name, count in engine.report()["expert_lookups"].items())
    per_token = misses / repetitions / max(prompt, generated)
    return Result(statistics.median(rates[1:]), hits / max(1, hits + misses), per_token)


def bus_rate(engine: Engine) -> float:
    """The bytes a second of a plain copy from host memory, in pieces of one layer's experts."""
    steps, g = engine.plan.steps, engine.plan.steps.builder()
    for cache in steps.store.expert_caches[:8]:
        source, target = (matrix.parts[0].tensor for matrix in (cache.matrices[0].host, cache.matrices[0].gathered))
        copy(g, source, target, source.size)
    program = Program(engine.runner.memory, g.dispatches, timed=True)
    for _ in range(2):
        engine.device.wait(program.submit())
    seconds = sum(program.dispatch_seconds())
    program.release()
    return sum(cache.matrices[0].host.parts[0].tensor.size for cache in steps.store.expert_caches[:8]) / seconds


def route(engine: Engine, file: GGUFFile, scales: Scales) -> None:
    """Loads the routers again, with their rows scaled."""
    store = engine.plan.steps.store
    routers = {info: matrix for info, matrix in store.matrices.items() if info.name.endswith("ffn_gate_inp.weight")}

    def read_into(info: TensorInfo, start: int, target: memoryview) -> None:
        factors = scales(np.random.default_rng(0).permutation(info.shape[0]), store.expert_caches[0].slots)
        rows = file.read_floats(info).reshape(info.shape)
        lengths = np.linalg.norm(rows, axis=1)
        rows = rows * (factors * lengths.mean() / lengths)[:, None]
        target[:] = rows.astype("<f4").tobytes()[start : start + len(target)]

    only_routers = mock.Mock(matrices=routers, tables=[], derived={})
    upload(mock.Mock(read_into=read_into), only_routers, engine.plan.steps, engine.runner.memory, None)


def peer_rates(llama_bench: Path, file: GGUFFile, budget: str, repetitions: int) -> str:
    """llama.cpp keeps as many layers' experts on the device as fit the same budget."""
    limits = f"memoryBudget={budget}"
    plans = (
        draft_plan(file, Settings(_CONTEXT, limits=limits, fit="off", n_cpu_moe=count, expert_cache=1))
        for count in range(1000)
    )
    count = next(plan for plan in plans if plan.fits).settings.n_cpu_moe
    flags = "-m", file.path, "-p", PROMPT, "-n", GENERATED, "-b", PROMPT, "-ub", PROMPT, "-fa", 1, "-r", repetitions
    results = by_test(output_of([llama_bench, *flags, "--n-cpu-moe", count, "-o", "jsonl"]))
    rates = ", ".join(f"{test} {statistics.median(each['samples_ts']):,.1f}" for test, each in results.items())
    host = next(iter(results.values()))
    return f"llama-bench --n-cpu-moe {count}, with {host['n_threads']} threads of {host['cpu_info']}: {rates}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--budget", default="12GiB")
    parser.add_argument("-r", "--repetitions", type=int, default=3)
    parser.add_argument("--llama-bench", type=Path, metavar="PATH")
    args = parser.parse_args()
    with GGUFFile(args.model) as file:
        with Engine(file, make_plan(file, Settings(_CONTEXT))) as engine:
            resident = [measure(engine, *test, args.repetitions).rate for test in ((1, GENERATED), (PROMPT, 1))]
        print(f"Resident: tg{GENERATED} {resident[0]:,.1f}, pp{PROMPT} {resident[1]:,.0f}", flush=True)

        with Engine(file, make_plan(file, Settings(_CONTEXT, limits=f"memoryBudget={args.budget}"))) as engine:
            caches, memory, bus = engine.plan.steps.store.expert_caches, engine.report()["memory"], bus_rate(engine)
            print(f"The bus: {bus / 1e9:.1f} GB/s. The cache: {caches[0].slots} of {caches[0].experts} experts a layer")
            print(f"\n| Routing | Hit rate | tg{GENERATED} | Of resident | Goal | pp{PROMPT} | Of resident |")
            print("|---|" + "---:|" * 6)
            for name, scales in ROUTINGS.items():
                route(engine, file, scales)
                decode, prefill = (measure(engine, *test, args.repetitions) for test in ((1, GENERATED), (PROMPT, 1)))
                missed = decode.misses * statistics.fmean(cache.slot_bytes for cache in caches)
                cells = f"{decode.hit_rate:.1%} | {decode.rate:,.1f} | {decode.rate / resident[0]:.0%}"
                cells += f" | {1 / (1 / resident[0] + 1.25 * missed / bus):,.1f}"
                print(f"| {name} | {cells} | {prefill.rate:,.0f} | {prefill.rate / resident[1]:.0%} |", flush=True)
        peak = format_size(1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
        print(f"\nDevice memory: {format_size(memory['total'])}. Host: {format_size(memory['host'])} planned", end="")
        print(f", and a resident set of at most {peak}", flush=True)
        if args.llama_bench:
            print(peer_rates(args.llama_bench, file, args.budget, args.repetitions))


if __name__ == "__main__":
    main()
