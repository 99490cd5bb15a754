#!/usr/bin/env python3
"""Measure what --prompt-cache adds to a long prefill, and how much sooner the prompt comes back from the file.

    bench_saving.py MODEL [-p 262144] [-r 3] [--folder DIR] [-ctk TYPE] [-ub N]

Write MODEL with `shape_model.py qwen35-2b MODEL`. Each time runs from sending the prompt to having its first token,
on a model that was just loaded. A short round comes first, untimed, since it compiles the kernels.
"""

import argparse
import os
import statistics
import tempfile
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

import vkbackend
from vkalloc import format_size
from vkbackend.formats.gguf.file import GGUFFile


class Sample(NamedTuple):
    seconds: float
    closing_seconds: float
    """Closing waits until the file is on the disk."""
    cached: int
    text: str


def measure(model: Path, ids: list[int], settings: dict[str, Any], file: Path | None) -> Sample:
    with vkbackend.load(model, ctx_size=len(ids), ctx_checkpoints=0, prompt_cache=file, **settings) as loaded:
        # This raises an idle card's clock, and leaves the file alone.
        loaded.complete(ids[:16384][::-1], max_tokens=1, cache_prompt=False)
        start = perf_counter()
        reply = loaded.complete(ids, max_tokens=1, temperature=0)
        answered = perf_counter()
    return Sample(answered - start, perf_counter() - answered, reply.cached_tokens, reply.text)


def drop_from_page_cache(file: Path) -> None:
    with file.open("rb") as opened:
        os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def one_round(model: Path, ids: list[int], settings: dict[str, Any], file: Path) -> dict[str, Sample]:
    file.unlink(missing_ok=True)
    samples = {"Prefill": measure(model, ids, settings, None)}
    samples["Prefill, saving"] = measure(model, ids, settings, file)
    samples["Restore, from the page cache"] = measure(model, ids, settings, file)
    if hasattr(os, "posix_fadvise"):
        drop_from_page_cache(file)
        samples["Restore, from the disk"] = measure(model, ids, settings, file)
    return samples


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("-p", "--tokens", type=int, default=262144)
    parser.add_argument("-r", "--repetitions", type=int, default=3)
    parser.add_argument("--folder", help="where the file goes; by default, the system's temporary folder")
    parser.add_argument("-ctk", "--cache-type", default="f16", help="of keys and values")
    parser.add_argument("-ub", "--ubatch-size", type=int, default=512)
    args = parser.parse_args()
    with GGUFFile(args.model, header_only=True) as header:
        vocabulary = header.tensors["token_embd.weight"].shape[0]
    ids = np.random.default_rng(0).integers(0, vocabulary, args.tokens).tolist()
    settings = {"cache_type_k": args.cache_type, "cache_type_v": args.cache_type, "ubatch_size": args.ubatch_size}
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        file = Path(folder, "prompt.ctx")
        one_round(args.model, ids[:16384], settings, file)
        rounds = [one_round(args.model, ids, settings, file) for _ in range(args.repetitions)]
        size = file.stat().st_size

    print(f"{args.tokens:,} tokens, {args.cache_type} cache, a file of {format_size(size)}, medians of {len(rounds)}\n")
    print("| Run | Seconds | Beside the prefill | Closing | Tokens kept | Same token |\n|---|---:|---:|---:|---:|---|")
    plain = statistics.median(each["Prefill"].seconds for each in rounds)
    for name in rounds[0]:
        samples = [each[name] for each in rounds]
        seconds = statistics.median(sample.seconds for sample in samples)
        closing = statistics.median(sample.closing_seconds for sample in samples)
        beside = f"{plain / seconds:.1f} times as fast" if name.startswith("Restore") else f"{seconds / plain - 1:+.1%}"
        same = "yes" if all(each[name].text == each["Prefill"].text for each in rounds) else "no"
        kept = min(sample.cached for sample in samples)
        print(f"| {name} | {seconds:.2f} | {beside} | {closing:.2f} | {kept:,} | {same} |")


if __name__ == "__main__":
    main()
