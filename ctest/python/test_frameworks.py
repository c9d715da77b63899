"""PyTorch, JAX and Triton on the host: autograd, autocast, the adapters and the examples."""

import math
import re
import resource
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import attncheck

EXAMPLES = Path(__file__).parents[2] / "examples"
SMALL = "softmax_attention b=2 hq=3 tq=9 d=32"
HERE = {"in_process": True, "device": "host"}


def sdpa(q, k, v, **options):
    exact = (x.double().transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(*exact, **options).transpose(1, 2).to(q.dtype)


class WrongGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v, block_size=64, sm_scale=None):
        ctx.save_for_backward(q, k, v)
        return sdpa(q, k, v, scale=sm_scale)

    @staticmethod
    def backward(ctx, do):
        with torch.enable_grad():
            dq, dk, dv = torch.autograd.grad(sdpa(*ctx.saved_tensors), ctx.saved_tensors, do)
        return dq, 1.1 * dk, dv, None, None


class FoldsScaleInBackward(torch.autograd.Function):
    """Only its backward pass rounds scale * K, so that error does not cancel against the LSE."""

    @staticmethod
    def forward(ctx, q, k, v, causal):
        scores = torch.einsum("bthd,bshd->bhts", q.float(), k.float()) * q.shape[-1] ** -0.5
        hidden = ~torch.ones(scores.shape[-2:], dtype=torch.bool).tril() & causal
        scores = scores.masked_fill(hidden, -math.inf)
        ctx.save_for_backward(q, k, hidden, scores.logsumexp(-1, keepdim=True))
        return torch.einsum("bhts,bshd->bthd", scores.softmax(-1), v.float()).to(q.dtype)

    @staticmethod
    def backward(ctx, do):
        q, k, hidden, lse = ctx.saved_tensors
        folded = k * (q.shape[-1] ** -0.5 * math.log2(math.e))
        scores = torch.einsum("bthd,bshd->bhts", q.float(), folded.float()) * math.log(2)
        dv = torch.einsum("bhts,bthd->bshd", (scores - lse).exp() * ~hidden, do.float())
        return None, None, dv.to(do.dtype), None


def test_a_folded_scale_may_round_every_channel_alike():
    case = (
        "softmax_attention hq=4 tq=61 tk=59 d=128 dtype=bf16 causal=top_left grad=v "
        "inputs=dominant seed=6663"
    )
    for profile, verdict in [("tf32+scaled_query", "pass"), ("tf32", "fail")]:
        result = attncheck.repro(
            FoldsScaleInBackward.apply, case, causal="top_left", profile=profile
        )
        assert result.verdict == verdict, result


def test_the_pytorch_example_passes(command):
    status, text = command(
        f"attncheck verify {EXAMPLES}/pytorch_attention.py:attention --device host --cases 63"
    )
    assert status == 0, text
    assert re.search(r"covered.*\n.*\n.*gradients", text)


