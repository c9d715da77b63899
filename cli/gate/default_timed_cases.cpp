// The cases at which the gate times a kernel, where none is named.
#include "cli/gate/default_timed_cases.hpp"

#include <utility>

#include "properties/generate/generator.hpp"

namespace attncheck {
namespace {

constexpr int kRepairs = 16;  // each draws other sizes, which may or may not fit the domain

struct Shape {
  int64_t batch;
  int64_t heads;
  int64_t queries;  // the first token dimension
  int64_t keys;     // any other
  int64_t head_dim;
  bool backward;
};

constexpr std::array<Shape, 2> kGpuShapes{
    {{2, 16, 2048, 2048, 128, true}, {4, 16, 1, 4096, 128, false}}};
constexpr std::array<Shape, 2> kHostShapes{{{1, 1, 64, 64, 32, true}, {1, 2, 1, 256, 64, false}}};

// Halving keeps a size usual, where `repair` would draw any that fits.
Case wished(const Kernel& kernel, const Shape& shape) {
  const Signature& signature = kernel.op->signature;
  Case c{.signature = &signature};
  if (!shape.backward || !kernel.has_backward) c.keys["grad"] = "none";
  for (const char* dtype : {"fp32", "fp16", "bf16"}) {
    if (allows(kernel.domain, signature, "dtype", dtype)) c.keys["dtype"] = dtype;
  }
  int64_t tokens = shape.queries;
  for (const auto& [name, axis, fallback] : signature.dimensions) {
    c = c.with(name, axis == Axis::batch   ? shape.batch
                     : axis == Axis::head  ? shape.heads
                     : axis == Axis::token ? std::exchange(tokens, shape.keys)
                                           : shape.head_dim);
  }
  for (const Dimension& dimension : signature.dimensions) {
    for (int64_t size = c.integer(dimension.name); size > 0; size /= 2) {
      const Case halved = c.with(dimension.name, size);
      const auto objects = [&](const Clause& x) {
        return x.key == dimension.name && !x.holds(halved);
      };
      if (std::ranges::any_of(kernel.domain, objects)) continue;
      c = halved;
      break;
    }
  }
  return c;
}

}  // namespace

std::vector<Case> default_timed_cases(const Kernel& kernel) {
  std::vector<Case> cases;
  const Where anywhere;
  for (const Shape& shape : kernel.device == "host" ? kHostShapes : kGpuShapes) {
    Draw draw(kernel, anywhere, rc::Random(), 0, 0);
    for (int attempt = 0; attempt < kRepairs; ++attempt) {
      Case c = wished(kernel, shape);
      repair(c, draw.conditions(), draw);
      c = pruned(c);
      if (!inconsistency(c).empty() || !kernel.takes(c)) continue;
      c = simplified(c);
      if (std::ranges::count(cases, c) == 0) cases.push_back(c);
      break;
    }
  }
  return cases;
}

}  // namespace attncheck
