"""A pass in workers holds only if the caller's very function passes too."""

import contextlib
import os
import random
import resource
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import stateful_kernels as kernels

import attncheck

CASE = "softmax_attention tq=3 tk=5 d=8 dtype=fp32 grad=none"
QUICK = {"properties": "accuracy", "where": "tq<=20 tk<=20 dtype=fp32,fp16", "domain": ""}
QUICK |= {"layout": "bthd", "profile": "default"}  # which leaves nothing to learn


@contextlib.contextmanager
def beside_a_thread():
    """No fork is made of a process that has one."""
    ended = threading.Event()
    threading.Thread(target=ended.wait).start()
    try:
        yield
    finally:
        ended.set()


@pytest.mark.parametrize("state", kernels.SPOILERS)
def test_state_that_no_worker_gets_earns_no_pass(state):
    with kernels.spoilt(state):
        result = attncheck.repro(kernels.attention, CASE)
    assert result.verdict == "unchecked", result
    assert "in your own process o is wrong" in result.report


def test_a_late_feature_is_repeated_and_the_folder_holds_no_pass(command, tmp_path):
    result = attncheck.verify(kernels.attention, cases=3, **QUICK)
    assert (result.ok, "3 cases in the calling process" in result.report) == (True, True), result
    with kernels.spoilt("a table for one head dim"), beside_a_thread():
        result = attncheck.verify(f"{kernels.__file__}:attention", cases=60, out=tmp_path, **QUICK)
    assert (result.verdict, "in_process=True" in result.report) == ("unchecked", True), result
    assert command(f"attncheck report {tmp_path}")[0] == 3


def test_a_caller_that_serves_by_itself_keeps_its_random_state():
    torch = pytest.importorskip("torch")

    def states():
        numpy_state = np.random.get_state()
        own = numpy_state[1].tolist(), numpy_state[2]
        return random.getstate(), own, torch.get_rng_state().tolist(), torch.initial_seed()

    torch.rand(3)
    before = states()
    with beside_a_thread():
        assert attncheck.repro(kernels.draws_numbers, CASE).ok
    assert kernels.callers == {os.getpid()}
    assert states() == before


SCRIPT = f"""
import attncheck, stateful_kernels as kernels
assert attncheck.repro(kernels.draws_numbers, "{CASE}").ok
assert not kernels.callers
kernels.local.crashes = True
print(attncheck.repro(kernels.attention, "{CASE}"))
"""


def test_a_caller_without_threads_is_not_changed_and_survives_a_crash():
    paths = os.pathsep.join([str(Path(__file__).parent), *map(os.path.abspath, sys.path)])
    environment = os.environ | {"PYTHONPATH": paths}
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT], env=environment, capture_output=True, text=True
    )
    assert (done.returncode, "own process it crashes" in done.stdout) == (0, True), done


def test_a_caller_may_have_many_files_but_must_not_ignore_its_children():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.ExitStack() as undo:
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 2048)), hard))
        undo.callback(resource.setrlimit, resource.RLIMIT_NOFILE, (soft, hard))
        for _ in range(1100):
            undo.callback(os.close, os.open(os.devnull, os.O_RDONLY))
        assert attncheck.repro(kernels.attention, CASE).ok
        undo.callback(signal.signal, signal.SIGCHLD, signal.signal(signal.SIGCHLD, signal.SIG_IGN))
        with pytest.raises(attncheck.UsageError, match="SIGCHLD"):
            attncheck.repro(kernels.attention, CASE)
