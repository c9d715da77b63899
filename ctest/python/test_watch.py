"""attncheck.watch on small models: what it checks, what it owns up to, and what it leaves alone."""

import functools
import gc
import math
import shlex
import sys
import threading
import types
import weakref

import pytest
import torch
from torch.nn.attention.bias import causal_lower_right
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

import attncheck


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def watch(tmp_path):
    return lambda *functions, **options: attncheck.watch(*functions, out=tmp_path, **options)


def tensors(*shape, dtype=torch.float32, count=3):
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for _ in range(count)]


def backward(o):
    o.backward(torch.randn_like(o))


def plain(q, k, v, causal=False):
    """[b, t, h, d], with the causal mask at the bottom right."""
    k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
    scores = torch.einsum("bthd,bshd->bhts", q, k) / math.sqrt(q.shape[-1])
    if causal:
        hidden = torch.ones(scores.shape[-2:]).triu(k.shape[1] - q.shape[1] + 1).bool()
        scores = scores.masked_fill(hidden, -math.inf)
    return torch.einsum("bhts,bshd->bthd", scores.softmax(-1), v)


def attention(q, k, v, causal=False, temperature=1.0):
    return plain(q, k, v, causal)


class Block(torch.nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.linear, self.dropout = torch.nn.Linear(16, 16), dropout

    def forward(self, x):
        y = self.linear(x)  # one tensor is q, k and v, and has a further use
        return y + sdpa(y, y, y, dropout_p=self.dropout, is_causal=True)


def selective(model, x):
    def contexts():
        return create_selective_checkpoint_contexts(lambda *_, **__: CheckpointPolicy.MUST_SAVE)

    return checkpoint(model, x, use_reentrant=False, context_fn=contexts)


WAYS = {
    "plainly": lambda model, x: model(x),
    "autocast": lambda model, x: torch.autocast("cpu")(model)(x),
    "checkpoint": lambda model, x: checkpoint(model, x, use_reentrant=False),
    "reentrant": lambda model, x: checkpoint(model, x, use_reentrant=True),
    "selective": selective,
}


@pytest.mark.parametrize(
    ("way", "dropout"), [*((x, 0.0) for x in WAYS), ("checkpoint", 0.2), ("autocast", 0.2)]
)
def test_a_step_passes_with_the_same_bits_and_random_state(watch, way, dropout):
    model = torch.nn.Sequential(Block(dropout), Block(dropout))
    (x,) = tensors(2, 3, 40, 16, count=1)

    def step():
        torch.manual_seed(1)
        model.zero_grad()
        backward(y := WAYS[way](model, x))
        return [y, torch.get_rng_state(), *(p.grad for p in model.parameters())]

    expected = step()
    with watch() as seen:
        got = step()
    assert seen.ok, str(seen)
    assert all(map(torch.equal, expected, got))
    assert [(x.name, [*x.shares]) for x in seen.layers] == [
        (f"Sequential.{i}", ["o", "dk", "dq", "dv"]) for i in range(2)
    ]


def test_sdpa_is_read_in_all_its_forms(watch):
    q, k, v = tensors(2, 4, 9, 8)
    calls = {
        "gqa": lambda: sdpa(q, k[:, :2], v[:, :2], scale=0.3, enable_gqa=True),
        "top left": lambda: sdpa(q[:, :, :4], k, v, is_causal=True),
        "bottom right": lambda: sdpa(q[:, :, :4], k, v, causal_lower_right(4, 9)),
        "padding": lambda: sdpa(q, k, v, torch.arange(9) < torch.tensor([9, 4]).view(2, 1, 1, 1)),
        "bias": lambda: sdpa(q, k, v, *tensors(4, 9, 9, count=1)),
        "two axes": lambda: sdpa(q[0, 0], k[0, 0], v[0, 0]),
        "three axes": lambda: sdpa(q[0], k[0], v[0], torch.rand(9, 9) < 0.8),
        "five axes": lambda: sdpa(*tensors(2, 3, 2, 9, 8), torch.randn(3, 1, 9, 9)),
        "shared queries": lambda: torch.no_grad()(sdpa)(q[:1], k, v) + 0 * q,
    }
    with watch() as seen:
        for call in calls.values():
            backward(call())
    assert seen.ok, str(seen)
    assert sum(layer.checked for layer in seen.layers) == len(calls)
    assert any("dbias" in layer.shares for layer in seen.layers)


class WrongBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v):
        ctx.save_for_backward(q, k, v)
        return plain(q, k, v)

    @staticmethod
    def backward(ctx, do):
        dq, dk, dv = torch.autograd.functional.vjp(plain, ctx.saved_tensors, do)[1]
        return dq, dk * 1.01, dv


