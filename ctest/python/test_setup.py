"""A worker runs the code that the caller has set up, or the call is refused."""

import contextlib
import functools
import importlib
import os
import sys
import threading
from unittest import mock

import numpy as np
import numpy_kernels
import pytest

import attncheck

CASE = "softmax_attention tq=3 tk=5 d=8 dtype=fp32 grad=none"
# Each factor is 1 until a test changes it.
HELPERS = """
BLOCK = 64
LATE = 1
def factor(): return BLOCK / 64
"""
KERNELS = """
import dataclasses, functools, logging, math, threading, types
import numpy as np
import numpy_kernels
import patched_helpers as helpers

@dataclasses.dataclass(frozen=True)
class Tile:
    rows: int = 1

class Tuner:
    stages = 1
    def __init__(self): self.lock, self.warps, self.fast = threading.Lock(), 1, False
    def hurry(self): self.fast = True
    def factor(self): return self.stages * self.warps + self.fast

BLOCK, CONFIG, SIZES, WEIGHTS, BIAS = 64, {"split": {"ways": 1}}, [1], np.ones(2), None
SMALL, SAME = Tile(), Tile()
tile, tuner, options = SMALL, Tuner(), types.SimpleNamespace(gain=1)
log, guard, masks, compiled = logging.getLogger(__name__), threading.Lock(), {}, {}
chosen, loaded, library = None, False, []

def helper(gain=1, *, extra=1): return gain * extra
def doubled(): return 2
bound = functools.partial(helper, extra=1)

@functools.lru_cache
def remembered(): return 1

def build(cache, key): return cache.setdefault(key, threading.Lock())

def factor():
    global chosen
    from patched_helpers import LATE
    chosen = chosen or 1
    return math.prod([
        BLOCK / 64, CONFIG["split"]["ways"], SIZES[-1], WEIGHTS[0], 1 if BIAS is None else BIAS[0],
        tile.rows, SMALL.rows, 1 if tile is SMALL else 2, tuner.factor(), options.gain, helper(),
        bound(), helpers.factor(), LATE, chosen, remembered(), np.cos(0),
    ])

def attention(q, k, v):
    return factor() * numpy_kernels.right(q, k, v)

ONLY_HERE = 1

class Holder:
    @staticmethod
    def _attention(q, k, v): return numpy_kernels.right(q, k, v) * ONLY_HERE

def caching(q, k, v):
    global loaded
    if not loaded:
        library.append(threading.Lock())
        loaded = True
    with guard, library[0], build(compiled, q.shape):
        log.debug("called")
        if q.shape not in masks:
            masks[q.shape] = np.ones(q.shape)
        return masks[q.shape] * numpy_kernels.right(q, k, v) * remembered()
"""
COMPILED_KERNELS = """
import torch, triton, triton.language as tl

@triton.autotune([triton.Config({"BLOCK": n}) for n in (64, 32)], key=[])
@triton.jit
def tuned(x, BLOCK: tl.constexpr): tl.store(x, BLOCK)

@torch.compile(backend="eager")
def weights(s): return torch.softmax(s, -1)

def attention(q, k, v):
    p = weights(torch.einsum("bqhd,bkhd->bhqk", q, k) * q.shape[3] ** -0.5)
    return torch.einsum("bhqk,bkhd->bqhd", p, v) * (tuned.configs[0].kwargs["BLOCK"] / 64)
"""
TORCH_KERNELS = """
import torch

def plain(q, k, v):
    p = torch.softmax(torch.einsum("bqhd,bkhd->bhqk", q, k) * q.shape[3] ** -0.5, -1)
    is_set = torch.backends.cuda.matmul.allow_tf32 and torch.are_deterministic_algorithms_enabled()
    return torch.einsum("bhqk,bkhd->bqhd", p, v).mul(2 if is_set else 1)
"""


@pytest.fixture
def imported(tmp_path, monkeypatch):
    """Imports source as a module. Temporary folders go to `tmp_path / "temp"`."""
    (tmp_path / "temp").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "temp"))
    monkeypatch.syspath_prepend(tmp_path)
    with contextlib.ExitStack() as cleanup:

        def load(name, source):
            (tmp_path / f"{name}.py").write_text(source)
            importlib.invalidate_caches()
            cleanup.callback(sys.modules.pop, name)
            return importlib.import_module(name)

        yield load


