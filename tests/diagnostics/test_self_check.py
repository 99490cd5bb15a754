"""What follows from the self-check's results, on a made-up GPU. test_known_answers.py runs its kernels."""

import json
import logging
import os
import signal
import subprocess
import sys
import threading
from dataclasses import replace
from types import SimpleNamespace

import pytest

import vkbackend
from tests.cli import running
from tests.support.made_up_gpu import install_gpu
from tests.support.models import tiny_model
from vkbackend.device.capabilities import Tier
from vkbackend.device.drivers import RDNA2, RDNA4
from vkbackend.diagnostics import known_answers, tier_timing
from vkbackend.diagnostics.self_check import verified_target
from vkbackend.diagnostics.tier_timing import Times
from vkbackend.errors import DeviceLost, Error, OutOfDeviceMemory
from vkbackend.kernels.tuning import CHOICES, Tuning
from vkbackend.planning import verdict_file
from vkbackend.planning.stored_tuning import save_tuning
from vkbackend.planning.verdict_file import Outcome, Verdict, VerdictFile
from vkbackend.planning.verdicts import expected_tier
from vkbackend.settings import Settings
from vkinfer.main import main

pytestmark = [pytest.mark.slow, pytest.mark.self_check, pytest.mark.own_device]

WRONG = Verdict(Outcome.WRONG, "attention for 1 token")
FIRST_START = ["coopmat", "subgroup", "timing"]


@pytest.fixture
def device(monkeypatch, tmp_path):
    monkeypatch.setenv("VKINFER_CACHE", str(tmp_path / "cache"))
    return install_gpu(monkeypatch)


@pytest.fixture
def gpu(device, monkeypatch):
    """`faults` gives the verdict or the exception of a tier or of "timing", and `ran` lists what was run."""
    gpu = SimpleNamespace(faults={}, ran=[], times=[Times(1, 1), Times(4, 1)])

    def run(name, usual):
        gpu.ran.append(name)
        if isinstance(result := gpu.faults.get(name, usual), BaseException):
            raise result
        return result

    monkeypatch.setattr(known_answers, "check", lambda target, _: run(target.tier.label, Verdict(Outcome.RIGHT)))
    monkeypatch.setattr(tier_timing, "time_tiers", lambda _: run("timing", gpu.times))
    return gpu


@pytest.fixture
def command(capsys):
    def run(*arguments):
        capsys.readouterr()
        return running.Outcome(main(list(map(str, arguments))), *capsys.readouterr())

    return run


def start(**settings):
    return verified_target(Settings(**settings)).tier.label


def loaded(**settings):
    with vkbackend.load(tiny_model("llama-tiny"), ctx_size=64, **settings) as model:
        return model._engine.report()["settings"]["kernels"]


def test_right_kernels_are_checked_and_timed_once(gpu, caplog):
    assert [loaded(), loaded(), start(kernels="subgroup"), start(limits="maxBufferSize=1MiB")] == [
        "coopmat",
        "coopmat",
        "subgroup",
        "coopmat",
    ]
    assert gpu.ran == FIRST_START and not caplog.records


@pytest.mark.parametrize("tier", ["baseline", "subgroup", "coopmat"])
def test_a_named_tier_is_checked_and_never_timed(gpu, tier):
    assert [start(kernels=tier), start(kernels=tier)] == [tier, tier]
    assert gpu.ran == [tier]


def test_the_users_limits_do_not_reach_the_check(device, gpu, monkeypatch):
    seen = []
    monkeypatch.setattr(known_answers, "check", lambda target, _: seen.append(target.limits) or Verdict(Outcome.RIGHT))
    start(kernels="baseline", limits="maxBufferSize=64KiB,memoryBudget=1MiB")
    assert seen == [replace(device.limits, memory_budget=None)]


