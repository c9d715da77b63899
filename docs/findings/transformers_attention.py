"""Shows the faults of transformers in docs/findings.md. It needs no attncheck, and no GPU."""

import torch
from transformers import Gemma2Config, Gemma2Model, LlamaConfig, LlamaModel

torch.manual_seed(0)
torch.set_grad_enabled(False)
TOKENS = torch.arange(16)[None]
SIZES = {
    "vocab_size": 16,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "initializer_range": 1.0,  # so that the scores reach the cap
}
CAUSAL = torch.full((1, 1, 16, 16), -1e30).triu(1)


def distance_from_eager(model, implementation, mask):
    outputs = []
    for name in ("eager", implementation):
        model.set_attn_implementation(name)
        outputs.append(model(TOKENS, attention_mask=mask, use_cache=False).last_hidden_state)
    return f"{(outputs[0] - outputs[1]).abs().max():.3g}"


def paged_eager_softcap():
    """Continuous batching replaces "eager" by "paged|eager"."""
    for cap in (None, 50.0):
        model = Gemma2Model(Gemma2Config(**SIZES, attn_logit_softcapping=cap)).eval()
        distance = distance_from_eager(model, "paged|eager", CAUSAL)
        print(f"paged|eager with a softcap of {cap} differs from eager by {distance}")


def flex_mask_per_head():
    model = LlamaModel(LlamaConfig(**SIZES)).eval()
    for name, second in (("the same mask", CAUSAL), ("another mask", CAUSAL.mT)):
        with torch.compiler.set_stance("force_eager"):  # only to save the compilation
            distance = distance_from_eager(model, "flex_attention", torch.cat([CAUSAL, second], 1))
        print(f"flex_attention with {name} for the second head differs from eager by {distance}")


paged_eager_softcap()
flex_mask_per_head()
