"""Refusals and accidents, what a pass covers, state between calls, and slow kernels."""

import ctypes
import json
import re
import time

import numpy as np
import pytest
from numpy_kernels import exact, right

import attncheck

SMALL = "softmax_attention b=2 hq=2 tq=9 d=32 dtype=fp32"
QUICK = {"cases": 16, "properties": "accuracy", "shrink_time": 0, "framework": "numpy"}
SHORT = {**QUICK, "where": "tq<=140 tk<=140 hq<=4"}


def only_failure(kernel, **keywords):
    result = attncheck.verify(kernel, **keywords)
    assert result.verdict == "fail", result
    (failure,) = result.failures
    return failure


def looks_up_a_tile(q, k, v):
    assert {32: 64, 64: 64}[q.shape[3]]
    return right(q, k, v)


def reshapes_long_keys(q, k, v):
    if k.shape[1] > 300:
        k.reshape(-1, 7777)
    return right(q, k, v)


def masks_squares_only(q, k, v, causal):
    if causal:
        np.broadcast_to(np.tri(q.shape[1]), (q.shape[1], k.shape[1]))
    return right(q, k, v, causal)


def stumbles_on_more_queries(q, k, v):
    k[:, q.shape[1] - 1]
    return right(q, k, v)


def stumbles_on_some_groups(q, k, v):
    if q.shape[2] != k.shape[2] and k.shape[1] > 64:
        [].pop()
    return right(q, k, v)


def rewords_its_accident(q, k, v):
    try:
        return reshapes_long_keys(q, k, v)
    except Exception as error:
        raise RuntimeError("the kernel failed") from error


@pytest.mark.parametrize(
    ("kernel", "words"),
    [
        (looks_up_a_tile, "KeyError"),
        (reshapes_long_keys, "cannot reshape"),
        (masks_squares_only, "broadcast"),
        (stumbles_on_more_queries, "IndexError"),
        (stumbles_on_some_groups, "pop from empty list"),
        (rewords_its_accident, "the kernel failed"),
    ],
)
def test_an_accident_on_an_ordinary_case_is_a_fault(kernel, words):
    failure = only_failure(kernel, **QUICK)
    assert f"in {kernel.__name__}" in failure.message
    assert words in failure.message


def test_an_accident_is_shrunk_and_reproduces(command):
    failure = only_failure(reshapes_long_keys, **QUICK | {"shrink_time": 20})
    assert " tq=1 tk=301 " in failure.case
    assert command(re.sub(r"\S*test_verdicts", "test_verdicts", failure.reproduce))[0] == 1


def lacks_groups(q, k, v):
    np.stack([q[:, 0], k[:, 0]])
    return right(q, k, v)


def lacks_cross_attention(q, k, v):
    np.stack([q[:, :, 0], k[:, :, 0]])
    return right(q, k, v)


def lacks_other_widths(q, k, v):
    np.stack([k, v])
    return right(q, k, v)


def lacks_halves(q, k, v):
    assert {np.dtype(np.float32): 4}[q.dtype]
    return right(q, k, v)


def decodes(q, k, v):
    assert q.shape[1] == 1
    return right(q, k, v)


def has_one_head_dim(q, k, v):
    try:
        {96: 1}[q.shape[3]]
    except KeyError:
        raise ValueError("the head dim must be 96") from None
    return right(q, k, v)


@pytest.mark.parametrize(
    ("kernel", "limit"),
    [
        (lacks_groups, "hkv=hq"),
        (lacks_cross_attention, "tk=tq"),
        (lacks_other_widths, "dv=d"),
        (lacks_halves, "dtype=fp32"),
        (decodes, "tq=1"),
        (has_one_head_dim, "d=96"),
    ],
)
def test_a_limit_is_learned_and_listed(kernel, limit):
    result = attncheck.verify(kernel, **SHORT)
    assert result.ok, result
    assert limit in re.findall(r'declare\(domain="(.*)"\)', result.report)[0].split()


def test_a_declared_dtype_is_not_learned_away():
    failure = only_failure(lacks_halves, dtypes=["fp32", "fp16"], **SHORT)
    assert "dtype=fp16" in failure.case


@pytest.mark.parametrize(
    "keys", ["scale=0", "q.offset=1", "q.dtype=fp16", "inputs=tiny", "gain=3", "tk=0", "dv=33"]
)
def test_an_accident_on_another_case_is_a_refusal(keys):
    def stumbles(q, k, v, scale):
        return [][0]

    result = attncheck.repro(stumbles, f"{SMALL} {keys}", framework="numpy")
    assert result.counts == {"unsupported": 1}


