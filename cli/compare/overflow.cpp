// Searches the scores, and their gradients, for one that fp16 cannot hold.
#include "cli/compare/overflow.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <numeric>

#include "fixtures/inputs.hpp"
#include "fixtures/parallel.hpp"
#include "runner/diagnose/hints.hpp"

namespace attncheck {
namespace {

struct Product {
  double size = 0;
  Index query{};
  int64_t key = 0;
};

double dot(const double* a, const double* b, int64_t width) {
  return std::transform_reduce(a, a + width, b, 0.0);
}

// The largest product above `least` of a wanted query's row and a key's, among as many as a hint
// has time for. Rows that are too short to reach it cost nothing.
template <class Wanted>
Product largest_product(const Array& queries, const Array& keys, double least, Wanted wanted) {
  const int64_t width = keys.shape[3];
  const auto norm = [&](const double* row) { return std::sqrt(dot(row, row, width)); };
  double longest_key = 0;
  for (int64_t i = 0; i < keys.size(); i += width) {
    longest_key = std::max(longest_key, norm(&keys.values[i]));
  }
  Product largest;
  double work = 0;
  for (int64_t row = 0; row < queries.rows() && work < kMostHintWork; ++row) {
    const double* query = &queries.values[row * width];
    if (!wanted(row) || norm(query) * longest_key <= std::max(least, largest.size)) continue;
    const Index at = unflatten(queries.shape, row * width);
    const int64_t head = at[2] / (queries.shape[2] / keys.shape[2]);
    for (int64_t key = 0; key < keys.shape[1]; ++key) {
      const int64_t start = ((at[0] * keys.shape[1] + key) * keys.shape[2] + head) * width;
      const double size = std::abs(dot(query, &keys.values[start], width));
      if (size > std::max(least, largest.size)) largest = {size, at, key};
    }
    work += double(keys.shape[1] * width);
  }
  return largest;
}

// A kernel may store the scores before or after it scales them.
double worst_scale(const Case& c) {
  const Option& option = *std::ranges::find(c.signature->options, "scale", &Option::name);
  return std::max(std::abs(operator_of(c).number(c, option)), 1.0);
}

}  // namespace

double largest_score(const Dump& dump, int threads) {
  const Array& q = dump.inputs.at("q");
  const int64_t sample = dump.c.integer("sample");
  std::vector<double> sizes(threads);
  parallel_for(threads, threads, [&](int64_t thread) {
    const auto wanted = [&](int64_t row) {
      return row % threads == thread &&
             is_sampled(row / q.shape[2] % q.shape[1], q.shape[1], sample);
    };
    sizes[thread] = largest_product(q, dump.inputs.at("k"), 0, wanted).size;
  });
  return std::ranges::max(sizes) * worst_scale(dump.c) * dump.c.real("k_scale");
}

std::string overflowing_product(const Dump& dump, const std::string& result) {
  const Case& c = dump.c;
  if (c.signature->name != "softmax_attention" || numerics_for(c, "default").work.max > kFp16.max) {
    return "";
  }
  // A row of o or of the LSE depends on its own query alone, and a gradient may on any.
  const bool backward = c.operand(result).is_backward();
  const Array& got = dump.outputs.values.at(result);
  const auto is_lost = [&](int64_t row) {
    if (backward) return true;
    const auto values = std::span(got.values).subspan(row * got.shape[3], got.shape[3]);
    return !std::ranges::all_of(values, [](double x) { return std::isfinite(x); });
  };
  const auto describe = [](const char* what, const Product& x, double factor) {
    return fmt::format("{} reaches {:.3g} at [b={} t={} h={}] and key {}, and fp16 ends at {}",
                       what, x.size * factor, x.query[0], x.query[1], x.query[2], x.key, kFp16.max);
  };
  const double scale = worst_scale(c);
  const double factor = scale * c.real("k_scale");
  const Arrays& in = dump.inputs;
  const Product score = largest_product(in.at("q"), in.at("k"), kFp16.max / factor, is_lost);
  if (score.size > 0)
    return describe(scale > 1 ? "the score scale·q·k" : "the score q·k", score, factor);
  if (!backward) return "";
  const Product dp = largest_product(in.at("do"), in.at("v"), kFp16.max, is_lost);
  return dp.size > 0 ? describe("the weights' gradient dP = do·v", dp, 1) : "";
}

}  // namespace attncheck
