#!/usr/bin/env python3
"""Measure `vkinfer serve` under traffic, through HTTP and timed by the clients.

    bench_traffic.py --work FOLDER [--release FOLDER] [CASE ...]

Prompts are random token ids, and answers are greedy and streamed. Each client sends its next request when the last
has ended. First, untimed, come one request that holds the shared start and then a short one from each client.
"""

import argparse
import http.client
import json
import os
import re
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

from compare_speed import CHECKOUT, ROWS, release_variables, vkinfer_command, write_models

_ROOM = 2304
_VOCABULARY = range(1000, 30000)
_SCHEMA = {"type": "array", "items": {"type": "string"}, "minItems": 1000}


class Case(NamedTuple):
    row: str
    clients: int
    requests: int
    """Of each client."""
    prompt: tuple[int, int]
    """The least and the most tokens after the shared start."""
    answer: int
    shared: int = 0
    fields: dict[str, Any] | None = None


CASES = {
    "one": Case("llama-8b", 1, 3, (500, 500), 256),
    "crowd": Case("llama-8b", 32, 2, (200, 1800), 200),
    "agents": Case("qwen35moe-35b", 8, 3, (100, 600), 100, shared=8000),
    "schemas": Case("llama-8b", 32, 2, (200, 1800), 200, fields={"json_schema": _SCHEMA, "ignore_eos": False}),
}


class Answer(NamedTuple):
    first_token_seconds: float
    tokens: int
    cached: int


@contextmanager
def running_server(checkout: Path, *flags: object, variables: Mapping[str, str] | None = None) -> Iterator[int]:
    """Yields its port."""
    command = vkinfer_command("serve", *flags, "--host", "127.0.0.1", "--port", 0, checkout=checkout)
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, env={**os.environ, **(variables or {})}
    ) as process:
        assert process.stderr
        try:
            said = []
            for line in process.stderr:
                said.append(line)
                if found := re.match(r"listening on http://[\d.]+:(\d+)", line):
                    break
            else:
                sys.exit(f"the server didn't start:\n{''.join(said)}")
            threading.Thread(target=process.stderr.read, daemon=True).start()
            yield int(found[1])
        finally:
            process.terminate()
            process.wait()


def ask(port: int, case: Case, prompt: list[int], tokens: int) -> Answer:
    request = {"prompt": prompt, "n_predict": tokens, "temperature": 0, "ignore_eos": True, "stream": True}
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        started, body = time.perf_counter(), json.dumps(request | (case.fields or {}))
        connection.request("POST", "/completion", body, {"Content-Type": "application/json"})
        response = connection.getresponse()
        text, waited = response.readline(), time.perf_counter() - started
        last = json.loads((text + response.read()).rpartition(b"\ndata: ")[2])
    if last.get("tokens_predicted") != tokens:
        sys.exit(f"a request didn't get its {tokens} tokens: {last}")
    return Answer(waited, tokens, last["timings"]["cache_n"])


def programs(port: int) -> list[float]:
    """The steps that were recorded and replayed so far, if the server counts them."""
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/metrics")
        text = connection.getresponse().read().decode()
    return [float(count) for count in re.findall(r"^vkinfer:programs_\w+ (\S+)", text, re.MULTILINE)]


def measure(case: Case, checkout: Path, work: Path) -> tuple[float, list[str]]:
    """Returns the tokens a second, and the table's other cells."""
    random = Random(0)
    start = random.choices(_VOCABULARY, k=case.shared)

    def prompt(least: int, most: int) -> list[int]:
        return start + random.choices(_VOCABULARY, k=random.randint(least, most))

    flags = "-m", work / ROWS[case.row].file_name, "-np", case.clients, "-c", case.clients * (case.shared + _ROOM)
    variables = None if checkout == CHECKOUT else release_variables(work)
    with running_server(checkout, *flags, variables=variables) as port, ThreadPoolExecutor(case.clients) as pool:
        ask(port, case, prompt(*case.prompt), case.answer)
        list(pool.map(lambda ids: ask(port, case, ids, 32), [prompt(16, 64) for _ in range(case.clients)]))
        prompts = [[prompt(*case.prompt) for _ in range(case.requests)] for _ in range(case.clients)]
        before, started = programs(port), time.perf_counter()
        by_client = list(pool.map(lambda own: [ask(port, case, ids, case.answer) for ids in own], prompts))
        seconds = time.perf_counter() - started
        steps = [now - then for now, then in zip(programs(port), before, strict=True)]
    answers = [answer for own in by_client for answer in own]
    waits = [answer.first_token_seconds for answer in answers]
    cached = statistics.fmean(min(answer.cached, case.shared) for answer in answers)
    return sum(answer.tokens for answer in answers) / seconds, [
        f"{statistics.median(waits):.2f}, {max(waits):.2f}",
        f"{cached / case.shared:.1%}" if case.shared else "",
        f"{steps[1] / sum(steps):.1%}" if steps else "",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--work", required=True, type=Path, metavar="FOLDER", help="where the models are kept")
    parser.add_argument("--release", type=Path, metavar="FOLDER", help="an earlier checkout to compare with")
    args = parser.parse_args()
    if unknown := [name for name in args.cases if name not in CASES]:
        parser.error(f"there is no case {unknown[0]}; choose from {', '.join(CASES)}")
    write_models([ROWS[CASES[name].row] for name in args.cases], args.work)
    print("| Case | Tokens a second | First token: median, worst (s) | Shared start cached | Replays | Ratio |")
    print("|---|" + "--:|" * 5)
    for name in args.cases:
        rate, cells = measure(CASES[name], CHECKOUT, args.work)
        print(f"| {name} | {rate:,.0f} | {' | '.join(cells)} | |", flush=True)
        if args.release:
            released, cells = measure(CASES[name], args.release.resolve(), args.work)
            print(f"| {name}, release | {released:,.0f} | {' | '.join(cells)} | {rate / released:.3f} |", flush=True)


if __name__ == "__main__":
    main()
