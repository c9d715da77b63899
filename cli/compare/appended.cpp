// Derives and checks the lengths of a saved append, and looks for writes beside its new tokens.
#include "cli/compare/appended.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "cli/compare/optional_tensors.hpp"
#include "fixtures/errors.hpp"
#include "fixtures/sequences.hpp"
#include "harness/arena.hpp"

namespace attncheck {
namespace {

bool has_key_lengths(const NamedTensors& named) {
  return named.operands.contains("seqused_k") || named.operands.contains("cu_seqlens_k") ||
         named.operands.contains("page_indices");
}

bool is_unchanged(double from, double to) {
  return std::isnan(from) ? std::isnan(to) : from == to && std::signbit(from) == std::signbit(to);
}

}  // namespace

void derive_key_lengths(Case& c, const NamedTensors& named) {
  if (!named.operands.contains("seqused_before") || has_key_lengths(named)) return;
  const Array before = load_index(named.operands.at("seqused_before"), 1);
  auto lengths = sequence_lengths(c, "tq");
  int64_t longest = 0;
  for (size_t b = 0; b < lengths.size(); ++b) {
    lengths[b] += int64_t(before.values[b]);
    longest = std::max(longest, lengths[b]);
  }
  if (!lengths.empty()) c.keys.emplace("lengths_k", fmt::to_string(fmt::join(lengths, "/")));
  c.keys.emplace("tk", std::to_string(longest));  // which a pool of pages does not show
}

void require_queries_among_keys(const Case& c, const NamedTensors& named) {
  const auto given = named.operands.find("seqused_before");
  const bool has_before = given != named.operands.end();
  if (!c.meets({"append", "tree"}) || !(has_before || has_key_lengths(named))) return;
  const auto queries = sequence_lengths(c, "tq");
  const auto keys = sequence_lengths(c.without("append").without("tree"), "tk");  // as they are
  const Array before = has_before ? load_index(given->second, 1) : Array();
  for (size_t b = 0; b < keys.size(); ++b) {
    if (has_before && int64_t(before.values[b]) + queries[b] != keys[b]) {
      const int64_t total = int64_t(before.values[b]) + queries[b];
      throw UsageError(
          fmt::format("{}[{}] is {}, which makes {} keys with the {} new tokens, and {}",
                      given->second.name, b, before.values[b], total, queries[b],
                      total > c.integer("tk") && keys[b] == c.integer("tk")
                          ? fmt::format("the cache holds {}", keys[b])
                          : fmt::format("that sequence has {} elsewhere", keys[b])));
    }
    if (keys[b] < queries[b]) {
      throw UsageError(fmt::format("sequence {} has {} keys, which must include its {} {} tokens",
                                   b, keys[b], queries[b], c.meets({"append"}) ? "new" : "draft"));
    }
  }
}

Array fit_rotary_table(const Case& c, const Operand& operand, Array saved) {
  const auto keys = sequence_lengths(c, "tk");
  const auto queries = sequence_lengths(c, "tq");
  for (size_t b = 0; b < keys.size(); ++b) {
    if (queries[b] == 0 || keys[b] <= saved.shape[0]) continue;
    throw UsageError(fmt::format("{} has {} rows, and sequence {} needs the one for position {}",
                                 operand.name, saved.shape[0], b, keys[b] - 1));
  }
  saved.shape[0] = c.shape(operand)[0];
  saved.values.resize(element_count(saved.shape));
  return saved;
}

std::optional<Finding> find_stray_write(const Case& c, const NamedTensors& named,
                                        const Operand& operand, const Array& before,
                                        const Array& after) {
  const Index& shape = before.shape;
  if (after.shape != shape) {
    throw UsageError(fmt::format("{} does not have the shape of {}",
                                 named.operands.at(operand.name).name,
                                 named.operands.at(operand.updates).name));
  }
  // Each slot's number, put through the page table, shows which of them the sequences use.
  Array numbers(shape);
  const int64_t width = shape[2] * shape[3];
  for (int64_t slot = 0; slot < shape[0] * shape[1]; ++slot)
    std::fill_n(numbers.values.begin() + slot * width, width, double(slot + 1));
  std::vector<bool> used(shape[0] * shape[1] + 1);
  for (const double slot : as_padded(c, named, operand, std::move(numbers)).values)
    used[size_t(slot)] = true;
  for (int64_t i = 0; i < before.size(); ++i) {
    if (used[i / width + 1] || is_unchanged(before.values[i], after.values[i])) continue;
    return changed_input(operand.updates, has_page_table(named) ? "pthd" : "bthd", shape,
                         {i, before.values[i], after.values[i]}, true);
  }
  return std::nullopt;
}

}  // namespace attncheck
