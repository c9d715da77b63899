// Numerics profiles: which intermediates a kernel rounds. docs/error-model.md derives each term.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "fixtures/case.hpp"

namespace attncheck {

class Gpu;

struct Roundings {
  bool truncating_sums = false;
  bool weights = false;
  bool partials = false;
  bool cast_operands = false;
  bool fixed_shift = false;
  bool scaled_query = false;
  bool polynomial_exp = false;
  bool approximate_tanh = false;
  bool rounded_sum = false;
  bool scores = false;
  bool block_sums = false;
  bool half_sums = false;
  bool tf32_operands = false;
  bool bf16_operands = false;
  bool fp16_operands = false;
  bool cast_query = false;
  bool q8_query = false;
  bool fp16_value_sums = false;
  bool fp8_weights = false;
  bool unscaled_fp8_weights = false;
  bool fp8_tile_sums = false;
  bool fp8_long_sums = false;
  bool int8_scores = false;

  bool operator==(const Roundings&) const = default;
};

struct NamedRounding {
  std::string_view name;
  bool Roundings::* flag;
  std::string_view summary;
};

struct NamedProfile {
  std::string_view name;
  std::string_view roundings;  // joined by +
  std::string_view summary;
};

std::span<const NamedRounding> named_roundings();
std::span<const NamedProfile> named_profiles();

// Profiles and roundings joined by +, as in "tensor_core+scaled_query". Throws UsageError.
Roundings parse_profile(std::string_view profile);

// The profiles to try when a kernel fails its own, the smallest additions first.
std::vector<std::string> looser_profiles(const std::string& profile);

// A profile applied to the dtypes of one case.
struct Numerics : Roundings {
  Format work;              // what the named roundings round to
  double step;              // the largest relative error of one addition in an fp32 accumulator
  DType key = DType::fp32;  // K's, where a rounding depends on it
  // Without, the caller wants values alone: a reference may leave the rest of an Expected empty.
  bool bounds = true;
  Gpu* gpu = nullptr;  // on which a reference may work; it then throws GpuFault if that goes wrong
};

Numerics numerics_for(const Case& c, std::string_view profile);

}  // namespace attncheck
