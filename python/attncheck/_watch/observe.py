"""Makes a watched call, and hands a part of it and of its gradients to the judge."""

from __future__ import annotations

import contextlib
import math
import os
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from attncheck._watch import score_mod
from attncheck._watch.call import Arguments, Call, Form, Unreadable, flattened
from attncheck._watch.dropout import Dropout
from attncheck._watch.gradients import Taps, told_apart
from attncheck._watch.judge import Judge
from attncheck._watch.layers import Layers, frames
from attncheck._watch.part import Part, Place
from attncheck._watch.seen import Check, Layer, Seen
from attncheck._watch.workloads import Shape

_TRACED = "it was traced, as by torch.compile, and the calls in a compiled graph are hidden"
_DTYPES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_ANYWHERE = (None, None)


@dataclass
class Target:
    """A function that is watched. Without `read`, only the watched calls inside it are checked."""

    name: str
    function: Callable[..., Any]
    read: Callable[[Arguments], Call] | None
    # Whether it rounds as the watched functions that it calls do, since it declares nothing else.
    inherits_profile: bool = True
    compiled_from: Callable[..., Any] | None = None


@dataclass
class _Frame:
    """A watched call that is under way, with the profiles of those inside it."""

    is_read: bool
    inner: list[str] = field(default_factory=list)


@contextlib.contextmanager
def _unobserved() -> Iterator[None]:
    """Modes that count or record operations, as selective checkpointing does, see none of ours."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        yield


def _require_values(tensors: list[Any]) -> None:
    if torch.jit.is_tracing() or any(map(torch._subclasses.fake_tensor.is_fake, tensors)):
        raise Unreadable(_TRACED)
    for x in tensors:
        if type(x) not in _PLAIN or x.is_nested or x.is_meta:
            kind = "nested" if x.is_nested else "meta" if x.is_meta else type(x).__name__
            raise Unreadable(f"it has {kind} tensors")
        if torch._C._functorch.is_functorch_wrapped_tensor(x):
            raise Unreadable("it runs under torch.func or vmap")
        if x.is_cuda and torch.cuda.is_current_stream_capturing():
            raise Unreadable("it was captured in a CUDA graph, whose replays are hidden")


def _largest(tensors: Mapping[str, Any]) -> dict[str, float]:
    """The largest size in each tensor, NaN if there is one. It waits for the device once."""
    wide = {name: x.detach() for name, x in tensors.items() if x.element_size() > 1 and x.numel()}
    ends = [torch.stack(torch.aminmax(x)).abs().max().double() for x in wide.values()]
    return dict(zip(wide, torch.stack(ends).tolist(), strict=True)) if ends else {}


class Observer:
    """Decides which calls are checked. A failure of its own never reaches the model."""

    def __init__(
        self, seen: Seen, judge: Judge, budget: float, pairs: float, ignored: set[str]
    ) -> None:
        self.seen, self.judge, self.pairs, self.ignored = seen, judge, pairs, ignored
        self._budget = budget
        self._layers = Layers()
        self._process: int | None = os.getpid()
        self._local = threading.local()

    def stop(self) -> None:
        self._process = None
        with self.seen.lock:
            self.seen.hidden = self._layers.hidden()

    @property
    def is_open(self) -> bool:
        """A forked process, such as a data loader's, is not watched."""
        return self._process == os.getpid()

    def _layer_name(self) -> str:
        with self.seen.lock:
            return self._layers.current()

    @contextlib.contextmanager
    def guarded(self, kernel: str, layer: str) -> Iterator[None]:
        """Around our own work, whose time counts against the budget."""
        started = time.perf_counter()
        try:
            with _unobserved():
                yield
        except Unreadable as error:
            self.seen.add_unchecked(kernel, layer, str(error))
        except Exception as error:
            self.seen.add_unchecked(kernel, layer, f"attncheck could not read it: {error!r}")
        finally:
            self.seen.add_delay(time.perf_counter() - started)

    def is_due(self, layer: Layer, kind: object) -> bool:
        with self.seen.lock:
            is_new = kind not in layer.kinds
            layer.kinds.add(kind)
            return is_new or layer.lacks_backward() or self.seen.has_time(self._budget)

    def _stack(self) -> list[_Frame]:
        stack: list[_Frame] = vars(self._local).setdefault("stack", [])
        return stack

    def note_traced(self, kernel: str) -> None:
        if self.is_open and not any(frame.is_read for frame in self._stack()):
            self.seen.add_unchecked(kernel, self._layer_name(), _TRACED)

    def call(self, target: Target, arguments: Arguments) -> Any:
        stack = self._stack()
        if not self.is_open:
            return target.function(*arguments[0], **arguments[1])
        if stack and stack[-1].is_read:
            return self._inner_call(target, arguments, stack[-1])
        name, watched = self._layer_name(), None
        with self.guarded(target.name, name):
            self.seen.called(target.compiled_from or target.function)
            if target.read is not None:
                watched = self._prepare(target, arguments, name)
        stack.append(frame := _Frame(is_read=watched is not None))
        try:
            args, kwargs = watched.arguments if watched else arguments
            result = target.function(*args, **kwargs)
            if watched and self.is_open:
                with self.guarded(target.name, name):
                    result = watched.finish(result, frame.inner if target.inherits_profile else [])
        finally:
            stack.pop()
        if stack:
            stack[-1].inner.append("default")
        if target.read is None and not frame.inner:
            self.seen.add_unchecked(target.name, name, "it calls no function that is watched")
        return result

    def _inner_call(self, target: Target, arguments: Arguments, outer: _Frame) -> Any:
        """It is checked as a part of the call around it."""
        self.seen.called(target.compiled_from or target.function)
        with contextlib.suppress(Exception), _unobserved():
            outer.inner += [target.read(arguments).form.profile] if target.read else []
        return target.function(*arguments[0], **arguments[1])

    def _prepare(self, target: Target, arguments: Arguments, name: str) -> _Forward | None:
        assert target.read is not None
        tensors = [*filter(torch.is_tensor, flattened([arguments[0], [*arguments[1].values()]]))]
        # Inductor traces attention of its own, as patterns to look for.
        if torch.compiler.is_compiling() and any(
            f"_inductor{os.sep}" in x.f_code.co_filename and "pattern" in x.f_code.co_filename
            for x in frames()
        ):
            return None
        _require_values(tensors)
        arguments = told_apart(arguments)
        call = target.read(arguments)
        if call.inputs[call.form.operator.required[0]].numel() == 0:
            return None
        return _Forward(self, call, arguments, name)


