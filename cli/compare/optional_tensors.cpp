// What a file's optional tensors say about its case.
#include "cli/compare/optional_tensors.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "cli/compare/appended.hpp"
#include "fixtures/errors.hpp"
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
  const bool paged = has_page_table(named) && &ragged == &c.signature->ragged.back();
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

// Checks that a CSR table is whole. Without indices, kv_indptr cuts packed keys, as in FlashInfer.
void adopt_csr(Case& given, NamedTensors& named) {
  auto& tensors = named.operands;
  if (tensors.contains("page_indptr") && !tensors.contains("page_indices") &&
      tensors.emplace("cu_seqlens_k", tensors.at("page_indptr")).second) {
    tensors.erase("page_indptr");
  }
  for (const char* part : {"page_indptr", "page_indices", "last_page_len"}) {
    if (!tensors.contains(part)) continue;
    if (!tensors.contains("page_indptr") || !tensors.contains("page_indices")) {
      throw UsageError(tensors.at(part).name +
                       " is part of a CSR page table, which needs page_indptr and page_indices");
    }
    if (tensors.contains("block_table"))
      throw UsageError("there is a block table and a CSR table: leave one out, as with --ignore");
    given.keys.emplace("page", "1");  // until the cache's shape is read
  }
}

// Each sequence's pages, from either kind of table.
std::vector<std::vector<double>> saved_pages(const NamedTensors& named) {
  std::vector<std::vector<double>> lists;
  if (named.operands.contains("block_table")) {
    const Array table = load_index(named.operands.at("block_table"), 2);
    for (int64_t b = 0; b < table.shape[0]; ++b) {
      const auto row = table.values.begin() + b * table.shape[1];
      lists.emplace_back(row, row + table.shape[1]);
    }
    return lists;
  }
  const FileTensor& indptr = named.operands.at("page_indptr");
  const auto ends = load_index(indptr, 1).values;
  const auto pages = load_index(named.operands.at("page_indices"), 1).values;
  for (size_t i = 0; i < ends.size(); ++i) {
    const double least = i == 0 ? 0 : ends[i - 1];
    if (ends[i] < least || ends[i] > double(pages.size())) {
      throw UsageError(fmt::format("{}[{}] is {}, and must be from {} to {}", indptr.name, i,
                                   ends[i], least, pages.size()));
    }
    if (i > 0) lists.emplace_back(pages.begin() + int64_t(least), pages.begin() + int64_t(ends[i]));
  }
  return lists;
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

Array gather_pages(const Case& c, const Operand& operand, const Array& pages,
                   const NamedTensors& named) {
  const auto table = saved_pages(named);
  Array padded(c.shape(operand));
  const auto lengths = sequence_lengths(c, operand.dimensions[1]);
  const int64_t page = c.integer("page");
  for (int64_t b = 0; b < std::ssize(lengths); ++b) {
    for (int64_t t = 0; t < lengths[b]; ++t) {
      const bool listed = b < std::ssize(table) && t / page < std::ssize(table[b]);
      const double at = listed ? table[b][t / page] : -1;
      if (at < 0 || at >= double(pages.shape[0])) {
        throw UsageError(fmt::format("{} names no page of {} for token {} of sequence {}",
                                     named.operands.contains("block_table")
                                         ? "block_table"
                                         : named.operands.at("page_indices").name,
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
  adopt_csr(given, named);
  for (const char* unread : {"cache_batch_idx", "cache_leftpad"}) {
    if (const auto entry = named.operands.extract(unread))
      named.unknown.push_back(entry.mapped().name);
  }
  std::ranges::sort(named.unknown);
  for (const Operand& operand : signature.operands) {
    if (!named.operands.contains(operand.name)) continue;
    const FileTensor& tensor = named.operands.at(operand.name);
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
  if (named.operands.contains("page_indices")) given.keys.emplace("varlen", "padded");
}

bool has_page_table(const NamedTensors& named) {
  return named.operands.contains("block_table") || named.operands.contains("page_indices");
}

void derive_csr_lengths(Case& c, const NamedTensors& named) {
  if (!named.operands.contains("page_indices")) return;
  const auto lists = saved_pages(named);
  settle(c, "b", std::ssize(lists), named.operands.at("page_indptr"));
  const int64_t page = c.integer("page");
  const auto given = named.operands.find("last_page_len");
  const bool has_last = given != named.operands.end();
  const bool has_lengths = named.operands.contains("seqused_k");
  if (!has_last && has_lengths) return;
  if (!has_last && page != 1)
    throw UsageError(fmt::format("pages of {} tokens need last_page_len or seqused_k", page));
  const auto last = has_last ? load_index(given->second, 1).values : std::vector(lists.size(), 1.0);
  if (has_last) settle(c, "b", std::ssize(last), given->second);
  std::vector<int64_t> lengths(lists.size());
  for (size_t b = 0; b < lists.size(); ++b) {
    if (lists[b].empty()) continue;
    if (last[b] < 1 || last[b] > double(page)) {
      throw UsageError(fmt::format("{}[{}] is {}, and must be from 1 to {}", given->second.name, b,
                                   last[b], page));
    }
    lengths[b] = (std::ssize(lists[b]) - 1) * page + int64_t(last[b]);
  }
  c.keys.emplace("tk", std::to_string(lengths.empty() ? 0 : std::ranges::max(lengths)));
  if (lengths.empty()) return;
  const std::string text = fmt::to_string(fmt::join(lengths, "/"));
  if (has_lengths && text != c.text("lengths_k")) {
    throw UsageError(fmt::format("the CSR table gives the lengths {}, and {} gives {}", text,
                                 named.operands.at("seqused_k").name, c.text("lengths_k")));
  }
  c.keys["lengths_k"] = text;
}

bool is_saved_rearranged(const Case& c, const NamedTensors& named, const Operand& operand) {
  const Ragged* ragged = ragged_of(*c.signature, operand);
  return ragged != nullptr && (named.operands.contains("cu_seqlens" + ragged->suffix) ||
                               (operand.cache && has_page_table(named)));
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
  if (operand.cache && has_page_table(named)) return gather_pages(c, operand, saved, named);
  const Case plain = c.with(operand.name + ".dtype", "fp32");
  if (const Index packed = stored_shape(plain, operand); saved.shape != packed) {
    throw UsageError(
        fmt::format("{} [{}] does not hold the {} packed tokens that cu_seqlens counts",
                    tensor.name, fmt::join(tensor.shape, ", "), packed[1]));
  }
  return from_stored(plain, operand, std::move(saved));
}

}  // namespace attncheck
