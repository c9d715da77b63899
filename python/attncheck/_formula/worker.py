"""The worker process of a formula: harness/formula.cpp is the runner's side."""

from __future__ import annotations

import ctypes
import math
import mmap
import os
import traceback
from collections.abc import Callable
from typing import Any

import torch

from attncheck._declare import UsageError
from attncheck._formula import description_of, flex, signature
from attncheck._formula.arithmetic import Tensor
from attncheck._formula.evaluation import Definition, Evaluation
from attncheck._formula.signature import Json
from attncheck._formula.tracing import Refused
from attncheck._formula.trial import Trial
from attncheck._formula.variants import variants

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # of <malloc.h>
_OWN_FOLDERS = os.path.dirname(os.path.dirname(__file__)), os.path.dirname(torch.__file__)


def _failure(error: Exception) -> Json:
    if isinstance(error, MemoryError) or "can't allocate memory" in str(error):
        return {"status": "out_of_memory", "message": str(error)}
    frames = traceback.extract_tb(error.__traceback__)
    users = [x for x in frames if not x.filename.startswith(_OWN_FOLDERS)]
    # Autograd also raises for what the formula did earlier, as for a tensor changed in place.
    in_torch = frames[-1].filename.startswith(_OWN_FOLDERS[1]) or "flex" in frames[-1].filename
    if not (users or in_torch or isinstance(error, Refused)):
        return {"status": "internal", "message": "".join(traceback.format_exception(error))}
    cause = str(error) if isinstance(error, Refused) else f"{type(error).__name__}: {error}"
    lines = "".join(traceback.format_list(users[-3:])).rstrip()
    if isinstance(error, Refused) and not users:
        own = tuple(f'  File "{x}' for x in _OWN_FOLDERS)
        lines = "".join([x for x in error.forward_stack if not x.startswith(own)][-1:])
    return {"status": "usage", "message": f"{cause}\n{lines}".rstrip()}


def _premise(option: Json, value: str) -> str:
    """A number stands for all but the default, since shrinking reaches unlisted ones."""
    name, default = option["name"], option["choices"][0]
    return f"{name}!={default}" if option["numeric"] and value != default else f"{name}={value}"


class FormulaServer:
    """Raises UsageError for a function that is no formula, or is described wrongly."""

    def __init__(self, function: Callable[..., Any], setup: Json) -> None:
        if (description := description_of(function)) is None:
            raise UsageError("it is no formula: put @attncheck.formula(...) above the function")
        builtins = {x["name"]: x for x in setup["operators"]}
        self._declared = signature.declaration(function, description, builtins)
        self._definition = Definition(function, self._declared)
        self._mods = flex.mods_of(function)
        torch.set_default_dtype(torch.float64)
        torch.set_num_threads(1)
        # Each operation frees a few matrices, whose pages are slow to get anew.
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 256 << 20)
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 32 << 20)

    def declaration(self) -> Json:
        return {"status": "ok", "may_be_bias": self._mods is not None, **self._declared}

    def answer(self, request: Json, file: int | None) -> Json:
        try:
            if file is None:
                return self._try(request["trial"])
            return self._evaluate(request, mmap.mmap(file, 0))
        except Exception as error:
            return _failure(error)

    def _try(self, keys: dict[str, str]) -> Json:
        definition, own = self._definition, dict(self._declared["signature"])
        trial = Trial(definition, keys)
        has_scores = trial.require_soundness()
        one_sequence = f"{own['dimensions'][0]['name']}=1"
        always_mixes = not trial.keeps_sequences_apart()
        added = [one_sequence] * always_mixes
        options = {x["name"]: x for x in own["options"]}
        for change in variants(own, keys, definition.options_read()):
            other = Trial(definition, keys | change)
            if not other.can_make_inputs():
                continue
            values = {name: x for name, x in change.items() if name in options}
            try:
                other.require_soundness()
            except Exception as error:
                failure, case = _failure(error), " ".join(map("=".join, values.items()))
                return failure | {"message": f"with {case}, {failure['message']}"}
            if not (always_mixes or other.keeps_sequences_apart()):
                premises = [_premise(options[name], x) for name, x in values.items()]
                if not any(f"{x}->{one_sequence}" in added for x in premises):
                    added.append("->".join([*premises, one_sequence]))
        own["constraints"] = " ".join([own["constraints"], *added])
        found = {"signature": own, "has_scores": has_scores}
        return {"status": "ok", **found, **trial.cost()}

    def _evaluate(self, request: Json, memory: mmap.mmap) -> Json:
        definition = self._definition
        definition.has_scores = request["has_scores"]
        numbers = torch.frombuffer(memory, dtype=torch.float64)

        def tensor(name: str, place: Json, part: int = 0) -> Tensor:
            """In the file, with the axes in the formula's order."""
            order, count = definition.permutation(name), math.prod(place["shape"])
            flat = numbers.narrow(0, place["start"] + part * count, count)
            return flat.view(place["shape"][: len(order)]).permute(order)

        dtypes = {"bool": torch.bool, "int32": torch.int64}
        inputs = {
            name: tensor(name, place)
            .to(dtypes.get(definition.operands[name]["dtype"], torch.float64))
            .contiguous()
            for name, place in request["inputs"].items()
        }
        places = dict(request["results"])
        place_of_bias = places.pop("bias") if self._mods else None
        shapes = {name: list(tensor(name, place).shape) for name, place in places.items()}
        evaluation = Evaluation(definition, request, inputs, shapes)
        if self._mods and place_of_bias:
            bias = self._mods.as_bias(tensor("bias", place_of_bias).shape, evaluation.errors)
            if bias is not None:
                tensor("bias", place_of_bias).copy_(bias)
                return {"status": "ok", "bias": True}
            evaluation = Evaluation(definition, request, inputs, shapes)
        results = {}
        for name, x in evaluation.run().items():
            for part, values in enumerate((x.value, x.sigma, x.systematic)):
                tensor(name, places[name], part).copy_(values)
            results[name] = {"coherence": x.coherence, "may_overflow": x.may_overflow}
        return {"status": "ok", "results": results}
