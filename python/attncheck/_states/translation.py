"""Shows a library's function to the binding under the names and shapes of an operator."""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

from attncheck._binding import VARIADIC, _constants, _parameters, fixed_options, implementation
from attncheck._declare import UsageError

_EMPTY = inspect.Parameter.empty
# Each holds the index that marks a padding sequence. vLLM's functions may have both.
_PAD_PARAMETERS = ("null_block_id", "pad_slot_id")


class Translation(ABC):
    """A parameter that it does not know keeps its name, and is bound as in any function."""

    operators: tuple[str, ...]

    def __init__(self, function: Callable[..., Any], op: str, declared: Mapping[str, str]) -> None:
        self.op = op or self.operators[0]
        self.op_was_given = bool(op)
        self.declared = {"backward": "False", "index_dtype": "int32", **declared}
        self.function = function
        self._parameters = _parameters(function)
        self.own = {p.name: p for p in self._parameters if p.kind not in VARIADIC}
        module = getattr(implementation(function), "__module__", None) or ""
        self.package = module.partition(".")[0]
        self.names: dict[str, str] = {}  # the function's, by the operator's
        self.constants: dict[str, object] = {}
        self.fixed = fixed_options(declared)
        self.notes: list[str] = []  # what is not checked
        self.omits_buffers = False  # set for each call: optional buffers keep their default
        self._told: list[str] = []  # what the function has no parameter for
        self._hidden: set[str] = set()
        self.__attncheck_conditions__: list[str] = []

    @abstractmethod
    def recognise(self) -> bool:
        """Whether the function is of this kind. If so, it is ready to be bound."""

    @abstractmethod
    def run(self, given: dict[str, Any]) -> Any:
        """Takes the arguments by the operator's names, and returns the operator's results."""

    def is_required(self, name: str) -> bool:
        return name in self.own and self.own[name].default is _EMPTY

    def take(self, name: str, *spellings: str) -> bool:
        """Binds the first spelling that the function has to the operator's tensor or option."""
        for spelling in spellings:
            if spelling in self.own:
                self.names[name] = spelling
                return True
        return False

    def give(self, name: str, value: object) -> None:
        """A constant for a parameter, if it is there and `arguments` does not declare it."""
        if name in self.own and name not in _constants(self.declared.get("arguments", "")):
            self.constants[name] = value

    def hide(self, *names: str) -> None:
        """These keep their defaults, whatever the binding would make of them."""
        self._hidden.update(names)

    def leave_out_drafts(self, cause: str) -> None:
        if parameter := self.names.pop("num_accepted_tokens", None):
            self.hide(parameter)
            self.notes.append(f"drafts: {parameter} is never passed, since {cause}")

    def requires_drafts(self) -> bool:
        return self.is_required(self.names.get("num_accepted_tokens", ""))

    def require(self, *conditions: str) -> None:
        self.__attncheck_conditions__ += conditions

    def allow(self, option: str, *values: str) -> None:
        """The function works with these values of an option, or any, without being told."""
        self._told.append(option)
        if values and option not in self.fixed:
            self.require(f"{option}={','.join(values)}")

    def settle_layout(self, layout: str) -> None:
        """For a translation that reorders axes, and so must know how they come."""
        for key, value in (("layout", layout), ("output_layout", layout), ("packed_batch", "True")):
            if self.declared.setdefault(key, value) != value:
                raise UsageError(f"its parameter names say what shapes it takes: leave out {key}")

    def take_pool(self, pools: tuple[str, ...], indices: tuple[str, ...]) -> bool:
        """Also works out what marks padding, and binds the accepted draft tokens."""
        required_first = sorted(indices, key=lambda x: not self.is_required(x))
        if self.fixed.get("pool") in ("no", "False") or not (
            self.take("state_pool", *pools) and self.take("state_indices", *required_first)
        ):
            self.names.pop("state_pool", None)
            return False
        for name in filter(self.is_required, {*pools} - {self.names["state_pool"]}):
            self.give(name, None)
        self.give("disable_state_update", False)
        self.take("num_accepted_tokens", "num_accepted_tokens", "num_accept_tokens")
        self.take("cu_seqlens", "cu_seqlens", "query_start_loc")
        self.require("pool=yes", *["drafts=yes"] * self.requires_drafts())

        like_vllm = self.package == "vllm" or "inplace_final_state" in self.own
        pad: object = 0 if like_vllm else -1
        if parameter := next(filter(self.own.__contains__, _PAD_PARAMETERS), None):
            pad = self.own[parameter].default if self.own[parameter].default in (0, -1) else pad
            pad = _constants(self.declared.get("arguments", "")).get(parameter, pad)
        pad = self.fixed.get("pad_slot", str(pad))
        if parameter and pad in ("0", "-1"):
            self.give(parameter, int(pad))
        if pad not in ("0", "-1", "none"):
            self.notes.append(f"padding sequences, which it marks with {pad}")
        self.allow("pad_slot", "none", *[pad] * (pad in ("0", "-1")))
        return True

    @property
    def __signature__(self) -> inspect.Signature:
        own = self.own
        gone = {*self.names, *self.names.values(), *self.constants, *self._hidden}
        defaults = {name: own[name].default for name in own if name not in gone}
        defaults |= {name: own[spelling].default for name, spelling in self.names.items()}
        defaults |= dict.fromkeys(self._told)
        keyword = inspect.Parameter.KEYWORD_ONLY
        shown = [inspect.Parameter(name, keyword, default=x) for name, x in defaults.items()]
        if any(p.kind is p.VAR_KEYWORD for p in self._parameters):
            shown.append(inspect.Parameter("keywords", inspect.Parameter.VAR_KEYWORD))
        return inspect.Signature(shown)

    def __call__(self, **given: Any) -> Any:
        return self.run(given)

    def call(self, given: Mapping[str, Any], own: Mapping[str, Any] | None = None) -> Any:
        """Calls the function. `given` has the operator's names, and `own` the function's."""
        passed = {x: value for x, value in given.items() if x not in self._told}
        arguments = self.constants | {self.names.get(x, x): value for x, value in passed.items()}
        arguments |= own or {}
        positional = [p for p in self._parameters if p.kind is p.POSITIONAL_ONLY]
        return self.function(*(arguments.pop(p.name, p.default) for p in positional), **arguments)