@pytest.mark.parametrize("fault", [WRONG, Verdict(Outcome.NOTHING), Error("the driver failed; update it")])
def test_a_faulty_tier_gives_way_with_a_warning_until_it_passes(gpu, caplog, fault):
    gpu.faults["coopmat"] = fault
    assert [loaded(), loaded()] == ["subgroup", "subgroup"]
    assert gpu.ran == ["coopmat", "subgroup"]
    assert (
        caplog.text.count("so the subgroup kernels are used; update the driver, or check again with --kernels coopmat")
        == 2
    )
    with pytest.raises(Error, match=r"the coopmat kernels .*; update the driver, or use --kernels subgroup"):
        loaded(kernels="coopmat")
    gpu.faults.clear()
    assert [loaded(kernels="coopmat"), loaded()] == ["coopmat", "coopmat"]


def test_a_wrong_lower_tier_is_not_timed(gpu, monkeypatch):
    device = install_gpu(monkeypatch, "arc-a770-anv")
    gpu.faults["subgroup"] = WRONG
    assert start() == expected_tier(device).label == "coopmat"
    assert "timing" not in gpu.ran


def test_wrong_on_every_tier_is_one_line_and_is_not_remembered(gpu, command):
    gpu.faults = dict.fromkeys(("baseline", "subgroup", "coopmat"), WRONG)
    outcome = command("run", "-m", tiny_model("llama-tiny"), "-p", "a")
    assert outcome.err == outcome.refused(1, "wrong results with every kernel tier", "-dev") + "\n"
    gpu.faults.clear()
    assert start() == "coopmat"


@pytest.mark.parametrize(
    "arguments",
    [
        ["run", "-p", "a"],
        ["run", "-p", "a", "--kernels", "baseline"],
        ["run", "-p", "a", "--kernels", "coopmat"],
        ["chat", "-p", "a", "--override-kv", "tokenizer.chat_template=str:{{ messages[0].content }}"],
        ["serve", "--port", 0, "--override-kv", "tokenizer.chat_template=str:{{ messages[0].content }}"],
        ["bench", "-p", 8, "-n", 0, "-o", "json"],
        ["perplexity", "-f", running.PROSE, "-c", 64],
        ["stress"],
        ["tune"],
    ],
    ids=lambda arguments: arguments[0],
)
def test_a_device_that_returns_zeros_is_one_line(device, command, arguments):
    model = [] if arguments == ["tune"] else ["-m", tiny_model("llama-tiny")]
    outcome = command(*arguments, *model)
    assert outcome.err == outcome.refused(1, device.name, "computes nothing") + "\n"


def test_load_refuses_a_device_that_returns_zeros(device):
    with pytest.raises(vkbackend.Error, match="computes nothing"):
        loaded()


@pytest.mark.parametrize(("profile", "before"), [("rx7900xtx-radv", "coopmat"), ("arc-a770-anv", "subgroup")])
@pytest.mark.parametrize(
    ("matrices", "after"),
    [
        (Times(2, 1), "subgroup"),
        (Times(0.9, 2), "subgroup"),
        (Times(1.05, 1.05), "coopmat"),
        (Times(0.3, 1.2), "coopmat"),
    ],
)
def test_the_lower_tier_runs_only_if_it_is_clearly_faster(gpu, monkeypatch, command, profile, before, matrices, after):
    def shown():
        plan = command("plan", "-m", tiny_model("llama-tiny"), "--json").json()
        return {plan["settings"]["kernels"], command("probe", "--json").json()["devices"][0]["kernels"]}

    install_gpu(monkeypatch, profile)
    gpu.times = [matrices, Times(1, 1)]
    assert shown() == {before} and not gpu.ran
    assert [loaded(), loaded(), *shown()] == [after] * 3
    assert [start(kernels="coopmat"), start(kernels="subgroup"), start()] == ["coopmat", "subgroup", after]
    assert gpu.ran == FIRST_START


def test_slower_matrices_are_reported_and_tune_takes_the_other_tier(gpu, caplog, command, monkeypatch):
    gpu.times, tuned = [Times(0.008, 0.001), Times(0.002, 0.001)], []

    def record_tier(target, *_):
        tuned.append(target.tier)
        yield from ()

    monkeypatch.setattr("vkinfer.commands.tune.tune", record_tier)
    told = command("tune", "-v").ok().err
    assert "coopmat: a layer takes 8.00 ms for a batch, 1.000 ms for a token" in told
    assert "coopmat ran at 0.50 times the speed of subgroup, so subgroup is used" in told
    assert tuned == [Tier.SUBGROUP]
    assert "subgroup (coopmat ran at 50% of its speed)" in command("probe").ok().out


