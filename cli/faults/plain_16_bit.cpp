// softmax_attention with every intermediate tensor in 16 bits.
#include "cli/faults/plain_16_bit.hpp"

#include <Eigen/Core>

#include "reference/operator.hpp"

namespace attncheck {
namespace {

using Matrix = Eigen::Matrix<double, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;

// The tokens and channels of one head of one sequence.
template <class Values>
auto head_of(Values& x, int64_t batch, int64_t head) {
  const Eigen::OuterStride<> stride(x.shape[2] * x.shape[3]);
  return Matrix::Map(&x[{batch, 0, head, 0}], x.shape[1], x.shape[3], stride);
}

void softmax_rows(Matrix& s, const Case& c) {
  const Operator& op = operator_of(c);
  for (int64_t row = 0; row < s.rows(); ++row) {
    const int64_t seen = op.future(c, c.operand("k"), row + 1)[0];
    s.row(row).tail(s.cols() - seen).setZero();
    if (seen == 0) continue;
    auto visible = s.row(row).head(seen).array();
    visible = (visible - visible.maxCoeff()).exp();
    visible /= visible.sum();
  }
}

}  // namespace

Arrays plain_16_bit_attention(const Case& c, const Arrays& inputs) {
  const Format& format = info(parse_dtype(c.text("dtype"))).format;
  const auto rounded = [&](Matrix x) {
    for (double& value : x.reshaped()) value = format.round(value);
    return x;
  };
  const auto product = [&](const Matrix& a, const Matrix& b) { return rounded(a * b); };
  const double scale = operator_of(c).number(c, {.name = "scale"});
  const int64_t group = c.integer("hq") / c.integer("hkv");

  Arrays out;
  for (const char* name : {"o", "dq", "dk", "dv"}) out[name] = Array(c.shape(c.operand(name)));
  for (int64_t b = 0; b < c.integer("b"); ++b) {
    for (int64_t h = 0; h < c.integer("hq"); ++h) {
      const Matrix q = head_of(inputs.at("q"), b, h);
      const Matrix k = rounded(head_of(inputs.at("k"), b, h / group) * scale);
      const Matrix v = head_of(inputs.at("v"), b, h / group);
      const Matrix d_o = head_of(inputs.at("do"), b, h);
      Matrix p = product(q, k.transpose());
      softmax_rows(p, c);
      p = rounded(p);
      Matrix ds = product(d_o, v.transpose());
      for (int64_t row = 0; row < ds.rows(); ++row) {
        const double delta = ds.row(row).dot(p.row(row));
        ds.row(row) = p.row(row).array() * (ds.row(row).array() - delta);
      }
      ds = rounded(ds);
      head_of(out["o"], b, h) = product(p, v);
      head_of(out["dq"], b, h) = product(ds, k);
      head_of(out["dk"], b, h / group) += rounded(product(ds.transpose(), q) * scale);
      head_of(out["dv"], b, h / group) += product(p.transpose(), d_o);
    }
  }
  for (const char* name : {"dk", "dv"}) {
    for (double& sum : out[name].values) sum = format.round(sum);
  }
  return out;
}

}  // namespace attncheck
