"""Recognising the files that people mistake for a GGUF model."""

import os
from pathlib import Path

from vkbackend.messages import printable

_OLD_GGML_MAGICS = (b"lmgg", b"fmgg", b"tjgg", b"algg")


def is_lfs_pointer(start: bytes) -> bool:
    return start.startswith(b"version https://git-lfs")


def download_marker(path: Path) -> str | None:
    """The name of a file which shows that `path` is still being downloaded."""
    # aria2 makes a file at its full size and then fills it in; a browser gives it its name only at the end.
    suffixes = (".aria2",) if os.path.exists(path) else (".part", ".crdownload", ".download")
    return next((path.name + suffix for suffix in suffixes if os.path.exists(f"{path}{suffix}")), None)


def explain_foreign_file(start: bytes) -> str:
    """What a file that begins with `start`, and not with the GGUF magic, is, and what to do about it."""
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not start:
        return "is empty; download it again"
    if b"GGUF".startswith(start) or not start.strip(b"\0"):
        return "looks like an unfinished download; download it again"
    if is_lfs_pointer(start):
        return "is a Git LFS pointer, not the model; run `git lfs pull` in its repository, or use -hf"
    if text.startswith((b"<!doctype", b"<html", b"<head", b"<!--", b"<?xml")):
        return "is an HTML page, not the model; download it from the file's direct link, or use -hf"
    if start.startswith(_OLD_GGML_MAGICS):
        return "is in the old GGML format; download a GGUF version of the model"
    if start[4:9] == b"\0\0\0\0{":
        return "is a safetensors file, not GGUF; convert its folder with `vkinfer convert FOLDER OUT.gguf`"
    if start.startswith(b"PK\x03\x04"):
        return "is a zip archive or PyTorch checkpoint, not GGUF; download a GGUF version of the model"
    if start.startswith(b"\xff\xfeG\0G\0U\0F\0"):
        return "was saved as text, as PowerShell's > does; download it again with `curl.exe -L -o FILE`, or use -hf"
    if (line := start.decode("latin-1").strip().partition("\n")[0].strip()).isascii() and line.isprintable() and line:
        # A download that was refused, or whose redirection wasn't followed, saves the server's answer.
        return f"is not a GGUF file, but text that begins '{printable(line, 60)}'; download it again, or use -hf"
    return "is not a GGUF file; pass a model whose name ends in .gguf"
