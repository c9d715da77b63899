// Spells a declaration as flags, as a decorator, or as the fields of a C plugin.
#include "runner/results/declaration.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "fixtures/text.hpp"
#include "runner/results/fault_words.hpp"

namespace attncheck::inline runner {
namespace {

using Words = std::vector<std::string>;

constexpr const char* kGapOpening = "no case failed, but only with ";

struct Keyword {
  std::string key;
  std::string value;
};

Keyword keyword_of(const std::string& text) {
  const size_t equals = text.find('=');
  return {text.substr(0, equals), text.substr(equals + 1)};
}

bool was_probed(const Kernel& kernel) { return kernel.is_function && !kernel.declares_limits; }

// Its domain, but for what follows from a function's parameters.
std::string limits_of(const Kernel& kernel) {
  Words limits;
  for (const Clause& clause : kernel.domain) {
    if (std::ranges::count(kernel.expressible, clause.text(), &Clause::text) == 0)
      limits.push_back(clause.text());
  }
  return join(limits, " ");
}

std::string as_flags(const std::vector<Keyword>& keywords) {
  Words flags;
  for (const auto& [key, value] : keywords)
    flags.push_back(fmt::format("--declare {}={}", key, shell_quote(value)));
  return join(flags, " ");
}

std::string as_decorator(const std::vector<Keyword>& keywords) {
  Words arguments;
  for (const auto& [key, value] : keywords) {
    const char* quote = parse_real(value) || value == "True" || value == "False" ? "" : "\"";
    arguments.push_back(fmt::format("{0}={2}{1}{2}", key, value, quote));
  }
  return "@attncheck.declare(" + join(arguments, ", ") + ")";
}

std::string as_fields(const std::vector<Keyword>& keywords) {
  Words fields;
  Words conventions;
  for (const auto& [key, value] : keywords) {
    if (key == "layout" || key == "profile") {
      fields.push_back(fmt::format(".{} = \"{}\",", key, value));
    } else {
      conventions.push_back(fmt::format("{}={}", key, value));
    }
  }
  if (!conventions.empty())
    fields.push_back(fmt::format(".conventions = \"{}\",", join(conventions, " ")));
  return join(fields, " ");
}

// A library's function and `Attention.apply` cannot get a decorator. A pickled function comes from
// Python's `verify`, which has no command line.
std::string where_to_paste(const Kernel& kernel, const std::vector<Keyword>& keywords) {
  if (!kernel.is_function) return "put this into its attncheck_kernel:\n  " + as_fields(keywords);
  std::string decorator =
      "import attncheck, and put this above the function:\n  " + as_decorator(keywords);
  if (kernel.name.ends_with(".pickle")) return decorator;
  const size_t suffix = kernel.name.find(".py:");
  const bool in_own_file = suffix != std::string::npos && kernel.name.rfind('.') == suffix;
  return "add this to the command:\n  " + as_flags(keywords) +
         (in_own_file ? "\nor " + decorator : "");
}

}  // namespace

std::string undeclared_gap(const Kernel& kernel, bool with_limits) {
  std::vector<Keyword> keywords(kernel.learned.size());
  std::ranges::transform(kernel.learned, keywords.begin(), keyword_of);
  const bool rounds_more = std::ranges::count(keywords, "profile", &Keyword::key) > 0;
  if (with_limits && was_probed(kernel) && !limits_of(kernel).empty())
    keywords.push_back({"domain", limits_of(kernel)});
  return fmt::format("{}{}, which it does not declare.\n{}If that is what you intend, {}",
                     kGapOpening, listed(kernel.learned),
                     rounds_more ? "A profile says which intermediate results are rounded; "
                                   "`attncheck list` describes each.\n"
                                 : "",
                     where_to_paste(kernel, keywords));
}

bool is_undeclared_gap(const std::string& gap) { return gap.starts_with(kGapOpening); }

void note_limits(Kernel& kernel) {
  const std::string limits = limits_of(kernel);
  if (limits.empty()) return;
  if (!was_probed(kernel)) {
    kernel.notes.insert(kernel.notes.begin(), "cases outside its domain: " + limits);
  } else if (!kernel.learned.empty()) {
    // The verdict gives one declaration, and not probing's own beside it.
    const auto offers = [](const std::string& note) {
      return note.find("@attncheck.declare(") != std::string::npos;
    };
    std::ranges::replace_if(kernel.notes, offers,
                            "cases outside the limits that trial calls found: " + limits);
  }
}

}  // namespace attncheck::inline runner
