// Sorts a file's other entries into those that are harmless and those that may matter.
#include "cli/compare/other_entries.hpp"

#include <fmt/core.h>
#include <fnmatch.h>

#include <algorithm>

#include "fixtures/errors.hpp"
#include "fixtures/text.hpp"

namespace attncheck {
namespace {

using Words = std::vector<std::string>;

constexpr size_t kMostNamesShown = 20;  // a whole model's dump has thousands

bool matches(const Words& patterns, const std::string& name) {
  return std::ranges::any_of(patterns, [&](const std::string& pattern) {
    return pattern == name || fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
  });
}

Words shown_of(const Words& names) {
  return {names.begin(), names.begin() + int64_t(std::min(names.size(), kMostNamesShown))};
}

}  // namespace

Words select_entries(OpenFiles& files, const Words& uses, const Words& patterns) {
  std::map<std::string, std::string> new_names;
  Words all = names_of(files.tensors);
  std::ranges::copy(names_of(files.values), std::back_inserter(all));
  for (const auto& word : split(join(uses, ","), ",")) {
    const Words parts = split(word, "=");
    if (parts.size() != 2) throw UsageError("--use " + word + ": give NAME=ENTRY, as in o=out_ref");
    if (!contains(all, parts[1])) throw unknown_name("entry", parts[1], all);
    if (!new_names.emplace(parts[1], parts[0]).second) {
      throw UsageError("--use names " + parts[1] + " twice");
    }
  }
  const Words ignoring = split(join(patterns, ","), ",");
  Words ignored;
  const auto select = [&](auto& entries) {
    std::erase_if(entries, [&](const auto& x) {
      if (new_names.contains(x.name) || !matches(ignoring, x.name)) return false;
      ignored.push_back(x.name);
      return true;
    });
    for (auto& x : entries) {
      if (new_names.contains(x.name)) x.name = new_names.at(x.name);
    }
  };
  select(files.tensors);
  select(files.values);
  return ignored;
}

bool changes_no_result(const std::string& name) {
  static const Words harmless = split(
      // Where in a run the call was made.
      "step global_step iter iteration epoch layer layer_id layer_idx rank world_size seed loss lr "
      "position_ids positions cache_position input_ids labels training "
      // Notes.
      "name model model_name note notes comment description author date time timestamp device gpu "
      "version *_version commit kernel backend implementation "
      // How a kernel does its work, and what it returns.
      "deterministic enable_gqa pack_gqa splits num_splits num_warps num_stages block_m block_n "
      "chunk_size max_seqlen* max_q max_k return_lse return_softmax_lse return_residual "
      "return_attn_probs output_attentions use_cache");
  return matches(harmless, last_word(name));
}

bool may_be_a_result(const OpenFiles& files, const std::string& name) {
  return std::ranges::any_of(files.tensors, [&](const FileTensor& x) {
    return x.name == name && x.is_float() && x.shape.size() > 1;
  });
}

bool repeats_the_shapes(const SavedValue& value, const Layout& layout) {
  static const Words sizes =
      split("batch batch_size bsz seqlen* seq_len* n_ctx *heads head_dim* headdim* head_size");
  const Signature& signature = *layout.c.signature;
  const std::string name = last_word(value.name);
  if (name == "layout") return as_order(value.text) == layout.orders.at(signature.operands[0].name);
  return (matches(sizes, name) || contains(names_of(signature.dimensions), name)) &&
         std::ranges::any_of(signature.dimensions, [&](const Dimension& x) {
           return layout.c.text(x.name) == value.text;
         });
}

std::string some_names(const Words& names) {
  const size_t more = names.size() - shown_of(names).size();
  return join(shown_of(names), ", ") + (more > 0 ? fmt::format(" and {} more", more) : "");
}

std::string describe_unread(const Words& names) {
  return fmt::format(
      "attncheck did not judge or read {}, which may be a result or an option of this call\n"
      "to have an entry read, give it a known name: --use NAME={}\n"
      "if it does not matter to this call: --ignore {}{}",
      some_names(names), shell_quote(names[0]), shell_quote(join(shown_of(names), ",")),
      names.size() > kMostNamesShown ? ", or a pattern such as 'mlp.*'" : "");
}

}  // namespace attncheck
