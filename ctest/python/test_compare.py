"""attncheck compare and repro --dump, on files that the real libraries write."""

import json
import os
import runpy
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

from attncheck import _executable

torch = pytest.importorskip("torch")
st = pytest.importorskip("safetensors.torch")

ROOT = Path(__file__).parents[2]
BTHD = ("--layout", "bthd")


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ATTNCHECK_PYTHON", sys.executable)


def expect(status, *arguments, says=()):
    ran = subprocess.run([_executable.find(), *arguments], capture_output=True, text=True)
    text = ran.stdout + ran.stderr
    assert ran.returncode == status, text
    for part in [says] if isinstance(says, str) else says:
        assert part in text
    return text


def compare(status, tensors, *flags, says=()):
    st.save_file({n: x.contiguous().clone() for n, x in tensors.items()}, "t.safetensors")
    return expect(status, "compare", "t.safetensors", *flags, says=says)


def attend(q, k, v, **options):
    o = torch.nn.functional.scaled_dot_product_attention(
        *(x.double().transpose(1, 2) for x in (q, k, v)), enable_gqa=True, **options
    )
    return o.transpose(1, 2).to(q.dtype).contiguous()


def call(dtype=torch.bfloat16, tq=9, tk=9, hq=4, hkv=4, **options):
    torch.manual_seed(0)
    q = torch.randn(2, tq, hq, 32).to(dtype)
    k, v = torch.randn(2, 2, tk, hkv, 32).to(dtype)
    return {"q": q, "k": k, "v": v, "o": attend(q, k, v, **options)}


def with_gradients(t):
    leaves = [t[name].double().requires_grad_() for name in "qkv"]
    do = torch.randn_like(t["o"])
    gradients = torch.autograd.grad(attend(*leaves), leaves, do.double())
    names = ("dq", "grad_key", "v.grad")
    return {
        **t,
        "grad_out": do,
        **{n: g.to(do.dtype) for n, g in zip(names, gradients, strict=True)},
    }


def save_npy(t, change=lambda x: x):
    for name, x in t.items():
        np.save(name, change(x.numpy()))
    return [f"{name}.npy" for name in t]


def save_ml_dtypes(t):
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    np.savez("t.npz", **{name: x.float().numpy().astype(bfloat16) for name, x in t.items()})
    return ["t.npz"]


def save_compressed(t):
    names = {"q": "Query", "k": "KEY", "v": "layer0/value", "o": "attn.out"}
    np.savez_compressed("t.npz", **{names[n]: np.asfortranarray(x.numpy()) for n, x in t.items()})
    return ["t.npz"]


def save_bits(t):
    files = save_npy({name: x.view(torch.int16) for name, x in t.items()})
    return [*files, "--case", "dtype=bf16"]


def save_renamed(t):
    files = save_npy({f"dump_{name}": x for name, x in t.items()})
    return [f"{name}={file}" for name, file in zip(t, files, strict=True)]


@pytest.mark.parametrize(
    ("dtype", "save"),
    [
        (torch.float32, save_npy),
        (torch.float16, lambda t: save_npy(t, np.asfortranarray)),
        (torch.float32, lambda t: save_npy(t, lambda x: x.astype(">f4"))),
        (torch.float16, save_compressed),
        (torch.float16, save_renamed),
        (torch.bfloat16, save_ml_dtypes),
        (torch.bfloat16, save_bits),
    ],
)
def test_numpy_files_are_read_element_for_element(dtype, save):
    t = call(dtype, tk=11, hkv=2)
    expect(0, "compare", *save(t), says=["PASS", "b=2 hq=4 hkv=2 tq=9 tk=11 d=32"])
    t["o"][1, 7, 2, 5] += 0.25
    expect(1, "compare", *save(t), says=["1 of 2304 elements", "[b=1 t=7 h=2 d=5]"])


def test_pt_files_with_views_and_other_things():
    t = call(tk=11, hkv=2)
    t["q"] = t["q"].transpose(1, 2).contiguous().transpose(1, 2).requires_grad_()
    torch.save({"attn": t, "step": 7, "flags": torch.ones(3, dtype=torch.bool)}, "t.pt")
    says = ["dtype=bf16", "not used        flags, step"]
    expect(0, "compare", "t.pt", "--ignore", "flags", says=says)


