"""Refusals and accidents that only PyTorch has: its operators, and the backward pass."""

import pytest
import torch
import torch.nn.functional as F

import attncheck

SMALL = "softmax_attention b=2 hq=2 tq=9 d=32 dtype=fp32"
HERE = {"in_process": True, "device": "host"}
QUICK = {"cases": 12, "properties": "accuracy", "shrink_time": 0, **HERE}
QUICK |= {"where": "tq<=70 tk<=70 hq<=2 hkv=hq", "fixed": "scale=default"}


def sdpa(q, k, v, is_causal=False):
    heads_first = (x.double().transpose(1, 2) for x in (q, k, v))
    o = F.scaled_dot_product_attention(*heads_first, is_causal=is_causal)
    return o.transpose(1, 2).to(q.dtype)


def with_backward(step):
    def attention(q, k, v, is_causal):
        o = sdpa(q, k, v, is_causal)
        if o.requires_grad:
            o.register_hook(lambda gradient: step(is_causal))
        return o

    return attention


@pytest.mark.parametrize("causal", [False, True])
def test_a_gradient_that_is_missing_on_one_path_is_a_fault(causal):
    def attention(q, k, v, is_causal):
        o = sdpa(q, k, v, is_causal)
        return o.detach() if is_causal == causal else o

    failures = attncheck.verify(attention, **QUICK).failures
    assert any("not connected to autograd" in x.message for x in failures)
    assert all("backward=True" in x.reproduce for x in failures)


def test_an_accident_in_the_backward_pass_is_a_fault():
    def stumble(causal):
        torch.ones(6).reshape(4 if causal else 6)

    (failure,) = attncheck.verify(with_backward(stumble), **QUICK).failures
    assert "in the backward pass" in failure.message
    assert "in stumble" in failure.message


def test_a_check_in_the_backward_pass_is_a_refusal():
    def check(causal):
        assert not causal, "no causal backward"

    result = attncheck.verify(with_backward(check), **QUICK)
    assert result.ok, result
    assert "no causal backward" in result.report


def test_a_refused_backward_pass_does_not_make_a_kernel_slow():
    def refuse(causal):
        raise attncheck.Unsupported("forward only")

    result = attncheck.verify(with_backward(refuse), **QUICK)
    assert result.ok, result
    assert "shortened" not in result.report


def test_an_accident_under_autograd_is_a_fault_unless_autograd_objects():
    def trains(q, k, v):
        return sdpa(q, k, v) * {False: 1}[q.requires_grad]

    def leaves_torch(q, k, v):
        q.float().numpy()
        return sdpa(q, k, v)

    assert attncheck.verify(trains, **QUICK).verdict == "fail"
    result = attncheck.verify(leaves_torch, **QUICK)
    assert result.ok, result
    assert "gradients: RuntimeError" in result.report


def test_an_output_that_does_not_depend_on_the_one_wanted_input_is_right():
    def first_step(x, g):
        return x.clone()

    assert attncheck.repro(first_step, "hgrn t=1 d=8 grad=g", backward=True, **HERE).ok


def test_the_check_of_a_wrapped_attention_operator_is_a_refusal_and_other_operators_have_none():
    def wraps(q, k, v):
        return F.scaled_dot_product_attention(q, k.half(), v)

    def asserts_through_torch(q, k, v):
        torch._assert(q.shape[1] == 1, "one query")

    def multiplies(q, k, v):
        return F.scaled_dot_product_attention(torch.matmul(q, k.half().mT), k, v)

    assert attncheck.repro(wraps, SMALL, **HERE).counts == {"unsupported": 1}
    assert attncheck.repro(asserts_through_torch, SMALL, **HERE).counts == {"unsupported": 1}
    assert attncheck.repro(multiplies, SMALL, **HERE).verdict == "fail"


def test_the_verdict_says_that_the_lse_has_no_checked_gradient():
    def attention(q, k, v):
        scores = torch.einsum("bqhd,bkhd->bhqk", q.double(), k.double()) * q.shape[3] ** -0.5
        return sdpa(q, k, v), scores.logsumexp(-1).detach()

    result = attncheck.verify(attention, **QUICK)
    assert result.ok, result
    assert "the gradient through the LSE" in result.report


@pytest.mark.parametrize(("watches_version", "verdict"), [(True, "pass"), (False, "fail")])
def test_a_tensor_that_is_rewritten_in_place_has_a_new_version(watches_version, verdict):
    kept = {}

    def attention(q, k, v):
        key = id(k), k._version * watches_version
        return sdpa(q, kept.setdefault(key, (k, k.detach().clone()))[1], v)

    keywords = QUICK | {"properties": "history", "cases": 1, "backward": False}
    assert attncheck.verify(attention, **keywords).verdict == verdict
