"""Reads from a function's bytecode which names it uses, keeps state in, and imports."""

from __future__ import annotations

import dis
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

_LOADS = ("LOAD_GLOBAL", "LOAD_ATTR", "LOAD_DEREF")
_MUTATORS = ("setdefault", "append", "add", "update", "extend", "insert")


def codes(code: types.CodeType) -> Iterator[types.CodeType]:
    """That code, and that of the functions and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from codes(constant)


def names_in(code: types.CodeType) -> set[str]:
    """The globals and attributes that it names, also in the functions that it defines."""
    return {name for inner in codes(code) for name in inner.co_names}


def reads_first(code: types.CodeType, name: str) -> bool:
    """Whether it reads that name before it assigns to it."""
    uses = [x.opname for x in dis.get_instructions(code) if x.argval == name]
    return bool(uses) and uses[0] in _LOADS


def kept_by(code: types.CodeType) -> Iterator[str]:
    """The state that a function keeps for itself: what it both reads and assigns to or fills.

    A setter only assigns, and what the caller gives to a setter is part of the set-up.
    """
    instructions = list(dis.get_instructions(code))
    loads = [x.argval for x in instructions if x.opname in _LOADS]
    for index, instruction in enumerate(instructions):
        operation, name = instruction.opname, instruction.argval
        is_free = operation == "STORE_DEREF" and name in code.co_freevars
        if (is_free or operation in ("STORE_GLOBAL", "STORE_ATTR")) and name in loads:
            yield name
        if operation == "STORE_SUBSCR":
            # The container is loaded just before the instructions that push the key.
            pushed = 0
            while pushed < 1 and index > 1:
                index -= 1
                pushed += dis.stack_effect(instructions[index].opcode, instructions[index].arg)
        elif operation not in ("LOAD_ATTR", "LOAD_METHOD") or name not in _MUTATORS:
            continue
        container = instructions[index - 1]
        if container.opname in _LOADS and (
            name == "setdefault" or loads.count(container.argval) > 1
        ):
            yield container.argval


def imported_by(code: types.CodeType, namespace: Mapping[str, Any]) -> Iterator[str]:
    """The modules that a function imports in its body, as far as they are imported here."""
    parents = str(namespace.get("__package__") or "").split(".")
    prefixes = ["", *(".".join(parents[:n]) + "." for n in range(1, len(parents) + 1))]
    for instruction in dis.get_instructions(code):
        if instruction.opname == "IMPORT_NAME":
            top = instruction.argval.partition(".")[0]
            names = {
                (prefix + x).rstrip(".") for prefix in prefixes for x in (instruction.argval, top)
            }
            yield from sorted(x for x in names if sys.modules.get(x) and x != "__main__")
