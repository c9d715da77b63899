"""What the tests share: the way to the command."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

pytest_plugins = ["pytester"]
# As in a worker: beside other tests, threads that spin slow an in-process function to minutes.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")


@pytest.fixture
def command():
    """Runs a line that starts with `attncheck`, beside the tests. Returns status and text."""

    def run(line):
        done = subprocess.run(
            [sys.executable, "-m", *shlex.split(line)],
            cwd=Path(__file__).parent,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        return done.returncode, done.stdout

    return run
