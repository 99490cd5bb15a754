"""The SPIR-V that ships is fresh and valid, and its interface is read correctly."""

import json
import subprocess

import pytest

import build_shaders
import glslang
from tests.support.tools import require
from vkbackend.device.spirv import Shader

VARIANTS = list(build_shaders.variants())


@pytest.fixture
def compiler():
    require((glslang.prefix() / "lib" / "libglslang.so").exists(), f"glslang in {glslang.prefix()}")
    return glslang.Glslang()


def shipped(variant):
    return (build_shaders.OUTPUT / variant.file_name).read_bytes()


def test_the_manifest_matches_the_sources():
    assert json.loads(build_shaders.MANIFEST.read_text()) == build_shaders.manifest(), "run `make shaders`"
    assert {path.name for path in build_shaders.OUTPUT.glob("*.spv")} == {variant.file_name for variant in VARIANTS}


def test_a_new_build_gives_the_same_bytes(compiler):
    stale = [variant.file_name for variant in VARIANTS if compiler.compile(*variant[1:]) != shipped(variant)]
    assert stale == [], "run `make shaders`"


def test_every_file_is_valid_for_its_vulkan_version():
    validator = glslang.prefix() / "bin" / "spirv-val"
    require(validator.exists(), f"spirv-val in {glslang.prefix()}")
    for variant in VARIANTS:
        version = "vulkan1.1" if ".baseline." in variant.file_name else "vulkan1.3"
        command = [validator, "--target-env", version, build_shaders.OUTPUT / variant.file_name]
        done = subprocess.run(command, capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, ""), variant.file_name


def test_baseline_kernels_ask_nothing_of_a_device():
    for variant in (variant for variant in VARIANTS if ".baseline." in variant.file_name):
        shader, words = Shader(variant.file_name, shipped(variant)), memoryview(shipped(variant)).cast("I")
        # After the header comes OpCapability Shader, and then no other capability.
        assert list(words[5:7]) == [0x20011, 1] and words[7] != 0x20011, variant.file_name
        assert shader.push_size <= 128 and len(shader.bindings) <= 8, variant.file_name


def test_an_interface_is_read_from_the_specialized_code(compiler):
    source = """#version 450
        layout(local_size_x_id = 0) in;
        layout(constant_id = 3) const uint ROWS = 2;
        layout(constant_id = 4) const bool DOUBLE = false;
        const uint SAME_ROWS = ROWS;
        layout(push_constant) uniform Parameters { float scale; uvec4 ends; } p;
        layout(binding = 0) readonly buffer x_as_float { float x[]; };
        layout(binding = 1) buffer y_as_float { float y[]; };
        shared vec4 tile[(DOUBLE ? 2 : 1) * (SAME_ROWS + 1)];
        shared mat2x4 octets[3];
        void main() { y[p.ends.x] = x[0] * p.scale + tile[p.ends.y].x + octets[p.ends.z][0].x + SAME_ROWS; }"""
    shader = Shader("example", compiler.compile(source, 1, 3))
    assert (shader.bindings, shader.written_slots) == ({"x": 0, "y": 1}, {1})
    layout = {name: (offset, encoding.format) for name, (offset, encoding) in shader.parameters.items()}
    assert (layout, shader.push_size) == ({"scale": (0, "<1f"), "ends": (16, "<4I")}, 32)
    assert shader.shared_bytes({}) == 3 * 16 + 96
    assert shader.shared_bytes({"ROWS": 9, "DOUBLE": 1}) == 20 * 16 + 96
