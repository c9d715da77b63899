"""Chooses the values of options with which a formula is tried, within its conditions."""

from __future__ import annotations

import itertools
import operator
import re
from collections.abc import Collection, Iterator, Mapping

from attncheck._formula.signature import Json

Keys = Mapping[str, str]

_MOST_VALUES = 16  # of one option
_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


def _number(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None


def _holds(clause: str, keys: Keys) -> bool | None:
    """As in fixtures/where.cpp, which has accepted the clause. None if it is about other keys."""
    *premises, last = clause.split("->")
    if not all(_holds(x, keys) for x in premises):
        return True
    subject, relation, listed = re.split(r"([<>=!]+)", last, maxsplit=1)
    key, _, modulus = subject.partition("%")
    if key not in keys:
        return None
    left = keys[key]
    if modulus:
        divisor = int(keys.get(modulus, modulus))
        if divisor == 0:
            return False
        left = str(int(left) % divisor)
    is_size, number = left.isdigit(), _number(left)
    rights = [keys.get(x, x) if is_size else x for x in listed.split(",") if x]
    if relation in _ORDERS:
        # Of a value such as the default scale, only this is known: it is positive, and not large.
        number = 1e-9 if number is None else number
        return any(_ORDERS[relation](number, float(x)) for x in rights)
    matches = any(x == left or (number is not None and _number(x) == number) for x in rights)
    return matches != (relation == "!=")


def _values(option: Json) -> list[str]:
    choices: list[str] = option["choices"]
    if option["name"] == "scale" and choices[0] == "default":
        return choices[:2]  # the usual scales include 0, which is no ordinary input
    count = min(len(choices), _MOST_VALUES)
    return [choices[i * (len(choices) - 1) // max(count - 1, 1)] for i in range(count)]


def variants(signature: Json, small: Keys, read: Collection[str]) -> Iterator[dict[str, str]]:
    """Changes to a small case: each value of each option in `read`, and then all options at once.

    Where the conditions rule a value out, another option or the sizes may change with it.
    """
    text = re.sub(r"\s*(->|[<>=!%]+)\s*", r"\1", signature["constraints"])
    text = re.sub(r",\s+(?=[\w.+-]+(,|\s|$))(?!and\s)", ",", text)  # a list that goes on
    clauses = [x for x in text.split() if re.search("[<>=]", x)]
    options = [x for x in signature["options"] if x["name"] in read and not x.get("of_inputs")]
    base = {x["name"]: x["choices"][0] for x in signature["options"]} | dict(small)
    changes = [{x["name"]: y} for x in options for y in _values(x) if y != base[x["name"]]]
    sizes = [x["name"] for x in signature["dimensions"]]
    groups = [[x] for x in sizes] + [[x for x in sizes if x[0] == kind] for kind in "htd"]
    numbers = (1, 32, 64, 128, 256)
    helps = [{}, *changes, *(dict.fromkeys(x, str(n)) for n in numbers for x in groups)]

    def is_allowed(change: Keys) -> bool:
        keys = base | dict(change)
        return all(_holds(x, keys) is not False for x in clauses)

    together: dict[str, str] = {}
    found = []
    for change in changes:
        for allowed in itertools.islice(filter(is_allowed, (x | change for x in helps)), 1):
            found.append(allowed)
            if is_allowed(allowed | together):
                together = allowed | together
    for i, change in enumerate([*found, together]):
        if change and change not in found[:i]:
            yield change
