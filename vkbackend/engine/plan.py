"""What a model would take on a device, from its header alone. An engine then allocates exactly this."""

from __future__ import annotations

import logging
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from vkalloc import LimitError, format_size
from vkbackend.device.capabilities import Capabilities, Tier
from vkbackend.device.kompute import BorrowedManager
from vkbackend.device.physical import list_devices
from vkbackend.device.profiles import parse_limits
from vkbackend.device.selection import select_device
from vkbackend.device.whole_blocks import WholeBlockLimits
from vkbackend.engine.settings import Settings
from vkbackend.engine.steps import Steps
from vkbackend.engine.stored_tuning import load_tuning
from vkbackend.errors import Error, limits_as_errors
from vkbackend.formats.gguf_file import GGUFFile
from vkbackend.formats.overrides import parse_overrides
from vkbackend.graph.memory import DEFAULT_BLOCK_SIZE, Placement
from vkbackend.graph.tensor import Role
from vkbackend.kernels.attention_route import WINDOW_MULTIPLE, window_keys
from vkbackend.kernels.builder import row_bucket
from vkbackend.kernels.cache import is_quantized
from vkbackend.kernels.target import Target
from vkbackend.messages import printable
from vkbackend.models import ARCHITECTURES, build_model
from vkbackend.models.hyperparameters import Hyperparameters
from vkbackend.models.inventory import ContextOptions, Inventory, TooManySegments

_log = logging.getLogger("vkbackend")
_DEFAULT_CONTEXT = 4096
_LARGEST_CONTEXT = 1 << 30
_LEAST_RETRIED_BLOCK = 1 << 20
# Pipelines and command buffers come out of the same heap.
_DRIVER_RESERVE = 64 << 20


@dataclass(frozen=True)
class Plan:
    settings: Settings
    steps: Steps
    placement: Placement

    @property
    def ctx_size(self) -> int:
        return self.sequence_tokens * self.settings.parallel

    @property
    def sequence_tokens(self) -> int:
        """The context of one sequence."""
        return self.steps.store.context.capacity

    @property
    def vocab_size(self) -> int:
        return self.steps.model.vocab_size

    @property
    def capabilities(self) -> Capabilities:
        return self.steps.target.capabilities

    @property
    def tier(self) -> Tier:
        return self.steps.target.tier

    @property
    def metadata(self) -> dict[str, Any]:
        return dict(self.steps.store.numbers.metadata)

    @property
    def suppressed_tokens(self) -> list[int]:
        """Those that the file says must never be generated."""
        listed = self.steps.store.numbers.metadata.get("tokenizer.ggml.suppress_tokens")
        return list(map(int, listed)) if isinstance(listed, np.ndarray) and listed.dtype.kind in "iu" else []

    @property
    def fits(self) -> bool:
        limits = self.capabilities.limits
        within_budget = limits.memory_budget is None or self.placement.device_bytes <= limits.memory_budget
        return within_budget and len(self.placement.block_sizes) <= limits.max_memory_allocation_count

    def to_json(self) -> dict[str, Any]:
        settings, placement, sizes = self.settings, self.placement, self.placement.role_bytes
        bound = [buffer.size for buffer in placement.ranges if buffer not in placement.arenas]
        if isinstance(self.capabilities.limits, WholeBlockLimits):
            bound = list(placement.block_sizes.values())
        return {
            "settings": {
                "ctx_size": self.ctx_size,
                "batch_size": settings.batch_size,
                "ubatch_size": settings.ubatch_size,
                "flash_attn": self.steps.target.flash_attention,
                "cache_type_k": settings.cache_type_k,
                "cache_type_v": settings.cache_type_v,
                "kernels": self.tier.label,
                "runtime": settings.runtime,
                "device": self.capabilities.name,
            },
            "memory": {
                "weights": sizes[Role.WEIGHTS],
                "kv_cache": sizes[Role.CACHE],
                # Padding between ranges counts as scratch, so that the three add up.
                "scratch": placement.device_bytes - sizes[Role.WEIGHTS] - sizes[Role.CACHE],
                "total": placement.device_bytes,
                "largest_allocation": max(placement.block_sizes.values()),
                "largest_binding": max(self.steps.largest_temporary, *bound),
                "allocations": len(placement.block_sizes),
            },
        }


def make_plan(file: GGUFFile, settings: Settings, manager: BorrowedManager | None = None) -> Plan:
    """A plan that fits the selected device, or the reason why there is none."""
    with limits_as_errors():
        plan = plan_for(file, settings, make_target(settings, find_device(settings, manager)))
        if not plan.fits:
            raise Error(_refusal(file, plan, largest_context(file, plan)))
    _remark_on(plan)
    return plan


