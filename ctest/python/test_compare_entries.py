"""attncheck compare accounts for every entry of a file: results, options and extras."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from test_compare import (  # noqa: F401
    BTHD,
    _in_scratch,
    attend,
    call,
    compare,
    expect,
    st,
    torch,
    with_gradients,
)

import attncheck

OP = "softmax_attention"


def half(**options):
    return call(torch.float16, **options)


def npz(status, entries, *flags, says=()):
    np.savez("t.npz", **{n: x.numpy() if torch.is_tensor(x) else x for n, x in entries.items()})
    return expect(status, "compare", "t.npz", *BTHD, *flags, says=says)


def band(left, right, tq=9, tk=9):
    """Aligned with the first key."""
    ahead = torch.arange(tk) - torch.arange(tq)[:, None]
    return (-left <= ahead) & (ahead <= right)


def test_a_result_under_another_name_withholds_the_pass():
    t = with_gradients(half())
    t["dq_mine"] = t.pop("dq")
    compare(3, t, *BTHD, "--out", "run", says=["NOT CHECKED", "--ignore dq_mine"])
    assert '"pass"' not in Path("run/run.json").read_text()
    compare(0, t, *BTHD, "--use", "dq=dq_mine", says="dq  ")
    compare(0, t, *BTHD, "--ignore", "*_mine", says="not used        dq_mine")
    compare(1, t | {"dq_mine": t["dq_mine"] * 0}, *BTHD, "--use", "dq=dq_mine")
    compare(1, t | {"o": t["o"] * 2}, *BTHD, says="knows nothing of dq_mine")
    compare(2, t, *BTHD, "--use", "dq=dq_mien", says="did you mean 'dq_mine'")
    expect(2, "reference", "t.safetensors", *BTHD, "--dump", "r.safetensors", says="dq_mine")


def test_two_candidates_for_one_output():
    t = half()
    compare(3, t | {"out_triton": t["o"] * 0}, *BTHD, says="out_triton")
    compare(2, t | {"out": t["o"] * 0}, *BTHD, says="--ignore out")
    compare(1, t | {"out": t["o"] * 0}, *BTHD, "--ignore", "o")


def test_an_upstream_gradient_without_a_gradient_is_no_pass():
    t = half()
    t["do"] = t["q"]
    compare(3, t, *BTHD, says="no gradient to judge")
    compare(0, t, *BTHD, "--case", "grad=none")
    o = t.pop("o")
    with pytest.raises(AssertionError, match="no gradient to judge"):
        attncheck.assert_close(OP, t, {"o": o})


def test_only_harmless_extras_leave_the_pass():
    t = half() | {"step": 812, "position_ids": np.arange(9), "head_dim": 32, "attn_mask": None}
    npz(0, t, says="not used        position_ids, step\n")
    npz(3, t | {"temperature": 0.5, "head_dim": 16}, says="--ignore head_dim,temperature")
    npz(3, t | {"key_padding_mask": np.ones((2, 9), bool)}, says="key_padding_mask")
    npz(0, t | {"kernel": "flash"})
    npz(3, t | {"kernel": t["o"] * 0}, says="--ignore kernel")
    npz(3, t | {"cache_seqlens": 5}, says="cache_seqlens")


def test_a_tensor_that_a_saved_option_switches_off_is_unjudged():
    t = {name: x.float() for name, x in half().items()}
    t["o"] = torch.einsum("bihd,bjhd,ij,bjhe->bihe", t["q"], t["k"], band(9, 0).float(), t["v"])
    t |= {"scale": 1, "output_final_state": False}
    npz(0, t, "--op", "linear_attention")
    npz(3, t | {"ht": torch.zeros(2, 4, 32, 32)}, "--op", "linear_attention", says="--ignore ht")


@pytest.mark.parametrize(
    ("saved", "meaning"),
    [
        ({"is_causal": True}, {"is_causal": True}),
        ({"causal": 1}, {"attn_mask": band(99, 4, tk=13)}),
        ({"args/causal": "top_left", "dropout_p": 0.0}, {"is_causal": True}),
        ({"sm_scale": np.float32(0.3)}, {"scale": 0.3}),
        ({"softmax_scale": [0.3], "window_size": (-1, -1)}, {"scale": 0.3}),
        ({"window_size": (2, 1)}, {"attn_mask": band(-2, 5, tk=13)}),
        ({"window_size": (2, None)}, {"attn_mask": band(-2, 99, tk=13)}),
        ({"sliding_window": 3, "causal": True}, {"attn_mask": band(-2, 4, tk=13)}),
        ({"local_window_size": 2, "is_causal": True}, {"attn_mask": band(2, 0, tk=13)}),
        ({"options": {"scaling": np.float64(0.3), "mask": None}}, {"scale": 0.3}),
    ],
)
def test_saved_options_have_their_libraries_meanings(saved, meaning):
    npz(0, half(tk=13, **meaning) | saved, says="saved options")
    npz(1, half(tk=13) | saved)


def test_options_in_metadata_and_in_files_of_their_own():
    t = {name: x.clone() for name, x in half(is_causal=True, scale=0.3).items()}
    st.save_file(t, "t.safetensors", {"format": "pt", "causal": json.dumps(True), "scale": "0.3"})
    expect(0, "compare", "t.safetensors", *BTHD, "--strict")
    st.save_file(t | {"scale": torch.tensor(0.3)}, "t.safetensors", {"layout": "BSHD"})
    expect(1, "compare", "t.safetensors")
    np.save("mode.npy", "top_left")
    expect(0, "compare", "t.safetensors", "causal=mode.npy")
    expect(3, "compare", "t.safetensors", "mode.npy", "--case", "is_causal=True", says="mode")


def test_a_pt_file_with_numpy_scalars_and_arrays():
    t = half(attn_mask=band(2, 0), scale=0.3)
    t |= {"causal": np.True_, "scale": np.float32(0.3), "window_size": (np.int64(2), 0)}
    t |= {"k": np.asfortranarray(t["k"].numpy()), "dtype": torch.float16, "note": np.str_("x")}
    torch.save(t, "call.bin")
    expect(0, "compare", "call.bin", *BTHD, says="window_left=2")


def test_a_saved_dtype_says_what_widened_tensors_were():
    wide = {name: x.float() for name, x in call().items()}
    npz(0, wide | {"dtype": "bfloat16"}, says="dtype=bf16")


def test_options_that_conflict_or_are_not_understood():
    t = half(tk=13, is_causal=True)
    npz(2, t | {"causal": False}, "--case", "causal=top_left", says="conflicts with --case causal")
    npz(0, t | {"causal": False}, "--case", "causal=top_left", "--ignore", "causal")
    npz(0, t | {"causal": True}, "--case", "causal=top_left")
    npz(2, t | {"scale": 1, "sm_scale": 2}, says="conflicts with the saved scale=1")
    npz(2, t | {"causal": "lower"}, says="the saved causal=lower is not understood")
    npz(2, t | {"window_size": 4}, says="window_size is a pair")
    npz(2, t | {"local_window_size": (2, 2)}, says="from the first key")
    npz(2, t | {"local_window_size": (2, -1)}, says="literally")
    npz(2, t | {"dropout_p": 0.1}, says="with dropout=0.1 needs the input keep")


def test_objects_in_an_npz_run_no_code():
    class Writes:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    npz(2, half() | {"config": Writes()}, says="posix.mkdir")
    assert not Path("ran").exists()


def test_an_fp8_cache_in_an_npz():
    fp8 = pytest.importorskip("ml_dtypes").float8_e4m3fn
    t = half()
    cache = {name: t[name].numpy().astype(fp8) for name in "kv"}
    k, v = (torch.tensor(cache[name].astype(np.float32)) for name in "kv")
    t |= cache | {"o": attend(t["q"], k * 0.5, v), "k_scale": 0.5}
    npz(2, t, says="add k.dtype=fp8")
    npz(0, t, "--case", "k.dtype=fp8 v.dtype=fp8")
    npz(1, t | {"k_scale": 1}, "--case", "k.dtype=fp8 v.dtype=fp8")
    typed = {"k": k.to(torch.float8_e4m3fn), "v": v.to(torch.float8_e4m3fn)}
    compare(0, t | typed | {"k_scale": torch.tensor(0.5)}, *BTHD)


@pytest.mark.parametrize("tq", [9, 2])
@pytest.mark.parametrize("dtype", [torch.int64, torch.bool, torch.uint8, torch.float32])
def test_an_attention_mask_has_a_row_for_each_sequence(dtype, tq):
    mask = torch.arange(9) < torch.tensor([[9], [4]])
    saved = {"attention_mask": mask.to(dtype)}
    compare(0, half(tq=tq, attn_mask=mask[:, None, None]) | saved, *BTHD, says="mask=keys")
    compare(1, half(tq=tq) | saved, *BTHD)


def test_a_mask_of_other_integers_is_refused():
    compare(2, half() | {"attention_mask": torch.full((2, 9), 2)}, *BTHD, says="other than 0 and 1")


def test_mamba_2s_states_have_the_head_dim_first():
    torch.manual_seed(0)
    x, b, c = torch.randn(3, 1, 1, 1, 8)
    t = {"x": x, "B": b, "C": c, "dt": torch.ones(1, 1, 1), "A": torch.zeros(1)}
    t["initial_states"] = torch.randn(1, 1, 8, 8)
    t["final_states"] = t["initial_states"] + x.mT * b
    t["out"] = (t["final_states"] @ c.mT).mT
    compare(0, t, *BTHD, says="transposed_state=yes")


def test_messages_name_the_cause():
    for name in ("t.safetensors", "t.npz", "t.npy"):
        Path(name).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")
        expect(2, "compare", name, says="Git LFS pointer")
    t = half(hkv=2)
    np.savez("t.npz", *(x.numpy() for x in t.values()))
    assert "hgrn" not in expect(2, "compare", "t.npz", says="saved by position")
    expect(0, "compare", "t.npz", *BTHD, "--use", "q=arr_0,k=arr_1,v=arr_2,o=arr_3")
    compare(2, {"o": t["o"]}, says="softmax_attention needs the input q")
    heads_first = {name: t[name].transpose(1, 2) for name in "qkv"}
    compare(2, t | heads_first, says="would fit --layout bhtd,o=bthd")


def test_nothing_needs_a_temporary_folder(monkeypatch):
    monkeypatch.setenv("TMPDIR", "absent")
    npz(0, half())
