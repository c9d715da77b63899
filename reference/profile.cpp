// The named roundings, and the profiles made of them.
#include "reference/profile.hpp"

#include <algorithm>

#include "fixtures/errors.hpp"
#include "fixtures/quantised.hpp"
#include "fixtures/text.hpp"

namespace attncheck {
namespace {

// In the order of their usual size.
constexpr std::array<NamedRounding, 23> kRoundings{{
    {"truncating_sums", &Roundings::truncating_sums, "fp32 sums truncate, as tensor cores do"},
    {"polynomial_exp", &Roundings::polynomial_exp, "exp is accurate to 2^-13 only"},
    {"approximate_tanh", &Roundings::approximate_tanh,
     "beside 16-bit operands, a softcap's tanh is accurate to 2^-11 only"},
    {"partials", &Roundings::partials,
     "split-KV outputs and per-head dK and dV are rounded before they are summed"},
    {"weights", &Roundings::weights, "P and dS are rounded before they are multiplied"},
    {"cast_query", &Roundings::cast_query, "Q is cast to the dtype of a 16-bit K"},
    {"cast_operands", &Roundings::cast_operands, "operands of another dtype are cast to it"},
    {"fixed_shift", &Roundings::fixed_shift,
     "cosine attention keeps no running maximum, so its weights may underflow"},
    {"rounded_sum", &Roundings::rounded_sum, "the denominator sums the rounded P"},
    {"scaled_query", &Roundings::scaled_query, "the scale is folded into Q or K, and rounded"},
    {"scores", &Roundings::scores, "S and dP are stored rounded"},
    {"block_sums", &Roundings::block_sums, "running sums are rounded after every 16 or more terms"},
    {"fp16_value_sums", &Roundings::fp16_value_sums,
     "where V is fp16, the running sum of P V is rounded to fp16 after every term"},
    {"half_sums", &Roundings::half_sums, "running sums are rounded after every term"},
    {"tf32_operands", &Roundings::tf32_operands, "fp32 operands are cut or rounded to tf32"},
    {"fp16_operands", &Roundings::fp16_operands, "the working format is fp16 whatever the inputs"},
    {"bf16_operands", &Roundings::bf16_operands, "the working format is bf16 whatever the inputs"},
    {"q8_query", &Roundings::q8_query, "beside a q8_0 or q4_0 K, Q is quantised to 8 bits"},
    {"int8_scores", &Roundings::int8_scores,
     "Q, and K with or without its mean, are quantised to int8, as in SageAttention"},
    {"fp8_tile_sums", &Roundings::fp8_tile_sums,
     "beside an fp8 Q, sums within a tile keep 13 fraction bits, as on Hopper"},
    {"fp8_weights", &Roundings::fp8_weights,
     "beside an fp8 Q, P is multiplied by 256 or more and rounded to fp8"},
    {"unscaled_fp8_weights", &Roundings::unscaled_fp8_weights,
     "beside an fp8 Q, P is rounded to fp8 as it is"},
    {"fp8_long_sums", &Roundings::fp8_long_sums,
     "beside an fp8 Q, the sum of P V keeps 13 fraction bits over all the keys"},
}};

constexpr std::array<NamedProfile, 6> kProfiles{{
    {"fp32", "", "fp32 arithmetic throughout"},
    {"tensor_core", "truncating_sums+weights+partials+approximate_tanh+fp8_tile_sums+fp8_weights",
     "16-bit or fp8 operands, fp32 accumulators"},
    {"default", "tensor_core+cast_operands+fixed_shift", "for a kernel that declares no profile"},
    {"tf32", "default+tf32_operands", "fp32 inputs on tensor cores"},
    {"unfused", "default+scaled_query+scores", "one framework operation at a time, in 16 bits"},
    {"half_accumulate", "unfused+polynomial_exp+rounded_sum+half_sums", "16-bit arithmetic"},
}};

void add(Roundings& roundings, std::string_view profile) {
  for (const auto& word : split(profile, "+")) {
    const auto rounding = std::ranges::find(kRoundings, word, &NamedRounding::name);
    const auto named = std::ranges::find(kProfiles, word, &NamedProfile::name);
    if (rounding != kRoundings.end()) {
      roundings.*rounding->flag = true;
    } else if (named != kProfiles.end()) {
      add(roundings, named->roundings);
    } else {
      auto known = names_of(kProfiles);
      for (const auto& each : kRoundings) known.emplace_back(each.name);
      throw unknown_name("profile or rounding", word, known);
    }
  }
}

}  // namespace

std::span<const NamedRounding> named_roundings() { return kRoundings; }
std::span<const NamedProfile> named_profiles() { return kProfiles; }

Roundings parse_profile(std::string_view profile) {
  Roundings roundings;
  add(roundings, profile);
  return roundings;
}

std::vector<std::string> looser_profiles(const std::string& profile) {
  std::vector<std::string> names;
  std::vector<Roundings> seen{parse_profile(profile)};
  const auto offer = [&](std::string_view addition) {
    const std::string extended = profile + "+" + std::string(addition);
    const Roundings roundings = parse_profile(extended);
    if (std::ranges::find(seen, roundings) != seen.end()) return;
    seen.push_back(roundings);
    const bool stands_alone = std::ranges::count(kRoundings, addition, &NamedRounding::name) == 0 &&
                              parse_profile(addition) == roundings;
    names.push_back(stands_alone ? std::string(addition) : extended);
  };
  for (const char* addition :
       {"truncating_sums", "polynomial_exp", "tensor_core", "default", "unscaled_fp8_weights",
        "fp8_long_sums", "tf32", "rounded_sum", "scaled_query", "scores", "unfused", "block_sums",
        "q8_query", "half_accumulate", "default+bf16_operands", "unfused+bf16_operands"}) {
    offer(addition);
  }
  return names;
}

Numerics numerics_for(const Case& c, std::string_view profile) {
  Numerics numerics{parse_profile(profile)};
  numerics.step = kFp32.u() * (numerics.truncating_sums ? 2 : 1);
  numerics.tf32_operands &= !numerics.bf16_operands && !numerics.fp16_operands &&
                            std::ranges::all_of(c.operands(), [&](const Operand* x) {
                              return c.dtype(*x) == DType::fp32 || !is_real(c.dtype(*x));
                            });
  numerics.work = numerics.bf16_operands ? kBf16 : numerics.tf32_operands ? kTf32 : kFp32;
  // A kernel may work in any of the formats that it is given: take the worst of each limit.
  for (const Operand* operand : c.operands()) {
    if (!is_real(c.dtype(*operand))) continue;
    const Format& format = info(c.dtype(*operand)).format;
    numerics.work = {.digits = std::min(numerics.work.digits, format.digits),
                     .min_normal = std::max(numerics.work.min_normal, format.min_normal),
                     .max = std::min(numerics.work.max, format.max)};
  }
  if (numerics.fp16_operands && !numerics.bf16_operands) numerics.work = kFp16;

  bool fp16_values = numerics.fp16_operands;
  for (const Operand* operand : c.operands()) {
    if (!operand->cache) continue;
    if (operand->role == Role::key) numerics.key = c.dtype(*operand);
    fp16_values |= operand->role == Role::value && c.dtype(*operand) == DType::fp16;
  }
  numerics.cast_query &= is_real(numerics.key);
  numerics.q8_query &= is_quantised(numerics.key);
  numerics.fp16_value_sums &= fp16_values;
  numerics.int8_scores &= is_real(numerics.key);

  const bool fp8 = c.meets({"fp8_query"});
  numerics.unscaled_fp8_weights &= fp8;
  numerics.fp8_long_sums &= fp8;
  numerics.fp8_weights = (fp8 && numerics.fp8_weights) || numerics.unscaled_fp8_weights;
  numerics.fp8_tile_sums = (fp8 && numerics.fp8_tile_sums) || numerics.fp8_long_sums;
  return numerics;
}

}  // namespace attncheck