def plan_report(file: GGUFFile, settings: Settings) -> dict[str, Any]:
    """Limits are taken as given, so the device need not be in this machine."""
    with limits_as_errors():
        plan = plan_for(file, settings, make_target(settings, _imagine_device(settings)))
        budget = plan.capabilities.limits.memory_budget
        largest = largest_context(file, plan) if budget is not None or not plan.fits else None
        refusal = None if plan.fits else _refusal(file, plan, largest or 0)
    _remark_on(plan)
    fits = None if budget is None and plan.fits else plan.fits
    return plan.to_json() | {"fits": fits, "max_ctx_size": largest, "budget": budget, "refusal": refusal}


def find_device(settings: Settings, manager: BorrowedManager | None = None) -> Capabilities:
    select = manager.device_among if manager else select_device
    device = select(list_devices(), settings.device).on_runtime(settings.runtime)
    budget = max(0, (device.limits.memory_budget or 0) - _DRIVER_RESERVE)
    device = replace(device, limits=device.limits.lowered(memory_budget=budget))
    return device.lowered(parse_limits(settings.limits)) if settings.limits else device


def make_target(settings: Settings, device: Capabilities) -> Target:
    tier = device.choose_tier(settings.kernels)
    return Target(
        device,
        tier,
        load_tuning(device, tier),
        flash_attention=settings.flash_attn != "off",
        kv_scratch=settings.kv_scratch,
        kv_scratch_bytes=settings.kv_scratch_size,
        kv_splits=settings.kv_splits,
        # Nothing resets a CPU; it only has to notice Ctrl-C.
        submission_seconds=0.5 if device.kind == "cpu" else Target.submission_seconds,
    )


