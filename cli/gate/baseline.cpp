// Reads and rewrites the gate's file.
#include "cli/gate/baseline.hpp"

#include <fmt/core.h>
#include <toml++/toml.h>

#include <cmath>
#include <deque>
#include <span>

#include "cli/common/read_toml.hpp"
#include "fixtures/errors.hpp"
#include "fixtures/text.hpp"
#include "runner/results/write_file.hpp"

namespace attncheck {
namespace {

using Strings = std::vector<std::string>;

const toml::table& table_of(const toml::node& node, const Strings& keys = {}) {
  if (!node.is_table()) throw Misread(node, "expected a table");
  if (!keys.empty()) allow_only(*node.as_table(), keys);
  return *node.as_table();
}

std::string text_of(const toml::node& node) {
  if (!node.is_string()) throw Misread(node, "expected a text in quotes");
  return node.as_string()->get();
}

std::string text_of(const toml::table& table, const char* key, bool required = true) {
  std::string text = value_of<std::string>(table, key, "a text in quotes");
  if (required && split(text).empty())
    throw Misread(table, fmt::format("this table needs a {}", key));
  return text;
}

PerTensor read_figures(const toml::node& node, const Case& c) {
  PerTensor figures;
  for (const auto& [name, value] : table_of(node, names_of(c.signature->operands))) {
    const double figure = value.value_or(-1.0);
    if (!std::isfinite(figure) || figure < 0) throw Misread(value, "expected a number from 0");
    figures.emplace(name.str(), figure);
  }
  return figures;
}

// ["property", "case"], and with `size` 3 the errors too.
GivenCase read_given(const toml::node& node, size_t size, const Kernel& kernel) {
  const toml::array* parts = node.as_array();
  if (!parts || parts->size() != size)
    throw Misread(node,
                  fmt::format(R"(expected ["property", "case"{}])", size > 2 ? ", {errors}" : ""));
  return read_at(node, [&] {
    GivenCase given{&find_property(text_of((*parts)[0])), parse_case(text_of((*parts)[1]))};
    if (given.c.signature != &kernel.op->signature)
      throw UsageError("the case is not one of " + kernel.op->signature.name);
    return given;
  });
}

Record read_record(const toml::node& node) {
  const auto& table =
      table_of(node, {"name", "op", "device", "device_name", "profile", "versions", "attncheck",
                      "build", "flags", "noise", "passed", "known_cases"});
  Record record{
      .kernel = {.name = text_of(table, "name"),
                 .op = read_at(node, [&] { return &find_operator(text_of(table, "op")); }),
                 .device = text_of(table, "device"),
                 .device_name = text_of(table, "device_name"),
                 .profile = text_of(table, "profile")},
      .attncheck = text_of(table, "attncheck"),
      .build = text_of(table, "build", false),
      .flags = text_of(table, "flags", false),
      .first_line = node.source().begin.line};
  for (const auto& [key, value] : table)
    record.last_line = std::max<size_t>(record.last_line, value.source().end.line);
  if (const toml::node* versions = table.get("versions")) {
    for (const auto& [name, version] : table_of(*versions))
      record.kernel.versions.emplace(name.str(), text_of(version));
  }
  const Case any{.signature = &record.kernel.op->signature};
  if (const toml::node* noise = table.get("noise")) record.noise = read_figures(*noise, any);
  for (const toml::node& one : list_of(table, "passed", "a list")) {
    record.passed.push_back({.given = read_given(one, 3, record.kernel),
                             .rms = read_figures(one.as_array()->back(), any)});
  }
  if (record.passed.empty()) throw Misread(node, "this kernel has no case under `passed`");
  for (const toml::node& one : list_of(table, "known_cases", "a list"))
    record.known.push_back(read_given(one, 2, record.kernel));
  return record;
}

KnownFailure read_known(const toml::node& node, const std::string& path) {
  const auto& table = table_of(node, {"kernel", "device", "where", "symptom", "tensor", "reason"});
  KnownFailure known{.place = fmt::format("{}:{}", path, node.source().begin.line),
                     .kernel = text_of(table, "kernel", false),
                     .device = text_of(table, "device", false),
                     .where = text_of(table, "where"),
                     .tensors = split(text_of(table, "tensor", false), " ,"),
                     .reason = text_of(table, "reason")};
  for (const auto& name : split(text_of(table, "symptom"), " ,"))
    known.symptoms.push_back(read_at(*table.get("symptom"), [&] { return parse_symptom(name); }));
  return known;
}

bool share_place(const Kernel& a, const Kernel& b) {
  return same_name(a.name, b.name) && a.place() == b.place();
}

Baseline parse(const std::string& path, const Strings& lines) {
  const toml::table file = parse_toml(path, join(lines, "\n"));
  const int64_t format = file["format"].value_or(int64_t{0});
  if (format < 1) throw Misread(file, "a baseline starts with `format = 1`");
  if (format > kBaselineFormat) {
    throw Misread(*file.get("format"),
                  fmt::format("it has format {}, and this attncheck reads formats up to {}", format,
                              kBaselineFormat));
  }
  allow_only(file, {"format", "known", "kernel"});
  Baseline baseline{.path = path, .lines = lines};
  for (const toml::node& node : list_of(file, "known", "a list or [[known]]"))
    baseline.known.push_back(read_known(node, path));
  for (const toml::node& node : list_of(file, "kernel", "a list or [[kernel]]")) {
    Record record = read_record(node);
    const Record* twin = baseline.find(record.kernel);
    if (twin && share_place(twin->kernel, record.kernel))
      throw Misread(node, fmt::format("line {} has this kernel and device too", twin->first_line));
    baseline.records.push_back(std::move(record));
  }
  return baseline;
}

std::string braced(const Strings& pairs) {
  return pairs.empty() ? "{}" : "{ " + join(pairs, ", ") + " }";
}

std::string write_figures(const PerTensor& figures, const Record& record) {
  Strings pairs;
  for (const auto& name : names_of(record.kernel.op->signature.operands)) {
    if (figures.contains(name)) pairs.push_back(fmt::format("{} = {:.3g}", name, figures.at(name)));
  }
  return braced(pairs);
}

std::string write_given(const GivenCase& given) {
  return fmt::format(R"("{}", "{}")", given.property->name, given.c.line());
}

std::string write_record(const Record& record) {
  const Kernel& kernel = record.kernel;
  Strings versions;
  for (const auto& [name, version] : kernel.versions)
    versions.push_back(in_quotes(name) + " = " + in_quotes(version));
  std::string text = fmt::format(
      "[[kernel]]\nname = {}\nop = {}\ndevice = {}\ndevice_name = {}\nprofile = {}\nversions = {}\n"
      "attncheck = {}\n{}noise = {}\npassed = [\n",
      in_quotes(kernel.name), in_quotes(kernel.op->signature.name), in_quotes(kernel.device),
      in_quotes(kernel.device_name), in_quotes(kernel.profile), braced(versions),
      in_quotes(record.attncheck),
      (record.build.empty() ? "" : "build = " + in_quotes(record.build) + "\n") +
          (record.flags.empty() ? "" : "flags = " + in_quotes(record.flags) + "\n"),
      write_figures(record.noise, record));
  for (const auto& [given, rms] : record.passed)
    text += fmt::format("  [{}, {}],\n", write_given(given), write_figures(rms, record));
  if (!record.known.empty()) text += "]\nknown_cases = [\n";
  for (const GivenCase& given : record.known) text += "  [" + write_given(given) + "],\n";
  return text + "]\n";
}

// What a line of a [[kernel]] table is about, whatever its figures: a key, or a case.
std::string subject_of(const std::string& line) {
  const auto words = split(line);
  const bool is_case = !words.empty() && words[0].starts_with("[\"");
  const size_t end = is_case ? std::min(line.find('{'), line.rfind('"') + 1) : line.find('=');
  return join(split(line.substr(0, end), " \t,"), " ");
}

// The new table, with the comments of the old one. Each stays at the end of its line, or above it.
// A comment whose line is gone moves to above the table.
std::string with_comments(const std::string& table, std::span<const TomlLine> old) {
  const Strings lines = split(table, "\n");
  std::map<std::string, std::deque<size_t>> free_lines;
  for (size_t i = 0; i < lines.size(); ++i) free_lines[subject_of(lines[i])].push_back(i);
  Strings commented = lines;
  std::string homeless;
  std::string above;
  for (const auto& [code, comment] : old) {
    if (split(code).empty()) {
      if (!comment.empty()) above += comment + "\n";
      continue;
    }
    if (auto& same = free_lines[subject_of(code)]; !same.empty()) {
      commented[same.front()] = above + lines[same.front()] + comment;
      same.pop_front();
    } else {
      homeless += above + (comment.empty() ? "" : comment.substr(comment.find('#')) + "\n");
    }
    above.clear();
  }
  return homeless + above + (lines.empty() ? "" : join(commented, "\n") + "\n");
}

std::string with_records(const Baseline& baseline, const std::vector<Record>& records) {
  const std::vector<TomlLine> old_lines = split_comments(join(baseline.lines, "\n"));
  Strings pieces;
  for (const auto& line : baseline.lines) pieces.push_back(line + "\n");
  for (const Record& record : records) {
    const std::string table = record.passed.empty() ? "" : write_record(record);
    const Record* old = baseline.find(record.kernel);
    if (!old || !share_place(old->kernel, record.kernel)) {
      if (!table.empty()) pieces.push_back("\n" + table);
      continue;
    }
    const size_t first = old->first_line - 1;
    for (size_t i = first; i < old->last_line; ++i) pieces[i].clear();
    pieces[first] =
        with_comments(table, std::span(old_lines).subspan(first, old->last_line - first));
  }
  std::string text = join(pieces, "");
  // A file that cannot be read back must not replace one that can.
  parse(baseline.path + " as updated", split(text, "\n"));
  return text;
}

}  // namespace

const Record* Baseline::find(const Kernel& kernel) const {
  const Record* found = nullptr;
  for (const Record& record : records) {
    if (!same_name(record.kernel.name, kernel.name)) continue;
    if (share_place(record.kernel, kernel)) return &record;
    if (!found || record.kernel.device == kernel.device) found = &record;
  }
  return found;
}

Baseline read_baseline(const std::string& path) { return parse(path, read_lines(path)); }

Baseline empty_baseline(const std::string& path) {
  return {
      .path = path,
      .lines = {"# For `attncheck gate`. --update writes the [[kernel]] tables; [[known]] tables "
                "are yours.",
                fmt::format("format = {}", kBaselineFormat)}};
}

void update_baseline(const std::string& path, const std::vector<Record>& records) {
  // The file is read again, as another gate or the user may have changed it during this run.
  update_file(path, [&](bool exists) {
    return with_records(exists ? read_baseline(path) : empty_baseline(path), records);
  });
}

}  // namespace attncheck
