"""Running the command line, and what its every refusal must look like."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

CHECKOUT = Path(__file__).parents[2]
PROSE = CHECKOUT / "tests" / "data" / "prose.txt"
VKINFER = [sys.executable, "-m", "vkinfer"]


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    def ok(self):
        assert self.status == 0, self.err
        return self

    def json(self):
        return json.loads(self.ok().out)

    def refused(self, status, *words):
        """One line, with a cause and a way out, that holds each of `words`."""
        lines = [line for line in self.err.splitlines() if not line.startswith("warning: ")]
        assert (self.status, self.out, len(lines)) == (status, "", 1), self
        assert lines[0].startswith("vkinfer: ") and "; " in lines[0]
        assert [word for word in map(str, words) if word not in lines[0]] == [], lines[0]
        return lines[0]


def in_new_process(*arguments, program=VKINFER, stdin=b"", cwd=None, **environment):
    command = [str(word) for word in (*program, *arguments)]
    variables = os.environ | {name: str(value) for name, value in environment.items()}
    done = subprocess.run(command, input=stdin, capture_output=True, env=variables, cwd=cwd, timeout=600)
    return Outcome(done.returncode, done.stdout.decode(), done.stderr.decode())
