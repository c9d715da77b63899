// Right kernels, each of which makes the roundings that its profile names.
#include <array>

#include "ctest/properties/emulation.hpp"

const attncheck_kernel* const* attncheck_kernels() {
  using namespace attncheck::test;
  constexpr const char* kHalves = "dtype=fp16,bf16 mixed=0";
  static const std::array kernels{
      describe("fp32", "fp32", nullptr, styled<Style{}>),
      describe("tensor_core", "tensor_core", kHalves,
               styled<Style{.weights = true, .partials = true}>),
      describe("polynomial_exp", "fp32+polynomial_exp", nullptr,
               styled<Style{.polynomial_exp = true}>),
      describe("rounded_sum", "tensor_core+rounded_sum", kHalves,
               styled<Style{.weights = true, .rounded_sum = true}>),
      describe("scaled_query", "tensor_core+scaled_query", kHalves,
               styled<Style{.weights = true, .scaled_query = true}>),
      describe("scores", "tensor_core+scores", kHalves,
               styled<Style{.weights = true, .scores = true}>),
      describe("block_sums", "tensor_core+block_sums", kHalves,
               styled<Style{.weights = true, .sum_interval = 16}>),
      describe(
          "half_accumulate", "half_accumulate", kHalves,
          styled<Style{.weights = true, .scores = true, .rounded_sum = true, .sum_interval = 1}>),
      describe("tf32", "tf32", "dtype=fp32", styled<Style{.weights = true, .tf32 = true}>),
      describe("bf16_operands", "default+bf16_operands", "dtype=fp32",
               styled<Style{.weights = true, .bf16 = true}>),
  };
  static std::array<const attncheck_kernel*, kernels.size() + 1> list{};
  for (size_t i = 0; i < kernels.size(); ++i) list[i] = &kernels[i];
  return list.data();
}
