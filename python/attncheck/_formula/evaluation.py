"""Calls a formula on the inputs of one case, and gives each result and gradient with its bound."""

from __future__ import annotations

import inspect
import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from attncheck._formula.arithmetic import EPSILON, FP32_MAX, UNBOUNDED, Arithmetic, Tensor
from attncheck._formula.shadows import Traits, attach, estimate
from attncheck._formula.signature import Json, is_a_word, is_flag, letters_of
from attncheck._formula.tracing import Errors, Refused, Values

# The share of a row's variance that may repeat in other rows.
_COHERENCE = 1 / 8
_TF32_UNIT = 2.0**-10  # of the truncation of an fp32 intermediate on its way into a tensor core
_MANY_REPEATS = 16  # of one token, whose errors then add up to 4 times what the variance says
_LAZY_RESCALING = 256  # how far a kernel may let an unnormalised sum grow


@dataclass
class Expected:
    """As in reference/operator.hpp, with the axes in the formula's order."""

    value: Tensor
    sigma: Tensor
    systematic: Tensor
    coherence: float = 1
    may_overflow: bool = False


class _Word(str):
    """The value of a built-in option such as `causal`, of which even "none" would be true."""

    option: Json

    def __bool__(self) -> bool:
        raise Refused(is_a_word(self.option))

    def __eq__(self, other: object) -> bool:
        if isinstance(other, int):
            raise Refused(is_a_word(self.option))
        return super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__


def _largest(x: Tensor) -> float:
    return float(x.nan_to_num(0, 0, 0).abs().max())


class Definition:
    """A formula with its signature."""

    def __init__(self, function: Callable[..., Any], declared: Json) -> None:
        self.function = function
        self.signature: Json = declared["signature"]
        self.operands = {x["name"]: x for x in self.signature["operands"]}
        self.results: list[str] = declared["results"]
        self._is_borrowed = bool(declared["like"])
        self.parameters = inspect.signature(function).parameters
        # A product of two inputs goes into a function such as exp. The trial finds that out.
        self.has_scores = False

    def place(self) -> str:
        code = getattr(inspect.unwrap(self.function), "__code__", None)
        return f"{code.co_filename}, line {code.co_firstlineno}" if code else "the function"

    def axes(self, name: str) -> str:
        """The letters of a tensor's axes, in the formula's order."""
        operand = self.operands[name]
        return str(operand["order"] or letters_of(self.signature, operand))

    def permutation(self, name: str) -> list[int]:
        """From the runner's order of axes to the formula's."""
        return [letters_of(self.signature, self.operands[name]).index(x) for x in self.axes(name)]

    def is_gate(self, name: str) -> bool:
        return self.operands[name]["maker"] in ("gate", "raw_gate") and "t" in self.axes(name)

    def is_data(self, name: str) -> bool:
        """Whether kernels multiply it on tensor cores, as they do queries, and not biases."""
        operand = self.operands[name]
        is_real = operand["dtype"] not in ("bool", "int32")
        has_channels = "d" in self.axes(name) and not self.is_gate(name)
        return operand["role"] == "upstream" or (is_real and has_channels)

    def options_read(self) -> set[str]:
        """Those that it is told, and those that bring a tensor which it takes or returns."""
        tensors = [
            self.operands[x] for x in (*self.parameters, *self.results) if x in self.operands
        ]
        return {*self.parameters, *(need.partition("=")[0] for x in tensors for need in x["needs"])}

    def arguments(self, inputs: Mapping[str, Tensor], options: Mapping[str, Json]) -> Json:
        given: Json = {}
        for option in self.signature["options"]:
            name, told = option["name"], options[option["name"]]
            if name not in self.parameters or name in self.operands:
                continue
            if is_flag(option):
                given[name] = told["text"] == "yes"
            elif not option["numeric"] and self._is_borrowed:
                given[name] = word = _Word(told["text"])
                word.option = option
            elif not option["numeric"]:
                given[name] = told["text"]
            else:
                kind = int if option["whole"] else float
                given[name] = None if told["text"] == "None" else kind(told["number"])
        return given | {x: inputs.get(x) for x in self.parameters if x in self.operands}

    def call(self, arguments: Json, shapes: Mapping[str, list[int]]) -> dict[str, Tensor]:
        """The results that `shapes` lists. Raises Refused, and whatever the formula raises."""
        with sdpa_kernel(SDPBackend.MATH):
            returned = self.function(**arguments)
        values = list(returned) if isinstance(returned, (tuple, list)) else [returned]
        names = [x for x in self.results if not self.operands[x]["updates"]]
        if len(values) != len(names):
            raise Refused(
                f"{self.place()}: it returned {len(values)} results, "
                f"and should return {', '.join(names)}"
            )
        results = dict(zip(names, values, strict=True))
        results |= {x: arguments[self.operands[x]["updates"]] for x in {*self.results} - {*names}}
        results = {name: x for name, x in results.items() if name in shapes}
        for name, x in results.items():
            if not isinstance(x, torch.Tensor) or not x.is_floating_point():
                kind = x.dtype if isinstance(x, torch.Tensor) else type(x).__name__
                raise Refused(f"{self.place()}: {name} is {kind}, and no floating-point tensor")
            if list(x.shape) != shapes[name]:
                sizes = [self.operands[name]["dimensions"][i] for i in self.permutation(name)]
                raise Refused(
                    f"{self.place()}: {name} has the shape {list(x.shape)}, "
                    f"and should have [{', '.join(sizes)}] = {shapes[name]}"
                )
        return results


