"""A hint never excuses a bug, and what it offers works when it is pasted."""

import re

import numpy_kernels
import option_kernels
import pytest
import undeclared_kernels

import attncheck

SMALL = "softmax_attention b=2 hq=4 tq=9 d=32 dtype=fp32"


def hint_of(kernel, keys, **declarations):
    (failure,) = attncheck.repro(kernel, f"{SMALL} {keys}", **declarations).failures
    return "".join(failure.hints)


@pytest.mark.parametrize(
    ("kernel", "keys", "hint"),
    [
        (numpy_kernels.top_left, "tk=20 causal=bottom_right", "right for causal=top_left"),
        (option_kernels.ignores_softcap, "softcap=0.5", "right for a kernel that ignores softcap"),
    ],
)
def test_wrong_values_on_ordinary_inputs_are_offered_no_way_out(kernel, keys, hint):
    assert hint_of(kernel, keys).endswith(hint)


def test_a_gross_error_gets_no_word_on_profiles():
    assert hint_of(numpy_kernels.first_heads_only, "hkv=2") == ""


def test_a_missing_softcap_derivative_gets_neither_a_profile_nor_a_domain():
    torch = pytest.importorskip("torch")

    def attention(q, k, v, softcap):
        scores = torch.einsum("bthd,bshd->bhts", q, k) * q.shape[-1] ** -0.5
        scores = scores + (softcap * torch.tanh(scores / softcap) - scores).detach()
        return torch.einsum("bhts,bshd->bthd", scores.softmax(-1), v)

    # So wide a cap leaves an error that tf32 would cover.
    assert hint_of(attention, "softcap=50", device="host").startswith("no profile fits")


def test_an_edge_can_be_left_out_of_a_declared_domain():
    kernel = option_kernels.masks_unused_slots
    hint = hint_of(kernel, "varlen=padded lengths_k=7 unused=poison", domain="")
    (clause,) = re.findall(r"add (\S+) to its declared domain", hint)
    assert clause == "unused=data"
    assert attncheck.verify(kernel, cases=30, properties="accuracy,memory", domain=clause).ok


def test_an_edge_can_be_left_out_of_a_run(command):
    hint = hint_of(undeclared_kernels.wrong_without_a_positive_scale, "scale=-0.2")
    assert hint.endswith("--where 'scale>0'")
    line = "attncheck verify undeclared_kernels.py:wrong_without_a_positive_scale --cases 10"
    line += " --property accuracy --where 'scale!=default scale!=0 tq<=40 tk<=40"
    assert command(f"{line} scale<1' --shrink-time 0")[0] == 1
    assert command(f"{line} scale<1 scale>0'")[0] == 0


def test_a_profile_is_named_only_if_the_unshrunk_cases_fit_it(command):
    kernel = "--kernel undeclared_kernels.py:rounds_and_errs_when_long"
    line = f"attncheck repro 'softmax_attention tq=%d d=32 dtype=fp16 inputs=peaked' {kernel}"
    status, text = command(line % 100)
    assert status == 1
    assert command(f"{line % 100} {re.search(r'--profile .*', text)[0]}")[0] == 0
    # The first failure is rounding, and some later ones are not.
    status, text = command(
        "attncheck verify undeclared_kernels.py:rounds_and_errs_when_long --no-probe --cases 24"
        " --property accuracy --shrink-time 0"
        " --where 'dtype=fp16 inputs=normal d=32 dv=d tq=100,201 tk=64'"
    )
    assert status == 1
    assert "but fits" not in text