def test_a_wrong_gradient_fails_and_its_dump_can_be_replayed(watch, command):
    with watch() as seen:
        backward(seen.wrap(WrongBackward.apply)(*tensors(1, 20, 2, 16)))
    (bad,) = seen.bad_calls
    assert (seen.verdict, bad.cause, bad.is_backward) == ("fail", "kernel", True)
    assert [name for name, share in seen.layers[0].shares.items() if share > 1] == ["dk"]
    dump = shlex.quote(str(bad.dump))
    assert command(f"attncheck compare {dump}")[0] == 1
    status, text = command(f"attncheck repro {dump} --kernel plain --device host")
    assert status == 0 and "PASS plain" in text, text
    assert command(f"attncheck repro {dump}")[0] == 2


def test_a_named_function_is_replaced_for_the_block_alone(watch):
    holder, original = torch.nn.Module(), attention
    holder.function = attention
    with pytest.raises(ZeroDivisionError), watch(attention) as seen:
        attention(*tensors(1, 9, 2, 8), causal=True)
        holder.function(*tensors(1, 9, 2, 8))
        raise ZeroDivisionError
    assert sum(layer.checked for layer in seen.layers) == 2 and seen.ok, seen
    assert attention is original and holder.function is original
    sdpa(*tensors(1, 2, 9, 8))
    assert sum(layer.calls for layer in seen.layers) == 2


def test_declarations_apply_and_a_hint_names_the_one_that_is_missing(watch):
    def heads_first(q, k, v, is_causal):
        return sdpa(q, k, v, is_causal=is_causal)

    q, k, v = tensors(1, 4, 12, 16)
    with watch(layout="bhtd") as seen:
        backward(seen.wrap(heads_first)(q[:, :, :5], k, v, True))
    assert seen.ok and [x.kernel for x in seen.layers] == ["heads_first"], seen
    with watch() as seen:
        seen.wrap(heads_first)(q, k, v, True)
    assert "the layout bhtd" in str(seen.bad_calls[0])


def test_the_cause_of_a_nan_is_named(watch):
    def cause(function, *inputs, **options):
        with watch(**options) as seen:
            seen.wrap(function)(*inputs)
        (bad,) = seen.bad_calls
        assert bad.dump.is_file()
        return seen.verdict, bad.cause

    q, k, v = (x.detach() for x in tensors(1, 9, 2, 16))
    assert cause(plain, q, k / 0, v) == ("unchecked", "inputs")
    assert cause(lambda q, k, v: plain(q, k, v) / 0, q, k, v) == ("fail", "kernel")
    large = (200 * q).half(), (200 * k).half(), v.half()
    assert cause(plain, *large, profile="unfused") == ("unchecked", "dtype")


def test_headroom_is_that_of_the_largest_value(watch):
    q, k, v = torch.zeros(3, 1, 1, 4, 8)
    q[0, 0, 1, 0], k[0, 0, 2, 0], v[0, 0, 3, 5] = 16, -32, 112
    with watch() as seen:
        sdpa(q, k, v)
    assert seen.layers[0].headroom("fp16") == (65504 / 512, "q·k")
    assert seen.layers[0].headroom("fp8") == (4, "v")
    assert "128x q·k" in str(seen)


def spoilt(change):
    def function(q, k, v):
        o = plain(q, k, v)
        return torch.cat([o[:, :, :3], change(o[:, :, 3:])], 2)

    return function


def test_the_parts_of_a_large_call_take_turns(watch):
    q, k, v = tensors(2, 32, 4, 8)

    def calls(count):
        with watch(pairs=2 * 32 * 32) as seen:
            function = seen.wrap(spoilt(lambda o: o * 1.01))
            for _ in range(count):
                backward(function(q, k, v))
        return seen

    assert calls(3).ok and "25%" in str(calls(1))
    assert "heads 3:4" in str(calls(4).bad_calls[0])


