// Reverse-mode differentiation with error bounds. An operator writes only its forward pass, in
// these operations, and the tape gives every gradient with the variance of a kernel's error in it.
#pragma once

#include <deque>
#include <functional>
#include <optional>
#include <vector>

#include "reference/autodiff/estimate.hpp"
#include "reference/profile.hpp"

namespace attncheck::autodiff {

struct Tape;

struct Node : Estimate {
  Tape* tape;
  std::optional<Estimate> gradient;

  void add_gradient(Estimate part);
  // 0 where nothing depends on the node.
  Estimate take_gradient();
};

// A node of a tape, or none.
struct Var {
  Node* node = nullptr;

  explicit operator bool() const { return node != nullptr; }
  Node* operator->() const { return node; }
  Node& operator*() const { return *node; }
};

struct Tape {
  Numerics numerics;
  std::deque<Node> nodes;
  std::vector<std::function<void()>> backward_steps;
  double systematic = 0;  // the relative error that all elements of a result may share
  bool overflows = false;

  Var leaf(Estimate x);
  // `backward` passes the gradient of the result on to its operands.
  Var result(Estimate x, std::function<void(Estimate)> backward);
  void backward();
  // Sets `overflows` if a kernel's x may be too large for that format.
  void check_range(const Estimate& x, const Format& format);
  // Adds the error of storing x in that format, and checks its range.
  void add_rounding(Estimate& x, const Format& format);
};

Var operator*(Var a, Var b);
Var operator*(Var x, double factor);
Var operator+(Var a, Var b);
Var operator+(Var x, double constant);
Var sum_channels(Var x);
Var transposed(Var x);

Var exp(Var x);
Var sigmoid(Var x);
Var softplus(Var x);
Var power(Var x, double exponent);
// Along each row.
Var softmax(Var x);
// Its backward pass reads the quotient.
Var operator/(Var numerator, Var denominator);

// x and its gradient may be stored in the working format, where the profile has `weights`.
Var rounded(Var x);

}  // namespace attncheck::autodiff
