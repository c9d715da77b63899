"""Reads the calls of a function by its parameters' names, which `verify` would have filled."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterator
from typing import Any

import torch

from attncheck._binding import TUPLES, Binding
from attncheck._declare import UsageError
from attncheck._watch.call import Arguments, Call, Form, Shaped, Unreadable, flattened
from attncheck.tensors import option_word

# What a function is told besides, and the tensors say too.
_REDUNDANT = ("size:", "max_seqlen", "seed", "rng")
_STACK_AXIS = -3  # before the heads, as in FlashAttention


def _order(text: str) -> str:
    order = text if "b" in text else "b" + text
    if sorted(order) != sorted("bthd"):
        raise UsageError(f"layout={text}: a watch takes an order of b, t, h and d, as bhtd or thd")
    return order


def _is_default(value: object, parameter: inspect.Parameter) -> bool:
    plain = (bool, int, float, str, tuple)
    if isinstance(value, plain) and not any(map(torch.is_tensor, flattened(value))):
        return bool(value == parameter.default)
    return value is None or value is parameter.default


def _require_additive(mask: Any) -> None:
    if mask.any() and ((mask == 0) | (mask == 1)).all():
        raise Unreadable("its mask is of float zeros and ones, which a bias may be too: pass bools")


class FunctionReader:
    """Raises UsageError for a function whose parameters fit no operator."""

    def __init__(self, binding: Binding, kernel: str) -> None:
        assert isinstance(binding.operator, Shaped)
        if binding.missing:
            raise UsageError(
                f"{kernel} has no parameter for {', '.join(binding.missing)} of "
                f"{binding.operator.name}: name them so, or give op"
            )
        self._binding, self._operator, self._kernel = binding, binding.operator, kernel
        self._declared = declared = binding.declared
        self._layout = _order(declared.get("layout") or "bthd")
        self._orders = {"o": _order(x)} if (x := declared.get("output_layout")) else {}
        if declared.get("lse", "False") != "False" and declared.get("lse_base", "e") == "e":
            self._orders["lse"] = declared["lse"]
        self._signature = inspect.Signature(binding.parameters)

    def __call__(self, arguments: Arguments) -> Call:
        bound = self._signature.bind(*arguments[0], **arguments[1])
        bound.apply_defaults()
        given, operator = bound.arguments, self._operator
        values = {name: self._value(name, given) for name in self._binding.bound}
        inputs = {x: values[x] for x in operator.inputs if values.get(x) is not None}
        if not all(map(torch.is_tensor, inputs.values())):
            raise Unreadable("its inputs are not PyTorch tensors")
        if "page_indices" in inputs:
            raise Unreadable("a watch cannot cut a CSR page table")
        if "mask" in inputs and inputs["mask"] is inputs.get("bias"):
            del inputs["bias" if values["mask"].dtype == torch.bool else "mask"]
        if "mask" in inputs and inputs["mask"].is_floating_point():
            _require_additive(inputs["mask"])
        profile = self._declared.get("profile", "default")
        form = Form(operator, self._kernel, profile, [*self._options(values)], self._layout)
        form.orders, form.unread = self._orders, [*self._unread(given)]
        for at, name in enumerate(self._binding.stacked):
            form.views[name] = functools.partial(torch.select, dim=_STACK_AXIS, index=at)
        if "dt_bias" in inputs and operator.letters["dt_bias"] == "hd":  # FLA's has one axis
            width = inputs["q"].shape[-1]
            form.views["dt_bias"] = lambda x: x.reshape(-1, width)

        def outputs(result: Any) -> dict[str, Any]:
            results = [*flattened(result)]
            if not (results and torch.is_tensor(results[0])):
                results[:1] = [values.get(operator.outputs[0])]
            names = [*operator.outputs, *self._orders.keys() & {"lse"}]
            return {name: x for name, x in zip(names, results, strict=False) if x is not None}

        return Call(form, inputs, outputs)

    def _value(self, name: str, given: dict[str, Any]) -> Any:
        value = given[self._binding.bound[name].name]
        members = TUPLES.get(self._binding.spelling(name), [])
        is_member = name in members and name in self._operator.inputs and value is not None
        return value[members.index(name)] if is_member else value

    def _options(self, values: dict[str, Any]) -> Iterator[str]:
        """In the function's own spellings, which the executable knows."""
        binding = self._binding
        words = {}
        for name in self._operator.options:
            value, spelling = values.get(name), binding.spelling(name)
            if value is None or name in self._operator.inputs or name in ("page", "splits"):
                continue
            if torch.is_tensor(value) and value.numel() > 2:
                raise Unreadable(f"{spelling} is a tensor, and not one number")
            if name == "window_left" and (own := binding.window_own_keys) is not None:
                spelling, value = name, value - own if value > 0 else -1
            elif name == "causal" and not isinstance(value, str) and value:
                spelling, value = name, self._declared.get(name, binding.true_means(name))
            elif spelling not in TUPLES:
                spelling = name
            words[spelling] = option_word(spelling, value)
        if "scale" not in words and "default_scale" in self._declared:
            words["scale"] = f"scale={self._declared['default_scale']}"
        if binding.like_mamba and "transposed_state" in self._operator.options:
            words.setdefault("transposed_state", "transposed_state=yes")
        for word in self._declared.get("fixed", "").replace(",", " ").split():
            name, _, text = word.partition("=")
            # A function may be fixed to ignore a parameter, but what it is given says more.
            if name != "varlen" and not self._operator.inputs_of(name) and name != "splits":
                meaning = self._declared.get(name, text) if text == "True" else text
                words.setdefault(name, f"{name}={meaning}")
        yield from words.values()

    def _unread(self, given: dict[str, Any]) -> Iterator[str]:
        operator = self._operator
        known = (*operator.inputs, *operator.outputs, *operator.options)
        read = {
            parameter.name
            for name, parameter in self._binding.bound.items()
            if name in known or name.startswith(_REDUNDANT)
        }
        for name, parameter in self._signature.parameters.items():
            value = given[name]
            if parameter.kind is parameter.VAR_KEYWORD:
                yield from (key for key, item in value.items() if item is not None)
            elif parameter.kind is parameter.VAR_POSITIONAL:
                yield from [name] * bool(value)
            elif name not in read and name != "self" and not _is_default(value, parameter):
                yield name
