import pytest

from tests.cli.running import Outcome
from tests.support.models import tiny_model
from vkbackend.engine.engine import Engine
from vkinfer.main import main


@pytest.fixture
def vkinfer(capsys):
    """Runs a command in this process, where an exception that would have been a traceback fails the test."""

    def run(*arguments):
        capsys.readouterr()
        try:
            status = main([str(word) for word in arguments])
        except SystemExit as ending:
            status = ending.code
        return Outcome(status, *capsys.readouterr())

    return run


@pytest.fixture
def tiny():
    """Its vocabulary is bytes, so an ASCII prompt has a token for each character."""
    return tiny_model("llama-tiny")


@pytest.fixture
def loads(monkeypatch):
    """The plan of each model that has been put on the device."""
    plans, load = [], Engine.__init__

    def counted(self, file, plan, *arguments, **options):
        plans.append(plan)
        load(self, file, plan, *arguments, **options)

    monkeypatch.setattr(Engine, "__init__", counted)
    return plans
