// Adds up a kernel's results into tolerances, error curves and coverage.
#include "cli/report/figures.hpp"

#include <fmt/core.h>

#include <bit>
#include <cmath>

#include "fixtures/errors.hpp"
#include "fixtures/patterns.hpp"
#include "fixtures/text.hpp"

namespace attncheck {
namespace {

// Longer sums have larger errors. Past this size, a case is kept from setting the usual tolerances.
constexpr int64_t kVeryLarge = 16384;

int64_t octave(int64_t size) { return size > 0 ? int64_t(std::bit_ceil(uint64_t(size))) : 0; }

// A case line holds only the keys that differ from their defaults.
bool sets(const Case& c, std::string_view field) {
  return std::ranges::any_of(
      c.keys, [&](const auto& key) { return key.first.find(field) != std::string::npos; });
}

InputClass classify(const Case& c) {
  if (sets(c, ".dtype"))
    return {InputClass::mixed, "mixed", "tensors of different dtypes, listed by their own"};
  if (sets(c, "gain")) return {InputClass::gain, "gain", "inputs multiplied by a gain"};
  const Pattern& pattern = find_named(patterns(), "input pattern", c.text("inputs"));
  if (pattern.kind == PatternKind::extreme)
    return {InputClass::extreme, std::string(pattern.name), std::string(pattern.summary)};
  for (const auto& dimension : c.signature->dimensions) {
    if (c.integer(dimension.name) > kVeryLarge)
      return {InputClass::very_large, "very_large", fmt::format("a size above {}", kVeryLarge)};
  }
  for (const auto& option : c.signature->options) {
    if (option.numeric && c.text(option.name) != option.choices.front())
      return {InputClass::other_option, "other_" + option.name,
              "values of order one, and another " + option.name};
  }
  if (pattern.name == "normal")
    return {InputClass::normal, "normal", "N(0, 1) inputs, default scale"};
  return {InputClass::ordinary, "ordinary",
          "other values of order one (peaked, offset, probes), default scale"};
}

void widen(Tolerance& tolerance, const Case& c, const TensorError& error) {
  tolerance.max_abs = std::max(tolerance.max_abs, error.max_abs);
  tolerance.max_rel = std::max(tolerance.max_rel, error.max_rel);
  tolerance.rms = std::max(tolerance.rms, error.rms);
  tolerance.max_ulps = std::max(tolerance.max_ulps, error.max_ulps);
  tolerance.share = std::max(tolerance.share, error.share);
  tolerance.atol = std::max(tolerance.atol, error.atol);
  tolerance.rtol = std::max(tolerance.rtol, 2 * info(error.dtype).format.u());
  for (const auto& dimension : c.signature->dimensions)
    tolerance.sizes[dimension.name].add(c.integer(dimension.name));
}

void add_tolerances(Figures& figures, const Result& result, const InputClass& inputs,
                    bool repeated) {
  const Case& c = result.c;
  for (const TensorError& error : result.tensors) {
    if (error.checked == 0) continue;
    Tolerance& tolerance = figures.tolerances[{
        .inputs = inputs,
        .dtype = inputs.rank == InputClass::mixed ? error.dtype : parse_dtype(c.text("dtype")),
        .operand = &c.operand(error.name) - c.signature->operands.data(),
        .tensor = error.name}];
    widen(tolerance, c, error);
    if (repeated) continue;
    ++tolerance.cases;
    tolerance.recommendation.add(c, error);
    tolerance.overflowed += error.not_finite > 0;
  }
}

void add_curves(Figures& figures, const Result& result) {
  const Case& c = result.c;
  for (const TensorError& error : result.tensors) {
    const double relative = error.rms / error.rms_want;
    const double bound = error.rms_bound / error.rms_want;
    // A logarithmic axis has no place for an exact result.
    if (error.weak || !std::isnormal(relative) || !std::isnormal(bound)) continue;
    for (const auto& [name, axis, fallback] : c.signature->dimensions) {
      const int64_t size = c.integer(name);
      if ((axis != Axis::token && axis != Axis::channel) || size <= 0) continue;
      CurvePoint& point = figures.curves[{c.text("dtype"), error.name, name}][octave(size)];
      ++point.cases;
      point.failed += std::ranges::count(result.findings, error.name, &Finding::tensor) > 0;
      point.log_size += std::log(double(size));
      point.log_error += std::log(relative);
      point.log_bound += std::log(bound);
      point.worst = std::max(point.worst, relative);
    }
  }
}

void add_coverage(Figures& figures, const Result& result) {
  const Case& c = result.c;
  const auto note = [&](const std::string& feature, const std::string& value) {
    figures.coverage[feature][{0, value}].add(result);
  };
  for (const auto& dimension : c.signature->dimensions) {
    const int64_t top = octave(c.integer(dimension.name));
    const std::string range =
        top <= 2 ? std::to_string(top) : fmt::format("{}–{}", top / 2 + 1, top);
    figures.coverage[dimension.name][{top, range}].add(result);
  }
  for (const auto& option : c.signature->options) {
    const std::string value = c.text(option.name);
    note(option.name, contains(option.choices, value) ? value : "other");
  }
  note("property", result.property);
  if (result.exact_layer) note("model", result.layer.substr(0, result.layer.rfind(':')));
  note("dtype", sets(c, ".dtype") ? "mixed" : c.text("dtype"));
  note("inputs", c.text("inputs"));
  note("grad", result.backward_refusal.empty() ? c.text("grad") : "none");
  note("memory", sets(c, ".stride_")  ? "strided"
                 : sets(c, ".offset") ? "offset"
                 : sets(c, "layout")  ? "other layout"
                                      : "contiguous");
}

}  // namespace

void Figures::add(const Result& result, bool repeated) {
  const InputClass inputs = result.property == kSavedTensors
                                ? InputClass{InputClass::saved, "saved", "tensors from a file"}
                                : classify(result.c);
  if (result.outcome == Outcome::pass) add_tolerances(*this, result, inputs, repeated);
  if (repeated) return;
  if (inputs.rank <= InputClass::ordinary) add_curves(*this, result);
  add_coverage(*this, result);
}

std::string describe_sizes(const Signature& signature, const SizeRanges& sizes) {
  std::vector<std::string> ranges;
  for (const auto& dimension : signature.dimensions) {
    const auto [least, most] = sizes.at(dimension.name);
    ranges.push_back(least == most ? fmt::format("{} {}", dimension.name, most)
                                   : fmt::format("{} {}-{}", dimension.name, least, most));
  }
  return join(ranges, ", ");
}

}  // namespace attncheck
