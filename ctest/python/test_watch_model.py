"""A watch on a real model, which is downloaded by name."""

import shlex

import pytest
import torch
import transformers
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

import attncheck

NAME = "distilbert/distilgpt2"
LAYERS = [f"GPT2LMHeadModel.transformer.h.{i}.attn" for i in range(6)]


@pytest.fixture(scope="module")
def loaded():
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME)
    # Every layer still gets gradients, and the step is quicker.
    return model.requires_grad_(False), model.transformer.wpe.weight.requires_grad_()


@pytest.fixture(scope="module")
def batch():
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    texts = ["A kernel that passes its own tests may still be wrong on real data.", "So watch it."]
    return tokenizer(texts, padding=True, return_tensors="pt")


def step(loaded, batch, implementation, training=False):
    model, weight = loaded
    model.train(training).set_attn_implementation(implementation)
    torch.manual_seed(0)
    # Each token is predicted by the one before it, which must be no padding.
    labels = batch.input_ids.masked_fill(batch.attention_mask.cumsum(1) < 2, -100)
    loss = model(**batch, labels=labels).loss
    return [loss, *torch.autograd.grad(loss, weight), torch.get_rng_state()]


@pytest.mark.parametrize(("implementation", "dropout"), [("sdpa", False), ("eager", True)])
def test_the_model_passes_and_keeps_its_results(loaded, batch, implementation, dropout):
    plain = step(loaded, batch, implementation, dropout)
    with attncheck.watch() as seen:
        watched = step(loaded, batch, implementation, dropout)
    assert seen.ok, str(seen)
    assert all(map(torch.equal, plain, watched))
    assert [layer.name for layer in seen.layers] == LAYERS
    assert all(layer.shares.keys() == {"o", "dq", "dk", "dv"} for layer in seen.layers)


def test_a_fault_in_one_layer_is_found_and_named(loaded, batch, tmp_path, command):
    def attention(module, query, key, value, attention_mask, scaling, **rest):
        scaling *= 1.001 if module.layer_idx == 4 else 1
        return sdpa_attention_forward(
            module, query, key, value, attention_mask, scaling=scaling, **rest
        )

    transformers.AttentionInterface.register("planted", attention)
    transformers.AttentionMaskInterface.register("planted", sdpa_mask)
    with attncheck.watch(out=tmp_path) as seen:
        step(loaded, batch, "planted")
    assert seen.verdict == "fail"
    assert [layer.name for layer in seen.layers if layer.failed] == [LAYERS[4]]
    (bad,) = seen.bad_calls
    assert (bad.layer, bad.kernel, bad.cause) == (LAYERS[4], "transformers:planted", "kernel")
    status, text = command(f"attncheck compare {shlex.quote(str(bad.dump))}")
    assert status == 1 and "out of bound" in text, text


def test_generation_is_checked_and_gives_the_models_shapes(loaded, batch, tmp_path):
    model = loaded[0].eval()
    model.set_attn_implementation("sdpa")
    with attncheck.watch() as seen, torch.inference_mode():
        model.generate(**batch, max_new_tokens=3, do_sample=False, pad_token_id=0)
    assert seen.ok, str(seen)
    assert [(layer.checked, layer.calls) for layer in seen.layers] == [(3, 3)] * 6
    seen.save_workloads(tmp_path / "shapes.txt")
    (line,) = (tmp_path / "shapes.txt").read_text().splitlines()[1:]
    tokens = batch.input_ids.shape[1]
    assert line.startswith(
        f"softmax_attention b=2 hq=12 hkv=12 tq={tokens} tk={tokens + 2} d=64 dv=64 dtype=fp32 "
        "causal=bottom_right  #"
    )
