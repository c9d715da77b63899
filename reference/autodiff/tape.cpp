// Each operation of a tape: its result, and how it passes the result's gradient back.
#include "reference/autodiff/tape.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

namespace attncheck::autodiff {
namespace {

struct Derivatives {
  double value;
  double slope;
  double curvature;
};

// `value_unit` and `slope_unit` are the `unit` of function_variance, for f and for its derivative.
template <class Function>
Var apply(Var x, Function function, double value_unit = 0, double slope_unit = 0) {
  Estimate y = unset_like(*x);
  Estimate slope = unset_like(*x);
  for_elements(y.value, [&](int64_t i) {
    const Derivatives f = function(x->value(i));
    y.set(i, {f.value, function_variance(x->at(i), f.value, f.slope, value_unit)});
    slope.set(i, {f.slope, function_variance(x->at(i), f.slope, f.curvature, slope_unit)});
  });
  return x->tape->result(std::move(y), [x, slope = std::move(slope)](const Estimate& dy) {
    x->add_gradient(product(dy, slope));
  });
}

Derivatives logistic(double x) {
  const double e = std::exp(-std::abs(x));
  const double upper = 1 / (1 + e);
  const double value = x < 0 ? e * upper : upper;
  const double slope = e * upper * upper;
  return {value, slope, slope * (1 - 2 * value)};
}

// The largest weight changes by no more than the others do together.
void softmax_row(const Estimate& x, int64_t row, Estimate& p) {
  Eigen::Index top = 0;
  const double largest = x.value.row(row).maxCoeff(&top);
  Vector log_p = x.value.row(row) - largest;
  log_p -= std::log(log_p.exp().sum());
  const Vector value = log_p.exp();
  const auto reach = score_reach<Vector>({x.value.row(row), x.variance.row(row)});
  const Vector highest = highest_log_weight(log_p, reach, (value * reach).square().sum())
                             .min(std::log(kReach / 2))
                             .exp();
  Vector sigma = (highest - value) / kReach;
  sigma[top] =
      std::min(sigma[top], sigma.head(top).sum() + sigma.tail(sigma.size() - top - 1).sum());
  p.value.row(row) = value;
  p.variance.row(row) = sigma.square() + kFunctionVariance * value.square() + kFlushVariance;
}

}  // namespace

void Node::add_gradient(Estimate part) {
  part = reshaped(std::move(part), value.rows(), value.cols());
  if (gradient) part = sum(*gradient, part);
  tape->check_range(part, kFp32);
  gradient = std::move(part);
}

Estimate Node::take_gradient() {
  std::optional<Estimate> taken = std::exchange(gradient, std::nullopt);
  return taken ? std::move(*taken) : filled(value.rows(), value.cols(), 0);
}

Var Tape::leaf(Estimate x) {
  check_range(x, kFp32);
  return {&nodes.emplace_back(Node{std::move(x), this, std::nullopt})};
}

Var Tape::result(Estimate x, std::function<void(Estimate)> backward) {
  const Var y = leaf(std::move(x));
  backward_steps.emplace_back(
      [y, backward = std::move(backward)] { backward(y->take_gradient()); });
  return y;
}

void Tape::backward() {
  for (; !backward_steps.empty(); backward_steps.pop_back()) backward_steps.back()();
}

void Tape::check_range(const Estimate& x, const Format& format) {
  overflows = overflows || can_exceed(x, format.max);
}

void Tape::add_rounding(Estimate& x, const Format& format) {
  check_range(x, format);
  for_elements(x.value, [&x, rounding = variance_of(format), least = format.min_normal](int64_t i) {
    x.variance(i) = rounded_variance(x.at(i), rounding, least);
  });
}

Var operator*(Var a, Var b) {
  return a->tape->result(product(*a, *b), [a, b](const Estimate& dy) {
    a->add_gradient(product(dy, *b));
    b->add_gradient(product(dy, *a));
  });
}

Var operator*(Var x, double factor) {
  return x->tape->result(scaled(*x, factor),
                         [x, factor](const Estimate& dy) { x->add_gradient(scaled(dy, factor)); });
}

Var operator+(Var a, Var b) {
  return a->tape->result(sum(*a, *b), [a, b](Estimate dy) {
    a->add_gradient(dy);
    b->add_gradient(std::move(dy));
  });
}

Var operator+(Var x, double constant) { return x + x->tape->leaf(filled(1, 1, constant)); }

Var sum_channels(Var x) {
  return x->tape->result(reshaped(*x, x->value.rows(), 1),
                         [x](Estimate dy) { x->add_gradient(std::move(dy)); });
}

Var transposed(Var x) {
  const auto turned = [](const Estimate& e) {
    return Estimate{.value = e.value.transpose(), .variance = e.variance.transpose()};
  };
  return x->tape->result(turned(*x), [=](const Estimate& dy) { x->add_gradient(turned(dy)); });
}

Var exp(Var x) {
  return apply(x, [](double a) {
    const double y = std::exp(a);
    return Derivatives{y, y, y};
  });
}

Var sigmoid(Var x) { return apply(x, logistic, 0, 1); }

Var softplus(Var x) {
  const auto function = [](double a) {
    const Derivatives slope = logistic(a);
    const double y = std::max(a, 0.0) + std::log1p(std::exp(-std::abs(a)));
    return Derivatives{y, slope.value, slope.slope};
  };
  return apply(x, function, 1, 1);
}

Var power(Var x, double exponent) {
  return apply(x, [exponent](double a) {
    const double y = std::pow(a, exponent);
    return Derivatives{y, exponent * y / a, exponent * (exponent - 1) * y / a / a};
  });
}

Var softmax(Var x) {
  Estimate weights = unset_like(*x);
  weights.correlated_channels = double(x->value.cols());
  for_rows(x->value.rows(), x->value.cols(), [&](int64_t row) { softmax_row(*x, row, weights); });
  const Var p = x->tape->leaf(std::move(weights));
  x->tape->backward_steps.emplace_back([x, p] {
    const Estimate dp = p->take_gradient();
    const Estimate terms = product(*p, dp);
    Estimate mean = reshaped(terms, dp.value.rows(), 1);
    // The n additions of the mean and of the denominator err alike in all n results, whose values
    // sum to 0. Such errors weigh up to n times as much in a sum over them.
    mean.variance += square(kEpsilon * double(dp.value.cols())) / 3 *
                     (mean.value.square() + squared_norms(terms.value).transpose());
    x->add_gradient(product(*p, sum(dp, scaled(mean, -1))));
  });
  return p;
}

Var operator/(Var numerator, Var denominator) {
  Tape& tape = *numerator->tape;
  const Var inverse = power(denominator, -1);
  const Var y = tape.leaf(product(*numerator, *inverse));
  tape.backward_steps.emplace_back([=] {
    const Estimate dy = y->take_gradient();
    const Estimate total = reshaped(product(dy, *y), dy.value.rows(), 1);
    numerator->add_gradient(product(dy, *inverse));
    denominator->add_gradient(scaled(product(total, *inverse), -1));
  });
  return y;
}

Var rounded(Var x) {
  Tape& tape = *x->tape;
  if (!tape.numerics.weights) return x;
  const auto round = [&tape](Estimate e) {
    tape.add_rounding(e, tape.numerics.work);
    return e;
  };
  return tape.result(round(*x), [=](Estimate dy) { x->add_gradient(round(std::move(dy))); });
}

}  // namespace attncheck::autodiff
