"""Holding a plan against a device: whether it fits, and if not, what would."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from vkalloc import LimitError, format_size
from vkbackend.device.capabilities import Capabilities, Tier
from vkbackend.device.kompute import BorrowedManager
from vkbackend.errors import Error, limits_as_errors
from vkbackend.formats.gguf.file import GGUFFile
from vkbackend.graph.tensor import Role
from vkbackend.kernels.cache import is_quantized
from vkbackend.kernels.target import Target, ceil_div
from vkbackend.messages import printable
from vkbackend.models.slots import TooManySegments
from vkbackend.planning.layout import LARGEST_CONTEXT
from vkbackend.planning.offloading import movable_table_bytes, plan_for
from vkbackend.planning.plan import BUS_BYTES_PER_SECOND, Moved, Plan, Stage
from vkbackend.planning.targets import find_devices, imagine_devices, make_target
from vkbackend.settings import Settings

_log = logging.getLogger("vkbackend")
_LEAST_RETRIED_BLOCK = 1 << 20
# Texts and rows in a step. A decoder starts with the second, since each of its texts has logits and state as well.
_POOLED_STEPS = ((64, 4096), (16, 2048), (4, 0))

Defaults = Callable[[GGUFFile, Plan], Plan]
"""Chooses the settings that the user left out, by what fits."""


def make_plan(
    file: GGUFFile,
    settings: Settings,
    manager: BorrowedManager | None = None,
    defaults: Defaults | None = None,
    listed: Sequence[Capabilities] | None = None,
) -> Plan:
    """Returns a plan that fits the selected devices, or raises the reason why there is none.

    `listed` is an earlier list of the devices, whose free memory then counts.
    """
    with limits_as_errors():
        plan = _required_to_fit(file, _chosen_plan(file, settings, find_devices(settings, manager, listed), defaults))
    _remark_on(file, plan)
    return plan


def draft_plan(file: GGUFFile, settings: Settings, *, present: bool = False, defaults: Defaults | None = None) -> Plan:
    """Returns a plan that may not fit. Limits are taken as given, so the devices need not be `present`."""
    with limits_as_errors():
        return _chosen_plan(file, settings, (find_devices if present else imagine_devices)(settings), defaults)


def replanned(file: GGUFFile, plan: Plan, **changes: Any) -> Plan:
    """Returns the plan for other settings, which moves no further kind of weight to the host. It may not fit."""
    settings = replace(plan.settings, **changes)
    return plan_for(file, settings, *_targets(settings, plan), most=plan.moved)


def plan_on_tiers(file: GGUFFile, plan: Plan, tiers: Sequence[Tier]) -> Plan:
    """Returns the same job with these kernels on each device, or raises the reason why it doesn't fit then."""
    pairs = zip(plan.targets, tiers, strict=True)
    targets = [make_target(replace(plan.settings, kernels=tier.label), old.capabilities) for old, tier in pairs]
    return _required_to_fit(file, plan_for(file, plan.settings, *targets))


def trained_length(plan: Plan) -> int:
    """Returns the tokens that the model was trained for, or that the RoPE settings stretch it to."""
    settings, trained = plan.settings, plan.steps.store.numbers.count("context_length")
    if settings.rope_scale and settings.rope_scaling != "none":
        return max(trained, int((settings.yarn_orig_ctx or trained) * settings.rope_scale))
    return trained


def plan_report(file: GGUFFile, plan: Plan) -> dict[str, Any]:
    with limits_as_errors():
        largest = largest_context(file, plan) if plan.budget is not None or not plan.fits else None
        refusal = None if plan.fits else _refusal(file, plan, largest or 0)
    _remark_on(file, plan, quietly=True)
    fits, on_bus = None if plan.budget is None and plan.fits else plan.fits, sum(map(Stage.bus_bytes, plan.stages))
    bus = {"bytes_per_token": on_bus, "bytes_per_second": BUS_BYTES_PER_SECOND}
    return plan.to_json() | {
        "parallel": plan.settings.parallel,
        "fits": fits,
        "max_ctx_size": largest,
        "budget": plan.budget,
        "host_budget": plan.host_budget,
        "bus": bus | {"tokens_per_second": BUS_BYTES_PER_SECOND / on_bus} if on_bus else None,
        "refusal": refusal,
    }