class _Sender:
    """Sends the forward and the backward pass of one call. It holds only copies."""

    def __init__(
        self, observer: Observer, form: Form, layer: Layer, shape: Shape, whole: Part
    ) -> None:
        self.observer, self.form, self.layer, self.whole = observer, form, layer, whole
        self.number, self.shape = layer.calls, shape
        self.device = "host"
        self.part: Part | None = None  # None: the call is not checked
        self.tensors: dict[str, Any] = {}
        self.score_mod = b""  # its recording for that part

    def note_sizes(self, tensors: Mapping[str, Any], prefix: str = "") -> str | None:
        """Returns the first of them that is not finite."""
        used = {x: self.form.view(x, y) for x, y in tensors.items() if self.whole.is_all_used(x)}
        sizes = _largest(used)
        self.observer.seen.add_sizes(self.layer, {prefix + x: y for x, y in sizes.items()})
        return next((name for name, size in sizes.items() if not math.isfinite(size)), None)

    def send(self, gradients: Mapping[str, Any], inputs: list[str]) -> None:
        """`inputs` are those whose gradients are among `gradients`."""
        assert self.part is not None
        form, orders = self.form, []
        for name, x in self.tensors.items():
            is_free = form.operator.suffix(name) is not None or name in form.operator.activations
            axes = form.axes(name, x.dim()) if is_free else ""
            orders += [f"{name}={axes}"] if axes else []
        request = {
            "op": form.operator.name,
            "kernel": form.kernel,
            "device": self.device,
            "profile": form.profile,
            "case": " ".join([*form.options, f"grad={'+'.join(inputs) or 'none'}"]),
            "layout": ",".join([form.layout, *orders]),
            "sample": self.part.sample // self.part.step,
            "score_mod": self.score_mod,
            "unread": [x for x in form.unread if x not in self.observer.ignored],
        }
        check = Check(
            self.layer, self.number, bool(inputs), self.part.describe(), self.part.share, self.shape
        )
        self.observer.judge.submit(check, request, {**self.tensors, **gradients})


