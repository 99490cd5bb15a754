#!/usr/bin/env python3
"""Compare the automatic split of decode attention's keys with every forced one, on whole steps of one loaded model.

bench_splits.py MODEL [--cache f16] [--depths 1024,4096,...]
"""

import argparse
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from bench_rows import drafted_steps, loaded
from vkbackend.engine.engine import Engine
from vkbackend.engine.model_runner import Step
from vkbackend.graph.program import Program
from vkbackend.kernels.step_shape import StepShape
from vkbackend.planning.step_graphs import Output

FORCED = (4, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)
ROWS = (1, 3)
ROUNDS, STEPS_IN_A_SAMPLE = 5, 4


def programs_for(engine: Engine, shape: StepShape) -> tuple[int, list[Program]]:
    """The automatic count; and a step with it, then with each forced one."""
    steps, graphs = engine.runner.steps, []
    for splits in (None, *FORCED):
        steps.target = replace(steps.target, kv_splits=splits)
        graphs.append(steps.step(shape, Output.HIDDEN_ROWS))
    engine.device.prepare([dispatch.pipeline for g in graphs for dispatch in g.dispatches])
    return graphs[0].kv_splits, [Program(engine.runner.memory, g.dispatches) for g in graphs]


def seconds(engine: Engine, program: Program) -> float:
    started = time.perf_counter()
    engine.device.wait(max(program.submit() for _ in range(STEPS_IN_A_SAMPLE)))
    return (time.perf_counter() - started) / STEPS_IN_A_SAMPLE


def compare(engine: Engine, depth: int, rows: int, step: Step) -> str:
    chosen, programs = programs_for(engine, step.shape)
    engine.runner.describe(step)
    # In turns, so that a drifting clock favours none. The first round wakes the card.
    rounds = [[seconds(engine, program) for program in programs] for _ in range(1 + ROUNDS)][1:]
    for program in programs:
        program.release()
    automatic, *forced = np.median(rounds, axis=0)
    best, count = min(zip(forced, FORCED, strict=True))
    return f"| {depth:,} | {rows} | {chosen} | {1000 * automatic:.3f} | {count} | {best / automatic:.3f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--cache", default="f16")
    parser.add_argument("--depths", default="1024,4096,16384,32768,131072")
    args = parser.parse_args()
    depths = [int(depth) for depth in args.depths.split(",")]
    settings = {"cache_type_k": args.cache, "cache_type_v": args.cache, "spec_type": "ngram", "spec_draft_n_max": 2}
    # The most splits need the most scratch, which then serves the others.
    with loaded(args.model, ctx_size=max(depths) + 384, kv_splits=max(FORCED), **settings) as engine:
        print("| Depth | Rows | Automatic | Milliseconds | Best forced | Speed beside it |\n" + "|--:" * 6 + "|")
        for depth in depths:
            for rows, step in zip(ROWS, drafted_steps(engine, depth, ROWS), strict=True):
                print(compare(engine, depth, rows, step), flush=True)
            while not engine.idle:
                engine.step()


if __name__ == "__main__":
    main()
