// Reads options as the libraries spell them, such as is_causal=True, into the keys of a case.
#pragma once

#include "cli/compare/open_files.hpp"
#include "fixtures/case.hpp"

namespace attncheck {

// Gathers the options of one call from --case and from its files. Its methods throw UsageError.
class OptionReader {
 public:
  explicit OptionReader(Case& c) : c_(c) {}

  // The words of --case: any key of a case line, or a library's spelling of an option.
  void read_words(const std::vector<std::string>& words);
  // Returns false for a name that is no option's. The value must agree with what the case has.
  bool read_saved(const SavedValue& value);
  // Some meanings can be told from ours only once the case has its sizes.
  void require_same_meaning(const Case& sized) const;

  std::vector<std::string> saved;  // as in "causal=top_left (from is_causal)"

 private:
  Case& c_;
  std::map<std::string, std::string> sources_;  // of each key, as in "--case scale=1"
  bool has_jax_window_ = false;
};

// Python's None or JSON's null, which says that an argument was left out.
bool is_none(const std::string& text);

}  // namespace attncheck
