"""The error model of formulas, in this process: what it bounds, how tightly, what it refuses."""

import math
import random

import pytest
import torch
import torch.nn.functional as F

import attncheck
from attncheck._formula import description_of, flex, signature
from attncheck._formula.arithmetic import Arithmetic
from attncheck._formula.evaluation import Definition, Evaluation
from attncheck._formula.tracing import Errors
from attncheck._formula.worker import FormulaServer

# All that the runner's tables are needed for.
GLA = {"name": "gla", "options": [{"name": "gates", "choices": ["slow"], "numeric": False}]}
FORMATS = {
    torch.float32: {"digits": 24, "min_normal": 2.0**-126, "max": 3.4e38},
    torch.float16: {"digits": 11, "min_normal": 2.0**-14, "max": 65504},
    torch.bfloat16: {"digits": 8, "min_normal": 2.0**-126, "max": 3.4e38},
}
SIZES = {"b": 2, "h": 2, "t": 32, "d": 16}
KEYS = {name: str(size) for name, size in SIZES.items()}
QKV = dict.fromkeys(["q", "k", "v", "returns"], "b h t d")
Z = 7


@pytest.fixture(autouse=True)
def default_dtype():
    """A formula's worker makes it fp64."""
    yield
    torch.set_default_dtype(torch.float32)


def tried(function, **description):
    formula = attncheck.formula(**QKV | description)(function)
    server = FormulaServer(formula, {"operators": [GLA]})
    return formula, server.answer({"trial": KEYS}, None)


def expected(function, inputs, dtype, rounding="weights", **description):
    formula, reply = tried(function, **description)
    assert reply["status"] == "ok", reply["message"]
    declared = signature.declaration(formula, description_of(formula), {"gla": GLA})
    definition = Definition(formula, declared)
    definition.has_scores = reply["has_scores"]
    request = {
        "bounds": True,
        "roundings": ["weights", rounding],
        "work": FORMATS[dtype],
        "step": 2.0**-24,
        "options": {"gates": {}},
        "formats": dict.fromkeys(definition.operands, FORMATS[dtype]),
    }
    shapes = {"d" + name: list(x.shape) for name, x in inputs.items() if name != "do"}
    doubles = {name: x.double() for name, x in inputs.items()}
    results = Evaluation(
        definition, request, doubles, {"o": list(inputs["do"].shape)} | shapes
    ).run()
    torch.set_default_dtype(torch.float32)
    return results


def drawn(dtype=torch.float32, mean=0.0, period=None):
    generator = torch.Generator().manual_seed(1)
    tokens = torch.arange(SIZES["t"]) % (period or SIZES["t"])
    return {
        name: (torch.randn(*SIZES.values(), generator=generator)[:, :, tokens] + mean)
        .to(dtype)
        .float()
        for name in ("q", "k", "v", "do")
    }


def with_gradients(function, inputs):
    leaves = {name: x.clone().requires_grad_() for name, x in inputs.items() if name != "do"}
    o = function(**leaves)
    found = torch.autograd.grad(o, list(leaves.values()), inputs["do"], materialize_grads=True)
    return {"o": o.detach()} | {"d" + name: x for name, x in zip(leaves, found, strict=True)}


def share(got, want):
    bound = Z * want.sigma + want.systematic + 2.0**-24 * want.value.abs() + 1e-300
    return ((got - want.value).abs() / bound).max().item()


def causal(x, fill):
    return x.masked_fill(torch.ones(x.shape[-2:], dtype=torch.bool).triu(1), fill)


def by_hand(q, k, v):
    s = causal(q @ k.mT / 4, -math.inf)
    e = (s - s.amax(-1, keepdim=True)).exp()
    return e / e.sum(-1, keepdim=True) @ v


def by_max(q, k, v):
    s = q @ k.mT / 4
    e = (s - s.max(-1, keepdim=True).values).exp()
    return e @ v / e.sum(-1, keepdim=True)


