"""bench on Python functions: each framework's time and memory, and results that are not redone."""

import json
import time
from pathlib import Path

from attncheck._worker.frameworks.meter import Meter

NUMPY = """
import time
import numpy as np
from numpy_kernels import right

calls = 0
kept = None

def compiles_then_sleeps(q, k, v):
    global calls
    calls += 1
    time.sleep(0.5 if calls == 1 else 0.005)
    return right(q, k, v)

def allocates(q, k, v):
    np.ones(32 << 20, np.uint8)
    return right(q, k, v)

def writes_once(q, k, v):
    global calls, kept
    calls += 1
    if calls <= 2:
        kept = right(q, k, v)
    return kept

def runs_out(q, k, v):
    raise MemoryError
"""

TORCH = """
import time
import torch
from test_frameworks import sdpa

class Pause(torch.autograd.Function):
    @staticmethod
    def forward(ctx, o):
        time.sleep(0.03)
        return o.clone()

    @staticmethod
    def backward(ctx, do):
        time.sleep(0.003)
        return do

def attention(q, k, v):
    return Pause.apply(sdpa(q, k, v))
"""


def bench(command, folder, source, names, case, more=""):
    path = folder / "kernels.py"
    path.write_text(f"import sys\nsys.path.append({str(Path(__file__).parent)!r})\n{source}")
    kernels = " ".join(name if ":" in name else f"{path}:{name}" for name in names)
    status, text = command(
        f"attncheck bench {kernels} --case '{case}' --device host --time 0 --no-probe "
        f"--out {folder / 'out'} {more}"
    )
    lines = (folder / "out/measurements.jsonl").read_text().splitlines()
    assert len(lines) == len(names), text
    return status, [json.loads(line) for line in lines]


def test_numpy(command, tmp_path):
    names = ["compiles_then_sleeps", "allocates", "writes_once", "runs_out"]
    status, (sleeps, allocates, once, runs_out) = bench(
        command, tmp_path, NUMPY, names, "tq=16 d=8 dtype=fp32", "--rounds 2"
    )
    assert status == 1
    seconds = sleeps["forward"]["seconds"]
    assert len(seconds) == 10
    assert 0.005 <= min(seconds) <= max(seconds) < 0.5
    assert sleeps["copy_bandwidth"] > 0
    assert sleeps["forward"]["peak_bytes"] < 2 << 20
    assert 30 << 20 < allocates["forward"]["peak_bytes"] < 36 << 20
    assert (once["cell"], "forward" in once) == ("failed", False)
    assert "not when repeated" in once["reason"]
    assert runs_out["cell"] == "out_of_memory"


def test_the_cpu_clock_counts_sleep():
    meter = Meter(cpu_time=True)
    for _ in range(3):
        meter.mark()
        time.sleep(0.02)
        meter.mark()
    assert max(meter.take_spans()) > 0.01


def test_backward_alone_in_pytorch_and_jax(command, tmp_path):
    status, (paused, jax) = bench(
        command, tmp_path, TORCH, ["attention", "jax:xla"], "tq=16 d=8 dtype=fp32"
    )
    assert status == 0
    assert min(paused["forward"]["seconds"]) >= 0.03
    assert 0.003 <= min(paused["backward"]["seconds"]) < 0.03
    assert (jax["clock"], jax["compared"]) == ("host", 1)
    assert jax["backward"]["flops"] == 2.5 * 4 * 16 * 16 * 8
