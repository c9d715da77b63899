"""Functions without an importable name, in-process runs, killed callers, and the pytest plugin."""

import os
import runpy
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy_kernels as kernels
import pytest

import attncheck

QUICK = {
    "cases": 6,
    "properties": "accuracy",
    "where": "tq<=40 tk<=40 dtype=fp32",
    "shrink_time": 0,
}


def test_a_closure_runs_in_a_worker_and_its_failure_reproduces(command, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))

    def scaled_by(factor):
        @attncheck.declare(domain="")
        def attention(q, k, v):
            return factor * kernels.right(q, k, v)

        return attention

    assert attncheck.verify(scaled_by(1), **QUICK).ok
    assert not list(tmp_path.iterdir())
    (failure,) = attncheck.verify(scaled_by(2), **QUICK).failures
    status, text = command(failure.reproduce)
    assert status == 1
    assert failure.message in text


def test_a_script_is_not_run_again_by_its_worker(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import attncheck, numpy_kernels\n"
        "open('runs', 'a').write('x')\n"
        "def attention(q, k, v): return numpy_kernels.right(q, k, v)\n"
        f"assert attncheck.verify(attention, framework='numpy', domain='', **{QUICK}).ok\n"
    )
    paths = os.pathsep.join([str(Path(__file__).parent), *map(os.path.abspath, sys.path)])
    environment = os.environ | {"PYTHONPATH": paths}
    subprocess.run([sys.executable, script], cwd=tmp_path, env=environment, check=True)
    assert (tmp_path / "runs").read_text() == "x"


def test_in_process_takes_what_cannot_be_pickled_and_still_shrinks():
    lock, seen = threading.Lock(), set()

    def attention(q, k, v):
        with lock:
            seen.add(threading.get_ident())
        return kernels.right(q, k, v) + (q.shape[1] > 5)

    keywords = QUICK | {"framework": "numpy", "domain": "", "shrink_time": 20}
    with pytest.raises(attncheck.UsageError, match="in_process=True"):
        attncheck.verify(attention, **keywords)
    result = attncheck.verify(attention, in_process=True, **keywords)
    assert " tq=6 " in result.failures[0].case
    assert seen == {threading.get_ident()}


def test_the_fixture_fails_a_test_with_the_report(pytester, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    pytester.makepyfile(
        f"""
        import numpy_kernels
        def test_right(check_kernel):
            assert check_kernel(numpy_kernels.right, domain="", **{QUICK}).counts.total() == 3
        def test_wrong(check_kernel):
            check_kernel(numpy_kernels.changes_input, domain="", **{QUICK})
        """
    )
    result = pytester.runpytest_subprocess("-p", "attncheck.pytest_plugin", "--attncheck-cases=3")
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["*reproduce*attncheck repro*"])


# Its kernel starts a child, says where it runs, and hangs without ever releasing the GIL.
HANGING_SCRIPT = """
import ctypes, os, signal, subprocess, attncheck
signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background ignores it
def attention(q, k, v):
    child = subprocess.Popen(["sleep", "600"])
    with open("draft", "w") as file:
        print(os.getppid(), os.getpid(), child.pid, file=file)
    os.rename("draft", "pids")
    ctypes.PyDLL(None).sleep(600)
attncheck.verify(attention, time="10m", timeout="10m", framework="numpy")
"""


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_process_and_no_file_outlives_the_caller(tmp_path, stop):
    (tmp_path / "temp").mkdir()
    paths = os.pathsep.join(map(os.path.abspath, sys.path))
    environment = os.environ | {"PYTHONPATH": paths, "TMPDIR": str(tmp_path / "temp")}
    words = [sys.executable, "-c", HANGING_SCRIPT]
    with subprocess.Popen(words, cwd=tmp_path, env=environment) as caller:
        try:
            wait_for((tmp_path / "pids").exists)
            pids = (tmp_path / "pids").read_text().split()
            assert all(map(is_running, pids))
            assert list((tmp_path / "temp").glob("*/attention.pickle"))
        finally:
            caller.send_signal(stop)
    wait_for(lambda: not any(map(is_running, pids)) and not list((tmp_path / "temp").iterdir()))


def test_the_plugin_loads_in_a_pytest_that_lacks_the_names_of_its_types(monkeypatch):
    monkeypatch.delattr(pytest, "Parser")  # as in pytest 6
    monkeypatch.delattr(pytest, "FixtureRequest")
    assert "check_kernel" in runpy.run_path(Path(attncheck.__file__).with_name("pytest_plugin.py"))
