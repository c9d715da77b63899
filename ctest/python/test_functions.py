"""Binding, probing, hints and every way to fail, on NumPy functions."""

import re

import numpy_kernels as kernels
import pytest

import attncheck

SMALL = "softmax_attention b=2 hq=3 tq=9 d=32 dtype=fp32"
QUICK = {
    "cases": 12,
    "properties": "accuracy",
    "where": "tq<=40 tk<=40 dtype=fp32",
    "shrink_time": 0,
}


def failure_of(kernel, keys="", **keywords):
    result = attncheck.repro(kernel, f"{SMALL} {keys}", **keywords)
    assert result.verdict == "fail", result
    return result.failures[0]


def test_a_right_function_passes_every_property():
    result = attncheck.verify(kernels.right, op="softmax_attention", cases=63)
    assert result.ok, result
    assert result.counts["pass"] > 50
    assert result.counts["unsupported"] == 0
    assert "NumPy has no autograd" in result.report


def test_aliases_bind_and_is_causal_means_top_left():
    assert attncheck.repro(kernels.aliased, f"{SMALL} tk=20 causal=top_left scale=0.3").ok


def test_an_option_that_is_not_named_is_not_varied_and_cannot_be_set():
    result = attncheck.verify(kernels.no_options, **QUICK)
    assert result.ok, result
    assert re.search("never varied .*causal=none.* scale=default", result.report)
    refused = attncheck.repro(kernels.no_options, f"{SMALL} causal=top_left")
    assert (refused.verdict, refused.counts) == ("unchecked", {"unsupported": 1})


def test_probing_prints_a_domain_that_can_be_pasted():
    result = attncheck.verify(kernels.narrow, cases=12, properties="accuracy")
    assert result.ok, result
    (domain,) = re.findall(r'@attncheck.declare\(domain="(.*)"\)', result.report)
    assert domain == "dtype=fp32 scale>0 hkv=hq tk=tq dv=d tq%16=0 d=32,64,128"
    declared = attncheck.verify(kernels.narrow, cases=12, properties="accuracy", domain=domain)
    assert declared.ok, declared
    assert declared.counts["unsupported"] == 0


def test_probing_tries_no_long_case_that_the_conditions_rule_out():
    def limits(where):
        result = attncheck.verify(kernels.up_to_300_keys, **QUICK | {"where": where})
        assert result.ok, result
        return re.findall(r'domain="(.*)"', result.report)

    assert any("tk<=256" in x for x in limits("tq<=40 tk<=400 dtype=fp32"))
    assert not any("tk<=" in x for x in limits("tq<=40 tk<=40 dtype=fp32"))
    assert not any("tk<=" in x for x in limits("tq<=40 tk=40 dtype=fp32"))
    narrow = attncheck.verify(kernels.narrow, **QUICK)
    assert "a limit may be missing" in narrow.report


def test_a_raise_of_its_own_is_a_refusal_only_outside_declared_limits():
    case = "softmax_attention tq=41 d=32 dtype=fp32"
    assert attncheck.repro(kernels.raises_when_long, case).counts == {"unsupported": 1}
    (failure,) = attncheck.repro(kernels.raises_when_long, case, domain="tq<=64").failures
    assert "in raises_when_long" in failure.message
    assert failure.message.endswith("IndexError: past the table")


@pytest.mark.parametrize("error", [ModuleNotFoundError, FileNotFoundError])
def test_what_the_machine_lacks_is_no_refusal(error):
    def lazy(q, k, v):
        if q.shape[1] % 2:
            raise error("no fast_path here")
        return kernels.right(q, k, v)

    with pytest.raises(attncheck.Unavailable, match="no fast_path here"):
        attncheck.verify(lazy, **QUICK)
    assert attncheck.verify(lazy, refusals="fast_path", **QUICK).ok


def test_unsupported_is_a_refusal_even_inside_declared_limits():
    result = attncheck.repro(kernels.refuses_odd_lengths, SMALL, domain="")
    assert result.verdict == "unchecked"
    assert "an odd length" in result.report


@pytest.mark.parametrize(
    ("kernel", "keys", "symptom", "words"),
    [
        (kernels.bad_launch, "", "error", "invalid configuration"),
        (kernels.flattens_heads, "", "error", "should have [b, t, h, d] = [2, 9, 3, 32]"),
        (kernels.returns_nothing, "", "error", "it returned None"),
        (kernels.changes_input, "", "input_changed", "this input changed"),
        (kernels.writes_past_input, "", "stray_write", "past its end"),
        (kernels.ignores_strides, "q.stride_h=40", "not_finite", "NaN"),
        (kernels.counts_on_recycling, "", "not_finite", "1728 of 1728"),
    ],
)
def test_these_fail_with_nothing_declared(kernel, keys, symptom, words):
    failure = failure_of(kernel, keys)
    assert failure.symptom == symptom
    assert words in failure.message


def test_a_crash_is_shrunk_and_shows_the_python_stack():
    result = attncheck.verify(
        kernels.crashes_when_long,
        cases=1,
        properties="accuracy",
        where="tq=4,3 tk=tq b=1 hq=1 d=16 dtype=fp32",
    )
    (failure,) = result.failures
    assert failure.symptom == "crash"
    assert " tq=3 " in failure.case
    assert "in crashes_when_long" in failure.message


def test_a_hang_fails_and_a_slow_build_does_not(command, tmp_path, monkeypatch):
    (tmp_path / "slow_to_build.py").write_text("import time; time.sleep(2.5)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    line = f"attncheck repro '{SMALL}' --no-probe --timeout 1s --kernel numpy_kernels:"
    status, text = command(line + "hangs")
    assert (status, "no answer within" in text) == (1, True)
    assert command(line + "imports_slowly")[0] == 0


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("numpy_kernels.py:needs_more", "--declare 'arguments=rotary=VALUE'"),
        ("numpy_kernels.py:rihgt", "did you mean 'right'"),
        ("numpy_kernels.py", "name a function as well"),
        ("absent.py:f", "does not exist"),
        ("absent:f", "finds no module absent"),
        ("torch:flsh", "torch:flash"),
        ("numpy_kernels.py:right --declare layuot=bhtd", "did you mean 'layout'"),
        ("numpy_kernels.py:right --declare layout=bhsd", "orders the letters"),
        ("numpy_kernels.py:right --declare causal=left", "top_left"),
        ("numpy_kernels.py:right --declare domain=head_dim=64", "head_dim"),
    ],
)
def test_bad_usage_has_status_2_and_names_its_cause(command, arguments, words):
    status, text = command("attncheck verify " + arguments)
    assert status == 2
    assert words in text


def test_a_file_that_does_not_load_shows_its_traceback(tmp_path):
    (tmp_path / "broken.py").write_bytes(b"\xef\xbb\xbfx = 1\r\nx / 0\r\n")
    with pytest.raises(attncheck.UsageError, match=r'(?s)broken.py", line 2.*ZeroDivisionError'):
        attncheck.verify(f"{tmp_path}/broken.py:attention")


def test_a_device_that_is_not_there_is_no_verdict():
    with pytest.raises(attncheck.Unavailable, match="GPU"):
        attncheck.verify(kernels.right, device="cuda")