def test_a_check_of_the_values_is_a_fault():
    def needs_small_outputs(q, k, v):
        o = right(q, k, v)
        assert np.abs(o).max() < 100
        return o

    assert attncheck.repro(needs_small_outputs, SMALL).ok
    assert "with other numbers" in attncheck.repro(needs_small_outputs, f"{SMALL} gain=300").report


def test_a_check_for_nans_is_a_fault_though_no_numbers_would_pass_it():
    def divides_by_zero(q, k, v, causal):
        o, lse = exact(q, k, v, causal)
        if not np.isfinite(lse).all():
            raise RuntimeError("bad result")
        return o

    assert attncheck.repro(divides_by_zero, f"{SMALL} tk=3 causal=bottom_right").verdict == "fail"


def test_a_check_of_the_arguments_may_speak_of_nans():
    def explains(q, k, v, scale):
        if q.shape[1] != k.shape[1]:
            raise ValueError("rows without keys would be NaN")
        assert np.isfinite(scale) and q.shape[3] <= 16

    assert attncheck.repro(explains, f"{SMALL} tk=3").counts == {"unsupported": 1}
    assert attncheck.repro(explains, SMALL).counts == {"unsupported": 1}


def test_a_crash_that_only_probing_meets_is_reported():
    def crashes(q, k, v):
        if q.shape[3] == 320:
            ctypes.string_at(0)
        return right(q, k, v)

    assert only_failure(crashes, **QUICK | {"cases": 1}).symptom == "crash"


def test_a_refusal_that_comes_from_a_kept_plan_is_no_limit():
    plans = {}

    def planned(q, k, v, causal):
        assert plans.setdefault(q.shape, causal) == causal
        return right(q, k, v, causal)

    result = attncheck.verify(planned, **SHORT)
    assert result.verdict == "unchecked"
    assert "takes it in a new process" in result.report


def test_a_kernel_may_refuse_an_infinite_bias():
    def finite_only(q, k, v, bias):
        assert np.isfinite(bias).all()

    result = attncheck.repro(finite_only, f"{SMALL} bias=full bias_inf=yes")
    assert result.counts == {"unsupported": 1}


def test_a_refusal_of_what_it_took_before_is_a_fault():
    calls = []

    def wears_out(q, k, v):
        calls.append(0)
        if len(calls) > 150:
            raise RuntimeError("the workspace is full")
        return right(q, k, v)

    keywords = QUICK | {"where": "tq<=20 tk<=20", "cases": 400, "workers": 1}
    result = attncheck.verify(wears_out, **keywords)
    assert result.verdict == "fail"
    assert "earlier in this process" in result.report


def test_a_fault_of_attncheck_is_not_the_kernels(monkeypatch):
    monkeypatch.setattr("attncheck._worker.arguments.Arguments.values", lambda *_: {}["slip"])
    with pytest.raises(attncheck.Unavailable, match="a fault of attncheck"):
        attncheck.repro(right, SMALL, in_process=True)


def stops_at_eight(q, k, v):
    assert k.shape[1] <= 8
    return right(q, k, v)


def fills_its_memory(q, k, v):
    if k.shape[1] > 100:
        raise MemoryError
    return right(q, k, v)


@pytest.mark.parametrize(
    ("kernel", "words"),
    [(stops_at_eight, "only up to . tokens"), (fills_its_memory, "cases ran out of memory")],
)
def test_too_little_is_no_pass_unless_no_more_was_asked_for(kernel, words):
    result = attncheck.verify(kernel, **QUICK | {"cases": 80})
    assert result.verdict == "unchecked"
    assert re.search(f"because .*{words}", result.report)
    assert attncheck.verify(kernel, domain="tk<=8", **QUICK).ok


def test_a_pass_says_what_it_covers():
    def attention(q, k, v, causal, sliding=None):
        return right(q, k, v, causal), np.zeros(3)

    where = "b=2 hq=3 tq=40,70 tk=50 d=32,64 dv=16 dtype=fp32"
    report = attncheck.verify(attention, **QUICK | {"where": where}).report
    assert "fp32; d from 32 to 64, dv=16" in report
    assert "up to b=2, hq=3, hkv=3, tq=70, tk=50; tq and tk both up to 50 in one case" in report
    assert "parameters never passed: sliding" in report
    assert "its second result, of the shape [3], is no LSE" in report


@pytest.mark.parametrize(
    ("name", "where"), [("range", "inputs=normal gain=1"), ("mixed_dtype", "mixed=0")]
)
def test_a_property_with_nothing_to_vary_has_not_passed(name, where):
    result = attncheck.verify(right, **QUICK | {"properties": name, "where": where})
    assert (result.verdict, result.counts.total()) == ("unchecked", 0)


