"""Turns the description of a formula into a signature, in the JSON of fixtures/signature.hpp."""

from __future__ import annotations

import copy
import inspect
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from attncheck._declare import UsageError, unknown_name
from attncheck._formula import Description
from attncheck._operator import is_on_by_default

Json = dict[str, Any]

_AXES = {"b": "batch", "t": "token", "h": "head", "d": "channel"}
_ROLES = {"q": "query", "k": "key", "v": "value", "query": "query", "key": "key", "value": "value"}
# For each kind of input, the maker in fixtures/values/ that gives its values.
_MAKERS = {
    "normal": "normal",
    "positive": "step",
    "fraction": "beta",
    "log_gate": "gate",
    "unit": "unit_key",
    "mask": "mask",
}
# Keys of every case line, and options whose meaning the runner knows by their names.
_TAKEN = ("dtype", "grad", "inputs", "gain", "layout", "sample", "seed", "storage", "config")
_TAKEN_OPTIONS = ("varlen", "page", "gates", "mask", "mixed", "contiguous")
_LARGEST_WHOLE = 2**31 - 1


def letters_of(signature: Json, operand: Json) -> str:
    """Of a tensor's axes, in the order in which the runner holds them."""
    sizes = [*signature["dimensions"], *signature["derived"]]
    letter = {axis: letter for letter, axis in _AXES.items()}
    axes = {x["name"]: letter[x["axis"]] for x in sizes}
    return str(operand["letters"] or "".join(axes[name] for name in operand["dimensions"]))


def is_flag(option: Json) -> bool:
    return not option["numeric"] and (option["choices"][1:] == ["yes"] or is_on_by_default(option))


def is_a_word(option: Json) -> str:
    """For a formula that takes an option of a built-in operator for a boolean."""
    name, choices = option["name"], option["choices"]
    return (
        f"with like, {name} is one of the words {', '.join(choices)}, and no boolean. Give it no "
        f'default, and compare it, as in {name} == "{choices[-1]}"'
    )


def _option(name: str, choices: Sequence[str], **fields: object) -> Json:
    return {"name": name, "choices": list(choices), "numeric": False, "whole": False, **fields}


def _option_with(name: str, values: Sequence[Any]) -> Json:
    if len(values) < 2 or len(set(map(repr, values))) < len(values):
        raise UsageError(f"{name}={values}: give the default first, and then other values")
    if all(isinstance(x, bool) for x in values):
        off = "none" if name == "causal" else "no"
        return _option(name, ["yes" if x else off for x in values])
    if all(isinstance(x, str) and re.fullmatch(r"[A-Za-z]\w*", x) for x in values):
        return _option(name, values)
    numbers = values[1:] if values[0] is None else values
    if not all(type(x) in (int, float) and math.isfinite(x) for x in numbers):
        raise UsageError(
            f"{name}={values}: the values must be False and True, or single words, or finite "
            "numbers. Only the first may be None"
        )
    first = ["default" if name == "scale" else "None"] * (values[0] is None)
    option = _option(name, first + [repr(x).removesuffix(".0") for x in numbers], numeric=True)
    if name != "scale" and all(isinstance(x, int) for x in numbers):
        option |= {"whole": True, "least": min(numbers), "most": _LARGEST_WHOLE}
    return option


def _operand(name: str, text: str, role: str) -> tuple[Json, list[str]]:
    """The tensor, and the words after the colon."""
    shape, _, rest = text.partition(":")
    names, words = shape.replace(",", " ").split(), rest.replace(",", " ").split()
    for size in names:
        if not re.fullmatch(r"[bthd]\w*", size, re.ASCII):
            raise UsageError(
                f'{name}="{text}": the name of a dimension starts with b for the batch, t for '
                f"tokens, h for heads or d for channels, and '{size}' does not"
            )
    shown = [size[0] for size in names]
    # The runner holds batch, row, head, column. A second axis of one kind is lettered s.
    place = {"b": 0.0, "t": 1.0, "h": 2.0, "d": 3.0}
    if shown.count("t") == 2:
        shown[len(shown) - 1 - shown[::-1].index("t")], place["s"] = "s", 2.5
    elif shown.count("d") == 2:
        shown[shown.index("d")], place["s"] = "s", 1.5
    if not 1 <= len(shown) <= 4 or len(set(shown)) < len(shown):
        raise UsageError(
            f'{name}="{text}": a tensor has 1 to 4 dimensions, of which only those of tokens or '
            "those of channels may be two"
        )
    held = sorted(range(len(names)), key=lambda i: place[shown[i]])
    letters, order = "".join(shown[i] for i in held), "".join(shown)
    is_usual = letters == order and "s" not in order
    operand = {
        "name": name,
        "dimensions": [names[i] for i in held],
        "role": role,
        "of": "",
        "needs": [],
        "dtype": "fp32" if "fp32" in words else "",
        "letters": "" if is_usual else letters,
        "order": "" if is_usual else order,
        "maker": "",
        "indexes": "",
        "updates": "",
    }
    return operand, [word for word in words if word != "fp32"]