def in_place(q, k, v):
    o = torch.empty_like(v)
    state = q.new_zeros(*q.shape[:2], q.shape[3], v.shape[3], dtype=torch.float32)
    for i in range(q.shape[2]):
        state = 0.9 * state + torch.einsum("bhd,bhe->bhde", k[:, :, i], v[:, :, i])
        o[:, :, i] = (q[:, :, i, :, None] * state).sum(-2)
    o *= 0.5
    return o


def rotary(q, k, v):
    angles = torch.arange(q.shape[2])[:, None] * 0.9 ** torch.arange(q.shape[3])
    q, k = (x * angles.cos() + torch.cat(x.chunk(2, -1)[::-1], -1) * angles.sin() for x in (q, k))
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def indexed(q, k, v):
    order = torch.arange(q.shape[2]).flip(0) // 2
    v = F.pad(v[:, :, order].roll(1, 2), (0, 0, 1, -1))
    return (q @ k.index_select(2, order).mT).tril().log_softmax(-1).exp() @ v


def stick_breaking(q, k, v):
    z = q @ k.mT / 4
    rest = F.logsigmoid(-z).tril(-1)
    return (F.logsigmoid(z) + rest.flip(-1).cumsum(-1).flip(-1) - rest).exp().tril(-1) @ v


FORMULAS = {
    "softmax": lambda q, k, v: causal(q @ k.mT / 4, -math.inf).softmax(-1) @ v,
    "finite mask": lambda q, k, v: (
        (q @ k.mT + causal(q[..., :1] * 0 + k.mT[..., :1, :] * 0, -1e30)).softmax(-1) @ v
    ),
    "softcap": lambda q, k, v: (2 * (q.float() @ k.mT / 8).tanh()).softmax(-1).to(v.dtype) @ v,
    "relu": lambda q, k, v: (q @ k.mT).relu().square() @ v,
    "silu": lambda q, k, v: F.silu(q @ k.mT) @ F.gelu(v),
    "choice": lambda q, k, v: torch.where((s := q @ k.mT) > 0, s, 0.1 * s).clamp(max=3) @ v,
    "features": lambda q, k, v: (F.elu(q) + 1) @ (F.softplus(k).mT @ v),
    "cosine": lambda q, k, v: (F.normalize(q, dim=-1) @ F.normalize(k, dim=-1).mT).exp() @ v,
    "norm": lambda q, k, v: (
        (q - q.mean(-1, keepdim=True)) * (k.var(-1, keepdim=True) + 1).rsqrt() + v
    ),
    "masked relu": lambda q, k, v: ((s := q @ k.mT) * (s > 0)) @ v,
    "layer norm": lambda q, k, v: F.layer_norm(q, [16], k[0, 0, 0], k[0, 0, 1]) + v,
    "group norm": lambda q, k, v: F.group_norm(q, 2, k[0, 0, 0, :2], k[0, 0, 1, :2]) + v,
    "deviation": lambda q, k, v: q / k.std(-1, keepdim=True) + torch.var_mean(v, 2, True, True)[1],
    "odd norms": lambda q, k, v: k * q.norm(0, -1, True) + q + v.norm(-math.inf, -1, True),
    "activations": lambda q, k, v: (
        F.glu(torch.cat([q, k], -1)) + F.hardswish(k) + F.prelu(v, q[0, 0, 0, :2])
    ),
    "padding": lambda q, k, v: (
        F.pad(q, (2, -2, 0, 0), "replicate") * k + F.pad(v, (0, 0, 3, -3), "reflect")
    ),
    "finite": lambda q, k, v: torch.where((s := q * k).isfinite(), s, 0) + v,
    **{x.__name__: x for x in (by_hand, by_max, in_place, rotary, indexed, stick_breaking)},
}


@pytest.mark.parametrize("name", FORMULAS)
def test_fp32_arithmetic_is_within_the_bound_and_a_thousandth_off_is_not(name):
    inputs = drawn()
    want = expected(FORMULAS[name], inputs, torch.float32)
    for tensor, got in with_gradients(FORMULAS[name], inputs).items():
        assert not want[tensor].may_overflow, tensor
        assert share(got, want[tensor]) < 1 < share(got * 1.001, want[tensor]), tensor


