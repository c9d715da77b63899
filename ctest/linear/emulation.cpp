// The chunked algorithm with the WY form of the delta rule. Sums are exact; operands are not.
#include "ctest/linear/emulation.hpp"

#include <Eigen/Core>
#include <cmath>

namespace attncheck {
namespace {

using M = Eigen::ArrayXXd;

constexpr int64_t kChunk = 64;

M turned(const M& x) { return x.transpose(); }

M dot(const M& a, const M& b) {
  M out = M::Zero(a.rows(), b.cols());
  for (int64_t j = 0; j < b.cols(); ++j) {
    for (int64_t i = 0; i < a.cols(); ++i) out.col(j) += a.col(i) * b(i, j);
  }
  return out;
}

// Keeps the elements (t, s) with s ≤ t − gap.
M lower(M x, int64_t gap) {
  for (int64_t s = 0; s < x.cols(); ++s) x.col(s).head(std::min(s + gap, x.rows())) = 0;
  return x;
}

M tf32(const M& x) {
  return x.unaryExpr([](double a) { return std::trunc(a / kTf32.ulp(a)) * kTf32.ulp(a); });
}

struct Chunk {
  Format format;
  bool by_head;
  bool delta;
  M q, k, v, d_o, beta;
  M gates;  // cumulative, in every channel
  M inverse, w, h, v_new, scores;

  [[nodiscard]] M round(const M& x) const {
    return x.unaryExpr([this](double a) { return format.round(a); });
  }
  [[nodiscard]] M times_beta(const M& x) const { return x.colwise() * beta.col(0); }
  [[nodiscard]] M to_end() const { return (-(gates.rowwise() - gates.row(q.rows() - 1))).exp(); }
  [[nodiscard]] M decayed(const M& state) const {
    return state.colwise() * gates.row(q.rows() - 1).exp().transpose();
  }
  // From token s to token t, in one channel.
  [[nodiscard]] M decay(int64_t channel) const {
    const M each = gates.col(channel).replicate(1, q.rows());
    return lower((each - turned(each)).min(0).exp(), 0);
  }

  // Σ x y decay over the channels.
  [[nodiscard]] M pairs(const M& x, const M& y) const {
    if (by_head) return dot(x, turned(y)) * decay(0);
    const M factor = (gates - gates.ceil()).exp();  // stands for a sub-chunk's decay
    const M left = tf32(x * factor) / factor;
    const M right = tf32(y / factor) * factor;
    M out = M::Zero(x.rows(), x.rows());
    for (int64_t i = 0; i < x.cols(); ++i) out += dot(left.col(i), turned(right.col(i))) * decay(i);
    return out;
  }

  // The gradients of x and y in `pairs`.
  [[nodiscard]] std::pair<M, M> unpair(const M& d_pairs, const M& x, const M& y) const {
    if (by_head) {
      const M weights = round(d_pairs * decay(0));
      return {dot(weights, y), dot(turned(weights), round(x))};
    }
    std::pair<M, M> out{x, y};
    const M cut = tf32(d_pairs);
    for (int64_t i = 0; i < x.cols(); ++i) {
      const M weights = cut * decay(i);
      out.first.col(i) = dot(weights, y.col(i));
      out.second.col(i) = dot(turned(weights), x.col(i));
    }
    return out;
  }

  M forward(M& state, double scale) {
    h = round(state);
    M values = v;
    if (delta) {
      const M system = lower(times_beta(pairs(k, k)), 1);
      inverse = Eigen::MatrixXd::Identity(k.rows(), k.rows());
      for (int64_t t = 1; t < k.rows(); ++t) inverse.row(t) -= dot(system.row(t), inverse);
      inverse = round(inverse);
      w = round(dot(inverse, round(times_beta(k) * gates.exp())));
      values = round(dot(inverse, round(times_beta(v)))) - dot(w, h);
    }
    v_new = round(values);
    scores = round(scale * pairs(q, k));
    state = decayed(state) + (by_head ? dot(turned(k), round(values.colwise() * to_end().col(0)))
                                      : dot(turned(round(k * to_end())), v_new));
    return scale * dot(round(q * gates.exp()), h) + dot(scores, v_new);
  }

