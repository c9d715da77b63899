"""Matches a function's parameters with an operator's tensors and options, by their names."""

from __future__ import annotations

import inspect
import json
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from attncheck._declare import UsageError
from attncheck._operator import Operator

# The libraries' names for tensors and options. `compare` is built with the same file.
_SPELLINGS = json.loads(Path(__file__).with_name("spellings.json").read_bytes())
# In lower case, and the likeliest first. A parameter that two names list serves both.
_ALIASES: dict[str, list[str]] = _SPELLINGS["aliases"]
# Parameters that take several values at once.
TUPLES: dict[str, list[str]] = _SPELLINGS["tuples"]
# What True means for a parameter of this name. For any other, it is the option's second choice.
_TRUE_MEANS: dict[str, str] = _SPELLINGS["true_means"]
# FLA's gk has a gate for each key channel, which the g of the other operators has not.
_ONLY_IN = {"gk": ("gla", "kda")}
_MAMBA_OPERATORS = ("ssd", "selective_scan")
# In those operators, any of these parameters shows that a function follows Mamba and not FLA.
_MAMBA_NAMES = (
    "seq_idx",
    "initial_states",
    "return_final_states",
    "return_varlen_states",
    "return_last_state",
)
# Options that bring tensors, and that a function may want to be told all the same.
_BESIDE_TENSORS = ("page", "gate_in_kernel")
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


def _offered(operator: Operator) -> list[str]:
    """All that a function can be given."""
    names = list(operator.inputs)
    for name, option in operator.options.items():
        # An option that brings a tensor shows in that tensor.
        shown = operator.inputs_of(name) and name not in _BESIDE_TENSORS
        if not option["of_inputs"] and not shown and name not in names:
            names.append(name)
    names += [f"max_seqlen{suffix}" for suffix in operator.ragged]
    names += ["seq_idx"] if operator.name in _MAMBA_OPERATORS else []
    return names + (["seed", "rng"] if operator.random else [])


class Binding:
    """Which of a function's parameters gets what, and the call."""

    def __init__(self, function: Callable[..., Any], operator: Operator) -> None:
        self.operator = operator
        self._function = function
        self._parameters = _parameters(function)
        named = {p.name.lower(): p for p in self._parameters if p.kind not in _VARIADIC}
        # A number as the default of a tuple's parameter shows that it means something else.
        tuples = [x for x in TUPLES if x in named and not isinstance(named[x].default, int)]
        self.bound: dict[str, inspect.Parameter] = {}
        for name in _offered(operator):
            spellings = [name.lower(), *_ALIASES.get(name, ())]
            spellings += [x for x in tuples if name in TUPLES[x]]
            spellings = [x for x in spellings if operator.name in _ONLY_IN.get(x, [operator.name])]
            if found := [named[x] for x in spellings if x in named]:
                self.bound[name] = found[0]
        self.like_mamba = operator.name in _MAMBA_OPERATORS and any(
            x in named for x in _MAMBA_NAMES
        )
        # Mamba starts a new sequence where seq_idx changes. Its cu_seqlens alone starts none.
        if self.like_mamba and "seq_idx" not in self.bound:
            self.bound.pop("cu_seqlens", None)
        self.used = {parameter.name for parameter in self.bound.values()}
        self._missing = [name for name in operator.required if name not in self.bound]
        self._unknown = [
            p.name for p in named.values() if p.name not in self.used and p.default is p.empty
        ]
        self.fits = not self._missing and not self._unknown
        # These keep their defaults in every call.
        self.never_passed = [p.name for p in named.values() if p.name not in self.used]

    def require_fit(self) -> None:
        if self.fits:
            return
        cause = (
            f"nothing is known to pass for {', '.join(self._unknown)}"
            if self._unknown
            else f"it names no parameter for {', '.join(self._missing)}"
        )
        raise UsageError(
            f"as {self.operator.name}, {cause}. Declare another op, or check a wrapper such as "
            f"this one:\n\n{self._wrapper()}"
        )

    def _wrapper(self) -> str:
        name = getattr(self._function, "__name__", "kernel")
        owner = getattr(self._function, "__self__", None)
        if isinstance(owner, type):
            name = f"{owner.__name__}.{name}"
        required = self.operator.required
        known = {p.name: x if x in required else p.name for x, p in self.bound.items()}
        spare = list(self._missing)
        arguments = []
        for p in self._parameters:
            needed = p.default is p.empty or p.kind is p.POSITIONAL_ONLY
            if p.kind in _VARIADIC or not (needed or p.name in known):
                continue
            value = known.get(p.name) or (spare.pop(0) if spare else "...")
            arguments.append(value if p.kind is p.POSITIONAL_ONLY else f"{p.name}={value}")
        taken = dict.fromkeys([*required, *known.values()])
        call = f"{name}({', '.join(spare + arguments)})"
        return f"def wrapper({', '.join(taken)}):\n    return {call}\n"

    def spelling(self, name: str) -> str:
        """The parameter that gets a tensor or an option, in lower case; "" if there is none."""
        return self.bound[name].name.lower() if name in self.bound else ""

    def has_jax_window(self) -> bool:
        """JAX counts a window from the top left, and takes -1 literally, not as an open side."""
        if self.spelling("window_left") != "local_window_size":
            return False
        return self.bound["window_left"].default not in ((-1, -1), (None, None))

    def true_means(self, option: str) -> str:
        """What True means for an option that is no number, to judge by its parameter's name."""
        choices: list[str] = self.operator.options[option]["choices"]
        meaning = _TRUE_MEANS.get(self.spelling(option))
        return meaning if meaning and meaning in choices else choices[1]

    def call(self, arguments: Mapping[str, object]) -> Any:
        """Calls the function with a value for each parameter in `used`."""
        given = dict(arguments)
        positional: list[object] = []
        for p in self._parameters:
            # Decorators such as jax.custom_vjp expect tensors by position.
            leading = p.name in given and len(positional) < len(self.operator.required)
            if p.kind is p.POSITIONAL_ONLY or (p.kind is p.POSITIONAL_OR_KEYWORD and leading):
                positional.append(given.pop(p.name, p.default))
            else:
                break
        return self._function(*positional, **given)


def infer_binding(function: Callable[..., Any], operators: Iterable[Operator]) -> Binding:
    """For the first operator, unless the parameters name another's tensors and single that out."""
    usual, *others = (Binding(function, operator) for operator in operators)

    def names_more(binding: Binding) -> bool:
        tensors = {binding.bound[x].name for x in binding.operator.inputs if x in binding.bound}
        return not usual.fits or (binding.used > usual.used and not tensors <= usual.used)

    fitting = [x for x in others if x.fits and names_more(x)]
    best = [x for x in fitting if not any(other.used > x.used for other in fitting)]
    if len(best) > 1:
        names = ", ".join(x.operator.name for x in best)
        raise UsageError(f"its parameters fit several operators: give op, one of {names}")
    return best[0] if best else usual
