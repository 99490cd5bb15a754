"""A short, seeded run of the fuzzer, and proof that it notices what it looks for."""

import re
import sys

import pytest

from tests.cli.running import CHECKOUT, in_new_process
from tests.fuzz.targets import TARGETS

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the memory cap needs Linux")

FAULTY = """
import contextlib, sys, tests.fuzz.__main__ as fuzzer, numpy, vkbackend
def refuse(*_):
    raise vkbackend.Error("no way out")
faults = dict(
    traceback=lambda *_: [][0],
    hang=lambda *_: any(False for _ in iter(int, 1)),
    memory=lambda *_: bytearray(3 << 30),
    warning=lambda *_: numpy.ones(1) / 0,
    message=refuse,
)
fuzzer.TARGETS = {name: contextlib.nullcontext(fault) for name, fault in faults.items()}
sys.exit(fuzzer.main())
"""


@pytest.mark.slow
def test_a_seeded_run_finds_nothing():
    outcome = in_new_process("-m", "tests.fuzz", "--seed", 0, "--cases", 50, program=[sys.executable], cwd=CHECKOUT)
    assert outcome.status == 0, outcome.out + outcome.err
    # Inputs that were all refused, or all accepted, would test little.
    assert re.findall(r"(\w+): [1-9]\d* accepted, [1-9]\d* refused, 0 failed", outcome.out) == list(TARGETS)


def test_each_kind_of_fault_is_a_finding():
    outcome = in_new_process("-c", FAULTY, "--cases", 1, "--patience", 0.3, program=[sys.executable], cwd=CHECKOUT)
    assert outcome.status == 1 and outcome.out.count("0 accepted, 0 refused, 1 failed") == 5, outcome
    assert "MemoryError" in outcome.out and "python -m tests.fuzz hang --seed" in outcome.out
