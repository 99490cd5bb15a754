"""Recognising the files that people mistake for a GGUF model."""

_OLD_GGML_MAGICS = (b"lmgg", b"fmgg", b"tjgg", b"algg")


def is_lfs_pointer(start: bytes) -> bool:
    return start.startswith(b"version https://git-lfs")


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
    return "is not a GGUF file; pass a model whose name ends in .gguf"
