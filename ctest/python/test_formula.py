"""Formulas as operators, from the command line and from Python."""

import json
import re
import shutil
from pathlib import Path

import formula_kernels
import pytest
import torch

import attncheck

HERE = Path(__file__).parent
EXAMPLES = HERE.parents[1] / "examples" / "formulas.py"
QUICK = "--threads 1 --no-probe"


def test_the_example_passes_and_says_where_it_has_no_bound(command):
    status, text = command(
        f"attncheck verify {EXAMPLES}:sigmoid_kernel --op {EXAMPLES}:sigmoid_attention {QUICK} "
        "--cases 12 --property range --where 'tq<=70 tk<=70 dtype=fp16'"
    )
    assert status == 0, text
    assert re.search(r"not bounded +o in \d+ of 12 cases: \d+ \w+", text), text


@pytest.mark.parametrize(
    ("kernel", "name", "where"),
    [("flash", "softmax", "tq<=130 tk<=130"), ("chunk_gla", "gla", "t<=70 h<=8")],
)
def test_a_bundled_kernel_passes_a_formula_that_is_like_its_operator(command, kernel, name, where):
    status, text = command(
        f"attncheck verify {kernel} --op {EXAMPLES}:{name} --device host --threads 1 --cases 12 "
        f"--property accuracy --where '{where}'"
    )
    assert status == 0, text
    assert "gradients" in text


def test_a_mask_mod_has_the_bound_of_softmax_attention(command):
    def shares(case, flags):
        status, text = command(f"attncheck repro '{case} hq=2 tq=40 d=16 {flags}")
        return status, re.findall(r"^  (?:o|dq|dk|dv) .*", text, re.M)

    kernel = f"--kernel {HERE / 'formula_kernels.py'}:causal_attention {QUICK}"
    builtin = shares(
        "softmax_attention", f"causal=top_left' {kernel} --declare fixed=causal=top_left"
    )
    assert builtin[0] == 0 and len(builtin[1]) == 4
    assert shares("flex_attention", f"' {kernel} --op {EXAMPLES}:causal_flex") == builtin
    assert shares("flex_attention", f"' {kernel} --op {EXAMPLES}:softcap_flex")[0] == 1


def test_every_kind_of_parameter_reaches_a_kernel_in_this_process():
    result = attncheck.verify(
        formula_kernels.right,
        op=formula_kernels.gated_scores,
        cases=24,
        properties=["accuracy"],
        profile="default",
        in_process=True,
    )
    assert result.ok, result
    for covered in ("mask", "causal=yes", "activation=tanh", "shift", "gradients"):
        assert covered in result.report.partition("covered")[2].partition("not ")[0]


def test_a_boolean_whose_default_is_true_is_varied_and_passed():
    def report(kernel, **declared):
        settings = {"cases": 12, "properties": ["accuracy"], "profile": "default"}
        op = formula_kernels.negated
        result = attncheck.verify(kernel, op=op, in_process=True, **settings, **declared)
        assert result.ok, result
        return result.report

    assert "negate=no" in report(formula_kernels.negates_if_told).partition("covered")[2]
    report(formula_kernels.identity, fixed="negate=False")


def test_a_failure_can_be_pasted_saved_and_read_without_the_formula(command, tmp_path):
    file = Path(shutil.copy(HERE / "formula_kernels.py", tmp_path / "my kernels.py"))
    kernel, op = f"'{file}:ignores_activation'", f"--op '{file}:gated_scores'"
    status, text = command(
        f"attncheck verify {kernel} {op} {QUICK} --property accuracy --max-failures 1 "
        f"--shrink-time 1 --out {tmp_path}/run"
    )
    assert status == 1 and "ignores activation" in text, text

    line = re.search(r"reproduce +(.*)", text)[1]
    saved, dump = tmp_path / "bug.toml", tmp_path / "bug.safetensors"
    status, text = command(f"{line} --save {saved} --dump {dump}")
    assert status == 1 and "out of bound" in text, text
    assert command(f"attncheck regress {saved} --kernel {kernel} {op} {QUICK}")[0] == 1
    status, text = command(f"attncheck compare {dump} {op}")
    assert status == 1 and "out of bound" in text, text

    file.unlink()
    status, text = command(f"attncheck report {tmp_path}/run --format json")
    assert json.loads(text)["kernels"][0]["failures"][0]["failure"]["reproduce"] == line


def test_an_update_in_place_is_judged(command):
    for kernel, status in (("halves_cache", 0), ("keeps_cache", 1)):
        done = command(
            f"attncheck repro 'read_and_halve b=2 t=5 tn=9 d=8' {QUICK} "
            f"--kernel formula_kernels.py:{kernel} --op formula_kernels.py:read_and_halve"
        )
        assert done[0] == status and "new_cache" in done[1], done[1]


def test_a_formula_that_raises_in_a_run_is_not_the_kernels_fault(command):
    status, text = command(
        f"attncheck verify formula_kernels.py:identity {QUICK} "
        "--op formula_kernels.py:fails_when_long"
    )
    assert status == 2 and "FAIL" not in text, text
    assert re.search(r"the formula .*fails_when_long, at 'fails_when_long .*too long", text), text
    assert re.search(r'formula_kernels.py", line \d+', text), text


def test_only_a_decorated_function_is_a_formula():
    with pytest.raises(attncheck.UsageError, match="is no formula"):
        attncheck.verify(formula_kernels.identity, op=torch.clone)
    with pytest.raises(attncheck.UsageError, match="only verify and repro"):
        attncheck.declare(op=formula_kernels.gated_scores)
