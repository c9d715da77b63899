"""The decorator that turns a plain PyTorch function into an operator. See docs/formulas.md."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

from attncheck._declare import Function, UsageError


@dataclass(frozen=True)
class Description:
    """The arguments of `formula`."""

    shapes: Mapping[str, str]
    choices: Mapping[str, Sequence[object]]
    returns: str | Mapping[str, str]
    updates: str
    where: str
    like: str


def description_of(function: object) -> Description | None:
    """What `formula` has attached."""
    return getattr(function, "__formula__", None)


def formula(
    *,
    returns: str | Mapping[str, str] = "",
    updates: str = "",
    where: str = "",
    like: str = "",
    **parameters: str | Sequence[object],
) -> Callable[[Function], Function]:
    """Makes a function the definition of an operator, for `op` in `verify`. It stays callable.

    A keyword with the name of a parameter gives a tensor's dimensions, as in q="b t h d", or an
    option's values with the default first, as in window=[64, 1, 7]. After a colon comes a tensor's
    kind, as in g="b t h: log_gate". `returns` gives the result's dimensions, or those of several
    by name. `updates` names the inputs that it changes in place, and `where` holds conditions such
    as "hq%hkv=0". With `like`, the tensors and options are those of that built-in operator, and
    `returns` names the results.
    """
    for name, value in parameters.items():
        if not isinstance(value, (str, list, tuple, range)):
            raise UsageError(
                f'{name}={value!r}: give a tensor\'s dimensions, as in "b t h d", '
                "or a list of an option's values"
            )
    description = Description(
        shapes={name: x for name, x in parameters.items() if isinstance(x, str)},
        choices={name: list(x) for name, x in parameters.items() if not isinstance(x, str)},
        returns=returns,
        updates=updates,
        where=where,
        like=like,
    )

    def attach(function: Function) -> Function:
        @functools.wraps(function, updated=())
        def defined(*args: Any, **kwargs: Any) -> Any:
            return function(*args, **kwargs)

        vars(defined)["__formula__"] = description
        return cast(Function, defined)

    return attach
