// RWKV-6 and RWKV-7, whose queries are named r and whose gates w.
#pragma once

#include "kernels/recurrent/gated.hpp"

namespace attncheck::inline ATTNCHECK_TARGET {
namespace linear::recurrent {

// o reads the old state, and gets the bonus (q . (u * k)) v.
struct Rwkv6 : Gated {
  Variable u;
  Vectors du{};

  static Rwkv6 plan(const attncheck_call* call, Arena& arena) {
    Rwkv6 op{read(call, "r", "w"), find_variable(call, "u", kOfHeadChannels)};
    op.plan_scan(call, arena, {.reads_old = true});
    op.du = take_terms(arena, op.scan, op.u);
    return op;
  }

  // to += (q . (u * k)) x
  ATTNCHECK_DEVICE void add_bonus(Token t, const Vector& to, const Vector& x) const {
    const float bonus = sum_of(
        scan.keys, [&](int i) { return scan.q[t.n][i] * u.load(t.row, i) * scan.k[t.n][i]; });
    to.set([&](int j) { return to[j] + bonus * x[j]; });
  }

  ATTNCHECK_DEVICE void emit(Token t) const {
    add_bonus(t, scan.o[t.n], scan.v[t.n]);
    Gated::emit(t);
  }

  ATTNCHECK_DEVICE void collect(Token t) const {
    const Vector query = scan.q[t.n], key = scan.k[t.n];
    const float dbonus = dot(scan.d_o[t.n], scan.v[t.n]);
    for (int i = 0; i < scan.keys; ++i) {
      const float weight = dbonus * u.load(t.row, i);
      scan.dq[t.n][i] += weight * key[i];
      scan.dk[t.n][i] += weight * query[i];
      if (du.present()) du[t.n][i] = dbonus * query[i] * key[i];
    }
    add_bonus(t, scan.dv[t.n], scan.d_o[t.n]);
    Gated::collect(t);
  }

  void reduce(Queue& queue) const {
    Gated::reduce(queue);
    sum_tokens(queue, scan.sequences, du, u.gradient);
  }
};

// The recurrence as it stands.
struct Rwkv7 : Gated {
  Variable a, b;

  static Rwkv7 plan(const attncheck_call* call, Arena& arena) {
    Rwkv7 op{read(call, "r", "w"), find_variable(call, "a"), find_variable(call, "b")};
    op.plan_scan(call, arena, {.low_rank = true});
    return op;
  }

  ATTNCHECK_DEVICE void feed(Token t) const {
    Gated::feed(t);
    scan.a[t.n].load(a, t.row);
    scan.b[t.n].load(b, t.row);
  }

  ATTNCHECK_DEVICE void collect(Token t) const {
    Gated::collect(t);
    scan.da[t.n].store(a.gradient, t.row);
    scan.db[t.n].store(b.gradient, t.row);
  }
};

}  // namespace linear::recurrent
}  // namespace attncheck::inline ATTNCHECK_TARGET