def rounded(x):
    return x.bfloat16().float()


def flash(q, k, v, do):
    """With unnormalised weights in bf16, and Δ from the stored output."""
    s = causal(q @ k.mT / 4, -math.inf)
    e = (s - s.amax(-1, keepdim=True)).exp()
    o = rounded(e) @ v / e.sum(-1, keepdim=True)
    p = (s - s.logsumexp(-1, keepdim=True)).exp()
    ds = rounded(p * (do @ v.mT - (do * rounded(o)).sum(-1, keepdim=True)))
    return {"o": o, "dq": ds @ k / 4, "dk": ds.mT @ q / 4, "dv": rounded(p).mT @ do}


@pytest.mark.parametrize("name", ["softmax", "by_hand"])
@pytest.mark.parametrize("pattern", [{}, {"mean": 2}, {"period": 3}, {"mean": 2, "period": 1}])
def test_the_algebra_of_flash_attention_raises_no_alarm(name, pattern):
    inputs = drawn(torch.bfloat16, **pattern)
    want = expected(FORMULAS[name], inputs, torch.bfloat16)
    got = flash(**inputs)
    assert max(share(got[tensor], want[tensor]) for tensor in got) < 1
    assert share(got["o"] * 1.04, want["o"]) > 1


@pytest.mark.parametrize("rounding", ["weights", "scores", "half_sums"])
def test_scores_may_overflow_fp16_only_where_the_profile_keeps_them_in_it(rounding):
    inputs = {name: x * (100 if name in "qk" else 1) for name, x in drawn(torch.float16).items()}
    want = expected(FORMULAS["softmax"], inputs, torch.float16, rounding)
    assert want["o"].may_overflow == (rounding != "weights")


@pytest.mark.parametrize("gain", [8, 64])
def test_a_key_that_dominates_keeps_the_output_bounded_under_16_bit_sums(gain):
    inputs = drawn(torch.bfloat16)
    inputs["q"] *= gain
    q, k, v = (inputs[x] for x in "qkv")
    s = 0
    for channel in range(SIZES["d"]):
        s = rounded(s + q[..., channel, None] * k[..., None, :, channel])
    got = rounded(causal(s / 4, -math.inf).softmax(-1)) @ v
    want = expected(FORMULAS["softmax"], inputs, torch.bfloat16, "half_sums")["o"]
    assert share(got, want) < 1 < share(torch.zeros_like(got), want)


def recurrence(q, k, v, g):
    state, rows = 0, []
    for i in range(q.shape[2]):
        state = g[:, :, i, None, None].exp() * state + k[:, :, i, :, None] * v[:, :, i, None, :]
        rows.append(q[:, :, i, None, :] @ state)
    return torch.cat(rows, 2)


def test_a_gates_gradient_may_come_from_terms_that_cancel():
    inputs = drawn(torch.bfloat16) | {"g": torch.full(list(SIZES.values())[:3], -0.125)}
    want = expected(recurrence, inputs, torch.bfloat16, g="b h t: log_gate")["dg"]
    got = with_gradients(recurrence, inputs)
    terms = (inputs["q"] * rounded(got["dq"]) - inputs["k"] * rounded(got["dk"])).sum(-1)
    dg = terms.flip(-1).cumsum(-1).flip(-1)
    assert (want.value[..., 0] == 0).all() and (dg[..., 0] != 0).all()
    assert share(dg, want) < 1 < share(dg * 2, want)


def test_the_gradient_of_a_decay_that_is_not_declared_has_no_bound():
    inputs = drawn() | {"g": torch.full(list(SIZES.values())[:3], -0.125)}
    want = expected(recurrence, inputs, torch.float32, g="b h t")
    assert want["dg"].systematic.isinf().all() and want["dg"].may_overflow
    assert want["dq"].systematic.isfinite().all()


