"""Sorts PyTorch's operations by the rule that bounds their error, and rewrites composite ones."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import decomposition_table

from attncheck._formula.arithmetic import Tensor

# Each result is one of their operands' elements, a constant, or a sum of a few elements.
_MOVES = """
    clone copy cat stack index index_select gather take embedding tril triu flip roll repeat
    repeat_interleave constant_pad_nd diag_embed fill zero masked_select masked_scatter index_copy
    index_fill select_scatter slice_scatter diagonal_scatter as_strided_scatter select_backward
    slice_backward diagonal_backward masked_scatter_backward _unsafe_index
    replication_pad1d replication_pad2d replication_pad3d reflection_pad1d reflection_pad2d
    reflection_pad3d
"""
_GATHERS = """
    index_put _index_put_impl _unsafe_index_put index_add scatter scatter_add unfold_backward
    embedding_dense_backward replication_pad1d_backward replication_pad2d_backward
    replication_pad3d_backward reflection_pad1d_backward reflection_pad2d_backward
    reflection_pad3d_backward
"""
# They read no tensor's values.
_FACTORIES = """
    zeros ones full arange linspace eye scalar_tensor empty empty_strided zeros_like ones_like
    full_like empty_like new_zeros new_ones new_full new_empty new_empty_strided
"""
_RULES = {
    "move": _MOVES,
    "gather": _GATHERS,
    "factory": _FACTORIES,
    "select": "where masked_fill",
    "cast": "_to_copy",
    "negate": "neg",
    "add": "add sub",
    "multiply": "mul",
    "divide": "div",
    "matmul": "mm bmm mv dot",
    "sum": "sum",
    "cumsum": "cumsum",
    "extreme": "amax amin max min cummax cummin logsumexp logcumsumexp",
    "softmax": "_softmax _safe_softmax",
    "item": "_local_scalar_dense",
    "pointwise": "log_sigmoid_forward log_sigmoid_backward gelu gelu_backward softplus_backward "
    "elu_backward leaky_relu_backward hardtanh_backward mish_backward floor_divide hardswish "
    "hardswish_backward hardsigmoid_backward softshrink_backward hardshrink_backward _prelu_kernel",
}
_RULE_OF = {name: rule for rule, names in _RULES.items() for name in names.split()}


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# A kernel cannot move a product across these, so it must form their operand as the formula does.
NONLINEAR = _names(
    "exp exp2 expm1 sigmoid tanh relu softplus log_sigmoid_forward silu gelu elu erf _softmax "
    "_safe_softmax logsumexp"
)
# Kernels compute them from exp and log, with a cancellation that leaves an absolute error.
CANCELLING = _names(
    "expm1 log log2 log1p tanh softplus log_sigmoid_forward elu erf sin cos logaddexp"
)
# They multiply their first operand with such a function.
CANCELLING_FACTORS = _names(
    "gelu gelu_backward silu_backward mish_backward elu_backward log_sigmoid_backward "
    "softplus_backward hardswish hardswish_backward"
)
# For each function that has a pole at 0, which of its operands.
POLES = {"reciprocal": 0, "rsqrt": 0, "log": 0, "log2": 0, "log10": 0, "div": 1}


def _mean(x: Tensor, dim: Any = None, keepdim: bool = False, **_: object) -> Tensor:
    total = x.sum(dim, keepdim)
    return total * (total.numel() / x.numel())


def _variance(
    x: Tensor, dim: Any = None, *, correction: float | None = None, keepdim: bool = False
) -> Tensor:
    total = (x - x.mean(dim, keepdim=True)).square().sum(dim, keepdim)
    return total / (x.numel() / total.numel() - (1 if correction is None else correction))


def _norm(
    x: Tensor, order: float = 2, dim: Any = None, keepdim: bool = False, **_: object
) -> Tensor:
    if math.isinf(order):
        return (torch.amax if order > 0 else torch.amin)(x.abs(), dim or (), keepdim)
    if order == 0:
        return x.ne(0).double().sum(dim, keepdim)
    return x.abs().pow(order).sum(dim, keepdim).pow(1 / order)


def _variance_and_mean(x: Tensor, dim: Any = None, **keywords: Any) -> tuple[Tensor, Tensor]:
    return _variance(x, dim, **keywords), _mean(x, dim, **keywords)


def _normalised(x: Tensor, axes: list[int], eps: float) -> tuple[Tensor, Tensor, Tensor]:
    variance, mean = _variance_and_mean(x, axes, correction=0, keepdim=True)
    factor = (variance + eps).rsqrt()
    return (x - mean) * factor, mean, factor


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None, shape: Any) -> Tensor:
    x = x if weight is None else x * weight.reshape(shape)
    return x if bias is None else x + bias.reshape(shape)


def _layer_norm(x: Tensor, shape: list[int], weight: Tensor, bias: Tensor, eps: float) -> Any:
    y, mean, factor = _normalised(x, list(range(-len(shape), 0)), eps)
    return _affine(y, weight, bias, shape), mean, factor


def _group_norm(x: Tensor, weight: Tensor, bias: Tensor, *rest: Any) -> Any:
    *_, groups, eps = rest
    y, mean, factor = _normalised(x.reshape(len(x), groups, -1), [-1], eps)
    shape = [-1] + [1] * (x.dim() - 2)
    return _affine(y.reshape(x.shape), weight, bias, shape), mean[..., 0], factor[..., 0]


def _add_product(c: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    multiply = torch.ops.aten.bmm if a.dim() == 3 else torch.ops.aten.mm
    product = multiply(a, b) * alpha
    return product + c * beta if beta else product


# These are bounded as the operations that they are made of.
_COMPOSITES: dict[str, Callable[..., Any]] = {
    "mean": _mean,
    "var": _variance,
    "var_mean": _variance_and_mean,
    "std": lambda *args, **keywords: _variance(*args, **keywords).sqrt(),
    "native_layer_norm": _layer_norm,
    "native_group_norm": _group_norm,
    "glu": lambda x, dim=-1: x.chunk(2, dim)[0] * x.chunk(2, dim)[1].sigmoid(),
    **{
        name: decomposition_table[getattr(torch.ops.aten, name).default]
        for name in (
            "native_layer_norm_backward",
            "native_group_norm_backward",
            "glu_backward",
            "_prelu_kernel_backward",
        )
    },
    "linalg_vector_norm": _norm,
    "addmm": _add_product,
    "baddbmm": _add_product,
    "addcmul": lambda c, a, b, value=1: c + a * b * value,
    "_log_softmax": lambda x, dim, _: x - x.logsumexp(dim, True),
    "_softmax_backward_data": lambda dp, p, dim, _: p * (dp - (dp * p).sum(dim, True)),
    "_log_softmax_backward_data": lambda dy, y, dim, _: dy - y.exp() * dy.sum(dim, True),
}


def name_of(operation: Any) -> str:
    return str(operation.overloadpacket.__name__)


def composite(operation: Any) -> Callable[..., Tensor]:
    return _COMPOSITES[name_of(operation)]


def out_of_place(operation: Any) -> Any:
    """The operation that returns what this one writes into its first operand; None if none does."""
    name = name_of(operation)
    packet = getattr(torch.ops.aten, name[:-1], None) if name.endswith("_") else None
    return getattr(packet, operation._overloadname, None)


@functools.cache
def rule_of(operation: Any) -> str:
    """The name of the rule in tracing.py, which for most is `unknown`."""
    name, overload, tags = name_of(operation), operation._overloadname, operation.tags
    if torch.Tag.nondeterministic_seeded in tags:
        return "random"
    if operation.namespace != "aten" or (name, overload) == ("view", "dtype"):
        return "unknown"
    if operation.is_view or torch.Tag.inplace_view in tags or name == "_unsafe_view":
        return "view"
    if operation._schema.is_mutable:
        return "in_place" if out_of_place(operation) else "unknown"
    if name in _COMPOSITES:
        return "composite"
    if "reduce" in overload:  # a scatter that multiplies
        return "unknown"
    if overload.endswith("_mode") or overload == "other":  # a division that rounds; max of two
        return "pointwise"
    return _RULE_OF.get(name, "pointwise" if torch.Tag.pointwise in tags else "unknown")
