"""What a watch has seen, by layer, and the verdict that it earns."""

from __future__ import annotations

import math
import os
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from attncheck._declare import UsageError
from attncheck._watch import report, workloads
from attncheck._watch.call import Form

_LEAST_SECONDS = 10  # of a block, for its budget: a short one is checked whole
_LARGEST = {"fp16": 65504.0, "fp8": 448.0}  # e4m3


@dataclass
class Layer:
    """The calls that one module made of one kernel in one dtype."""

    name: str
    kernel: str
    dtype: str
    calls: int = 0
    checked: int = 0  # calls of which a part or all was judged
    failed: bool = False
    # The largest share of its bound that each tensor used. Above 1 fails.
    shares: dict[str, float] = field(default_factory=dict)
    largest: dict[str, float] = field(default_factory=dict)  # the largest finite size in each

    # The rest is the watch's own.
    op: str = field(default="", repr=False)
    operands: tuple[str, ...] = field(default=(), repr=False)  # what a kernel may keep in fp8
    first_turn: int = field(default=0, repr=False)  # which part of a large call comes first
    turns: Counter[object] = field(default_factory=Counter, repr=False)  # taken, by kind of call
    is_cut_off: bool = field(default=False, repr=False)  # from autograd, in some call
    kinds: set[object] = field(default_factory=set, repr=False)  # of the calls that were checked
    rows: float = field(default=0, repr=False)  # the shares of those calls, added up
    proven: set[str] = field(default_factory=set, repr=False)  # judged within a bound that is tight
    gradients: set[str] = field(default_factory=set, repr=False)  # that a backward pass was for
    took_backward: bool = field(default=False, repr=False)
    not_finite: Counter[str] = field(default_factory=Counter, repr=False)
    # For each size of heads and channels: the largest of all sizes, and the options.
    shapes: dict[object, workloads.Shape] = field(default_factory=dict, repr=False)

    def headroom(self, dtype: Literal["fp16", "fp8"]) -> tuple[float, str]:
        """By which factor its values could grow before one overflows, and which one that is."""
        sizes = {x: y for x, y in self.largest.items() if dtype == "fp16" or x in self.operands}
        name = max(sizes, key=sizes.__getitem__, default="")
        return (_LARGEST[dtype] / sizes[name] if sizes.get(name) else math.inf), name

    def next_turn(self, kind: object) -> int:
        """Kinds of call that alternate would each get only some parts, if they shared a count."""
        self.turns[kind] += 1
        return self.first_turn + self.turns[kind] - 1

    def lacks_backward(self) -> bool:
        return bool(self.gradients) and not self.took_backward

    def note_not_finite(self, tensor: str) -> bool:
        """Returns whether it is the first time."""
        self.not_finite[tensor] += 1
        return self.not_finite.total() == 1


class Check(NamedTuple):
    """One pass of one call, on its way to the judge."""

    layer: Layer
    number: int  # of the call in its layer, from 1
    is_backward: bool
    part: str
    share: float
    shape: workloads.Shape


@dataclass(frozen=True)
class BadCall:
    layer: str
    kernel: str
    number: int  # of the call in its layer, from 1
    is_backward: bool
    cause: Literal["inputs", "dtype", "kernel"]
    dump: Path | None
    text: str

    def __str__(self) -> str:
        return self.text


