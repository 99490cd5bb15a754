#!/usr/bin/env python3
"""Time `vkinfer run` on a prompt of over a million tokens, within the limits of a Strix Halo on Windows.

    bench_long_job.py --work FOLDER [--release FOLDER] [--tokens 1100000]

The time is that of the report: up to the first generated token, with the building of pipelines.
"""

import argparse
import json
import sys
from pathlib import Path

from compare_speed import CHECKOUT, ROWS, Failure, released, vkinfer, write_models
from vkbackend.formats.gguf.file import GGUFFile
from vkbackend.text.tokenizer import Tokenizer

ROW = ROWS["qwen35-2b"]
FLAGS = (
    *("-c", 2097152, "-ub", 512, "-ctk", "q8_0", "-ctv", "q8_0", "--limits", "strix-halo-windows"),
    *("--rope-scaling", "yarn", "--rope-scale", 8, "--yarn-orig-ctx", 262144),
)


def write_prompt(model: Path, tokens: int, path: Path) -> None:
    """Whole copies of the tests' prose, with at least that many tokens."""
    prose = (CHECKOUT / "tests" / "data" / "prose.txt").read_text("utf-8")
    with GGUFFile(model) as file:
        each = len(Tokenizer(file.metadata).encode(prose))
    path.write_text(prose * -(-tokens // each), "utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--work", required=True, type=Path, metavar="FOLDER", help="where the models are kept")
    parser.add_argument("--release", type=Path, metavar="FOLDER", help="an earlier checkout to compare with")
    parser.add_argument("--tokens", type=int, default=1_100_000)
    args = parser.parse_args()
    write_models([ROW], args.work)
    model, prompt, report = (args.work / name for name in (ROW.file_name, "long-prompt.txt", "long-report.json"))
    write_prompt(model, args.tokens, prompt)
    command = "run", "-m", model, "-f", prompt, "-n", 1, *FLAGS, "--report", report

    def show(label: str) -> None:
        figures = json.loads(report.read_bytes())
        seconds = figures["prompt_tokens"] / figures["prompt_per_second"]
        print(f"{label}: {figures['prompt_tokens']:,} tokens in {seconds:.1f} s", flush=True)

    vkinfer(*command)
    show("This checkout")
    if args.release:
        released(*command, checkout=args.release, work=args.work)
        show("The release")


if __name__ == "__main__":
    try:
        main()
    except (Failure, OSError) as error:
        sys.exit(str(error))
