"""Lets a software driver run the attention kernels that rely on NVIDIA's layout of matrices.

Every 32 threads of a workgroup pose as a subgroup, and multiply their matrices through shared memory.
"""

import re
from dataclasses import replace
from functools import cache

import build_shaders
from glslang import Glslang
from vkbackend.device.spirv import Shader
from vkbackend.kernels import builder

_KERNELS = "attention_direct", "attention_wide"
_MATRICES = """
#define Weights float16_t[8]
#define Tokens float16_t[4]
#define Results vec4
shared f16vec4 operands[THREADS][3];
vec4 multiply_add(Weights a, Tokens b, vec4 sums) {
    const uint own = gl_LocalInvocationIndex;
    barrier();
    operands[own] = f16vec4[](
        f16vec4(a[0], a[1], a[2], a[3]), f16vec4(a[4], a[5], a[6], a[7]), f16vec4(b[0], b[1], b[2], b[3]));
    barrier();
    for (uint t = 0; t < 4; ++t) for (uint e = 0; e < 4; ++e) {
        const uint token = own % 4 * 2 + e % 2;
        sums[e] += dot(vec4(operands[own / 4 * 4 + t][e / 2]), vec4(operands[own / 32 * 32 + 4 * token + t][2]));
    }
    return sums;
}
"""
_REPLACEMENTS = {
    r"#define Weights .*\n#define Tokens .*\n#define Results .*\n": _MATRICES,
    r"\[\[unroll\]\]": "[[dont_unroll]]",  # or each barrier would take a second to compile
    "coopMatMulAdd": "multiply_add",
    "gl_SubgroupID": "(gl_LocalInvocationIndex / 32)",
    "gl_SubgroupInvocationID": "(gl_LocalInvocationIndex % 32)",
    r"void sync_subgroup\(\) {": "void sync_subgroup() { barrier(); return;",
}


@cache
def _emulated(kernel):
    source = next(each.source for each in build_shaders.variants() if each.file_name == f"{kernel}.coopmat2.spv")
    for pattern, replacement in _REPLACEMENTS.items():
        source = re.sub(pattern, replacement, source)
    return Shader(kernel, Glslang().compile(source, 3, 6))


def emulate_known_layout(rig, monkeypatch):
    """The driver's own subgroups need 8 threads or more. The validation layers object to so much shared memory."""
    load_shader, real = builder.load_shader, rig.target.capabilities
    monkeypatch.setattr(
        builder, "load_shader", lambda name, build: _emulated(name) if name in _KERNELS else load_shader(name, build)
    )
    monkeypatch.setattr("vkbackend.device.gate.check_pipeline", lambda *_: None)
    posing = replace(
        real,
        limits=replace(real.limits, max_compute_shared_memory_size=64 << 10),
        subgroup_range=(32, 32),
        default_subgroup_size=32,
        matrix_shape=(16, 16, 16),
        has_matrix_conversions=True,
        has_known_matrix_layout=True,
    )
    rig.target = replace(rig.target, capabilities=posing)
