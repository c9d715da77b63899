// The kernels that a batch runs, in their order. One source file of a program may include this:
// cuda_gpu.cu, or a test that runs the same kernels on the host executor.
#pragma once

#include "reference/softmax/gpu/backward.hpp"
#include "reference/softmax/gpu/forward.hpp"
#include "reference/softmax/gpu/products.hpp"

namespace attncheck::softmax::gpu {

// launch(kernel, grid, arguments…) starts a kernel with kThreads in each block.
template <class Launch>
class Passes {
 public:
  Passes(const Batch& batch, Launch launch) : batch_(batch), launch_(launch) {}

  void run() {
    const Batch& x = batch_;
    dots(x.s, &Head::q, &Head::k, x.rules.scale);
    if (x.rules.backward) dots(x.dp, &Head::d_o, &Head::v, 1);
    if (x.along_query) {
      for_lines(find_weights);
      sums(x.p, &Head::v);
      for_lines(finish_output);
    }
    if (!x.rules.backward) return;
    for_lines(find_score_gradients);
    if (x.along_query) {
      sums(x.ds, &Head::k);
      sum({x.p.value, &Head::k, x.mean_key, Form::value});
      for_lines(finish_query_gradient);
    } else {
      sums(x.ds, &Head::q);
      for_lines(finish_key_gradient, false);
      sums(x.p, &Head::d_o);
      for_lines(finish_key_gradient, true);
    }
  }

 private:
  // CUDA's limit on y is 65535. The products take what lies beyond it in a loop.
  [[nodiscard]] dim3 grid(int64_t y, int64_t z = 1) const {
    return {unsigned(batch_.tile_count), unsigned(std::clamp<int64_t>(y, 1, 65535)), unsigned(z)};
  }
  [[nodiscard]] int64_t line_blocks() const { return parts_of(batch_.most_lines, kBlockLines); }

  template <class Kernel, class... More>
  void for_lines(Kernel kernel, More... more) {
    launch_(kernel, grid(batch_.most_lines), batch_, more...);
  }

  void dots(const DotPlanes& planes, Input of_queries, Input of_keys, double scale) {
    const Input a = batch_.along_query ? of_queries : of_keys;
    const Input b = batch_.along_query ? of_keys : of_queries;
    for (const DotJob& job :
         {DotJob{a, b, planes.value, scale},
          DotJob{a, b, planes.energy, square(scale), Form::squared_size},
          DotJob{a, b, planes.exact_energy, square(scale), Form::squared_size, false},
          DotJob{a, b, planes.steps, scale, Form::value, false, kShortStepTerms}}) {
      if (job.result == nullptr) continue;
      launch_(dot_products, grid(parts_of(batch_.most_columns, kBlockColumns), line_blocks()),
              batch_, job);
    }
  }

  void sum(const SumJob& job) {
    if (job.result == nullptr) return;
    launch_(partial_sums,
            grid(batch_.most_columns / job.step + batch_.most_ranges,
                 line_blocks() * parts_of(batch_.width, kBlockColumns)),
            batch_, job);
  }

  void sums(const Planes& x, Input b) {
    const PartPlanes& parts = batch_.parts;
    sum({x.value, b, parts.value, Form::value, kChunk});
    sum({x.variance, b, parts.variance, Form::squared_size});
    sum({x.systematic, b, parts.systematic, Form::size});
    sum({x.value, b, parts.term_energy, Form::squared_size, kStretch, SumJob::squared});
    sum({x.value, b, parts.size, Form::size});
    sum({x.value, b, parts.seen_size, Form::size, kStretch, SumJob::nonzero});
  }

  const Batch& batch_;
  Launch launch_;
};

}  // namespace attncheck::softmax::gpu
