// The names under which people save an operator's tensors.
#include "cli/compare/names.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "fixtures/errors.hpp"
#include "fixtures/text.hpp"

namespace attncheck {
namespace {

const std::map<std::string, std::string> kSpellingsFile{
#include "spellings.inc"
};

std::vector<std::string> spellings(const Signature& signature, const Operand& operand) {
  // Names that files have, and no function's parameters.
  static const Spellings saved_only{{"k", {"k_cache"}},
                                    {"v", {"v_cache"}},
                                    {"o", {"out", "output", "attn_out", "attn_output"}},
                                    {"lse", {"softmax_lse", "logsumexp"}},
                                    {"mask", {"attention_mask"}},
                                    {"keep", {"dropout_mask"}},
                                    {"final_state", {"ht", "final_states", "last_state"}}};
  // The query, key and value have these names too where they are called r, B or x.
  static const std::map<Role, std::string> by_role{
      {Role::query, "q"}, {Role::key, "k"}, {Role::value, "v"}};
  std::vector<std::string> names{lower_case(operand.name)};
  const std::string& usual =
      by_role.contains(operand.role) ? by_role.at(operand.role) : operand.name;
  for (const Spellings* table : {&library_spellings().aliases, &saved_only}) {
    if (table->contains(usual)) std::ranges::copy(table->at(usual), std::back_inserter(names));
  }
  if (operand.is_backward()) {
    const Operand& of = find_named(signature.operands, "tensor", operand.of);
    for (const auto& x : spellings(signature, of)) {
      names.insert(names.end(), {"d" + x, "d_" + x, "grad_" + x, x + "_grad", x + ".grad"});
    }
  }
  return names;
}

// One cu_seqlens or seqused serves queries and keys alike.
std::vector<const Operand*> operands_named(const Signature& signature, const FileTensor& tensor) {
  std::vector<const Operand*> all;
  if (tensor.shape.empty() && !tensor.is_float()) return all;  // a size or a flag, as in b=2
  for (const Ragged& ragged : signature.ragged) {
    const Operand* own = recognise(signature, tensor.name + ragged.suffix);
    if (own != nullptr && own->role == Role::index) all.push_back(own);
  }
  const Operand* operand = recognise(signature, tensor.name);
  if (operand != nullptr && all.size() < 2) return {operand};
  return all;
}

}  // namespace

const LibrarySpellings& library_spellings() {
  static const auto file = nlohmann::json::parse(kSpellingsFile.at("spellings.json"));
  static const LibrarySpellings all{file.at("aliases"), file.at("tuples"), file.at("true_means")};
  return all;
}

std::string lower_case(std::string text) {
  for (char& letter : text) letter = char(std::tolower(static_cast<unsigned char>(letter)));
  return text;
}

std::string last_word(const std::string& name) {
  return lower_case(name.substr(name.find_last_of("./") + 1));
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

NamedTensors name_tensors(const Signature& signature, const std::vector<FileTensor>& tensors) {
  NamedTensors named;
  for (const FileTensor& tensor : tensors) {
    const auto operands = operands_named(signature, tensor);
    if (operands.empty()) named.unknown.push_back(tensor.name);
    for (const Operand* operand : operands) {
      const auto [first, added] = named.operands.emplace(operand->name, tensor);
      if (added) continue;
      throw UsageError(fmt::format(
          "both '{}' and '{}' could be {}: give the tensors of one call, or leave one out, as with "
          "--ignore {}",
          first->second.name, tensor.name, operand->name, shell_quote(tensor.name)));
    }
  }
  std::ranges::sort(named.unknown);
  return named;
}

}  // namespace attncheck
