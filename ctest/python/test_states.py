"""Pools of states, causal_conv1d and lse_merge: against PyTorch, as functions and as dumps."""

import functools
import json

import numpy as np
import pytest
import state_kernels as kernels
import torch

import attncheck

HERE = {"in_process": True, "device": "host"}
POOL = "kda b=3 h=2 t=2 d=8 dtype=bf16 pool=yes pad_slot=-1 grad=none"
STEP = "ssd b=2 h=2 t=1 d=8 pool=yes transposed_state=yes grad=none"


def save(tensors, path):
    np.savez(path, **{name: x.contiguous().numpy() for name, x in tensors.items()})


def failure_of(function, case, **keywords):
    (failure,) = attncheck.repro(function, case, **HERE, **keywords).failures
    return failure


# The functions compute in fp64, so under the profile fp32 they also test the references.
@pytest.mark.parametrize(
    ("function", "keywords", "drawn"),
    [
        ("like_vllm_delta", {"op": "gated_delta_rule"}, "pad_slot=0 drafts=yes varlen=packed"),
        ("like_vllm_delta", {"op": "kda"}, "pad_slot=0 drafts=yes l2norm=yes softplus_beta=2"),
        ("plain_kda", {"op": "kda"}, "pad_slot=-1"),
        ("state_update", {"op": "selective_scan"}, "pad_slot=-1 drafts=yes z=yes"),
        ("state_update", {"op": "ssd"}, "pad_slot=-1 drafts=yes D=yes z=yes dt_softplus=yes"),
        ("conv_prefill", {}, "pad_slot=-1 has_initial_state=yes activation=silu bias=yes"),
        ("conv_decode", {}, "pad_slot=0 drafts=yes activation=silu"),
        ("merge_all", {}, "empty=-inf empty_rows=yes"),
        ("merge_into", {}, "empty=-inf empty=inf"),
        ("merge_in_base_2", {"lse_base": 2}, "base=2"),
    ],
)
def test_a_function_with_a_librarys_names_passes(function, keywords, drawn, tmp_path):
    domain = "d<=32" if "merge" in function else "d<=32 t<=12"
    result = attncheck.verify(
        getattr(kernels, function),
        properties=["accuracy", "invariance"],
        cases=40,
        domain=domain,
        profile="fp32",
        out=tmp_path,
        **keywords,
        **HERE,
    )
    assert result.ok, result
    assert result.counts["unsupported"] == 0, result
    lines = (tmp_path / "results.jsonl").read_text().splitlines()
    assert {*drawn.split()} <= {word for x in lines for word in json.loads(x)["case"].split()}


def test_a_slot_that_no_sequence_owns_may_not_even_be_rounded():
    @functools.wraps(kernels.plain_kda)
    def rounds_the_pool(**given):
        o = kernels.plain_kda(**given)
        given["initial_state"].copy_(given["initial_state"].bfloat16())
        return o

    assert attncheck.repro(kernels.plain_kda, POOL, **HERE).ok
    failure = failure_of(rounds_the_pool, POOL)
    assert failure.tensor == "new_state_pool"
    assert "want exactly" in str(failure)


def test_only_a_padding_sequence_may_be_left_unwritten():
    @functools.wraps(kernels.plain_kda)
    def skips(**given):
        o = kernels.plain_kda(**given)
        o[given["state_indices"] < limit] = torch.nan
        return o

    limit = 0
    assert attncheck.repro(skips, POOL, **HERE).ok
    limit = 6
    assert failure_of(skips, POOL).tensor == "o"


def and_returns_zeros(function):
    @functools.wraps(function)
    def wrong(**given):
        function(**given)
        return torch.zeros_like(given.get("out", given.get("output")))

    return wrong


def conv_into(x, conv_state, weight, conv_state_indices, out):
    out[...] = kernels.conv_decode(x.clone(), conv_state, weight, None, None, conv_state_indices)
    return out


@pytest.mark.parametrize(
    ("function", "case"),
    [
        (conv_into, "causal_conv1d b=2 t=3 d=8 pool=yes"),
        (kernels.merge_into, "lse_merge b=3 h=2 d=8"),
        (kernels.state_update, f"{STEP} D=yes dt_bias=yes"),
    ],
)
def test_a_tensor_returned_beside_out_is_judged_too(function, case):
    assert attncheck.repro(function, case, **HERE).ok
    assert "other values than it left in" in str(failure_of(and_returns_zeros(function), case))


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("clobbers", "overwrites its input"),
        ("needs_buffer", "NoneType"),
        ("returns_another", "other values than it left in output_lse"),
    ],
)
def test_a_merge_is_held_to_its_inputs_and_its_optional_buffer(fault, words):
    @functools.wraps(kernels.merge_into)
    def wrong(**given):
        kernels.merge_into(**given)
        lse = given.get("output_lse")
        if fault == "clobbers":
            given["suffix_lse"].zero_()
        if fault == "needs_buffer":
            lse[...] = lse
        return None, lse + 1 if fault == "returns_another" and lse is not None else None

    case = "lse_merge b=3 h=2 d=8 seed=1"
    assert attncheck.repro(kernels.merge_into, case, **HERE).ok
    assert words in str(failure_of(wrong, case))


