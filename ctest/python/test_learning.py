"""What verify learns of a function, and what it must never learn."""

import re

import pytest

# Declared limits leave little to probe.
QUICK = "--cases 8 --property accuracy --shrink-time 0 --max-failures 1"
LIMITS = "--declare 'domain=tq>=1 tk>=1'"


def learned_in(text):
    found = re.search(r"with +(.*), which it does not declare", text)
    return re.split(", | and ", found[1]) if found else []


@pytest.mark.parametrize(
    ("kernel", "learned"),
    [
        (
            "undeclared_kernels.py:like_triton",
            ["layout=bhtd", "causal=top_left", "profile=tf32+scaled_query"],
        ),
        ("undeclared_kernels.py:like_transformers", ["layout=bhtd", "output_layout=bthd"]),
        ("undeclared_kernels.py:one_sequence", ["layout=thd"]),
        ("undeclared_kernels.py:decodes_from_pages", ["layout=bhd"]),
        ("undeclared_kernels.py:heads_first_and_wrong_in_bf16 --dtype fp16", ["layout=bhtd"]),
        ("numpy_kernels.py:flattens_heads", ["output_layout=bt(hd)"]),
        ("undeclared_kernels.py:stores_scores", ["profile=unfused"]),
        ("undeclared_kernels.py:causal_and_unscaled", ["default_scale=1", "fixed=causal=top_left"]),
        ("numpy_kernels.py:unscaled_by_default", ["default_scale=1"]),
        ("numpy_kernels.py:lse_base_2", ["lse_base=2"]),
        ("undeclared_kernels.py:transposed_state", ["fixed=transposed_state=yes"]),
    ],
)
def test_what_is_learned_gives_status_3_and_passes_once_pasted(command, kernel, learned):
    limits = "--op linear_attention --declare 'domain=t>=1 t<=256'" if "state" in kernel else LIMITS
    line = f"attncheck verify {kernel} {QUICK} {limits}"
    status, text = command(line)
    assert (status, learned_in(text)) == (3, learned), text
    status, text = command(line + re.search(r"^ +(--declare .*)", text, re.M)[0])
    assert status == 0, text


@pytest.mark.parametrize(
    ("kernel", "declaration"),
    [
        ("numpy_kernels.py:heads_first", "--declare layout=bthd"),
        ("numpy_kernels.py:top_left", "--declare causal=bottom_right"),
        ("numpy_kernels.py:lse_base_2", "--declare lse_base=e"),
        ("undeclared_kernels.py:stores_scores", "--profile default --where dtype=fp16"),
    ],
)
def test_what_is_declared_is_held_against_the_kernel(command, kernel, declaration):
    status, text = command(f"attncheck verify {kernel} {QUICK} {LIMITS} {declaration}")
    assert (status, learned_in(text)) == (1, []), text


@pytest.mark.parametrize(
    "name", ["ignores_causal", "ignores_scale", "shifted_top_left", "scale_slightly_off"]
)
def test_a_fault_is_no_convention_and_no_rounding(command, name):
    status, text = command(f"attncheck verify undeclared_kernels.py:{name} {QUICK} {LIMITS}")
    assert (status, learned_in(text)) == (1, []), text
    assert "but fits" not in text


def test_a_layout_is_learned_beside_a_changed_input_and_values_that_fit_no_profile(command):
    status, text = command(f"attncheck verify undeclared_kernels.py:like_sage {QUICK} {LIMITS}")
    assert (status, learned_in(text)) == (1, ["layout=bhtd"]), text
    assert "this input changed" in text
    assert "no profile fits" in text
    # The reproducer needs the layout too.
    reproduce = re.search(r"attncheck repro .*", text)[0]
    assert "layout=bhtd" in reproduce
    assert command(reproduce)[0] == 1


def test_an_option_that_needs_another_is_checked_beside_it(command):
    where = "--where 'window_left>=0 tq<=40 tk<=40'"
    status, text = command(
        f"attncheck verify undeclared_kernels.py:window_only_if_causal {QUICK} {where}"
    )
    assert status == 1 and "ignores window_left" in text, text


@pytest.mark.parametrize(("page", "status"), [(0, 1), (16, 0)])
def test_a_function_that_tests_its_page_table_is_checked_both_ways(command, page, status):
    kernel = "undeclared_kernels.py:wrong_without_pages --no-probe"
    ran = command(
        f"attncheck repro 'softmax_attention tq=2 tk=5 d=8 grad=none page={page}' --kernel {kernel}"
    )
    assert ran[0] == status, ran[1]