def plan_for(file: GGUFFile, settings: Settings, target: Target) -> Plan:
    """It may not fit. The scratch window gives way before the plan does."""
    plan = _lay_out(file, settings, target)
    while not plan.fits and (window := _window_bytes(plan)):
        excess = plan.placement.device_bytes - (target.limits.memory_budget or 0)
        smaller = replace(target, kv_scratch_bytes=max(1, min(window // 2, window - excess)))
        try:
            plan = _lay_out(file, settings, smaller)
        except Error:  # the user insists on a window, and this one is too small
            least = replace(target, kv_scratch_bytes=_window_bytes(plan, WINDOW_MULTIPLE) + 2 * target.limits.alignment)
            return _lay_out(file, settings, least)
    return plan


def plan_with_smaller_blocks(file: GGUFFile, plan: Plan) -> Plan | None:
    """The same job in blocks of half the size, while that can still help."""
    device, half = plan.capabilities, max(plan.placement.block_sizes.values()) // 2
    device = replace(device, limits=device.limits.lowered(max_memory_allocation_size=half))
    try:
        smaller = plan_for(file, plan.settings, replace(plan.steps.target, capabilities=device))
    except (Error, LimitError):
        return None
    return smaller if smaller.fits and half >= _LEAST_RETRIED_BLOCK else None


def largest_context(file: GGUFFile, plan: Plan) -> int:
    """The largest -c that fits, to a multiple of 256 where it is above that. Zero if none does."""
    limits, placement, store = plan.capabilities.limits, plan.placement, plan.steps.store
    per_token = sum(cache.format.bytes_per_token for cache in store.caches if not cache.format.sliding)
    if not per_token:
        return _LARGEST_CONTEXT if plan.fits else 0
    most_bytes = limits.max_memory_allocation_count * min(limits.max_block, store.context.block_size)
    room = (
        min(most_bytes, most_bytes if limits.memory_budget is None else limits.memory_budget) - placement.device_bytes
    )
    if plan.settings.kv_scratch == "auto":
        room += _window_bytes(plan)
    target = make_target(plan.settings, plan.capabilities)
    size, retreat = min(plan.ctx_size + room // per_token, _LARGEST_CONTEXT), 1
    while size >= plan.settings.parallel:
        size = size // 256 * 256 or size
        with suppress(TooManySegments):
            if plan_for(file, replace(plan.settings, ctx_size=size), target).fits:
                return max(size, plan.ctx_size if plan.fits else 0)
        size, retreat = size - min(retreat * (256 if size > 256 else 8), (size + 1) // 2), 2 * retreat
    return plan.ctx_size if plan.fits else 0


def _imagine_device(settings: Settings) -> Capabilities:
    profile = parse_limits(settings.limits) if settings.limits else None
    if profile and profile.name:
        return Capabilities.from_profile(profile).on_runtime(settings.runtime)
    device = find_device(settings)
    return replace(device, limits=replace(device.limits, **profile.limits)) if profile else device


def _lay_out(file: GGUFFile, settings: Settings, target: Target) -> Plan:
    numbers = Hyperparameters(file.path, file.metadata | parse_overrides(settings.override_kv))
    if numbers.architecture not in ARCHITECTURES:
        name, known = printable(numbers.architecture, 40), ", ".join(ARCHITECTURES)
        raise numbers.error(f"has the architecture {name}, which is not supported; use one of {known}")
    trained, slots = numbers.count("context_length"), settings.parallel
    capacity = min(trained, _DEFAULT_CONTEXT) if settings.ctx_size is None else settings.ctx_size // slots or trained
    if capacity > _LARGEST_CONTEXT:
        raise Error(
            f"a context of {capacity:,} tokens is more than positions can count; give -c {_LARGEST_CONTEXT} or less"
        )
    block_size = min(settings.block_size or DEFAULT_BLOCK_SIZE, target.limits.max_block)
    rope = settings.rope_scaling, settings.rope_scale, settings.rope_freq_base, settings.yarn_orig_ctx
    batch = min(settings.ubatch_size, capacity)
    types, draft_head = (settings.cache_type_k, settings.cache_type_v), settings.spec_type == "draft-mtp"
    context = ContextOptions(capacity, types, block_size, *rope, batch, slots, settings.drafts, draft_head)
    store = Inventory(file.tensors, numbers, context, target.limits)
    model = build_model(store)
    if draft_head and not model.draft_head:
        raise numbers.error("has no draft head for --spec-type draft-mtp; use --spec-type ngram, or a qwen35 with one")
    if settings.n_gpu_layers is not None and settings.n_gpu_layers < len(model.blocks):
        raise Error(
            f"-ngl {settings.n_gpu_layers} would leave some of {len(model.blocks)} layers on the CPU, but every layer "
            "runs on the device; leave -ngl out"
        )
    for format in {cache.format for cache in store.caches}:
        window_keys(target, format)  # refuses a window that can't be had, whatever the batch
    steps = Steps(model, store, target, batch, settings.ctx_checkpoints)
    try:
        arenas = steps.arena_sizes()
    except LimitError as error:
        raise _batch_refusal(steps, error) from None
    buffers = [*store.buffers, *(tensor.buffer for tensor in steps.tensors)]
    return Plan(settings, steps, Placement(buffers, arenas, target.limits, block_size))


def _batch_refusal(steps: Steps, error: LimitError) -> Exception:
    low, high = 0, steps.batch_tokens
    while high - low > 1:
        middle = (low + high) // 2
        try:
            Steps(steps.model, steps.store, steps.target, middle).arena_sizes()
            low = min(row_bucket(middle), high - 1)
        except LimitError:
            high = middle
    return Error(f"with -ub {steps.batch_tokens}, {error}; the largest that fits is -ub {low}") if low else error


def _window_bytes(plan: Plan, keys: int | None = None) -> int:
    """What the F16 scratch takes for this many keys; by default, for as many as the plan expands at a time."""
    sizes = [0]
    for format in {cache.format for cache in plan.steps.store.caches}:
        own_keys = keys or min(window_keys(plan.steps.target, format), plan.sequence_tokens + WINDOW_MULTIPLE - 1)
        sizes.append(own_keys * format.half_token_bytes * sum(map(is_quantized, format.types)))
    return max(sizes)


def _refusal(file: GGUFFile, plan: Plan, largest: int) -> str:
    limits, placement, settings = plan.capabilities.limits, plan.placement, plan.settings
    if limits.memory_budget is not None and placement.device_bytes > limits.memory_budget:
        budget = format_size(limits.memory_budget)
        needs = f"{format_size(placement.device_bytes)}, but {plan.capabilities.name} has {budget}"
    else:
        most = limits.max_memory_allocation_count
        needs = f"{len(placement.block_sizes):,} blocks, but maxMemoryAllocationCount is {most:,}"
    if not largest:
        return f"{printable(file.path.name)} needs {needs}; no -c fits, so use a smaller model, quantization or -ub"
    other = "no cache type would fit this one"
    for kind in ("f16", "q8_0", "kvarn4", "q4_0"):
        try:
            smaller = replace(settings, cache_type_k=kind, cache_type_v=kind)
            if smaller != settings and plan_for(file, smaller, make_target(smaller, plan.capabilities)).fits:
                other = f"-ctk {kind} -ctv {kind} would fit this one"
                break
        except (Error, LimitError):
            continue
    return f"-c {plan.ctx_size} needs {needs}; the largest that fits is -c {largest}, and {other}"


def _remark_on(plan: Plan) -> None:
    store, settings = plan.steps.store, plan.settings
    trained = store.numbers.count("context_length")
    if settings.rope_scale and settings.rope_scaling != "none":
        trained = max(trained, int((settings.yarn_orig_ctx or trained) * settings.rope_scale))
    if plan.sequence_tokens > trained:
        _log.warning(
            "-c %d is past the %d tokens that the model was trained for; to stretch it, "
            "use --rope-scaling yarn with --rope-scale and --yarn-orig-ctx",
            plan.ctx_size,
            trained * settings.parallel,
        )
    if settings.kv_scratch == "auto" and any(map(is_quantized, store.context.cache_types)) and not _window_bytes(plan):
        _log.info("no useful F16 scratch window fits, so prefill reads the quantized cache directly")