def test_a_merged_lse_has_the_shape_of_a_parts():
    def transposes(v, s):
        o, lse = kernels.merge_all(v, s)
        return o, lse.T

    assert "lse has the shape [2, 3]" in str(failure_of(transposes, "lse_merge b=3 h=2 d=8"))


@pytest.mark.parametrize("keys", ["drafts=yes", "has_initial_state=yes pad_slot=-1"])
def test_a_convolution_gets_what_its_optional_parameters_offer(keys):
    def ignores(
        x,
        conv_state,
        weight,
        conv_state_indices,
        has_initial_state=None,
        num_accepted_tokens=None,
        pad_slot_id=None,
    ):
        if has_initial_state is not None:
            conv_state[conv_state_indices[~has_initial_state]] = 0
        return kernels.conv_decode(x, conv_state, weight, None, None, conv_state_indices, None, -9)

    assert failure_of(ignores, f"causal_conv1d b=6 t=3 d=8 pool=yes {keys}")


def test_required_counts_of_accepted_tokens_are_never_none():
    def conv(x, conv_state, weight, conv_state_indices, num_accepted_tokens):
        counts = num_accepted_tokens + 0
        return kernels.conv_decode(x, conv_state, weight, None, None, conv_state_indices, counts)

    case = "causal_conv1d b=2 t=3 d=8 pool=yes"
    assert attncheck.repro(conv, case, **HERE).counts == {"unsupported": 1}
    assert attncheck.repro(conv, f"{case} drafts=yes", **HERE).ok


def test_a_convolution_of_one_token_is_probed_with_one():
    def conv(x, conv_state, weight, conv_state_indices):
        _batch, _channels = x.shape
        return kernels.conv_decode(x, conv_state, weight, None, None, conv_state_indices, None, -1)

    result = attncheck.verify(conv, cases=6, properties="accuracy", **HERE)
    assert result.ok, result
    assert "more than one token" in str(result)


def test_the_verdict_names_what_a_mamba_step_never_gets():
    def step(state, x, dt, A, B, C, D, state_batch_indices, out, num_accepted_tokens=None):
        kernels.state_update(state, x, dt, A, B, C, D, 0, None, False, state_batch_indices, -1, out)

    run = {"cases": 4, "properties": "accuracy", "domain": "d<=16 dv<=16"}
    text = str(attncheck.verify(step, op="ssd", **run, **HERE))
    assert "num_accepted_tokens is never passed" in text


WHOLE_STEP = f"{STEP} D=yes z=yes dt_bias=yes dt_softplus=yes"
SHARP = "kda t=1 d=8 pool=yes transposed_state=yes beta_sigmoid=yes gate_in_kernel=yes grad=none"


@pytest.mark.parametrize(
    ("function", "case", "ignored"),
    [
        (kernels.state_update, WHOLE_STEP, {"D": 0}),
        (kernels.state_update, WHOLE_STEP, {"z": None}),
        (kernels.state_update, WHOLE_STEP, {"dt_bias": 0}),
        (kernels.state_update, WHOLE_STEP, {"dt_softplus": False}),
        (kernels.like_vllm_delta, f"{SHARP} softplus_beta=0.5", {"beta": 1.0}),
    ],
)
def test_a_step_that_ignores_a_parameter_fails(function, case, ignored):
    @functools.wraps(function)
    def wrong(**given):
        return function(**given | ignored)

    assert failure_of(wrong, case).tensor in ("o", "new_state_pool")


def test_a_hint_names_the_other_convention():
    assert "LSEs in base 2" in str(failure_of(kernels.merge_in_base_2, "lse_merge b=3 d=8"))
    transposed = f"{POOL} transposed_state=yes"
    failure = failure_of(kernels.plain_kda, transposed, fixed="transposed_state=yes")
    assert "right for transposed_state=no" in str(failure)


def test_a_gate_of_unknown_shape_needs_the_operator():
    with pytest.raises(ValueError, match="one of gated_delta_rule, kda"):
        attncheck.verify(kernels.plain_kda, **HERE)


