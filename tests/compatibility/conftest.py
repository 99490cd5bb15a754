"""What version 0.1.0 documented. A change that needs an edit in this folder breaks someone's program."""

import shlex
from pathlib import Path

import pytest

from tests.compatibility.commands import Outcome
from tests.compatibility.files import fill_folder
from tests.compatibility.hub import serving_hub
from vkinfer.main import main

_MANY_LOADS = ("test_generating.py", "test_measuring.py")


def pytest_collection_modifyitems(items):
    """These marks turn off the suite's patches to the engine, so that it runs as it does for a user.

    The files that load a model dozens of times keep its compiled kernels from one load to the next.
    """
    for item in items:
        if item.path.parent == Path(__file__).parent:
            item.add_marker(pytest.mark.self_check)
            if item.path.name not in _MANY_LOADS:
                item.add_marker(pytest.mark.own_device)


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return fill_folder(tmp_path_factory.mktemp("examples"))


@pytest.fixture(autouse=True)
def _among_the_files(folder, monkeypatch):
    monkeypatch.chdir(folder)


@pytest.fixture
def vkinfer(capsys):
    """Runs a command line, and any further words, in this process."""

    def run(line, *words):
        capsys.readouterr()
        try:
            status = main([*shlex.split(line), *map(str, words)])
        except SystemExit as ending:
            status = ending.code
        return Outcome(status, *capsys.readouterr())

    return run


@pytest.fixture(scope="module")
def hub(folder, tmp_path_factory):
    """The environment in which a new process fetches from a hub on the loopback."""
    with serving_hub(folder, tmp_path_factory.mktemp("home")) as environment:
        yield environment
