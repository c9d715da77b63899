"""Parameter names mean what they mean in their libraries, and adapters follow the machine."""

import json
import sys
from types import SimpleNamespace

import option_kernels as kernels
import pytest
import torch

import attncheck
from attncheck._adapters import for_flash_attn, for_torch
from attncheck._declare import declared_by

SMALL = "softmax_attention b=2 hq=2 tq=9 d=16 dtype=fp32"
HERE = {"in_process": True, "device": "host"}


def passed_cases(kernel, folder, **keywords):
    result = attncheck.verify(kernel, out=folder, properties="accuracy", **keywords)
    assert result.ok, result
    assert result.counts["unsupported"] == 0, result
    return [json.loads(x)["case"] for x in (folder / "results.jsonl").read_text().splitlines()]


def jax_window(q, k, v, local_window_size=None):
    import jax

    return jax.nn.dot_product_attention(q, k, v, local_window_size=local_window_size)


@pytest.mark.parametrize("keys", ["", "window_left=3", "window_right=2"])
def test_an_open_side_of_a_jax_window_hides_no_key(keys):
    result = attncheck.repro(jax_window, f"{SMALL} grad=none {keys}", framework="jax", **HERE)
    assert result.ok, result


def test_a_jax_window_is_not_held_to_a_bottom_right_diagonal():
    result = attncheck.repro(jax_window, f"{SMALL} tk=20 window_left=3", framework="jax", **HERE)
    assert result.counts == {"unsupported": 1}


def test_logit_cap_is_a_softcap():
    def capped(q, k, v, logit_cap=0.0):
        return kernels.dense(q, k, v, softcap=logit_cap)[0]

    def uncapped(q, k, v, logit_cap=0.0):
        return kernels.dense(q, k, v)[0]

    assert attncheck.repro(capped, f"{SMALL} softcap=0.5").ok
    assert attncheck.repro(uncapped, f"{SMALL} softcap=0.5").verdict == "fail"


def test_gk_is_a_gate_for_each_channel_only():
    with pytest.raises(attncheck.UsageError, match="gk"):
        attncheck.repro(lambda q, k, v, gk: v, "simple_gla t=3 d=8", framework="numpy")


def test_a_function_with_the_parameters_of_mamba_2(tmp_path):
    where = "t<=40 d<=32 dv<=32 dtype=fp32"
    cases = passed_cases(kernels.mamba_2, tmp_path, op="ssd", cases=40, where=where)
    for key in ("varlen=packed", "initial_state=given", "final_state=yes"):
        assert any(key in case for case in cases)


def test_a_kernel_that_ignores_seq_idx_fails():
    def unbroken(x, dt, A, B, C, seq_idx=None):
        assert seq_idx.dtype == torch.int32
        assert seq_idx.tolist() == [[0, 0, 0, 2, 2]]
        return torch.from_numpy(kernels.mamba_2(*(y.numpy() for y in (x, dt, A, B, C))))

    case = "ssd b=3 t=3 d=8 dtype=fp32 varlen=packed lengths=3/0/2 grad=none"
    (failure,) = attncheck.repro(unbroken, case, framework="torch", **HERE).failures
    assert failure.tensor == "o"


def test_the_cu_seqlens_of_mamba_starts_no_sequence():
    def scan(x, dt, A, B, C, initial_states=None, cu_seqlens=None):
        return kernels.mamba_2(x, dt, A, B, C, initial_states)

    case = "ssd b=2 t=5 d=8 dv=4 dtype=fp32"
    assert attncheck.repro(scan, f"{case} varlen=packed").counts == {"unsupported": 1}
    assert attncheck.repro(scan, f"{case} initial_state=given transposed_state=yes").ok


def test_the_last_state_of_mamba_has_no_gradient(tmp_path):
    def scan(u, delta, A, B, C, return_last_state=False):
        """In Mamba's layout: u and delta are [b, d, t]; B and C are [b, n, t]."""
        u, delta, A, B, C = (x.double() for x in (u, delta, A, B, C))
        state, rows = 0, []
        for t in range(u.shape[2]):
            step = delta[:, :, t, None]
            state = (step * A).exp() * state + step * u[:, :, t, None] * B[:, None, :, t]
            rows.append((state * C[:, None, :, t]).sum(2))
        o = torch.stack(rows, dim=2)
        return (o, state.detach()) if return_last_state else o

    keywords = {"op": "selective_scan", "layout": "bhdt", "domain": "t>=1 b>=1", **HERE}
    cases = passed_cases(scan, tmp_path, cases=16, where="t<=20 d<=16 dtype=fp32", **keywords)
    with_state = [case for case in cases if "final_state=yes" in case]
    assert with_state
    assert all("grad=none" in case for case in with_state)
    assert any("grad=none" not in case for case in cases)
    asked = attncheck.repro(scan, "selective_scan t=4 d=8 dtype=fp32 final_state=yes", **keywords)
    assert asked.counts == {"unsupported": 1}


