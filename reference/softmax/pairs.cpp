// Finds each query's window, and its rows of the masks, the lists and the biases.
#include "reference/softmax/pairs.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "fixtures/errors.hpp"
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

// Leaves visible only the keys that `visible` has too.
void intersect(std::vector<bool>& mask, std::vector<bool> visible) {
  for (size_t key = 0; key < mask.size(); ++key) visible[key] = visible[key] && mask[key];
  mask = std::move(visible);
}

}  // namespace

std::pair<int64_t, int64_t> reach_of(const Settings& settings, int64_t position) {
  const int64_t begin = position - settings.left;
  const int64_t end = position + settings.right + 1;
  if (settings.chunk == 0) return {begin, end};
  const int64_t start = position - (position % settings.chunk + settings.chunk) % settings.chunk;
  return {std::max(begin, start), std::min(end, start + settings.chunk)};
}

Pairs::Pairs(const Case& c, const Settings& settings, const Arrays& inputs)
    : queries(sequence_lengths(c, "tq")),
      keys(sequence_lengths(c, "tk")),
      settings_(settings),
      bias_(find(c, inputs, "bias")),
      keep_(find(c, inputs, "keep")),
      slopes_(find(c, inputs, "alibi_slopes")),
      sinks_(find(c, inputs, "sinks")),
      d_lse_(find(c, inputs, "dlse")),
      positions_(find(c, inputs, "tree_positions")),
      indices_(find(c, inputs, "indices")),
      list_lengths_(find(c, inputs, "topk_length")),
      most_keys_(c.integer("tk")),
      group_(c.integer("hq") / c.integer("hkv")) {
  if (positions_ != nullptr) tree_mask_ = input_rows(c, c.operand("tree_mask"), inputs);
  if (indices_ != nullptr) {
    block_ = c.integer("index_block");
    repeated_ = c.text("repeated");
    gathers_ = !c.has_backward() && !c.meets({"mask", "bias", "alibi", "dropout", "tree"});
  }
  if (!has(c, "mask")) return;
  mask_ = input_rows(c, c.operand("mask"), inputs);
  mask_shape_ = c.shape(c.operand("mask"));
}

Query Pairs::query(int64_t b, int64_t token, int64_t head) const {
  Query query{.position = token + (settings_.top_left ? 0 : keys[b] - queries[b])};
  const auto [begin, end] = reach_of(settings_, query.position);
  query.begin = std::clamp<int64_t>(begin, 0, keys[b]);
  query.end = std::clamp<int64_t>(end, query.begin, keys[b]);
  if (slopes_ != nullptr) query.slope = slopes_->values[head];
  if (sinks_ != nullptr) query.sink = sinks_->values[head];
  if (d_lse_ != nullptr) query.d_lse = (*d_lse_)[{b, token, head, 0}];
  if (keys[b] == 0) return query;
  const Index at{b, token, head, 0};
  if (bias_ != nullptr) query.bias = &(*bias_)[broadcast_row(bias_->shape, at)];
  if (keep_ != nullptr) query.keep = &(*keep_)[at];
  if (mask_) {
    std::vector<double> row(mask_shape_[3]);
    mask_(broadcast_row(mask_shape_, at), row);
    query.mask.assign(row.begin(), row.end());
  }
  if (positions_ != nullptr) hide_outside_tree(b, token, query);
  if (indices_ != nullptr && !gathers_) {
    std::vector<bool> visible(most_keys_);
    for (const int64_t key : listed(b, token, head / group_)) visible[key] = true;
    intersect(query.mask, std::move(visible));
  }
  return query;
}

// Positions need not rise with the index, so the window becomes a part of the mask.
void Pairs::hide_outside_tree(int64_t b, int64_t token, Query& query) const {
  const int64_t prefix = keys[b] - queries[b];
  query.position = int64_t((*positions_)[{b, token}]);
  query.begin = 0;
  query.end = keys[b];
  const auto [begin, end] = reach_of(settings_, query.position);
  std::vector<double> row(most_keys_);
  tree_mask_({b, token}, row);
  std::vector<bool> visible(most_keys_);
  for (int64_t key = 0; key < keys[b]; ++key) {
    const int64_t position = key < prefix ? key : int64_t((*positions_)[{b, key - prefix}]);
    visible[key] = row[key] != 0 && position >= begin && position < end;
  }
  intersect(query.mask, std::move(visible));
}

std::span<const double> Pairs::entries(int64_t b, int64_t token, int64_t kv_head) const {
  const auto width = double(indices_->shape[3]);
  const double count = list_lengths_ != nullptr ? (*list_lengths_)[{b, token}] : width;
  return {&(*indices_)[{b, token, kv_head, 0}], size_t(std::clamp(count, 0.0, width))};
}

std::vector<int64_t> Pairs::listed(int64_t b, int64_t token, int64_t kv_head) const {
  std::vector<int64_t> found;
  for (const double entry : entries(b, token, kv_head)) {
    if (entry < 0) continue;
    const int64_t first = int64_t(entry) * block_;
    for (int64_t key = first; key < std::min(first + block_, keys[b]); ++key) found.push_back(key);
  }
  if (repeated_ == "once") {
    std::ranges::sort(found);
    found.erase(std::unique(found.begin(), found.end()), found.end());
  }
  return found;
}

void Pairs::require_possible_list(int64_t b, int64_t token, int64_t kv_head) const {
  const int64_t count = (keys[b] + block_ - 1) / block_;
  const auto list = entries(b, token, kv_head);
  const auto refuse = [&](size_t i, const std::string& cause) {
    return UsageError(fmt::format("indices[b={} t={} h={} d={}] is {}, {}", b, token, kv_head, i,
                                  list[i], cause));
  };
  for (size_t i = 0; i < list.size(); ++i) {
    if (list[i] < -1 || list[i] >= double(count)) {
      throw refuse(i, fmt::format("and that sequence has {} {}; padding is -1", count,
                                  block_ > 1 ? "blocks" : "keys"));
    }
  }
  if (repeated_ != "no") return;
  std::vector sorted(list.begin(), list.end());
  std::ranges::sort(sorted);
  const auto twice = std::adjacent_find(std::ranges::upper_bound(sorted, -1), sorted.end());
  if (twice == sorted.end()) return;
  throw refuse(
      std::ranges::find(list, *twice) - list.begin(),
      "which that list has again: say how it counts, with repeated=once or repeated=twice");
}

void Pairs::require_possible() const {
  if (positions_ == nullptr && indices_ == nullptr) return;
  for (int64_t b = 0; b < std::ssize(queries); ++b) {
    for (int64_t token = 0; token < queries[b]; ++token) {
      const auto require = [&](const char* name, const Array* x, int64_t least, int64_t most) {
        if (x == nullptr || ((*x)[{b, token}] >= least && (*x)[{b, token}] <= most)) return;
        throw UsageError(fmt::format("{}[b={} t={}] is {}, and must be from {} to {}", name, b,
                                     token, (*x)[{b, token}], least, most));
      };
      require("tree_positions", positions_, keys[b] - queries[b], keys[b] - 1);
      if (indices_ == nullptr) continue;
      require("topk_length", list_lengths_, 0, indices_->shape[3]);
      for (int64_t head = 0; head < indices_->shape[2]; ++head) {
        require_possible_list(b, token, head);
      }
    }
  }
}

}  // namespace attncheck
