"""Compiled variants, the autotuner's configurations, and options that a kernel needs together."""

import json
import re
import subprocess
import sys

import pytest

PLAIN = "--declare framework=numpy --declare profile=default"
SHORT = "--where 'tq<=140 tk<=140 hq<=4'"


@pytest.fixture
def verify(command, monkeypatch, tmp_path):
    """Returns the status, the text, the cases, and the modules that were built."""
    runs = iter(range(9))

    def run(name, flags):
        out = tmp_path / str(next(runs))
        log = out.with_suffix(".log")
        log.touch()
        monkeypatch.setenv("COMPILE_LOG", str(log))
        status, text = command(
            f"attncheck verify compiling_kernels.py:{name} {PLAIN} {SHORT} --out {out} {flags}"
        )
        lines = map(json.loads, (out / "results.jsonl").read_text().splitlines())
        cases = [x["case"] for x in lines if x.get("outcome") == "pass"]
        built = {}  # by module: whether that was first done ahead of its call
        for line in log.read_text().splitlines():
            built.setdefault(line.removesuffix(" ahead"), line.endswith(" ahead"))
        return status, text, cases, built

    return run


def values(key, cases):
    return {match[1] for case in cases if (match := re.search(rf" {key}=(\S+)", case))}


def test_keys_that_cost_nothing_vary_over_a_few_modules(verify):
    status, text, cases, built = verify("by_dtype_and_head_dim", "--cases 100 --threads 2")
    assert status == 0, text
    assert len(built) <= 3 and len(cases) > 70
    assert values("d", cases) == {"64", "128"}
    assert len(values("tq", cases)) > 20 and values("causal", cases) and values("hkv", cases)
    assert re.search(r"other combinations of dtype, d, dv than those of \d+ compiled", text)


def test_lengths_that_cost_are_held_whatever_the_threads(verify):
    flags = "--cases 75 --declare causal=bottom_right"  # learning that would build a module
    status, text, cases, built = verify("by_lengths_too", f"{flags} --threads 2")
    assert status == 0, text
    assert len(built) == 3 and len(cases) > 40
    assert "tq, tk" in text and "would have needed more compilations" in text
    assert verify("by_lengths_too", f"{flags} --threads 1")[2] == cases


def test_a_model_gets_code_of_its_own_for_its_heads(command, monkeypatch, tmp_path):
    monkeypatch.setenv("COMPILE_LOG", str(tmp_path / "log"))
    kernel = "compiling_kernels.py:by_heads_and_quick_to_compile"
    status, text = command(f"attncheck verify {kernel} {PLAIN} --model llama-3.2-1b --cases 8")
    assert status == 0 and "hq=32, hkv=8" in text, text


@pytest.mark.parametrize(
    ("name", "flags", "expected"),
    [
        ("needs_alignment_for_flashinfer", "", 0),
        ("needs_alignment_for_flashinfer", "--no-probe", 0),
        ("needs_alignment_by_itself", "", 1),
    ],
)
def test_only_a_call_of_flashinfer_is_spared_misaligned_tensors(verify, name, flags, expected):
    status, text, _, _ = verify(name, f"--cases 30 --property layout --shrink-time 0 {flags}")
    assert (status, "can take a GPU down" in text) == (expected, expected == 0), text


def test_a_fault_in_one_variant_is_found(verify):
    status, text, _, _ = verify("wrong_in_one_module", "--cases 25 --shrink-time 0")
    assert status == 1 and "d=128" in text, text


def test_shrinking_builds_ahead_on_idle_cores_and_ends_at_the_same_case(verify):
    flags = "--cases 4 --property accuracy --no-probe --max-failures 1 --shrink-time 10m"
    in_calls, smallest = [], []
    for threads in (1, 8):
        status, text, _, built = verify(
            "wrong_and_quick_to_compile", f"{flags} --threads {threads}"
        )
        assert status == 1, text
        smallest.append(re.search(r"smallest case +(.*)", text)[1])
        in_calls.append([*built.values()].count(False))
    assert smallest[0] == smallest[1]
    assert 2 * in_calls[1] < in_calls[0], in_calls


def test_an_accident_that_a_dry_call_meets_gets_a_real_call(verify):
    status, text, _, _ = verify("lacks_a_tile_size", "--cases 25 --shrink-time 0")
    assert status == 1 and "KeyError" in text, text


