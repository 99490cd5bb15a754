"""Small seeded models, and llama.cpp's logits for them. Both are made once and kept between runs."""

import hashlib
import inspect
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

import peer_logits
import shape_contents
import shape_model
import shapes
from tests.support.tools import cache_dir, peer_prefix, require


def tiny_model(shape_name: str, mix: str = "Q4_K_M", seed: int = 0, *, header_only: bool = False, **changes) -> Path:
    """A GGUF file of one of `shape_model.SHAPES`, with `changes` to its fields. It is shared: don't alter it."""
    shape = replace(shape_model.SHAPES[shape_name], **changes)
    key = _digest(
        Path(shape_model.__file__),
        *map(_digest, (Path(shapes.__file__), Path(shape_contents.__file__))),
        shape,
        mix,
        seed,
        header_only,
    )
    path = cache_dir() / f"{shape_name}-{key}.gguf"
    return _made_once(path, lambda draft: shape_model.write(shape, draft, mix, seed, header_only))


def made_from(source: Path, label: str, make: Callable[[Path], object], maker=None) -> Path:
    """A file that `make` derives from one of ours, kept beside it until the file of `make`, or of `maker`, changes."""
    return _made_once(source.with_suffix(f".{label}-{_digest(Path(inspect.getfile(maker or make)))}.gguf"), make)


def peer_logits_for(
    path: Path, ids: Sequence[int], kv: str = "f32", yarn: tuple[float, int] | None = None
) -> np.ndarray:
    """llama.cpp's float32 logits, [len(ids), vocab]. Give it 32 ids or more: below that it rounds to int8."""
    id_list = ",".join(str(int(token)) for token in ids)
    options = ["--kv", kv, *(["--yarn", str(float(yarn[0])), str(int(yarn[1]))] if yarn else [])]

    def run_peer(draft: Path) -> None:
        # A process of its own, as llama.cpp aborts on some errors and brings its own Vulkan loader.
        subprocess.run([sys.executable, peer_logits.__file__, path, id_list, draft, *options], check=True)

    return peer_result(path, (id_list, options), run_peer)


def carried_results() -> str | None:
    """A folder for llama.cpp's results, to carry them to a host without it. So tests ask for them before they skip."""
    return os.environ.get("VKINFER_PEER_LOGITS")


def peer_result(path: Path, arguments: object, run_peer: Callable[[Path], object]) -> np.ndarray:
    """The array that `run_peer` saves for this file and these arguments."""

    def run(draft: Path) -> None:
        require((peer_prefix() / "lib" / "libllama.so").exists(), f"llama.cpp's library in {peer_prefix()}")
        run_peer(draft)

    folder = Path(carried_results() or cache_dir())
    key = _digest(Path(path), arguments, _digest(Path(peer_logits.__file__)))
    return np.load(_made_once(folder / f"peer-logits-{key}.npy", run))


def _digest(file: Path, *arguments: object) -> str:
    digest = hashlib.sha256(repr(arguments).encode())
    with file.open("rb") as stream:
        while chunk := stream.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()[:20]


def _made_once(path: Path, make: Callable[[Path], object]) -> Path:
    """Parallel workers at worst both make the file. The first link wins, so none sees it half made or replaced."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            make(draft)
            with suppress(FileExistsError):
                os.link(draft, path)
    return path
