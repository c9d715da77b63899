// Counts operations and bytes from a signature, and from the options that hide pairs.
#include "runner/timing/cost.hpp"

#include <algorithm>
#include <numeric>

#include "fixtures/sequences.hpp"
#include "fixtures/storage.hpp"

namespace attncheck::inline runner {
namespace {

// Five matrix products against two, with the one that is computed again.
constexpr double kBackwardFactor = 2.5;

const Operand* first_with(const Case& c, Role role) {
  const auto found = std::ranges::find(c.signature->operands, role, &Operand::role);
  return found == c.signature->operands.end() ? nullptr : &*found;
}

const std::string& query_axis(const Case& c) { return first_with(c, Role::output)->dimensions[1]; }

// Empty for a recurrence, whose keys lie along the queries' axis.
std::string key_axis(const Case& c) {
  const Operand* key = first_with(c, Role::key);
  return key != nullptr && key->dimensions[1] != query_axis(c) ? key->dimensions[1] : "";
}

std::string option_or(const Case& c, const std::string& name, const std::string& absent) {
  return std::ranges::count(c.signature->options, name, &Option::name) > 0 ? c.text(name) : absent;
}

double tokens_along(const Case& c, const std::string& dimension) {
  if (option_or(c, "varlen", "none") == "none") {
    return c.real(c.signature->dimensions[0].name) * c.real(dimension);
  }
  const auto lengths = sequence_lengths(c, dimension);
  return double(std::reduce(lengths.begin(), lengths.end()));
}

// For one head, over all sequences.
struct Attended {
  double pairs = 0;
  double keys = 0;  // that some query sees
};

Attended attended(const Case& c) {
  const auto reach = [&](const char* side) {
    const int64_t width = std::stoll(option_or(c, side, "-1"));
    return width < 0 ? INT32_MAX : width;
  };
  const std::string causal = option_or(c, "causal", "none");
  const int64_t left = reach("window_left");
  const int64_t right = causal == "none" ? reach("window_right") : 0;
  const int64_t chunk = std::stoll(option_or(c, "attention_chunk", "0"));
  // Padding in a list counts as keys.
  const int64_t listed =
      c.meets({"topk"}) ? c.integer("topk") * c.integer("index_block") : INT32_MAX;
  const auto queries = sequence_lengths(c, query_axis(c));
  const auto keys = sequence_lengths(c, key_axis(c));
  Attended all;
  for (size_t b = 0; b < queries.size(); ++b) {
    const int64_t first = causal == "top_left" ? 0 : keys[b] - queries[b];
    int64_t seen = 0;
    int64_t reached = 0;
    for (int64_t position = first; position < first + queries[b]; ++position) {
      const int64_t start = chunk > 0 ? position - (position % chunk + chunk) % chunk : 0;
      const int64_t stop = chunk > 0 ? start + chunk : keys[b];
      const int64_t begin = std::clamp<int64_t>(std::max(position - left, start), 0, keys[b]);
      const int64_t end = std::clamp<int64_t>(std::min(position + right + 1, stop), begin, keys[b]);
      all.pairs += double(std::min(end - begin, listed));
      reached += end - std::max(begin, seen);
      seen = end;
    }
    all.keys += double(std::min(reached, queries[b] * listed));
  }
  return all;
}

double forward_flops(const Case& c) {
  const Operand& main = *first_with(c, Role::output);
  if (!key_axis(c).empty()) {
    const Index o = c.shape(main);
    return 2 * attended(c).pairs * double(o[2] * (c.shape(*first_with(c, Role::key))[3] + o[3]));
  }
  // Each token adds to every element of the state, and reads it. The other outputs are the states.
  double state = 0;
  for (const Operand& x : c.signature->operands) {
    const Index shape = c.shape(x);
    if (x.role == Role::output && &x != &main) state += double(shape[1] * shape[2] * shape[3]);
  }
  return 4 * tokens_in(c) * state;
}

double stored_bytes(const Case& c, const Operand& x) {
  Index shape = stored_shape(c, x);
  const std::string axes = c.axes(x);
  for (size_t axis = 0; axis < axes.size(); ++axis) {
    if (c.text(x.name + ".stride_" + axes[axis]) == "0") shape[axis] = 1;
  }
  return double(element_count(shape)) * info(stored_dtype(c, x)).bytes;
}

// Without the tokens that no sequence uses and, unless they are written, that no query sees.
double used_bytes(const Case& c, const Operand& x) {
  if (x.dimensions.size() < 2 || !x.order.empty() || x.role == Role::index) {
    return stored_bytes(c, x);
  }
  const Index shape = stored_shape(c, x);
  const bool keys = x.is_input() && x.dimensions[1] == key_axis(c);
  const double tokens = keys ? attended(c).keys : tokens_along(c, x.dimensions[1]);
  return stored_bytes(c, x) * tokens / std::max(double(shape[0] * shape[1]), 1.0);
}

std::vector<const Operand*> tensors_of(const Case& c, bool backward, bool with_statistic) {
  auto all = c.operands();
  std::erase_if(all, [&](const Operand* x) {
    const bool takes_no_memory = c.host_of(*x) != nullptr || (x->cache && !x->updates.empty());
    return takes_no_memory || (x->is_backward() && !backward) ||
           (x->role == Role::statistic && !with_statistic);
  });
  return all;
}

}  // namespace

double tokens_in(const Case& c) { return tokens_along(c, query_axis(c)); }

Timing cost_of(const Case& c, bool backward, bool with_statistic) {
  Timing cost{.flops = forward_flops(c) * (backward ? kBackwardFactor : 1),
              .tensor_bytes = tensor_bytes(c, backward, with_statistic)};
  for (const Operand* x : tensors_of(c, backward, with_statistic)) cost.bytes += used_bytes(c, *x);
  return cost;
}

double tensor_bytes(const Case& c, bool backward, bool with_statistic) {
  double bytes = 0;
  for (const Operand* x : tensors_of(c, backward, with_statistic)) bytes += stored_bytes(c, *x);
  return bytes;
}

double input_bytes(const Case& c, bool backward) {
  double bytes = 0;
  for (const Operand* x : tensors_of(c, backward, false)) {
    if (x->is_input()) bytes += stored_bytes(c, *x);
  }
  return bytes;
}

}  // namespace attncheck::inline runner
