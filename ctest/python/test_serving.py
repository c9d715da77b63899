"""Functions with the parameter names of serving libraries are bound, drawn for and judged."""

import pytest
import serving_kernels as kernels

import attncheck

SMALL = "b>=1 tq>=1 tq<=24 tk>=1 tk<=100 d<=32 dv<=32"
STOPS_EARLY = {"properties": "accuracy", "cases": 16, "shrink_time": 1}
FORWARD = {"backward": False, "compiles": False}


@pytest.mark.parametrize(
    ("kernel", "declared", "cause"),
    [
        (kernels.windowed, {"domain": "page=1,3,16 window_left>=0"}, "freed=poison"),
        (kernels.tree, {"domain": "window_left>=0 tq>=4"}, "tree="),
        (kernels.csr_decode, {"layout": "bhd"}, "csr=yes"),
        (kernels.split_mla, {"domain": "scale>0"}, "mla=yes"),
        (kernels.sparse_mla, {"layout": "thd", "lse": "bth", "domain": "scale>0"}, "topk="),
        (kernels.fp8, {"domain": "hkv>=2 k.dtype=fp8 v.dtype=fp8"}, "descales=head"),
        (kernels.int8, {"profile": "default+int8_scores"}, "softmax_attention"),
        (kernels.with_kvcache, {}, "append=yes"),
        (kernels.with_lse, {"lse": "bht", "fixed": "lse_grad=yes", "backward": True}, "lse_grad"),
    ],
)
def test_the_right_function_passes_and_its_fault_is_found(kernel, declared, cause):
    options = FORWARD | {"domain": ""} | declared
    run = {"cases": 24, "properties": "accuracy,invariance", "where": SMALL, "seed": 1}
    right = attncheck.verify(kernel, **run, **options)
    assert right.ok, right
    assert right.counts["unsupported"] == 0
    wrong = attncheck.verify(kernel, arguments="fault=True", **run | STOPS_EARLY, **options)
    assert wrong.verdict == "fail", wrong
    assert cause in str(wrong)


def test_int8_scores_must_be_declared():
    case = "softmax_attention tq=20 tk=50 d=64 dtype=fp16 grad=none"
    assert attncheck.repro(kernels.int8, case, profile="default").verdict == "fail"


@pytest.mark.parametrize("name", ["flashinfer:mla", "flash_mla:decode", "sglang:extend"])
def test_an_adapter_without_its_gpu_gives_no_verdict(command, monkeypatch, name):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    status, text = command(f"attncheck verify {name} --device host")
    assert status == 3
    assert "it needs a GPU" in text
