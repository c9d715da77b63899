"""Runs PyTorch code in fp64, and carries a kernel's error through each operation.

Autograd's backward pass is traced like any other code.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from attncheck._formula import choices, operations
from attncheck._formula.arithmetic import (
    EPSILON,
    FP32_MAX,
    UNBOUNDED,
    Arithmetic,
    Estimate,
    Tensor,
)
from attncheck._formula.shadows import (
    Shadow,
    Traits,
    attach,
    estimate,
    holds_data,
    in_layout_of,
    is_number,
    merged_traits,
    shadow_of,
    tensors_in,
)

Arguments = Sequence[Any]
Keywords = Mapping[str, Any]

# How much larger than the formula's an operand may be when a kernel rounds it. In softmax's
# backward pass, a kernel may apply a small scale only afterwards.
_OVERFLOW_MARGIN = 4
_OVERFLOW_MARGIN_OF_SCORES = 64
_STEEP = 1 / 8  # the reach of a score's error, beyond which exp is far from linear


class Refused(Exception):
    """The formula does what cannot be bounded. The traceback has the line."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        # In the backward pass, the line is in the stack that autograd's anomaly mode has kept.
        node = torch._C._current_autograd_node()
        self.forward_stack: list[str] = node.metadata.get("traceback_", []) if node else []


def _in_fp64(x: Any) -> Any:
    if isinstance(x, torch.Tensor):
        return x.double() if x.dtype != torch.float64 and x.is_floating_point() else x
    if isinstance(x, torch.dtype):
        return torch.float64 if x.is_floating_point else x
    return list(map(_in_fp64, x)) if isinstance(x, list) else x


def _is_broadcast(x: Tensor, y: Tensor) -> bool:
    return bool(x.numel() < y.numel() or 0 in x.stride())


def _is_real(x: object) -> bool:
    return isinstance(x, torch.Tensor) and bool(x.is_floating_point())


def _first(result: Any) -> Tensor:
    return result[0] if isinstance(result, tuple) else result


class Values(TorchDispatchMode):  # type: ignore[misc]
    """Computes in fp64, whatever dtypes the code asks for. `observe` is shown each operation."""

    def __init__(self, observe: Callable[[Any, Arguments, Any], None] | None = None) -> None:
        super().__init__()
        self._observe = observe

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which saves the seconds that its import takes

    def __torch_dispatch__(
        self, operation: Any, types: object, args: Arguments = (), kwargs: Keywords | None = None
    ) -> Any:
        rule, kwargs = operations.rule_of(operation), kwargs or {}
        if rule == "view":
            return operation(*args, **kwargs)
        if rule == "random":
            raise Refused(f"{operations.name_of(operation)} is random, and a formula must not be")
        args = [args[0], *map(_in_fp64, args[1:])] if rule == "in_place" else _in_fp64(list(args))
        result = self.run(rule, operation, args, {key: _in_fp64(x) for key, x in kwargs.items()})
        # What the formula never sets must not pass for a result.
        if rule == "factory" and "empty" in operations.name_of(operation) and _is_real(result):
            result.fill_(math.nan)
        if self._observe:
            self._observe(operation, args, result)
        return result

    def run(self, rule: str, operation: Any, args: Arguments, kwargs: Keywords) -> Any:
        return operation(*args, **kwargs)


