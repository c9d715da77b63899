// One head of one sequence in a tensor, and what repeats in it.
#pragma once

#include "reference/autodiff/estimate.hpp"
#include "reference/operator.hpp"

namespace attncheck::linear {

// Where a slice's matrix lies in a tensor.
struct Window {
  const Operand* operand;
  Index shape;
  int64_t batch_stride = 0;
  int64_t head_stride = 0;
  int64_t group = 1;  // of heads that share it
  int64_t rows = 1;
  int64_t row_stride = 0;
  int64_t columns = 1;
  int64_t column_stride = 0;
  bool by_token = false;
  bool cast = false;
  bool shared = false;  // with other slices

  [[nodiscard]] int64_t start(int64_t batch, int64_t head) const {
    return batch * batch_stride + head / group * head_stride;
  }
};

int64_t heads_of(const Case& c);
Window window_of(const Case& c, const Operand& operand, const Numerics& numerics);

// With no error but that of flushing to 0.
Estimate load(const Window& w, const Array& array, int64_t start, int64_t tokens);

// Numbers the tokens from 0, so that those that are equal in all these matrices share a number.
std::vector<int64_t> kinds_of(const std::vector<const Matrix*>& matrices, int64_t tokens);

// The chance that two elements other than 0 have the same significand, to bf16's precision. Those
// round alike under a common factor.
double crowding(const Matrix& x);

}  // namespace attncheck::linear
