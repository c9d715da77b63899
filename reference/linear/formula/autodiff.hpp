// Matrices that record the chain rule as they are computed, so that a formula needs no backward
// pass of its own. A vector is a column, and a number is a 1 × 1 matrix.
#pragma once

#include <Eigen/Core>
#include <functional>
#include <memory>
#include <vector>

namespace attncheck::linear_plain {

using Matrix = Eigen::ArrayXXd;

// Passes dy, the gradient of a result y, on to what y was computed from.
using Backward = std::function<void(const Matrix& dy)>;

class Tape;

struct Node {
  Tape* tape;
  Matrix value;
  Backward backward;
  Matrix gradient;  // empty until one arrives

  void add_gradient(const Matrix& more);
};

using Var = std::shared_ptr<Node>;

class Tape {
 public:
  // Without `backward`, the value is a constant.
  Var record(Matrix value, Backward backward = nullptr);
  // Takes the gradients that have arrived back through every step, from the last to the first.
  void run_backward();

 private:
  std::vector<Var> steps_;
};

// By element. A single row or column is repeated to fit the other side.
Var operator+(const Var& a, const Var& b);
Var operator-(const Var& a, const Var& b);
Var operator*(const Var& a, const Var& b);
Var operator/(const Var& a, const Var& b);
Var operator+(const Var& a, double b);
Var operator*(double a, const Var& b);
Var operator-(const Var& a);

Var exp(const Var& a);
Var sqrt(const Var& a);
Var sigmoid(const Var& a);
Var softplus(const Var& a);

Var transpose(const Var& a);
Var dot(const Var& a, const Var& b);    // aᵀ b
Var outer(const Var& a, const Var& b);  // a bᵀ
Var softmax(const Var& a);              // of a vector

}  // namespace attncheck::linear_plain
