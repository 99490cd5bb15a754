"""`vkinfer tune`: measure tiles and crossovers on this device, and keep them for later runs."""

import argparse
from contextlib import closing

from vkbackend.diagnostics.self_check import verified_target
from vkbackend.diagnostics.tune import tune
from vkbackend.errors import Error, SettingError, limits_as_errors
from vkbackend.kernels.tuning import CHOICES
from vkbackend.planning.stored_tuning import save_tuning
from vkbackend.settings.rules import checked, whole_number
from vkinfer import flags
from vkinfer.output import emit, note, table_head, table_row
from vkinfer.progress import ProgressBar

_WIDTHS = (-26, 7, 6, 8)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for name in ("device", "runtime", "kernels"):
        flags.add_setting(parser, name)
    parser.add_argument("--seconds", default=60, metavar="N", help="stop measuring after this long (default: 60)")


def run(args: argparse.Namespace) -> None:
    settings, seconds = flags.settings_of(args), checked("--seconds", args.seconds, whole_number(1))
    if settings.runtime == "kompute":
        raise SettingError(
            "tune measures on the vulkan runtime, and Kompute uses its results too; leave --runtime out, "
            "or run `vkinfer tune --kernels baseline` for a Manager of your own"
        )
    target, findings = verified_target(settings), []
    with ProgressBar() as progress, limits_as_errors(), closing(tune(target, seconds, progress)) as results:
        for finding, tuning in results:
            findings.append(finding)
            if (path := save_tuning(target.capabilities, target.tier, tuning)) is None:
                raise Error("the results can't be stored; set VKINFER_CACHE to a folder that can be written")
    emit(table_head(("choice", "default", "chosen", "speed-up"), _WIDTHS))
    for name, default, chosen, speed_up in findings:
        emit(table_row((name, default, chosen, f"{speed_up:.2f}"), _WIDTHS))
    if left := len(CHOICES) - len(findings):
        note(f"{left} of {len(CHOICES)} choices stay as they were, as the time ran out; raise --seconds from {seconds}")
    if findings:
        note(f"stored for {target.capabilities.name} in {path}; delete that file to return to the defaults")