class _Forward:
    """Lives for as long as the call runs."""

    def __init__(self, observer: Observer, call: Call, arguments: Arguments, name: str) -> None:
        self._observer, self._call, self.arguments = observer, call, arguments
        form, whole = call.form, Part(call.form, call.inputs)
        first = call.inputs[form.operator.required[0]]
        if first.dtype not in _DTYPES:
            raise Unreadable(f"it is in {first.dtype}, and only fp32, fp16 and bf16 can be judged")
        self._taps = Taps(call.inputs)
        rates = [x.partition("=")[2] for x in form.options if x.startswith("dropout=")]
        self._dropout = Dropout(call) if any(map(float, rates)) else None
        is_decoding = whole.sizes.get("tq", whole.sizes.get("t")) == 1
        layer, shape = observer.seen.add_call(name, form, _DTYPES[first.dtype], whole.sizes)
        self._sender = sender = _Sender(observer, form, layer, shape, whole)
        sender.device = "cuda" if first.is_cuda else "host"
        # Before the call, which may overwrite a state.
        self._lost = sender.note_sizes(call.inputs)
        # Of an option's number, only its sign and whether it is 0 make another kind of call.
        options = re.sub(r"\d[\d.]*", lambda x: str(float(x[0]) > 0), " ".join(form.options))
        mod = getattr(call.score_mod, "__code__", type(call.score_mod))
        self._kind = (id(shape), options, mod, *call.inputs, is_decoding, bool(self._taps.edges))
        if observer.is_due(layer, self._kind):
            self._take(_ANYWHERE)

    def _take(self, place: Place) -> None:
        sender, pairs = self._sender, self._observer.pairs
        # Checkpointing repeats a call in the backward pass.
        turn = sender.layer.next_turn((self._kind, torch._C._current_graph_task_id() < 0))
        if recording := self._recorded_score_mod():
            pairs = min(pairs, score_mod.MOST_PAIRS)
            part = sender.whole.within(pairs, turn, place, recording.reads_the_batch())
            part.step = part.sample
            queries, keys = range(0, part.sizes["tq"], part.step), range(part.sizes["tk"])
            sender.score_mod = recording.of_part(part.sequences, part.heads, queries, keys)
        else:
            part = sender.whole.within(pairs, turn, place)
        sender.tensors, sender.part = part.cut_inputs(self._call.inputs), part

    def _recorded_score_mod(self) -> score_mod.Recording | None:
        call, layer = self._call, self._sender.layer
        if call.score_mod is None:
            return None
        recording, captured = score_mod.record(call.score_mod, call.inputs["q"].device)
        learned = [x for x in captured if x.requires_grad and torch.is_grad_enabled()]
        if any(x is y for x in learned for y in call.inputs.values()):
            raise Unreadable("its score_mod reads q, k or v, which adds to their gradients")
        if learned:
            reason = "the gradient of a tensor that its score_mod reads is not judged"
            self._observer.seen.add_unchecked(layer.kernel, layer.name, reason)
        return recording

    def finish(self, result: Any, inner_profiles: list[str]) -> Any:
        """Returns what the model gets."""
        call, sender = self._call, self._sender
        form = call.form
        form.profile = "+".join(dict.fromkeys("+".join([form.profile, *inner_profiles]).split("+")))
        outputs = call.outputs(result)
        if not torch.is_tensor(outputs.get(form.operator.outputs[0])):
            raise Unreadable("it returned no tensor")
        lost_output = sender.note_sizes(outputs)
        # Sampling must not step over the call in which a NaN first appears.
        if (lost := self._lost or lost_output) and sender.layer.note_not_finite(lost):
            self._take(sender.whole.locate(lost, (call.inputs | outputs)[lost]))
        if part := sender.part:
            sender.tensors |= {name: part.cut(name, x) for name, x in outputs.items()}
            if self._dropout:
                sender.tensors["keep"] = self._dropout.mask(part)
            sender.send({}, [])
        if not self._taps.edges:
            return result
        wanting = {name: call.inputs[name] for name in self._taps.edges}
        backward = _Backward(sender, wanting, self._taps.unwanted)
        main = {name: x for name, x in outputs.items() if name in form.operator.outputs}
        sender.layer.is_cut_off |= outputs[form.operator.outputs[0]].grad_fn is None
        return self._taps.attach(result, main, backward.receive)


