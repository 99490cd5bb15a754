"""`vkinfer run`: complete a prompt."""

import argparse
import sys
from collections.abc import Mapping
from contextlib import closing
from typing import Any

from vkalloc import format_size
from vkbackend.engine.completion import Completion, check_prompt
from vkbackend.engine.engine import Engine
from vkbackend.engine.plan import make_plan
from vkbackend.engine.settings import checked, whole_number
from vkbackend.formats.gguf_file import GGUFFile
from vkbackend.text import Tokenizer
from vkinfer import flags
from vkinfer.output import emit, note, output_file, versioned_json
from vkinfer.progress import ProgressBar

_REPORTED = ("settings", "memory", "routes", "programs", "longest_submission_ms")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--report", metavar="FILE", help="write settings, memory and timings as JSON")
    flags.add_model(parser)
    flags.add_prompt(parser)
    group = flags.add_sampling(parser)
    group.add_argument(
        "-n", "--n-predict", "--predict", default=-1, metavar="N", help="tokens to generate (default: -1, to the end)"
    )
    group.add_argument(
        "-r", "--reverse-prompt", action="append", default=[], metavar="TEXT", help="stop before this text"
    )
    flags.add_settings(parser)


def run(args: argparse.Namespace) -> None:
    settings, sampling = flags.settings_of(args), flags.sampling_of(args)
    count = checked("-n", args.n_predict, whole_number(-2))
    text = flags.prompt_text(args)
    with (
        output_file("--report", args.report, (args.model, args.file)) as report_draft,
        ProgressBar() as progress,
        GGUFFile(flags.model_path(args, progress)) as file,
    ):
        plan = make_plan(file, settings)
        tokenizer = Tokenizer(plan.metadata)
        ids = tokenizer.encode(text)
        check_prompt(ids, plan, flags.prompt_name(args))
        completion = Completion(tokenizer, ids, sampling, args.reverse_prompt)
        with Engine(file, plan, progress) as engine:
            progress.clear()
            note(_loaded(engine.report()))
            _print_completion(completion, engine, None if count < 0 else count, progress)
            report = engine.report()
        if completion.context_full:
            note(f"warning: stopped because the context of {plan.ctx_size:,} tokens is full; raise -c to go on")
        note(_timings(completion))
        if report_draft:
            report_draft.write_text(versioned_json(_report(report, completion)) + "\n", "utf-8")


def _print_completion(completion: Completion, engine: Engine, max_tokens: int | None, progress: ProgressBar) -> None:
    last = "\n"
    try:
        with closing(completion.pieces(engine, max_tokens, progress)) as pieces:
            for last in pieces:
                progress.clear()
                emit(last, end="")
    finally:
        progress.clear()
        # A pipe or a file gets the continuation exactly, but the next note still starts on a line of its own.
        if not last.endswith("\n"):
            (emit if sys.stdout and sys.stdout.isatty() else note)("")


def _loaded(report: Mapping[str, Any]) -> str:
    return (
        "{device}: {kernels} kernels, context {ctx_size:,}, {cache_type_k}/{cache_type_v} cache, ".format_map(
            report["settings"]
        )
    ) + format_size(report["memory"]["total"])


def _timings(completion: Completion) -> str:
    def part(name: str, tokens: int, rate: float | None) -> str:
        return f"{name}: {tokens:,} token{'s' * (tokens != 1)}" + (f", {rate:,.1f} a second" if rate else "")

    prompt = part("prompt", len(completion.ids), completion.prompt_per_second)
    return f"{prompt}; {part('generated', completion.generated, completion.generated_per_second)}"


def _report(engine_report: Mapping[str, Any], completion: Completion) -> dict[str, Any]:
    return {name: engine_report[name] for name in _REPORTED} | {
        "prompt_tokens": len(completion.ids),
        "generated_tokens": completion.generated,
        "prompt_per_second": completion.prompt_per_second,
        "generated_per_second": completion.generated_per_second,
    }