class Seen:
    """What `watch` yields. Its verdict is there once the block has ended."""

    def __init__(self) -> None:
        self.layers: list[Layer] = []
        # The first bad call. If its kernel was not at fault, also the first one whose kernel was.
        self.bad_calls: list[BadCall] = []
        # For each kernel and reason, how many calls of each layer could not be checked.
        self.unchecked: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
        self.hidden: list[str] = []  # attention layers whose calls a compiled graph hides
        self.lock = threading.RLock()
        self.seconds = 0.0  # of the block
        self.delay = 0.0  # of those, how many the model waited for the watch
        self.judging = 0.0  # the seconds of the judge, most of them beside the model
        self._by_key: dict[tuple[str, str, str], Layer] = {}
        self._uncalled: dict[int, str] = {}  # the names of functions, by their id
        self._started = time.perf_counter()
        self._has_ended = False
        self._wrap: Callable[[Any], Any] | None = None

    @property
    def verdict(self) -> Literal["pass", "fail", "unchecked"]:
        if not self._has_ended:
            raise UsageError("a watch has its verdict after its block has ended")
        if any(layer.failed for layer in self.layers):
            return "fail"
        return "unchecked" if self.bad_calls or self.gaps() else "pass"

    @property
    def ok(self) -> bool:
        return self.verdict == "pass"

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return report.text(self) if self._has_ended else "<a watch that has not ended>"

    def wrap(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """A watched stand-in for any callable, such as a local function or a Function's `apply`."""
        if self._wrap is None or self._has_ended:
            raise UsageError("wrap is for use inside the block")
        wrapped: Callable[..., Any] = self._wrap(function)
        return wrapped

    def save_workloads(self, path: str | os.PathLike[str]) -> None:
        """Writes the layers' shapes as cases, for `verify --model` and `repro`."""
        with self.lock:
            workloads.save(Path(path), self.layers)

    def gaps(self) -> list[str]:
        """Why it is no pass, although no kernel need have failed."""
        with self.lock:
            return report.gaps(self, self._uncalled.values())

    # The rest is for the watch itself, which calls it from any thread.

    def begin(self, wrap: Callable[[Any], Any]) -> None:
        self._wrap, self._started = wrap, time.perf_counter()

    def end(self, stopped: float) -> None:
        """`stopped` is when the block was left, and began to wait for the judge."""
        self.delay += time.perf_counter() - stopped
        self._wrap, self._has_ended = None, True
        self.seconds = time.perf_counter() - self._started

    def has_time(self, budget: float) -> bool:
        own = time.perf_counter() - self._started - self.delay
        return self.delay + self.judging < budget * max(own, _LEAST_SECONDS)

    def wants_dump(self, cause: str) -> bool:
        causes = [x.cause for x in self.bad_calls]
        return bool(cause) and (not causes or (cause == "kernel" and cause not in causes))

    def expect(self, function: object, name: str) -> None:
        with self.lock:
            self._uncalled[id(function)] = name

    def called(self, function: object) -> None:
        with self.lock:
            self._uncalled.pop(id(function), None)

    def add_delay(self, seconds: float) -> None:
        with self.lock:
            self.delay += seconds

    def add_unchecked(self, kernel: str, layer: str, reason: str) -> None:
        with self.lock:
            self.unchecked[kernel, reason][layer] += 1

    def add_call(
        self, name: str, form: Form, dtype: str, sizes: Mapping[str, int]
    ) -> tuple[Layer, workloads.Shape]:
        with self.lock:
            if (layer := self._by_key.get((name, form.kernel, dtype))) is None:
                layer = self._by_key[name, form.kernel, dtype] = Layer(name, form.kernel, dtype)
                layer.op, layer.first_turn = form.operator.name, len(self.layers)
                layer.operands = tuple(form.operator.with_role("query", "key", "value"))
                self.layers.append(layer)
            layer.calls += 1
            own = tuple(size for x, size in sizes.items() if x not in workloads.VARYING)
            shape = layer.shapes.setdefault(own, workloads.Shape())
            shape.add_sizes({x: sizes[x] for x in form.operator.dimensions if x in sizes})
            return layer, shape

    def add_sizes(self, layer: Layer, sizes: Mapping[str, float]) -> None:
        with self.lock:
            for name, size in sizes.items():
                if math.isfinite(size):
                    layer.largest[name] = max(layer.largest.get(name, 0), size)

    def add_backward(self, layer: Layer, inputs: Iterable[str], is_taken: bool) -> None:
        with self.lock:
            layer.gradients |= {f"d{name}" for name in inputs}
            layer.took_backward |= is_taken

    def add_verdict(self, check: Check, reply: Mapping[str, Any], seconds: float) -> None:
        layer, cause = check.layer, reply.get("cause")
        with self.lock:
            self.judging += seconds
            if "error" in reply:
                self.add_unchecked(layer.kernel, layer.name, reply["error"])
            if cause is None:
                return
            if not check.is_backward and reply["tensors"]:
                layer.checked += 1
                layer.rows += check.share
            layer.failed |= cause == "kernel"
            check.shape.add_options(reply["options"])
            self.add_sizes(layer, reply.get("largest", {}))
            for name, judged in reply["tensors"].items():
                layer.shares[name] = max(layer.shares.get(name, 0), judged["share"])
                layer.proven |= set() if judged["weak"] else {name}
            if self.wants_dump(cause):
                dump = Path(reply["dump"]) if os.path.exists(reply.get("dump", "")) else None
                text = report.bad_call(check, cause, reply.get("text", ""))
                where = (layer.name, layer.kernel, check.number, check.is_backward)
                self.bad_calls.append(BadCall(*where, cause, dump, text))
