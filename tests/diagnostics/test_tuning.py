from dataclasses import replace

import pytest

from vkbackend.diagnostics import tune as tuner
from vkbackend.kernels.tuning import Tuning
from vkbackend.planning.stored_tuning import save_tuning, tuning_file
from vkbackend.planning.targets import find_device, make_target
from vkbackend.settings import Settings
from vkinfer.main import main


@pytest.fixture
def device(monkeypatch, tmp_path):
    monkeypatch.setenv("VKINFER_CACHE", str(tmp_path))
    return find_device(Settings())


def tuning_of(device):
    return make_target(Settings(), device).tuning


def test_stored_choices_serve_their_own_device_and_driver_only(device):
    save_tuning(device, device.choose_tier(), Tuning(matvec_run=4))
    assert tuning_of(device) == Tuning(matvec_run=4)
    assert tuning_of(replace(device, identity="another driver")) == Tuning()


def test_version_1_opens_and_drops_what_is_not_offered_with_a_note(device, caplog):
    stored = b'{"version": 1, "choices": {"matvec_threads": 256, "matvec_run": 77, "retired": 1}}'
    tuning_file(device, device.choose_tier()).write(stored)
    assert tuning_of(device) == Tuning(matvec_threads=256)
    assert "ignoring matvec_run, retired in" in caplog.text


@pytest.mark.parametrize("fault", ["damaged", "foreign", "newer", "not an object"])
def test_a_bad_file_is_ignored_with_a_note(device, caplog, fault):
    tier, other = device.choose_tier(), replace(device, identity="another card")
    path = save_tuning(device, tier, Tuning(matvec_run=4))
    if fault == "damaged":
        path.write_bytes(path.read_bytes()[:-3])
    elif fault == "foreign":
        path.write_bytes(save_tuning(other, tier, Tuning(matvec_run=4)).read_bytes())
    else:
        tuning_file(device, tier).write(b'{"version": 2, "choices": {"matvec_run": 4}}' if fault == "newer" else b"[]")
    assert tuning_of(device) == Tuning()
    assert f"ignoring {path}" in caplog.text


@pytest.mark.slow
def test_the_command_runs_the_kernels_and_stores_what_it_prints(device, monkeypatch, capsys):
    """Whichever value is faster here, the table and the file agree."""
    monkeypatch.setattr(tuner, "CHOICES", {"delta_scan_threads": (128, 64)})
    assert main(["tune", "--seconds", "600"]) == 0
    name, default, chosen, speed_up = capsys.readouterr().out.splitlines()[-1].replace("|", " ").split()
    assert (name, default) == ("delta_scan_threads", "128") and (float(speed_up) > 1) == (chosen == "64")
    assert tuning_file(device, device.choose_tier()).read() is not None
    assert tuning_of(device) == Tuning(delta_scan_threads=int(chosen))
