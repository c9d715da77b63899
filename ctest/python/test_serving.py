"""Functions with the parameter names of serving libraries are bound, drawn for and judged."""

import pytest
import serving_kernels as kernels

import attncheck

SMALL = "b>=1 tq>=1 tq<=24 tk>=1 tk<=100 d<=32 dv<=32"
# With these declared, no calls are spent on probing and learning.
DECLARED = {"backward": False, "compiles": False, "domain": "", "profile": "default"}
FP8 = "k.dtype=fp8 v.dtype=fp8"


def declared(more):
    return DECLARED | {"layout": "bthd", "in_process": True} | more


@pytest.mark.parametrize(
    ("kernel", "more", "cause"),
    [
        (kernels.windowed, {"domain": "page=1,3,16 window_left>=0"}, "freed=poison"),
        (kernels.tree, {"domain": "window_left>=0 tq>=4"}, "follows a draft token's index"),
        (kernels.fp8, {"domain": f"hkv>=2 {FP8}"}, "descales=head"),
    ],
)
def test_a_fault_is_found_with_no_hint(kernel, more, cause):
    run = {"cases": 16, "properties": "accuracy", "where": SMALL, "seed": 1} | declared(more)
    right = attncheck.verify(kernel, **run)
    assert right.ok, right
    assert right.counts["unsupported"] == 0
    wrong = attncheck.verify(kernel, arguments="fault=True", shrink_time=1, **run)
    assert wrong.verdict == "fail", wrong
    assert cause in str(wrong)


@pytest.mark.parametrize(
    ("kernel", "more", "keys"),
    [
        (kernels.csr_decode, {"layout": "bhd"}, "b=2 tq=1 page=3 csr=yes kv_layout=HND"),
        (kernels.split_mla, {}, "b=2 tq=3 mla=yes dv=24"),
        (
            kernels.sparse_mla,
            {"layout": "thd", "lse": "bth"},
            "tq=9 mla=yes dv=24 topk=16 topk_length=yes lists=holes",
        ),
        (kernels.int8, {"profile": "default+int8_scores"}, "tq=9"),
        (kernels.with_kvcache, {}, "b=2 tq=3 causal=bottom_right append=yes rotary_dim=16"),
        (
            kernels.with_lse,
            {"lse": "bht", "fixed": "lse_grad=yes", "backward": True},
            "tq=9 lse_grad=yes",
        ),
    ],
)
def test_the_right_function_passes_and_the_wrong_one_fails(kernel, more, keys):
    grad = "all" if more.get("backward") else "none"
    case = f"softmax_attention hq=2 hkv=1 tk=20 d=32 dtype=fp16 grad={grad} {keys}"
    right = attncheck.repro(kernel, case, **declared(more))
    assert right.ok, right
    wrong = attncheck.repro(kernel, case, arguments="fault=True", **declared(more))
    assert wrong.verdict == "fail", wrong


def test_int8_scores_must_be_declared():
    case = "softmax_attention tq=20 tk=50 d=64 dtype=fp16 grad=none"
    assert attncheck.repro(kernels.int8, case, **declared({})).verdict == "fail"


def test_a_short_accumulator_is_allowed_within_a_tile_and_beyond_it_once_declared():
    def verdict(keys, profile, fault):
        case = f"softmax_attention d=32 grad=none fp8_query=yes {FP8} {keys}"
        more = {"lse": "bht", "profile": profile, "arguments": f"fault={fault}"}
        return attncheck.repro(kernels.on_hopper, case, **declared(more)).verdict

    assert verdict("tq=4 tk=150 inputs=peaked", "default", False) == "pass"
    assert verdict("tq=4 tk=150 inputs=peaked", "fp32+fp8_weights", False) == "fail"
    assert verdict("tq=1 tk=8192 inputs=largest", "default", True) == "fail"
    assert verdict("tq=1 tk=8192 inputs=largest", "default+fp8_long_sums", True) != "fail"


def test_an_adapter_without_its_gpu_gives_no_verdict(command):
    status, text = command("attncheck verify flashinfer:mla --device host")
    assert status == 3
    assert "it needs a GPU" in text
