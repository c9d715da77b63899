"""What a function declares of its conventions and limits, as keywords and as text."""

from __future__ import annotations

import difflib
import functools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypedDict, TypeVar, cast

if TYPE_CHECKING:
    from typing_extensions import Unpack

Function = TypeVar("Function", bound=Callable[..., Any])


class Unsupported(Exception):
    """Raised by a kernel to refuse a case. The message is the reason."""


class UsageError(ValueError):
    """Bad usage or input: exit status 2."""


class Unavailable(RuntimeError):
    """The machine lacks what was asked for: exit status 3."""


class Declarations(TypedDict, total=False):
    """The keywords of `declare` and `verify`. docs/python.md explains each."""

    op: str | Callable[..., Any]
    framework: Literal["torch", "jax", "numpy"]
    device: Literal["auto", "cuda", "host"]
    layout: str
    output_layout: str
    causal: Literal["bottom_right", "top_left", "by_name"]
    fixed: str | Mapping[str, object]
    arguments: str | Mapping[str, object]
    window_includes_query: bool
    default_scale: float
    lse: str | Literal[False]
    lse_base: Literal["e", 2]
    lse_empty: float
    dtypes: str | Sequence[object]
    cache_dtypes: str | Sequence[str]
    packed_batch: bool
    index_dtype: Literal["int32", "int64"]
    domain: str
    refusals: str
    guards_domain: bool
    backward: bool
    profile: str
    deterministic: str | Sequence[str]
    batch_invariant: str | Sequence[str]
    bit_equal: str | Sequence[str]
    autocast: bool
    autotune: bool
    compiles: bool
    workers: int
    packages: str | Sequence[str]


_MOST_WORKERS = 1024  # as many as a C kernel may have on the host
_FLAG = ("True", "False")
_CHOICES = {
    "framework": ("torch", "jax", "numpy"),
    "device": ("auto", "cuda", "host"),
    "window_includes_query": _FLAG,
    "lse": ("bht", "bth", "hbt", "htb", "tbh", "thb", "False"),
    "lse_base": ("e", "2"),
    "lse_empty": ("inf", "-inf"),
    "guards_domain": _FLAG,
    "backward": _FLAG,
    "autocast": _FLAG,
    "autotune": _FLAG,
    "packed_batch": _FLAG,
    "index_dtype": ("int32", "int64"),
    "compiles": _FLAG,
}


def unknown_name(what: str, name: str, known: Iterable[str]) -> UsageError:
    """For the names that the executable does not know, in the words of its own messages."""
    names = list(known)
    near = difflib.get_close_matches(name, names, n=1)
    advice = f"did you mean '{near[0]}'?" if near else f"known: {', '.join(names)}"
    return UsageError(f"unknown {what} '{name}'; {advice}")


def _text(value: object) -> str:
    if isinstance(value, Mapping):
        return " ".join(f"{key}={_text(item)}" for key, item in value.items())
    if isinstance(value, (list, tuple)):
        return ",".join(map(_text, value))
    # A class stands for a dtype in NumPy and JAX.
    return value.__name__ if isinstance(value, type) else str(value)


def as_text(declarations: Mapping[str, object]) -> dict[str, str]:
    """Each value as `--declare` takes it. Raises UsageError."""
    texts = {}
    for key, value in declarations.items():
        if key not in Declarations.__annotations__:
            raise unknown_name("declaration", key, Declarations.__annotations__)
        if key == "op" and callable(value):
            raise UsageError(
                "only verify and repro take a formula itself. Elsewhere name it, "
                'as in op="my.py:formula"'
            )
        text = _text(value)
        if key in _CHOICES:
            text = text.capitalize() if text.capitalize() in _FLAG else text
            if text not in _CHOICES[key]:
                raise unknown_name(f"value of {key}", text, _CHOICES[key])
        if key == "workers" and not (text.isdecimal() and 1 <= int(text) <= _MOST_WORKERS):
            raise UsageError(f"workers={text}: give a whole number from 1 to {_MOST_WORKERS}")
        if key == "refusals":
            try:
                re.compile(text)
            except re.error as error:
                raise UsageError(f"refusals={text} is no regular expression: {error}") from None
        texts[key] = text
    return texts


def parse(words: Iterable[str]) -> dict[str, str]:
    """Reads the arguments of `--declare`, with or without the quotes that Python needs."""
    pairs = {}
    for word in words:
        key, equals, value = word.partition("=")
        if not equals:
            raise UsageError(f"--declare {word}: give KEY=VALUE, as in layout=bhtd")
        pairs[key.strip()] = value.strip().strip("\"'")
    return as_text(pairs)


def declared_by(function: object) -> dict[str, str]:
    """What `declare` has attached."""
    return dict(getattr(function, "__attncheck__", {}))


def declare(**declarations: Unpack[Declarations]) -> Callable[[Function], Function]:
    """Attaches conventions and limits to a function, which otherwise stays as it is."""
    texts = as_text(declarations)

    def attach(function: Function) -> Function:
        @functools.wraps(function, updated=())
        def declared(*args: Any, **kwargs: Any) -> Any:
            return function(*args, **kwargs)

        vars(declared)["__attncheck__"] = declared_by(function) | texts
        return cast(Function, declared)

    return attach