def _input(name: str, text: str) -> Json:
    operand, kind = _operand(name, text, _ROLES.get(name, "parameter"))
    axes = [size[0] for size in operand["dimensions"]]
    if kind[:1] == ["index"] and len(kind) == 2:
        return operand | {"role": "parameter", "dtype": "int32", "indexes": kind[1]}
    if not kind:
        # Input patterns and gains are for queries, keys and values.
        is_like_values = operand["role"] == "parameter" and axes[1:2] == ["t"] and axes[-1] == "d"
        return operand | {"role": "value"} if is_like_values else operand
    if len(kind) > 1 or kind[0] not in _MAKERS:
        raise unknown_name(f"kind of {name}", " ".join(kind), [*_MAKERS, "index DIMENSION", "fp32"])
    if kind == ["unit"] and axes != list("bthd"):
        raise UsageError(f"{name} is of the kind unit, and so needs the dimensions b, t, h and d")
    if kind == ["log_gate"] and "t" not in axes:
        raise UsageError(f"{name} is a log_gate, and so needs a dimension of tokens")
    operand["maker"] = _MAKERS[kind[0]]
    return operand | {"role": "parameter", "dtype": "bool"} if kind == ["mask"] else operand


def _outputs(description: Description, inputs: list[Json]) -> list[Json]:
    returns = description.returns
    if not returns:
        raise UsageError('give the dimensions of its result, as in returns="b t h d"')
    outputs = []
    for name, text in ({"o": returns} if isinstance(returns, str) else returns).items():
        operand, kind = _operand(name, text, "output")
        if kind:
            raise UsageError(f'{name}="{text}": a result can have no kind but fp32')
        outputs.append(operand)
    if [size[0] for size in outputs[0]["dimensions"][:2]] != ["b", "t"]:
        raise UsageError("its first result needs dimensions for the batch and for tokens")
    real = {x["name"]: x for x in inputs if x["dtype"] in ("", "fp32") and not x["needs"]}
    for name in description.updates.replace(",", " ").split():
        if name not in real:
            raise unknown_name("input in updates", name, real)
        real[name]["role"] = "parameter"
        outputs.append(real[name] | {"name": f"new_{name}", "role": "output", "updates": name})
    return outputs


def _dimensions(operands: list[Json]) -> list[Json]:
    """The batch comes first. A later size along an axis is by default that of the first one."""
    names = list(dict.fromkeys(name for x in operands for name in x["dimensions"]))
    names.sort(key=lambda name: "bhtd".index(name[0]))
    if sum(name[0] == "b" for name in names) > 1:
        raise UsageError("only one dimension can be the batch, whose name starts with b")
    if not any(name[0] == "d" for name in names):
        raise UsageError("it needs a dimension of channels, whose name starts with d")
    firsts = {name[0]: name for name in reversed(names)}
    usual = {"b": "1", "h": "1", "t": "", "d": ""}
    return [
        {
            "name": x,
            "axis": _AXES[x[0]],
            "fallback": usual[x[0]] if firsts[x[0]] == x else firsts[x[0]],
        }
        for x in names
    ]


def _gradients(operands: list[Json]) -> list[Json]:
    # Autograd refuses to change a leaf in place.
    if any(x["updates"] for x in operands):
        return []
    real = [x for x in operands if x["dtype"] in ("", "fp32")]
    return [
        x
        | {"name": "d" + x["name"], "of": x["name"], "dtype": "", "maker": ""}
        | {"role": "upstream" if x["role"] == "output" else "gradient"}
        for x in sorted(real, key=lambda x: x["role"] != "output")
    ]


def _options(
    description: Description,
    parameters: Mapping[str, inspect.Parameter],
    inputs: list[Json],
    builtins: Mapping[str, Json],
) -> list[Json]:
    def of_gla(name: str) -> Json:
        return dict(next(x for x in builtins["gla"]["options"] if x["name"] == name))

    options = []
    for name, parameter in parameters.items():
        if name in description.choices:
            options.append(_option_with(name, description.choices[name]))
        elif name in description.shapes:
            continue
        elif name == "scale" and parameter.default is None:
            options.append(of_gla("scale"))
        elif isinstance(parameter.default, bool):
            options.append(_option_with(name, [parameter.default, not parameter.default]))
        elif parameter.default is parameter.empty:
            raise UsageError(
                f'its parameter {name} needs dimensions, as in {name}="b t h d", '
                "or a list of values"
            )
    for option in options:
        if option["name"] in _TAKEN_OPTIONS:
            raise UsageError(f"an option cannot be named {option['name']}: choose another name")
    masks = ["full", "blocks"]
    for x in inputs:
        if parameters[x["name"]].default is None:
            x["needs"] = [x["name"]]
            given = masks if x["name"] == x["maker"] == "mask" else ["given"]
            options.append(_option(x["name"], ["none", *given], opt_in=True))
    makers = {x["maker"] for x in inputs}
    if "mask" in makers and all(x["name"] != "mask" for x in options):
        options.append(_option("mask", masks, of_inputs=True))
    return options + [of_gla("gates")] * ("gate" in makers)


