// Reads the TOML of a regression.
#include "cli/regress/regression.hpp"

#include <fmt/core.h>
#include <toml++/toml.h>

#include <cmath>
#include <filesystem>

#include "cli/common/read_toml.hpp"
#include "fixtures/errors.hpp"
#include "fixtures/text.hpp"
#include "properties/property.hpp"

namespace attncheck {
namespace {

using Words = std::vector<std::string>;
using Table = toml::table;

[[noreturn]] void reject(const Table& table, const char* key, const std::string& cause) {
  throw Misread(table.contains(key) ? *table.get(key) : table, cause);
}

std::string read_text(const Table& table, const char* key, const std::string& fallback = "") {
  return value_of(table, key, "a string", fallback);
}

// 0 where the key is left out.
double read_ratio(const Table& table, const char* key) {
  if (!table.contains(key)) return 0;
  const double value = table[key].value_or(0.0);
  if (!std::isfinite(value) || value < 1)
    reject(table, key, fmt::format("{} must be a number from 1", key));
  return value;
}

// An array of strings, each turned into a value by `read`, which may throw UsageError.
template <class Read>
auto read_list(const Table& table, const char* key, Read read) {
  constexpr const char* kKind = R"(a list of strings, as in ["..."])";
  std::vector<std::invoke_result_t<Read, std::string>> values;
  for (const toml::node& item : list_of(table, key, kKind)) {
    if (!item.is_string()) throw Misread(item, fmt::format("{} must be {}", key, kKind));
    values.push_back(read_at(item, [&] { return read(item.as_string()->get()); }));
  }
  return values;
}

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
  regression.cases = read_list(table, "cases", read);
  regression.gpu_cases = read_list(table, "gpu_cases", read);
  regression.after = read_list(table, "after", read);
  if (regression.cases.empty()) reject(table, "cases", "cases must hold at least one case line");
}

// A tensor that some case lacks could never be checked in it.
Words read_tensors(const Table& table, const char* key, const Regression& regression) {
  return read_list(table, key, [&](const std::string& name) {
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
  allow_only(table, {"support", "deterministic", "batch_invariant", "finite", "memory_ratio",
                     "time_ratio", "peer"});
  const auto peer = read_text(table, "peer");
  if (!peer.empty() && read_ratio(table, "time_ratio") == 0)
    reject(table, "peer", "a peer needs a time_ratio");
  if (const Words known = bundled_kernel_names(); !peer.empty() && !contains(known, peer))
    reject(table, "peer", unknown_name("bundled kernel", peer, known).what());
  const auto checked_by = [&](const char* key, const std::string& property) {
    Words tensors = read_tensors(table, key, regression);
    if (!tensors.empty() && regression.property != property) {
      reject(table, key, fmt::format("only property = \"{}\" checks {}", property, key));
    }
    return tensors;
  };
  return {.support = value_of<bool>(table, "support", "true or false"),
          .deterministic = checked_by("deterministic", "determinism"),
          .batch_invariant = checked_by("batch_invariant", "invariance"),
          .finite = read_tensors(table, "finite", regression),
          .memory_ratio = read_ratio(table, "memory_ratio"),
          .time_ratio = read_ratio(table, "time_ratio"),
          .peer = peer};
}

}  // namespace

Regression parse_regression(const std::string& path, const std::string& text) {
  const Table table = parse_toml(path, text);
  const auto format = value_of<int64_t>(table, "format", "a whole number");
  if (format > kRegressionFormat) {
    reject(table, "format",
           fmt::format("format {} needs a newer attncheck; this one reads up to {}", format,
                       kRegressionFormat));
  }
  if (format < 1) reject(table, "format", "a regression file starts with format = 1");
  allow_only(table, {"format", "source", "symptom", "versions", "fault", "property", "tensors",
                     "cases", "gpu_cases", "after", "schedule", "demands"});
  Regression regression{
      .name = std::filesystem::path(path).stem(),
      .locator = path,
      .source = read_text(table, "source"),
      .symptom = read_text(table, "symptom"),
      .versions = read_list(table, "versions", [](const std::string& version) { return version; }),
      .fault = read_text(table, "fault"),
      .property = read_text(table, "property", "accuracy"),
      .schedule = value_of<int64_t>(table, "schedule", "a whole number")};
  if (const Words known = names_of(all_properties()); !contains(known, regression.property)) {
    reject(table, "property", unknown_name("property", regression.property, known).what());
  }
  if (regression.schedule < 0) reject(table, "schedule", "schedule must not be negative");
  read_cases(table, regression);
  regression.tensors = read_tensors(table, "tensors", regression);
  if (const toml::node* demands = table.get("demands")) {
    if (!demands->is_table()) reject(table, "demands", "demands must be a table, as in [demands]");
    regression.demands = read_demands(*demands->as_table(), regression);
  }
  return regression;
}

}  // namespace attncheck
