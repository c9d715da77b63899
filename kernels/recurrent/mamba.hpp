// Mamba's two scans. In both, q is C, k is B, g is the time step, and the scan's v is that step
// times the input.
#pragma once

#include "kernels/recurrent/elementwise.hpp"
#include "kernels/recurrent/gated.hpp"

namespace attncheck::inline ATTNCHECK_TARGET {
namespace linear::recurrent {

// Mamba-2: the decay of a head is exp(dt A).
struct Ssd : Gated {
  Variable rate;
  Vectors drate{};

  static Ssd plan(const attncheck_call* call, Arena& arena) {
    Ssd op{{.q = find_variable(call, "C"),
            .k = find_variable(call, "B"),
            .v = find_variable(call, "x"),
            .g = find_variable(call, "dt"),
            .o = find_variable(call, "o")},
           find_variable(call, "A", kOfHeads)};
    op.plan_scan(call, arena);
    op.drate = take_terms(arena, op.scan, op.rate);
    return op;
  }

  ATTNCHECK_DEVICE void feed(Token t) const {
    const float dt = gate(t, 0);
    const float decay = exponential(dt * rate.load(t.row, 0));
    feed_operands(t);
    scan.v[t.n].scale(dt);
    scan.decay[t.n].set([&](int) { return decay; });
  }

  ATTNCHECK_DEVICE void collect(Token t) const {
    const Vector dv = scan.dv[t.n], dg = gate_gradient(t);
    const float dt = gate(t, 0);
    if (drate.present()) drate[t.n][0] = dg[0] * dt;
    dg[0] = dg[0] * rate.load(t.row, 0) +
            sum_of(dv.size, [&](int j) { return dv[j] * v.load(t.row, j); });
    dg.store(g.gradient, t.row);
    dv.scale(dt);
    collect_operands(t);
  }

  void reduce(Queue& queue) const {
    Gated::reduce(queue);
    sum_tokens(queue, scan.sequences, drate, rate.gradient);
  }
};

// Mamba: one head, whose values are the channels. Each element of its state has its own decay.
struct SelectiveScan : Gated {
  Variable rate, skip, z, bias;
  bool softens;  // delta_softplus
  Vectors dskip{};

  static SelectiveScan plan(const attncheck_call* call, Arena& arena) {
    SelectiveScan op{{.q = find_variable(call, "C", kTransposed),
                      .k = find_variable(call, "B", kTransposed),
                      .v = find_variable(call, "u", kTransposed),
                      .g = find_variable(call, "delta", kTransposed),
                      .o = find_variable(call, "o", kTransposed)},
                     find_variable(call, "A", kOfHeadChannels),
                     find_variable(call, "D", kOfChannels),
                     find_variable(call, "z", kTransposed),
                     find_variable(call, "delta_bias", kOfChannels),
                     is_yes(call, "delta_softplus")};
    Scan& s = op.scan;
    op.plan_scan(call, arena, {.steps = true});
    op.find_states(call, "initial_state", "final_state",
                   {0, 3, 2, 1});  // [b, d, n] as [b, 1, n, d]
    s.rate = op.rate;
    s.drate = take_vectors(arena, s.sequences.count * s.crew * s.values, s.dk.size);
    op.dskip = take_terms(arena, s, op.skip);
    return op;
  }

  ATTNCHECK_DEVICE float biased(Token t, int j) const {
    return gate(t, j) + (bias.present() ? bias.load(t.row, j) : 0);
  }

  ATTNCHECK_DEVICE void feed(Token t) const {
    const Vector step = scan.step[t.n], input = scan.v[t.n];
    feed_operands(t);
    step.set([&](int j) { return softens ? softplus(biased(t, j)) : biased(t, j); });
    input.set([&](int j) { return input[j] * step[j]; });
  }

  // The scan's o keeps the sum that SiLU(z) multiplies.
  ATTNCHECK_DEVICE void emit(Token t) const {
    const Vector y = scan.o[t.n];
    for (int j = 0; j < y.size; ++j) {
      if (skip.present()) y[j] += skip.load(t.row, j) * v.load(t.row, j);
      o.store(t.row, j, z.present() ? y[j] * silu(z.load(t.row, j)) : y[j]);
    }
  }

  ATTNCHECK_DEVICE void seed(Token t) const {
    Gated::seed(t);
    const Vector dy = scan.d_o[t.n];
    for (int j = 0; j < z.columns(); ++j) {
      const float x = z.load(t.row, j);
      if (z.gradient.present()) z.gradient.store(t.row, j, dy[j] * silu_slope(x) * scan.o[t.n][j]);
      dy[j] *= silu(x);
    }
  }

  ATTNCHECK_DEVICE void collect(Token t) const {
    const Vector dy = scan.d_o[t.n], du = scan.dv[t.n], dstep = scan.dstep[t.n];
    for (int j = 0; j < du.size; ++j) {
      const float u = v.load(t.row, j);
      dstep[j] += du[j] * u;
      if (softens) dstep[j] *= sigmoid(biased(t, j));
      du[j] *= scan.step[t.n][j];
      if (skip.present()) du[j] += dy[j] * skip.load(t.row, j);
      if (dskip.present()) dskip[t.n][j] = dy[j] * u;
    }
    collect_operands(t);
    dstep.store(g.gradient, t.row);
  }

  void reduce(Queue& queue) const {
    Gated::reduce(queue);
    sum_tokens(queue, scan.sequences, dskip, skip.gradient);
    sum_tokens(queue, scan.sequences, scan.dstep, bias.gradient);
    // Each block of the scan has summed over its own tokens.
    sum_tokens(queue, {.batches = scan.sequences.count, .tokens = scan.crew}, scan.drate,
               rate.gradient);
  }
};

}  // namespace linear::recurrent
}  // namespace attncheck::inline ATTNCHECK_TARGET
