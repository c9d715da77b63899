// Reads and writes the TOML of a regression.
#include "cli/regress/regression.hpp"

#include <fmt/core.h>
#include <toml++/toml.h>

#include <cmath>
#include <filesystem>
#include <sstream>

#include "cli/common/read_toml.hpp"
#include "fixtures/errors.hpp"
#include "fixtures/text.hpp"
#include "properties/property.hpp"

namespace attncheck {
namespace {

using Words = std::vector<std::string>;

// One table of a file. Each error that it throws names the file and the line.
class Table {
 public:
  Table(const std::string& path, const toml::table& table) : path_(path), table_(table) {}

  [[noreturn]] void reject(const std::string& key, const std::string& cause) const {
    const toml::node* node = table_.get(key);
    reject(node != nullptr ? *node : table_, cause);
  }

  void allow_only(const Words& known) const {
    for (const auto& [key, node] : table_) {
      if (!contains(known, key.str())) reject(node, unknown_name("key", key.str(), known).what());
    }
  }

  template <class T>
  T get(const std::string& key, const char* kind, T fallback = {}) const {
    const toml::node* node = table_.get(key);
    if (node == nullptr) return fallback;
    const auto* value = node->as<T>();
    if (value == nullptr) reject(*node, fmt::format("{} must be {}", key, kind));
    return value->get();
  }

  // 0 where the key is left out.
  [[nodiscard]] double ratio(const std::string& key) const {
    const toml::node* node = table_.get(key);
    if (node == nullptr) return 0;
    const double value = node->value_or(0.0);
    if (!std::isfinite(value) || value < 1) reject(*node, key + " must be a number from 1");
    return value;
  }

  // An array of strings, each turned into a value by `read`, which may throw UsageError.
  template <class Read>
  auto list(const std::string& key, Read read) const {
    std::vector<decltype(read(key))> values;
    const toml::node* node = table_.get(key);
    if (node == nullptr) return values;
    const std::string shape = key + " must be a list of strings, as in [\"...\"]";
    if (!node->is_array()) reject(*node, shape);
    for (const toml::node& item : *node->as_array()) {
      try {
        if (!item.is_string()) throw UsageError(shape);
        values.push_back(read(item.as_string()->get()));
      } catch (const UsageError& error) {
        reject(item, error.what());
      }
    }
    return values;
  }

 private:
  [[noreturn]] void reject(const toml::node& node, const std::string& cause) const {
    throw UsageError(fmt::format("{}:{}: {}", path_, node.source().begin.line, cause));
  }

