"""Functions that have no importable name, in-process runs, and the pytest plugin."""

import os
import subprocess
import sys
import threading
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
    parent = os.getpid()

    def scaled_by(factor):
        @attncheck.declare(domain="")
        def attention(q, k, v):
            assert os.getpid() != parent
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
            check_kernel(numpy_kernels.unscaled, domain="", **{QUICK})
        """
    )
    result = pytester.runpytest_subprocess("-p", "attncheck.pytest_plugin", "--attncheck-cases=3")
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["*reproduce*attncheck repro*"])