def test_a_crash_in_a_dry_call_is_not_held_against_the_kernel(verify):
    status, text, cases, _ = verify("dies_in_dry_calls", "--cases 25")
    assert status == 0 and len(cases) > 15, text


def test_probing_finds_options_that_are_needed_together(verify):
    status, text, cases, _ = verify("packed_paged_and_causal", "--cases 20 --property accuracy")
    assert status == 0 and len(cases) > 15, text
    assert values("varlen", cases) == {"packed"} and "refused" not in text


@pytest.fixture
def tuned(command, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    return lambda name: command(
        f"attncheck verify tuned_kernels.py:{name} --device host --no-probe --threads 1 --cases 16 "
        "--property accuracy --shrink-time 0 --declare backward=False "
        "--where 'tq<=9 tk<=9 b=1 hq=1 dv=d'"
    )


def test_the_interpreter_is_not_blamed_on_the_kernel_in_bf16(tuned, command):
    line = (
        "attncheck repro 'softmax_attention tq=3 d=8 dtype={}' --device host --no-probe --kernel "
    )
    line += "tuned_kernels.py:doubles_in_its_dtype --declare backward=False"
    assert command(line.format("fp16"))[0] == 0
    status, text = command(line.format("bf16"))
    assert status == 3 and "interpreter computes wrongly in bf16" in text, text


@pytest.mark.parametrize(
    ("name", "wanted", "words"),
    [
        ("casts_an_index", 3, "interpreter cannot run this kernel"),
        ("has_assembly", 3, "interpreter lacks something: inline_asm"),
        ("has_libdevice", 3, "interpreter lacks something: libdevice"),
        ("has_cudas_libdevice", 3, "interpreter lacks a built-in"),
        ("casts_to_bf16", 3, "interpreter computes wrongly in bf16"),
        ("misspells_an_argument", 1, "axes"),
        ("has_a_typo", 1, "no_such_method"),
    ],
)
def test_the_interpreter_is_blamed_only_for_its_gaps(tuned, command, name, wanted, words):
    status, text = command(
        "attncheck repro 'softmax_attention tq=3 d=8 dtype=fp32 grad=none' --device host "
        f"--no-probe --kernel tuned_kernels.py:{name}"
    )
    assert status == wanted and words in text, text


def test_a_fault_in_one_configuration_names_it(tuned):
    status, text = tuned("wrong_in_the_last")
    assert status == 1, text
    assert "config=3" in text and "copy[BLOCK=2048 GAIN=2" in text
    assert "GAIN=3" not in text


@pytest.mark.parametrize(("name", "wanted"), [("resets_its_sum", 0), ("forgets_to_reset", 1)])
def test_a_kernel_must_undo_what_tuning_does_to_its_buffers(tuned, name, wanted):
    status, text = tuned(name)
    assert status == wanted, text


def test_pruned_and_unfit_configurations_do_not_run(tuned):
    status, text = tuned("wrong_where_pruned")
    assert status == 0, text


AHEAD = """
import torch, triton, triton.language as tl
from triton.backends.compiler import GPUTarget
from attncheck._worker.compilation import around

class Driver:
    launcher_cls = get_current_device = get_current_stream = lambda *_: 0
    get_current_target = lambda _: GPUTarget("cuda", 90, 32)

triton.runtime.driver.set_active(Driver())

@triton.jit
def fill(x, n):
    tl.store(x + tl.arange(0, 64), 1.0, tl.arange(0, 64) < n)

def code(n, **request):
    with around({"dry": True, **request}, {}) as reply:
        fill[(1,)](torch.zeros(64), n)
    return reply["code"]

assert code(5) == code(7) != code(16)
code(5, build={"code": code(5), "cores": 2})
hits = []
triton.knobs.compilation.listener = lambda cache_hit, **_: hits.append(cache_hit)
for n in (7, 16):
    fill.warmup(torch.zeros(64), n, grid=(1,))
assert hits == [True, False], hits
"""


def test_what_is_built_ahead_is_what_triton_then_looks_for(monkeypatch, tmp_path):
    pytest.importorskip("triton", minversion="3.5")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "ahead.py").write_text(AHEAD)
    subprocess.run([sys.executable, tmp_path / "ahead.py"], check=True)
