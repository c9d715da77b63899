"""Follows docs/tutorial.md: its commands print what it shows, and its gate works as an action."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]
BLOCKS = re.findall(r"```(console|diff)\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.S)


def run(words, **variables):
    done = subprocess.run(
        words,
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    return done.returncode, done.stdout


def run_action(arguments):
    steps = yaml.safe_load((ROOT / "action.yml").read_text())["runs"]["steps"]
    (script,) = (step["run"] for step in steps if step.get("id") == "gate")
    return run(
        ["bash", "-eo", "pipefail", "-c", script],
        PATH=f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        BASELINE="attncheck.toml",
        ARGUMENTS=arguments,
        OUT="the results",
        GITHUB_RUN_NUMBER="7",
        GITHUB_STEP_SUMMARY="summary.md",
    )


def test_the_tutorial_goes_as_it_says(monkeypatch, tmp_path):
    pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.chdir(tmp_path)
    kernel, buggy = tmp_path / "tutorial.py", (ROOT / "examples/tutorial.py").read_text()
    kernel.write_text(buggy)
    statuses = []
    for kind, block in BLOCKS:
        first, *rest = block.splitlines()
        if kind == "diff":
            mended = "\n".join(line[1:] for line in block.splitlines())
            kernel.write_text(buggy.replace(first[1:], mended))
            continue
        status, text = run([sys.executable, "-m", *shlex.split(first.removeprefix("$ "))])
        statuses.append(status)
        for line in rest:
            assert line.removesuffix("...").removesuffix("(x86_64)") in text, text
    assert statuses == [1, 0, 0]

    kernel.write_text(buggy)
    status, text = run_action("--where=tq<9 tk<9\n\n--max-failures=1\n--shrink-time=0\n")
    assert status == 1 and "o is wrong" in Path("summary.md").read_text(), text
