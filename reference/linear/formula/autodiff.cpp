// Each operation's value, and its rule of differentiation.
#include "reference/linear/formula/autodiff.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

namespace attncheck::linear_plain {
namespace {

Var constant(const Var& beside, double value, Eigen::Index rows = 1) {
  return beside->tape->record(Matrix::Constant(rows, 1, value));
}

// Repeats a's single row or column to fit b. Its gradient is the sum over the copies.
Var broadcast(const Var& a, const Var& b) {
  const Eigen::Index down = a->value.rows() == 1 ? b->value.rows() : 1;
  const Eigen::Index across = a->value.cols() == 1 ? b->value.cols() : 1;
  if (down == 1 && across == 1) return a;
  return a->tape->record(a->value.replicate(down, across), [=](const Matrix& dy) {
    const Matrix part = across > 1 ? Matrix(dy.rowwise().sum()) : dy;
    a->add_gradient(down > 1 ? Matrix(part.colwise().sum()) : part);
  });
}

using Function = double (*)(double);

Var by_element(const Var& a, Function f, Function derivative) {
  return a->tape->record(a->value.unaryExpr(f), [=](const Matrix& dy) {
    a->add_gradient(dy * a->value.unaryExpr(derivative));
  });
}

double logistic(double x) { return 1 / (1 + std::exp(-x)); }

Matrix product(const Matrix& a, const Matrix& b) { return a.matrix().lazyProduct(b.matrix()); }

Var matmul(const Var& a, const Var& b) {
  return a->tape->record(product(a->value, b->value), [=](const Matrix& dy) {
    a->add_gradient(product(dy, b->value.transpose()));
    b->add_gradient(product(a->value.transpose(), dy));
  });
}

}  // namespace

void Node::add_gradient(const Matrix& more) {
  if (gradient.size() == 0) gradient.setZero(value.rows(), value.cols());
  gradient += more;
}

Var Tape::record(Matrix value, Backward backward) {
  return steps_.emplace_back(
      std::make_shared<Node>(Node{this, std::move(value), std::move(backward)}));
}

void Tape::run_backward() {
  for (; !steps_.empty(); steps_.pop_back()) {
    const Node& y = *steps_.back();
    if (y.backward && y.gradient.size() > 0) y.backward(y.gradient);
  }
}

Var operator+(const Var& a, const Var& b) {
  const Var x = broadcast(a, b), y = broadcast(b, a);
  return a->tape->record(x->value + y->value, [=](const Matrix& d_sum) {
    x->add_gradient(d_sum);
    y->add_gradient(d_sum);
  });
}

Var operator*(const Var& a, const Var& b) {
  const Var x = broadcast(a, b), y = broadcast(b, a);
  return a->tape->record(x->value * y->value, [=](const Matrix& d_product) {
    x->add_gradient(d_product * y->value);
    y->add_gradient(d_product * x->value);
  });
}

Var operator/(const Var& a, const Var& b) {
  return a * by_element(b, [](double x) { return 1 / x; }, [](double x) { return -1 / (x * x); });
}

Var operator-(const Var& a, const Var& b) { return a + -b; }
Var operator+(const Var& a, double b) { return a + constant(a, b); }
Var operator*(double a, const Var& b) { return constant(b, a) * b; }
Var operator-(const Var& a) { return -1 * a; }

Var exp(const Var& a) {
  const Function f = [](double x) { return std::exp(x); };
  return by_element(a, f, f);
}

Var sqrt(const Var& a) {
  return by_element(
      a, [](double x) { return std::sqrt(x); }, [](double x) { return 0.5 / std::sqrt(x); });
}

Var sigmoid(const Var& a) {
  return by_element(a, logistic, [](double x) { return logistic(x) * logistic(-x); });
}

// log(1 + eˣ), in a form that does not overflow.
Var softplus(const Var& a) {
  return by_element(
      a, [](double x) { return std::max(x, 0.0) + std::log1p(std::exp(-std::abs(x))); }, logistic);
}

Var transpose(const Var& a) {
  return a->tape->record(a->value.transpose(),
                         [=](const Matrix& dy) { a->add_gradient(dy.transpose()); });
}

Var dot(const Var& a, const Var& b) { return matmul(transpose(a), b); }
Var outer(const Var& a, const Var& b) { return matmul(a, transpose(b)); }

// A softmax does not depend on its shift, so the maximum counts as a constant.
Var softmax(const Var& a) {
  const Var e = exp(a + -a->value.maxCoeff());
  return e / dot(e, constant(a, 1, a->value.rows()));
}

}  // namespace attncheck::linear_plain
