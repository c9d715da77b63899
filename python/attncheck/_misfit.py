"""Says why a function does not fit an operator, and how to make it fit."""

from __future__ import annotations

from collections.abc import Mapping

from attncheck._binding import VARIADIC, Binding, ambiguity


def _call(binding: Binding) -> tuple[list[str], list[str]] | None:
    """A wrapper's parameters and the arguments that it passes on, if their order settles them."""
    required = binding.operator.required
    named = [p for p in binding.parameters if p.kind not in VARIADIC]
    leading = [p.name for p in named if p.kind is not p.KEYWORD_ONLY][: len(required)]
    takes_any = not binding.parameters or any(
        p.kind is p.VAR_POSITIONAL for p in binding.parameters
    )
    if len(leading) < len(required) and not takes_any:
        return None
    for tensor, name in zip(required, leading, strict=False):
        if name != binding.bound[tensor].name if tensor in binding.bound else name in binding.used:
            return None
    if not {*binding.unknown} <= {*leading} or binding.bound.keys() & required[len(leading) :]:
        return None
    taken, arguments = list(required), list(required)
    for p in named[len(leading) :]:
        if p.name in binding.constants:
            value = repr(binding.constants[p.name])
        elif p.name in binding.used:
            taken.append(value := p.name)
        elif p.kind is p.POSITIONAL_ONLY:
            value = repr(p.default)
        else:
            continue
        arguments.append(value if p.kind is p.POSITIONAL_ONLY else f"{p.name}={value}")
    return taken, arguments


def _wrapper(binding: Binding, name: str, declared: Mapping[str, str]) -> str:
    """The sentence and the code; "" where a value would have to be made up."""
    if (call := _call(binding)) is None:
        return ""
    place, _, function = name.rpartition(":")
    owner = getattr(binding.function, "__self__", None)
    holder = owner if isinstance(owner, type) else binding.function
    if not place:  # a pickle
        function = getattr(holder, "__name__", "kernel")
    if holder is owner and function.rpartition(".")[2] == holder.__name__:
        function += f".{binding.function.__name__}"  # an autograd Function's apply
    imports = "import attncheck\n"
    if place and not place.endswith(".py"):
        imports += f"from {place} import {function.partition('.')[0]}\n"
    kept = {**declared, "op": binding.operator.name}
    keywords = ", ".join(f"{key}={value!r}" for key, value in kept.items() if key != "arguments")
    taken, arguments = map(", ".join, call)
    return (
        f"If it takes {', '.join(binding.operator.required)} in that order, check this wrapper"
        f"{', pasted at the end of ' + place if place.endswith('.py') else ''}:\n\n"
        f"{imports}\n@attncheck.declare({keywords})\n"
        f"def wrapper({taken}):\n    return {function}({arguments})\n"
    )


def explain(binding: Binding, name: str, declared: Mapping[str, str]) -> str:
    """`name` is the kernel's, as the user gave it."""
    causes = []
    if binding.missing:
        causes.append(f"it names no parameter for {', '.join(binding.missing)}")
    if binding.unknown:
        causes.append(f"nothing is known to pass for {', '.join(binding.unknown)}")
    lines = [f"as {binding.operator.name}, {', and '.join(causes)}."]
    lines += [f"{x} {ambiguity(x)}." for x in binding.unknown if ambiguity(x)]
    if binding.missing:
        lines.append("For another operator, give --op.")
        lines.append(
            _wrapper(binding, name, declared)
            or f"Else check a wrapper whose parameters are {', '.join(binding.operator.required)}."
        )
    elif plain := [x for x in binding.unknown if not ambiguity(x)]:
        values = " ".join(f"{x}=VALUE" for x in plain)
        lines.append(
            f"Give constants with --declare 'arguments={values}'. "
            "What depends on the tensors needs a wrapper that makes it."
        )
    return "\n".join(lines)