def test_a_training_function_gets_an_optional_pool_only_on_request():
    def kda(q, k, v, g, beta, initial_state=None, output_final_state=False, state_indices=None):
        return kernels.plain_kda(q, k, v, g, beta, initial_state, state_indices)

    assert attncheck.repro(kda, POOL, **HERE).counts == {"unsupported": 1}
    assert attncheck.repro(kda, POOL, fixed="pool=yes", **HERE).ok


def test_a_case_cannot_give_two_sequences_one_slot(command):
    status, text = command(f"attncheck repro '{POOL} state_indices.stride_b=0' --kernel pool_kda")
    assert status == 2
    assert "state_indices.stride_b=0" in text


def saved_convolution(indices, accepted):
    torch.manual_seed(0)
    x, weight, pool = torch.randn(2, 3, 8), torch.randn(8, 4), torch.randn(40, 8, 6)
    saved = {"x": x, "conv_weight": weight, "state_pool": pool, "new_state_pool": pool.clone()}
    saved["o"] = kernels.conv_decode(
        x.mT.clone(), saved["new_state_pool"], weight, None, None, [31, 0], [4, 0]
    ).mT
    return saved | {
        "state_indices": torch.tensor(indices, dtype=torch.int32),
        "num_accepted_tokens": torch.tensor(accepted),
    }


def test_a_dump_has_a_pool_of_any_size(command, tmp_path):
    saved = saved_convolution([31, 0], [4, 0])
    save(saved, tmp_path / "right.npz")
    saved["new_state_pool"][0, 5, 2] += 1e-6
    save(saved, tmp_path / "wrong.npz")
    line = f"attncheck compare --case pad_slot=0 --layout btd {tmp_path}"
    status, text = command(f"{line}/right.npz --kernel conv1d")
    assert status == 0, text
    status, text = command(f"{line}/wrong.npz")
    assert status == 1
    assert "[b=0 d=5 s=2]" in text


@pytest.mark.parametrize(
    ("indices", "accepted", "case", "words"),
    [
        ([31, 40], [4, 1], "", "state_indices[1] is 40, and the pool has 40 slots"),
        ([31, 31], [4, 1], "", "state_indices[1] is 31, and sequence 0 has that slot too"),
        ([31, 0], [4, 1], "", "state_indices[1] is 0, so the case must say what marks padding"),
        ([31, -1], [4, 1], "pad_slot=0", "state_indices[1] is -1"),
        ([31, 2], [4, 5], "", "num_accepted_tokens[1] is 5, and must be from 1 to 4"),
    ],
)
def test_an_impossible_slot_is_not_the_kernels(indices, accepted, case, words, command, tmp_path):
    saved = saved_convolution(indices, accepted)
    del saved["o"], saved["new_state_pool"]
    save(saved, tmp_path / "call.npz")
    status, text = command(
        f"attncheck compare {tmp_path}/call.npz --case '{case}' --layout btd --kernel conv1d"
    )
    assert status == 2
    assert words in text


def test_a_dump_of_a_recurrence_has_one_index_for_each_sequence(command, tmp_path):
    torch.manual_seed(0)
    q, k, v, g = torch.randn(4, 3, 1, 2, 8)
    saved = {"q": q, "k": k / 4, "v": v, "g": -g.abs(), "beta": torch.rand(3, 1, 2)}
    pool, indices = torch.randn(9, 2, 8, 8), torch.tensor([8, -1, 0])
    saved["o"] = kernels.plain_kda(*saved.values(), after := pool.clone(), indices)
    saved |= {"state_pool": pool, "new_state_pool": after, "state_indices": indices}
    save(saved, tmp_path / "call.npz")
    status, text = command(
        f"attncheck compare {tmp_path}/call.npz --case 'kda pad_slot=-1' --layout bthd"
    )
    assert status == 0, text


def test_the_merge_of_two_halves_is_attention_over_all_keys(command, tmp_path):
    torch.manual_seed(0)
    scores, v = torch.randn(5, 2, 2, 6).double(), torch.randn(2, 6, 8).double()
    scores[3, 0] = -torch.inf  # [row, half, head, key]
    whole = scores.transpose(1, 2).flatten(2)
    saved = {
        "o_parts": torch.einsum("bnhk,nkd->bnhd", scores.softmax(-1).nan_to_num(), v),
        "lse_parts": scores.logsumexp(-1),
        "o": whole.softmax(-1) @ v.flatten(0, 1),
        "lse": whole.logsumexp(-1),
    }
    save({name: x.float() for name, x in saved.items()}, tmp_path / "call.npz")
    status, text = command(f"attncheck compare {tmp_path}/call.npz --layout bthd")
    assert status == 0, text
