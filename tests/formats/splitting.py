"""Splitting a model with llama.cpp's own tool."""

import subprocess

from tests.support.tools import peer_program


def split(model, prefix, tensors_a_part, *flags):
    """The paths of the parts, in order."""
    command = [peer_program("llama-gguf-split"), "--split-max-tensors", str(tensors_a_part), *flags, model, prefix]
    subprocess.run(command, check=True, capture_output=True)
    return sorted(prefix.parent.glob(f"{prefix.name}-*-of-*.gguf"))
