// The fast driver of the linear family: each operator as steps around one scan, with error bounds.
#pragma once

#include "reference/operator.hpp"

namespace attncheck::linear {

struct Slice;

// Takes the inputs of one head of one sequence, and gives its outputs.
using FastOperator = void (*)(Slice&);

void linear_attention(Slice& x);
void retention(Slice& x);
void gla(Slice& x);  // and simple_gla
void hgrn(Slice& x);
void delta_rule(Slice& x);  // and gated_delta_rule and kda
void rwkv6(Slice& x);
void rwkv7(Slice& x);
void gsa(Slice& x);
void selective_scan(Slice& x);
void ssd(Slice& x);

// Not keys of case lines: with one of them set, an operator makes that mistake.
inline constexpr const char* kDecaysOwnToken = "decays_own_token";
inline constexpr const char* kMisplacedReading = "misplaced_reading";

double scale_of(const Case& c);

// The dimension along which an operator's recurrences are independent; empty where it has one.
std::string head_dimension(const Signature& signature);

Expectations evaluate_slices(FastOperator fast, const Case& c, const Arrays& inputs,
                             const Numerics& numerics, int threads);

}  // namespace attncheck::linear
