"""Words the verdict of a watch, and its table by layer."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from attncheck._watch.seen import Check, Layer, Seen

_WORDS = {"pass": "PASS", "fail": "FAILED", "unchecked": "NOT CHECKED"}
_CAUSES = {
    "kernel": "the kernel",
    "dtype": "the dtype: its range is too narrow for these values, in a right kernel too",
    "inputs": "the inputs: they were not finite already, so the cause lies before this call",
}
_LAYERS_NAMED = 2


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def _field(label: str, text: str) -> str:
    return f"  {label:<15} {text}\n" if text else ""


def some_layers(names: Collection[str]) -> str:
    more = len(names) - _LAYERS_NAMED
    return ", ".join([*names][:_LAYERS_NAMED]) + (f" and {more} more" if more > 0 else "")


def bad_call(check: Check, cause: str, details: str) -> str:
    direction = "backward" if check.is_backward else "forward"
    layer = check.layer
    return (
        f"BAD CALL {layer.name}  {layer.kernel}  call {check.number}, {direction}\n"
        + _field("at fault", _CAUSES[cause])
        + _field("part", check.part)
        + details
    ).rstrip()


def _gaps_of(layer: Layer, was_refused: bool) -> Iterator[str]:
    if layer.not_finite:
        yield "a tensor held NaN or infinity"
    if was_refused or layer.not_finite or layer.failed:
        return
    if not layer.checked:
        yield "no call was judged"
    elif unjudged := sorted(layer.gradients - layer.shares.keys()):
        yield (
            f"{', '.join(unjudged)} never judged: not computed, or dependent on more of the call "
            "than `pairs` allows"
        )
    if weak := sorted(layer.shares.keys() - layer.proven):
        yield f"the bound of {', '.join(weak)} was always too wide to show a fault"


def gaps(seen: Seen, uncalled: Iterable[str]) -> list[str]:
    lines = [
        f"{_counted(layers.total(), 'call')} of {kernel} in {some_layers(layers)}: {reason}"
        for (kernel, reason), layers in seen.unchecked.items()
    ]
    if not lines and not seen.layers:
        lines.append(
            "no attention call was seen. A compiled graph hides its calls, MultiheadAttention "
            "needs need_weights=False, and a function of your own must be named, as in "
            "watch(attention)"
        )
    lines += [
        f"{name} was never called under a name that a watch can replace: call seen.wrap({name})"
        for name in dict.fromkeys(uncalled)
    ]
    if seen.hidden:
        lines.append(f"{some_layers(seen.hidden)}: compiled, and so hidden from the watch")
    cut_off = [x.name for x in seen.layers if x.is_cut_off]
    if cut_off and any(x.gradients for x in seen.layers):
        lines.append(f"{some_layers(cut_off)}: its inputs want gradients, and its output has none")
    refused = {name for layers in seen.unchecked.values() for name in layers}
    by_reason = defaultdict(list)
    for layer in seen.layers:
        for reason in _gaps_of(layer, layer.name in refused):
            by_reason[reason].append(layer.name)
    return lines + [f"{some_layers(names)}: {reason}" for reason, names in by_reason.items()]


def _headroom(factor: float, tensor: str) -> str:
    if math.isinf(factor):
        return ""
    return f"{factor:.0f}x {tensor}" if factor >= 100 else f"{factor:.2g}x {tensor}"


def _share(layer: Layer, tensor: str) -> str:
    if tensor not in layer.shares:
        return ""
    share = layer.shares[tensor]
    mark = "" if tensor in layer.proven or share > 1 else "?"
    return (f"{share:.2f}" if share < 100 else f"{share:.0e}") + mark


def _table(layers: list[Layer]) -> str:
    tensors = list(dict.fromkeys(name for layer in layers for name in layer.shares))
    first = ["o", "lse", "final_state", "dq", "dk", "dv"]
    tensors.sort(key=lambda x: first.index(x) if x in first else len(first))
    # What all the names start with goes into the heading.
    paths = zip(
        *(x.name.split(".")[:-1] if ":" not in x.name else [] for x in layers), strict=False
    )
    start = ".".join(x[0] for x in itertools.takewhile(lambda x: len({*x}) == 1, paths))
    heading = f"layer in {start}" if start else "layer"
    rows = [[heading, "kernel", "dtype", "checked", "rows", *tensors, "to fp16", "to fp8", ""]]
    for x in layers:
        rows.append(
            [
                x.name.removeprefix(f"{start}."),
                x.kernel,
                x.dtype,
                f"{x.checked} of {x.calls}",
                f"{100 * x.rows / x.checked:.3g}%" if x.checked else "",
                *(_share(x, name) for name in tensors),
                _headroom(*x.headroom("fp16")),
                _headroom(*x.headroom("fp8")),
                "FAILED"
                if x.failed
                else " ".join(["not finite:", *x.not_finite] if x.not_finite else []),
            ]
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def text(seen: Seen) -> str:
    layers = seen.layers
    calls, checked = sum(x.calls for x in layers), sum(x.checked for x in layers)
    rows = sum(x.rows for x in layers) / checked if checked else 1
    passes = "forward and backward" if any(x.gradients for x in layers) else "forward only"
    summary = f"{checked} of {_counted(calls, 'call')} checked in {_counted(len(layers), 'layer')}"
    summary += f", on {100 * rows:.3g}% of their rows" if rows < 1 else ""
    verdict = f"{_WORDS[seen.verdict]} watch" + (f"  {summary}, {passes}\n" if layers else "\n")
    verdict += _field("failed", some_layers([x.name for x in layers if x.failed]))
    verdict += "".join(_field("not checked", gap) for gap in seen.gaps())
    verdict += _field(
        "time",
        f"{seen.seconds:.2f} s, of which the model waited {seen.delay:.2f} s; "
        f"judging took {seen.judging:.2f} s beside it",
    )
    legend = (
        "  Each tensor's column is the share of its bound that it used; ? marks a bound that was\n"
        "  too wide. The last two say how much the largest value could grow before it overflows."
    )
    parts = [f"{_table(layers)}\n{legend}"] if layers else []
    whole = "\n\n".join([*parts, *map(str, seen.bad_calls), verdict.rstrip()])
    return "".join(x if x.isprintable() or x == "\n" else "?" for x in whole)
