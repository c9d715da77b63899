// Evaluates the parts of a case, and judges a call by them.
#include "runner/timing/sampled_reference.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "fixtures/inputs.hpp"
#include "fixtures/parallel.hpp"
#include "runner/timing/compact_tensors.hpp"

namespace attncheck::inline runner {
namespace {

bool is_same(const Numerics& a, const Numerics& b) {
  return static_cast<const Roundings&>(a) == b && a.work.digits == b.work.digits &&
         a.work.max == b.work.max && a.work.min_normal == b.work.min_normal;
}

// As references count them, with 0 for the tokens that no sequence uses.
RowReader output_rows(const Trial& trial, const Arena& arena, const Operand& operand) {
  const double to_natural = operand.role == Role::statistic ? trial.kernel.lse_to_natural : 1;
  return [stored = arena.output(operand), find = RowFinder(trial.c, operand), to_natural](
             const Index& at, std::span<double> row) {
    const auto place = find(at);
    if (place) {
      stored(*place, row);
    } else {
      std::ranges::fill(row, 0);
    }
    if (to_natural == 1) return;
    for (double& x : row) x = std::isnan(x) ? x : x * to_natural;
  };
}

// An LSE is infinite for a row that sees no key.
std::optional<Finding> find_not_finite(const Case& c, const Operand& operand, const RowReader& rows,
                                       int threads) {
  constexpr int64_t kRowsPerTask = 4096;
  const Index shape = c.shape(operand);
  const int64_t count = shape[0] * shape[1] * shape[2];
  const bool may_be_infinite = operand.role == Role::statistic;
  const auto is_bad = [&](double x) { return may_be_infinite ? std::isnan(x) : !std::isfinite(x); };
  std::vector<std::optional<Finding>> firsts((count + kRowsPerTask - 1) / kRowsPerTask);
  parallel_for(std::ssize(firsts), threads, [&](int64_t task) {
    std::vector<double> row(shape[3]);
    for (int64_t n = task * kRowsPerTask; n < std::min(count, (task + 1) * kRowsPerTask); ++n) {
      rows(unflatten(shape, n * shape[3]), row);
      const auto bad = std::ranges::find_if(row, is_bad);
      if (bad == row.end()) continue;
      const int64_t element = n * shape[3] + (bad - row.begin());
      firsts[task] = {
          .symptom = is_unwritten(*bad) ? Symptom::unwritten : Symptom::not_finite,
          .tensor = operand.name,
          .message = fmt::format("{}, first at {}",
                                 is_unwritten(*bad) ? "never written" : "NaN or infinite",
                                 describe_element(c.axes(operand), shape, element))};
      return;
    }
  });
  const auto first = std::ranges::find_if(firsts, [](const auto& x) { return x.has_value(); });
  return first == firsts.end() ? std::nullopt : *first;
}

}  // namespace

double SampledReference::memory() const {
  const Case& part = parts_[0].c;
  double bytes = memory_needed(part);
  for (const Operand* x : part.operands()) {
    if (x->is_input() && !is_held(part, *x)) bytes += 8 * double(element_count(part.shape(*x)));
  }
  return bytes * double(parts_.size());
}

void SampledReference::each_part(const std::function<void(int64_t, int)>& body) const {
  const int each = (threads_ - 1) / int(parts_.size()) + 1;
  parallel_for(std::ssize(parts_), threads_, [&](int64_t i) { body(i, each); });
}

const SampledReference::Reference& SampledReference::reference(const Numerics& numerics,
                                                               bool backward) {
  for (const Reference& known : references_) {
    if (is_same(known.numerics, numerics) && (known.backward || !backward)) return known;
  }
  inputs_.resize(parts_.size());
  Reference made{numerics, backward, std::vector<Expectations>(parts_.size())};
  each_part([&](int64_t i, int threads) {
    const Part& part = parts_[i];
    const Case sampled = c_.with("sample", part.c.text("sample"));
    const Case own = backward ? part.c : part.c.with("grad", "none");
    const Arrays none;
    for (const Operand* x : own.operands()) {
      if (!x->is_input() || x->role == Role::index || inputs_[i].contains(x->name)) continue;
      inputs_[i].emplace(x->name, part.cut(c_, *x, input_rows(sampled, *x, none), threads));
    }
    made.parts[i] = operator_of(c_).evaluate(own, inputs_[i], numerics, threads);
  });
  return references_.emplace_back(std::move(made));
}

SampleVerdict SampledReference::judge(Trial& trial, const Arena& arena, const Outputs& given) {
  const Reference& expected =
      reference(numerics_for(trial.c, trial.kernel.profile), trial.c.has_backward());
  auto operands = trial.c.operands();
  std::erase_if(operands, [&](const Operand* x) { return !given.values.contains(x->name); });
  std::vector<Judgement> judgements(parts_.size());
  each_part([&](int64_t i, int threads) {
    Outputs outputs = given;
    for (const Operand* x : operands) {
      outputs.values[x->name] = parts_[i].cut(c_, *x, output_rows(trial, arena, *x), threads);
    }
    judgements[i] =
        attncheck::judge(parts_[i].c, outputs, expected.parts[i], expected.numerics, threads);
  });

  SampleVerdict sample{.weak = operands};
  const double elements = double(element_count(c_.shape(*operands[0])));
  for (size_t i = 0; i < parts_.size(); ++i) {
    for (Finding& finding : judgements[i].findings) {
      if (!parts_[i].name.empty())
        finding.message = "within " + parts_[i].name + ": " + finding.message;
      trial.object(std::move(finding));
    }
    for (const TensorError& error : judgements[i].tensors) {
      if (error.weak) continue;
      std::erase(sample.weak, &c_.operand(error.name));
      if (error.name == operands[0]->name) sample.compared += double(error.checked) / elements;
    }
  }
  for (const Operand* x : operands) {
    // A weak tensor may be one that can overflow.
    if (parts_[0].name.empty() || std::ranges::count(sample.weak, x) > 0) continue;
    if (auto finding = find_not_finite(c_, *x, output_rows(trial, arena, *x), threads_)) {
      trial.object(std::move(*finding));
    }
  }
  return sample;
}

}  // namespace attncheck::inline runner
