"""Follows docs/tutorial.md and docs/how-to/: their commands print what the pages show.

A page's reader copies the examples that it links to, saves each Python block that starts with a
file's name, applies each diff and runs each console block.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]
# The exit statuses of each page's commands.
HOW_TO = {
    "bring-a-formula.md": [1, 0],
    "check-a-serving-kernel.md": [1, 0, 0],
    "find-a-nan.md": [0, 1, 1, 0],
    "gate-a-change.md": [0, 1],
    "get-tolerances.md": [0, 0, 0],
    "reproduce-a-report.md": [1, 1, 0],
}
# Errors, counts and times change with the machine and the generator. A size such as d=16 must stay.
FIGURE = r" +-?(?:nan|\d[\d.e+-]*)"


@pytest.fixture(autouse=True)
def empty_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # NumPy's idle threads would triple the CPU time
    monkeypatch.chdir(tmp_path)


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


def apply_diff(diff):
    old, new = (
        "".join(line[1:] for line in diff.splitlines(keepends=True) if line[0] != other)
        for other in "+-"
    )
    (file,) = (x for x in Path().glob("*.py") if old in x.read_text())
    file.write_text(file.read_text().replace(old, new))


def run_command(line, shown, exact):
    program, *words = shlex.split(line)
    if program == "pytest":  # the package is not installed, so pytest does not find its plugin
        words += ["-p", "attncheck.pytest_plugin"]
    status, text = run([sys.executable, *([] if program == "python" else ["-m", program]), *words])
    for expected in shown:
        start = expected.removesuffix("...").rstrip().replace("x86_64", os.uname().machine)
        parts = [start] if exact else re.split(FIGURE, start)
        assert re.search(FIGURE.join(map(re.escape, parts)), text), f"{expected}\nnot in\n{text}"
    return status


def follow(page, exact=False):
    """Returns the exit statuses."""
    text = page.read_text()
    shutil.copy(ROOT / re.search(r"examples/\w+\.py", text)[0], ".")
    statuses = []
    for kind, block in re.findall(r"```(\w+)\n(.*?)```", text, re.S):
        if kind == "python" and (name := re.match(r"# (\w+\.py)\n", block)):
            Path(name[1]).write_text(block)
        elif kind == "diff":
            apply_diff(block)
        elif kind == "console":
            for command in re.split(r"^\$ ", block, flags=re.M)[1:]:
                line, *shown = command.splitlines()
                statuses.append(run_command(line, shown, exact))
    return statuses


def test_the_tutorial_goes_as_it_says_and_its_gate_works_as_an_action(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert follow(ROOT / "docs/tutorial.md", exact=True) == [1, 0, 0]

    shutil.copy(ROOT / "examples/tutorial.py", ".")
    status, text = run_action("--where=tq<9 tk<9\n\n--max-failures=1\n--shrink-time=0\n")
    assert status == 1 and "o is wrong" in Path("summary.md").read_text(), text


@pytest.mark.parametrize("page", sorted((ROOT / "docs/how-to").iterdir()), ids=lambda x: x.stem)
def test_a_how_to_page_goes_as_it_says(page):
    assert follow(page) == HOW_TO[page.name]