class _Backward:
    """Lives in the hooks of a call's tensors, and so holds none of those."""

    def __init__(
        self, sender: _Sender, inputs: Mapping[str, Any], unwanted: Callable[[], set[str]]
    ) -> None:
        self._sender, self._inputs, self._unwanted = sender, list(inputs), unwanted
        part = sender.part
        self._whole = [name for name, x in inputs.items() if part and part.has_gradient(name, x)]
        self._gradients: dict[str, Any] = {}
        self._wanted: set[str] = set()  # the inputs whose gradients the pass asks for
        self._arrived: set[str] = set()
        self._task: int | None = None  # the backward pass that is under way
        self._has_others = self._is_differentiable = False

    def _guarded(self) -> contextlib.AbstractContextManager[None]:
        layer = self._sender.layer
        return self._sender.observer.guarded(layer.kernel, layer.name)

    def receive(self, name: str, gradient: Any) -> None:
        """Of an input, an output, or without a name of any further result."""
        sender = self._sender
        if gradient is None or not sender.observer.is_open:
            return
        with self._guarded():
            if (task := torch._C._current_graph_task_id()) != self._task:
                self._task, self._gradients, self._has_others = task, {}, False
                self._wanted, self._arrived = {*self._inputs} - self._unwanted(), set()
                torch.autograd.Variable._execution_engine.queue_callback(self._finish)
            self._arrived.add(name)
            _require_values([gradient])
            if not name:
                self._has_others |= bool(gradient.any())
                return
            if sender.note_sizes({name: gradient}, "d"):
                sender.layer.note_not_finite(f"d{name}")
            if sender.part and (name in self._whole or name not in self._inputs):
                term = sender.part.cut(name, gradient)
                earlier = self._gradients.get(f"d{name}")
                self._gradients[f"d{name}"] = term if earlier is None else earlier + term

    def _finish(self) -> None:
        """At the end of a backward pass, in the order in which that reached the calls."""
        sender, gradients, self._gradients = self._sender, self._gradients, {}
        if not sender.observer.is_open:
            return
        with self._guarded():
            if self._is_differentiable:
                raise Unreadable("after create_graph, its gradients may be of the second order")
            self._is_differentiable = torch.is_grad_enabled()
            sender.observer.seen.add_backward(sender.layer, self._wanted, sender.part is not None)
            inputs = [name for name in self._whole if f"d{name}" in gradients]
            if self._has_others:
                raise Unreadable("a gradient arrived at a further result, such as the LSE")
            if owed := self._wanted - self._arrived:
                reason = f"it gave no gradient for {', '.join(sorted(owed))}"
                sender.observer.seen.add_unchecked(sender.layer.kernel, sender.layer.name, reason)
            if not inputs:
                return
            first, *states = sender.form.operator.outputs
            if f"d{first}" not in gradients:
                if not any(f"d{x}" in gradients for x in states):
                    raise Unreadable("its output was changed in place, which hides its gradient")
                gradients[f"d{first}"] = torch.zeros_like(sender.tensors[first])
            sender.send(gradients, inputs)
