// Translates the libraries' options, and notices two that contradict each other.
#include "cli/compare/options.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "cli/compare/names.hpp"
#include "cli/compare/other_entries.hpp"
#include "fixtures/errors.hpp"
#include "fixtures/sequences.hpp"
#include "fixtures/text.hpp"

namespace attncheck {
namespace {

using Words = std::vector<std::string>;

constexpr const char* kJaxWindow = "local_window_size";
constexpr const char* kSlidingWindow = "sliding_window";  // of transformers and vLLM
constexpr double kSameNumber = 1e-6;  // relative: a saved number may have been rounded to fp32
constexpr int kLongestShown = 80;     // characters of a value in a message: a line

struct Assignment {
  std::string key;
  std::string value;
  bool is_true = false;  // it came from True, which agrees with every choice but the default
};

const Option* find_option(const Signature& signature, const std::string& spelling) {
  const Spellings& aliases = library_spellings().aliases;
  const auto found = std::ranges::find_if(signature.options, [&](const Option& x) {
    return lower_case(x.name) == spelling ||
           (aliases.contains(x.name) && contains(aliases.at(x.name), spelling));
  });
  return found == signature.options.end() ? nullptr : &*found;
}

// Nothing for None.
std::vector<Assignment> assign(const Signature& signature, const Option& option,
                               const std::string& spelling, std::string text) {
  if (contains(option.choices, text)) return {{option.name, text}};
  if (is_none(text)) return {};
  if (!option.numeric && !option.list) {
    if (contains({"false", "0"}, lower_case(text))) return {{option.name, option.choices[0]}};
    if (contains({"true", "1"}, lower_case(text))) {
      const auto& meanings = library_spellings().true_means;
      const bool special =
          meanings.contains(spelling) && contains(option.choices, meanings.at(spelling));
      return {{option.name, special ? meanings.at(spelling) : option.choices[1], true}};
    }
  }
  if (option.whole && text.ends_with(".0")) text.resize(text.size() - 2);
  return {{option.name, canonical_value(signature, option.name, text)}};
}

// The window's two sides, where one number stands for both.
Words both_sides(const std::string& spelling, const Words& items) {
  const auto width = items.size() == 1 ? parse_integer(items[0]) : std::nullopt;
  if (spelling == kJaxWindow) {
    if (std::ranges::any_of(items, [](const auto& x) { return x.starts_with('-'); })) {
      throw UsageError("JAX takes a negative width literally, and no case has such a window");
    }
    return width ? Words(2, items[0]) : items;
  }
  // It counts the query's own position, and 0 or -1 switches it off.
  if (spelling == kSlidingWindow && width) {
    return Words(2, std::to_string(std::max<int64_t>(*width, 0) - 1));
  }
  return items;
}

// Unset for a spelling that is no option's.
std::optional<std::vector<Assignment>> translate(const Signature& signature,
                                                 const std::string& spelling,
                                                 const std::string& text) {
  const Words items = split(text, " ()[],/'\"");
  const Spellings& tuples = library_spellings().tuples;
  const auto tuple = tuples.find(spelling == kSlidingWindow ? "window_size" : spelling);
  if (tuple == tuples.end() || find_option(signature, tuple->second[0]) == nullptr) {
    const Option* option = find_option(signature, spelling);
    if (option == nullptr) return std::nullopt;
    return assign(signature, *option, spelling, join(items, "/"));
  }
  std::vector<Assignment> all;
  if (is_none(text)) return all;
  const Words parts = both_sides(spelling, items);
  if (parts.size() != tuple->second.size()) {
    throw UsageError(fmt::format("{} is a pair: {}", spelling, join(tuple->second, ", ")));
  }
  for (size_t i = 0; i < parts.size(); ++i) {
    const Option& option = find_named(signature.options, "option", tuple->second[i]);
    std::ranges::copy(assign(signature, option, spelling, parts[i]), std::back_inserter(all));
  }
  return all;
}

bool agrees(const Case& c, const Assignment& x) {
  const std::string known = c.text(x.key);
  if (x.is_true) return c.meets({x.key});
  const auto a = parse_real(known);
  const auto b = parse_real(x.value);
  return a && b ? std::abs(*a - *b) <= kSameNumber * std::abs(*a) : known == x.value;
}

}  // namespace

bool is_none(const std::string& text) { return text == "None" || text == "null"; }

void OptionReader::read_words(const Words& words) {
  const Signature& signature = *c_.signature;
  for (const auto& word : words) {
    const auto parts = split(word, "=");
    if (parts.size() != 2) {
      throw UsageError(fmt::format("'{:.{}}' is not of the form key=value", word, kLongestShown));
    }
    const std::string& name = parts[0];
    const bool is_size = contains(names_of(signature.dimensions), name);  // d, and not Mamba's D
    auto all = is_size ? std::nullopt : translate(signature, lower_case(name), parts[1]);
    if (!all && !contains(case_keys(signature), name) && changes_no_result(name)) continue;
    if (!all) all = {{name, canonical_value(signature, name, parts[1])}};
    for (const Assignment& x : *all) {
      if (!c_.keys.emplace(x.key, x.value).second) throw UsageError(x.key + " is given twice");
      sources_[x.key] = "--case " + word;
      has_jax_window_ |= name == kJaxWindow;
    }
  }
}

bool OptionReader::read_saved(const SavedValue& value) {
  const Signature& signature = *c_.signature;
  const std::string spelling = last_word(value.name);
  const std::string source =
      fmt::format("the saved {}={:.{}}", value.name, value.text, kLongestShown);
  const std::string remedy = fmt::format("--ignore {} leaves it out", shell_quote(value.name));
  std::optional<std::vector<Assignment>> all;
  try {
    if (spelling == "dtype") {
      const std::string key = contains(case_keys(signature), value.name) ? value.name : spelling;
      all = {{key, canonical_value(signature, key, value.text)}};
    } else {
      all = translate(signature, spelling, value.text);
    }
  } catch (const UsageError& error) {
    throw UsageError(fmt::format("{} is not understood: {}. Give its meaning in --case; {}", source,
                                 error.what(), remedy));
  }
  if (!all) return false;
  for (const Assignment& x : *all) {
    has_jax_window_ |= spelling == kJaxWindow;
    if (c_.keys.emplace(x.key, x.value).second) {
      sources_[x.key] = source;
      saved.push_back(x.key + "=" + x.value +
                      (value.name == x.key ? "" : " (from " + value.name + ")"));
    } else if (!agrees(c_, x)) {
      sources_.emplace(x.key, fmt::format("the dump's own {}={}", x.key, c_.text(x.key)));
      throw UsageError(fmt::format("{} conflicts with {}; {}", source, sources_.at(x.key), remedy));
    }
  }
  return true;
}

void OptionReader::require_same_meaning(const Case& sized) const {
  if (!has_jax_window_ || sized.text("causal") == "top_left" ||
      sequence_lengths(sized, "tq") == sequence_lengths(sized, "tk")) {
    return;
  }
  throw UsageError(fmt::format(
      "JAX counts {} from the first key, but without is_causal a case aligns its window with the "
      "last key, and here queries and keys differ in number: give the window as a mask instead",
      kJaxWindow));
}

}  // namespace attncheck
