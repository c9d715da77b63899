"""Taps the gradients that one call sends to its inputs, apart from what else uses those."""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.utils._pytree import tree_map

from attncheck._watch.call import Arguments, flattened

Receive = Callable[[str, Any], None]

# Of the nodes that are ready, autograd runs the one with the highest number.
_RUNS_AT_ONCE = 1 << 62


def told_apart(arguments: Arguments) -> Arguments:
    """Where one tensor is given twice, as in f(x, x, x), each place gets a view of its own."""
    args, kwargs = arguments
    counts = Counter(id(x) for x in (*args, *kwargs.values()) if getattr(x, "requires_grad", False))
    # So their gradients are added in the usual order, which gives the same bits.
    numbers = itertools.count(_RUNS_AT_ONCE, -1)

    def own(x: Any) -> Any:
        if counts[id(x)] < 2 or not torch.is_grad_enabled():
            return x
        view = x.view_as(x)
        view.grad_fn._set_sequence_nr(next(numbers))
        return view

    return tuple(map(own, args)), {name: own(x) for name, x in kwargs.items()}


def _pass_on(receive: Receive, name: str, at: int, gradients: Any, *_: Any) -> None:
    receive(name, gradients[at])


def _is_wanted(node: Any) -> bool:
    try:
        return bool(torch._C._will_engine_execute_node(node))
    except RuntimeError:  # which it raises for a leaf that autograd.grad was asked for
        return True


def _has_graph(x: Any) -> bool:
    return getattr(x, "grad_fn", None) is not None


class Taps:
    """Made just before the call. It adds nothing to the graph but hooks."""

    def __init__(self, inputs: Mapping[str, Any]) -> None:
        self.edges = {
            name: torch.autograd.graph.get_gradient_edge(x)[:2]
            for name, x in inputs.items()
            if torch.is_grad_enabled() and getattr(x, "requires_grad", False)
        }
        self._reached: set[str] = set()  # the inputs that the call's graph leads to
        self._first_node = torch.autograd._get_sequence_nr()

    def unwanted(self) -> set[str]:
        """The inputs whose gradients the backward pass that is under way does not ask for."""
        return {name for name in self._reached if not _is_wanted(self.edges[name][0])}

    def attach(self, result: Any, outputs: Mapping[str, Any], receive: Receive) -> Any:
        """Returns the result to pass on. What is in it beside `outputs` has the name "".

        An input that the call uses several times receives its gradient in as many terms.
        """
        results = [x for x in flattened([result, *outputs.values()]) if _has_graph(x)]
        inside = self._tap_inputs([x.grad_fn for x in results], receive)
        names = {id(x): name for name, x in outputs.items()}
        views = {}
        for key, x in {id(x): x for x in results}.items():
            # A result that another is made of, as o of the weights, gets that one's gradient too.
            if (x.grad_fn, x.output_nr) in inside:
                x = views[key] = x.view_as(x)
            # The node's hooks run after the tensor's, which may change the gradient.
            hook = functools.partial(_pass_on, receive, names.get(key, ""), x.output_nr)
            x.grad_fn.register_prehook(hook)
        return tree_map(lambda x: views.get(id(x), x), result) if views else result

    def _tap_inputs(self, nodes: list[Any], receive: Receive) -> set[Any]:
        """Walks back from these nodes through those that the call made, and returns their edges."""
        visited = {None, *(node for node, _ in self.edges.values())}
        inside = set()
        while nodes:
            node = nodes.pop()
            if node in visited or node._sequence_nr() < self._first_node:
                continue
            visited.add(node)
            for at, edge in enumerate(node.next_functions):
                inside.add(edge)
                nodes.append(edge[0])
                for name in (x for x, y in self.edges.items() if y == edge):
                    self._reached.add(name)
                    node.register_hook(functools.partial(_pass_on, receive, name, at))
        return inside