def test_sampling_skips_no_nan_and_no_new_kind_of_call(watch):
    q, k, v = tensors(2, 32, 4, 8)
    factors = [1, 1, 1, math.nan]
    with watch(budget=0, pairs=32 * 32) as seen:
        function = seen.wrap(spoilt(lambda o: o * factors.pop(0)))
        for queries in (32, 32, 1, 32):
            function(q[:, :queries], k, v)
    assert (seen.layers[0].checked, seen.layers[0].calls) == (3, 4)
    assert [(x.number, x.cause) for x in seen.bad_calls] == [(4, "kernel")]


def test_sampled_queries_leave_dk_and_dv_unjudged(watch):
    with watch(pairs=1000) as seen:
        backward(sdpa(*tensors(1, 1, 70, 8), is_causal=True))
    assert seen.verdict == "unchecked" and [*seen.layers[0].shares] == ["o", "dq"]
    assert "dk, dv never judged" in str(seen)


def test_what_was_not_checked_is_named_and_is_no_pass(watch):
    def with_dropout(q, k, v, dropout_p):
        return plain(q, k, v)

    q, k, v = tensors(1, 2, 9, 8)
    with watch() as seen:
        pass
    assert seen.verdict == "unchecked" and "no attention call was seen" in str(seen)
    with watch(attention) as seen:
        sdpa(q, k, v)
        sdpa(q.double(), k.double(), v.double())
        torch.vmap(seen.wrap(lambda q, k, v: q))(q[None], k[None], v[None])
        seen.wrap(with_dropout)(q, k, v, 0.1)
        seen.wrap(lambda q, k, v, temperature=1: q)(q, k, v, temperature=2)
    assert seen.verdict == "unchecked"
    causes = ["float64", "vmap", "dropout", "argument temperature", "attention was never called"]
    assert [sum(x in gap for gap in seen.gaps()) for x in causes] == [1] * 5, seen
    with watch(attention, ignore=["temperature"]) as seen:
        attention(q, k, v, temperature=2)
    assert seen.ok, str(seen)


def test_gradients_that_are_not_the_outputs_are_no_failure(watch):
    def with_weights(q, k, v):
        weights = (torch.einsum("bthd,bshd->bhts", q, k) / 4).softmax(-1)
        return torch.einsum("bhts,bshd->bthd", weights, v), weights

    inputs = tensors(1, 9, 2, 16)
    with watch() as seen:
        function = seen.wrap(with_weights)
        backward(function(*inputs)[0])
        sum(x.square().sum() for x in function(*inputs)).backward()
        loss = function(*inputs)[0].square().sum()
        torch.autograd.grad(loss, inputs, create_graph=True)[0].square().sum().backward()
    assert ["dq" in x.shares for x in seen.layers] == [True, False, True]
    assert seen.verdict == "unchecked" and not seen.bad_calls, str(seen)
    assert [x.rpartition(" ")[2] for x in seen.gaps()] == ["LSE", "order"]


def test_a_compiled_graph_is_no_pass_and_keeps_its_results(watch):
    def function(q, k, v):
        return sdpa(q, k, v) + attention(q, k, v)

    inputs = [x.detach() for x in tensors(1, 2, 9, 8)]
    expected = function(*inputs)
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    with watch(attention) as seen:
        assert torch.equal(compiled(*inputs), expected)
    assert seen.verdict == "unchecked" and not seen.layers
    assert sum("torch.compile" in gap for gap in seen.gaps()) == 2, seen


def test_a_layer_that_was_compiled_earlier_is_missed_by_name(watch):
    model = torch.nn.Sequential(Block(), torch.compile(Block(), backend="aot_eager"))
    run, x = torch.no_grad()(model), torch.randn(1, 2, 9, 16)
    run(x)
    with watch() as seen:
        run(x)
    assert seen.gaps() == ["Sequential.1._orig_mod: compiled, and so hidden from the watch"]
    with watch() as seen, torch.compiler.set_stance("force_eager"):
        run(x)
    assert seen.ok and len(seen.layers) == 2, str(seen)


