"""Works out which cases a function can be told about, from its parameters and declarations."""

from __future__ import annotations

import ast
import inspect
import re
import textwrap
from collections.abc import Iterator

from attncheck._binding import Binding, implementation
from attncheck._declare import unknown_name
from attncheck._operator import is_on_by_default
from attncheck._worker.layout import Layout

_WINDOWS = ("window_left", "window_right")
# Without causal, these count from the bottom right, which a top-left kernel does not.
_POSITIONAL = (*_WINDOWS, "alibi")
# What is inside these may never run.
_CONDITIONAL = (ast.If, ast.IfExp, ast.BoolOp, ast.Try, ast.Match, ast.FunctionDef, ast.Lambda)


def is_same(text: str, other: str) -> bool:
    try:
        return float(text) == float(other)
    except ValueError:
        return text == other


def _words(text: str) -> list[str]:
    return re.findall(r"[^\s,]+", text)


def _always_indexes(function: object, name: str) -> bool:
    """Whether its source indexes that parameter, or reads an attribute of it, under no condition.

    It can then not be given None. Where the source leaves a doubt, the answer is no.
    """
    try:
        source = textwrap.dedent(inspect.getsource(implementation(function)))
        (definition,) = ast.parse(source).body
    except (OSError, SyntaxError, TypeError, ValueError):
        return False

    def is_it(node: ast.AST) -> bool:
        return isinstance(node, ast.Name) and node.id == name

    def indexes(node: ast.AST) -> bool:
        return isinstance(node, (ast.Subscript, ast.Attribute)) and is_it(node.value)

    # Any other use may test it, replace it or give it another name.
    everything = list(ast.walk(definition))
    arguments = [x for node in everything if isinstance(node, ast.Call) for x in node.args]
    if sum(map(is_it, everything)) > sum(map(indexes, everything)) + sum(map(is_it, arguments)):
        return False
    nodes = [*reversed(getattr(definition, "body", []))]
    while nodes:
        if indexes(node := nodes.pop()):
            return True
        if not isinstance(node, _CONDITIONAL):
            nodes += reversed([*ast.iter_child_nodes(node)])
        elif any(isinstance(x, (ast.Return, ast.Continue, ast.Break)) for x in ast.walk(node)):
            break
    return False