def plan_with_smaller_blocks(file: GGUFFile, plan: Plan, refused: Stage) -> Plan | None:
    """Returns the same job with blocks of half the size on one device, while that can still help."""
    device, half = refused.target.capabilities, max(refused.placement.block_sizes.values()) // 2
    device = replace(device, limits=device.limits.lowered(max_memory_allocation_size=half))
    targets = [replace(each.target, capabilities=device) if each is refused else each.target for each in plan.stages]
    try:
        smaller = plan_for(file, plan.settings, *targets)
    except (Error, LimitError):
        return None
    return smaller if smaller.fits and half >= _LEAST_RETRIED_BLOCK else None


def largest_context(file: GGUFFile, plan: Plan, most: int = LARGEST_CONTEXT, *, modest: bool = False) -> int:
    """Returns the largest -c up to `most` that fits without sending experts to the host, or zero if none does.

    A `modest` one leaves half of the memory beside the weights free, or three quarters for a cache of experts.
    Between 256 and `most` it is a multiple of 256, unless it is the plan's own.
    """
    most, targets = min(most, LARGEST_CONTEXT), _targets(plan.settings, plan)
    if plan.fits and any(stage.bus_bytes() or plan.moved == Moved.EXPERTS for stage in plan.stages):
        plan = plan_for(file, plan.settings, *targets, most=plan.moved, least=True)
    if modest:
        targets = [_with_modest_budget(target, stage) for target, stage in zip(targets, plan.stages, strict=True)]
    # What the host can't hold must come back to the devices.
    owed = 0 if plan.fits_host else (plan.host_bytes - (plan.host_budget or 0)) // len(targets)
    moved = plan.moved if modest else max(plan.moved, Moved.TABLES)
    rooms = [
        _room_for_tokens(stage, target, (not modest) * movable_table_bytes(plan, stage) - owed)
        for stage, target in zip(plan.stages, targets, strict=True)
    ]
    within = (
        stage.placement.device_bytes <= (target.limits.memory_budget or 0)
        for stage, target in zip(plan.stages, targets, strict=True)
    )
    known = min(plan.ctx_size, most) if plan.fits and (not modest or all(within)) else 0
    if set(rooms) == {None} or known == most:
        return most if known else 0
    size, retreat = min(plan.ctx_size + min(room for room in rooms if room is not None), most), 1
    while size > known:
        if size < most:
            size = size // 256 * 256 or size
        with suppress(TooManySegments):
            if plan_for(file, replace(plan.settings, ctx_size=size), *targets, most=moved, least=True).fits:
                return max(size, known)
        size, retreat = size - min(retreat * (256 if size > 256 else 8), (size + 1) // 2), 2 * retreat
    return known


def _room_for_tokens(stage: Stage, target: Target, freed: int) -> int | None:
    """Returns about how many more tokens fit, or None if the stage's cache doesn't grow with them."""
    limits, store = target.limits, stage.steps.store
    most = limits.max_memory_allocation_count * min(limits.max_block, store.context.block_size)
    room = min(most, most if limits.memory_budget is None else limits.memory_budget) - stage.placement.device_bytes
    per_token = sum(cache.format.bytes_per_token for cache in store.slots.paged_caches)
    return (room + freed + stage.window_bytes() * (target.kv_scratch == "auto")) // per_token if per_token else None


def _with_modest_budget(target: Target, stage: Stage) -> Target:
    device, sizes = target.capabilities, stage.placement.role_bytes
    budget = (sizes[Role.WEIGHTS] + (device.limits.memory_budget or 0)) // 2
    if stage.steps.store.expert_caches:
        budget = stage.placement.device_bytes + (stage.room or 0) // 4
    return replace(target, capabilities=replace(device, limits=device.limits.lowered(memory_budget=budget)))


def _targets(settings: Settings, plan: Plan) -> list[Target]:
    return [make_target(settings, target.capabilities) for target in plan.targets]


def _chosen_plan(file: GGUFFile, settings: Settings, devices: list[Capabilities], defaults: Defaults | None) -> Plan:
    """A projector that came along unasked never stops a job that would run without it."""
    if not (settings.mmproj and settings.optional_mmproj):
        return _with_defaults(file, settings, devices, defaults)
    try:
        if (plan := _with_defaults(file, settings, devices, defaults)).fits:
            return plan
        why = "the projector doesn't fit beside the model; lower -c or --image-max-tokens"
    except (Error, LimitError) as error:
        why = str(error)
    if (plan := _with_defaults(file, replace(settings, mmproj=None), devices, defaults)).fits:
        _log.warning("going on without images: %s", why)
    return plan


def _with_defaults(file: GGUFFile, settings: Settings, devices: list[Capabilities], defaults: Defaults | None) -> Plan:
    plan = plan_for(file, settings, *(make_target(settings, device) for device in devices))
    plan = _with_less_cache_ram(file, plan) if settings.cache_ram and settings.fit != "off" else plan
    plan = defaults(file, plan) if defaults else plan
    plan = _with_room_for_texts(file, plan) if plan.pooler else plan
    if not plan.steps.model.generates:
        return plan
    if (
        settings.auto_context
        and settings.ctx_size is None
        and (size := largest_context(file, plan, trained_length(plan)))
    ):
        return replanned(file, replace(plan, moved=max(plan.moved, Moved.TABLES)), ctx_size=size)
    return plan


def _with_less_cache_ram(file: GGUFFile, plan: Plan) -> Plan:
    """--cache-ram is an upper bound. Where it doesn't fit, it gets half of the host memory that the rest leaves."""
    if plan.fits or plan.host_budget is None:
        return plan
    asked, without = plan.settings.cache_ram, plan_for(file, replace(plan.settings, cache_ram=0), *plan.targets)
    size = min(asked, (plan.host_budget - without.host_bytes) >> 21)
    if not without.fits or size == asked:
        return plan
    _log.warning("--cache-ram %d doesn't fit the host's memory, so it is taken as %d", asked, size)
    return plan_for(file, replace(plan.settings, cache_ram=size), *plan.targets)


def _with_room_for_texts(file: GGUFFile, plan: Plan) -> Plan:
    """Texts to embed are many and short. So unless -np or -ub says otherwise, as many share a step as fit."""
    settings, decoder = plan.settings, plan.steps.model.generates
    for texts, rows in _POOLED_STEPS[decoder:]:
        rows = max(settings.ubatch_size, min(rows, settings.largest_ubatch_size))
        changes = {"ubatch_size": rows, "batch_size": max(rows, settings.batch_size)}
        changes |= {"parallel": texts} if settings.open_parallel else {}
        with suppress(Error, LimitError):
            if (roomy := replanned(file, plan, **changes, **({"ctx_size": plan.ctx_size} if decoder else {}))).fits:
                return roomy
    return plan


def _required_to_fit(file: GGUFFile, plan: Plan) -> Plan:
    if not plan.fits:
        raise Error(_refusal(file, plan, largest_context(file, plan)))
    return plan


def _refusal(file: GGUFFile, plan: Plan, largest: int) -> str:
    name, settings = printable(file.path.name), plan.settings
    if not plan.fits_host:
        asked = (
            "lower --cache-ram, " if settings.cache_ram else "lower -c, " if plan.moved else "keep more on the device, "
        )
        needs = f"{format_size(plan.host_bytes)} of host memory, but {format_size(plan.host_budget or 0)} is free"
        return f"{name} needs {needs}; close other programs, {asked}or use a smaller model or quantization"
    stage = next(stage for stage in plan.stages if not stage.fits)
    limits, placement = stage.target.limits, stage.placement
    if (stage.room or 0) < 0:
        budget = format_size(limits.memory_budget or 0)
        needs = f"{format_size(placement.device_bytes)}, but {stage.target.capabilities.name} has {budget}"
    else:
        most = limits.max_memory_allocation_count
        needs = f"{len(placement.block_sizes):,} blocks, but maxMemoryAllocationCount is {most:,}"
    otherwise = _ways_through_the_host(file, plan, stage)
    if plan.projector and _fits(file, plan, mmproj=None):
        otherwise = f"; or give --no-mmproj, to go without images{otherwise}"
    if not largest:
        return f"{name} needs {needs}; no -c fits, so use a smaller model, quantization or -ub{otherwise}"
    other = "no cache type would fit this one"
    for kind in ("f16", "q8_0", "kvarn4", "q4_0"):
        if (kind, kind) != (settings.cache_type_k, settings.cache_type_v) and _fits(
            file, plan, cache_type_k=kind, cache_type_v=kind
        ):
            other = f"-ctk {kind} -ctv {kind} would fit this one"
            break
    return f"-c {plan.ctx_size} needs {needs}; the largest that fits is -c {largest}, and {other}{otherwise}"


def _ways_through_the_host(file: GGUFFile, plan: Plan, stage: Stage) -> str:
    settings, steps = plan.settings, stage.steps
    if settings.fit == "off" and _fits(file, plan, fit="on"):
        return "; or leave --fit off out, to keep some weights in host memory"
    if (lacking := -(stage.room or 0)) <= 0 or len(plan.stages) > 1:
        return ""
    blocks = [each for info, each in steps.store.matrices.items() if info.name.startswith("blk.")]
    layer_bytes = sum(part.tensor.size for each in blocks for part in each.parts if not part.tensor.buffer.role.on_host)
    kept = len(steps.layers) if settings.n_gpu_layers is None else min(settings.n_gpu_layers, len(steps.layers))
    most = kept - ceil_div(lacking * kept, max(1, layer_bytes))
    for count in range(most, max(-1, most - 3), -1):
        if _fits(file, plan, n_gpu_layers=count):
            return f"; or give -ngl {count}, which reads the other layers from host memory, far more slowly"
    return ""


def _fits(file: GGUFFile, plan: Plan, **changes: Any) -> bool:
    with suppress(Error, LimitError):
        settings = replace(plan.settings, **changes)
        return plan_for(file, settings, *_targets(settings, plan), least=True).fits
    return False


def _arithmetic(target: Target) -> str:
    if target.tier == Tier.COOPMAT:
        return "on matrix cores, in f16"
    if target.rounds_batches:
        return "in integer dot products, with activations rounded to 8 bits"
    if not target.int8_activations:
        return "in f32, as --int8-activations is off"
    return f"in f32, as the {target.tier.label} kernels have no fast integer dot products on this device"


def _remark_on(file: GGUFFile, plan: Plan, *, quietly: bool = False) -> None:
    """A report has a table of what goes where, so it is remarked on `quietly`."""
    store, settings, trained = plan.steps.store, plan.settings, trained_length(plan)
    if plan.steps.model.generates and plan.ctx_size // settings.parallel > trained:
        _log.warning(
            "-c %d is past the %d tokens that the model was trained for; to stretch it, "
            "use --rope-scaling yarn with --rope-scale and --yarn-orig-ctx",
            plan.ctx_size,
            trained * settings.parallel,
        )
    if plan.moved and not quietly:
        _log.warning("%s", _what_moved(file, plan))
    for stage in plan.stages:
        _log.info("batches are multiplied %s", _arithmetic(stage.target))
        if stage.target.rounds_handfuls:
            _log.info("steps of 2 to %d tokens round their activations to 8 bits", stage.target.matvec_rows)
        if (
            settings.kv_scratch == "auto"
            and any(map(is_quantized, store.context.cache_types))
            and not stage.window_bytes()
        ):
            _log.info("no useful F16 scratch window fits, so prefill reads the quantized cache directly")


def _what_moved(file: GGUFFile, plan: Plan) -> str:
    memory, what = plan.to_json()["memory"], "experts" if plan.moved == Moved.EXPERTS else "lookup tables"
    cache = f", behind a cache of {format_size(memory['expert_cache'])}" if memory["expert_cache"] else ""
    return (
        f"{printable(file.path.name)} doesn't fit the device, so {format_size(memory['host_weights'])} of its {what} "
        f"stay in host memory{cache}; --fit off refuses instead"
    )