def test_pt_files_run_no_code():
    class Writes:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    torch.save({"q": Writes()}, "t.pt")
    expect(2, "compare", "t.pt", says="plain dictionary of tensors")
    assert not Path("ran").exists()


def test_gradients_and_lse():
    t = with_gradients(call(hkv=2, tk=11))
    k = t["k"].double().repeat_interleave(2, dim=2)
    lse = (torch.einsum("bihd,bjhd->bhij", t["q"].double(), k) / 32**0.5).logsumexp(-1).float()
    for saved in (lse, lse.mT, lse[..., None]):
        compare(0, {**t, "softmax_lse": saved}, says=["lse  ", "dq  ", "dk  ", "dv  "])
    compare(1, {**t, "lse": lse / np.log(2)}, says="lse in base 2")
    compare(1, {**t, "grad_key": t["grad_key"] * 1.1}, says="dk  ")
    compare(2, t, "--case", "sample=4", says="grad=none")
    del t["grad_out"]
    compare(2, t, says="dq cannot be judged without the upstream gradient do")
    compare(0, t, "--case", "grad=none", says="not used        dq, grad_key, v.grad")


def test_layouts():
    t = call()
    compare(2, t, says=["ambiguous", "--layout bthd (b=2 hq=4", "--layout bhtd (b=2 hq=9"])
    compare(0, t, "--case", "softmax_attention tq=9")
    compare(2, t, "--case", "d=64", says="d=32, which is 64")
    heads_first = {name: x.transpose(1, 2) for name, x in t.items()}
    compare(0, heads_first, "--layout", "BHSD")
    compare(1, heads_first, *BTHD, says="right for the layout bhtd")
    compare(0, {**heads_first, "o": t["o"]}, "--layout", "bhtd", "--layout", "out=bthd")
    compare(0, {name: x[0] for name, x in t.items()}, "--layout", "thd")
    compare(0, {name: x[0, :, 0] for name, x in t.items()})
    compare(2, call(tk=11, hkv=2), "--layout", "bhtd", says="they would fit --layout bthd")
    compare(2, {**call(tq=4), "lse": torch.zeros(2, 4, 4)}, *BTHD, says="bthd,lse=bth")
    compare(2, t, "--layout", "bbtd", says="orders some of the letters")


def test_hints():
    t = call(tk=13, is_causal=True)
    compare(1, t, *BTHD, "--case", "causal=bottom_right", says="right for causal=top_left")
    compare(0, t, *BTHD, "--case", "causal=top_left")
    wide = {name: x.float() for name, x in call().items()}
    compare(1, wide, *BTHD, says="right for dtype=bf16")
    compare(0, wide, *BTHD, "--case", "dtype=bf16")
    t = call(torch.float32)
    compare(2, t, *BTHD, "--case", "dtype=bf16", says="never was bf16")
    t["o"] = attend(*(t[name].half().float() for name in "qkv"))
    compare(1, t, *BTHD, says="but fits tf32")
    compare(0, t, *BTHD, "--profile", "tf32")


def test_the_three_causes_of_a_nan():
    t = call(torch.float16)
    t["o"][0, 3, 1] = torch.nan
    compare(1, t, *BTHD, says=["the kernel is wrong", "[b=0 t=3 h=1 d=0]"])
    t["k"][1, 2, 3, 4] = torch.inf
    compare(3, t, *BTHD, says=["already non-finite", "k is NaN or inf", "[b=1 t=2 h=3 d=4]"])

    t = call(torch.float16)
    t["v"] = t["v"].float() * 1e5
    t["o"] = attend(t["q"], t["k"], t["v"])
    assert t["o"].isinf().any()
    compare(3, t, *BTHD, says="the true result overflows fp16: o")
    del t["o"]
    compare(3, t, *BTHD, says=["the true result overflows fp16", "--kernel"])