def test_matrices_that_the_chip_lacks_are_never_tried(gpu, monkeypatch):
    install_gpu(monkeypatch, architecture=RDNA2)
    assert [start(), *gpu.ran] == ["subgroup", "subgroup"]


def test_a_timing_without_memory_is_left_to_a_later_start(gpu):
    gpu.faults["timing"], gpu.times = OutOfDeviceMemory("no memory; close other programs"), [Times(9, 1), Times(1, 1)]
    assert start() == "coopmat"
    gpu.faults.clear()
    assert [start(), *gpu.ran] == ["subgroup", *FIRST_START, "timing"]


@pytest.mark.parametrize("stage", ["coopmat", "timing"])
def test_after_a_lost_device_the_next_start_steps_down(gpu, caplog, stage):
    gpu.faults[stage] = DeviceLost("the driver reset the GPU")
    with pytest.raises(DeviceLost, match=r"self-check of the coopmat kernels.*; run again"):
        start()
    assert start() == "subgroup" and gpu.ran.count(stage) == 1
    assert "the coopmat kernels lost the GPU" in caplog.text


def test_a_lost_device_on_the_last_tier_locks_nobody_out(gpu):
    gpu.faults = dict.fromkeys(("baseline", "subgroup", "coopmat"), DeviceLost("the driver reset the GPU"))
    for tier in ("coopmat", "subgroup", "baseline", "baseline"):
        with pytest.raises(DeviceLost, match=f"the {tier} kernels"):
            start()
    gpu.faults.clear()
    assert start() == "baseline"


@pytest.mark.parametrize("stage", ["coopmat", "timing"])
@pytest.mark.parametrize("interruption", [KeyboardInterrupt(), SystemExit(143), MemoryError()], ids=repr)
def test_an_interruption_is_no_verdict(gpu, caplog, stage, interruption):
    gpu.faults[stage] = interruption
    with pytest.raises(type(interruption)):
        start()
    gpu.faults.clear()
    assert start() == "coopmat" and gpu.ran.count(stage) == 2 and not caplog.records


def test_a_check_without_memory_is_no_verdict(gpu):
    gpu.faults["coopmat"] = OutOfDeviceMemory("no memory; close other programs")
    with pytest.raises(OutOfDeviceMemory):
        start()
    gpu.faults.clear()
    assert start() == "coopmat"


STALLING = """
import signal, sys, threading, time, pytest, vkbackend
from tests.support.made_up_gpu import PaperRuntime, install_gpu
from vkinfer.main import main

class Stalling(PaperRuntime):
    def submit(self, recording):
        print("checking", flush=True)
        time.sleep(600)

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
install_gpu(pytest.MonkeyPatch(), runtime=Stalling)
caller, model = sys.argv[1:]
if caller == "command":
    sys.exit(main(["run", "-m", model, "-p", "a"]))
if caller == "library":
    vkbackend.load(model)
threading.Thread(target=vkbackend.load, args=[model], daemon=True).start()
time.sleep(600)
"""


@pytest.fixture
def checking(device):
    """Starts a process, and returns it once it is in the middle of checking coopmat."""
    processes = []

    def begin(caller="command"):
        arguments = [sys.executable, "-c", STALLING, caller, tiny_model("llama-tiny")]
        variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        processes.append(subprocess.Popen(arguments, stdout=subprocess.PIPE, cwd=running.CHECKOUT, env=variables))
        assert processes[-1].stdout.readline() == b"checking\n"
        return processes[-1]

    yield begin
    for process in processes:
        process.kill()
        process.communicate()


def test_after_a_death_the_next_start_steps_down_and_says_how_to_try_again(device, gpu, checking, caplog):
    process = checking()
    process.kill()
    process.wait()
    assert [expected_tier(device).label, loaded(), loaded()] == ["subgroup"] * 3
    assert gpu.ran == ["subgroup"]
    assert "the coopmat kernels ended the process" in caplog.text and "again with --kernels coopmat" in caplog.text
    assert [loaded(kernels="coopmat"), loaded()] == ["coopmat", "coopmat"]


