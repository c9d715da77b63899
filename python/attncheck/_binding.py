"""Matches a function's parameters with an operator's tensors and options, by their names."""

from __future__ import annotations

import ast
import inspect
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from attncheck import _libraries
from attncheck._declare import UsageError, unknown_name
from attncheck._operator import Operator
from attncheck._serving import Serving
from attncheck._transfer.bytecode import names_in

# The libraries' names for tensors and options. `compare` is built with the same file.
_SPELLINGS = json.loads(Path(__file__).with_name("spellings.json").read_bytes())
# In lower case, and the likeliest first. A parameter that two names list serves both.
_ALIASES: dict[str, list[str]] = _SPELLINGS["aliases"]
# Parameters that take several values at once.
TUPLES: dict[str, list[str]] = _SPELLINGS["tuples"]
# What True means for a parameter of this name. For any other, it is the option's second choice.
_TRUE_MEANS: dict[str, str] = _SPELLINGS["true_means"]
# Names that only functions have. In a saved file they would be other tensors, or none.
_IN_FUNCTIONS: dict[str, list[str]] = _SPELLINGS["in_functions"]
# For a dimension, or a quotient of two, the parameters that are told its size.
SIZES: dict[str, list[str]] = {f"size:{x}": names for x, names in _SPELLINGS["sizes"].items()}
# With a default, a length or a batch size is more likely a setting of the function's own.
_ONLY_IF_REQUIRED = ("size:b", "size:t", "size:tq", "size:tk")
_STACKS = {"qkv": ["q", "k", "v"], "kv": ["k", "v"]}
_WIDTHS = ("sliding_window", "sliding_window_size", "window", "window_size")
_PAGE_TABLES = ("block_table", *_ALIASES["block_table"])
# These have their meaning only beside one of the other parameters.
_ONLY_BESIDE = {
    "seq_lens": _PAGE_TABLES,
    "context_lens": _PAGE_TABLES,
    "max_seq_len": _PAGE_TABLES,
    "b_seq_len": ("b_start_loc",),
    "b_start_loc": ("b_seq_len",),
    "kv_indptr": ("qo_indptr", "page_indices", "indices", *_ALIASES["page_indices"]),
    "q_descale": ("k_descale",),
    "block_size": ("block_indices",),
    "block_counts": ("block_indices",),
    "kv_quant_mode": ("k_descale",),
}
_AMBIGUOUS = {
    **dict.fromkeys(
        _WIDTHS,
        "is a width that counts the query's own position in transformers and vLLM, and does not in "
        "SGLang: declare window_includes_query=True or False",
    ),
    "attention_mask": "is a [b, t] padding mask in some libraries, and a boolean or an additive "
    "[b, h, tq, tk] one in others: check a wrapper that takes mask or bias",
    "kv_indices": "lists tokens in SGLang and pages in FlashInfer, and needs a kv_indptr beside it",
}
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
_BESIDE_TENSORS = ("page", "gate_in_kernel", "topk", "rotary_dim")
VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


class BadResult(Exception):
    """The function returned, but not what the operator gives."""


def fixed_options(declared: Mapping[str, str]) -> dict[str, str]:
    return dict(re.findall(r"(\w+)=([^\s,]+)", declared.get("fixed", "")))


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
    return [p if p.kind in VARIADIC else p.replace(kind=p.POSITIONAL_ONLY) for p in parameters]


def _offered(operator: Operator) -> list[str]:
    """All that a function can be given."""
    names = [*operator.inputs, operator.outputs[0]]
    for name, option in operator.options.items():
        # An option that brings a tensor shows in that tensor.
        shown = operator.inputs_of(name) and name not in _BESIDE_TENSORS
        if not option["of_inputs"] and not shown and name not in names:
            names.append(name)
    names += [f"max_seqlen{suffix}" for suffix in operator.ragged]
    names += [x for x in SIZES if {*x.removeprefix("size:").split("/")} <= {*operator.dimensions}]
    names += ["seq_idx"] if operator.name in _MAMBA_OPERATORS else []
    names += ["b_seq_len"] if "cu_seqlens_q" in operator.inputs else []
    names += ["kv_quant_mode"] if "k_scale" in operator.options else []
    return names + (["seed", "rng"] if operator.random else [])