def test_where_the_formula_gives_nan_nothing_is_checked_and_the_tensor_is_weak():
    inputs = drawn()
    inputs["q"][0, 0, 0] = 0
    want = expected(lambda q, k, v: v / q.norm(dim=-1, keepdim=True) * q, inputs, torch.float32)[
        "o"
    ]
    assert want.may_overflow
    assert want.systematic.isinf().sum() == SIZES["d"]


@pytest.mark.parametrize(
    "largest",
    [
        lambda x: x.amax(-1, keepdim=True),
        lambda x: x.max(-1, keepdim=True).values,
        lambda x: -(-x).min(-1, keepdim=True).values,
        lambda x: x.max(),
        lambda x: x.cummax(-1).values,
        lambda x: x.norm(math.inf, -1, True),
    ],
)
def test_the_gradient_of_a_maximum_may_go_to_a_near_tie_and_nowhere_else(largest):
    def function(q, k, v):
        return largest(q * k) * v

    inputs = drawn()
    inputs["q"][0, 0, 0, :3] = torch.tensor([9, 9 + 2.0**-20, 8])
    inputs["k"][0, 0, 0, :3] = 3
    want = expected(function, inputs, torch.float32)["dq"]
    for place, is_allowed in ((0, True), (2, False)):
        moved = with_gradients(function, inputs)["dq"]
        inputs["q"][0, 0, 0, [place, 1]] = inputs["q"][0, 0, 0, [1, place]]
        moved[0, 0, 0] = with_gradients(function, inputs)["dq"][0, 0, 0]
        inputs["q"][0, 0, 0, [place, 1]] = inputs["q"][0, 0, 0, [1, place]]
        assert (share(moved, want) < 1) == is_allowed


@pytest.mark.parametrize(
    "write",
    [
        lambda x, places, v: x.index_copy(2, places, v),
        lambda x, places, v: x.scatter(2, places[:, None].expand_as(v), v),
        lambda x, places, v: x.movedim(2, 0).index_put_([places], v.movedim(2, 0)).movedim(0, 2),
    ],
)
@pytest.mark.parametrize("repeats", [False, True])
def test_only_what_is_written_twice_with_different_values_loses_its_bound(write, repeats):
    places, inputs = torch.arange(SIZES["t"]).flip(0), drawn()
    places[1] = places[0 if repeats else 1]
    inputs["v"][0, :, 1] = inputs["v"][0, :, 0]
    want = expected(lambda q, k, v: write(q * k, places, v), inputs, torch.float32)
    lost = torch.zeros(*SIZES.values(), dtype=torch.bool)
    lost[1, :, places[0]] = repeats
    assert want["o"].systematic.isinf().equal(lost)
    assert want["o"].may_overflow == want["dv"].may_overflow == repeats