class Expressible:
    """Gives the opt-in `options` that it reads, and `conditions` on cases. Raises UsageError."""

    def __init__(self, binding: Binding, layout: Layout) -> None:
        declared = binding.declared
        self._binding = binding
        self._bound = binding.serving.implied | binding.bound
        self._operator = operator = binding.operator
        self._declared = declared
        self._fixed = dict(self._read_fixed())
        # Mamba-2's states are [b, h, headdim, dstate], which is FLA's transposed layout.
        self._has_mamba_states = (
            binding.like_mamba
            and "transposed_state" in operator.options
            and "transposed_state" not in self._bound | self._fixed
        )
        opt_ins = [name for name, option in operator.options.items() if option["opt_in"]]
        self._on = [name for name in opt_ins if self._is_on(name)]
        # A scale for an fp8 cache shows that the function takes one.
        implied = [
            need.partition(".dtype=")[2]
            for name in self._on
            for need in operator.options[name]["needs"]
        ]
        implied += ["fp8"] * ("descales" in self._on)
        caches = _words(declared.get("cache_dtypes", " ".join(implied)))
        self.options = [*self._on, *dict.fromkeys(caches)]
        # The options that it is told of, by a value or by a tensor.
        self.told = [
            name
            for name in operator.options
            if not self._bound.keys().isdisjoint([name, *operator.inputs_of(name)])
        ]
        self.conditions = [
            *self._allowed_values(),
            *self._sequences(),
            *self._mamba_states(),
            *self._combinations(),
            *self._shapes(layout),
            *getattr(binding.function, "__attncheck_conditions__", []),
            *binding.serving.conditions,
            *(binding.library.conditions if "window_left" in operator.options else []),
        ]
        # As in Mamba, the state of return_last_state has no gradient.
        if binding.like_mamba and binding.spelling("final_state") == "return_last_state":
            self.conditions.append("final_state!=no->grad=none")

    def true_value(self, name: str) -> str:
        """What True means for an option that is no number."""
        meaning = self._declared.get(name, self._binding.true_means(name))
        known = [*self._operator.options[name]["choices"][1:], "by_name"]
        if meaning not in known:
            raise unknown_name(f"value of {name}", meaning, known)
        return meaning

    def value_if_omitted(self, name: str) -> str:
        """The value of an option for which the function is given nothing, or None."""
        return self._declared.get(f"default_{name}", self._operator.default(name))

    def _read_fixed(self) -> Iterator[tuple[str, str]]:
        for word in _words(self._declared.get("fixed", "")):
            name, _, value = word.partition("=")
            if name not in self._operator.options:
                raise unknown_name("option in fixed", name, self._operator.options)
            option = self._operator.options[name]
            if is_on_by_default(option) and value in ("True", "False"):
                value = option["choices"][value == "False"]
            elif not option["numeric"] and value in ("True", "False"):
                value = self.true_value(name) if value == "True" else self._operator.default(name)
            yield name, value

    def _is_on(self, name: str) -> bool:
        operator, bound = self._operator, self._bound
        if name in self._fixed:
            return not is_same(self._fixed[name], operator.default(name))
        if name in self._binding.serving.options:
            return self._binding.serving.options[name]
        if name == "freed":
            return self._is_on("page") and any(map(self._is_on, ("window_left", "attention_chunk")))
        if name == "lists":
            return self._is_on("topk")
        if name == "varlen":
            return bool(self._varlens())
        if name == "transposed_state" and self._has_mamba_states:
            return True
        if name == "page":
            return "block_table" in bound and not bound.keys().isdisjoint(self._cache_lengths())
        if tensors := operator.inputs_of(name):
            return all(tensor in bound for tensor in tensors)
        # A function may return a final state without being asked: probing finds out.
        return (
            name in bound
            or operator.options[name]["of_inputs"]
            or any(name in operator.needs(output) for output in operator.outputs)
        )

    def _cache_lengths(self) -> list[str]:
        """The two tensors that can give the lengths of a paged cache."""
        used = next(x for x in self._operator.inputs_of("page") if x.startswith("seqused"))
        return [used, used.replace("seqused", "cu_seqlens")]

    def _varlens(self) -> list[str]:
        suffixes = list(self._operator.ragged)
        absent = {f"cu_seqlens{x}" for x in suffixes} - self._bound.keys()
        if "page" in self._operator.options and self._is_on("page"):
            absent -= set(self._cache_lengths())
        if "seq_idx" in self._bound:
            absent.clear()
        padded = any(f"seqused{x}" in self._bound for x in suffixes)
        return ["packed"] * (not absent) + ["padded"] * padded

    def _allowed_values(self) -> Iterator[str]:
        for name, option in self._operator.options.items():
            default = self._operator.default(name)
            if name in self._fixed:
                yield f"{name}={self._fixed[name]}"
            elif name == "varlen" and name in self._on:
                yield f"{name}={','.join([default, *self._varlens()])}"
            elif option["opt_in"] or option["of_inputs"]:
                continue
            elif name not in self._bound:
                yield f"{name}={self.value_if_omitted(name)}"
            elif not option["numeric"] and self.true_value(name) != "by_name":
                yield f"{name}={default},{self.true_value(name)}"

    def _sequences(self) -> Iterator[str]:
        """What follows from the index tensors for which it has no parameter."""
        if "varlen" in self._on:
            for suffix in self._operator.ragged:
                if f"seqused{suffix}" not in self._bound:
                    yield f"varlen=padded->lengths{suffix}=full"
        if "page" in self._on:
            used, offsets = self._cache_lengths()
            table = self._bound["block_table"]
            if table.default is table.empty and _always_indexes(self._binding.function, table.name):
                self._binding.serving.notes.append(f"contiguous caches: it indexes {table.name}")
                yield "page!=0"
            if used not in self._bound:
                yield "page!=0->varlen=packed"
            if offsets not in self._bound:
                yield "varlen=packed->page!=0"

    def _mamba_states(self) -> Iterator[str]:
        for state in filter(self._on.__contains__, ("initial_state", "final_state")):
            default = self._operator.default(state)
            if self._has_mamba_states:
                yield f"{state}!={default}->transposed_state=yes"
            # Mamba has one state for each row of the batch, not for each sequence in a row.
            if "seq_idx" in self._bound:
                yield f"varlen=packed->{state}={default}"

    def _shapes(self, layout: Layout) -> Iterator[str]:
        """What follows from axes that it lacks or merges, and from what shares a parameter."""
        bound, stacked, tensors = self._bound, self._binding.stacked, self._operator.tensors
        if not layout.has_batch:
            packs = "varlen" in self._on and "packed" in self._varlens()
            yield "varlen=packed" if packs else "b=1"
        if not layout.has_tokens and "tq" in self._operator.dimensions:
            yield "tq=1 lengths_q=full varlen!=packed"
        if layout.merges or stacked:
            yield "contiguous=1"
        if stacked:
            yield "mixed=0"
            first, *others = (tensors[name]["dimensions"] for name in stacked)
            for other in others:
                yield from (f"{y}={x}" for x, y in zip(first, other, strict=True) if x != y)
        if "q" in stacked and "page" in self._on:
            yield "page=0"
        if "q" in stacked and "varlen" in self._on and "lengths_k" in self._operator.options:
            yield "varlen!=none->lengths_k=same"
        if "size:tq" in bound and bound["size:tq"] is bound.get("size:tk"):
            yield "tk=tq"
        if (own := self._binding.window_own_keys) is not None:
            # Libraries disagree on whether it also bounds the keys after the query.
            yield "window_left!=-1->causal!=none"
            if not own:  # a width of 0 is no window
                yield "window_left!=0"

    def _combinations(self) -> Iterator[str]:
        operator, bound = self._operator, self._bound
        if "mask" in bound and bound["mask"] is bound.get("bias"):
            yield "mask!=none->bias=none"
        if len(operator.ragged) < 2:
            return
        (first, queries), (second, keys) = operator.ragged.items()
        alike = [f"{keys}={queries}", f"varlen!=none->lengths{second}=same"]
        offsets = bound.get(f"cu_seqlens{first}")
        if offsets and offsets is bound.get(f"cu_seqlens{second}"):
            yield from (f"varlen=packed->{x}" for x in alike)
        if "causal" in bound and self.true_value("causal") == "top_left":
            for name in filter(self._on.__contains__, _POSITIONAL):
                yield from (f"{name}!={operator.default(name)}->causal=none->{x}" for x in alike)
        elif self._binding.has_jax_window():
            for name in filter(self._on.__contains__, _WINDOWS):
                premise = f"{name}!={operator.default(name)}->causal!=top_left"
                yield from (f"{premise}->{x}" for x in alike)
