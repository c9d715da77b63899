// The names under which people save an operator's tensors.
#include "cli/compare/names.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "fixtures/errors.hpp"

namespace attncheck {
namespace {

std::vector<std::string> spellings(const Signature& signature, const Operand& operand) {
  static const std::map<Role, std::vector<std::string>> usual{
      {Role::query, {"query", "queries", "query_states", "xq"}},
      {Role::key, {"key", "keys", "key_states", "xk"}},
      {Role::value, {"value", "values", "value_states", "xv"}},
      {Role::output, {"out", "output", "attn_out", "attn_output"}},
      {Role::statistic, {"softmax_lse", "logsumexp"}}};
  static const std::map<std::string, std::vector<std::string>> others{
      {"mask", {"attn_mask", "attention_mask"}},
      {"bias", {"attn_bias"}},
      {"sinks", {"learnable_sink"}},
      {"keep", {"dropout_mask"}},
      {"seqused_k", {"cache_seqlens"}},
      {"block_table", {"page_table"}},
      {"initial_state", {"h0"}},
      {"final_state", {"ht"}}};
  std::vector<std::string> names{lower_case(operand.name)};
  if (others.contains(operand.name)) {
    names.insert(names.end(), others.at(operand.name).begin(), others.at(operand.name).end());
  }
  if (operand.is_backward()) {
    const Operand& of = find_named(signature.operands, "tensor", operand.of);
    for (const auto& x : spellings(signature, of)) {
      names.insert(names.end(), {"d" + x, "d_" + x, "grad_" + x, x + "_grad", x + ".grad"});
    }
  } else if (usual.contains(operand.role) &&
             &*std::ranges::find(signature.operands, operand.role, &Operand::role) == &operand) {
    names.insert(names.end(), usual.at(operand.role).begin(), usual.at(operand.role).end());
  }
  return names;
}

}  // namespace

std::string lower_case(std::string text) {
  for (char& letter : text) letter = char(std::tolower(static_cast<unsigned char>(letter)));
  return text;
}

const Operand* recognise(const Signature& signature, const std::string& name) {
  std::string path = "." + lower_case(name);
  std::ranges::replace(path, '/', '.');
  for (const Operand& operand : signature.operands) {
    for (const auto& spelling : spellings(signature, operand)) {
      if (path.ends_with("." + spelling)) return &operand;
    }
  }
  return nullptr;
}

Named name_tensors(const Signature& signature, const std::vector<Stored>& tensors) {
  Named named;
  for (const Stored& tensor : tensors) {
    const Operand* operand = recognise(signature, tensor.name);
    // One cu_seqlens or seqused serves queries and keys alike.
    bool shared = false;
    for (const Ragged& ragged : signature.ragged) {
      const Operand* own = recognise(signature, tensor.name + ragged.suffix);
      if (operand != nullptr || own == nullptr || own->role != Role::index) continue;
      shared = true;
      if (!named.operands.emplace(own->name, tensor).second) {
        throw UsageError(fmt::format("give {} or {}, not both", tensor.name, own->name));
      }
    }
    if (shared) continue;
    if (operand == nullptr) {
      named.unknown.push_back(tensor.name);
    } else if (const auto [first, added] = named.operands.emplace(operand->name, tensor); !added) {
      throw UsageError(fmt::format("both '{}' and '{}' could be {}: give the tensors of one call",
                                   first->second.name, tensor.name, operand->name));
    }
  }
  std::ranges::sort(named.unknown);
  return named;
}

}  // namespace attncheck
