// The signatures of the linear family. docs/linear.md lists their keys and tensors.
#pragma once

#include "fixtures/signature.hpp"

namespace attncheck::linear {

// How many log gates each token of a head has.
enum class Gating { none, by_head, by_channel };

Signature linear_attention_signature();
Signature retention_signature();
Signature simple_gla_signature();
Signature gla_signature();
Signature hgrn_signature();
Signature delta_signature(std::string name, Gating gating);
Signature rwkv6_signature();
Signature rwkv7_signature();
Signature gsa_signature();
Signature selective_scan_signature();
Signature ssd_signature();

}  // namespace attncheck::linear
