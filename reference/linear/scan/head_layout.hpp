// Where the matrix of one head of one sequence lies in a tensor.
#pragma once

#include "reference/autodiff/estimate.hpp"
#include "reference/operator.hpp"

namespace attncheck::linear {

using namespace autodiff;

struct HeadLayout {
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
  bool cast = false;    // to the working format, by the kernel
  bool shared = false;  // with other heads or sequences

  [[nodiscard]] int64_t start(int64_t batch, int64_t head) const {
    return batch * batch_stride + head / group * head_stride;
  }
};

// The number of independent recurrences in a sequence.
int64_t heads_of(const Case& c);
HeadLayout head_layout(const Case& c, const Operand& operand, const Numerics& numerics);

// The matrix that begins at `start`, with no error but that of flushing to 0.
Estimate load(const HeadLayout& layout, const Array& array, int64_t start, int64_t tokens);

}  // namespace attncheck::linear