def test_scores_that_overflow_only_if_they_are_kept_in_fp16():
    t = call(torch.float16)
    t["q"], t["k"], t["o"] = (torch.full_like(t["q"], x) for x in (300, 300, torch.nan))
    score = "the score q·k reaches 2.88e+06 at [b=0 t=0 h=0] and key 0, and fp16 ends at 65504"
    text = compare(1, t, *BTHD, says=[score, "--profile default+scores"])
    assert "the kernel is wrong" not in text
    assert "hint" not in text
    compare(3, t, *BTHD, "--profile", "unfused", says=["an intermediate value can overflow", score])


def test_an_overflow_in_the_backward_pass_is_named():
    t = call(torch.float16)
    t["v"], t["do"], t["dq"] = (torch.full_like(t["q"], x) for x in (100, 100, torch.nan))
    del t["o"]
    compare(1, t, *BTHD, says="dP = do·v reaches 3.2e+05")


def test_a_large_call_gets_its_hint_from_a_sample():
    torch.manual_seed(0)
    t = dict(zip(("q", "k", "v", "do"), torch.randn(4, 1, 3900, 1, 4).half(), strict=True))
    t["o"] = attend(t["q"], t["k"], t["v"], is_causal=True)
    compare(1, t, *BTHD, "--case", "grad=q", says="right for causal=bottom_right")


def test_a_weak_comparison_is_no_pass():
    t = call()
    t["q"], t["k"] = (torch.full_like(t["q"], 3e4) for _ in "qk")
    t["k"][..., 0] = torch.randn(2, 9, 4) * 1e-4
    t["o"] = attend(t["q"], t["k"], t["v"])
    compare(3, t, *BTHD, says=["NOT CHECKED", "a guess would have passed"])


def test_what_cannot_be_judged():
    t = call()
    compare(2, {**t, "o": t["o"].double()}, says="o holds fp64")
    compare(2, {**t, "k": t["k"].long()}, says="k is of type int64")
    compare(2, {**t, "query": t["q"]}, says="both 'q' and 'query'")
    compare(2, {"q": t["q"], "kk": t["k"]}, says=["needs the input k", "not recognised: kk"])
    compare(2, t, "--case", "casual=none", says="did you mean 'causal'")
    compare(2, {**t, "cos": t["q"]}, "--strict", says="no use for cos")
    expect(2, "compare", "absent.npy", says="does not exist")


def test_truncated_and_oversized_files():
    t = call(torch.float16)
    st.save_file({name: x.clone() for name, x in t.items()}, "t.safetensors")
    torch.save(t, "t.pt")
    for file in map(Path, ["t.safetensors", "t.pt", save_npy(t)[0], *save_compressed(t)]):
        whole = file.read_bytes()
        for size in (0, 5, 40, len(whole) - 1):
            file.write_bytes(whole[:size])
            expect(2, "compare", file, says=[str(file), "truncated"])

    # Sparse files of 1 TiB, which take no room.
    for name in "qkv":
        np.lib.format.open_memmap(f"{name}.npy", "w+", np.float16, (1, 2**30, 4, 128))
    expect(2, "compare", "q.npy", "k.npy", "v.npy", *BTHD, says="too large for memory")
    for name in "qkv":
        os.remove(f"{name}.npy")
    with zipfile.ZipFile("t.npz", "w") as archive:
        archive.writestr("q.npy", "")
        archive.getinfo("q.npy").file_size = 2**50
    expect(2, "compare", "t.npz", says="too large")


