// Gated slot attention: a scan whose values are the slots, a softmax, and one whose keys they are.
#pragma once

#include "kernels/recurrent/gated.hpp"

namespace attncheck::inline ATTNCHECK_TARGET {
namespace linear::recurrent {

// A = A diag(e^g) + k s^T, and p = softmax(scale A^T q). Here v is s, and o is p.
struct SlotWeights : Gated {
  View later_ds, later_dg;  // the second scan's shares

  ATTNCHECK_DEVICE void feed(Token t) const {
    feed_operands(t);
    scan.step[t.n].load(g, t.row);
  }

  ATTNCHECK_DEVICE void emit(Token t) const {
    const Vector p = scan.o[t.n];
    float max = -kInfinity;
    for (int j = 0; j < p.size; ++j) max = larger(max, p[j]);
    p.set([&](int j) { return exponential(p[j] - max); });
    p.scale(1 / sum_of(p.size, [&](int j) { return p[j]; }));
    Gated::emit(t);
  }

  ATTNCHECK_DEVICE void seed(Token t) const {
    Gated::seed(t);
    const Vector p = scan.o[t.n], dp = scan.d_o[t.n];
    const float mean = dot(p, dp);
    dp.set([&](int j) { return p[j] * (dp[j] - mean); });
  }

  ATTNCHECK_DEVICE void collect(Token t) const {
    for (int j = 0; j < scan.values; ++j) {
      scan.dv[t.n][j] += *later_ds.address<float>(t.row, j);
      scan.dstep[t.n][j] += *later_dg.address<float>(t.row, j);
    }
    collect_operands(t);
    scan.dstep[t.n].store(g.gradient, t.row);
  }
};

struct Gsa {
  SlotWeights weights;
  Gated values;  // C = diag(e^g) C + s v^T, and o = C^T p

  static Gsa plan(const attncheck_call* call, Arena& arena) {
    const Gated given = Gated::read(call);
    const Variable s = find_variable(call, "s");
    const auto gradient = [&] {
      return given.o.gradient.present() ? arena.take_like<float>(s) : View{};
    };
    const Variable p{arena.take_like<float>(s), gradient()};
    Gsa op{.weights = {given, gradient(), gradient()}};
    op.weights.v = s;
    op.weights.o = p;
    op.values = {.q = p,
                 .k = {s, op.weights.later_ds},
                 .v = given.v,
                 .g = {given.g, op.weights.later_dg},
                 .o = given.o};
    op.weights.plan_scan(call, arena, {.steps = true});
    op.weights.find_states(call, "initial_state_k", "final_state_k", state_axes(call));
    op.values.plan_scan(call, arena);
    op.values.find_states(call, "initial_state_v", "final_state_v", state_axes(call));
    return op;
  }
};

inline void run_forward(Queue& queue, const Gsa& op) {
  run_forward(queue, op.weights);
  run_forward(queue, op.values);
}

inline void run_backward(Queue& queue, const Gsa& op) {
  run_backward(queue, op.values);
  run_backward(queue, op.weights);
}

}  // namespace linear::recurrent
}  // namespace attncheck::inline ATTNCHECK_TARGET
