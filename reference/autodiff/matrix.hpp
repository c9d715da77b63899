// Matrices in fp64, and loops over their rows that may run on several threads.
#pragma once

#include <Eigen/Core>
#include <functional>

#include "reference/roundoff.hpp"

namespace attncheck::autodiff {

using Matrix = Eigen::Array<double, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;
using Vector = Eigen::Array<double, 1, Eigen::Dynamic>;

constexpr int64_t ceil_div(int64_t count, int64_t part) { return (count + part - 1) / part; }

// While it lives, the loops that this thread starts may use that many threads.
class LoopThreads {
 public:
  explicit LoopThreads(int threads);
  ~LoopThreads();
  LoopThreads(const LoopThreads&) = delete;
  LoopThreads& operator=(const LoopThreads&) = delete;

  static int count();

 private:
  int before_;
};

// The elements of those rows, as one vector.
inline Eigen::Map<const Vector> flat(const Matrix& x, Range rows) {
  return {x.data() + rows.begin * x.cols(), rows.size() * x.cols()};
}
inline Eigen::Map<Vector> flat(Matrix& x, Range rows) {
  return {x.data() + rows.begin * x.cols(), rows.size() * x.cols()};
}

// The size of a block of rows. A few such blocks stay in a core's own cache.
inline constexpr int64_t kBlockElements = 8192;

Matrix zeros(int64_t rows, int64_t columns);

void for_many_blocks(int64_t rows, int64_t columns, const std::function<void(Range)>& body);

// Calls body(range) for blocks of rows, which do not depend on the number of threads.
template <class Body>
void for_blocks(int64_t rows, int64_t columns, const Body& body) {
  const std::function<void(Range)> call = std::cref(body);
  if (rows * columns > kBlockElements) return for_many_blocks(rows, columns, call);
  if (rows > 0) call({0, rows});
}

template <class Body>
void for_rows(int64_t rows, int64_t columns, const Body& body) {
  for_blocks(rows, columns, [&](Range block) {
    for (int64_t row = block.begin; row < block.end; ++row) body(row);
  });
}

// Calls body(i) for each element of a matrix of x's shape. No call may depend on another.
template <class Body>
void for_elements(const Matrix& x, const Body& body) {
  for_blocks(x.rows(), x.cols(), [&](Range block) {
    const Body own = body;  // which no store can alias
    const int64_t end = block.end * x.cols();
#pragma omp simd
    for (int64_t i = block.begin * x.cols(); i < end; ++i) own(i);
  });
}

}  // namespace attncheck::autodiff
