// Finds each query's window, and its rows of the masks and biases.
#include "reference/softmax/pairs.hpp"

#include <algorithm>

#include "fixtures/sequences.hpp"

namespace attncheck {
namespace {

bool has(const Case& c, const std::string& name) {
  const auto& operands = c.signature->operands;
  const auto operand = std::ranges::find(operands, name, &Operand::name);
  return operand != operands.end() && c.has(*operand);
}

const Array* find(const Case& c, const Arrays& inputs, const std::string& name) {
  return has(c, name) && inputs.contains(name) ? &inputs.at(name) : nullptr;
}

}  // namespace

Pairs::Pairs(const Case& c, const Settings& settings, const Arrays& inputs)
    : queries(sequence_lengths(c, "tq")),
      keys(sequence_lengths(c, "tk")),
      settings_(settings),
      bias_(find(c, inputs, "bias")),
      keep_(find(c, inputs, "keep")),
      slopes_(find(c, inputs, "alibi_slopes")),
      sinks_(find(c, inputs, "sinks")) {
  if (!has(c, "mask")) return;
  mask_ = input_rows(c, c.operand("mask"), inputs);
  mask_shape_ = c.shape(c.operand("mask"));
}

Query Pairs::query(int64_t b, int64_t token, int64_t head) const {
  Query query{.position = token + (settings_.top_left ? 0 : keys[b] - queries[b])};
  query.begin = std::clamp<int64_t>(query.position - settings_.left, 0, keys[b]);
  query.end = std::clamp<int64_t>(query.position + settings_.right + 1, query.begin, keys[b]);
  if (slopes_ != nullptr) query.slope = slopes_->values[head];
  if (sinks_ != nullptr) query.sink = sinks_->values[head];
  if (keys[b] == 0) return query;
  const Index at{b, token, head, 0};
  if (bias_ != nullptr) query.bias = &(*bias_)[broadcast_row(bias_->shape, at)];
  if (keep_ != nullptr) query.keep = &(*keep_)[at];
  if (mask_) {
    std::vector<double> row(mask_shape_[3]);
    mask_(broadcast_row(mask_shape_, at), row);
    query.mask.assign(row.begin(), row.end());
  }
  return query;
}

}  // namespace attncheck
