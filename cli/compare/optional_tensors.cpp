// What a file's optional tensors say about its case.
#include "cli/compare/optional_tensors.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "cli/compare/appended.hpp"
#include "fixtures/errors.hpp"
#include "fixtures/pages.hpp"
#include "fixtures/sequences.hpp"
#include "fixtures/storage.hpp"
#include "fixtures/text.hpp"
#include "reference/states/pool.hpp"

namespace attncheck {
namespace {

void settle(Case& c, const std::string& key, int64_t size, const FileTensor& tensor) {
  if (c.keys.emplace(key, std::to_string(size)).first->second != std::to_string(size)) {
    throw UsageError(
        fmt::format("{} has {}={}, which is {} elsewhere", tensor.name, key, size, c.text(key)));
  }
}

void adopt_lengths(Case& c, const NamedTensors& named, const Ragged& ragged) {
  const bool counts = named.operands.contains("seqused" + ragged.suffix);
  const auto found = named.operands.find((counts ? "seqused" : "cu_seqlens") + ragged.suffix);
  if (found == named.operands.end()) return;
  const FileTensor& tensor = found->second;
  auto lengths = load_index(tensor, 1).values;
  if (!counts) {
    if (lengths.empty() || lengths[0] != 0) throw UsageError(tensor.name + " must start at 0");
    std::adjacent_difference(lengths.begin(), lengths.end(), lengths.begin());
    lengths.erase(lengths.begin());
  }
  std::vector<std::string> words;
  int64_t longest = 0;
  for (const double length : lengths) {
    if (length < 0 || length > INT32_MAX) {
      throw UsageError(fmt::format("{} gives a sequence {} tokens", tensor.name, length));
    }
    words.push_back(std::to_string(int64_t(length)));
    longest = std::max(longest, int64_t(length));
  }
  settle(c, c.signature->dimensions[0].name, std::ssize(lengths), tensor);
  if (!words.empty()) c.keys["lengths" + ragged.suffix] = join(words, "/");
  const bool paged =
      named.operands.contains("block_table") && &ragged == &c.signature->ragged.back();
  if (!counts || paged) c.keys.emplace(ragged.dimension, std::to_string(longest));
}

// Beside new tokens, FlashAttention's cache_seqlens does not count them.
void rename_cache_seqlens(NamedTensors& named) {
  const auto lengths = named.operands.find("seqused_k");
  if (lengths == named.operands.end() || !named.operands.contains("k_new")) return;
  if (last_word(lengths->second.name) != "cache_seqlens") return;
  if (named.operands.emplace("seqused_before", lengths->second).second)
    named.operands.erase(lengths);
}

void adopt_lengths_before(Case& c, const NamedTensors& named) {
  const auto found = named.operands.find("seqused_before");
  if (found == named.operands.end()) return;
  const auto lengths = load_index(found->second, 1).values;
  for (size_t b = 0; b < lengths.size(); ++b) {
    if (lengths[b] >= 0 && lengths[b] <= INT32_MAX) continue;
    throw UsageError(
        fmt::format("{}[{}] is {}, which is no length", found->second.name, b, lengths[b]));
  }
  settle(c, "b", std::ssize(lengths), found->second);
  c.keys.emplace("varlen", "padded");
}

bool is_rotary_table(const Operand& operand) { return contains(operand.needs, "rotary_dim"); }

// transformers also takes its [b, tk] mask of ones and zeros as floats.
bool is_padding_mask(const FileTensor& mask) {
  if (mask.shape.size() != 2 || last_word(mask.name) != "attention_mask") return false;
  const Array values = load(mask, "bd", "bd", DType::fp32);
  return is_boolean(values) && std::ranges::count(values.values, 1) > 0;
}

// Any other mask of floats is added to the scores, as in PyTorch.
void rename_additive_mask(const Signature& signature, NamedTensors& named) {
  const auto mask = named.operands.find("mask");
  if (mask == named.operands.end() || !mask->second.is_float()) return;
  if (is_padding_mask(mask->second)) return;
  if (named.operands.contains("bias") || recognise(signature, "bias") == nullptr) return;
  named.operands.emplace("bias", mask->second);
  named.operands.erase(mask);
}

Array gather_pages(const Case& c, const Operand& operand, const Array& pages, const Array& table) {
  Array padded(c.shape(operand));
  const auto lengths = sequence_lengths(c, operand.dimensions[1]);
  const int64_t page = c.integer("page");
  for (int64_t b = 0; b < std::ssize(lengths); ++b) {
    for (int64_t t = 0; t < lengths[b]; ++t) {
      const bool listed = b < table.shape[0] && t / page < table.shape[1];
      const double at = listed ? table[{b, t / page}] : -1;
      if (at < 0 || at >= double(pages.shape[0])) {
        throw UsageError(fmt::format("block_table names no page of {} for token {} of sequence {}",
                                     operand.name, t, b));
      }
      std::copy_n(&pages[{int64_t(at), t % page}], padded.shape[2] * padded.shape[3],
                  &padded[{b, t}]);
    }
  }
  return padded;
}

bool broadcasts(const Index& from, const Index& to) {
  return std::ranges::equal(from, to, [](int64_t a, int64_t b) { return a == b || a == 1; });
}

}  // namespace

bool is_boolean(const Array& array) {
  return std::ranges::all_of(array.values, [](double x) { return x == 0 || x == 1; });
}

Array load_index(const FileTensor& tensor, size_t rank) {
  if ((tensor.type != "int32" && tensor.type != "int64") || tensor.shape.size() != rank) {
    throw UsageError(fmt::format("{} must be int32 or int64, with {} ax{}s", tensor.name, rank,
                                 rank == 1 ? "i" : "e"));
  }
  const std::string axes = std::string("bd").substr(0, rank);
  return load(tensor, axes, axes, DType::int32);
}

void adopt_optional(Case& given, NamedTensors& named) {
  const Signature& signature = *given.signature;
  rename_additive_mask(signature, named);
  rename_cache_seqlens(named);
  for (const Operand& operand : signature.operands) {
    if (!named.operands.contains(operand.name)) continue;
    const FileTensor& tensor = named.operands.at(operand.name);
    if (is_page_table(operand) && operand.name != "block_table") {
      throw UsageError(fmt::format(
          "{} is part of a CSR page table, which cannot be read from a file: save the pages as "
          "block_table [b, pages] and the lengths as seqused_k, and leave the CSR table out",
          tensor.name));
    }
    if (is_rotary_table(operand) && tensor.shape.size() == 2)
      settle(given, "rotary_dim", 2 * tensor.shape[1], tensor);
    if (operand.cache && tensor.type == "fp8") given.keys.emplace(operand.name + ".dtype", "fp8");
    if (!operand.in_fp8.empty() && tensor.type == "fp8") {
      const auto need = split(operand.in_fp8[0], "=");
      given.keys.emplace(need[0], need[1]);
    }
    // Mamba-2's initial_states and final_states are [b, h, headdim, dstate].
    if (signature.name == "ssd" && !operand.transposed.empty() &&
        lower_case(tensor.name).find("states") != std::string::npos) {
      given.keys.emplace("transposed_state", "yes");
    }
    if (operand.needs.empty()) continue;
    const auto need = split(operand.needs[0], "=");
    if (given.keys.contains(need[0])) continue;
    const Option& option = find_named(signature.options, "option", need[0]);
    if (operand.role == Role::observed) {
      throw UsageError(
          fmt::format("{} needs its rate: add {}=RATE to the case", operand.name, need[0]));
    }
    if (operand.dimensions.back() == need[0] && !tensor.shape.empty()) {
      given.keys[need[0]] =
          canonical_value(signature, need[0], std::to_string(tensor.shape.back()));
      continue;
    }
    given.keys[need[0]] = need.size() > 1 ? need[1] : option.choices[1];
  }
  for (const Ragged& ragged : signature.ragged) adopt_lengths(given, named, ragged);
  adopt_lengths_before(given, named);
}

bool is_saved_rearranged(const Case& c, const NamedTensors& named, const Operand& operand) {
  const Ragged* ragged = ragged_of(*c.signature, operand);
  return ragged != nullptr && (named.operands.contains("cu_seqlens" + ragged->suffix) ||
                               (operand.cache && named.operands.contains("block_table")));
}

Case with_saved_shape(const Case& c, const Operand& operand, const Index& saved) {
  if (operand.needs.at(0) == "pool") return with_pool_shape(c, operand, saved);
  if (c.shape(operand) == saved || is_rotary_table(operand)) return c;
  const Option& option = find_named(c.signature->options, "option", operand.needs.at(0));
  for (const bool exact : {true, false}) {
    for (const auto& choice : std::span(option.choices).subspan(1)) {
      Case other = c.with(option.name, choice);
      const Index shape = other.shape(operand);
      if (exact ? shape == saved : broadcasts(saved, shape)) return other;
    }
  }
  throw UsageError(
      fmt::format("the shape of {} does not broadcast to [b, h, tq, tk]", operand.name));
}

Array as_padded(const Case& c, const NamedTensors& named, const Operand& operand, Array saved) {
  const FileTensor& tensor = named.operands.at(operand.name);
  const Index shape = c.shape(operand);
  if (is_rotary_table(operand)) saved = fit_rotary_table(c, operand, std::move(saved));
  if (!is_saved_rearranged(c, named, operand)) {
    if (saved.shape != shape && !(operand.is_input() && broadcasts(saved.shape, shape))) {
      throw UsageError(
          fmt::format("{} [{}] does not have the shape of this case's {}{}", tensor.name,
                      fmt::join(tensor.shape, ", "), operand.name,
                      operand.letters == "bths"
                          ? ", which has every query and key: expand the bias along those first"
                          : ""));
    }
    // Unused slots may hold anything.
    const bool ragged = ragged_of(*c.signature, operand) != nullptr;
    const auto lengths =
        ragged ? sequence_lengths(c, operand.dimensions[1]) : std::vector<int64_t>{};
    if (saved.shape == shape && (!ragged || c.text("varlen") == "none")) return saved;
    Array padded(shape);
    for (int64_t i = 0; i < padded.size(); ++i) {
      Index at = unflatten(shape, i);
      if (ragged && at[1] >= lengths[at[0]]) continue;
      for (int axis = 0; axis < 4; ++axis) at[axis] %= saved.shape[axis];
      padded.values[i] = saved[at];
    }
    return padded;
  }
  if (operand.cache && named.operands.contains("block_table")) {
    return gather_pages(c, operand, saved, load_index(named.operands.at("block_table"), 2));
  }
  const Case plain = c.with(operand.name + ".dtype", "fp32");
  if (const Index packed = stored_shape(plain, operand); saved.shape != packed) {
    throw UsageError(
        fmt::format("{} [{}] does not hold the {} packed tokens that cu_seqlens counts",
                    tensor.name, fmt::join(tensor.shape, ", "), packed[1]));
  }
  return from_stored(plain, operand, std::move(saved));
}

}  // namespace attncheck
