// HGRN: one head, whose state is one row, with q = k = 1 and a decay for each value.
#pragma once

#include "kernels/recurrent/gated.hpp"

namespace attncheck::inline ATTNCHECK_TARGET {
namespace linear::recurrent {

struct Hgrn : Gated {
  static Hgrn plan(const attncheck_call* call, Arena& arena) {
    Hgrn op{{.v = find_variable(call, "x", kTransposed),
             .g = find_variable(call, "g", kTransposed),
             .o = find_variable(call, "o", kTransposed)}};
    op.plan_scan(call, arena, {.keys = 1, .steps = true});
    op.find_states(call, "initial_state", "final_state", {0, 2, 3, 1});  // [b, d] as [b, 1, 1, d]
    return op;
  }

  ATTNCHECK_DEVICE void feed(Token t) const {
    scan.q[t.n].strips[0] = scan.k[t.n].strips[0] = {1};
    scan.v[t.n].load(v, t.row);
    scan.step[t.n].load(g, t.row);
  }

  ATTNCHECK_DEVICE void collect(Token t) const {
    scan.dv[t.n].store(v.gradient, t.row);
    scan.dstep[t.n].store(g.gradient, t.row);
  }
};

}  // namespace linear::recurrent
}  // namespace attncheck::inline ATTNCHECK_TARGET
