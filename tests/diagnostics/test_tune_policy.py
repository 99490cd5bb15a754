"""What `vkinfer tune` picks and when it stops, on a device on paper whose times and clock are made up."""

from dataclasses import replace
from itertools import count

import pytest

from tests.support.paper import PROFILE, PaperRuntime
from vkbackend.device.capabilities import Capabilities, Tier
from vkbackend.device.profiles import BUILT_IN, parse_limits
from vkbackend.device.statistics import Statistics
from vkbackend.diagnostics import tune as tuner
from vkbackend.diagnostics import workbench
from vkbackend.kernels.target import Target
from vkbackend.kernels.tuning import CHOICES, Tuning
from vkbackend.planning.stored_tuning import load_tuning, save_tuning
from vkinfer.commands import tune as command
from vkinfer.main import main

DIRECT = {"has_known_matrix_layout": True, "has_matrix_conversions": True, "core_count": 132}


def device_of(profile, **facts):
    return replace(Capabilities.from_profile(parse_limits(profile)), identity=profile, **facts)


def scan_threads(pipeline):
    return dict(pipeline.constants)["THREADS"] if pipeline.shader.name == "delta_scan" else None


class Paper:
    """A sample takes a second of its clock. `times` and `spills` go by the threads of a scan."""

    def __init__(self):
        self.device, self.tier = device_of(PROFILE), Tier.SUBGROUP
        self.now, self.times, self.spills, self.counted = 0, {}, {}, []

    def seconds(self, program, _):
        self.now += 1
        return min(self.times.get(scan_threads(each.pipeline), 9) for each in program.dispatches)

    def compile(self, _, __, pipelines):
        self.counted += pipelines
        return [Statistics(self.spills.get(scan_threads(each))) for each in pipelines]

    @property
    def stored(self):
        return load_tuning(self.device, self.tier)

    def tune(self, seconds=10**6):
        return main(["tune", "--seconds", str(seconds)])


@pytest.fixture
def paper(monkeypatch, tmp_path):
    paper = Paper()
    monkeypatch.setenv("VKINFER_CACHE", str(tmp_path))
    monkeypatch.setattr(workbench, "open_runtime", PaperRuntime)
    monkeypatch.setattr(workbench.Workbench, "warm_up", lambda *_: None)
    monkeypatch.setattr(workbench.Workbench, "seconds", lambda _, *given: paper.seconds(*given))
    monkeypatch.setattr(tuner, "compile_pipelines", paper.compile)
    monkeypatch.setattr(tuner, "perf_counter", lambda: paper.now)
    monkeypatch.setattr(command, "verified_target", lambda _: Target(paper.device, paper.tier, paper.stored))
    return paper


@pytest.fixture
def only(monkeypatch):
    def keep(*names):
        for module in (tuner, command):
            monkeypatch.setattr(module, "CHOICES", {name: CHOICES[name] for name in names})

    return keep


@pytest.mark.slow
@pytest.mark.parametrize(("profile", "facts"), [*((name, {}) for name in BUILT_IN), (PROFILE, DIRECT)])
def test_every_choice_is_measured_within_each_devices_limits(paper, capsys, profile, facts):
    paper.device = device_of(profile, **facts)
    paper.tier = paper.device.automatic_tiers[-1]
    assert paper.tune() == 0
    table, notes = capsys.readouterr()
    assert [name for name in CHOICES if f"{name} " not in table] == [] and "ran out" not in notes
    assert paper.stored == Tuning() and paper.counted == []


@pytest.mark.parametrize(
    ("times", "spills", "chosen", "shown"),
    [
        ({128: 3, 64: 2, 256: 1}, {}, 256, "3.00"),
        ({128: 1.01, 64: 1, 256: 2}, {}, 128, "1.00"),
        ({128: 3, 64: 2, 256: 1}, {256: 5}, 64, "1.50"),
        ({128: 3, 64: 2, 256: 1}, {64: 1, 256: 5}, 128, "1.00"),
        ({128: 3, 64: 2, 256: 1}, {128: 5, 256: 5}, 256, "3.00"),
    ],
)
def test_the_fastest_value_wins_if_it_gains_clearly_and_spills_no_more(
    paper, only, capsys, times, spills, chosen, shown
):
    only("delta_scan_threads")
    paper.times, paper.spills = times, spills
    assert paper.tune() == 0
    assert paper.stored == Tuning(delta_scan_threads=chosen) and shown in capsys.readouterr().out


def test_noise_never_picks_a_value_that_does_the_same_work(paper, only):
    """A workgroup has at most 512 threads here, so 512 is the default's equal, and every sample beats the last."""
    only("matvec_threads")
    limits = paper.device.limits.lowered(max_compute_work_group_invocations=512)
    paper.device, samples = replace(paper.device, limits=limits), count()

    def seconds(program, _):
        widest = max(dict(each.pipeline.constants)["THREADS"] for each in program.dispatches)
        return 0.9 ** next(samples) * (1 if widest == 512 else 100)

    paper.seconds = seconds
    assert paper.tune() == 0
    assert paper.stored == Tuning() and next(samples) > 0


def test_time_ends_inside_a_choice_and_earlier_results_stay(paper, only, capsys):
    only("delta_scan_threads", "decode_subgroups_per_core", "matvec_run")
    save_tuning(paper.device, paper.tier, Tuning(decode_subgroups_per_core=32, matvec_run=4))
    paper.times = {64: 1}
    assert paper.tune(seconds=20) == 0
    assert 20 <= paper.now < 20 + 3 * len(CHOICES["decode_subgroups_per_core"])
    assert paper.stored == Tuning(delta_scan_threads=64, decode_subgroups_per_core=32, matvec_run=4)
    notes = capsys.readouterr().err
    assert "2 of 3 choices" in notes and "--seconds" in notes


def test_a_run_that_finishes_no_choice_claims_to_store_none(paper, capsys):
    assert paper.tune(seconds=1) == 0
    assert "stored" not in capsys.readouterr().err and paper.stored == Tuning()


def test_a_stored_value_that_no_longer_gains_gives_way_to_the_default(paper, only):
    only("delta_scan_threads")
    save_tuning(paper.device, paper.tier, Tuning(delta_scan_threads=64))
    assert paper.tune() == 0
    assert paper.stored == Tuning()


def test_ctrl_c_keeps_the_choices_that_were_finished(paper, only):
    only("delta_scan_threads", "matvec_run")
    paper.times, timed = {64: 1}, paper.seconds

    def seconds(program, runs):
        if paper.stored != Tuning():
            raise KeyboardInterrupt
        return timed(program, runs)

    paper.seconds = seconds
    assert paper.tune() == 130
    assert paper.stored == Tuning(delta_scan_threads=64)


@pytest.mark.parametrize("seconds", [200, 10**6])
def test_progress_follows_the_time_or_the_choices_whichever_ends_first(paper, seconds):
    shares = []
    list(tuner.tune(Target(paper.device, paper.tier), seconds, lambda _, done, total: shares.append(done / total)))
    assert shares == sorted(shares) and shares[0] == 0 and 0.9 < shares[-1] < 1


@pytest.mark.parametrize("seconds", ["0", "-5", "soon", "nan"])
def test_a_bad_time_is_refused_in_one_line(paper, capsys, seconds):
    assert paper.tune(seconds) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "--seconds" in line and paper.now == 0