def test_all_threads_are_watched(watch):
    model, (x,) = Block(), tensors(1, 2, 20, 16, count=1)
    run = torch.inference_mode()(lambda: [model(x) for _ in range(3)])
    with watch() as seen:
        threads = [threading.Thread(target=run) for _ in range(3)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert seen.ok and [(x.checked, x.calls) for x in seen.layers] == [(9, 9)], seen


def test_dropout_is_not_repeated_beside_a_thread_that_draws(watch):
    done = []

    def draw():
        while not done:
            torch.rand(1000)

    thread = threading.Thread(target=draw)
    thread.start()
    try:
        with watch() as seen:
            sdpa(*tensors(1, 2, 9, 8), dropout_p=0.5)
    finally:
        done.append(True)
        thread.join()
    assert seen.verdict == "unchecked" and "another thread" in str(seen)


def test_the_graph_is_freed_without_the_collector(watch):
    class Marker:
        pass

    gc.disable()
    try:
        with watch():
            o = sdpa(*tensors(1, 2, 9, 8))
            o.grad_fn.metadata["marker"] = marker = Marker()
            alive = weakref.ref(marker)
            del o, marker
            assert alive() is None
    finally:
        gc.enable()


def test_flex_attention_with_a_block_mask(watch):
    q, k, v = (x.detach() for x in tensors(2, 2, 24, 16))
    reach = torch.tensor([[1, 2], [3, 4]])
    mask = create_block_mask(lambda b, h, i, j: (i - j).abs() <= reach[b, h], 2, 2, 24, 24, "cpu")
    with watch(pairs=32 * 24) as seen, pytest.warns(UserWarning, match="torch.compile"):
        for _ in range(4):
            flex_attention(q, k, v, block_mask=mask)
        flex_attention(q, k, v, lambda s, b, h, i, j: s.tanh() * reach[b, h], mask)
    assert seen.ok and [x.checked for x in seen.layers if x.kernel == "torch:flex"] == [4, 1], seen


def flex_stand_in(query, key, value, score_mod, scale=None):
    """Unlike PyTorch's, it has a backward pass on the CPU. It ignores the scale."""
    scores = query @ key.mT / 4
    indices = torch.meshgrid(*map(torch.arange, scores.shape), indexing="ij")
    return score_mod(scores, *indices).softmax(-1) @ value


def test_a_score_mod_is_judged_as_it_was_during_its_call(watch, monkeypatch, command):
    flex = sys.modules[flex_attention.__module__]
    monkeypatch.setattr(flex, "flex_attention", flex_stand_in)
    q, k, v = tensors(2, 3, 40, 16)
    table, learned = torch.rand(2, 3, 40), torch.ones((), requires_grad=True)
    with watch(pairs=2 * 40 * 40) as seen:
        for _ in range(2):
            backward(flex.flex_attention(q, k, v, lambda s, b, h, i, j: s + table[b, h, j]))
            o = flex.flex_attention(q, k, v, lambda s, b, h, i, j: s.tanh() * table[0, h, i])
            table.mul_(2)
            backward(o)
        large = [x.detach() for x in tensors(1, 1, 90, 16)]
        flex.flex_attention(*large, lambda s, b, h, i, j: s * (i - j).abs().clamp(max=2))
        backward(flex.flex_attention(q, k, v, lambda s, b, h, i, j: s * learned))
        flex.flex_attention(q, k, v, lambda s, b, h, i, j: s.tanh() * table[0, h, j], scale=0.251)
    *right, with_learned, wrong = seen.layers
    assert [(x.failed, x.checked, x.proven) for x in right] == [
        *[(False, 2, {"o", "dq", "dk", "dv"})] * 2,
        (False, 1, {"o"}),
    ], seen
    (gap,) = seen.gaps()
    assert with_learned.name in gap and "a tensor that its score_mod reads" in gap
    assert wrong.failed and not with_learned.failed
    status, text = command(str(seen.bad_calls[0]).partition("judge it again")[2])
    assert status == 1 and "out of bound" in text, text


def flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, causal=False):
    parts = [x.split(y.diff().tolist()) for x, y in [(q, cu_seqlens_q), (k, cu_seqlens_k)]]
    parts = zip(*parts, v.split(cu_seqlens_k.diff().tolist()), strict=True)
    return torch.cat([plain(*(x[None] for x in part), causal)[0] for part in parts])


def flash_attn_qkvpacked_func(qkv, dropout_p=0.0, causal=False, window_size=(-1, -1)):
    return plain(*qkv.unbind(2), causal)