def test_a_mask_that_rounding_can_change_keeps_the_bound():
    inputs = drawn()
    inputs["k"][0, 0, 0, 0] = inputs["q"][0, 0, 0, 0]
    want = expected(lambda q, k, v: v * (q / 3 > k / 3), inputs, torch.float32)["o"]
    assert not want.may_overflow
    assert (Z * want.sigma > inputs["v"].abs()).nonzero().tolist() == [[0, 0, 0, 0]]


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda q, k, v: (q @ k.mT).cumprod(-1) @ v, "error of cumprod cannot be bounded"),
        (lambda q, k, v: (q @ k.mT).topk(16).values, "error of topk cannot be bounded"),
        (lambda q, k, v: v[0, 0, (q @ k.mT).argmax(-1)], "argmax"),
        (lambda q, k, v: v[0, 0, (q @ k.mT).max(-1).indices], "a choice that rounding can change"),
        (lambda q, k, v: F.dropout(v, 0.5), "is random"),
        (lambda q, k, v: v * random.random(), "is random"),
        (lambda q, k, v: v * q.sum().item(), "a Python number"),
        (lambda q, k, v: torch.from_numpy(v.detach().numpy()), "out of PyTorch"),
        (lambda q, k, v: v.mT, "should have [b, h, t, d] = [2, 2, 32, 16]"),
        (lambda q, k, v: (v, v), "returned 2 results"),
        (lambda q, k, v: None, "o is NoneType"),
        (lambda q, k, v: torch.empty_like(v), "NaNs on ordinary inputs"),
        (lambda q, k, v: q @ v, "RuntimeError"),
        (lambda q, k, v: torch.no_grad()(torch.exp)(v), "no result has a gradient"),
        (lambda q, k, v: torch.exp(q.detach(), out=torch.empty_like(v)), "out= cannot"),
        (lambda q, k, v: v.take(torch.zeros_like(v).long()), "put, in the backward pass,"),
    ],
)
def test_a_formula_at_fault_is_refused_with_its_line(function, words):
    reply = tried(function)[1]
    assert reply["status"] == "usage"
    assert words in reply["message"]
    assert f"line {function.__code__.co_firstlineno}" in reply["message"]


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (lambda v: v * math.nan, "NaNs"),
        (lambda v: v * random.random(), "is random"),
        (lambda v: torch.tensor(v.tolist()), "out of PyTorch"),
        (lambda v: v.gather(-1, (v / 3).max(-1, True).indices) + v, "rounding can change"),
    ],
)
def test_a_fault_under_any_option_is_refused_unless_where_rules_it_out(fault, words):
    def message(is_faulty, where=""):
        def function(q, k, v, w=None, causal=False, size=1, kind="a"):
            return fault(v) if is_faulty(w, causal, size, kind) else v

        reply = tried(function, w="h", size=[1, 4, 9], kind=["a", "b", "c"], where=where)[1]
        assert reply["status"] == "ok" or words in reply["message"]
        return reply.get("message", "").partition(",")[0]

    assert message(lambda w, causal, size, kind: w is not None) == "with w=given"
    assert message(lambda w, causal, size, kind: size == 9) == "with size=9"
    assert "causal=yes" in message(lambda w, causal, size, kind: causal and w is not None)
    assert not message(lambda w, causal, size, kind: size == 9, "size <= 4 and d%2=0")
    assert not message(lambda w, causal, size, kind: kind == "c", "kind=a, b, dtype=fp16")
    for where in ("kind=c->causal=yes", "kind=c->t>=64"):
        assert "kind=c" in message(lambda w, causal, size, kind: kind == "c", where)
    where = "kind=c -> causal!=none"
    assert not message(lambda w, causal, size, kind: kind == "c" and not causal, where)


@pytest.mark.parametrize(
    ("description", "words"),
    [
        ({"q": "b n t d"}, "'n' does not"),
        ({"q": "b h h2 d"}, "only those of tokens or those of channels may be two"),
        ({"q": "b h t d: loggate"}, "did you mean 'log_gate'"),
        ({"q": "b h t d: unit"}, "only beside a k"),
        ({"qq": "b h t d"}, "unknown parameter 'qq'"),
        ({"returns": ""}, "dimensions of its result"),
        ({"returns": "b h d"}, "for the batch and for tokens"),
        ({"seed": [1, 2]}, "'seed' is taken"),
        ({"seed": [1, "a"]}, "the values must be"),
        ({"seed": 3}, "a list of an option's values"),
        ({"updates": "cache"}, "unknown input in updates"),
        ({"like": "glaa"}, "did you mean 'gla'"),
    ],
)
def test_a_wrong_description_names_its_cause(description, words):
    with pytest.raises(attncheck.UsageError, match=words):
        tried(lambda q, k, v, seed=0: v, **description)


def test_a_formula_that_mixes_sequences_gets_one_at_a_time():
    assert "b=1" in tried(lambda q, k, v: v.cumsum(0))[1]["signature"]["constraints"].split()
    assert "b=1" not in tried(lambda q, k, v: v.cumsum(2))[1]["signature"]["constraints"].split()
    reply = tried(lambda q, k, v, shared=False, other=False: v.cumsum(0 if shared else 2))[1]
    assert reply["signature"]["constraints"] == "b>=1 t>=1 shared=yes->b=1"