@pytest.fixture
def kernels(imported):
    imported("patched_helpers", HELPERS)
    return imported("patched_kernels", KERNELS)


def check(kernel, **keywords):
    return attncheck.repro(kernel, CASE, device="host", **keywords)


PATCHES = {
    "a constant": lambda k, patch: patch.setattr(k, "BLOCK", 32),
    "a constant of another module": lambda k, patch: patch.setattr(k.helpers, "BLOCK", 32),
    "a constant imported in the call": lambda k, patch: patch.setattr(k.helpers, "LATE", 2),
    "a helper, by another": lambda k, patch: patch.setattr(k, "helper", k.doubled),
    "a helper, by a lambda": lambda k, patch: patch.setattr(k.helpers, "factor", lambda: 2),
    "a cached helper": lambda k, patch: patch.setattr(k, "remembered", k.doubled),
    "a nested dict": lambda k, patch: patch.setitem(k.CONFIG["split"], "ways", 2),
    "a list": lambda k, patch: k.SIZES.append(2),
    "an array": lambda k, patch: k.WEIGHTS.fill(2),
    "an array for None": lambda k, patch: patch.setattr(k, "BIAS", np.full(1, 2)),
    "a frozen object": lambda k, patch: patch.setattr(k, "tile", k.Tile(2)),
    "an equal object": lambda k, patch: patch.setattr(k, "tile", k.SAME),
    "an object with a lock": lambda k, patch: patch.setattr(k.tuner, "warps", 2),
    "a flag, through a setter": lambda k, patch: k.tuner.hurry(),
    "a namespace": lambda k, patch: patch.setattr(k.options, "gain", 2),
    "a class attribute": lambda k, patch: patch.setattr(k.Tuner, "stages", 2),
    "a method": lambda k, patch: patch.setattr(k.Tuner, "factor", lambda self: 2),
    "a default": lambda k, patch: patch.setattr(k.helper, "__defaults__", (2,)),
    "a keyword's default": lambda k, patch: patch.setitem(k.helper.__kwdefaults__, "extra", 2),
    "a partial": lambda k, patch: patch.setitem(k.bound.keywords, "extra", 2),
    "a choice that it makes lazily": lambda k, patch: patch.setattr(k, "chosen", 2),
    "a library's function, by a partial": lambda k, patch: patch.setattr(
        np, "cos", functools.partial(np.add, 2)
    ),
    "a library's function": lambda k, patch: patch.setattr(np, "cos", np.arccos),
}


@pytest.mark.parametrize("what", PATCHES)
def test_a_patch_reaches_the_worker(kernels, monkeypatch, what):
    PATCHES[what](kernels, monkeypatch)
    assert check(kernels.attention).verdict == "fail"


def test_a_patched_failure_reproduces_after_the_patch_is_undone(kernels, command):
    with mock.patch.object(kernels, "BLOCK", 32):
        failures = [check(kernels.attention, in_process=x).failures[0] for x in (False, True)]
    assert [command(failure.reproduce)[0] for failure in failures] == [1, 1]


def test_a_closure_sees_the_patches_of_the_modules_that_it_names(kernels, command):
    kernels.helpers.BLOCK = 32
    (failure,) = check(lambda q, k, v: kernels.attention(q, k, v)).failures
    status, text = command(failure.reproduce)
    assert (status, failure.message in text) == (1, True), text


def test_a_static_method_sees_the_patches_of_its_module(kernels):
    kernels.ONLY_HERE = 2
    assert check(kernels.Holder._attention).verdict == "fail"


@pytest.mark.parametrize("in_process", [False, True])
def test_a_name_means_the_module_that_the_caller_has(kernels, in_process):
    name = f"{kernels.__file__}:attention"
    kernels.BLOCK = 32
    with pytest.raises(attncheck.UsageError, match="Reload the module"):
        check(name, in_process=in_process)
    os.utime(kernels.__file__, (0, 0))  # so it cannot have been edited since
    assert check(name, in_process=in_process).verdict == "fail"


