// The definition of softmax_attention: its plain formula in fp64, with the steps numbered as in
// docs/softmax.md. The tests hold the fast reference to it, so the two must share no arithmetic.
// Start at `attend`, which is o = softmax(scale · q kᵀ + bias) v for one head.
//
//   q, dq   [b, tq, hq, d]     k, dk  [b, tk, hkv, d]     mask, bias, dbias, keep  [b, tq, hq, tk]
//   o, do   [b, tq, hq, dv]    v, dv  [b, tk, hkv, dv]    alibi_slopes, sinks, dsinks  [hq]
//   lse, dlse  [b, tq, hq]
//
// docs/serving.md has the shapes of trees, lists of keys, descales and new tokens.
#include "reference/softmax/formula.hpp"

#include <Eigen/Core>
#include <cmath>
#include <complex>

#include "fixtures/sequences.hpp"

namespace attncheck {
namespace {

using Matrix = Eigen::Matrix<double, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;
using Grid = Eigen::Array<double, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;  // elementwise

// A view of tensor[b, :rows, h, :columns]. An axis of size 1 is broadcast.
template <class Tensor>
auto head_of(Tensor& tensor, int64_t b, int64_t h, int64_t rows, int64_t columns) {
  const Index& shape = tensor.shape;
  auto* first = tensor.size() == 0 ? nullptr : &tensor[{b % shape[0], 0, h % shape[2], 0}];
  const Eigen::OuterStride<> stride(shape[1] == 1 ? 0 : shape[2] * shape[3]);
  using Viewed = std::conditional_t<std::is_const_v<Tensor>, const Matrix, Matrix>;
  return Eigen::Map<Viewed, Eigen::Unaligned, Eigen::OuterStride<>>(first, rows, columns, stride);
}

// The rows of q, k or v of one head, times their descales.  [rows, width]
Matrix descaled(const Case& c, const Arrays& in, const std::string& name, int64_t b, int64_t h,
                int64_t kv, int64_t rows, int64_t width) {
  Matrix x = head_of(in.at(name), b, h, rows, width) * c.real(name + "_scale");
  if (c.text("descales") == "head") x *= in.at(name + "_descale")[{b, kv}];
  for (int64_t i = 0; i < rows && c.text("descales") == "block"; ++i) {
    x.row(i) *= in.at(name + "_block_descale")[{b, i / c.integer("descale_block"), h}];
  }
  return x;
}

// How often each query's list names each key.  [tq, tk]
Grid times_listed(const Case& c, const Arrays& in, int64_t b, int64_t kv, int64_t tq, int64_t tk) {
  const int64_t block = c.integer("index_block");
  Grid counts = Grid::Zero(tq, tk);
  for (int64_t i = 0; i < tq; ++i) {
    const double length = c.meets({"topk_length"}) ? in.at("topk_length")[{b, i}] : c.real("topk");
    for (int64_t n = 0; n < int64_t(length); ++n) {
      const auto entry = int64_t(in.at("indices")[{b, i, kv, n}]);
      for (int64_t j = 0; j < tk; ++j) counts(i, j) += double(j / block == entry);
    }
  }
  return c.text("repeated") == "once" ? Grid(counts.min(1)) : counts;
}

// RoPE: each pair of channels is a complex number, and is multiplied by cos + i sin.
void rotate(const Case& c, const Arrays& in, int64_t position, double* row) {
  const int64_t pairs = c.integer("rotary_dim") / 2;
  const bool interleaved = c.text("rotary_interleaved") == "yes";
  for (int64_t m = 0; m < pairs; ++m) {
    double& x = row[interleaved ? 2 * m : m];
    double& y = row[interleaved ? 2 * m + 1 : m + pairs];
    const auto z = std::complex(x, y) * std::complex(in.at("rotary_cos")[{position, m}],
                                                     in.at("rotary_sin")[{position, m}]);
    x = z.real();
    y = z.imag();
  }
}

// Before attention: the new tokens of sequence b become the last of its cache.
void append(const Case& c, Arrays& in, int64_t b, Arrays& out) {
  const int64_t tq = sequence_lengths(c, "tq")[b], tk = sequence_lengths(c, "tk")[b];
  const bool in_order = c.text("causal") != "none" || c.real("window_left") >= 0 ||
                        c.real("window_right") >= 0 || c.real("attention_chunk") > 0;
  for (const std::string name : {"k", "v"}) {
    Array& cache = in.at(name);
    const int64_t width = cache.shape[3];
    for (int64_t h = 0; h < c.integer("hkv"); ++h) {
      head_of(cache, b, h, tk, width).bottomRows(tq) =
          head_of(in.at(name + "_new"), b, h, tq, width);
      for (int64_t j = tk - tq; j < tk && name == "k"; ++j) rotate(c, in, j, &cache[{b, j, h}]);
      head_of(out.at(name + "_after"), b, h, tk, width) = head_of(cache, b, h, tk, width);
    }
  }
  for (int64_t i = 0; i < tq; ++i) {
    for (int64_t h = 0; h < c.integer("hq"); ++h) {
      rotate(c, in, tk - tq + (in_order ? i : 0), &in.at("q")[{b, i, h}]);
    }
  }
}

// Query head h of sequence b, forward and backward.
void attend(const Case& c, const Arrays& in, int64_t b, int64_t h, Arrays& out) {
  const int64_t tq = sequence_lengths(c, "tq")[b], tk = sequence_lengths(c, "tk")[b];
  const int64_t d = c.integer("d"), dv = c.integer("dv");
  const int64_t kv = h / (c.integer("hq") / c.integer("hkv"));
  const double scale = c.text("scale") == "default" ? 1 / std::sqrt(d) : c.real("scale");
  const double softcap = c.real("softcap"), rate = c.real("dropout");
  const double left = c.real("window_left");
  const double right = c.text("causal") == "none" ? c.real("window_right") : 0;
  const auto by_pair = [&](const char* name) { return head_of(in.at(name), b, h, tq, tk).array(); };

  const Matrix q = descaled(c, in, "q", b, h, kv, tq, d);   // [tq, d]
  const Matrix k = descaled(c, in, "k", b, kv, kv, tk, d);  // [tk, d]
  const Matrix v =
      c.text("mla") == "yes" ? k.leftCols(dv) : descaled(c, in, "v", b, kv, kv, tk, dv);

  // Query i stands at the position p, and key j lies p − j behind it.  [tq, tk]
  const int64_t first_position = c.text("causal") == "top_left" ? 0 : tk - tq;
  const bool tree = c.text("tree") != "none";
  const auto position = [&](int64_t j) {  // the last tq keys are the tree's own tokens
    return tree && j >= tk - tq ? in.at("tree_positions")[{b, j - (tk - tq)}] : double(j);
  };
  const Grid p =
      Grid::NullaryExpr(tq, tk, [&](int64_t i, int64_t) { return position(first_position + i); });
  const Grid behind =
      p - Grid::NullaryExpr(tq, tk, [&](int64_t, int64_t j) { return position(j); });

  // 1 to 3. The scores.  [tq, tk]
  Grid s = scale * (q * k.transpose()).array();
  Grid cap_derivative = Grid::Ones(tq, tk);
  if (softcap > 0) {
    cap_derivative = 1 / (s / softcap).cosh().square();
    s = softcap * (s / softcap).tanh();
  }
  if (c.text("alibi") != "none") s -= in.at("alibi_slopes").values[h] * behind.abs();
  if (c.text("bias") != "none") s += by_pair("bias");

  // 4. A hidden key has the score −∞.
  if (left >= 0) s = (behind <= left).select(s, -HUGE_VAL);
  if (right >= 0) s = (-behind <= right).select(s, -HUGE_VAL);
  if (c.text("mask") != "none") s = (by_pair("mask") != 0).select(s, -HUGE_VAL);
  if (tree) s = (by_pair("tree_mask") != 0).select(s, -HUGE_VAL);
  if (const double chunk = c.real("attention_chunk"); chunk > 0) {
    s = ((p / chunk).floor() == ((p - behind) / chunk).floor()).select(s, -HUGE_VAL);
  }
  if (c.real("topk") > 0) s += times_listed(c, in, b, kv, tq, tk).log();

  // 5. The softmax, with the sink as one more score that has no value.  [tq, tk + 1]
  Grid probs(tq, tk + 1);
  probs.leftCols(tk) = s;
  probs.col(tk) = c.text("sinks") == "yes" ? in.at("sinks").values[h] : -HUGE_VAL;
  for (int64_t i = 0; i < tq; ++i) {
    const double most = probs.row(i).maxCoeff();
    for (double& x : probs.row(i)) x = x == -HUGE_VAL ? 0 : std::exp(x - most);
    const double sum = probs.row(i).sum();
    if (sum > 0) probs.row(i) /= sum;  // a row that sees nothing stays 0, and its LSE is −∞
    out.at("lse")[{b, i, h, 0}] = most + std::log(sum);
  }

  // 6. Dropout, and the weighted sum of the values.
  Grid kept = Grid::Constant(tq, tk, 1 / (1 - rate));
  if (rate > 0) kept = (by_pair("keep") != 0).select(kept, 0);
  const Matrix weights = probs.leftCols(tk) * kept;  // [tq, tk]
  head_of(out.at("o"), b, h, tq, dv) = weights * v;  // [tq, dv]
  if (!c.has_backward()) return;

  // The same steps backwards. Through the softmax, dS = P ∘ (dP − Δ), where Δ sums a row of P ∘ dP.
  // The LSE's own gradient adds P ∘ dLSE.
  const Matrix d_o = head_of(in.at("do"), b, h, tq, dv);  // [tq, dv]
  Grid d_probs = Grid::Zero(tq, tk + 1);
  d_probs.leftCols(tk) = (d_o * v.transpose()).array() * kept;
  Eigen::ArrayXd delta = (probs * d_probs).rowwise().sum();  // [tq]
  if (c.text("lse_grad") == "yes") delta -= head_of(in.at("dlse"), b, h, tq, 1).array().col(0);
  const Grid ds = probs * (d_probs.colwise() - delta);           // [tq, tk + 1]
  const Matrix d_qk = scale * cap_derivative * ds.leftCols(tk);  // [tq, tk]

  // The heads and sequences that share a tensor add up its gradient.
  const auto add = [&](const char* name, int64_t head, const Matrix& term) {
    if (out.contains(name)) head_of(out.at(name), b, head, term.rows(), term.cols()) += term;
  };
  add("dq", h, d_qk * k);
  add("dk", kv, d_qk.transpose() * q * c.real("k_scale"));
  add("dv", kv, weights.transpose() * d_o * c.real("v_scale"));
  add("dbias", h, ds.leftCols(tk));
  if (out.contains("dsinks")) out.at("dsinks").values[h] += ds.col(tk).sum();
}

}  // namespace

Arrays softmax_formula(const Case& c, const Arrays& inputs) {
  Arrays results;
  for (const Operand* operand : c.operands()) {
    if (!operand->is_input()) results[operand->name] = Array(c.shape(*operand));
  }
  Arrays in = inputs;
  for (int64_t b = 0; b < c.integer("b"); ++b) {
    if (c.text("append") == "yes") append(c, in, b, results);
    for (int64_t h = 0; h < c.integer("hq"); ++h) attend(c, in, b, h, results);
  }
  return results;
}

}  // namespace attncheck
