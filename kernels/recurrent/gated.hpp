// Gated linear attention, on which the other operators build, and its two ungated forms.
#pragma once

#include "kernels/recurrent/tokenwise.hpp"

namespace attncheck::inline ATTNCHECK_TARGET {
namespace linear::recurrent {

// S = diag(e^g) S + k v^T. One gate for a whole head has the stride 0; an absent one is 0.
struct Gated {
  Variable q, k, v, g, o;
  float scale = 1;
  Scan scan{};

  static Gated read(const attncheck_call* call, const char* query = "q", const char* gate = "g") {
    return {.q = find_variable(call, query),
            .k = find_variable(call, "k"),
            .v = find_variable(call, "v"),
            .g = find_variable(call, gate),
            .o = find_variable(call, "o"),
            .scale = static_cast<float>(find_number(call, "scale", 1))};
  }

  // `shape` may leave its sizes to the tensors.
  void plan_scan(const attncheck_call* call, Arena& arena, Shape shape = {}) {
    shape.heads = o.shape[2];
    shape.keys = larger(shape.keys, k.columns());
    shape.values = larger(shape.values, v.columns());
    scan = recurrent::plan_scan(call, o, shape, arena);
    find_states(call, "initial_state", "final_state", state_axes(call));
  }

  void find_states(const attncheck_call* call, const char* initial, const char* final, Axes axes) {
    scan.initial_state = find_variable(call, initial, axes);
    scan.final_state = find_variable(call, final, axes);
  }

  static Gated plan(const attncheck_call* call, Arena& arena) {
    Gated op = read(call);
    op.plan_scan(call, arena);
    return op;
  }

  // A group of value heads shares a head of q and k.
  ATTNCHECK_DEVICE Row key_row(Token t) const {
    return {t.row.batch, t.row.token, t.row.head / (scan.heads / k.shape[2])};
  }

  ATTNCHECK_DEVICE float gate(Token t, int i) const { return g.present() ? g.load(t.row, i) : 0; }

  ATTNCHECK_DEVICE void feed_operands(Token t) const {
    scan.q[t.n].load(q, key_row(t));
    scan.q[t.n].scale(scale);
    scan.k[t.n].load(k, key_row(t));
    scan.v[t.n].load(v, t.row);
  }

  ATTNCHECK_DEVICE void feed(Token t) const {
    feed_operands(t);
    scan.decay[t.n].set([&](int i) { return exponential(gate(t, i)); });
  }

  ATTNCHECK_DEVICE void emit(Token t) const { scan.o[t.n].store(o, t.row); }
  ATTNCHECK_DEVICE void seed(Token t) const { scan.d_o[t.n].load(o.gradient, t.row); }

  ATTNCHECK_DEVICE void collect_operands(Token t) const {
    scan.dq[t.n].scale(scale);
    scan.dv[t.n].store(v.gradient, t.row);
  }

  // The scan's dg, with as many elements as the token has gates. It sums in place, so call it once.
  ATTNCHECK_DEVICE Vector gate_gradient(Token t) const {
    const Vector dg = scan.dg[t.n];
    if (g.columns() > 1) return dg;
    dg[0] = sum_of(dg.size, [&](int i) { return dg[i]; });
    return {dg.strips, 1};
  }

  ATTNCHECK_DEVICE void collect(Token t) const {
    collect_operands(t);
    gate_gradient(t).store(g.gradient, t.row);
  }

  void reduce(Queue& queue) const {
    sum_groups(queue, scan, scan.dq, q.gradient);
    sum_groups(queue, scan, scan.dk, k.gradient);
  }
};

struct Retention : Gated {
  static Retention plan(const attncheck_call* call, Arena& arena) {
    return {Gated::plan(call, arena)};
  }

  ATTNCHECK_DEVICE void feed(Token t) const {
    feed_operands(t);
    const float gamma = 1 - power_of_two(static_cast<float>(-5 - t.row.head));
    scan.decay[t.n].set([&](int) { return gamma; });
  }
};

// With `normalize`, v gets one more channel, of ones, in which o is the denominator.
struct LinearAttention : Gated {
  bool normalize;

  static LinearAttention plan(const attncheck_call* call, Arena& arena) {
    LinearAttention op{read(call), is_yes(call, "normalize")};
    op.plan_scan(call, arena, {.values = op.v.columns() + (op.normalize ? 1 : 0)});
    return op;
  }

  ATTNCHECK_DEVICE float denominator(Token t) const { return scan.o[t.n][v.columns()] + 1e-10F; }

  ATTNCHECK_DEVICE void feed(Token t) const {
    Gated::feed(t);
    if (normalize) scan.v[t.n][v.columns()] = 1;
  }

  ATTNCHECK_DEVICE void emit(Token t) const {
    for (int j = 0; normalize && j < v.columns(); ++j) scan.o[t.n][j] /= denominator(t);
    Gated::emit(t);
  }

  ATTNCHECK_DEVICE void seed(Token t) const {
    Gated::seed(t);
    if (!normalize) return;
    const Vector d_o{scan.d_o[t.n].strips, v.columns()};
    for (int j = 0; j < d_o.size; ++j) d_o[j] /= denominator(t);
    d_o[d_o.size] = -dot(d_o, scan.o[t.n]);
  }
};

}  // namespace linear::recurrent
}  // namespace attncheck::inline ATTNCHECK_TARGET
