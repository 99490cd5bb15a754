"""Lets a software driver run the kernels that rely on NVIDIA's layout of matrices.

Every 32 threads of a workgroup pose as a subgroup, and multiply their matrices through shared memory.
"""

import re
from dataclasses import replace
from functools import cache

import build_shaders
from glslang import Glslang
from vkbackend.device.spirv import Shader
from vkbackend.kernels import builder

_KERNELS = (
    "attention_direct",
    "attention_wide",
    "attention_decode",
    "attention_decode_fused",
    "matmul_tall",
    "matmul_broad",
    "matmul_direct",
    "matmul_small_direct",
)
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
uint shuffled(uint value, uint lane) {
    barrier();
    operands[gl_LocalInvocationIndex][0].xy = unpackFloat2x16(value);
    barrier();
    return packFloat2x16(operands[gl_LocalInvocationIndex / 32 * 32 + lane][0].xy);
}
float shuffled(float value, uint lane) { return uintBitsToFloat(shuffled(floatBitsToUint(value), lane)); }
#define STORE_RESULTS(source, target, at, stride, order) for (uint e = 0; e < 4; ++e) \\
    target[(at) + (2 * LANE + e % 2) * (stride) + OWN_LINE / 4 + e / 2 * 2][OWN_LINE % 4] = source[e]
#define LOAD_WEIGHTS(target, source, at, stride, order) for (uint e = 0; e < 8; ++e) \\
    target[e] = unpackFloat2x16(source[(at) + (OWN_LINE + e / 4 * 8) * (stride) + e / 2 % 2][LANE])[e % 2]
"""
_REPLACEMENTS = {
    r"#define Weights .*\n#define Tokens .*\n#define Results .*\n": _MATRICES,
    r"\[\[unroll\]\]": "[[dont_unroll]]",  # or each barrier would take a second to compile
    r"(#define REPEAT_\d+\(i, count, BODY\)).*": r"\1 [[dont_unroll]] for (uint i = 0; i < count; ++i) { BODY }",
    "coopMatMulAdd": "multiply_add",
    r"coopMatLoad\(weights\b": "LOAD_WEIGHTS(weights",
    r"coopMatStore\(sums": "STORE_RESULTS(sums",
    r"subgroupShuffle\(": "shuffled(",
    "gl_SubgroupID": "(gl_LocalInvocationIndex / 32)",
    "gl_SubgroupInvocationID": "(gl_LocalInvocationIndex % 32)",
    r"void sync_subgroup\(\) {": "void sync_subgroup() { barrier(); return;",
}


@cache
def _emulated(kernel, build):
    source = next(each.source for each in build_shaders.variants() if each.file_name == f"{kernel}.{build}.spv")
    for pattern, replacement in _REPLACEMENTS.items():
        source = re.sub(pattern, replacement, source)
    return Shader(kernel, Glslang().compile(source, 3, 6))


def emulate_known_layout(rig, monkeypatch):
    """The driver's own subgroups need 8 threads or more. The validation layers object to so much shared memory."""
    load_shader, real = builder.load_shader, rig.target.capabilities

    def load(name, build):
        if name in _KERNELS:
            return _emulated(name, build)
        # A faster build would take the driver's subgroups for ones of 32.
        return load_shader(name, re.sub(r"^\w+", "baseline", build)) or load_shader(name, build)

    monkeypatch.setattr(builder, "load_shader", load)
    monkeypatch.setattr("vkbackend.device.gate.check_pipeline", lambda *_: None)
    posing = replace(
        real,
        limits=replace(real.limits, max_compute_shared_memory_size=64 << 10),
        subgroup_range=(32, 32),
        default_subgroup_size=32,
        max_subgroups=8,
        matrix_shape=(16, 16, 16),
        has_matrix_conversions=True,
        has_known_matrix_layout=True,
    )
    rig.target = replace(rig.target, capabilities=posing)
