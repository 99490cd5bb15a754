"""Some drivers advertise an operation and get it wrong. So a fast tier is compared with `baseline`, once a driver."""

import json
import logging
from dataclasses import replace
from functools import cache
from hashlib import sha256
from importlib.resources import files

import numpy as np
from numpy.typing import NDArray

from vkbackend.device.capabilities import Tier
from vkbackend.device.physical import list_devices
from vkbackend.device.store import StoredFile
from vkbackend.engine.plan import Plan
from vkbackend.engine.planning import make_plan
from vkbackend.engine.workbench import Workbench
from vkbackend.errors import DeviceLost, Error, OutOfDeviceMemory
from vkbackend.formats.gguf_file import GGUFFile
from vkbackend.kernels.attention import attention
from vkbackend.kernels.builder import StepShape
from vkbackend.kernels.cache import CacheFormat
from vkbackend.kernels.delta import delta_net
from vkbackend.kernels.product import Projection, project, swiglu
from vkbackend.kernels.rows import Norm, copy
from vkbackend.kernels.target import Target

_log = logging.getLogger("vkbackend")
_TOLERANCE = 3e-2
_WIDTH, _BATCH, _DEPTH = 256, 32, 200


def verified(file: GGUFFile, plan: Plan) -> Plan:
    """This plan, or one on the next tier that computes correctly here."""
    # A software driver is what our own tests run on, and takes a minute to compile the check.
    while plan.tier > Tier.BASELINE and plan.capabilities.kind != "cpu" and not _is_correct(plan.steps.target):
        fault, lower = (
            f"the {plan.tier.label} kernels give wrong results on {plan.capabilities.name}",
            Tier(plan.tier - 1),
        )
        if plan.settings.kernels != "auto":
            raise Error(f"{fault}; update the driver, or use --kernels {lower.label}")
        _log.warning("%s, so the slower %s kernels are used; update the driver", fault, lower.label)
        plan = replace(make_plan(file, replace(plan.settings, kernels=lower.label)), settings=plan.settings)
    return plan


def _is_correct(target: Target) -> bool:
    device = target.capabilities
    features = device.has_matrix_conversions, device.fast_integer_dot
    key = sha256(repr((target.tier, target.tuning, features, _shader_sources())).encode()).hexdigest()[:16]
    stored = StoredFile(device, f"self-check-{key}")
    if (verdict := stored.read()) is None:
        _log.info("checking the %s kernels against baseline, once for this driver", target.tier.label)
        # The user's limits could forbid the check's own tensors, and say nothing about the driver.
        limits = next(each.limits for each in list_devices() if each.index == device.index)
        fast = Target(replace(device, limits=limits), target.tier, target.tuning)
        verdict = json.dumps(_agrees_with_baseline(fast)).encode()
        stored.write(verdict)
    return verdict == b"true"


@cache
def _shader_sources() -> bytes:
    return files("vkbackend.kernels").joinpath("spirv").joinpath("manifest.json").read_bytes()


def _agrees_with_baseline(target: Target) -> bool:
    expected = _results(replace(target, tier=Tier.BASELINE))
    try:
        results = _results(target)
    except (OutOfDeviceMemory, DeviceLost):  # these may pass, and a verdict is kept
        raise
    except Error as error:  # a driver that can't compile or run a kernel
        _log.info("%s", error)
        return False
    pairs = zip(results, expected, strict=True)
    return all(np.linalg.norm(ours - right) <= _TOLERANCE * np.linalg.norm(right) for ours, right in pairs)


def _results(target: Target) -> list[NDArray[np.float32]]:
    """Every kernel family that differs between tiers, for a batch, a handful of tokens and one."""
    bench = Workbench(target)
    x, norm = bench.noise(_BATCH, _WIDTH), Norm(bench.noise(1, _WIDTH), 1e-5)
    mixed = [bench.matrix(48, _WIDTH, name) for name in ("Q4_K", "Q6_K", "Q8_0")]
    gate, up = bench.matrix(64, _WIDTH, "Q4_0"), bench.matrix(64, _WIDTH, "F16")
    qkv, heads = bench.noise(_BATCH, 6 * 64), bench.attention(4, CacheFormat(1, 64, ("f16", "q8_0")), 256)
    delta_inputs, delta = bench.noise(_BATCH, 7 * 128), bench.delta_net(1, 2)
    steps = []
    for rows in (_BATCH, 4, 1):
        g = bench.builder(StepShape(rows, depth=256))
        outputs = [
            project(g, x.slice(0, rows), *mixed, norm=norm).tensor,
            swiglu(g, x.slice(0, rows), gate, up, norm=norm),
            attention(g, Projection(qkv.slice(0, rows), (0, 256, 320)), heads),
            delta_net(g, Projection(delta_inputs.slice(0, rows), (0, 512, 768, 800)), delta),
        ]
        kept = [bench.shared(y.rows, y.width) for y in outputs]
        for y, place in zip(outputs, kept, strict=True):
            copy(g, y, place, y.size)
        steps.append((g, list(zip(kept, outputs, strict=True))))
    bench.place(g for g, _ in steps)
    results = []
    with bench:
        for g, places in steps:
            bench.set_step(_DEPTH, g.shape.rows)
            bench.run(g)
            results += [bench.read(place, like=y) for place, y in places]
    return results