def flash_attn_with_kvcache(q, k_cache, v_cache, k=None, cache_seqlens=None, block_table=None):
    def cache(x, i):
        return x[block_table[i]].flatten(0, 1)[None, : cache_seqlens[i]]

    return torch.cat([plain(q[[i]], cache(k_cache, i), cache(v_cache, i)) for i in range(len(q))])


def chunk_gla(q, k, v, g, scale=None, initial_state=None, output_final_state=False):
    state, rows = initial_state, []
    for t in range(q.shape[1]):
        state = state * g[:, t, ..., None].exp() + k[:, t, ..., None] * v[:, t, :, None]
        rows.append((q[:, t, ..., None] * state).sum(-2) / math.sqrt(q.shape[-1]))
    return torch.stack(rows, 1), state if output_final_state else None


@pytest.mark.parametrize("pairs", [math.inf, 700])
def test_libraries_are_watched_unasked(watch, monkeypatch, pairs):
    """The functions above stand in for the libraries', which need a GPU."""
    flash, fla = types.ModuleType("flash_attn"), types.ModuleType("fla.ops.gla")
    vars(flash).update({name: x for name, x in globals().items() if name.startswith("flash_attn_")})
    fla.chunk_gla = chunk_gla
    for module in (flash, fla):
        monkeypatch.setitem(sys.modules, module.__name__, module)
    offsets = torch.tensor([[0, 3, 10, 12], [0, 5, 12, 20]], dtype=torch.int32)
    cache = torch.randn(2, 6, 4, 2, 8)
    cache[:, 0] = math.nan  # a page that nobody owns
    table = torch.tensor([[4, 2, 0], [5, 1, 3]], dtype=torch.int32)
    with watch(pairs=pairs) as seen:
        for _ in range(6):
            (q,), (k, v) = tensors(12, 4, 8, count=1), tensors(20, 2, 8, count=2)
            backward(flash.flash_attn_varlen_func(q, k, v, *offsets, 7, causal=True))
            backward(flash.flash_attn_qkvpacked_func(*tensors(2, 9, 3, 2, 8, count=1), causal=True))
            lengths = {"cache_seqlens": torch.tensor([7, 10]), "block_table": table}
            flash.flash_attn_with_kvcache(torch.randn(2, 1, 4, 8), *cache, **lengths)
            (q, k, v, g), (state,) = tensors(2, 7, 2, 8, count=4), tensors(2, 2, 8, 8, count=1)
            o, last = fla.chunk_gla(q, k, v, -g.abs(), None, state, output_final_state=True)
            (o.square().sum() + last.square().sum()).backward()
    assert seen.ok, str(seen)
    assert [(x.kernel, x.checked, len(x.shares)) for x in seen.layers] == [
        ("flash_attn:flash_attn_varlen_func", 6, 4),
        ("flash_attn:flash_attn_qkvpacked_func", 6, 4),
        ("flash_attn:flash_attn_with_kvcache", 6, 1),
        ("fla:chunk_gla", 6, 7),
    ]


def test_saved_shapes_are_workloads(watch, tmp_path, command):
    (q,), (k, v) = tensors(1, 4, 70, 16, count=1), tensors(1, 2, 70, 16, count=2)
    with watch(pairs=5000) as seen, torch.no_grad():
        sdpa(q, k, v, is_causal=True, scale=0.5, enable_gqa=True)
    seen.save_workloads(path := tmp_path / "shapes.txt")
    status, text = command(f"attncheck verify plain --model {path} --cases 8 --device host")
    assert status == 0 and "hq=4 hkv=2 d=16 scale=0.5, causal" in text, text
    seen.save_workloads(path)
    path.write_text("notes\n")
    with pytest.raises(attncheck.UsageError, match="not written by a watch"):
        seen.save_workloads(path)
    status, text = command(f"attncheck verify plain --model {path}")
    assert status == 2 and "shapes.txt:1" in text, text


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ([], {"budget": -1}, "budget=-1"),
        ([], {"pairs": "many"}, "pairs='many'"),
        ([], {"profile": "unfsed"}, "did you mean 'unfused'"),
        ([], {"layot": "bhtd"}, "did you mean 'layout'"),
        ([Block()], {}, "A model needs no naming"),
        ([backward], {}, "has no parameter for q, k, v"),
        ([plain], {"layout": "bt(hd)"}, "an order of b, t, h and d"),
    ],
)
def test_bad_usage_is_refused_at_the_start(watch, arguments, options, message):
    with pytest.raises(attncheck.UsageError, match=message), watch(*arguments, **options):
        pytest.fail("the block ran")