class Evaluation:
    """Of one case. `inputs` has the upstream gradients too, and `shapes` what is asked for."""

    def __init__(
        self,
        definition: Definition,
        request: Json,
        inputs: Mapping[str, Tensor],
        shapes: Mapping[str, list[int]],
        strict: bool = False,
    ) -> None:
        self._definition = definition
        self._request = request
        self._inputs = inputs
        self._shapes = shapes
        self._strict = strict
        self._by_token = [x for x in inputs if definition.is_data(x) and "t" in definition.axes(x)]
        repeats = any(map(self._repeats, self._by_token))
        self.model = Arithmetic(request, repeats, self._floor(), definition.has_scores)
        self._wanted = {y: x for x in shapes if (y := definition.operands[x]["of"])}
        self.errors = Errors(self.model, strict, gradients=bool(self._wanted))

    def _along(self, name: str, letter: str) -> int:
        return self._definition.axes(name).index(letter)

    def _repeats(self, name: str) -> bool:
        """Whether most tokens of an input equal another one, or many are all the same."""
        x, axes = self._inputs[name], self._definition.axes(name)
        if "d" in axes:
            x = x.movedim(axes.index("d"), -1)
            x = (x * torch.linspace(1, 2, x.shape[-1]).exp().sin()).sum(-1)
        prints = x.sort(axes.replace("d", "").index("t")).values
        prints = prints.movedim(axes.replace("d", "").index("t"), 0)

        def equal_after(steps: int) -> int:
            return int(((prints[steps:] == prints[:-steps]) & (prints[steps:] != 0)).sum())

        return 2 * equal_after(1) > int((prints != 0).sum()) or equal_after(_MANY_REPEATS - 1) > 0

    def _floor(self) -> float:
        """The relative error of fp32 sums in any order, and of a difference of cumulative gates."""
        longest: int = max(size for x in self._inputs.values() for size in x.shape)
        step: float = self._request["step"]
        floor = step * (math.sqrt(longest) + 4)
        if self._definition.has_scores:
            return floor
        floor += step * longest / 4
        for name in filter(self._definition.is_gate, self._inputs):
            floor += 2 * EPSILON * _largest(self._inputs[name].abs().sum(self._along(name, "t")))
        return floor

    def _traits(self, name: str) -> Traits:
        model, definition = self.model, self._definition
        if definition.operands[name]["role"] == "upstream":
            # The backward pass may multiply it with the output as that was stored.
            return Traits(is_data=True, unit=max(model.work_unit, model.operand_unit))
        # Without scores a kernel may multiply in another order, and round other operands.
        is_exact = definition.has_scores and self._request["formats"][name] == model.work
        unit = 0 if is_exact else model.operand_unit
        if definition.is_data(name):
            return Traits(is_data=True, unit=unit)
        return Traits(unit=unit, parameters=frozenset([name]))

    def _products_may_overflow(self, backward: bool) -> bool:
        """Whether scores or states can, which a kernel may form although the formula does not."""
        definition, model = self._definition, self.model
        is_rounded = model.has("scores") or model.has_narrow_sums
        is_rounded |= model.is_narrow and not definition.has_scores
        limit = model.work["max"] if is_rounded else FP32_MAX
        names = [x for x in self._by_token if backward or not definition.operands[x]["of"]]
        for letter in "d" if definition.has_scores else "dt":
            norms = [
                _largest(self._inputs[x].norm(dim=self._along(x, letter)))
                for x in names
                if letter in definition.axes(x)
            ]
            if any(a * b > limit for a, b in itertools.combinations(norms, 2)):
                return True
        sums = (_largest(self._inputs[x].abs().sum(self._along(x, "t"))) for x in names)
        room = model.work["max"] if model.has_narrow_sums else FP32_MAX / _LAZY_RESCALING
        return any(x > room for x in sums)

    def _gate_error(self, gate: str, gradients: Mapping[str, Tensor]) -> Tensor:
        """Kernels find a gate's gradient as a running sum of q dq - k dk, whose terms cancel."""
        model, definition = self.model, self._definition
        axes, shape = definition.axes(gate), self._inputs[gate].shape
        names = [x for x in self._by_token if x in gradients]
        keys = [x for x in names if definition.operands[x]["role"] in ("query", "key")]
        total = torch.zeros(())
        for name in keys or names:
            x, letters = self._inputs[name], definition.axes(name)
            dx = model.rounded(estimate(gradients[name]), model.operand_unit)
            terms = model.power(x) * dx.error
            # It keeps the axes that it has in common with the gate, but for the tokens.
            sizes = dict(zip(letters, x.shape, strict=True))
            kept = [a for a, n in zip(axes, shape, strict=True) if a != "t" and sizes.get(a) == n]
            terms = torch.einsum(f"{letters}->{''.join(kept)}", terms)
            total = total + terms.reshape([sizes[a] if a in kept else 1 for a in axes])
        return total

    def _expected(self, name: str, x: Tensor, may_overflow: bool, more: Tensor = 0) -> Expected:
        model, definition = self.model, self._definition
        is_statistic = definition.operands[name]["role"] == "statistic"
        found = estimate(x)
        is_copy = found.error is None
        # A kernel may store partial results in the working format.
        found = model.rounded(found, EPSILON if is_statistic else model.operand_unit)
        error = found.error + more
        if is_copy and not definition.operands[name]["of"] and not model.has("cast_operands"):
            error = torch.zeros_like(x)
        sigma, systematic = model.bounds(error)
        if model.is_narrow and not is_statistic:
            # Values that lie close together round the same way in every row, and so does tf32.
            cut = model.has("tf32_operands") or not definition.has_scores
            systematic += x.abs() * (model.work_unit / 2 + 2 * _TF32_UNIT * cut)
        is_empty = x.isneginf() & is_statistic  # the LSE of a row that sees no key
        lost = (self.errors.is_lost | ~x.isfinite() | ~(error < UNBOUNDED)) & ~is_empty
        return Expected(
            value=x.masked_fill(lost, 0),
            sigma=sigma.masked_fill(lost | is_empty, 0),
            systematic=systematic.masked_fill(is_empty, 0).masked_fill(lost, math.inf),
            coherence=1 if model.worst_case else _COHERENCE,
            may_overflow=may_overflow or bool(lost.any()),
        )

    def _gradients(
        self, results: Mapping[str, Tensor], leaves: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        """By the name of their input."""
        operands = self._definition.operands
        upstream = {operands[x]["of"]: y for x, y in self._inputs.items() if operands[x]["of"]}
        used = [name for name in upstream if results[name].requires_grad]
        if self._strict and not used:
            raise Refused(
                f"{self._definition.place()}: no result has a gradient. Remove no_grad, "
                "inference_mode or detach: a kernel without a backward pass is checked all the same"
            )
        found = [None] * len(leaves)
        if used:
            ends, given = ([group[x] for x in used] for group in (results, upstream))
            found = torch.autograd.grad(ends, list(leaves.values()), given, allow_unused=True)
        return {
            name: torch.zeros_like(leaf) if x is None else x
            for (name, leaf), x in zip(leaves.items(), found, strict=True)
        }

    def run(self) -> dict[str, Expected]:
        definition, errors = self._definition, self.errors
        operands, wanted = definition.operands, self._wanted
        # The formula may change what it is given.
        inputs = {name: x.clone() for name, x in self._inputs.items()}
        leaves = {}
        for name, x in inputs.items():
            if x.is_floating_point():
                attach(x, None, self._traits(name))
                if wanted and not operands[name]["of"]:
                    leaves[name] = x.requires_grad_()
        self._inputs = {x: inputs[x] if operands[x]["of"] else y for x, y in self._inputs.items()}
        mode = errors if self._request["bounds"] else Values()
        with mode:
            # A leaf must not be changed in place, and a copy of it may.
            given = inputs | {name: x.clone() for name, x in leaves.items()}
            arguments = definition.arguments(given, self._request["options"])
            results = definition.call(arguments, self._shapes)
        overflows = errors.may_overflow or self._products_may_overflow(backward=False)
        expected = {
            name: self._expected(name, x.detach(), overflows) for name, x in results.items()
        }
        if not wanted:
            return expected

        errors.begin_backward(results.values())
        with mode:
            gradients = self._gradients(results, leaves)
        formats = self._request["formats"]
        overflows |= errors.may_overflow or self._products_may_overflow(backward=True)
        overflows |= any(_largest(x.value) > formats[y]["max"] for y, x in expected.items())
        for name, gradient in wanted.items():
            more = 0.0
            if definition.is_gate(name):
                more = self._gate_error(name, gradients)
            elif name in errors.decays and not definition.has_scores:
                more = UNBOUNDED  # a kernel finds it from a gate's gradient that is not at hand
            expected[gradient] = self._expected(gradient, gradients[name], overflows, more)
        return expected | (self._forward_alone() if errors.has_steep_weights else {})

    def _forward_alone(self) -> dict[str, Expected]:
        operands = self._definition.operands
        inputs = {name: x for name, x in self._inputs.items() if not operands[name]["of"]}
        shapes = {name: x for name, x in self._shapes.items() if not operands[name]["of"]}
        return Evaluation(self._definition, self._request, inputs, shapes).run()