  const std::string& path_;
  const toml::table& table_;
};

void read_cases(const Table& table, Regression& regression) {
  const Signature* signature = nullptr;
  const auto read = [&](const std::string& line) {
    Case c = parse_case(line);
    if (signature != nullptr && c.signature != signature) {
      throw UsageError("the cases of a regression must have one operator");
    }
    signature = c.signature;
    return c;
  };
  regression.cases = table.list("cases", read);
  regression.gpu_cases = table.list("gpu_cases", read);
  regression.after = table.list("after", read);
  if (regression.cases.empty()) table.reject("cases", "cases must hold at least one case line");
}

// A tensor that some case lacks could never be checked in it.
Words read_tensors(const Table& table, const std::string& key, const Regression& regression) {
  return table.list(key, [&](const std::string& name) {
    for (const auto* cases : {&regression.cases, &regression.gpu_cases}) {
      for (const Case& c : *cases) {
        const Operand& operand = c.operand(name);
        if (operand.is_input() || std::ranges::count(c.operands(), &operand) == 0) {
          throw UsageError(fmt::format("{} is no output or gradient of '{}'", name, c.line()));
        }
      }
    }
    return name;
  });
}

Demands read_demands(const Table& table, const Regression& regression) {
  table.allow_only({"support", "deterministic", "batch_invariant", "finite", "memory_ratio",
                    "time_ratio", "peer"});
  const auto peer = table.get<std::string>("peer", "a string");
  if (!peer.empty() && table.ratio("time_ratio") == 0)
    table.reject("peer", "a peer needs a time_ratio");
  if (const Words known = bundled_kernel_names(); !peer.empty() && !contains(known, peer))
    table.reject("peer", unknown_name("bundled kernel", peer, known).what());
  const auto checked_by = [&](const std::string& key, const std::string& property) {
    Words tensors = read_tensors(table, key, regression);
    if (!tensors.empty() && regression.property != property) {
      table.reject(key, fmt::format("only property = \"{}\" checks {}", property, key));
    }
    return tensors;
  };
  return {.support = table.get<bool>("support", "true or false"),
          .deterministic = checked_by("deterministic", "determinism"),
          .batch_invariant = checked_by("batch_invariant", "invariance"),
          .finite = read_tensors(table, "finite", regression),
          .memory_ratio = table.ratio("memory_ratio"),
          .time_ratio = table.ratio("time_ratio"),
          .peer = peer};
}

Regression read_regression(const std::string& path, const toml::table& root) {
  const Table table(path, root);
  const auto format = table.get<int64_t>("format", "a whole number");
  if (format > kRegressionFormat) {
    table.reject("format", fmt::format("format {} needs a newer attncheck; this one reads up to {}",
                                       format, kRegressionFormat));
  }
  if (format < 1) table.reject("format", "a regression file starts with format = 1");
  table.allow_only({"format", "source", "symptom", "versions", "fault", "property", "tensors",
                    "cases", "gpu_cases", "after", "schedule", "demands"});
  Regression regression{
      .name = std::filesystem::path(path).stem(),
      .locator = path,
      .source = table.get<std::string>("source", "a string"),
      .symptom = table.get<std::string>("symptom", "a string"),
      .versions = table.list("versions", [](const std::string& text) { return text; }),
      .fault = table.get<std::string>("fault", "a string"),
      .property = table.get<std::string>("property", "a string", "accuracy"),
      .schedule = table.get<int64_t>("schedule", "a whole number")};
  if (const Words known = names_of(all_properties()); !contains(known, regression.property)) {
    table.reject("property", unknown_name("property", regression.property, known).what());
  }
  if (regression.schedule < 0) table.reject("schedule", "schedule must not be negative");
  read_cases(table, regression);
  regression.tensors = read_tensors(table, "tensors", regression);
  if (const toml::node* demands = root.get("demands")) {
    if (!demands->is_table()) table.reject("demands", "demands must be a table, as in [demands]");
    regression.demands = read_demands({path, *demands->as_table()}, regression);
  }
  return regression;
}

std::string quote(const std::string& text) {
  std::ostringstream stream;
  stream << toml::toml_formatter(toml::value(text), toml::format_flags::allow_unicode_strings);
  return stream.str();
}

std::string entry(const std::string& key, const std::string& text) {
  return text.empty() ? "" : key + " = " + quote(text) + "\n";
}

std::string entry(const std::string& key, double ratio) {
  return ratio == 0 ? "" : fmt::format("{} = {}\n", key, ratio);
}

std::string entry(const std::string& key, Words words) {
  std::ranges::transform(words, words.begin(), quote);
  return words.empty() ? "" : key + " = [" + join(words, ", ") + "]\n";
}

std::string entry(const std::string& key, const std::vector<Case>& cases) {
  std::string lines;
  for (const Case& c : cases) lines += "  " + quote(c.line()) + ",\n";
  return cases.empty() ? "" : key + " = [\n" + lines + "]\n";
}

}  // namespace

Regression parse_regression(const std::string& path, const std::string& text) {
  try {
    return read_regression(path, parse_toml(text));
  } catch (const toml::parse_error& error) {
    throw UsageError(
        fmt::format("{}:{}: {}", path, error.source().begin.line, error.description()));
  }
}

std::string to_toml(const Regression& regression) {
  const Regression& r = regression;
  const std::string demands =
      (r.demands.support ? "support = true\n" : "") +
      entry("deterministic", r.demands.deterministic) +
      entry("batch_invariant", r.demands.batch_invariant) + entry("finite", r.demands.finite) +
      entry("memory_ratio", r.demands.memory_ratio) + entry("time_ratio", r.demands.time_ratio) +
      entry("peer", r.demands.peer);
  return fmt::format("format = {}\n", kRegressionFormat) + entry("source", r.source) +
         entry("symptom", r.symptom) + entry("versions", r.versions) + entry("fault", r.fault) +
         entry("property", r.property) + entry("tensors", r.tensors) + entry("cases", r.cases) +
         entry("gpu_cases", r.gpu_cases) + entry("after", r.after) +
         (r.schedule == 0 ? "" : fmt::format("schedule = {}\n", r.schedule)) +
         (demands.empty() ? "" : "\n[demands]\n" + demands);
}

}  // namespace attncheck
