"""How a kernel's error passes through sums, products and functions. docs/formulas.md derives it.

An error is a variance. Where tokens repeat, their roundings are alike and do not average out, so
there it is a worst case. Both add up, and differ only in the power of the factors that scale them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch

Tensor = Any

EPSILON = 2.0**-24
FP32_MAX = 3.4028234663852886e38
# The error of an element that has no bound. Unlike infinity, it vanishes under a mask's 0.
UNBOUNDED = 1e200
_FLUSHED = 2.0**-126  # a number below this may become 0
_REACH = 8  # standard deviations, beyond which no error goes
# A kernel may apply its scale on either side of a rounding, which moves the point of underflow.
_UNDERFLOW_MARGIN = 16
# A kernel may round twice where the formula rounds once. A worst case has no z to cover that.
_WORST_CASE_MARGIN = 2


@dataclass
class Estimate:
    """A tensor in fp64, and the error that a right kernel may have in each element."""

    value: Tensor
    error: Tensor | None = None  # None: it is exact


def _log_sum_of_others(x: Tensor, axis: int) -> Tensor:
    """For each element, log Σ exp over the rest of its row."""
    whole, top = x.logsumexp(axis, True), x.argmax(axis, True)
    others = whole + (x - whole).exp_().neg_().log1p_()
    return others.scatter_(axis, top, x.scatter(axis, top, -math.inf).logsumexp(axis, True))


class Arithmetic:
    """The error model under the profile of one case."""

    def __init__(
        self, request: Mapping[str, Any], worst_case: bool, floor: float, has_scores: bool
    ) -> None:
        """`floor` is the relative error that fp32 arithmetic in another order may add."""
        self.roundings: Collection[str] = request["roundings"]
        self.work: Mapping[str, float] = request["work"]
        self.worst_case = worst_case
        self.has_scores = has_scores
        self._step: float = request["step"]
        # Cutting to tf32 errs by a whole ulp.
        self.work_unit = 2.0 ** (self.has("tf32_operands") - self.work["digits"])
        self.is_narrow = self.work["digits"] < 24 and self.has(
            "weights", "cast_operands", "scores", "tf32_operands", "bf16_operands", "fp16_operands"
        )
        # Of an operand of a product, and of the result of any other operation.
        self.operand_unit = floor + self.work_unit * self.is_narrow
        self.has_narrow_sums = self.has("half_sums", "block_sums")
        # The state of a recurrence is a running sum.
        unfused = self.has("scores") or (self.has_narrow_sums and not has_scores)
        self.result_unit = 2 * EPSILON + self.work_unit * unfused
        self._underflow = self.power(_UNDERFLOW_MARGIN * self.work["min_normal"])
        self._flushed = self.power(_FLUSHED)

    def has(self, *roundings: str) -> bool:
        return any(name in self.roundings for name in roundings)

    def power(self, x: Any) -> Any:
        """A size, in the units of an error."""
        return abs(x) if self.worst_case else x * x

    def _weight(self, unit: float) -> float:
        """The error of rounding the number 1."""
        return unit if self.worst_case else unit * unit / 3

    def _sum_weight(self, terms: int) -> float:
        """Of the additions in a sum. Truncation errs one way every time, so it grows linearly."""
        unit = self._step * (terms if self.worst_case else terms / 4 + 4)
        if self.has_narrow_sums:
            roundings = terms if self.has("half_sums") else terms / 16
            spread = max(math.sqrt(roundings), roundings / 8)
            unit += self.work_unit * (roundings if self.worst_case else spread)
        return self._weight(unit)

    def reach(self, error: Tensor) -> Tensor:
        return error if self.worst_case else error.sqrt().mul_(_REACH)

    def bounds(self, error: Tensor) -> tuple[Tensor, Tensor]:
        """The sigma and the systematic error that the judge takes."""
        zeros = torch.zeros_like(error)
        return (zeros, _WORST_CASE_MARGIN * error) if self.worst_case else (error.sqrt(), zeros)

    def rounding(self, value: Tensor, unit: float) -> Tensor:
        """The error of rounding to a format whose range is that of the working format."""
        underflow = self._underflow if unit >= self.work_unit else self._flushed
        return self.power(value).add_(underflow).mul_(self._weight(unit))

    def rounded(self, x: Estimate, unit: float) -> Estimate:
        if unit == 0:
            return x
        error = self.rounding(x.value, unit)
        return Estimate(x.value, error if x.error is None else error.add_(x.error))

    def addition(self, y: Tensor, *terms: tuple[Estimate, float]) -> Tensor:
        """Of y = Σ factor x."""
        error = self.rounding(y, self.result_unit)
        for x, factor in terms:
            if x.error is not None:
                error.add_(x.error, alpha=min(self.power(factor), UNBOUNDED))
        return error.clamp_(max=UNBOUNDED)

    def multiplication(self, y: Tensor, a: Estimate, b: Estimate) -> Tensor:
        error = self.rounding(y, self.result_unit).add_(self._flushed)
        if a.error is not None:
            error.addcmul_(a.error, self.power(b.value))
        if b.error is not None:
            size = self.power(a.value)
            error.addcmul_(b.error, size if a.error is None else size.add_(a.error))
        return error.clamp_(max=UNBOUNDED)

    @staticmethod
    def _common_errors(
        contract: Callable[[Tensor, Tensor], Tensor], a: Estimate, b: Estimate, relative: bool
    ) -> Tensor:
        """The variance of Σ a b if all of a's errors are one error, and likewise all of b's.

        That error is absolute, as that of softmax's Δ, or relative, as that of its denominator.
        """

        def signed(x: Estimate) -> Tensor:
            assert x.error is not None
            return x.error.sqrt().copysign_(x.value) if relative else x.error.sqrt()

        first = 0 if a.error is None else contract(signed(a), b.value).square_()
        return first if b.error is None else contract(a.value, signed(b)).square_().add_(first)

    def matrix_product(
        self,
        multiply: Callable[[Tensor, Tensor], Tensor],
        y: Tensor,
        operands: tuple[Estimate, Estimate],
        units: tuple[float, float],
    ) -> Tensor:
        """Each operand is first rounded with its unit."""
        a, b = map(self.rounded, operands, units)
        terms = a.value.shape[-1]
        additions = self._sum_weight(terms)
        size_a, size_b = self.power(a.value), self.power(b.value)
        own = size_a * additions
        error = multiply(own if a.error is None else own.add_(a.error), size_b)
        if b.error is not None:
            error += multiply(size_a if a.error is None else size_a.add_(a.error), b.error)
        if not self.worst_case:
            if any(x.error is not None for x in operands):
                for relative in (False, True):
                    error = error.maximum(self._common_errors(multiply, *operands, relative))
            # Equal values round alike.
            error.addcmul_(y, y, value=additions + sum(map(self._weight, units)))
        error += self.rounding(y, self.result_unit).add_(terms * self._flushed)
        return error.clamp_(max=UNBOUNDED)

    def summation(
        self,
        add_up: Callable[[Tensor], Tensor],
        y: Tensor,
        x: Estimate,
        factors: tuple[Estimate, Estimate] | None,
        shares_an_error: bool,
    ) -> Tensor:
        """`factors` are those of x, if it is a product."""
        additions = self._sum_weight(x.value.numel() // max(y.numel(), 1))
        error = self._carried(add_up, x, shares_an_error)
        if factors and not self.worst_case and any(x.error is not None for x in factors):
            common = self._common_errors(lambda a, b: add_up(a * b), *factors, relative=False)
            error = error.maximum(common)
        own = add_up(self.power(x.value)).add_(self.power(y)).mul_(additions)
        return own.add_(error).add_(self.rounding(y, self.result_unit)).clamp_(max=UNBOUNDED)

    def running_sum(self, y: Tensor, x: Estimate, axis: int, shares_an_error: bool) -> Tensor:
        """A kernel may also find it as the total, less the terms on the other side."""
        own = self.rounding(y, 2 * EPSILON)
        own = own.cumsum(axis).add_(own.amax(axis, keepdim=True))
        own += self._carried(lambda terms: terms.cumsum(axis), x, shares_an_error)
        return own.add_(self.rounding(y, self.result_unit)).clamp_(max=UNBOUNDED)

    def _carried(
        self, add_up: Callable[[Tensor], Tensor], x: Estimate, shares_an_error: bool
    ) -> Tensor:
        """What a sum takes from the errors of its terms."""
        if x.error is None:
            return x.value.new_zeros(())
        if self.worst_case:
            return add_up(x.error)
        sigma = x.error.sqrt()
        common = add_up(sigma if shares_an_error else sigma.copysign_(x.value)).square_()
        return common.maximum(add_up(x.error))

    def through(self, function: Callable[[Tensor], Tensor], y: Tensor, x: Estimate) -> Tensor:
        """What y = function(x) takes from x: its change over all of x's reach, not its slope.

        Where the two sides differ, as at a jump, the error is no longer normal, and counts twice.
        """
        reach = self.reach(x.error)
        up, down = (function(end).sub_(y).abs_() for end in (x.value + reach, x.value - reach))
        change = up.fmax(down)
        if not self.worst_case:
            change.mul_(2).sub_(up.fmin(down)).div_(_REACH)
        return self.power(change).nan_to_num_(UNBOUNDED, UNBOUNDED).clamp_(max=UNBOUNDED)

    def jump(self, size: Tensor) -> Tensor:
        """The error of a result that may be off by that much, or not at all."""
        return self.power(size if self.worst_case else size * (2 / _REACH))

    def function_rounding(self, y: Tensor, relative: float = 0, absolute: Any = 0) -> Tensor:
        """Of the hardware's exp2, log2, reciprocal and root, and a few operations around them."""
        error = self.rounding(y, self.result_unit + 6 * EPSILON + 2 * relative)
        return error.add_(self._flushed + self.power(absolute))

    def log_sum_rounding(self, y: Tensor, terms: int) -> Tensor:
        """Of y = log Σ exp x, whose sum has a relative error."""
        unit = self.work_unit * self.has("rounded_sum", "scores") + 2 * self.exp_error()
        absolute = self._sum_weight(terms) + self._weight(unit + 16 * EPSILON)
        return self.function_rounding(y).add_(absolute)

    def normalised_weights(self, y: Tensor, x: Estimate, axis: int, own: Tensor) -> Tensor | None:
        """Of y = softmax(x), where one set of scores gives both the weights and their sum.

        A weight moves most when its score moves one way and all others the other. So a key that
        dominates keeps a tight bound. `own` is the LSE's rounding. None for scores without a bound.
        """
        reach = self.reach(x.error).masked_fill(x.value.isneginf(), 0)
        if not reach.max() < FP32_MAX:
            return None
        high, low = x.value + reach, x.value - reach
        most = (high - _log_sum_of_others(low, axis)).sigmoid_()
        least = (low - _log_sum_of_others(high, axis)).sigmoid_()
        error = self.jump((most - y).maximum(y - least))
        return error.add_(self.through(torch.exp, most, Estimate(most.log(), own)))

    def exp_error(self) -> float:
        return 2.0**-13 * self.has("polynomial_exp")