def _own_signature(
    description: Description,
    parameters: Mapping[str, inspect.Parameter],
    builtins: Mapping[str, Json],
) -> Json:
    for name in (*description.shapes, *description.choices):
        if name not in parameters:
            raise unknown_name("parameter", name, parameters)
    inputs = [_input(x, description.shapes[x]) for x in parameters if x in description.shapes]
    if not inputs:
        raise UsageError('give the dimensions of its tensors, as in q="b t h d"')
    units = [x["name"] for x in inputs if x["maker"] == _MAKERS["unit"]]
    if units and "k" not in units:
        raise UsageError(f"{units[0]} can be of the kind unit only beside a k of that kind")
    options = _options(description, parameters, inputs, builtins)
    operands = inputs + _outputs(description, inputs)
    dimensions = _dimensions(operands)
    operands += _gradients(operands)
    keys = [*_TAKEN, *(x["name"] for x in dimensions + options)]
    for names in (keys, [x["name"] for x in operands]):
        for name in names:
            if names.count(name) > 1 or not re.fullmatch(r"\w+", name, re.ASCII):
                raise UsageError(f"the name '{name}' is taken, or is no plain word: choose another")
    return {"dimensions": dimensions, "derived": [], "options": options, "operands": operands}


def _borrowed_signature(
    description: Description, parameters: Mapping[str, inspect.Parameter], base: Json
) -> tuple[Json, list[str]]:
    """That of the built-in operator, held to what the formula reads. Also gives its results."""
    if description.shapes or description.choices or description.updates:
        raise UsageError(f"with like, the tensors and options are those of {base['name']}")
    operands = [x for x in base["operands"] if not x["of"]]
    outputs = [x["name"] for x in operands if x["role"] in ("output", "statistic")]
    if not isinstance(description.returns, str):
        raise UsageError(f'with like, name the results, as in returns="{" ".join(outputs)}"')
    results = description.returns.replace(",", " ").split() or outputs[:1]
    for name in results:
        if name not in outputs:
            raise unknown_name("result", name, outputs)
    inputs = [x for x in operands if x["role"] in (*_ROLES.values(), "parameter")]
    # A formula sees plain tensors, so it cannot read how sequences or caches are stored.
    unreadable = [x["needs"][0] for x in operands if x["role"] == "observed"]
    unreadable += ["varlen", "page", "splits", "transposed_state"]
    options = [x["name"] for x in base["options"] if x["name"] not in unreadable and not x["needs"]]
    known = list(dict.fromkeys([*(x["name"] for x in inputs), *options]))
    for name, parameter in parameters.items():
        if name not in known and parameter.default is parameter.empty:
            raise unknown_name(f"tensor or option of {base['name']}", name, known)
    for option in base["options"]:
        name = option["name"]
        is_word = not (
            option["numeric"] or is_flag(option) or any(x["name"] == name for x in inputs)
        )
        if is_word and name in parameters and parameters[name].default in (None, False, True):
            raise UsageError(is_a_word(option))
    taken = {*results, *(name for name in known if name in parameters)}
    for x in operands:
        if x["name"] not in taken and not x["needs"] and x["role"] != "statistic":
            raise UsageError(f"like {base['name']}, it must take or return {x['name']}")

    def is_read(option: str) -> bool:
        brought = {x["name"] for x in operands if option in x["needs"]}
        return brought <= taken if brought and option in options else option in taken

    signature = copy.deepcopy(base)
    for option in signature["options"]:
        if not (option["of_inputs"] or option["needs"] or is_read(option["name"])):
            signature["constraints"] += f" {option['name']}={option['choices'][0]}"
    for x in operands:
        signature["constraints"] += "".join(f" {x['name']}.dtype!={y}" for y in x["narrow"])
    return signature, results


def declaration(
    function: Callable[..., Any], description: Description, builtins: Mapping[str, Json]
) -> Json:
    """What harness/formula.cpp reads. Raises UsageError."""
    parameters = {
        name: p
        for name, p in inspect.signature(function).parameters.items()
        if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    }
    if description.like and description.like not in builtins:
        raise unknown_name("operator in like", description.like, builtins)
    if description.like:
        base = builtins[description.like]
        signature, results = _borrowed_signature(description, parameters, base)
    else:
        signature = _own_signature(description, parameters, builtins)
        results = [x["name"] for x in signature["operands"] if x["role"] == "output"]
    held = signature.get("constraints", "").split()
    # Few formulas work on empty tensors.
    sizes = [f"{x['name']}>=1" for x in signature["dimensions"] if x["axis"] in ("batch", "token")]
    signature["constraints"] = " ".join([*held, *sizes, description.where]).strip()
    name = re.sub(r"\W", "", getattr(function, "__name__", ""), flags=re.ASCII) or "formula"
    signature["name"] = name + "_formula" * (name in builtins)
    options = [x for x in signature["options"] if x.get("opt_in") and not x.get("needs")]
    return {
        "signature": signature,
        "like": description.like,
        "results": results,
        "options": [x["name"] for x in options if f"{x['name']}={x['choices'][0]}" not in held],
    }
