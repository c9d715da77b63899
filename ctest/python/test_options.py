"""How parameters switch options on, and what probing and hints say of them."""

import json
import re

import option_kernels as kernels
import pytest

import attncheck

SMALL = "softmax_attention b=2 hq=2 tq=9 tk=40 d=32 dtype=fp32"
QUICK = {"properties": "accuracy", "where": "tq<=40 tk<=40 dtype=fp32", "shrink_time": 0}


def passed_cases(kernel, folder, **keywords):
    """The report, and the lines of the cases, all of which must have been compared."""
    result = attncheck.verify(kernel, out=folder, **keywords)
    assert result.ok, result
    assert result.counts["unsupported"] == 0, result
    lines = (folder / "results.jsonl").read_text().splitlines()
    return result.report, " ".join(json.loads(line)["case"] for line in lines)


def test_the_options_that_are_named_are_varied_and_no_others(tmp_path):
    _, cases = passed_cases(kernels.dense, tmp_path, cases=60, domain="", **QUICK)
    for key in ("window_left", "window_right", "softcap", "alibi", "sinks", "mask", "bias"):
        assert f" {key}=" in cases
    assert " dropout=" in cases
    assert not re.search(" (varlen|page|splits)=", cases)
    assert attncheck.repro(kernels.dense, f"{SMALL} varlen=packed").counts == {"unsupported": 1}


def test_probing_finds_that_offsets_are_always_needed_and_the_packed_lse(tmp_path):
    report, cases = passed_cases(kernels.packed, tmp_path, cases=16, **QUICK)
    assert '@attncheck.declare(domain="varlen=packed", lse="bht")' in report
    assert "lengths_k=drawn" in cases


def test_a_paged_fp8_cache():
    case = f"{SMALL} grad=none varlen=padded lengths_k=7/33 page=16 unused=poison"
    assert attncheck.repro(kernels.decode, f"{case} k.dtype=fp8 k_scale=3").ok
    refused = attncheck.repro(kernels.decode, f"{case} lengths_q=3")
    assert "varlen=padded->lengths_q=full" in refused.report


def test_a_quantised_cache_comes_as_bytes_once_it_is_declared():
    case = f"{SMALL} grad=none k.dtype=q8_0"
    assert attncheck.repro(kernels.q8_keys, case).counts == {"unsupported": 1}
    assert attncheck.repro(kernels.q8_keys, case, cache_dtypes=["q8_0"]).ok


def test_attn_mask_is_a_mask_or_a_bias(tmp_path):
    _, cases = passed_cases(kernels.either_mask, tmp_path, cases=16, domain="", **QUICK)
    assert " mask=" in cases
    assert " bias=" in cases
    both = attncheck.repro(kernels.either_mask, f"{SMALL} mask=full bias=full")
    assert both.counts == {"unsupported": 1}


def test_probing_leaves_out_an_option_that_is_refused(tmp_path):
    report, cases = passed_cases(kernels.refuses_softcap, tmp_path, cases=12, **QUICK)
    assert 'domain="softcap=0"' in report
    assert " window_left=" in cases


def test_dropout_follows_the_seed_of_the_case():
    case = f"{SMALL} dropout=0.5"
    assert attncheck.repro(kernels.dense, case, property="dropout").ok
    assert attncheck.repro(kernels.drops_by_generator, case, property="dropout").ok
    (failure,) = attncheck.repro(kernels.drops_without_seed, case, property="dropout").failures
    assert "does not change with the seed" in failure.message


def test_a_declared_message_is_a_refusal_even_inside_the_domain():
    case = f"{SMALL} softcap=2"
    assert attncheck.repro(kernels.refuses_softcap, case, domain="").verdict == "fail"
    refused = attncheck.repro(kernels.refuses_softcap, case, domain="", refusals="not softcap")
    assert refused.counts == {"unsupported": 1}


def test_the_operator_is_inferred_only_where_one_fits():
    with pytest.raises(attncheck.UsageError, match="give op, one of gated_delta_rule, kda"):
        attncheck.verify(kernels.gated_delta)
    assert attncheck.repro(kernels.scan, "hgrn t=9 d=8 dtype=fp32 final_state=yes").ok


def test_a_function_with_the_parameters_of_fla(tmp_path):
    keywords = QUICK | {"where": "t<=40 d<=32 dv<=32", "op": "gated_delta_rule", "domain": ""}
    _, cases = passed_cases(kernels.gated_delta, tmp_path, cases=30, **keywords)
    for key in ("hv", "initial_state", "final_state", "l2norm", "varlen"):
        assert f" {key}=" in cases
    assert not re.search("beta_sigmoid|gate_in_kernel|transposed_state|padded", cases)


def test_two_states_are_a_pair():
    case = "gsa b=2 h=3 t=5 d=8 dv=4 m=16 dtype=fp32 initial_state=given final_state=yes"
    assert attncheck.repro(kernels.slots, case).ok


def test_a_state_that_is_returned_unasked_is_judged(tmp_path):
    keywords = QUICK | {"where": "t<=40 t>=2 dtype=fp32", "cases": 12, "domain": ""}
    assert "final_state" not in passed_cases(kernels.scan_without_state, tmp_path, **keywords)[1]
    failures = attncheck.verify(kernels.scan_with_stale_state, **keywords).failures
    assert {failure.tensor for failure in failures} == {"final_state"}