def test_the_cost_follows_the_formulas_loops_and_matrices():
    def highest(function, key):
        return max(term["powers"]["t"] for term in tried(function)[1][key])

    assert (highest(in_place, "operations"), highest(by_hand, "operations")) == (1, 0)
    assert highest(by_hand, "elements") == 2


class Steeper(torch.autograd.Function):
    generate_vmap_rule = True
    forward = staticmethod(lambda x: x)
    setup_context = staticmethod(lambda context, inputs, output: None)
    backward = staticmethod(lambda context, gradient: 2 * gradient)


@pytest.mark.parametrize(
    ("score_mod", "mask_mod", "is_bias", "reads_batch"),
    [
        (None, lambda b, h, i, j: i >= j, True, False),
        (None, lambda b, h, i, j: b.new_ones((), dtype=torch.bool) & (i >= j), True, False),
        (lambda s, b, h, i, j: s + (j - i) * 0.25, lambda b, h, i, j: i >= j + b, True, True),
        (lambda s, b, h, i, j: s + (j - i) * 0.1, None, False, False),
        (
            lambda s, b, h, i, j: torch.where(i >= j, (j - i) + s.float(), -math.inf),
            None,
            True,
            False,
        ),
        (lambda s, b, h, i, j: torch.where(s.abs() < 0.125, 0.0, s), None, False, False),
        (lambda s, b, h, i, j: torch.where(i > j, s.detach(), s), None, False, False),
        (lambda s, b, h, i, j: torch.where(i > j, 0.0, s), None, False, False),
        (lambda s, b, h, i, j: s + ((s * 10).round() / 10 - s).detach(), None, False, False),
        (lambda s, b, h, i, j: torch.no_grad()(torch.add)(s, 1), None, False, False),
        (lambda s, b, h, i, j: Steeper.apply(s), None, False, False),
        (lambda s, b, h, i, j: s + s, None, False, False),
        (lambda s, b, h, i, j: i - s, None, False, False),
        (lambda s, b, h, i, j: 1000 * torch.tanh(s / 1000), None, False, False),
    ],
)
def test_only_an_exact_addition_counts_as_a_bias(score_mod, mask_mod, is_bias, reads_batch):
    torch.set_default_dtype(torch.float64)
    mods = flex.mods_of(attncheck.flex(score_mod, mask_mod))
    request = {"roundings": [], "work": FORMATS[torch.float32], "step": 2.0**-24}
    bias = mods.as_bias([2, 2, 5, 7], Errors(Arithmetic(request, False, 0, True)))
    assert (bias is not None, mods.read_the_batch()) == (is_bias, reads_batch)
    if is_bias:
        assert bias[0, 0, 3, 4] == -math.inf and bias[0, 0, 4, 4] == 0


@pytest.mark.parametrize(
    "function",
    [
        lambda q, k, v, causal: v if causal else q,
        lambda q, k, v, causal: v if causal == True else q,  # noqa: E712
        lambda q, k, v, causal=False: v,
        lambda q, k, v, causal=None: v,
    ],
)
def test_a_word_of_a_built_in_operator_cannot_be_taken_for_a_boolean(function):
    own = attncheck.formula(**QKV, causal=["none", "top_left"])(lambda q, k, v, causal: v)
    base = signature.declaration(own, description_of(own), {"gla": GLA})["signature"] | {
        "name": "base"
    }
    base["options"][0] |= {"needs": [], "of_inputs": False}
    base["operands"] = [x | {"narrow": []} for x in base["operands"]]
    with pytest.raises(attncheck.UsageError, match=r'as in causal == "top_left"'):
        server = FormulaServer(attncheck.formula(like="base")(function), {"operators": [base]})
        raise attncheck.UsageError(server.answer({"trial": KEYS}, None).get("message"))
