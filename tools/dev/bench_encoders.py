#!/usr/bin/env python3
"""Compare embeddings, and the first token after an image, with llama-server: through HTTP and timed by the client.

    bench_encoders.py --llama-server PATH --work FOLDER [-r 5] [CASE ...]

Both servers get the same requests, one after the other. A first round is left out, since it compiles the kernels.
No text or image is sent twice, so neither server's cache can help.
"""

import argparse
import base64
import http.client
import io
import json
import socket
import statistics
import string
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

import shape_model
import shape_projector
from bench_traffic import running_server
from compare_speed import CHECKOUT
from shapes import SHAPES

_TEXTS_A_REQUEST = 100
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)


class Case(NamedTuple):
    shape: str
    weights: str
    texts: int = 0
    side: int = 0
    """Of the image, in pixels."""
    most_letters: int = 250
    """A generated vocabulary has about a token for each."""


CASES = {
    "bert": Case("bert-22m", "F16", texts=1000),
    "qwen3": Case("qwen3-embedding-600m", "Q8_0", texts=1000),
    "qwen35": Case("qwen35-2b", "Q4_K_M", side=1024),
    "gemma3": Case("gemma3-4b", "Q4_K_M", side=1024),
    "gemma4": Case("gemma4moe-26b", "Q4_K_M", side=1024),
}
# These show that the script works, on a driver that is too slow for the others.
TINY_CASES = {
    "tiny-bert": Case("bert-tiny", "F16", 20, most_letters=60),
    "tiny-qwen35": Case("qwen35-tiny", "F16", 0, 128),
}


def write_files(case: Case, work: Path) -> list[object]:
    """Returns the flags that load them."""
    work.mkdir(parents=True, exist_ok=True)
    if not (model := work / f"{case.shape}-{case.weights}-encoders.gguf").exists():
        shape_model.write(replace(SHAPES[case.shape], sees=int(bool(case.side))), model, case.weights)
    if not case.side:
        return ["-m", model, "--embeddings"]
    if not (projector := work / f"mmproj-{case.shape}.gguf").exists():
        shape_projector.write(shape_projector.ENCODERS[case.shape], projector)
    (template := work / "chatml.jinja").write_text(_TEMPLATE)
    return ["-m", model, "--mmproj", projector, "--chat-template-file", template, "-c", 8192, "-np", 1]


def call(port: int, path: str, body: bytes | None = None) -> Any:
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST" if body else "GET", path, body, {"Content-Type": "application/json"})
        if (response := connection.getresponse()).status != 200:
            raise ConnectionError(f"{path} answered {response.status}: {response.read().decode()}")
        return json.load(response)


@contextmanager
def running_peer(program: Path, case: Case, flags: list[object]) -> Iterator[int]:
    """Yields its port. For texts it gets enough slots to fill its batches."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    wide = ["-np", 32, "-c", 32 * 512, "-b", 2048, "-ub", 2048] if case.texts else []
    command = [program, *flags, *wide, "-fa", "on", "--cache-ram", 0, "--host", "127.0.0.1", "--port", port]
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with suppress(ConnectionError):
                    call(port, "/health")
                    break
                time.sleep(0.1)
            else:
                sys.exit(f"llama-server didn't start; run it to see why: {' '.join(map(str, command))}")
            yield port
        finally:
            process.terminate()


def requests_of(case: Case, seed: int) -> tuple[str, list[bytes]]:
    """Returns one round's route and bodies."""
    if case.side:
        pixels = np.random.default_rng(seed).integers(0, 256, (case.side // 8, case.side // 8, 3), np.uint8)
        Image.fromarray(pixels).resize((case.side, case.side)).save(file := io.BytesIO(), "JPEG")
        url = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
        content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What is this?"}]
        body = {"messages": [{"role": "user", "content": content}], "max_tokens": 1, "temperature": 0}
        return "/v1/chat/completions", [json.dumps(body).encode()]
    random, letters = Random(seed), string.ascii_lowercase + " " * 5
    texts = ["".join(random.choices(letters, k=random.randint(8, case.most_letters))) for _ in range(case.texts)]
    parts = (texts[first : first + _TEXTS_A_REQUEST] for first in range(0, len(texts), _TEXTS_A_REQUEST))
    return "/v1/embeddings", [json.dumps({"input": part, "encoding_format": "base64"}).encode() for part in parts]


def measure(port: int, case: Case, rounds: int) -> tuple[float, int]:
    """Returns a round's median seconds, and the last one's tokens."""
    samples = []
    for seed in range(rounds + 1):
        path, bodies = requests_of(case, seed)
        started = time.perf_counter()
        tokens = sum(call(port, path, body)["usage"]["prompt_tokens"] for body in bodies)
        samples.append(time.perf_counter() - started)
    return statistics.median(samples[1:]), tokens


def main() -> None:
    cases = CASES | TINY_CASES
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", default=list(CASES), help=", ".join(cases))
    parser.add_argument("--llama-server", required=True, type=Path, metavar="PATH")
    parser.add_argument("--work", required=True, type=Path, metavar="FOLDER", help="where the models are kept")
    parser.add_argument("-r", "--rounds", type=int, default=5)
    args = parser.parse_args()
    if unknown := [name for name in args.cases if name not in cases]:
        parser.error(f"there is no case {unknown[0]}; choose from {', '.join(cases)}")
    print("| Case | Tokens | Milliseconds | llama-server's tokens | Milliseconds | Ratio |\n|---|" + "--:|" * 5)
    for name in args.cases:
        flags = write_files(case := cases[name], args.work)
        with running_server(CHECKOUT, *flags) as port:
            ours, tokens = measure(port, case, args.rounds)
        with running_peer(args.llama_server, case, flags) as port:
            theirs, their_tokens = measure(port, case, args.rounds)
        cells = f"{tokens:,} | {ours * 1e3:,.0f} | {their_tokens:,} | {theirs * 1e3:,.0f} | {theirs / ours:.2f}"
        print(f"| {name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
