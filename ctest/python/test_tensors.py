"""assert_close and reference, on the tensors of each framework."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import attncheck
from attncheck.tensors import assert_close, reference

OP = "softmax_attention"


def attend(q, k, v, causal=False, scale=None):
    q, k, v = (x.astype(np.float64) for x in (q, k, v))
    scores = np.einsum("bihd,bjhd->bhij", q, k) * (scale or q.shape[3] ** -0.5)
    if causal:
        scores = np.where(np.tri(*scores.shape[2:], k.shape[1] - q.shape[1]), scores, -np.inf)
    lse = np.log(np.exp(scores).sum(-1))
    return np.einsum("bhij,bjhd->bihd", np.exp(scores - lse[..., None]), v), lse


@pytest.fixture
def inputs():
    normal = np.random.default_rng(0).standard_normal
    lengths = {"q": 7, "k": 12, "v": 12}
    return {name: normal((2, t, 3, 16)).astype(np.float16) for name, t in lengths.items()}


def test_options_have_flash_attentions_meaning(inputs):
    o, lse = attend(**inputs, causal=True, scale=0.3)
    outputs = {"out": np.asfortranarray(o, ">f2"), "lse": lse.astype(np.float32)}
    assert_close(OP, inputs, outputs, causal=True, softmax_scale=np.float64(0.3))
    with pytest.raises(AssertionError, match=r"(?s)^FAIL assert_close.*for causal=bottom_right"):
        assert_close(OP, inputs, outputs, causal=False, sm_scale=0.3)
    with pytest.raises(AssertionError, match="causal=top_left"):
        assert_close(OP, inputs, outputs, is_causal=True, scale=0.3)
    with pytest.raises(AssertionError, match="out of bound"):
        assert_close(OP, inputs, outputs, causal=True, scale=None)


def test_nothing_passes_unjudged(inputs):
    o = attend(**inputs)[0].astype(np.float16)
    for outputs, options, message in [
        ({}, {}, "no output"),
        ({"o": o, "lsee": o}, {}, "no use for lsee"),
        ({"o": o, "q": o}, {}, "both"),
        ({"o": o, "dq": o}, {}, "upstream gradient"),
        ({"o": o.astype(np.float64)}, {}, "fp64"),
        ({"o": o.astype(np.int32)}, {}, "int32"),
        ({"o": o[:, 1:]}, {}, "shapes do not fit"),
        ({"o": o}, {"casual": True}, "did you mean 'causal'"),
        ({"o": o}, {"causal": "none scale=1"}, "one word"),
    ]:
        with pytest.raises(ValueError, match=message):
            assert_close(OP, inputs, outputs, **options)
    inputs["v"][0, 1, 2, 3] = np.nan
    with pytest.raises(AssertionError, match="already non-finite"):
        assert_close(OP, inputs, {"o": o})


def test_the_reference_gives_the_bound_that_is_applied(inputs):
    expected = reference(OP, inputs, causal=True)
    o, lse = attend(**inputs, causal=True)
    assert set(expected) == {"o", "lse"}
    np.testing.assert_allclose(expected["o"].value, o, atol=1e-13)
    np.testing.assert_allclose(expected["lse"].value, lse, atol=1e-13)

    at = (1, 2, 0, 5)
    outputs = {"o": o.astype(np.float32)}
    bound = reference(OP, inputs, causal=True, **{"o.dtype": np.float32})["o"].bound[at]
    outputs["o"][at] = o[at] + 0.99 * bound
    assert_close(OP, inputs, outputs, causal=True)
    outputs["o"][at] = o[at] + 1.01 * bound
    with pytest.raises(AssertionError, match=r"1 of 672 elements .* \[b=1 t=2 h=0 d=5\]"):
        assert_close(OP, inputs, outputs, causal=True)


def test_pytorch_with_gradients(inputs):
    torch = pytest.importorskip("torch")
    t = {n: torch.tensor(x).bfloat16().transpose(1, 2).requires_grad_() for n, x in inputs.items()}
    o = torch.nn.functional.scaled_dot_product_attention(*t.values())
    do = torch.randn(o.shape, generator=torch.Generator().manual_seed(0)).bfloat16()
    o.backward(do)
    outputs = {"o": o, **{f"d{name}": x.grad for name, x in t.items()}}
    assert_close(OP, {**t, "do": do}, outputs, layout="bhtd")
    with pytest.raises(ValueError, match="would fit --layout bhtd"):
        assert_close(OP, {**t, "do": do}, outputs)
    value, bound = reference(OP, {**t, "do": do}, layout="bhtd")["dk"]
    assert value.dtype == torch.float64
    assert ((t["k"].grad - value).abs() <= bound).all()


def test_jax_in_bf16(inputs):
    jax = pytest.importorskip("jax")
    t = {name: jax.numpy.asarray(x, "bfloat16") for name, x in inputs.items()}
    o = attend(*map(np.asarray, t.values()))[0]
    assert_close(OP, t, {"o": jax.numpy.asarray(o, "bfloat16")})
    with pytest.raises(AssertionError, match="dtype=bf16"):
        assert_close(OP, t, {"o": jax.numpy.asarray(o * 1.05, "bfloat16")})


def test_no_framework_is_imported():
    code = "import sys, attncheck.tensors; sys.exit('torch' in sys.modules or 'jax' in sys.modules)"
    subprocess.run(
        [sys.executable, "-c", code], cwd=Path(attncheck.__file__).parents[1], check=True
    )


def test_a_gradient_that_is_none_is_not_skipped():
    x = np.ones((1, 2, 1, 4), np.float32)
    with pytest.raises(ValueError, match="dq: it is None"):
        assert_close(OP, {"q": x, "k": x, "v": x, "do": x}, {"o": x, "dq": None})