def test_the_triton_example_passes_in_the_interpreter(command, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    status, text = command(
        f"attncheck verify {EXAMPLES}/triton_attention.py:attention -v --device host --no-probe "
        "--dtype fp16 --cases 8 --threads 1 --where 'b<=2 hq<=2 tq<=140 tk<=140'"
    )
    assert status == 0, text
    assert " dk " in text


def test_the_math_adapter_passes_and_takes_mixed_dtypes_under_autocast():
    result = attncheck.verify("torch:math", cases=42, **HERE)
    assert result.ok, result
    assert attncheck.repro("torch:math", f"{SMALL} q.dtype=fp32 v.dtype=fp16", **HERE).ok


def test_the_flash_adapter_refuses_with_pytorchs_reason_and_does_not_fall_back():
    assert attncheck.repro("torch:flash", f"{SMALL} dtype=fp32 causal=top_left", **HERE).ok
    refused = attncheck.repro("torch:flash", f"{SMALL} dv=16", **HERE)
    assert refused.counts == {"unsupported": 1}
    assert "same last dimension" in refused.report


def test_a_gpu_back_end_is_not_run_on_the_host():
    with pytest.raises(attncheck.Unavailable, match="needs a GPU"):
        attncheck.verify("torch:cudnn", **HERE)


@pytest.mark.parametrize("name", ["fla:chunk_gla", "flash_attn:fa4_varlen", "torch:varlen"])
def test_an_adapter_that_cannot_run_here_says_what_it_needs(name):
    with pytest.raises(attncheck.Unavailable, match="needs"):
        attncheck.verify(name, **HERE)


def test_apply_is_called_by_position_and_its_gradients_are_judged():
    (failure,) = attncheck.repro(WrongGradient.apply, SMALL, **HERE).failures
    assert failure.tensor == "dk"


def test_a_forward_only_function_passes_and_says_so_unless_it_declares_a_backward():
    def attention(q, k, v):
        with torch.no_grad():
            return sdpa(q, k, v)

    result = attncheck.verify(attention, cases=4, properties="accuracy", domain="hkv=hq", **HERE)
    assert result.ok, result
    assert "gradients: its output is not connected to autograd" in result.report
    assert attncheck.repro(attention, SMALL, backward=True, **HERE).verdict == "fail"


def test_a_declared_refusal_of_the_backward_pass_leaves_the_forward_verdict():
    def stop(gradient):
        raise RuntimeError("not on this GPU")

    def attention(q, k, v):
        o = sdpa(q, k, v)
        if o.requires_grad:
            o.register_hook(stop)
        return o

    keywords = {"cases": 3, "where": "tq<=9 hkv=hq", "domain": "", "backward": True, **HERE}
    result = attncheck.verify(attention, refusals="this GPU", **keywords)
    assert result.ok, result
    assert "backward refused" in result.report
    assert "not on this GPU" in result.report
    assert attncheck.repro(attention, SMALL, domain="", **HERE).verdict == "fail"


def test_autocast_is_real():
    seen = set()

    def attention(q, k, v):
        seen.add((q.dtype, (q @ q.mT).dtype))
        return sdpa(q, k, v)

    attncheck.repro(
        attention, f"{SMALL} dtype=fp16 q.dtype=fp32", autocast=True, framework="torch", **HERE
    )
    assert seen == {(torch.float32, torch.float16)}


def test_a_tensor_has_the_strides_of_its_case_and_their_holes_take_no_memory():
    seen = set()

    def attention(q, k, v):
        seen.add((q.stride(), q.storage_offset(), k.storage_offset()))
        return sdpa(q, k, v)

    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    case = f"{SMALL} q.stride_b={2**32 + 8} q.offset=3"
    assert attncheck.repro(attention, case, **HERE).ok
    assert seen == {((2**32 + 8, 96, 32, 1), 3, 0)}
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 1 << 20  # KiB


def test_a_recycled_buffer_holds_poison_and_not_the_last_answer():
    def attention(q, k, v):
        sdpa(q, k, v).clone()
        return torch.empty_like(q)

    (failure,) = attncheck.repro(attention, f"{SMALL} grad=none", **HERE).failures
    assert failure.message.startswith("1728 of 1728 elements NaN")


def test_the_xla_adapter_passes(command):
    status, text = command(
        "attncheck verify jax:xla --device host --dtype fp32 --cases 3 --threads 1 "
        "--where 'mask=none bias_inf=no varlen=none window_left=-1 window_right=-1'"
    )
    assert status == 0, text
    assert re.search(r"covered.*\n.*\n.*gradients", text)


def test_the_xla_adapter_passes_on_windows_lengths_and_a_bias():
    keys = "dtype=fp32 window_left=3 bias=per_head varlen=padded lengths_q=9/4 lengths_k=same"
    assert attncheck.repro("jax:xla", f"{SMALL} {keys}", **HERE).ok


def test_an_fp32_bias_reaches_the_back_end_as_it_is(monkeypatch):
    seen = set()
    original = F.scaled_dot_product_attention

    def watched(*args, attn_mask, **options):
        seen.add((attn_mask.dtype, torch.is_autocast_enabled("cpu")))
        return original(*args, attn_mask=attn_mask, **options)

    monkeypatch.setattr(F, "scaled_dot_product_attention", watched)
    assert attncheck.repro("torch:math", f"{SMALL} bias=full bias.dtype=fp32", **HERE).ok
    assert seen == {(torch.float32, False)}


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize(
    "keys",
    [
        "window_left=3 window_right=1 softcap=2 alibi=random bias=per_head",
        "causal=top_left alibi=standard mask=keys",
    ],
)
def test_the_flex_adapter_writes_each_option_rightly(monkeypatch, keys):
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    assert attncheck.repro("torch:flex", f"{SMALL} tk=20 dtype=fp32 {keys}", **HERE).ok


def test_the_gla_example_passes_with_the_gradients_of_both_states(tmp_path):
    name = f"{EXAMPLES}/pytorch_gla.py:gla"
    result = attncheck.verify(
        name, op="gla", cases=20, where="t<=40", domain="t>=1", out=tmp_path, **HERE
    )
    assert result.ok, result
    assert ",dinitial_state," in (tmp_path / "tolerances.csv").read_text()


def test_a_final_state_that_is_cut_from_autograd_fails_its_gradients():
    def scan(x, g, output_final_state):
        rows = [x[:, 0]]
        for t in range(1, x.shape[1]):
            rows.append(g[:, t].exp() * rows[-1] + x[:, t])
        return torch.stack(rows, dim=1), rows[-1].detach()

    case = "hgrn t=5 d=8 dtype=fp32"
    assert attncheck.repro(scan, case, **HERE).ok
    (failure,) = attncheck.repro(scan, f"{case} final_state=yes", **HERE).failures
    assert failure.tensor == "dx"
    assert "domain" not in "".join(failure.hints)


def test_an_autotuner_is_held_to_its_first_configuration(tmp_path):
    triton = pytest.importorskip("triton")
    seen = set()

    def launch(block, **options):
        seen.add(block)

    launch.run = launch
    configs = [triton.Config({"block": n}) for n in (16, 32)]
    tuner = triton.runtime.Autotuner(launch, [], configs, [], None, None, do_bench=pytest.fail)

    def attention(q, k, v):
        tuner.run()
        return sdpa(q, k, v)

    keywords = {"cases": 1, "where": "tq<=9 hkv=hq", "domain": "", "out": tmp_path, **HERE}
    assert attncheck.verify(attention, autotune=False, **keywords).ok
    assert seen == {16}
    assert "first configuration" in (tmp_path / "run.json").read_text()


def test_a_jax_function_is_recognised_and_differentiated():
    import jax

    def attention(q, k, v):
        return jax.nn.dot_product_attention(q, jax.lax.stop_gradient(k), v)

    (failure,) = attncheck.repro(attention, f"{SMALL} dtype=fp32", **HERE).failures
    assert failure.tensor == "dk"
