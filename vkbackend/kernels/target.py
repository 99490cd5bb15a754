"""What kernels are chosen for: a device, a tier, and the user's wishes for attention."""

from dataclasses import dataclass, field
from functools import cached_property

from vkalloc import Limits
from vkbackend.device.capabilities import Capabilities, Tier
from vkbackend.kernels.tuning import Tuning

DECODE_ROWS = 8
"""Up to this many rows, reading the weights or the cache is the whole cost of a kernel."""

_PLENTY_OF_REGISTERS = 200
# So many values in 8 bits, with their scales, leave `matvec` some of 48 KiB of shared memory for its sums.
_STAGED_VALUES = 24576
# What one core of a slow card sustains, each second.
_CORE_BYTES, _CORE_FLOPS, _CORE_MATRIX_FLOPS = 4e9, 25e9, 400e9
_BUS_BYTES = 3e9


@dataclass(frozen=True)
class Target:
    capabilities: Capabilities
    tier: Tier
    tuning: Tuning = field(default_factory=Tuning)
    flash_attention: bool = True
    kv_scratch: str = "auto"
    kv_scratch_bytes: int | None = None
    kv_splits: int | None = None
    int8_activations: bool = True
    """Whether products may round their inputs to 8 bits, where that is faster."""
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
        """The most tokens that a product takes as f32, a row of weights at a time. In 8 bits, one more pays."""
        if self.tier < Tier.COOPMAT:
            return DECODE_ROWS
        return min(DECODE_ROWS, self.tuning.handful_least_tokens - 1 + self.rounds_handfuls)

    def takes_halves(self, rows: int, width: int) -> bool:
        """Whether a product with such an input is fastest on matrix cores, once that input is f16."""
        staged_at_once = self.rounds_handfuls and rows * width <= _STAGED_VALUES
        most = 1 if self.fills_matrices and not staged_at_once else self.matvec_rows
        return self.tier == Tier.COOPMAT and rows > most

    @property
    def multiplies_integers(self) -> bool:
        return self.tier >= Tier.SUBGROUP and self.capabilities.fast_integer_dot

    @property
    def rounds_handfuls(self) -> bool:
        """Whether `matvec` may round its input to 8 bits."""
        return self.int8_activations and self.multiplies_integers

    @property
    def rounds_batches(self) -> bool:
        """Whether a batch's products with quantized weights use integer dot products."""
        return self.rounds_handfuls and self.tier == Tier.SUBGROUP

    @property
    def converts_matrices(self) -> bool:
        """Whether a matrix of sums can become an operand without a trip through shared memory."""
        shape = self.capabilities.matrix_shape
        return (
            self.tier == Tier.COOPMAT
            and self.capabilities.has_matrix_conversions
            and bool(shape and shape[1] == shape[2])
        )

    @property
    def fills_matrices(self) -> bool:
        """Whether a thread can decode weights straight into a matrix."""
        return self.capabilities.has_matrix_conversions and self.capabilities.has_known_matrix_layout

    @property
    def has_bus(self) -> bool:
        """Whether host memory is slower to read than the device's own. A software driver stands in for a card."""
        return self.capabilities.kind != "integrated"

    @property
    def warm_up_seconds(self) -> float:
        """An idle GPU drops its clocks to a fifth, and takes a while under load to raise them."""
        return 0.0 if self.capabilities.kind == "cpu" else 0.7

    def threads(self, wanted: int, most_subgroups: int = 32) -> int:
        """A workgroup size near `wanted`, which is a power of two."""
        subgroups = min(most_subgroups, self.capabilities.max_subgroups)
        most = min(
            self.limits.max_compute_work_group_invocations, subgroups * self.subgroup if self.subgroup > 1 else 128
        )
        return max(self.subgroup, min(wanted, floor_power_of_two(most)))

    @cached_property
    def frugal(self) -> bool:
        """Whether kernels should trade a little arithmetic for registers."""
        return self.registers(1) < _PLENTY_OF_REGISTERS

    def registers(self, threads: int) -> int:
        """The registers for each thread of such a workgroup, if it is not to spill or leave a SIMD short of work."""
        chip = self.capabilities.architecture
        resident = max(chip.least_occupancy, ceil_div(threads, self.capabilities.subgroup_size * chip.simds))
        return min(chip.thread_registers, chip.simd_registers // resident)

    def shared_bytes(self, threads: int) -> int:
        """The shared memory for such a workgroup, if enough of them are to fit a core to keep its SIMDs busy."""
        chip = self.capabilities.architecture
        resident = ceil_div(chip.least_occupancy * chip.simds * self.capabilities.subgroup_size, threads)
        # Shared memory is handed out in whole KiB.
        return min(self.limits.max_compute_shared_memory_size, chip.core_shared_bytes // resident // 1024 * 1024)

    def matrix_registers(self) -> tuple[int, int, int]:
        """What a left operand, a right operand and a matrix of sums each take of a thread's registers."""
        assert self.capabilities.matrix_shape
        (m, n, k), copies = self.capabilities.matrix_shape, self.capabilities.architecture.operand_copies
        return copies * m * k // 2 // self.subgroup, copies * k * n // 2 // self.subgroup, m * n // self.subgroup

    def share_of_cores(self, groups: int) -> float:
        """How busy equal workgroups keep the cores, until the one with the most is done."""
        cores = self.capabilities.cores
        return groups / (ceil_div(groups, cores) * cores)

    def load(self, bytes: int, flops: int, bus_bytes: int, *, on_matrix_cores: bool) -> float:
        """Estimated time as a share of a submission."""
        core_seconds = bytes / _CORE_BYTES + flops / (_CORE_MATRIX_FLOPS if on_matrix_cores else _CORE_FLOPS)
        bus_seconds = bus_bytes / _BUS_BYTES * self.has_bus
        return (core_seconds / self.capabilities.cores + bus_seconds) / self.submission_seconds


def floor_power_of_two(n: int) -> int:
    return 1 << max(n, 1).bit_length() - 1


def ceil_power_of_two(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def halvings(most: int, least: int = 1) -> list[int]:
    """`most`, its half and so on, down to `least`."""
    return [most, *(most >> shift for shift in range(1, (most // least).bit_length()))]


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)
