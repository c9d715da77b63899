"""Takes a function's results apart, checks their shapes, and stores them for the runner."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from attncheck._binding import BadResult, Binding
from attncheck._declare import Unsupported
from attncheck._states.arrays import agree
from attncheck._worker.frameworks import Framework, Tensor, shown_shape, with_axes

_DTYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32", "float64": "fp32"}

_COARSEST_FIRST = ("bf16", "fp16", "fp32")


def _flattened(result: object) -> Iterator[Any]:
    if isinstance(result, (tuple, list)):
        for item in result:
            yield from _flattened(item)
    else:
        yield result


class Results:
    """Of one call. Those of a dry call are checked, but not stored."""

    def __init__(self, binding: Binding, tensors: Mapping[str, Tensor], arrays: Framework) -> None:
        self._binding = binding
        self._tensors = tensors
        self._lse = binding.declared.get("lse")
        self._buffer: Any = None
        self._arrays = arrays
        self.outputs = [tensors[name] for name in binding.operator.outputs if name in tensors]
        self.gradients = [t for t in tensors.values() if t["of"] and not t["input"]]
        self._upstream = {t["of"]: t for t in tensors.values() if t["of"] and t["input"]}
        if "lse" in self._upstream:  # it is one more output, as far as autograd goes
            if "lse" not in tensors or binding.declared.get("lse_base", "e") != "e":
                raise Unsupported("lse_grad needs the declaration lse, and the base e")
            axes = "".join(x for x in self._lse or "" if x in tensors["lse"]["axes"])
            self.outputs.append(with_axes(tensors["lse"], axes))
            self._upstream["lse"] = with_axes(self._upstream["lse"], axes)
        self.dtypes: dict[str, str] = {}  # of what was stored

    def split(self, result: object, buffer: Any) -> tuple[list[Any], Any]:
        """The outputs, and the tensor after them, if there is one. `buffer` was given as `out`."""
        self._buffer = buffer
        first, *rest = [*_flattened(result), None]
        if buffer is not None and not self._arrays.is_tensor(first):
            first = buffer
        elif buffer is not None and first.shape != buffer.shape:
            first, rest = buffer, [first, *rest]
        values = itertools.chain([first], rest, itertools.repeat(None))
        outputs = [next(values) for _ in self.outputs]
        for spec, value in zip(self.outputs, outputs, strict=True):
            needs = self._binding.operator.needs(spec["name"])
            if value is None and needs and self._binding.bound.keys().isdisjoint(needs):
                raise Unsupported(f"it returns no {spec['name']}")
            self._require_fit(value, spec)
        second = outputs[-1] if "lse" in self._upstream else next(values)
        # FlashMLA's sparse functions return the largest score before the LSE.
        if self._binding.serving.lacks_v and "indices" in self._binding.bound:
            third = next(values)
            second = third if self._arrays.is_tensor(third) else second
        return outputs, second if self._arrays.is_tensor(second) else None

    def store(self, specs: Sequence[Tensor], values: Sequence[Any]) -> None:
        for spec, value in zip(specs, values, strict=True):
            self._require_fit(value, spec)
            # Its place is fp32, unless that can serve as a buffer.
            dtypes = _DTYPES[self._arrays.dtype(value)], spec["dtype"]
            self.dtypes[spec["name"]] = min(dtypes, key=_COARSEST_FIRST.index)
            if self._arrays.request["dry"]:
                continue
            if spec is self.outputs[0] and self._buffer is not None:
                self._require_buffer(value)
                continue
            try:
                self._arrays.store(spec, value.reshape(spec["shape"]) if "shown" in spec else value)
            except Exception as error:  # a lazy or asynchronous result fails only when it is read
                raise BadResult(f"{spec['name']} cannot be read: {error}") from None

    def _require_buffer(self, value: Any) -> None:
        """The buffer is what is judged, so a tensor that is returned beside it must agree."""
        if value is self._buffer:
            return
        a, b = self._arrays.cast(value, self._buffer.dtype), self._buffer
        if not agree(a, b):
            name = self._binding.spelling(self.outputs[0]["name"])
            raise BadResult(f"it returned other values than it left in {name}")

    def store_statistic(self, value: Any) -> dict[str, str]:
        """Stores the second result where it is the declared LSE, else says if it may be one."""
        spec = self._tensors.get(self._binding.operator.with_role("statistic")[0])
        sizes = dict(zip(self.outputs[0]["axes"], self.outputs[0]["shape"], strict=True))
        if value is not None and len(value.shape) == len(sizes) and value.shape[-1] == 1:
            value = value[..., 0]  # as keepdim=True leaves it
        if spec and self._lse:
            axes = "".join(x for x in self._lse if x in sizes)  # packed tensors have no batch
            self.store([with_axes(spec, axes)], [value])
        elif value is not None and self._lse is None:
            for order in itertools.permutations("bht"):
                if list(value.shape) == [sizes[x] for x in order if x in sizes]:
                    return {"lse": "".join(order)}
            return {"unjudged": f"its second result, of the shape {list(value.shape)}, is no LSE"}
        return {}

    def require_upstream_dtype(self, output: Tensor) -> None:
        if self.dtypes[output["name"]] not in (self._upstream[output["name"]]["dtype"], "fp32"):
            raise Unsupported(
                f"autograd gives a kernel the gradient of {output['name']} in that tensor's dtype"
            )

    def upstream(self) -> list[Any]:
        """The gradient that arrives at each output. Raises Unsupported."""
        for output in self.outputs:
            self.require_upstream_dtype(output)
        return [self._arrays.tensor(self._upstream[output["name"]]) for output in self.outputs]

    def _require_fit(self, value: Any, spec: Tensor) -> None:
        name = spec["name"]
        if not self._arrays.is_tensor(value):
            kind = "None" if value is None else f"a {type(value).__name__}"
            raise BadResult(
                f"it returned {kind} for {name}, where a tensor of {self._arrays.name} belongs"
            )
        if list(value.shape) != shown_shape(spec):
            raise BadResult(
                f"{name} has the shape {list(value.shape)}, "
                f"and should have [{', '.join(spec.get('shown', spec['axes']))}] = "
                f"{shown_shape(spec)}"
            )
        # Nothing tells a function the case's dtype when all its inputs are fp8.
        dtype = self._arrays.dtype(value)
        is_fp8 = self._tensors.get("q", {}).get("dtype") == "fp8"
        if is_fp8 and dtype not in ("float32", "float64", self._arrays.request["dtype"]):
            raise Unsupported(f"beside an fp8 q, it returns {dtype}")
        if dtype not in _DTYPES:
            raise BadResult(f"{name} has the dtype {dtype}")
