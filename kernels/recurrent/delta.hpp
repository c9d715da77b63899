// The three delta rules. With d = e^g, the scan gets a = -beta d * k, b = k and beta v.
#pragma once

#include "kernels/recurrent/elementwise.hpp"
#include "kernels/recurrent/gated.hpp"

namespace attncheck::inline ATTNCHECK_TARGET {
namespace linear::recurrent {

// Multiplies by a row's l2norm factor. That comes in two parts, since the squares of a long row
// overflow and its factor is subnormal.
struct L2norm {
  float shrink;
  float factor;

  ATTNCHECK_DEVICE static L2norm of(const View& x, Row row) {
    const auto squares = [&](float shrink) {
      return sum_of(x.columns(), [&](int i) {
        const float element = x.load(row, i) * shrink;
        return element * element;
      });
    };
    const float plain = squares(1);
    if (plain < kInfinity) return {1, l2norm_factor(plain)};
    return {0x1p-70F, 1 / __builtin_sqrtf(squares(0x1p-70F))};
  }

  ATTNCHECK_DEVICE float operator()(float x) const { return x * shrink * factor; }
};

// to = scale l2norm(row)
ATTNCHECK_DEVICE void load_l2norm(const View& x, Row row, float scale, const Vector& to) {
  const L2norm norm = L2norm::of(x, row);
  to.set([&](int i) { return scale * norm(x.load(row, i)); });
}

// Turns the gradient of a normalised row into that of the row.
ATTNCHECK_DEVICE void undo_l2norm(const View& x, Row row, const Vector& dy) {
  const L2norm norm = L2norm::of(x, row);
  const auto y = [&](int i) { return norm(x.load(row, i)); };
  const float along = sum_of(dy.size, [&](int i) { return y(i) * dy[i]; });
  dy.set([&](int i) { return l2norm_gradient(y(i), dy[i], along, norm.factor) * norm.shrink; });
}

struct Delta : Gated {
  Variable beta, a_log, dt_bias;
  bool l2norm;
  bool beta_sigmoid;
  Vectors da_log{};

  static Delta plan(const attncheck_call* call, Arena& arena) {
    const DLTensor* bias = attncheck_find_tensor(call, "dt_bias");
    const bool by_channel = bias != nullptr && bias->ndim == 2;
    Delta op{read(call),
             find_variable(call, "beta"),
             find_variable(call, "A_log", kOfHeads),
             find_variable(call, "dt_bias", by_channel ? kOfHeadChannels : kOfHeads),
             is_yes(call, "l2norm"),
             is_yes(call, "beta_sigmoid")};
    op.plan_scan(call, arena, {.low_rank = true});
    op.da_log = take_terms(arena, op.scan, op.a_log);
    return op;
  }

  ATTNCHECK_DEVICE float strength(Token t) const {
    return beta_sigmoid ? sigmoid(beta.load(t.row, 0)) : beta.load(t.row, 0);
  }

  // With gate_in_kernel, the log gate is rate softplus(biased).
  ATTNCHECK_DEVICE float rate(Token t) const { return -exponential(a_log.load(t.row, 0)); }
  ATTNCHECK_DEVICE float biased(Token t, int i) const {
    return gate(t, i) + dt_bias.load(t.row, i);
  }

  ATTNCHECK_DEVICE void feed(Token t) const {
    const Vector key = scan.k[t.n], decay = scan.decay[t.n];
    feed_operands(t);
    if (l2norm) {
      load_l2norm(q, key_row(t), scale, scan.q[t.n]);
      load_l2norm(k, key_row(t), 1, key);
    }
    decay.set([&](int i) {
      if (i > 0 && g.columns() <= 1) return decay[0];
      return exponential(a_log.present() ? rate(t) * softplus(biased(t, i)) : gate(t, i));
    });
    const float written = strength(t);
    scan.a[t.n].set([&](int i) { return -written * decay[i] * key[i]; });
    scan.b[t.n].set([&](int i) { return key[i]; });
    scan.v[t.n].scale(written);
  }

  ATTNCHECK_DEVICE void collect_gate(Token t) const {
    const Vector dg = gate_gradient(t);
    if (da_log.present()) {
      da_log[t.n][0] =
          rate(t) * sum_of(dg.size, [&](int i) { return dg[i] * softplus(biased(t, i)); });
    }
    if (a_log.present()) dg.set([&](int i) { return dg[i] * rate(t) * sigmoid(biased(t, i)); });
    dg.store(g.gradient, t.row);
  }

  ATTNCHECK_DEVICE void collect(Token t) const {
    const Vector key = scan.k[t.n], decay = scan.decay[t.n], da = scan.da[t.n];
    const Vector dk = scan.dk[t.n], dv = scan.dv[t.n], dg = scan.dg[t.n];
    float dbeta = sum_of(dv.size, [&](int j) { return dv[j] * v.load(t.row, j); }) -
                  sum_of(da.size, [&](int i) { return da[i] * decay[i] * key[i]; });
    if (beta_sigmoid) dbeta *= sigmoid_slope(beta.load(t.row, 0));
    if (beta.gradient.present()) beta.gradient.store(t.row, 0, dbeta);

    const float written = strength(t);
    dk.set([&](int i) { return dk[i] + scan.db[t.n][i] - written * decay[i] * da[i]; });
    dg.set([&](int i) { return dg[i] + da[i] * scan.a[t.n][i]; });
    dv.scale(written);
    collect_operands(t);
    collect_gate(t);
    if (l2norm) {
      undo_l2norm(q, key_row(t), scan.dq[t.n]);
      undo_l2norm(k, key_row(t), dk);
    }
  }

  void reduce(Queue& queue) const {
    Gated::reduce(queue);
    sum_tokens(queue, scan.sequences, da_log, a_log.gradient);
    sum_tokens(queue, scan.sequences, scan.dg, dt_bias.gradient);
  }
};

}  // namespace linear::recurrent
}  // namespace attncheck::inline ATTNCHECK_TARGET
