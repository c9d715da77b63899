// The definition of cosine_attention, as in docs/cosine.md: the formula of softmax attention, with
// Q and K normalised before it, and their gradients taken through the norm after it.
#include "reference/cosine/formula.hpp"

#include <Eigen/Core>
#include <algorithm>

#include "reference/operator.hpp"
#include "reference/softmax/formula.hpp"

namespace attncheck {
namespace {

constexpr double kLeastNorm = 1e-12;  // as in PyTorch's normalize

// A view of a [b, t, h, d] tensor with one column for each group of channels.
Eigen::Map<Eigen::MatrixXd> groups_of(Array& tensor, int64_t width) {
  return {tensor.values.data(), width, tensor.size() / width};
}

}  // namespace

Arrays cosine_formula(const Case& c, const Arrays& inputs) {
  const int64_t width = c.integer("d") / c.integer("groups");

  // x̂ = x / max(‖x‖, 10⁻¹²)
  Arrays unit = inputs;
  std::map<std::string, Eigen::RowVectorXd> norms;
  for (const char* name : {"q", "k"}) {
    auto x = groups_of(unit.at(name), width);
    norms[name] = x.colwise().norm();
    x.array().rowwise() /= norms[name].array().max(kLeastNorm);
  }

  // The other keys mean the same in both operators, but the scale has another default.
  Case softmax = c.without("groups").with("scale", c.text("scale"));
  softmax.signature = &find_operator("softmax_attention").signature;
  Arrays results = softmax_formula(softmax, unit);
  results.erase("lse");

  // With g the gradient of x̂, that of x is (g − x̂ (x̂·g)) / ‖x‖. Up to the least norm it is
  // g / 10⁻¹², though a kernel may give any finite value there.
  for (const auto& [name, norm] : norms) {
    if (!results.contains("d" + name)) continue;
    const auto x_hat = groups_of(unit.at(name), width);
    auto g = groups_of(results.at("d" + name), width);
    for (int64_t i = 0; i < g.cols(); ++i) {
      if (norm[i] > kLeastNorm) g.col(i) -= x_hat.col(i) * x_hat.col(i).dot(g.col(i));
      g.col(i) /= std::max(norm[i], kLeastNorm);
    }
  }
  return results;
}

}  // namespace attncheck
