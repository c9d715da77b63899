"""Tries a formula on small inputs before any kernel runs: is it sound, and what does it cost?"""

from __future__ import annotations

import collections
import math
import os
import sys
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch

from attncheck._formula import operations, tracing
from attncheck._formula.arithmetic import EPSILON, FP32_MAX, Tensor
from attncheck._formula.evaluation import Definition, Evaluation
from attncheck._formula.shadows import tensors_in
from attncheck._formula.signature import Json
from attncheck._formula.tracing import Refused, Values

Sizes = Mapping[str, int]
# For each call in the formula's code: how often it ran, and how many elements it computed.
Counts = dict[object, list[float]]

_FP32 = {"digits": 24, "min_normal": 2.0**-126, "max": FP32_MAX}
_PRODUCTS_PER_ELEMENT = 16  # multiply-adds of a matrix product that take as long as one element
_TORCH = os.path.dirname(torch.__file__)


class _StaysInPyTorch(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """These leave PyTorch without an operation that could be traced."""

    def __torch_function__(
        self, function: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(function, "__name__", "")
        if name in ("numpy", "tolist", "__array__", "__dlpack__") and args[0].is_floating_point():
            raise Refused(f"{name} takes values out of PyTorch, where no error can be followed")
        return function(*args, **(kwargs or {}))


class Trial:
    """`keys` are those of a small case. Raises Refused, and whatever the formula raises."""

    def __init__(self, definition: Definition, keys: Mapping[str, str]) -> None:
        self._definition = definition
        signature = definition.signature
        self._sizes = {x["name"]: int(keys[x["name"]]) for x in signature["dimensions"]}
        self._options: dict[str, Json] = {}
        for option in signature["options"]:
            text = keys.get(option["name"], option["choices"][0])
            is_number = option["numeric"] and text not in ("default", "None")
            self._options[option["name"]] = {
                "text": text,
                "number": float(text) if is_number else 0.25,
            }
        self._present = [x for x in definition.operands.values() if self._has(x)]

    def _meets(self, needs: list[str]) -> bool:
        texts = {name: x["text"] for name, x in self._options.items()}
        options = self._definition.signature["options"]
        facts = {x["name"] for x in options if texts[x["name"]] != x["choices"][0]}
        return not needs or not {*facts, *map("=".join, texts.items())}.isdisjoint(needs)

    def _has(self, operand: Json) -> bool:
        return operand["role"] != "index" and self._meets(operand["needs"])

    def can_make_inputs(self) -> bool:
        """Only the runner can make those that must agree with others, as a list of keys must."""
        return not any(x.get("dependent") for x in self._present)

    def _size(self, name: str, sizes: Sizes) -> int:
        """As fixtures/signature.hpp defines it."""

        def number(word: str) -> int:
            if word in self._options:
                return int(self._options[word]["number"])
            return int(word) if word.isdigit() else self._size(word, sizes)

        if name in sizes:
            return sizes[name]
        if name in self._options:
            return number(name)
        x = next(x for x in self._definition.signature["derived"] if x["name"] == name)
        if not self._meets(x["needs"]):
            return 1
        total = sum(math.prod(map(number, term.split("*"))) for term in x["of"].split("+"))
        return math.ceil(total / (number(x["per"] or "1") or 1)) + int(x["plus"])

    def _shape(self, operand: Json, sizes: Sizes) -> list[int]:
        order = self._definition.permutation(operand["name"])
        return [self._size(operand["dimensions"][i], sizes) for i in order]

    def _input(self, operand: Json, sizes: Sizes, random: Any) -> Tensor:
        shape, maker = self._shape(operand, sizes), operand["maker"]
        if operand["dtype"] == "bool":
            return torch.ones(shape, dtype=torch.bool)
        if operand["dtype"] == "int32":
            return torch.randint(sizes.get(operand["indexes"], 1), shape, generator=random)
        x = torch.rand(shape, generator=random)
        if maker in ("gate", "raw_gate", "rate"):
            return -x / 32
        return x / math.sqrt(shape[-1]) if maker and maker != "normal" else x - 0.5

    def _case(self, sizes: Sizes) -> tuple[dict[str, Tensor], dict[str, list[int]]]:
        """The inputs, and the shapes of the results."""
        random, inputs, shapes = torch.Generator().manual_seed(0), {}, {}
        for x in self._present:
            if x["role"] in ("output", "statistic", "gradient"):
                shapes[x["name"]] = self._shape(x, sizes)
            else:
                inputs[x["name"]] = self._input(x, sizes, random)
        return inputs, shapes

    def _values(
        self, inputs: Mapping[str, Tensor], shapes: Any, observe: Callable[..., None] | None = None
    ) -> dict[str, Tensor]:
        copies = {name: x.clone() for name, x in inputs.items()}
        with Values(observe):
            return self._definition.call(self._definition.arguments(copies, self._options), shapes)

    def require_soundness(self) -> bool:
        """Returns whether the formula has scores."""
        definition = self._definition
        inputs, shapes = self._case(self._sizes)
        with _StaysInPyTorch():
            first, second = (self._values(inputs, shapes) for _ in range(2))
        for name, x in first.items():
            if x.isnan().any():
                raise Refused(f"{definition.place()}: {name} has NaNs on ordinary inputs")
            if not x.equal(second[name]):
                raise Refused(f"{definition.place()}: it is random: {name} differs between calls")
        request = {
            "bounds": True,
            "roundings": [],
            "work": _FP32,
            "step": EPSILON,
            "options": self._options,
            "formats": dict.fromkeys(definition.operands, _FP32),
        }
        evaluation = Evaluation(definition, request, inputs, shapes, strict=True)
        try:
            evaluation.run()
        except Refused:
            # Once more in the slow mode that knows the line of an operation in the backward pass.
            with warnings.catch_warnings(), torch.autograd.set_detect_anomaly(True, False):
                warnings.simplefilter("ignore")
                Evaluation(definition, request, inputs, shapes, strict=True).run()
            raise
        return evaluation.errors.saw_scores

    def keeps_sequences_apart(self) -> bool:
        """Whether a sequence has the same results alone, as the runner takes for granted."""
        definition, batch = self._definition, next(iter(self._sizes))

        def last(name: str, x: Tensor) -> Tensor:
            axis = definition.axes(name).find("b")
            return x if axis < 0 else x.narrow(axis, x.shape[axis] - 1, 1)

        inputs, shapes = self._case(self._sizes)
        whole = self._values(inputs, shapes)
        own = {name: last(name, x) for name, x in inputs.items()}
        try:
            alone = self._values(own, self._case({**self._sizes, batch: 1})[1])
        except Exception:
            return True  # the run names the case, if its constraints allow one
        return all(torch.allclose(last(name, x), alone[name]) for name, x in whole.items())

    def _counts(self, sizes: Sizes) -> Counts:
        counts: Counts = collections.defaultdict(lambda: [0.0, 0.0])

        def observe(operation: Any, args: Any, result: Any) -> None:
            frame: Any = sys._getframe(1)
            while frame.f_code.co_filename.startswith((_TORCH, tracing.__file__)):
                frame = frame.f_back
            own = counts[frame.f_code, frame.f_lasti, operation]
            own[0] += 1
            own[1] += max((x.numel() for x in tensors_in([args, result])), default=0)
            if operations.rule_of(operation) == "matmul":
                own[1] += result.numel() * args[0].shape[-1] / _PRODUCTS_PER_ELEMENT

        self._values(*self._case(sizes), observe)
        return counts

    def _changed(self, name: str) -> tuple[float, Counts]:
        """The counts with another size along one dimension, and the log₂ of the factor."""
        sizes = self._sizes
        twice = {x: 2 * n if x[0] == name[0] else n for x, n in sizes.items()}
        ways = [(1, {name: 2 * sizes[name]}), (-1, {name: max(sizes[name] // 2, 1)}), (1, twice)]
        for log_factor, change in ways:
            try:
                return log_factor, self._counts({**sizes, **change})
            except Exception:  # its constraints rule these sizes out
                continue
        return 1, {}

    def cost(self) -> Json:
        """Its operations and its elements, each as a sum of products of powers of the sizes."""
        base = self._counts(self._sizes)
        changed = {name: self._changed(name) for name in self._sizes}
        cost: Json = {}
        for which, key in enumerate(("operations", "elements")):
            terms: dict[tuple[int, ...], float] = collections.defaultdict(float)
            for call, own in base.items():
                if not own[which]:
                    continue
                powers = tuple(
                    max(0, round(math.log2((other.get(call, own)[which] or 1) / own[which]) / log))
                    for log, other in changed.values()
                )
                terms[powers] += own[which] / math.prod(map(pow, self._sizes.values(), powers))
            cost[key] = [
                {"factor": factor, "powers": dict(zip(self._sizes, powers, strict=True))}
                for powers, factor in terms.items()
            ]
        return cost
