"""Matches a function's parameters with an operator's tensors and options."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

from attncheck._declare import Unsupported, UsageError, unknown_name

_ALIASES = {
    "q": ("query", "queries", "query_states", "xq"),
    "k": ("key", "keys", "key_states", "xk"),
    "v": ("value", "values", "value_states", "xv"),
    "causal": ("is_causal",),
    "scale": ("softmax_scale", "sm_scale", "scaling"),
}
# What True means for a parameter of this name. For any other, it is the option's second choice.
_TRUE_MEANS = {"is_causal": "top_left"}
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


def implementation(function: Any) -> Any:
    """The code behind a decorator, a torch.nn.Module, or an autograd Function's `apply`."""
    function = inspect.unwrap(function)
    if getattr(function, "__name__", "") == "apply":
        return getattr(getattr(function, "__self__", None), "forward", function)
    return getattr(function, "forward", function)


def _parameters(function: Any) -> list[inspect.Parameter]:
    inner = implementation(function)
    try:
        parameters = list(inspect.signature(inner).parameters.values())
    except (TypeError, ValueError):
        return []
    owner = getattr(inspect.unwrap(function), "__self__", None)
    if inner is not getattr(owner, "forward", None) or not isinstance(owner, type):
        return parameters
    # `apply` takes no keywords, and supplies `ctx` unless the class has a setup_context.
    if sum("setup_context" in vars(base) for base in owner.__mro__) < 2:
        parameters = parameters[1:]
    return [p if p.kind in _VARIADIC else p.replace(kind=p.POSITIONAL_ONLY) for p in parameters]


def _is_same(text: str, other: str) -> bool:
    try:
        return float(text) == float(other)
    except ValueError:
        return text == other


class Binding:
    """Calls a function with a case's tensors and options. Raises UsageError where it cannot."""

    def __init__(
        self, function: Callable[..., Any], operator: Mapping[str, Any], declared: Mapping[str, str]
    ) -> None:
        self._function = function
        self._inputs: list[str] = operator["inputs"]
        self._options = {option["name"]: option for option in operator["options"]}
        self._declared = declared
        self._parameters = _parameters(function)
        self._bound: dict[str, inspect.Parameter] = {}
        for name in [*self._inputs, *self._options]:
            for parameter in self._parameters:
                if parameter.name.lower() in (name, *_ALIASES.get(name, ())):
                    self._bound.setdefault(name, parameter)
        self._require_all_bound()
        self.options = [name for name in self._options if name in self._bound]
        # For each option that is not free, the values that it can have.
        self.allowed = self._allowed_values()

    def _require_all_bound(self) -> None:
        unbound = [
            p.name
            for p in self._parameters
            if p not in self._bound.values() and p.default is p.empty and p.kind not in _VARIADIC
        ]
        missing = [name for name in self._inputs if name not in self._bound]
        if not unbound and not missing:
            return
        cause = (
            f"nothing is known to pass for {', '.join(unbound)}"
            if unbound
            else f"it names no parameter for {', '.join(missing)}"
        )
        raise UsageError(f"{cause}. Check a wrapper such as this one:\n\n{self._wrapper(missing)}")

    def _wrapper(self, missing: list[str]) -> str:
        name = getattr(self._function, "__name__", "kernel")
        owner = getattr(self._function, "__self__", None)
        if isinstance(owner, type):
            name = f"{owner.__name__}.{name}"
        known = {parameter.name: role for role, parameter in self._bound.items()}
        spare = list(missing)
        arguments = []
        for p in self._parameters:
            needed = p.default is p.empty or p.kind is p.POSITIONAL_ONLY
            if p.kind in _VARIADIC or not (needed or p.name in known):
                continue
            value = known.get(p.name) or (spare.pop(0) if spare else "...")
            arguments.append(value if p.kind is p.POSITIONAL_ONLY else f"{p.name}={value}")
        taken = self._inputs + [option for option in self._options if option in self._bound]
        call = f"{name}({', '.join(spare + arguments)})"
        return f"def wrapper({', '.join(taken)}):\n    return {call}\n"

    def _true_value(self, name: str) -> str:
        """What True means for an option that is no number."""
        choices: list[str] = self._options[name]["choices"]
        spelling = self._bound[name].name.lower() if name in self._bound else name
        meaning = self._declared.get(name, _TRUE_MEANS.get(spelling, choices[1]))
        if meaning not in [*choices[1:], "by_name"]:
            raise unknown_name(f"value of {name}", meaning, [*choices[1:], "by_name"])
        return meaning

    def _allowed_values(self) -> dict[str, list[str]]:
        allowed = {}
        for name, option in self._options.items():
            if name not in self._bound:
                allowed[name] = [self._unsaid(name)]
            elif not option["numeric"] and self._true_value(name) != "by_name":
                allowed[name] = [option["choices"][0], self._true_value(name)]
        for word in re.findall(r"[^\s,]+", self._declared.get("fixed", "")):
            name, _, value = word.partition("=")
            if name not in self._options:
                raise unknown_name("option in fixed", name, self._options)
            option = self._options[name]
            if not option["numeric"] and value in ("True", "False"):
                value = self._true_value(name) if value == "True" else option["choices"][0]
            allowed[name] = [value]
        return allowed

    def _unsaid(self, name: str) -> str:
        """The value of an option for which the function is given nothing, or None."""
        return self._declared.get(f"default_{name}", self._options[name]["choices"][0])

    def _argument(self, name: str, text: str, number: float) -> object:
        if self._options[name]["numeric"]:
            # Only None reaches the code that works out the function's own default.
            unsaid = self._bound[name].default is None and _is_same(text, self._unsaid(name))
            return None if unsaid else float(number)
        if self._true_value(name) == "by_name":
            return text
        return bool(text != self._options[name]["choices"][0])

    def arguments(self, options: Mapping[str, Mapping[str, Any]]) -> dict[str, object]:
        """A case's options as the function takes them. Raises Unsupported."""
        for name, values in self.allowed.items():
            text = options[name]["text"]
            if not any(_is_same(text, value) for value in values):
                raise Unsupported(f"it takes {name}={','.join(values)} only, not {text}")
        return {name: self._argument(name, **options[name]) for name in self.options}

    def call(self, values: Mapping[str, object]) -> Any:
        """Calls the function with its inputs and the result of `arguments`."""
        given = {parameter.name: values[name] for name, parameter in self._bound.items()}
        positional: list[object] = []
        for p in self._parameters:
            # Decorators such as jax.custom_vjp expect tensors by position.
            leading = p.name in given and len(positional) < len(self._inputs)
            if p.kind is p.POSITIONAL_ONLY or (p.kind is p.POSITIONAL_OR_KEYWORD and leading):
                positional.append(given.pop(p.name, p.default))
            else:
                break
        return self._function(*positional, **given)
