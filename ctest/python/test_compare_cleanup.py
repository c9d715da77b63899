"""Dumps replace only their own files, and no process or file outlives the one that made it."""

import os
import resource
import select
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from attncheck import _executable

CASE = "softmax_attention tq=5 d=32"
PATIENCE = 120  # seconds; it only keeps a broken build from hanging the tests


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ATTNCHECK_PYTHON", sys.executable)


def attncheck(*words, **options):
    return subprocess.run([_executable.find(), *words], capture_output=True, text=True, **options)


def repro(**options):
    words = ["repro", CASE, "--kernel", "flash", "--device", "host", "--dump", "a.safetensors"]
    return attncheck(*words, **options)


def files():
    return {path.name: path.read_bytes() for path in Path().iterdir()}


def test_a_dump_replaces_its_own_files_only():
    assert repro().returncode == 0
    own = files()
    assert repro().returncode == 0
    for name, text, cause in [
        ("a.safetensors", b"weights", "does not have the mark"),
        ("a.safetensors", own["a.safetensors"][:-8] + np.float64(7).tobytes(), "was changed"),
        ("a_repro.py", b"print('mine')\n", "does not have the mark"),
        ("a_repro.py", own["a_repro.py"] + b"# my kernel\n", "was changed"),
    ]:
        Path(name).write_bytes(text)
        ran = repro()
        assert ran.returncode == 2
        assert f"{name}, which {cause}" in ran.stderr
        assert files() == own | {name: text}
        Path(name).write_bytes(own[name])


def test_one_command_keeps_the_dump_of_another():
    assert repro().returncode == 0
    Path("call.safetensors").write_bytes(Path("a.safetensors").read_bytes())
    for _ in range(2):
        assert attncheck("reference", "call.safetensors", "--dump", "r.safetensors").returncode == 0
    before = files()
    for command in (["reference"], ["compare", "--kernel", "flash", "--device", "host"]):
        ran = attncheck(*command, "call.safetensors", "--dump", "a.safetensors")
        assert f"mark of attncheck {command[0]}" in ran.stderr
    assert files() == before


def test_a_failed_write_is_an_error_and_leaves_nothing():
    x = np.ones((1, 64, 1, 64), np.float32)
    for name in "qkv":
        np.save(name, x)
    before = files()
    command = [_executable.find(), "reference", *before, "--layout", "bthd", "--dump"]

    def limit_files():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    ran = attncheck(*command[1:], "r.safetensors", preexec_fn=limit_files)
    assert ran.returncode != 0
    assert "cannot write" in ran.stderr
    assert files() == before
    with open("/dev/full", "wb") as full:
        assert subprocess.run([*command, "-"], stdout=full).returncode == 2


def stalling_program(starts_a_child):
    """Stands in for a slow child. The pipe `alive` is at its end once all of it has gone."""
    os.mkfifo("alive")
    work = "sleep 1000 & wait" if starts_a_child else "exec sleep 1000"
    Path("stall").write_text(f"#!/bin/sh\nexec >alive\nsleep 0.2\necho started\n{work}\n")
    Path("stall").chmod(0o755)
    return str(Path("stall").absolute())


def assert_all_ends_with(command, environment, ending):
    os.mkdir("tmp")
    with (
        open(os.open("alive", os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as alive,
        subprocess.Popen(
            command,
            env=os.environ | environment | {"TMPDIR": str(Path("tmp").absolute())},
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as parent,
    ):
        assert select.select([alive], [], [], PATIENCE)[0]
        assert alive.read() == b"started\n"
        parent.send_signal(ending)
        assert select.select([alive], [], [], PATIENCE)[0]
        assert alive.read() == b""
    assert os.listdir("tmp") == []


ENDINGS = pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])


@ENDINGS
def test_the_reader_of_an_archive_and_its_children_end_with_compare(ending):
    np.savez("t.npz", q=np.ones(4))
    python = {"ATTNCHECK_PYTHON": stalling_program(starts_a_child=True)}
    assert_all_ends_with([_executable.find(), "compare", "t.npz"], python, ending)


@ENDINGS
@pytest.mark.parametrize(
    "call", ["assert_close(op, {'q': x}, {'o': x})", "reference(op, {'q': x})"]
)
def test_the_executable_ends_with_python(call, ending):
    code = f"import attncheck; op, x = 'softmax_attention', [1.0]; attncheck.{call}"
    executable = {"ATTNCHECK_EXECUTABLE": stalling_program(starts_a_child=False)}
    assert_all_ends_with([sys.executable, "-c", code], executable, ending)