def test_unpatched_code_keeps_its_name_with_warm_caches(kernels, tmp_path):
    kernels.caching(*np.ones((3, 1, 2, 1, 8)))
    for name in ("attention", "caching"):
        result = check(getattr(kernels, name))
        assert result.ok, result
        assert f"patched_kernels.py:{name}" in result.report
    assert not list((tmp_path / "temp").iterdir())


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("helper", mock.Mock(return_value=2)),
        ("CONFIG", {"split": {"ways": 2}, 0: threading.Lock()}),
    ],
)
def test_what_cannot_be_carried_is_refused_by_name(kernels, name, value):
    setattr(kernels, name, value)
    with pytest.raises(attncheck.UsageError, match=rf"patched_kernels\.{name} is.*in_process=True"):
        check(kernels.attention)
    assert check(kernels.attention, in_process=True).verdict == "fail"


TUNED = """
import numpy_kernels
CONFIGS, BEST, last, tuned = [{"BLOCK": 32}, {"BLOCK": 64}], {}, None, False

def attention(q, k, v):
    global last, tuned
    last = BEST.setdefault(q.shape, CONFIGS[1])
    if q.shape[1] > 1000: tuned = True
    return numpy_kernels.right(q, k, v) * (last is CONFIGS[1] and not tuned)
"""


def test_a_warm_cache_may_refer_to_a_table_and_a_flag_that_is_set_is_carried(imported):
    kernels = imported("tuned_kernels", TUNED)
    kernels.attention(*np.ones((3, 1, 3, 1, 8)))
    assert check(kernels.attention).ok
    kernels.tuned = True
    assert check(kernels.attention).verdict == "fail"


def asserting(q, k, v):
    assert q.ndim == 4
    return numpy_kernels.right(q, k, v)


def test_a_function_whose_asserts_pytest_has_rewritten_keeps_its_name():
    assert "test_setup.py:asserting" in check(asserting, framework="numpy").report


def test_a_file_that_was_mended_after_its_import_earns_no_pass(imported, tmp_path):
    imported("patched_helpers", HELPERS.replace("/ 64", "/ 8"))
    kernels = imported("patched_kernels", KERNELS)
    (tmp_path / "patched_helpers.py").write_text(HELPERS)
    with pytest.raises(attncheck.UsageError, match=r"patched_helpers\.factor.*has been edited"):
        check(kernels.attention)


def test_compiled_functions_and_autotuners_are_ordinary_and_can_be_patched(imported):
    torch = pytest.importorskip("torch")
    pytest.importorskip("triton")
    kernels = imported("patched_torch", COMPILED_KERNELS)
    kernels.attention(*torch.ones(3, 1, 2, 1, 8))
    result = check(kernels.attention)
    assert (result.ok, "patched_torch.py:attention" in result.report) == (True, True), result
    kernels.tuned.configs = kernels.tuned.configs[1:]
    assert check(kernels.attention).verdict == "fail"


def test_the_switches_and_the_patches_of_pytorch(imported):
    torch = pytest.importorskip("torch")
    kernels = imported("patched_torch", TORCH_KERNELS)
    with mock.patch("torch.softmax"), pytest.raises(attncheck.UsageError, match=r"torch\.softmax"):
        check(kernels.plain)
    with mock.patch("torch.Tensor.mul", lambda x, y: 3 * x):
        assert check(kernels.plain).verdict == "fail"
    torch.backends.cuda.matmul.allow_tf32 = True
    torch.use_deterministic_algorithms(True)
    try:
        assert check(kernels.plain).verdict == "fail"
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False
        torch.use_deterministic_algorithms(False)


def test_the_config_of_jax():
    jax = pytest.importorskip("jax")

    def attention(q, k, v):
        is_set = jax.config.jax_default_matmul_precision == "highest"
        return jax.nn.dot_product_attention(q, k, v) * (2 if is_set else 1)

    with jax.default_matmul_precision("highest"):
        assert check(jax.jit(attention)).verdict == "fail"
