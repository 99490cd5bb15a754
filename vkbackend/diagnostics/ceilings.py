"""The most that a device reads and computes in a second, measured: what a profile's rates are set against."""

from typing import NamedTuple

from vkbackend.device.capabilities import Tier
from vkbackend.diagnostics.workbench import Workbench
from vkbackend.graph.program import Program
from vkbackend.kernels.builder import make_pipeline
from vkbackend.kernels.target import Target

# Far more than any GPU's cache holds.
_READ_BYTES = 512 << 20
_WORDS_EACH, _CHAINS, _REPEATS = 8, 8, 4


class Ceilings(NamedTuple):
    bytes_per_second: float
    flops_per_second: float


def measure_ceilings(target: Target) -> Ceilings:
    device, bench, threads = target.capabilities, Workbench(target), target.threads(256)
    small = device.kind == "cpu"
    group_bytes = 16 * _WORDS_EACH * threads
    size = min(_READ_BYTES >> (4 if small else 0), target.limits.max_binding, (target.limits.memory_budget or 0) // 4)
    tensors = {"source": bench.noise(max(1, size // group_bytes), group_bytes // 4), "sink": bench.noise(1, 4)}

    integer = target.rounds_batches
    rounds, groups, thread_flops = 16 if small else 2048, 8 * device.cores, 32 if integer else 8
    if target.tier == Tier.COOPMAT and device.matrix_shape:
        m, n, k = device.matrix_shape
        thread_flops = 2 * m * n * k // target.subgroup
    reading, computing = bench.builder(), bench.builder()
    for _ in range(_REPEATS):
        read = make_pipeline(target, "ceiling", threads, READ=True, ROUNDS=_WORDS_EACH)
        reading.add(read, (tensors["source"].rows,), tensors, {}, bytes=tensors["source"].size)
        compute = make_pipeline(target, "ceiling", threads, ROUNDS=rounds, CHAINS=_CHAINS, INTEGER=integer)
        flops = groups * threads * rounds * _CHAINS * thread_flops
        computing.add(compute, (groups,), tensors, {"factor": 0.5}, bytes=0, flops=flops)
    bench.place([reading, computing])
    with bench:
        reads, computes = (Program(bench.memory, g.dispatches) for g in (reading, computing))
        bench.warm_up(computes)
        return Ceilings(
            _REPEATS * tensors["source"].size / bench.seconds(reads), _REPEATS * flops / bench.seconds(computes)
        )
