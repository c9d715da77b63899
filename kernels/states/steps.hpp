// One token's step of each recurrence that decodes from a pool, on one column S of a head's state.
// A step returns that column's output.
#pragma once

#include "kernels/recurrent/call.hpp"
#include "kernels/recurrent/elementwise.hpp"

namespace attncheck::inline ATTNCHECK_TARGET {
namespace states {

using namespace linear;

// The gated delta rule and KDA. A gate for each head has a stride of 0 along the keys.
struct DeltaStep {
  View q, k, v, g, beta, a_log, dt_bias;
  float scale;
  float sharpness;  // of the softplus
  bool l2norm;
  bool beta_sigmoid;

  static DeltaStep read(const attncheck_call* call) {
    return {.q = find_view(call, "q", kAsGiven),
            .k = find_view(call, "k", kAsGiven),
            .v = find_view(call, "v", kAsGiven),
            .g = find_view(call, "g", kAsGiven),
            .beta = find_view(call, "beta", kAsGiven),
            .a_log = find_view(call, "A_log", kOfHeads),
            .dt_bias = find_view(call, "dt_bias", kOfHeadChannels),
            .scale = static_cast<float>(find_number(call, "scale", 1)),
            .sharpness = static_cast<float>(find_number(call, "softplus_beta", 1)),
            .l2norm = is_yes(call, "l2norm"),
            .beta_sigmoid = is_yes(call, "beta_sigmoid")};
  }

  ATTNCHECK_DEVICE float norm_factor(const View& x, Row row) const {
    if (!l2norm) return 1;
    float squares = 0;
    for (int i = 0; i < x.columns(); ++i) squares += x.load(row, i) * x.load(row, i);
    // An infinite sum would give a factor of 0, and so a result that only looks right.
    return __builtin_isinf(squares) ? squares : l2norm_factor(squares);
  }

  ATTNCHECK_DEVICE float decay(Row token, int key) const {
    const float given = g.load(token, key);
    if (!a_log.present()) return exponential(given);
    const float rate = exponential(a_log.load(token, 0));
    return exponential(-rate * softplus(sharpness * (given + dt_bias.load(token, key))) /
                       sharpness);
  }

  ATTNCHECK_DEVICE float operator()(float* S, Row token, int column) const {
    const Row shared{token.batch, token.token, token.head / (v.shape[2] / k.shape[2])};
    const float k_factor = norm_factor(k, shared);
    const float q_factor = norm_factor(q, shared);
    const bool by_key = g.columns() > 1;
    const float by_head = decay(token, 0);
    float recalled = 0;
    for (int i = 0; i < k.columns(); ++i) {
      S[i] *= by_key ? decay(token, i) : by_head;
      recalled += S[i] * (k.load(shared, i) * k_factor);
    }
    const float rate = beta_sigmoid ? sigmoid(beta.load(token, 0)) : beta.load(token, 0);
    const float correction = rate * (v.load(token, column) - recalled);
    float o = 0;
    for (int i = 0; i < k.columns(); ++i) {
      S[i] += k.load(shared, i) * k_factor * correction;
      o += S[i] * (q.load(shared, i) * q_factor);
    }
    return o * scale;
  }
};

// Mamba and Mamba-2. Each of Mamba's channels is a head with one column, and all share B and C.
struct MambaStep {
  View x, dt, a, b, c, skip, z, dt_bias;
  bool dt_softplus;

  static MambaStep read(const attncheck_call* call) {
    const bool has_heads = attncheck_find_tensor(call, "x") != nullptr;
    return {.x = find_view(call, has_heads ? "x" : "u", kAsGiven),
            .dt = find_view(call, has_heads ? "dt" : "delta", kAsGiven),
            .a = find_view(call, "A", kOfHeadChannels),
            .b = find_view(call, "B", has_heads ? kAsGiven : kTransposed),
            .c = find_view(call, "C", has_heads ? kAsGiven : kTransposed),
            .skip = find_view(call, "D", kOfHeads),
            .z = find_view(call, "z", kAsGiven),
            .dt_bias = find_view(call, has_heads ? "dt_bias" : "delta_bias", kOfHeads),
            .dt_softplus = is_yes(call, has_heads ? "dt_softplus" : "delta_softplus")};
  }

  ATTNCHECK_DEVICE float operator()(float* S, Row token, int column) const {
    const Row group{token.batch, token.token, token.head / (x.shape[2] / b.shape[2])};
    float step = dt.load(token, 0) + (dt_bias.present() ? dt_bias.load(token, 0) : 0);
    if (dt_softplus) step = softplus(step);
    const float input = x.load(token, column);
    float o = 0;
    for (int i = 0; i < b.columns(); ++i) {
      S[i] = exponential(step * a.load(token, i)) * S[i] + step * input * b.load(group, i);
      o += S[i] * c.load(group, i);
    }
    if (skip.present()) o += skip.load(token, 0) * input;
    return z.present() ? o * silu(z.load(token, column)) : o;
  }
};

}  // namespace states
}  // namespace attncheck::inline ATTNCHECK_TARGET