  std::map<std::string, M> backward(M& d_state, double scale) const {
    const M dh = round(d_state);
    M dv = round(dot(turned(scores), d_o)) + dot(round(k * to_end()), dh);
    auto [dq, dk] = unpair(scale * dot(d_o, turned(v_new)), q, k);
    const M dk_state = dot(v_new, turned(dh)) * to_end();
    dq += scale * dot(d_o, turned(h)) * gates.exp();
    dk += dk_state;
    M dg = q * dq - k * dk;
    dg.row(q.rows() - 1) +=
        (k * dk_state).colwise().sum() + turned(decayed(h * dh)).colwise().sum();
    d_state = decayed(d_state) + dot(turned(round(round(scale * q) * gates.exp())), d_o);
    M d_beta;
    if (delta) {
      const M du = round(dv);
      d_state -= dot(turned(w), du);
      const M dw = round(-dot(du, turned(h)));
      const M kb = times_beta(k);
      const M d_inverse = lower(
          dot(dw, turned(round(kb * gates.exp()))) + dot(du, turned(round(times_beta(v)))), 1);
      const M d_system =
          lower(-dot(turned(inverse), round(dot(round(d_inverse), turned(inverse)))), 1);
      auto [dkb, dk_right] = unpair(d_system, kb, k);
      dkb += dot(turned(inverse), dw) * gates.exp();
      const M dvb = dot(turned(inverse), du);
      d_beta = (dkb * k).rowwise().sum() + (dvb * v).rowwise().sum();
      dg += kb * dkb - k * dk_right;
      dk = round(dk) + round(times_beta(dkb) + dk_right);
      dv = times_beta(dvb);
    }
    for (int64_t t = q.rows() - 2; t >= 0; --t) dg.row(t) += dg.row(t + 1);
    return {{"dq", dq},
            {"dk", dk},
            {"dv", dv},
            {"dbeta", d_beta},
            {"dg", by_head ? M(dg.rowwise().sum()) : dg}};
  }
};

// One head of one sequence, from one token on.
struct Place {
  int64_t batch, first, head;

  [[nodiscard]] M read(const Arrays& all, const std::string& name, int64_t rows,
                       int64_t columns) const {
    if (!all.contains(name)) return M::Zero(rows, columns);
    const Array& x = all.at(name);
    return M::NullaryExpr(rows, columns, [&](Eigen::Index row, Eigen::Index column) {
      return x[{batch, first + row, head, column % x.shape[3]}];
    });
  }

  void write(Arrays& all, const std::string& name, const M& x) const {
    for (int64_t i = 0; i < x.size() && all.contains(name); ++i) {
      all.at(name)[{batch, first + i % x.rows(), head, i / x.rows()}] = x(i);
    }
  }
};

}  // namespace

Arrays emulate_chunks(const Case& c, const Arrays& inputs, double scale) {
  Arrays out;
  for (const Operand* x : c.operands()) {
    if (!x->is_input()) out[x->name] = Array(c.shape(*x));
  }
  const auto [batches, tokens, heads, d] = inputs.at("q").shape;
  const int64_t dv = c.integer("dv");
  for (int64_t slice = 0; slice < batches * heads; ++slice) {
    const Place start{slice / heads, 0, slice % heads};
    M state = start.read(inputs, "initial_state", d, dv);
    std::vector<Chunk> chunks;
    Place at = start;
    for (; at.first < tokens; at.first += kChunk) {
      const int64_t n = std::min(kChunk, tokens - at.first);
      Chunk& chunk = chunks.emplace_back(Chunk{
          info(c.dtype(c.operand("q"))).format,
          !inputs.contains("g") || inputs.at("g").shape[3] == 1, inputs.contains("beta"),
          at.read(inputs, "q", n, d), at.read(inputs, "k", n, d), at.read(inputs, "v", n, dv),
          at.read(inputs, "do", n, dv), at.read(inputs, "beta", n, 1), at.read(inputs, "g", n, d)});
      for (int64_t t = 1; t < n; ++t) {
        chunk.gates.row(t) =
            (chunk.gates.row(t) + chunk.gates.row(t - 1)).cast<float>().cast<double>();
      }
      at.write(out, "o", chunk.forward(state, scale));
    }
    start.write(out, "final_state", state);
    state = start.read(inputs, "dfinal_state", d, dv);
    for (; !chunks.empty(); chunks.pop_back()) {
      at.first -= kChunk;
      for (const auto& [name, x] : chunks.back().backward(state, scale)) at.write(out, name, x);
    }
    start.write(out, "dinitial_state", state);
  }
  return out;
}

}  // namespace attncheck