def test_one_watch_at_a_time_with_its_verdict_at_the_end(watch):
    with watch() as seen:
        with pytest.raises(attncheck.UsageError, match="open already"), watch():
            pass
        with pytest.raises(attncheck.UsageError, match="after its block"):
            assert seen.ok


def wrong_dv_in_the_second_head(q, k, v):
    more = v * torch.tensor([[0.0], [1.0]])
    return plain(q, k, v + (more - more.detach()))


@pytest.mark.parametrize("reentrant", [False, True])
def test_every_part_has_its_turn_under_checkpointing(watch, reentrant):
    def layer(x):
        return wrong_dv_in_the_second_head(x * 1, x * 2, x * 3).square()

    with watch(wrong_dv_in_the_second_head, pairs=32 * 32) as seen:
        for x in tensors(1, 32, 2, 8, count=2):
            backward(checkpoint(layer, x, use_reentrant=reentrant))
    assert seen.verdict == "fail"


def cuts_long_calls(q, k, v):
    o = plain(q, k.detach() if q.shape[1] == 9 else k, v)
    return o.detach() if q.shape[1] == 10 else o


@pytest.mark.parametrize(("length", "gap"), [(9, "no gradient for k"), (10, "its output has none")])
def test_a_gradient_that_one_call_lacks_is_no_pass(watch, length, gap):
    with watch(cuts_long_calls) as seen:
        for q, k, v in (tensors(1, t, 2, 8) for t in (8, length)):
            backward(cuts_long_calls(q, k, v) + q)
    assert seen.verdict == "unchecked" and gap in seen.gaps()[0]


def test_a_backward_pass_may_ask_for_some_gradients_only(watch):
    q, k, v = tensors(1, 2, 8, 8)
    with watch() as seen:
        backward(sdpa(q, k, v))
        for leaves in (True, False):
            inputs = (q, k, v) if leaves else (q * 1, k * 1, v * 1)
            torch.autograd.grad(sdpa(*inputs).square().sum(), inputs[0])
    assert seen.ok


def test_a_hook_may_change_the_gradient_and_a_backward_pass_may_be_retried(watch):
    with watch() as seen:
        o = sdpa(*tensors(1, 2, 8, 8))
        o.register_hook(lambda gradient: gradient.clamp(-0.5, 0.5))
        backward(o)
    assert seen.ok

    q, k, v = tensors(1, 8, 2, 8)
    with watch(wrong_dv_in_the_second_head) as seen:
        loss = wrong_dv_in_the_second_head(q, k, v).square().sum()
        with q.register_hook(lambda _: 1 / 0), pytest.raises(ZeroDivisionError):
            loss.backward(retain_graph=True)
        loss.backward()
    assert seen.verdict == "fail"


def counts_its_calls(q, k, v, softcap=0.0, mask=None):
    counts_its_calls.calls += 1
    return plain(q, k, v)


def test_a_function_keeps_its_attributes_and_is_found_in_a_partial(watch):
    counts_its_calls.calls = 5
    capped = functools.partial(counts_its_calls, softcap=1.0)
    with watch(counts_its_calls, budget=0) as seen:
        for function in (counts_its_calls, capped):
            function(*tensors(1, 8, 2, 8))
    assert seen.verdict == "fail"
    assert counts_its_calls.calls == 7 and capped.func is counts_its_calls


def test_a_namesake_does_not_stand_for_a_function_that_was_never_seen(watch):
    namesake = types.FunctionType(attention.__code__, globals(), argdefs=attention.__defaults__)
    with watch(attention, namesake) as seen:
        attention(*tensors(1, 8, 2, 8))
    assert "never called" in seen.gaps()[0]


def test_a_mask_of_float_ones_is_not_taken_for_a_bias(watch):
    counts_its_calls.calls = 0
    with watch(counts_its_calls) as seen:
        counts_its_calls(*tensors(1, 8, 2, 8), mask=torch.ones(8, 8).tril())
    assert seen.verdict == "unchecked" and "pass bools" in seen.gaps()[0]
