// Estimates the cost of a case from its operator's work.
#include "properties/generate/cost.hpp"

#include <algorithm>
#include <numeric>

#include "fixtures/inputs.hpp"

namespace attncheck::inline properties {
namespace {

constexpr double kGpuBudget = 8e8;
constexpr double kHostBudget = 1.6e9;
constexpr int64_t kSmallCases = 8;
constexpr double kSmallShare = 1.0 / 16;

// What a unit of Operator::work costs, against one of softmax attention's forward reference.
constexpr double kBackward = 3;
constexpr double kKernelOnGpu = 1.0 / 256;  // a plain PyTorch function, which stores every score
constexpr double kRecurrenceOnHost = 16;    // the host executor takes each small step by itself
constexpr int64_t kQueriesInTile = 16;      // a kernel computes at least that many, even for one
// To draw or judge one. It also bounds the memory of an operator that does little with each.
constexpr double kElement = 32;

double elements_of(const Case& c) {
  double elements = 0;
  for (const Operand* x : c.operands()) {
    if (is_whole(c.dtype(*x))) continue;
    const Index shape = c.shape(*x);
    elements += std::accumulate(shape.begin(), shape.end(), 1.0, std::multiplies());
  }
  return elements;
}

}  // namespace

double cost_of(const Kernel& kernel, const Case& c) {
  const auto& dimensions = c.signature->dimensions;
  const bool on_host = kernel.device == "host";
  const bool recurrent = std::ranges::count(dimensions, Axis::token, &Dimension::axis) == 1;
  const std::string& queries = std::ranges::find(dimensions, Axis::token, &Dimension::axis)->name;
  Case run = c.without("sample");
  if (on_host && !recurrent) {
    for (const Dimension& x : dimensions) run = run.with(x.name, c.integer(x.name));
    run = run.with(queries, std::max(c.integer(queries), kQueriesInTile));
  }
  const double rate = !on_host ? kKernelOnGpu : recurrent ? kRecurrenceOnHost : 1;
  const double work = kernel.op->work(c) + rate * kernel.op->work(run);
  return std::max(work * (c.has_backward() ? kBackward : 1), kElement * elements_of(c));
}

double budget_at_scale(const Draw& draw) {
  return (draw.kernel.device == "host" ? kHostBudget : kGpuBudget) *
         (draw.index < kSmallCases ? kSmallShare : 1);
}

Case sampled(const Kernel& kernel, const Case& c, double budget) {
  constexpr double kWorthwhile = 0.8;
  Case chosen = c;
  for (const int64_t sample : kSamples) {
    const double cost = cost_of(kernel, chosen);
    if (cost <= budget || cost_of(kernel, c.with("sample", sample)) > kWorthwhile * cost) break;
    chosen = c.with("sample", sample);
  }
  return chosen;
}

}  // namespace attncheck::inline properties
