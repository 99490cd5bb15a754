"""What kernels are chosen for: a device, a tier, and the user's wishes for attention."""

from dataclasses import dataclass, field
from functools import cached_property

from vkalloc import Limits
from vkbackend.device.capabilities import Capabilities, Tier
from vkbackend.kernels.tuning import Tuning

DECODE_ROWS = 8
"""Up to this many rows, reading the weights or the cache is the whole cost of a kernel."""

# What one core of a slow card sustains, each second.
_CORE_BYTES, _CORE_FLOPS, _CORE_MATRIX_FLOPS = 4e9, 25e9, 400e9


@dataclass(frozen=True)
class Target:
    capabilities: Capabilities
    tier: Tier
    tuning: Tuning = field(default_factory=Tuning)
    flash_attention: bool = True
    kv_scratch: str = "auto"
    kv_scratch_bytes: int | None = None
    kv_splits: int | None = None
    submission_seconds: float = 0.1
    """Drivers reset a GPU after about two seconds, which leaves room for an estimate to be far off."""

    @cached_property
    def limits(self) -> Limits:
        return self.capabilities.limits

    @cached_property
    def subgroup(self) -> int:
        return self.capabilities.subgroup_size if self.tier >= Tier.SUBGROUP else 1

    @property
    def matvec_rows(self) -> int:
        """The most tokens that a product takes as f32, a row of weights at a time."""
        if self.tier < Tier.COOPMAT:
            return DECODE_ROWS
        return 1 if self.fills_matrices else self.tuning.handful_least_tokens - 1

    @property
    def fills_matrices(self) -> bool:
        """Whether a thread can decode weights straight into a matrix."""
        return self.capabilities.has_matrix_conversions and self.capabilities.has_known_matrix_layout

    @property
    def warm_up_seconds(self) -> float:
        """An idle GPU drops its clocks to a fifth, and takes a while under load to raise them."""
        return 0.0 if self.capabilities.kind == "cpu" else 0.7

    def threads(self, wanted: int) -> int:
        """A workgroup size near `wanted`, which is a power of two."""
        most = min(self.limits.max_compute_work_group_invocations, 32 * self.subgroup if self.subgroup > 1 else 128)
        return max(self.subgroup, min(wanted, floor_power_of_two(most)))

    def share_of_cores(self, groups: int) -> float:
        """How busy equal workgroups keep the cores, until the one with the most is done."""
        cores = self.capabilities.cores
        return groups / (ceil_div(groups, cores) * cores)

    def load(self, bytes: int, flops: int, *, on_matrix_cores: bool) -> float:
        """Estimated time as a share of a submission."""
        core_seconds = bytes / _CORE_BYTES + flops / (_CORE_MATRIX_FLOPS if on_matrix_cores else _CORE_FLOPS)
        return core_seconds / self.capabilities.cores / self.submission_seconds


def floor_power_of_two(n: int) -> int:
    return 1 << max(n, 1).bit_length() - 1


def ceil_power_of_two(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)
