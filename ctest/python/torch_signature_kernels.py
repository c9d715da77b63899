"""PyTorch functions with packed tensors, with a buffer, and with transformers' interface."""

import torch


def attend(q, k, v, mask=0, scale=None):
    """Of [b, h, t, d] tensors, in fp64."""
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    return ((q.double() @ k.double().mT * scale + mask).softmax(-1) @ v.double()).to(q.dtype)


def fused_projection(qkv, num_heads):
    b, t, _ = qkv.shape
    o = attend(*qkv.view(b, t, 3, num_heads, -1).permute(2, 0, 3, 1, 4))
    return o.transpose(1, 2).reshape(b, t, -1)


def into(q, k, v, out):
    out.copy_(attend(q, k, v))


def scales_k(q, k, v):
    o = attend(q, k, v)
    k[-1, -1, -1, -1] *= 2
    return o


def for_transformers(module, query, key, value, attention_mask, scaling, dropout=0.0, **kwargs):
    key, value = (x.repeat_interleave(module.num_key_value_groups, 1) for x in (key, value))
    if attention_mask is None:
        tq, tk = query.shape[2], key.shape[2]
        hidden = torch.full((tq, tk), -torch.inf).triu(tk - tq + 1)
        attention_mask = hidden if getattr(module, "is_causal", True) else 0
    else:
        assert attention_mask.shape[:2] == (len(query), 1)
    return attend(query, key, value, attention_mask, scaling).transpose(1, 2), None


def reads_more(module, query, key, value, attention_mask):
    return module.rotary(query)