def test_the_other_causal_alignment_is_the_same_problem_for_equal_lengths():
    assert attncheck.repro(right, f"{SMALL} causal=top_left").ok
    assert attncheck.repro(right, f"{SMALL} tk=10 causal=top_left").verdict == "unchecked"


def keeping(forgotten):
    """A kernel whose cache of results has everything in its key but one thing."""
    kept = {}

    def attention(q, k, v, causal, scale):
        key = {"causal": causal, "scale": scale, "shapes": (q.shape, k.shape, v.shape)}
        key |= {"q": q.tobytes(), "k": k.tobytes(), "v": v.tobytes()}
        if forgotten == "address":
            key["k"] = k.ctypes.data, k.dtype
        elif forgotten == "identity":
            key["v"] = id(v)
            kept[id(v)] = v
        elif forgotten == "strides":
            k = np.lib.stride_tricks.as_strided(
                k, strides=kept.setdefault((k.shape, k.dtype), k.strides)
            )
            return right(q, k, v, causal, scale)
        else:
            del key[forgotten]
        return kept.setdefault(tuple(key.values()), right(q, k, v, causal, scale))

    return attention


@pytest.mark.parametrize(
    "forgotten", ["q", "v", "causal", "scale", "strides", "address", "identity"]
)
def test_what_a_kernel_keeps_is_found_and_reproduced(forgotten, command):
    keywords = QUICK | {"properties": "history", "cases": 2, "domain": "hq>=2 hkv=hq", "workers": 1}
    result = attncheck.verify(keeping(forgotten), **keywords)
    assert result.verdict == "fail", result
    line = result.failures[0].reproduce
    assert line.count("--after") == 1
    assert command(line)[0] == 1
    assert command(re.sub("--after '[^']*'", "", line))[0] == 0


def test_an_earlier_call_is_shrunk_with_the_failing_one():
    keywords = QUICK | {"properties": "history", "cases": 1, "domain": "", "shrink_time": 20}
    failure = only_failure(keeping("v"), **keywords)
    assert failure.reproduce.count("softmax_attention tq=1 d=") == 2


def test_a_cache_with_a_whole_key_passes():
    kept = {}

    def attention(q, k, v, causal, scale):
        key = (causal, scale, *((x.shape, x.dtype, x.tobytes()) for x in (q, k, v)))
        return kept.setdefault(key, right(q, k, v, causal, scale))

    assert attncheck.verify(attention, **QUICK | {"properties": "history", "cases": 4}).ok


def test_history_keeps_to_the_conditions():
    def wrong_if_causal(q, k, v, causal):
        return right(q, k, v)

    keywords = QUICK | {"properties": "history", "cases": 2}
    assert attncheck.verify(wrong_if_causal, where="causal=none", **keywords).ok


def loops_over_keys(q, k, v):
    time.sleep(k.shape[1] * 1e-3)
    return right(q, k, v)


def test_a_slow_function_gets_shorter_cases(tmp_path):
    keywords = QUICK | {"cases": 13, "timeout": 4, "domain": "", "out": tmp_path}
    result = attncheck.verify(loops_over_keys, where="b=1 hq=1 tq=2 tk>=65 d=16", **keywords)
    assert result.ok, result
    assert "shortened" in result.report
    lines = (tmp_path / "results.jsonl").read_text().splitlines()
    assert any(json.loads(line).get("shortened") for line in lines)


def sleeps_for_each_key(q, k, v):
    time.sleep(0.02 + 1e-4 * k.shape[1])
    return right(q, k, v)


def test_a_default_run_of_a_slow_function_ends_early_and_says_so(command):
    line = "attncheck verify test_verdicts:sleeps_for_each_key --no-probe --property accuracy"
    line += " --declare framework=numpy --timeout 1s --threads 1"
    line += " --where 'b=1 hq=1 tq=2 tk>=65 d=16 dv=d dtype=fp32'"
    status, text = command(line)
    assert status == 0, text
    (count,) = re.findall(r"ended early +after (\d+) of the usual 600 cases", text)
    assert int(count) >= 64
    status, text = command(f"{line} --cases {int(count) + 20}")
    assert (status, "shortened" in text, "ended early" in text) == (0, True, False), text


def test_a_slow_case_is_no_hang_and_a_hang_at_that_size_is_one(command):
    line = "attncheck repro 'softmax_attention tq=1 tk=9000 d=16' --no-probe --timeout 3s --kernel "
    status, text = command(line + "test_verdicts:loops_over_keys")
    assert (status, "too slow" in text) == (3, True)
    assert command(line + "test_verdicts:hangs_when_long")[0] == 1


def hangs_when_long(q, k, v):
    time.sleep(60 * (k.shape[1] > 8000))
    return right(q, k, v)
