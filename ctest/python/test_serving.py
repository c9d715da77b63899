"""Functions with the parameter names of serving libraries are bound, drawn for and judged."""

import functools

import numpy as np
import pytest
import serving_kernels as kernels
import torch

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


@pytest.mark.parametrize("name", ["cache_batch_idx", "cache_leftpad"])
def test_a_cache_is_found_where_its_parameters_say(name):
    @functools.wraps(kernels.with_kvcache)
    def ignores(*tensors, **given):
        return kernels.with_kvcache(*tensors, **given | {name: None})

    case = (
        "softmax_attention b=3 tq=2 tk=20 d=16 dtype=fp16 grad=none varlen=padded lengths_k=9/20/2 "
        "append=yes cache_batch_idx=yes cache_leftpad=yes"
    )
    assert attncheck.repro(kernels.with_kvcache, case, **declared({})).ok
    assert attncheck.repro(ignores, case, **declared({})).verdict == "fail"


def dense(q, k, v):
    return torch.stack([kernels.attend(*x)[0] for x in zip(q, k, v, strict=True)]).to(q.dtype)


def own_settings(q, k, v, topk=99, rotary_dim=99):
    return dense(q, k, v) * (topk == rotary_dim == 99)


def stacked(q, kv, head_dim_v=None):
    return dense(q, *kv.unbind(2))


PLAIN = "softmax_attention b=2 hq=2 tq=3 tk=20 d=32 dtype=fp16 grad=none"


@pytest.mark.parametrize(
    ("kernel", "more"),
    [
        (own_settings, {}),
        (stacked, {}),
        (lambda q, kv, head_dim_v: stacked(q, kv), {"fixed": "mla=no"}),
    ],
)
def test_a_serving_name_alone_keeps_its_other_meaning(kernel, more):
    result = attncheck.repro(kernel, PLAIN, **declared(more))
    assert result.ok, result


@pytest.mark.parametrize(
    ("kernel", "keys"),
    [
        (lambda q, k, v, tree_mask, positions=None: tree_mask[0], ""),
        (lambda q, k, v, indices, topk_length: topk_length[0], "topk=5"),
        (
            lambda q, k_cache, v_cache, k, v, rotary_cos, rotary_sin, cache_seqlens: rotary_cos[0],
            "append=yes",
        ),
    ],
)
def test_a_required_tensor_is_never_none(kernel, keys):
    assert attncheck.repro(kernel, f"{PLAIN} {keys}", **declared({})).counts == {"unsupported": 1}


def test_the_verdict_lists_as_not_covered_just_what_was_not():
    run = {"cases": 2, "properties": "accuracy", "where": SMALL}
    more = {"lse": "bht", "backward": True, "fixed": "lse_grad=yes"}
    text = str(attncheck.verify(kernels.with_lse, **run, **declared(more)))
    assert "not covered" in text
    assert "the gradient through the LSE" not in text

    def like_vllm(q, k, v, q_descale=None, k_descale=None, v_descale=None, kv_quant_mode=0):
        return kernels.fp8(q, k, v, q_descale, k_descale, v_descale)

    assert "one value throughout" in str(attncheck.verify(like_vllm, **run, **declared({})))


@pytest.fixture
def compare_append(command, tmp_path):
    """Compares a right append with RoPE, after `change` has edited its tensors."""

    def compare(change, paged=False):
        torch.manual_seed(0)
        (q, k_new, v_new), (k, v) = torch.randn(3, 2, 3, 2, 16), torch.randn(2, 2, 16, 2, 16)
        angles, before = torch.randn(12, 4), torch.tensor([5, 9])
        saved = {"q": q, "k": k, "v": v, "k_new": k_new, "v_new": v_new}
        saved |= {"rotary_cos": angles.cos(), "rotary_sin": angles.sin()}
        saved = {name: x.half() for name, x in saved.items()}
        q, k, v, *others = (x.clone() for x in saved.values())
        o = kernels.with_kvcache(q, k, v, *others, before, rotary_interleaved=False)
        saved |= {"o": o.half(), "k_after": k, "v_after": v, "cache_seqlens": before}
        if paged:  # page 4 belongs to no sequence
            saved["block_table"] = torch.tensor([[3, 2], [1, 0]])
            for name in ("k", "v", "k_after", "v_after"):
                saved[name] = saved[name].view(4, 8, 2, 16)[[3, 2, 1, 0, 0]]
                saved[name][4] = torch.nan
        change(saved)
        np.savez(tmp_path / "call.npz", **{name: np.asarray(x) for name, x in saved.items()})
        return command(f"attncheck compare {tmp_path}/call.npz --layout bthd")

    return compare


