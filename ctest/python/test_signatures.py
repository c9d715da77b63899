"""Functions that look like real kernels bind without a wrapper, and a printed wrapper runs."""

import shutil
from pathlib import Path

import pytest
import signature_kernels as kernels

import attncheck

SMALL = "softmax_attention b=2 hq=4 tq=9 d=16 dtype=fp32"
GQA = "hkv=2 tk=13 dv=8"
PAGED = f"{GQA} varlen=packed page=3 lengths_q=4/9 lengths_k=13/10 grad=none"
IN_TORCH = str(Path(__file__).with_name("torch_signature_kernels.py"))


@pytest.mark.parametrize(
    ("kernel", "keys", "declared"),
    [
        (kernels.into, f"{GQA} causal=bottom_right o.stride_h=40 dtype=fp16", {}),
        (kernels.optionally_into, "seed=0", {}),
        (kernels.optionally_into, "seed=1", {}),
        (kernels.into_heads_first, GQA, {"output_layout": "bhtd"}),
        (kernels.packed_qkv, "causal=bottom_right", {}),
        (kernels.packed_kv, "hkv=2 tk=13", {}),
        (kernels.no_batch, f"{GQA} b=1", {"layout": "thd"}),
        (kernels.merged_heads, GQA, {"layout": "bt(hd)"}),
        (kernels.names_its_layout, GQA, {}),
        (kernels.has_a_setting, "", {"arguments": {"tile": (16, 32), "mode": "fast"}}),
        (kernels.with_starts, "varlen=packed lengths_q=4/7 lengths_k=same causal=top_left", {}),
        (kernels.paged, PAGED, {}),
        (kernels.paged, f"{PAGED} k.dtype=fp8 v.dtype=fp8 k_scale=0.75 v_scale=3", {}),
    ],
)
def test_these_pass(kernel, keys, declared):
    result = attncheck.repro(kernel, case(keys), **declared)
    assert result.ok, result


def case(keys):
    pairs = dict(word.split("=") for word in f"{SMALL} {keys}".split()[1:])
    return " ".join(["softmax_attention", *map("=".join, pairs.items())])


@pytest.mark.parametrize(
    ("kernel", "symptom", "tensor"),
    [
        (kernels.writes_past_out, "stray_write", "o"),
        (kernels.skips_a_row_of_out, "unwritten", "o"),
        (kernels.ignores_out, "error", ""),
        (kernels.changes_packed_k, "input_changed", "k"),
        (kernels.writes_past_qkv, "stray_write", "v"),
    ],
)
def test_buffers_and_packed_tensors_are_watched(kernel, symptom, tensor):
    (failure,) = attncheck.repro(kernel, SMALL).failures
    assert (failure.symptom, failure.tensor) == (symptom, tensor)


@pytest.mark.parametrize(
    ("kernel", "declared"),
    [(kernels.into, {}), (kernels.packed_qkv, {}), (kernels.no_batch, {"layout": "thd"})],
)
def test_only_what_it_can_be_told_is_drawn(kernel, declared):
    drawn = {"properties": "accuracy,memory,invariance", "where": "tq<=40 tk<=40"}
    result = attncheck.verify(kernel, cases=20, **drawn, **declared)
    assert result.ok, result
    assert result.counts["unsupported"] == 0


def test_a_width_is_passed_only_once_its_meaning_is_declared():
    windowed = case("causal=bottom_right window_left=3")
    with pytest.raises(attncheck.UsageError, match="declare window_includes_query"):
        attncheck.repro(kernels.counts_the_query, windowed)
    assert attncheck.repro(kernels.counts_the_query, windowed, window_includes_query=True).ok
    wrong = attncheck.repro(kernels.counts_the_query, windowed, window_includes_query=False)
    assert wrong.verdict == "fail"


@pytest.mark.parametrize(
    ("kernel", "words"),
    [
        (kernels.indexed_by_token, "kv_indices lists tokens in SGLang and pages in FlashInfer"),
        (kernels.like_mamba, "as ssd, it names no parameter for x, and .* for hidden, chunk_size"),
    ],
)
def test_no_wrapper_is_made_up(kernel, words):
    with pytest.raises(attncheck.UsageError, match=words) as raised:
        attncheck.verify(kernel)
    assert "def " not in str(raised.value)


@pytest.mark.parametrize("name", ["other_names", "one_other_name", "unnamed", "WithApply"])
@pytest.mark.parametrize("by_module", [False, True])
def test_a_printed_wrapper_passes_when_pasted(command, tmp_path, monkeypatch, name, by_module):
    file = Path(shutil.copy(kernels.__file__, tmp_path / "theirs.py"))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    status, text = command(f"attncheck verify {'theirs' if by_module else file}:{name}")
    assert status == 2
    pasted = tmp_path / "mine.py" if by_module else file
    with pasted.open("a") as end:
        end.write(text.partition(":\n\n")[2])
    line = f"attncheck repro '{SMALL} causal=bottom_right' --no-probe --kernel {pasted}:wrapper"
    status, text = command(line)
    assert status == 0, text


@pytest.mark.parametrize(
    ("name", "keys", "declared"),
    [
        ("fused_projection", "grad=k+v", {"layout": "bt(3hd)"}),
        ("into", "", {"layout": "bhtd"}),
    ],
)
def test_gradients_pass_through_a_stack_and_a_buffer(name, keys, declared):
    result = attncheck.repro(f"{IN_TORCH}:{name}", case(keys), **declared)
    assert result.ok, result
    assert "dk" in result.report


def test_a_changed_input_is_found_where_only_results_are_copied_back():
    large = case("tq=1 tk=1024 d=64 grad=none storage=same")
    (failure,) = attncheck.repro(f"{IN_TORCH}:scales_k", large, layout="bhtd").failures
    assert (failure.symptom, failure.tensor) == ("input_changed", "k")
    assert attncheck.repro(f"{IN_TORCH}:into", large, layout="bhtd").ok


def test_the_interface_of_transformers():
    keywords = {"cases": 40, "properties": "accuracy", "where": "tq<=40 tk<=40 dropout=0"}
    result = attncheck.verify(f"{IN_TORCH}:for_transformers", **keywords)
    assert result.ok, result
    assert result.counts["unsupported"] == 0
    lacking = attncheck.repro(f"{IN_TORCH}:reads_more", SMALL)
    assert (lacking.verdict, "module.rotary" in lacking.report) == ("unchecked", True)
