"""attncheck compare and repro --dump with masks, biases, variable lengths and pages."""

import subprocess
import sys

import pytest
from test_compare import BTHD, _in_scratch, attend, call, compare, expect, torch  # noqa: F401

import attncheck


def test_a_mask_of_any_shape_that_broadcasts_is_used():
    for shape in [(9, 9), (2, 1, 1, 9), (4, 1, 9), (2, 4, 9, 9)]:
        mask = torch.rand(shape, generator=torch.Generator().manual_seed(1)) < 0.7
        tensors = call(attn_mask=mask) | {"attn_mask": mask}
        compare(0, tensors, *BTHD, says="mask=")
        compare(1, tensors | {"attn_mask": ~mask}, *BTHD)


def test_an_additive_mask_is_a_bias_and_may_hold_minus_infinity_or_the_lowest_number():
    for low in (-torch.inf, torch.finfo(torch.bfloat16).min):
        bias = torch.full((9, 9), low).triu(1).bfloat16()
        tensors = call(attn_mask=bias.double()) | {"attn_mask": bias}
        compare(0, tensors, *BTHD, says="bias=shared")
        compare(1, tensors | {"o": tensors["o"] * 1.02}, *BTHD)
        compare(1, call() | {"attn_mask": bias}, *BTHD, says="ignores bias")


def packed():
    t = call(tq=9, tk=9)
    q, k, v = (t[name].flatten(0, 1) for name in "qkv")
    o = torch.cat(
        [attend(q[None, s], k[None, s], v[None, s])[0] for s in (slice(0, 5), slice(5, 18))]
    )
    offsets = torch.tensor([0, 5, 5, 18], dtype=torch.int32)
    return {"q": q, "k": k, "v": v, "o": o, "cu_seqlens_q": offsets, "cu_seqlens_k": offsets.long()}


def test_packed_sequences_take_their_lengths_from_the_file():
    tensors = packed()
    compare(0, tensors, says="varlen=packed lengths_q=5/0/13")
    compare(1, tensors | {"cu_seqlens_k": torch.tensor([0, 6, 6, 18])})
    compare(2, tensors | {"cu_seqlens_k": torch.tensor([0, 5, 5, 17])}, says="17 packed tokens")
    compare(2, tensors | {"cu_seqlens_k": torch.tensor([0, 5, 4, 18])}, says="-1 tokens")
    compare(2, tensors | {"cu_seqlens_k": torch.tensor([0, 18])}, says="b=1, which is 3")


def test_one_cu_seqlens_serves_queries_and_keys():
    tensors = packed()
    tensors["cu_seqlens"] = tensors.pop("cu_seqlens_q")
    del tensors["cu_seqlens_k"]
    output = {"o": tensors.pop("o")}
    attncheck.assert_close("softmax_attention", tensors, output, max_seqlen=13)
    across = attend(*(tensors[name][None] for name in "qkv"))[0]
    compare(1, tensors | {"o": across})


def test_a_saved_dropout_mask_is_tested_too():
    tensors = call()
    keep = torch.ones(2, 4, 9, 9, dtype=torch.bool)
    tensors |= {"keep": keep, "o": 2 * tensors["o"]}
    compare(1, tensors, *BTHD, "--case", "dropout=0.5", says="where the rate is 0.5")
    compare(2, tensors, *BTHD, says="needs its rate")


def test_the_gradient_of_a_final_state_counts_where_the_state_was_not_saved():
    t = {name: x.float() for name, x in call().items() if name != "o"}
    t |= {"do": torch.zeros_like(t["q"]), "dht": torch.randn(2, 4, 32, 32)}
    t["dv"] = torch.einsum("bthk,bhkv->bthv", t["k"], t["dht"])
    compare(0, t, *BTHD, "--op", "linear_attention")


def test_a_paged_cache_is_read_through_its_own_table():
    t = call(tq=1, tk=8)
    t["o"][1:] = attend(t["q"][1:], t["k"][1:, :5], t["v"][1:, :5])
    table = torch.tensor([[3, 0], [1, 2]], dtype=torch.int32)
    for name in "kv":
        t[name][1, 5:] = torch.nan
        t[name] = t[name].reshape(4, 4, 4, 32)[table.flatten().argsort()]
    t |= {"page_table": table, "cache_seqlens": torch.tensor([8, 5], dtype=torch.int32)}
    compare(0, t, *BTHD, says=["lengths_k=8/5", "page=4"])
    compare(1, t | {"page_table": table.flip(0), "cache_seqlens": torch.tensor([4, 4])}, *BTHD)
    compare(2, t | {"page_table": table + 1}, *BTHD, says="names no page")


@pytest.mark.parametrize(
    ("kernel", "keys"),
    [
        ("flash", "softcap=2 alibi=random sinks=yes bias=per_head mask=keys dropout=0.17"),
        ("flash", "varlen=packed lengths_q=3/0 lengths_k=7/9 window_left=4 causal=bottom_right"),
        ("decode_fp32", "grad=none page=4 k.dtype=q4_0 v.dtype=fp8 v_scale=3"),
    ],
)
def test_a_dump_with_options_passes_compare_and_its_own_script(kernel, keys):
    case = f"softmax_attention b=2 hq=2 hkv=1 tq=5 tk=9 d=32 {keys}"
    expect(0, "repro", case, "--kernel", kernel, "--device", "host", "--dump", "a.safetensors")
    expect(0, "compare", "a.safetensors")
    ran = subprocess.run([sys.executable, "a_repro.py"], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout + ran.stderr