def flash_attn_on(monkeypatch, capability, attention):
    """The adapter, with `attention` standing in for the library and the host for the GPU."""
    monkeypatch.setitem(sys.modules, "flash_attn.cute", SimpleNamespace(flash_attn_func=attention))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    return for_flash_attn.adapter("fa4", "cuda")


@pytest.mark.parametrize(
    ("capability", "cubic"),
    [((9, 0), False), ((10, 0), True), ((10, 3), False), ((11, 0), True), ((12, 0), False)],
)
def test_the_profile_of_flash_attn_follows_the_gpu(monkeypatch, capability, cubic):
    adapter = flash_attn_on(monkeypatch, capability, lambda **options: None)
    assert ("polynomial_exp" in declared_by(adapter)["profile"]) == cubic


@pytest.mark.parametrize(
    ("message", "refused"),
    [
        ("Unsupported compute capability. Supported: 9.x, 10.x, 11.x, 12.x", True),
        ("Learnable sink backward is supported on SM90 and SM100/SM110", True),
        ("deterministic backward not supported on SM 12.0", True),
        ("lse must be float32", False),
    ],
)
def test_what_flash_attn_declines_in_a_backward_pass_is_a_refusal(monkeypatch, message, refused):
    def stop(gradient):
        raise AssertionError(message)

    def attention(q, k, v, return_lse=False, deterministic=False):
        s = torch.einsum("bqhd,bkhd->bhqk", q.double(), k.double()) * q.shape[3] ** -0.5
        o = torch.einsum("bhqk,bkhd->bqhd", s.softmax(3), v.double()).to(q.dtype)
        if o.requires_grad:
            o.register_hook(stop)
        return o, s.logsumexp(3)

    adapter = flash_attn_on(monkeypatch, (12, 0), attention)
    case = SMALL.replace("fp32", "bf16")
    result = attncheck.repro(adapter, case, packages="", framework="torch", **HERE)
    assert (result.verdict != "fail") == refused, result
    assert message in result.report


def test_the_scale_that_varlen_attn_declines_is_a_refusal():
    # PyTorch checks the scale before it looks for a GPU.
    case = "softmax_attention tq=9 d=16 dtype=fp16 varlen=packed scale=0"
    result = attncheck.repro(for_torch.adapter("varlen", "cuda"), case, framework="torch", **HERE)
    assert result.counts == {"unsupported": 1}
    assert "greater than 0" in result.report


@pytest.mark.parametrize("takes_gqa", [False, True])
def test_the_efficient_adapter_draws_gqa_where_pytorch_takes_it(monkeypatch, takes_gqa):
    def can_use(call):
        assert (call.query.shape[1], call.key.shape[1], call.enable_gqa) == (2, 1, True)
        return takes_gqa

    zeros = torch.zeros
    monkeypatch.setattr(torch, "zeros", lambda *shape, device, dtype: zeros(*shape, dtype=dtype))
    monkeypatch.setattr(torch.backends.cuda, "can_use_efficient_attention", can_use)
    domain = declared_by(for_torch.adapter("efficient", "cuda"))["domain"]
    assert ("hkv=hq" not in domain) == takes_gqa


def test_an_adapter_of_fla_gets_its_operator_from_its_name(command, tmp_path, monkeypatch):
    (tmp_path / "fla/ops").mkdir(parents=True)
    (tmp_path / "fla/ops/linear_attn.py").write_text(
        "import attncheck\n"
        "def chunk_linear_attn(q, k, v): raise attncheck.Unsupported('it was called')\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    _, text = command(
        "attncheck verify fla:chunk_linear_attn --device host --declare packages= --no-probe "
        f"--cases 1 --property accuracy --out {tmp_path / 'out'}"
    )
    result = json.loads((tmp_path / "out/results.jsonl").read_text())
    assert (result["case"].split()[0], result["reason"]) == ("linear_attention", "it was called"), (
        text
    )
