"""Formulas with every kind of parameter, kernels for them, and faults in both."""

import torch

import attncheck


@attncheck.formula(
    q="b h tq d",
    k="b h tk d",
    v="b h tk d",
    mask="b h tq tk: mask",
    gain="h: positive fp32",
    returns={"o": "b h tq d", "total": "b h tq: fp32"},
    activation=["sigmoid", "tanh"],
    shift=[2, 0, 5],
    where="b<=8 h<=16 tq<=300 tk<=300 d<=64",
)
def gated_scores(q, k, v, gain, mask=None, causal=False, activation="sigmoid", shift=2):
    weights = getattr(torch, activation)(q @ k.mT / 8 - shift) * gain[:, None, None]
    weights = weights if mask is None else weights * mask
    weights = weights.tril() if causal else weights
    return weights @ v, weights.sum(-1)


def right(q, k, v, gain, mask=None, causal=False, activation=None, shift=None):
    o, total = gated_scores(q.float(), k.float(), v.float(), gain, mask, causal, activation, shift)
    return o.to(q.dtype), total


@attncheck.declare(profile="default")
def ignores_activation(q, k, v, gain, mask=None, causal=False, activation=None, shift=None):
    return right(q, k, v, gain, mask, causal, "sigmoid", shift)


@attncheck.formula(
    v="b t h d", slot="b t: index tn", cache="b tn h d", returns="b t h d", updates="cache"
)
def read_and_halve(v, slot, cache):
    o = v + cache[torch.arange(len(v))[:, None], slot]
    cache *= 0.5
    return o


def keeps_cache(v, slot, cache):
    return (v.float() + cache[torch.arange(len(v))[:, None], slot.long()].float()).to(v.dtype)


def halves_cache(v, slot, cache):
    o = keeps_cache(v, slot, cache)
    cache *= 0.5
    return o


@attncheck.formula(v="b t h d", returns="b t h d")
def fails_when_long(v):
    assert v.shape[1] < 40, "too long"
    return v


def identity(v):
    return v.clone()


def causal_attention(q, k, v):
    heads_first = (x.float().transpose(1, 2) for x in (q, k, v))
    o = torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=True)
    return o.transpose(1, 2).to(q.dtype)


@attncheck.formula(v="b t h d", returns="b t h d", where="b<=2 h<=2 t<=8 d<=16")
def negated(v, negate=True):
    return -v if negate else v


def negates_if_told(v, negate=False):
    return -v if negate is True else v.clone()
