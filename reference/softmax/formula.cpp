// The definition of softmax_attention: its plain formula in fp64, with the steps numbered as in
// docs/softmax.md. The tests hold the fast reference to it, so the two must share no arithmetic.
//
//   q, dq   [b, tq, hq, d]     k, dk  [b, tk, hkv, d]     mask, bias, dbias, keep  [b, tq, hq, tk]
//   o, do   [b, tq, hq, dv]    v, dv  [b, tk, hkv, dv]    alibi_slopes, sinks, dsinks  [hq]
//   lse     [b, tq, hq]
#include "reference/softmax/formula.hpp"

#include <Eigen/Core>
#include <cmath>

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

  const Matrix q = head_of(in.at("q"), b, h, tq, d);                        // [tq, d]
  const Matrix k = head_of(in.at("k"), b, kv, tk, d) * c.real("k_scale");   // [tk, d]
  const Matrix v = head_of(in.at("v"), b, kv, tk, dv) * c.real("v_scale");  // [tk, dv]

  // Query i stands at the position p, and key j lies p − j behind it.  [tq, tk]
  const int64_t first_position = c.text("causal") == "top_left" ? 0 : tk - tq;
  const Grid behind = Grid::NullaryExpr(
      tq, tk, [&](int64_t i, int64_t j) { return double(first_position + i - j); });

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
  const Matrix d_o = head_of(in.at("do"), b, h, tq, dv);  // [tq, dv]
  Grid d_probs = Grid::Zero(tq, tk + 1);
  d_probs.leftCols(tk) = (d_o * v.transpose()).array() * kept;
  const Eigen::ArrayXd delta = (probs * d_probs).rowwise().sum();  // [tq]
  const Grid ds = probs * (d_probs.colwise() - delta);             // [tq, tk + 1]
  const Matrix d_qk = scale * cap_derivative * ds.leftCols(tk);    // [tq, tk]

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
  for (int64_t b = 0; b < c.integer("b"); ++b) {
    for (int64_t h = 0; h < c.integer("hq"); ++h) attend(c, inputs, b, h, results);
  }
  return results;
}

}  // namespace attncheck