@pytest.mark.parametrize(
    ("header", "cause"),
    [(b'{"q":' + b"[" * 100_000, "levels deep"), (b'{"q":{"dtype":"F32"}}', "'data_offsets'")],
    ids=["deep", "incomplete"],
)
def test_a_damaged_safetensors_header_is_refused_with_its_cause(header, cause):
    Path("t.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    expect(2, "compare", "t.safetensors", says=["t.safetensors: ", cause])


@pytest.fixture(scope="module")
def overflowing_kernel(tmp_path_factory):
    """The example's kernel, without the subtraction of the maximum."""
    folder = tmp_path_factory.mktemp("plugin")
    subprocess.run(
        ["cmake", "--install", Path(_executable.find()).parent, "--prefix", folder], check=True
    )
    source = (ROOT / "examples/cuda_plugin/host_attention.c").read_text()
    source = source.replace("exp(max - fmax(max, score))", "1").replace("score - max", "score")
    command = ["cc", "-shared", "-fPIC", f"-I{folder}/include/attncheck", "-xc", "-", "-lm"]
    subprocess.run([*command, "-o", folder / "k.so"], input=source, text=True, check=True)
    return str(folder / "k.so")


def run_script(path):
    with pytest.raises(SystemExit) as ended:
        runpy.run_path(path)
    return ended.value.code


def test_inputs_are_replayed_and_sliced(overflowing_kernel, capsys):
    t = call(torch.float32, tq=37, tk=50, hq=6, hkv=3)
    del t["o"]
    compare(3, t, says="--kernel")
    t["do"] = t["q"].clone()
    compare(0, t, "--kernel", overflowing_kernel, says="the kernel has no backward pass")
    t["q"][1, 21, 3] = t["k"][1, 33, 1] = 12
    flags = ["--kernel", overflowing_kernel, "--dump", "small.safetensors", "--out", "out"]
    place = "b[1:2] hq[3:4] hkv[1:2] tq[21:22] tk[33:34]"
    compare(1, t, *flags, says=["the kernel is wrong", place])
    small = st.load_file("small.safetensors")
    assert torch.equal(small["v"][0, 0, 0], t["v"][1, 33, 1, : small["v"].shape[3]])
    results = map(json.loads, Path("out/results.jsonl").read_text().splitlines())
    assert [result["outcome"] for result in results] == ["fail", "fail"]
    assert "<failure" in Path("out/junit.xml").read_text()
    expect(1, "compare", "small.safetensors", says="the kernel is wrong")
    assert run_script("small_repro.py") == 1
    assert "first at (0, 0, 0, 0): got nan" in capsys.readouterr().out
    expect(2, "compare", "small.safetensors", *flags, says="would replace")


CASE = "softmax_attention b=2 hq=4 hkv=2 tq=9 tk=5 d=32 causal=bottom_right k.layout=bhtd"


def test_a_dump_and_its_script_stand_alone():
    name = 'it\'s "ü"'
    expect(0, "repro", CASE, "--device", "host", "--dump", f"{name}.safetensors")
    expect(0, "compare", f"{name}.safetensors", "--strict", says="causal=bottom_right")
    ran = subprocess.run([sys.executable, "-I", f"{name}_repro.py"], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    for line in ("o: 0 of 2304", "lse: 0 of 72", "dk: 0 of 640"):
        assert line in ran.stdout


def test_the_script_runs_a_back_end_of_pytorch(capsys):
    case = CASE.replace("tk=5", "tk=13") + " q.offset=8 v.stride_b=0 scale=0.3"
    expect(0, "repro", case, "--device", "host", "--dump", "d.safetensors")
    script = Path("d_repro.py")
    text = script.read_text().replace("\nFILE =", '\nKERNEL = "torch:math"\nFILE =')
    script.write_text(text)
    assert run_script("d_repro.py") == 0
    assert "run now" in capsys.readouterr().out
    script.write_text(text.replace("scale=scale", "scale=scale * 1.1"))
    assert run_script("d_repro.py") == 1


def test_the_script_gives_no_pass_for_a_fault_that_it_cannot_show(capsys, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
    Path("k.py").write_text(
        "from numpy_kernels import right\n"
        "def biased(q, k, v):\n"
        "    return right(q, k, v) * 1.0015\n"
    )
    case = "softmax_attention hq=4 tq=128 d=64 dtype=fp16 grad=none"
    flags = ["--kernel", "k.py:biased", "--no-probe", "--dump", "d.safetensors"]
    expect(1, "repro", case, *flags)
    assert run_script("d_repro.py") == 3
    assert "cannot show (systematic)" in capsys.readouterr().out


def test_the_script_does_not_blame_the_kernel_for_a_result_that_overflows(capsys):
    case = "softmax_attention tq=2 tk=1 d=32 dtype=fp16 v.dtype=fp32 v.gain=1e5 grad=none"
    flags = ["--kernel", "plain", "--device", "host", "--dump", "d.safetensors"]
    expect(3, "repro", case, *flags)
    assert run_script("d_repro.py") == 3
    assert "overflow, as in a right kernel" in capsys.readouterr().out
