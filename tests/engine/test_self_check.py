"""A driver that gets a fast kernel wrong, played by a wrong constant on a device that claims to be a GPU."""

from dataclasses import replace

import pytest

from tests.support.models import tiny_model
from tests.support.tools import require
from vkbackend.device.capabilities import Tier
from vkbackend.engine import planning, self_check
from vkbackend.engine.engine import Engine
from vkbackend.engine.settings import Settings
from vkbackend.errors import DeviceLost, Error
from vkbackend.formats.gguf_file import GGUFFile
from vkbackend.kernels import matvec

pytestmark = pytest.mark.slow


@pytest.fixture
def checks(monkeypatch, tmp_path):
    """The tier of each check that really ran."""
    monkeypatch.setenv("VKINFER_CACHE", str(tmp_path))
    device = replace(
        planning.find_device(Settings()), kind="integrated", matrix_shape=None, has_matrix_conversions=False
    )
    require(device.choose_tier() == Tier.SUBGROUP, "a device with the subgroup tier")
    monkeypatch.setattr(planning, "find_device", lambda *_: device)
    ran, compare = [], self_check._agrees_with_baseline
    monkeypatch.setattr(self_check, "_agrees_with_baseline", lambda target: ran.append(target.tier) or compare(target))
    return ran


def loaded_tier(**settings):
    with (
        GGUFFile(tiny_model("llama-tiny")) as file,
        Engine(file, planning.make_plan(file, Settings(**settings))) as engine,
    ):
        return engine.report()["settings"]["kernels"]


def test_correct_kernels_are_checked_once_and_kept(checks, caplog):
    assert [loaded_tier(), loaded_tier()] == ["subgroup", "subgroup"]
    assert checks == [Tier.SUBGROUP]
    assert not caplog.records


def test_a_lost_device_leaves_no_verdict(checks, monkeypatch):
    results = self_check._results

    def lost_on_the_fast_tier(target):
        if target.tier > Tier.BASELINE:
            raise DeviceLost("the driver reset the GPU")
        return results(target)

    with monkeypatch.context() as patch, pytest.raises(DeviceLost):
        patch.setattr(self_check, "_results", lost_on_the_fast_tier)
        loaded_tier()
    assert loaded_tier() == "subgroup"


def test_a_wrong_fast_kernel_is_caught_and_the_fallback_is_announced(checks, caplog, monkeypatch):
    right = matvec.make_pipeline

    def miscompiled(target, kernel, threads, **constants):
        return right(
            target, kernel, threads, **constants | {"NORM": constants["NORM"] and target.tier == Tier.BASELINE}
        )

    monkeypatch.setattr(matvec, "make_pipeline", miscompiled)
    assert [loaded_tier(), loaded_tier()] == ["baseline", "baseline"]
    assert checks == [Tier.SUBGROUP]
    assert caplog.text.count("subgroup kernels give wrong results") == 2
    with pytest.raises(Error, match=r"wrong results.*--kernels baseline"):
        loaded_tier(kernels="subgroup")
