// Counts the pairs of features and the models' layers of the cases that were compared.
#include "runner/results/scale_coverage.hpp"

#include <fmt/core.h>

#include <cmath>

#include "fixtures/text.hpp"
#include "properties/generate/features.hpp"
#include "properties/ordinary.hpp"
#include "runner/results/formatting.hpp"

namespace attncheck::inline runner {

void PairCoverage::add(const Case& compared) {
  signature_ = compared.signature;
  std::vector<size_t> own;
  size_t count = 0;
  for (const Feature& feature : features_of(*signature_)) {
    for (const FeatureClass& each : feature) {
      if (each.holds(compared)) own.push_back(count);
      ++count;
    }
  }
  together_.resize(count, std::vector<bool>(count));
  for (const size_t a : own) {
    for (const size_t b : own) together_[a][b] = true;
  }
}

template <class Visit>
void PairCoverage::each_pair(Visit visit) const {
  if (signature_ == nullptr) return;
  std::vector<std::pair<const Feature*, const FeatureClass*>> all;
  for (const Feature& feature : features_of(*signature_)) {
    for (const FeatureClass& each : feature) all.emplace_back(&feature, &each);
  }
  for (size_t a = 0; a < all.size(); ++a) {
    for (size_t b = a + 1; b < all.size(); ++b) {
      if (all[a].first != all[b].first && together_[a][a] && together_[b][b])
        visit(all[a].second->name, all[b].second->name, together_[a][b]);
    }
  }
}

std::string PairCoverage::describe() const {
  int64_t pairs = 0;
  int64_t compared = 0;
  each_pair([&](const auto&, const auto&, bool together) {
    ++pairs;
    compared += together;
  });
  return fmt::format(
      "{} of the {} ways to pair two of these sizes, options, input patterns and dtypes", compared,
      pairs);
}

std::vector<std::string> PairCoverage::missing() const {
  std::vector<std::pair<std::string, std::vector<std::string>>> rows;
  each_pair([&](const std::string& first, const std::string& second, bool together) {
    if (together) return;
    if (rows.empty() || rows.back().first != first) rows.push_back({first, {}});
    rows.back().second.push_back(second);
  });
  std::vector<std::string> lines;
  lines.reserve(rows.size());
  for (const auto& [first, others] : rows) lines.push_back(first + " with: " + join(others, "; "));
  return lines;
}

void ModelCoverage::add(const Result& compared) {
  if (compared.layer.empty() || compared.tensors.empty()) return;
  ++cases_;
  exact_ += compared.exact_layer;
  long_ += compared.exact_layer && tokens_of(compared.c) >= kLongContext;
  const auto& dimensions = compared.c.signature->dimensions;
  const std::string& queries = std::ranges::find(dimensions, Axis::token, &Dimension::axis)->name;
  with_prompt_ |= compared.c.integer(queries) > kLongestDraft;
  if (compared.exact_layer) layers_.insert(compared.layer);
  const auto& operands = compared.c.signature->operands;
  const std::string& main = std::ranges::find(operands, Role::output, &Operand::role)->name;
  for (const TensorError& tensor : compared.tensors) {
    if (tensor.name != main) continue;
    elements_ += double(tensor.elements);
    checked_ += double(tensor.checked);
  }
}

std::vector<std::string> ModelCoverage::describe() const {
  if (cases_ == 0) return {};
  return {fmt::format("{} with the head counts of real models{}, and {:.0f}% of the output checked",
                      counted(cases_, "case"), with_prompt_ ? "" : " (decoding only)",
                      std::floor(100 * checked_ / elements_)),
          exact_ == 0 ? "none of those also had a real layer's head dim and options"
                      : fmt::format("{} of those also had a real layer's head dim and options ({}; "
                                    "{} with {} tokens or more)",
                                    exact_, counted(std::ssize(layers_), "layer"),
                                    counted(long_, "case"), kLongContext)};
}

}  // namespace attncheck::inline runner