@pytest.mark.parametrize("caller", ["command", "library", "thread"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda number: number.name)
def test_a_process_that_is_told_to_end_has_not_died(gpu, checking, caplog, caller, number):
    process = checking(caller)
    process.send_signal(number)
    assert process.wait(60) in (-number, 128 + number)
    assert [start(), *gpu.ran] == ["coopmat", *FIRST_START] and not caplog.records


def test_a_second_process_waits_for_the_first(device, gpu, checking, caplog):
    first, waiting, tiers = checking(), threading.Event(), []
    assert expected_tier(device) == Tier.COOPMAT
    caplog.set_level(logging.INFO, "vkbackend")
    caplog.handler.addFilter(notice := lambda record: record.msg.startswith("Waiting") and waiting.set())
    second = threading.Thread(target=lambda: tiers.append(start()), daemon=True)
    second.start()
    has_waited = waiting.wait(60)
    caplog.handler.removeFilter(notice)
    assert has_waited and not gpu.ran
    first.terminate()
    second.join(60)
    assert tiers == ["coopmat"]


def test_a_cache_that_cannot_be_written_costs_one_check_a_process(gpu, caplog, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("VKINFER_CACHE", str(tmp_path / "file"))
    assert [start(), start()] == ["coopmat", "coopmat"]
    assert gpu.ran == ["coopmat", "subgroup"] and "set VKINFER_CACHE" in caplog.text


@pytest.mark.parametrize(
    "payload",
    [b"true", b"false", b"[]", b"\xff", b'{"version": 2, "outcome": "wrong"}', b'{"version": 1, "outcome": 7}'],
)
def test_a_file_of_another_version_is_no_verdict(device, gpu, payload):
    files = [VerdictFile(device, tier)._file for tier in Tier]
    for file in files:
        file.write(payload)
    assert [expected_tier(device).label, start(), *gpu.ran] == ["coopmat", "coopmat", *FIRST_START]
    assert json.loads(files[-1].read())["version"] == 1


def test_whatever_changes_the_kernels_changes_the_key(device, monkeypatch):
    changes = [
        {},
        {"architecture": RDNA4},
        {"keeps_subnormals": False},
        {"fast_integer_dot": False},
        {"has_matrix_conversions": True},
        {"matrix_shape": (8, 16, 16)},
        {"runtime": "kompute"},
    ]
    keys = [VerdictFile(replace(device, **change), Tier.COOPMAT).key for change in changes]
    keys.append(VerdictFile(device, Tier.SUBGROUP).key)
    retune(device, Tier.COOPMAT)
    keys.append(VerdictFile(device, Tier.COOPMAT).key)
    monkeypatch.setattr(verdict_file, "_kernels_digest", lambda: "other shaders")
    keys.append(VerdictFile(device, Tier.COOPMAT).key)
    assert len(set(keys)) == len(keys)


def retune(device, tier):
    name, choices = next(iter(CHOICES.items()))
    save_tuning(device, tier, Tuning(**{name: choices[1]}))


def test_tuning_the_lower_tier_times_both_again(device, gpu):
    start()
    retune(device, Tier.SUBGROUP)
    start()
    assert gpu.ran == [*FIRST_START, "subgroup", "timing"]


def test_a_start_with_stored_verdicts_imports_nothing_for_the_check(gpu):
    start()
    script = (
        "import sys; from dataclasses import replace; import vkbackend.diagnostics.self_check as check\n"
        "from vkbackend.device.profiles import parse_limits\n"
        "device = check.Capabilities.from_profile(parse_limits('rx7900xtx-radv'))\n"
        "print(check.verified_tier(replace(device, identity='rx7900xtx-radv')).label, *sys.modules)"
    )
    tier, *modules = running.in_new_process(program=[sys.executable, "-c", script]).ok().out.split()
    assert tier == "coopmat" and not {"gguf", "filelock", "vkbackend.diagnostics.workbench"} & set(modules)
