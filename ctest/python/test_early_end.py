"""A run that never starts leaves no earlier pass, and one that is interrupted keeps its faults."""

import os
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy_kernels
import pytest

import attncheck

QUICK = {"cases": 2, "properties": "accuracy", "where": "tq<9 tk<9 dtype=fp32", "domain": ""}
QUICK |= {"layout": "bthd", "profile": "default"}  # which leaves nothing to learn


def with_a_lock():
    lock = threading.Lock()

    def attention(q, k, v):
        with lock:
            return numpy_kernels.right(q, k, v)

    return attention


@pytest.mark.parametrize(
    ("kernel", "keywords", "cause"),
    [(with_a_lock(), {}, "no pickle"), (numpy_kernels.right, {"layuot": "bhtd"}, "layuot")],
)
def test_an_error_in_python_ends_the_earlier_pass(command, tmp_path, kernel, keywords, cause):
    assert attncheck.verify("numpy_kernels:right", out=tmp_path, **QUICK).ok
    with pytest.raises(attncheck.UsageError, match=cause):
        attncheck.verify(kernel, out=tmp_path, **QUICK, **keywords)
    status, text = command(f"attncheck report {tmp_path}")
    assert (status, cause in text, (tmp_path / "junit.xml").exists()) == (3, True, False), text
    assert command(f"attncheck report {tmp_path}/earlier/1")[0] == 0


def test_an_error_in_python_ends_the_pass_of_an_earlier_campaign(tmp_path):
    (tmp_path / ".campaign").write_text("2 flash")
    (tmp_path / "junit.xml").write_text('<?xml version="1.0"?>\n<testsuites name="attncheck"/>')
    with pytest.raises(attncheck.UsageError, match="no pickle"):
        attncheck.campaign(with_a_lock(), shards=2, out=tmp_path, framework="numpy")
    assert not (tmp_path / "junit.xml").exists()


KERNEL = "numpy_kernels.py:first_heads_only"
WHERE = "tq<9 tk<9 d=16 dv=d dtype=fp32"
COMMAND = ["-m", "attncheck", "verify", KERNEL, "--time=1h", "--property=accuracy", "--no-probe"]
SCRIPT = f"""
import sys, attncheck
keywords = dict(properties="accuracy", where="{WHERE}", domain="", layout="bthd", profile="default")
attncheck.verify("{KERNEL}", time="1h", out=sys.argv[2], **keywords)
"""


def has_gone_past_a_fault(results):
    """Cases are written in their order, and the next one only once a failure has been shrunk."""
    lines = results.read_text() if results.exists() else ""
    return re.search(r'"outcome":"fail".*\n.*\n', lines)


@pytest.mark.parametrize("words", [[*COMMAND, "--where", WHERE], ["-c", SCRIPT]])
def test_ctrl_c_prints_the_faults_that_were_shrunk(command, tmp_path, words):
    with subprocess.Popen(
        [sys.executable, *words, "--out", tmp_path],
        cwd=Path(__file__).parent,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as run:
        try:
            while not has_gone_past_a_fault(tmp_path / "results.jsonl") and run.poll() is None:
                time.sleep(0.05)
            run.send_signal(signal.SIGINT)
            text = run.communicate(timeout=120)[0]
        finally:
            run.kill()
    assert run.returncode == -signal.SIGINT, text
    for report in (text, command(f"attncheck report {tmp_path}")[1]):
        assert re.search("fault 1: o is wrong with.* GQA", report), report
        assert "the run was interrupted" in report
    assert command(re.search(r"attncheck repro .*", text)[0])[0] == 1
