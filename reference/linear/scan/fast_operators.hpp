// The fast driver's form of each operator. It is written for one head of one sequence: it reads
// the head's inputs, and sets its outputs.
#pragma once

#include "reference/linear/scan/head.hpp"

namespace attncheck::linear {

void linear_attention(Head& x);
void retention(Head& x);
void gla(Head& x);  // and simple_gla
void hgrn(Head& x);
void delta_rule(Head& x);  // and gated_delta_rule and kda
void rwkv6(Head& x);
void rwkv7(Head& x);
void gsa(Head& x);
void selective_scan(Head& x);
void ssd(Head& x);

double scale_of(const Case& c);

}  // namespace attncheck::linear