def ambiguity(parameter: str) -> str:
    """Why nothing is passed for a name that libraries use; "" for any other."""
    return _AMBIGUOUS.get(parameter.lower(), "")


def _constants(text: str) -> dict[str, object]:
    """Reads the declaration `arguments`. A value that is no Python literal is a word."""
    constants: dict[str, object] = {}
    for pair in filter(None, re.split(r"[\s,]+(?=\w+=)", text.strip())):
        name, equals, value = pair.partition("=")
        if not equals:
            raise UsageError(f"arguments={text}: give NAME=VALUE, as in chunk_size=64")
        try:
            constants[name] = ast.literal_eval(value)
        except (SyntaxError, ValueError):
            constants[name] = value.strip("\"'")
    return constants


def _words_in(function: Any) -> set[object]:
    """The attributes that its code names, by a dot or in a string."""
    code = getattr(inspect.unwrap(implementation(function)), "__code__", None)
    return {*names_in(code), *(x for x in code.co_consts if isinstance(x, str))} if code else set()


class Binding:
    """Which of a function's parameters gets what, and the call. Raises UsageError."""

    def __init__(
        self, function: Callable[..., Any], operator: Operator, declared: Mapping[str, str]
    ) -> None:
        self.operator = operator
        self.function = function
        self.parameters = _parameters(function)
        named = {p.name.lower(): p for p in self.parameters if p.kind not in VARIADIC}
        module = getattr(implementation(function), "__module__", None) or ""
        self.library = _libraries.meanings(module, named)
        # The user's declarations, and those that go without saying in its library.
        self.declared = self.library.declarations | dict(declared)
        self.constants = _constants(declared.get("arguments", ""))
        if all(p.kind is not p.VAR_KEYWORD for p in self.parameters):
            for name in self.constants.keys() - {p.name for p in named.values()}:
                raise unknown_name("parameter in arguments", name, (p.name for p in named.values()))
        like_transformers = _libraries.is_transformers_interface(named)
        self._named = named = {x: p for x, p in named.items() if p.name not in self.constants}
        self.bound: dict[str, inspect.Parameter] = {}
        self.window_own_keys = self._bind_width()
        for name in _offered(operator):
            # Of k and k_cache, the one with a default is an addition to the other.
            if found := sorted(self._candidates(name), key=lambda p: p.default is not p.empty):
                self.bound.setdefault(name, found[0])
        self.serving = Serving(named, self.bound, self.library, fixed_options(self.declared))
        if "mla" in operator.options:
            self.serving.bind()
        self.stacked = self._bind_stack()
        if like_transformers and "sinks" in operator.options:
            self._bind_transformers()
        self.like_mamba = operator.name in _MAMBA_OPERATORS and any(
            x in named for x in _MAMBA_NAMES
        )
        # Mamba starts a new sequence where seq_idx changes. Its cu_seqlens alone starts none.
        if self.like_mamba and "seq_idx" not in self.bound:
            self.bound.pop("cu_seqlens", None)
        self.used = {parameter.name for parameter in self.bound.values()}
        told = {*self.bound, *["v"] * self.serving.lacks_v}
        self.missing = [name for name in operator.required if name not in told]
        self.unknown = [
            p.name for p in named.values() if p.name not in self.used and p.default is p.empty
        ]
        self.fits = not self.missing and not self.unknown
        # These keep their defaults in every call.
        self.never_passed = [p.name for p in named.values() if p.name not in self.used]

    def _candidates(self, name: str) -> Iterator[inspect.Parameter]:
        """The parameters that could get a tensor, an option or a size, the likeliest first."""
        named = self._named
        spellings = [name.lower(), *_ALIASES.get(name, ()), *_IN_FUNCTIONS.get(name, ())]
        spellings += [*SIZES.get(name, ()), *(x for x in TUPLES if name in TUPLES[x])]
        for spelling in filter(named.__contains__, spellings):
            parameter = named[spelling]
            if self.operator.name not in _ONLY_IN.get(spelling, [self.operator.name]):
                continue
            if spelling in _ONLY_BESIDE and named.keys().isdisjoint(_ONLY_BESIDE[spelling]):
                continue
            if not self._has_other_meaning(name, parameter):
                yield parameter

    def _has_other_meaning(self, name: str, parameter: inspect.Parameter) -> bool:
        """To judge by its default."""
        default = parameter.default
        if parameter.name.lower() in TUPLES and name in TUPLES[parameter.name.lower()]:
            is_width = self.window_own_keys is not None and name.startswith("window")
            return is_width or isinstance(default, int)
        if name == self.operator.outputs[0]:
            return default is not None and default is not parameter.empty
        if name == "kv_quant_mode":
            return not hasattr(type(default), "FP8_PER_TENSOR")
        return name in _ONLY_IF_REQUIRED and default is not parameter.empty

    def _bind_width(self) -> int | None:
        """For a window that is one number: 1 if that counts the query's own position, else 0."""
        includes_query = self.declared.get("window_includes_query")
        for spelling in filter(self._named.__contains__, _WIDTHS):
            parameter = self._named[spelling]
            is_pair = isinstance(parameter.default, tuple)
            if includes_query and "window_left" in self.operator.options and not is_pair:
                self.bound["window_left"] = parameter
                return int(includes_query == "True")
        return None

    def _bind_stack(self) -> list[str]:
        """The tensors that come in one, as in qkv."""
        for spelling, names in _STACKS.items():
            lacking = {*names} <= {*self.operator.required} - self.bound.keys()
            if lacking and spelling in self._named:
                self.bound |= dict.fromkeys(names, self._named[spelling])
                return names
        return []

    def _bind_transformers(self) -> None:
        module = self.bound["module"] = self.parameters[0]
        if "attention_mask" in self._named:
            self.bound["mask"] = self.bound["bias"] = self._named["attention_mask"]
        for name, attribute in (("causal", "is_causal"), ("sinks", "sinks")):
            if attribute in _words_in(self.function):
                self.bound.setdefault(name, module)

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
        given = {**self.constants, **arguments}
        positional: list[object] = []
        for p in self.parameters:
            # Decorators such as jax.custom_vjp expect tensors by position.
            leading = p.name in given and len(positional) < len(self.operator.required)
            if p.kind is p.POSITIONAL_ONLY or (p.kind is p.POSITIONAL_OR_KEYWORD and leading):
                positional.append(given.pop(p.name, p.default))
            else:
                break
        return self.function(*positional, **given)


def infer_binding(
    function: Callable[..., Any], operators: Iterable[Operator], declared: Mapping[str, str]
) -> Binding:
    """For the first operator, unless the parameters name another's tensors and single that out."""
    usual, *others = (Binding(function, operator, declared) for operator in operators)

    def names_more(binding: Binding) -> bool:
        tensors = {binding.bound[x].name for x in binding.operator.inputs if x in binding.bound}
        return not usual.fits or (binding.used > usual.used and not tensors <= usual.used)

    fitting = [x for x in others if x.fits and names_more(x)]
    best = [x for x in fitting if not any(other.used > x.used for other in fitting)]
    if len(best) > 1:
        names = ", ".join(x.operator.name for x in best)
        raise UsageError(f"its parameters fit several operators: give op, one of {names}")
    if best or not 0 < len(usual.missing) < len(usual.unknown):
        return best[0] if best else usual
    # For the message on why it does not fit: an operator most of whose tensors it names.
    near = [x for x in others if 2 * len(x.missing) < len(x.operator.required)]
    return max([usual, *near], key=lambda x: len(x.used))
