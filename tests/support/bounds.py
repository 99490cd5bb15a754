"""Holding an error to its bound. The worst of each test goes into pytest's --junitxml report."""

from tests.reference.ops import relative_error

measured: list[tuple[float, float]] = []
"""The running test's errors and their bounds."""


def assert_close(ours, reference, bound):
    __tracebackhide__ = True
    error = relative_error(ours, reference)
    measured.append((error, bound))
    assert error <= bound, f"the relative error is {error:.3g}, above {bound:.3g}"