class Errors(Values):
    """Also carries the errors. Each rule gets an operation's result, and attaches its error."""

    def __init__(self, model: Arithmetic, strict: bool = False, gradients: bool = True) -> None:
        """With `strict`, it refuses what would leave every result without a bound."""
        super().__init__()
        self._wants_gradients = gradients
        self._model = model
        self._strict = strict
        self._limit = model.work["max"] if model.is_narrow else FP32_MAX
        self.in_backward = False
        self.may_overflow = False
        self.is_lost = False  # nothing that is computed from now on has a bound
        self.wrote_twice = False  # to one place, for which autograd has no true gradient
        self.has_steep_weights = False  # of a softmax, whose bound is tighter without gradients
        self.saw_scores = False  # a product of two inputs went into a function such as exp
        self.decays: set[str] = set()  # the parameters that went into exp token by token

    def run(self, rule: str, operation: Any, args: Arguments, kwargs: Keywords) -> Any:
        if rule == "in_place":
            return self._in_place(operation, args, kwargs)
        if rule == "composite":
            with self:
                return operations.composite(operation)(*args, **kwargs)
        y = operation(*args, **kwargs)
        if rule == "factory":
            return y
        self._bound(rule, operation, args, kwargs, y)
        if rule in ("move", "gather") and not self.in_backward:
            self._allow_any_order_of_writes(operation, args, y)
        return y

    def _bound(self, rule: str, operation: Any, args: Arguments, kwargs: Keywords, y: Any) -> None:
        operands = tensors_in(args)
        is_constant = all(shadow_of(x).traits is None for x in operands)
        if rule in ("add", "multiply", "divide", "negate"):
            may_flip = any(not _is_real(x) and shadow_of(x).error is not None for x in operands)
            rule = "pointwise" if may_flip or not _is_real(y) else rule
        if is_constant and all(shadow_of(x).error is None for x in operands):
            # Positions, masks and powers of 2 are exact in fp32 too.
            if all(not _is_real(x) or x.equal(x.float().double()) for x in tensors_in(y)):
                return
        elif rule not in ("select", "pointwise", "cast", "move") and not all(
            map(_is_real, operands)
        ):
            self._require_certain(operation, operands)
        if operations.name_of(operation) in operations.NONLINEAR and not self.in_backward:
            self._note_function(operands[0])
        call = functools.partial(operation, **kwargs)
        getattr(self, "_" + rule)(operation, call, args, y)
        if self._model.has("scores") and not is_constant and _is_real(y):
            self.may_overflow |= bool((y > self._limit).any())  # a mask may be far below 0

    def _allow_any_order_of_writes(self, operation: Any, args: Arguments, y: Tensor) -> None:
        differs = choices.repeated_writes(operations.name_of(operation), args, y)
        if differs is None:
            return
        self.wrote_twice |= merged_traits(args[2:]) is not None
        if differs.any() and not _is_real(y):
            self.is_lost = True
        elif differs.any():
            error = estimate(y).error
            error = torch.zeros_like(y) if error is None else error
            attach(y, error.masked_fill(differs, UNBOUNDED), shadow_of(y).traits)

    def begin_backward(self, results: Iterable[Tensor]) -> None:
        self.in_backward = True
        self.is_lost |= self.wrote_twice
        for node, saved in choices.maxima_behind(results):
            if rivals := shadow_of(saved).rivals:
                node.register_hook(functools.partial(self._allow_any_rival, rivals))

    def _allow_any_rival(self, rivals: choices.Rivals, given: Arguments, got: Arguments) -> None:
        """The gradient that a maximum got may be given to any operand that comes close to it."""
        if given[0] is None or got[0] is None:
            return
        with _disable_current_modes():
            error = self._model.jump(rivals(got[0].abs()))
            if (carried := estimate(got[0]).error) is not None:
                error += rivals(carried)
            if (own := estimate(given[0]).error) is not None:
                error += own
            attach(given[0], error.clamp_(max=UNBOUNDED), shadow_of(given[0]).traits)

    def _note_function(self, x: Tensor) -> None:
        if traits := shadow_of(x).traits:
            self.saw_scores |= traits.products == 1
            self.decays |= set() if traits.is_data else traits.parameters

    def _lose(self, operation: Any) -> None:
        if self._strict:
            raise Refused(
                f"{operations.name_of(operation)} depends on a choice that rounding can change, "
                "such as the place of a maximum, and that cannot be bounded"
            )
        self.is_lost = True

    def _require_certain(self, operation: Any, operands: Arguments) -> None:
        """Of the booleans and integers. The gradient of a maximum may go to any near-tie."""
        for x in operands:
            matters = x.dtype == torch.bool or not (_is_real(x) or self.in_backward)
            if matters and shadow_of(x).error is not None:
                self._lose(operation)

    def _in_place(self, operation: Any, args: Arguments, kwargs: Keywords) -> Tensor:
        target, other = args[0], operations.out_of_place(operation)
        result = self.run(operations.rule_of(other), other, _in_fp64(list(args)), kwargs)
        target.copy_(result)
        storage, error = target.untyped_storage(), estimate(result).error
        whole = shadow_of(target).error
        if whole is None and error is not None:
            whole = error.new_zeros(storage.nbytes() // target.element_size())
        if whole is not None:
            in_layout_of(target, whole).copy_(torch.zeros(()) if error is None else error)
        storage.attncheck_shadow = Shadow(whole, merged_traits([target, result]))
        return target

    def _unknown(self, operation: Any, call: Any, args: Arguments, y: Any) -> None:
        # An order or a count of exact numbers is exact.
        is_exact = all(shadow_of(x).error is None for x in tensors_in(args))
        if is_exact and not any(map(_is_real, tensors_in(y))):
            return
        if merged_traits(args) and all(not _is_real(x) for x in tensors_in([args, y])):
            return  # whether that is certain has been asked
        if "out" in call.keywords:
            raise Refused("a result that is written to out= cannot be followed: assign it instead")
        side = ", in the backward pass," if self.in_backward else ""
        raise Refused(f"the error of {operations.name_of(operation)}{side} cannot be bounded")

    def _item(self, operation: Any, call: Any, args: Arguments, y: Any) -> None:
        if _is_real(args[0]) and shadow_of(args[0]).traits:
            raise Refused("a Python number that is taken from a tensor has no error or gradient")

    def _move(self, operation: Any, call: Any, args: Arguments, y: Tensor) -> None:
        """The errors move as the values do, and a constant that is filled in has none."""

        def error_of(x: Any, parameter: Any) -> Any:
            if isinstance(x, list):
                return [error_of(each, parameter) for each in x]
            if _is_real(x):
                error = estimate(x).error
                return torch.zeros_like(x) if error is None else error
            if isinstance(x, torch.Tensor):
                is_value = parameter.name in ("src", "source", "values", "value", "tensors")
                return torch.zeros_like(x) if is_value else x
            return 0 if parameter.name == "value" else x

        operands = tensors_in(args)
        if not _is_real(y) and operations.name_of(operation) == "clone":
            flips = estimate(args[0]).error
            attach(y, None if flips is None else flips.clone(), merged_traits(args))
            return
        self._require_certain(operation, operands)
        error = None
        if any(_is_real(x) and shadow_of(x).error is not None for x in operands):
            if not _is_real(y):
                return self._lose(operation)
            if call.keywords.get("alpha", 1) != 1:
                return self._unknown(operation, call, args, y)
            error = call(*map(error_of, args, operation._schema.arguments))
        attach(y, error, merged_traits(args))

    def _gather(self, operation: Any, call: Any, args: Arguments, y: Tensor) -> None:
        """A move that may add up what goes to one place."""
        self._move(operation, call, args, y)
        name = operations.name_of(operation)
        adds = name != "scatter" and ("index_put" not in name or args[3:4] == [True])
        if adds and _is_real(y):
            x = self._model.rounded(estimate(y), self._model.operand_unit)
            attach(y, x.error, merged_traits(args, self._model.operand_unit))

    def _select(self, operation: Any, call: Any, args: Arguments, y: Tensor) -> None:
        is_where = operations.name_of(operation) == "where"
        mask = args[0 if is_where else 1]
        if not _is_real(y) or shadow_of(mask).error is not None:
            return self._pointwise(operation, call, args, y)
        errors = [estimate(x).error for x in (args[1:] if is_where else (args[2], args[0]))]
        error = None
        if any(x is not None for x in errors):
            error = torch.where(mask, *(0.0 if x is None else x for x in errors))
        attach(y, error, merged_traits(args))

    def _cast(self, operation: Any, call: Any, args: Arguments, y: Tensor) -> None:
        rule = self._move if _is_real(y) and _is_real(args[0]) else self._pointwise
        rule(operation, call, args, y)

    def _negate(self, operation: Any, call: Any, args: Arguments, y: Tensor) -> None:
        error = estimate(args[0]).error
        attach(y, None if error is None else error.clone(), merged_traits(args))

    def _real_estimate(self, x: Any) -> Estimate:
        return estimate(x) if _is_real(x) else Estimate(torch.as_tensor(x, dtype=torch.float64))

    def _add(self, operation: Any, call: Any, args: Arguments, y: Tensor) -> None:
        a, b = map(self._real_estimate, args[:2])
        alpha = args[2] if len(args) > 2 else call.keywords.get("alpha", 1)
        traits = merged_traits(args, self._model.operand_unit)
        if traits and any(holds_data(x) and _is_broadcast(x, y) for x in args[:2]):
            traits = traits._replace(shares_an_error=True)
        attach(y, self._model.addition(y, (a, 1), (b, alpha)), traits)

    def _scale(self, x: Tensor, factor: float, y: Tensor) -> None:
        """A kernel applies a scale in fp32 after the product, unless its profile says otherwise."""
        model = self._model
        unit = model.work_unit * model.has("scaled_query")
        attach(y, model.addition(y, (self._real_estimate(x), factor)), merged_traits([x], unit))

    def _divide(self, operation: Any, call: Any, args: Arguments, y: Tensor) -> None:
        if is_number(args[1]) and args[1] != 0:
            return self._scale(args[0], 1 / float(args[1]), y)
        self._pointwise(operation, call, args, y)

    def _units(self, operands: Arguments) -> list[float]:
        """With which a kernel rounds the operands of a product. Notes if one may overflow."""
        units = []
        margin = _OVERFLOW_MARGIN
        if self._model.has_scores and self.in_backward:
            margin = _OVERFLOW_MARGIN_OF_SCORES
        for x in operands:
            traits = shadow_of(x).traits
            units.append(traits.unit if traits else self._model.operand_unit)
            if units[-1] > 0 and x.numel() > 0 and not self.may_overflow:
                least, most = torch.aminmax(x)
                self.may_overflow = margin * max(-least.item(), most.item()) > self._limit
        return units

    def _product_traits(self, operands: Arguments, shares_an_error: bool = False) -> Traits | None:
        traits = merged_traits(operands)
        return traits and traits._replace(
            unit=self._model.operand_unit,
            products=traits.products + all(map(holds_data, operands)),
            shares_an_error=shares_an_error,
        )

    def _multiply(self, operation: Any, call: Any, args: Arguments, y: Tensor) -> None:
        model = self._model
        for x, factor in (args, args[::-1]):
            if is_number(factor) and shadow_of(factor).error is None:
                return self._scale(x, float(factor), y)
        a, b = map(self._real_estimate, args)
        if not all(map(holds_data, args)):
            attach(y, model.multiplication(y, a, b), merged_traits(args, model.operand_unit))
            return
        # Written out or not, this may be a part of a matrix product in the kernel.
        error = model.multiplication(y, *map(model.rounded, (a, b), self._units(args)))
        shares = any(
            (traits := shadow_of(x).traits) and traits.shares_an_error and x.shape == y.shape
            for x in args
        )
        shadow_of(attach(y, error, self._product_traits(args, shares))).factors = a, b

    def _matmul(self, operation: Any, call: Any, args: Arguments, y: Tensor) -> None:
        if not _is_real(y):
            return self._unknown(operation, call, args, y)
        first, second = self._units(args)
        operands = estimate(args[0]), estimate(args[1])
        error = self._model.matrix_product(call, y, operands, (first, second))
        attach(y, error, self._product_traits(args))

    def _sum(self, operation: Any, call: Any, args: Arguments, y: Tensor) -> None:
        if not _is_real(args[0]):
            return
        x, shadow = args[0], shadow_of(args[0])
        whole: Tensor = shadow.error
        # The factors do not fit a view of their product.
        fits = shadow.factors and (x.shape, x.stride()) == (whole.shape, whole.stride())
        factors = shadow.factors if fits else None
        traits = merged_traits(args, self._model.operand_unit)
        shares = bool(traits and traits.shares_an_error)
        error = self._model.summation(
            lambda terms: call(terms, *args[1:]), y, estimate(x), factors, shares
        )
        attach(y, error, traits and traits._replace(shares_an_error=False))

    def _cumsum(self, operation: Any, call: Any, args: Arguments, y: Tensor) -> None:
        if not _is_real(args[0]):
            return
        traits = merged_traits(args, self._model.operand_unit)
        shares = bool(traits and traits.shares_an_error)
        error = self._model.running_sum(y, estimate(args[0]), args[1], shares)
        attach(y, error, traits and traits._replace(parameters=frozenset()))

    def _log_sum(self, reduce: Callable[[Tensor], Tensor], y: Tensor, x: Tensor, n: int) -> Tensor:
        """The error of y = log Σ exp x, with n terms."""
        error = self._model.log_sum_rounding(y, n)
        if shadow_of(x).error is not None:
            error += self._model.through(reduce, y, estimate(x))
        return error.clamp_(max=UNBOUNDED)

    def _extreme(self, operation: Any, call: Any, args: Arguments, result: Any) -> None:
        """These rise with every operand, so they move most when all operands move together."""
        x, y, name = args[0], _first(result), operations.name_of(operation)
        if not _is_real(x):
            return

        def reduce(moved: Tensor) -> Tensor:
            return _first(call(moved, *args[1:]))

        traits, is_exact = merged_traits(args), shadow_of(x).error is None
        if name.startswith("log"):
            terms = x.shape[args[1]] if "cum" in name else x.numel() // max(y.numel(), 1)
            attach(
                y, self._log_sum(reduce, y, x, terms), merged_traits(args, self._model.operand_unit)
            )
        else:
            attach(y, None if is_exact else self._model.through(reduce, y, estimate(x)), traits)
        if isinstance(result, tuple) and not is_exact:
            attach(result[1], torch.ones_like(result[1], dtype=torch.bool), traits)
        if traits and not name.startswith("log") and not self.in_backward:
            reach = 0 if is_exact else self._model.reach(estimate(x).error)
            rivals = choices.rivals(name, x, reach, args[1:])
            for each in tensors_in(result):
                shadow_of(attach(each, estimate(each).error, traits)).rivals = rivals

    def _softmax(self, operation: Any, call: Any, args: Arguments, y: Tensor) -> None:
        """As exp(x - LSE), whose two errors do not cancel when a backward pass computes it anew."""
        model, x, axis = self._model, args[0], args[1]
        lse = x.logsumexp(axis, True)
        error = self._log_sum(lambda moved: moved.logsumexp(axis, True), lse, x, x.shape[axis])
        scores = model.rounded(estimate(x), 4 * EPSILON)
        is_steep = bool((model.reach(error).nan_to_num(0)[lse.isfinite()] > _STEEP).any())
        log_weights = Estimate(x - lse.nan_to_num(), (scores.error + error).clamp_(max=UNBOUNDED))
        error = model.through(torch.exp, log_weights.value.exp(), log_weights)
        self.has_steep_weights |= is_steep
        if is_steep and not self._wants_gradients:
            own = model.log_sum_rounding(lse, x.shape[axis])
            if (tighter := model.normalised_weights(y, scores, axis, own)) is not None:
                error = error.fmin(tighter)
        error += model.function_rounding(y, model.exp_error())
        traits = merged_traits(args, model.operand_unit)
        attach(y, error, traits and traits._replace(shares_an_error=False))

    def _pointwise(self, operation: Any, call: Any, args: Arguments, result: Any) -> None:
        """Any function of single elements: moves each operand in turn as far as its error goes."""
        model, name, y = self._model, operations.name_of(operation), _first(result)
        traits = merged_traits(args, model.operand_unit)
        # It looks for the place of a maximum, or for NaNs.
        if name in ("eq", "ne") and (self.in_backward or args[0] is args[1]):
            return
        error = (
            self._own_rounding(name, args[0], y) if _is_real(y) else torch.zeros_like(y, dtype=bool)
        )
        for i, operand in enumerate(args):
            x = estimate(operand)
            if i == 0 and _is_real(y) and name in ("exp", "exp2", "sigmoid", "sin", "cos"):
                x = model.rounded(self._real_estimate(operand), 2 * EPSILON)  # to another base
            if x.error is None:
                continue

            def moved(value: Tensor, i: int = i) -> Tensor:
                return _first(call(*args[:i], value, *args[i + 1 :]))

            if x.value.dtype == torch.bool:
                other = moved(x.value ^ x.error)
                if not _is_real(y):
                    error |= (other != y) | x.error
                    continue
                size = torch.where(other == y, 0, other - y)
                if not size.isfinite().all():
                    self._lose(operation)
                error += model.jump(size)
            elif not _is_real(x.value):
                self._require_certain(operation, [x.value])
            elif not _is_real(y):
                reach = model.reach(x.error)
                error |= (moved(x.value + reach) != y) | (moved(x.value - reach) != y)
            else:
                error += self._through(name, moved, y, x, i, args)
        if not _is_real(y):
            attach(y, error if error.any() else None, traits)
            return
        attach(y, error.clamp_(max=UNBOUNDED), traits)

    def _own_rounding(self, name: str, first: Any, y: Tensor) -> Tensor:
        model = self._model
        relative = model.exp_error() if name in ("exp", "exp2", "sigmoid") else 0
        if name == "tanh" and model.has("approximate_tanh") and model.is_narrow:
            relative = 2.0**-11
        size = first if name in operations.CANCELLING_FACTORS else name in operations.CANCELLING
        return model.function_rounding(y, relative, 4 * EPSILON * size)

    def _through(
        self, name: str, moved: Any, y: Tensor, x: Estimate, place: int, args: Arguments
    ) -> Tensor:
        """The two ends of an operand's reach say nothing of a pole or a period between them."""
        if name in ("sin", "cos"):
            return x.error
        error = self._model.through(moved, y, x)
        has_pole = name == "pow" and place == 0 and bool(torch.as_tensor(args[1] < 0).any())
        if has_pole or operations.POLES.get(name) == place:
            error.masked_fill_(self._model.reach(x.error) >= x.value.abs(), UNBOUNDED)
        return error
