// Writes safetensors files, and the script that goes with a dump.
#include "cli/compare/write_dump.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <set>

#include "cli/common/console.hpp"
#include "cli/compare/seal.hpp"
#include "fixtures/errors.hpp"
#include "fixtures/placement.hpp"
#include "fixtures/quantised.hpp"
#include "fixtures/sequences.hpp"
#include "fixtures/storage.hpp"
#include "fixtures/text.hpp"
#include "properties/judge/intermediate_format.hpp"
#include "runner/results/results_file.hpp"

namespace attncheck {
namespace {

namespace fs = std::filesystem;

// script.py.in, and a formula for it under the name of each operator that has one.
const std::map<std::string, std::string> kScripts{
#include "scripts.inc"
};

constexpr const char* kReference = "reference";  // the one subcommand that writes no script

std::string script_path_of(const std::string& path) {
  return fs::path(path).replace_extension().string() + "_repro.py";
}

// The file that holds `tensors` and the reference.
std::string with_reference(std::vector<TensorToWrite> tensors, const Dump& dump,
                           const Expectations& expected, const Layout& layout,
                           const std::string& profile, const std::string& command) {
  const Case& c = dump.c;
  const Numerics numerics = numerics_for(c, profile);
  std::deque<Array> bounds;
  for (const auto& [name, want] : expected) {
    const Operand& operand = c.operand(name);
    const auto& dtypes = dump.outputs.dtypes;
    const DType dtype = dtypes.contains(name) ? dtypes.at(name) : c.dtype(operand);
    const Comparison x{.got = want.value,
                       .expected = want,
                       .dtype = dtype,
                       .through = passes_through(operand, dtype, numerics)};
    Array& bound = bounds.emplace_back(want.value.shape);
    for (int64_t i = 0; i < bound.size(); ++i) {
      const bool exact = x.is_checked(i) && std::isinf(want.value.values[i]);
      bound.values[i] = exact ? 0 : x.tolerance(i) + x.last_rounding(i);
    }
    const std::string axes = c.axes(operand);
    const std::string order = layout.orders.at(
        operand.role == Role::gradient && !operand.order.empty() ? operand.of : name);
    const auto save = [&](const char* suffix, const Array& array) {
      const bool packs = layout.packed && is_rearranged(c, operand);
      const Array& kept =
          packs ? bounds.emplace_back(to_stored(c, operand, {{operand.name, array}}, 0)) : array;
      tensors.push_back({operand.name + suffix, &kept, axes, order});
    };
    save(".want", want.value);
    save(".bound", bound);
  }
  return sealed(safetensors_bytes(tensors, {{kDumpFormatKey, std::to_string(kDumpFormat)},
                                            {kDumpSealKey, blank_seal(command)},
                                            {"case", c.line()},
                                            {"layout", layout.words},
                                            {"profile", profile}}),
                command);
}

// As a Python string. Bytes outside ASCII come back through os.fsdecode.
std::string literal(const std::string& text) {
  std::string escaped;
  for (const unsigned char byte : text) {
    escaped += byte >= 0x80                                 ? fmt::format("\\udc{:02x}", byte)
               : byte < 0x20 || byte == '"' || byte == '\\' ? fmt::format("\\x{:02x}", byte)
                                                            : std::string(1, char(byte));
  }
  return '"' + escaped + '"';
}

std::string script_constants(const fs::path& path, const Case& c, const Kernel& kernel) {
  const Operator& op = operator_of(c);
  std::vector<std::string> options;
  options.reserve(c.signature->options.size());
  for (const auto& option : c.signature->options) {
    if (option.of_inputs || (option.opt_in && (!option.numeric || !c.meets({option.name}))))
      continue;
    options.push_back(literal(option.name) + ": " +
                      (option.numeric ? fmt::format("{:#}", op.number(c, option))
                                      : literal(c.text(option.name))));
  }
  for (const auto& [dimension, suffix] : c.signature->ragged) {
    if (c.text("varlen") == "none") break;
    options.push_back(fmt::format("\"lengths{}\": [{}]", suffix,
                                  fmt::join(sequence_lengths(c, dimension), ", ")));
  }
  std::vector<std::string> inputs;
  std::vector<std::string> gradients;
  for (const Operand& operand : c.signature->operands) {
    if (!c.has(operand) || operand.role == Role::index) continue;
    if (operand.role == Role::gradient) {
      gradients.push_back(literal(operand.of) + ": " + literal(operand.name));
    }
    if (!operand.is_input()) continue;
    // The file holds a packed, paged or quantised tensor as a plain one.
    const bool plain = is_rearranged(c, operand) || is_quantised(c.dtype(operand));
    const Index shape = c.shape(operand);
    const Placement p = plain ? Placement{.strides = {shape[1] * shape[2] * shape[3],
                                                      shape[2] * shape[3], shape[3], 1}}
                              : place(c, operand, kernel.layout);
    std::vector<int64_t> strides;
    for (const char axis : shown_order(c, operand, "bthd"))
      strides.push_back(p.strides[c.axes(operand).find(axis)]);
    inputs.push_back(fmt::format("    {}: ([{}], {}),\n", literal(operand.name),
                                 fmt::join(strides, ", "), p.offset));
  }
  return fmt::format(
      "CASE = {}\nKERNEL, DEVICE = {}, {}\nFILE = {}\nOPTIONS = {{{}}}\nGRADIENTS = {{{}}}\n"
      "PLACES = {{  # the strides and offset of each input\n{}}}\nSAMPLED = {}",
      literal(c.line()), literal(kernel.name), literal(kernel.device == "cuda" ? "cuda" : "cpu"),
      literal(path.filename()), join(options, ", "), join(gradients, ", "), join(inputs, ""),
      c.integer("sample") > 1 ? "True" : "False");
}

// What keeps the script from giving a verdict: faults that the elements of one call do not show,
// and bounds that prove nothing.
std::string script_doubts(const Dump& dump, const Expectations& expected, const Kernel& kernel,
                          std::vector<Finding> findings, int threads) {
  const Numerics numerics = numerics_for(dump.c, kernel.profile);
  const Judgement judgement = judge(dump.c, dump.outputs, expected, numerics, threads);
  std::ranges::copy(judgement.findings, std::back_inserter(findings));
  std::set<std::string> doubts;
  for (const Finding& x : findings) {
    constexpr std::array kShown{Symptom::crash,     Symptom::hang,       Symptom::error,
                                Symptom::unwritten, Symptom::not_finite, Symptom::out_of_bound};
    if (std::ranges::count(kShown, x.symptom) > 0) continue;
    doubts.insert(
        literal(fmt::format("attncheck found a fault that this script cannot show ({}): {} {}",
                            to_string(x.symptom), x.tensor, x.message)));
  }
  for (const TensorError& x : judgement.tensors) {
    if (x.weak)
      doubts.insert(literal("the bound of " + x.name + " is so wide that it proves nothing"));
  }
  std::vector<std::string> overflowing;
  for (const auto& [name, want] : expected) {
    if (want.may_overflow) overflowing.push_back(literal(name));
  }
  return fmt::format("MAY_OVERFLOW = [{}]  # in a right kernel too\nDOUBTS = [{}]",
                     fmt::join(overflowing, ", "), fmt::join(doubts, ", "));
}

}  // namespace

void require_dump_path(const std::string& path, const std::string& command,
                       const std::vector<fs::path>& sources) {
  if (command == kReference && path == kStandardOutput) return;
  if (!path.ends_with(".safetensors"))
    throw UsageError("--dump needs a name that ends in .safetensors");
  std::error_code absent;
  if (!fs::is_directory(fs::absolute(path).parent_path(), absent)) {
    throw UsageError(fmt::format("--dump {}: its folder does not exist", path));
  }
  if (std::ranges::any_of(sources,
                          [&](const auto& x) { return fs::equivalent(x, path, absent); })) {
    throw UsageError(fmt::format("--dump {} would replace a file that is being read", path));
  }
  require_replaceable(path, command);
  if (command != kReference) require_replaceable(script_path_of(path), command);
}

void write_reference(const std::string& path, const Dump& dump, const Layout& layout,
                     const std::string& profile, int threads) {
  const std::string bytes =
      with_reference({}, dump, dump.evaluate(profile, threads), layout, profile, kReference);
  require_dump_path(path, kReference);  // again, as a file may have appeared since the start
  if (path != kStandardOutput) {
    write_atomically(path, bytes);
  } else if (std::fwrite(bytes.data(), bytes.size(), 1, stdout) != 1 || std::fflush(stdout) != 0) {
    throw UsageError(fmt::format("cannot write the standard output: {}", std::strerror(errno)));
  }
}

std::string write_dump(const std::string& path, const Dump& dump, const Kernel& kernel, int threads,
                       const std::vector<Finding>& findings, const std::string& command) {
  const Case& c = dump.c;
  std::vector<TensorToWrite> tensors;
  Layout layout{.words = "bthd"};
  Dump whole{.c = c, .inputs = dump.inputs, .outputs = {.dtypes = dump.outputs.dtypes}};
  for (const Operand& operand : c.signature->operands) {
    const std::string& name = operand.name;
    if (!c.has(operand) || operand.role == Role::index) continue;
    const std::string axes = c.axes(operand);
    const std::string order = shown_order(c, operand, "bthd");
    layout.orders[name] = order;
    if (operand.role == Role::statistic) layout.words += "," + name + "=" + axes;
    if (dump.outputs.values.contains(name)) {
      tensors.push_back(
          {name, &dump.outputs.values.at(name), axes, order, dump.outputs.dtypes.at(name)});
    } else if (operand.role == Role::observed) {
      Array& mask = whole.inputs.try_emplace(name, c.shape(operand), 1).first->second;
      for (double& x : mask.values) x = x == 1;
      tensors.push_back({name, &mask, axes, order, DType::boolean});
    } else if (operand.is_input()) {
      if (!dump.inputs.contains(name))
        throw UsageError("--dump: " + name + " is too large to save");
      const DType dtype = c.dtype(operand);
      tensors.push_back(
          {name, &dump.inputs.at(name), axes, order, is_quantised(dtype) ? DType::fp32 : dtype});
    }
  }
  const Expectations expected = whole.evaluate(kernel.profile, threads);
  const std::string bytes =
      with_reference(tensors, whole, expected, layout, kernel.profile, command);

  std::string script = "# " + blank_seal(command) + "\n" + kScripts.at("script.py.in");
  // The script's own formula knows only the common options. Without it, the saved results serve.
  const bool uncommon = std::ranges::any_of(
      c.signature->options, [&](const Option& x) { return x.uncommon && c.meets({x.name}); });
  const auto formula = uncommon ? kScripts.end() : kScripts.find(c.signature->name + ".py.in");
  const std::string mark = "# CASE AND FORMULA\n";
  script.replace(script.find(mark), mark.size(),
                 script_constants(path, c, kernel) + "\n" +
                     script_doubts(dump, expected, kernel, findings, threads) + "\n\n\n" +
                     (formula == kScripts.end() ? "formula = kernel = None\n" : formula->second));
  const std::string script_path = script_path_of(path);
  require_dump_path(path, command);  // again, as a file may have appeared since the start
  write_atomically(path, bytes);
  try {
    write_atomically(script_path, sealed(script, command));
  } catch (...) {
    // An earlier script would hold these tensors against another case.
    fs::remove(path);
    throw;
  }
  return field("dump", path) + field("script", "python " + shell_quote(script_path));
}

}  // namespace attncheck