@pytest.mark.parametrize(
    ("paged", "slot", "place"), [(False, (0, 8), "[b=0 t=8 "), (True, (4, 1), "[p=4 t=1 ")]
)
def test_a_saved_append_must_leave_unused_slots_alone(paged, slot, place, compare_append):
    status, text = compare_append(lambda saved: None, paged)
    assert status == 0, text
    status, text = compare_append(lambda saved: saved["v_after"][slot].fill_(7), paged)
    assert status == 1
    assert place in text


@pytest.mark.parametrize(
    ("tensors", "words"),
    [
        ({"seqused_before": [5, -4]}, "seqused_before[1] is -4"),
        (
            {"seqused_before": [5, 14]},
            "makes 17 keys with the 3 new tokens, and the cache holds 16",
        ),
        ({"seqused_before": [5, 9], "seqused_k": [8, 11]}, "that sequence has 11 elsewhere"),
        ({"seqused_k": [1, 12]}, "sequence 0 has 1 keys"),
        ({"seqused_k": [8, 13]}, "has 12 rows, and sequence 1 needs the one for position 12"),
        ({"seqused_k": [8, 12], "page_indices": [99]}, "which needs page_indptr"),
    ],
)
def test_an_impossible_saved_append_is_refused(tensors, words, compare_append):
    def change(saved):
        del saved["cache_seqlens"]
        saved |= tensors

    status, text = compare_append(change)
    assert status == 2
    assert words in text


@pytest.fixture
def compare_csr(command, tmp_path):
    """Compares a right step of decoding, with some of its tensors replaced."""

    def compare(changed, page=4, flags=""):
        torch.manual_seed(0)
        q, (k, v) = torch.randn(3, 4, 16), torch.randn(2, 9, page, 2, 16)
        table = {"kv_indptr": [0, 3, 3, 5], "kv_indices": [7, 0, 4, 8, 2]}
        table |= {"kv_last_page_len": [1, 0, page]}
        o = kernels.csr_decode(q, k, v, *map(torch.tensor, table.values()))
        saved = {"q": q, "k": k, "v": v, "o": o} | table
        saved |= {name: x(saved[name]) if callable(x) else x for name, x in changed.items()}
        np.savez(tmp_path / "call.npz", **{name: x for name, x in saved.items() if x is not None})
        return command(f"attncheck compare {tmp_path}/call.npz {flags}")

    return compare


def test_a_saved_csr_table_is_followed(compare_csr):
    heads_first = dict.fromkeys("kv", lambda x: x.transpose(1, 2).contiguous())
    tokens = dict.fromkeys("kv", lambda x: x[:, 0]) | {"kv_last_page_len": None}
    for arguments in (
        ({},),
        ({"qo_indptr": [0, 1, 2, 3]},),
        ({"kv_last_page_len": None, "seqused_k": [9, 0, 8]},),
        (heads_first, 4, "--case kv_layout=HND"),
        (tokens, 1),
    ):
        status, text = compare_csr(*arguments)
        assert status == 0, text
    assert compare_csr({"kv_last_page_len": [2, 0, 4]})[0] == 1
    assert compare_csr({"kv_indices": [7, 0, 4, 8, 3]})[0] == 1


@pytest.mark.parametrize(
    ("changed", "words"),
    [
        ({"kv_indptr": [0, 3, 2, 5]}, "kv_indptr[2] is 2, and must be from 3 to 5"),
        ({"kv_indptr": [0, 3, 5]}, "kv_indptr has b=2"),
        ({"kv_indices": [7, 0, 4, 9, 2]}, "no page of k for token 0 of sequence 2"),
        ({"kv_last_page_len": [1, 0, 5]}, "kv_last_page_len[2] is 5, and must be from 1 to 4"),
        ({"kv_last_page_len": None}, "pages of 4 tokens need last_page_len"),
        ({"seqused_k": [9, 0, 7]}, "gives the lengths 9/0/8"),
    ],
)
def test_an_impossible_csr_table_is_refused(changed, words, compare_csr):
    status, text = compare_csr(changed)
    assert status == 2
    assert words in text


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


@pytest.mark.parametrize(("fault", "wanted"), [(True, "fail"), (False, "pass")])
def test_the_mildest_short_accumulator_shows_within_131072_keys(fault, wanted):
    where = f"b=1 hq=1 tq=1 tk>=1 tk<=131072 d=16 dv=d dtype=bf16 fp8_query=yes {FP8}"
    more = {"domain": where, "arguments": f"fault={fault}"}
    run = {"properties": "accuracy", "cases": 18, "shrink_time": 0}
    assert attncheck.verify(kernels.cut_once_a_step, **run, **declared(more)).verdict == wanted


def test_an_adapter_without_its_gpu_gives_no_verdict(command):
    status, text = command("attncheck verify flashinfer:mla --device host")
    assert status == 3
    assert "it needs a GPU" in text
