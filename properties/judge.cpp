// Holds every element against its bound, and measures the error.
#include "properties/judge.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "fixtures/parallel.hpp"
#include "properties/locate.hpp"
#include "properties/statistics.hpp"
#include "properties/through.hpp"

namespace attncheck {
namespace {

// Elements that fail in one way.
struct Offenders {
  int64_t count = 0;
  int64_t worst = 0;
  double share = 0;

  void add(int64_t i, double its_share) {
    if (count++ == 0 || its_share > share) {
      worst = i;
      share = its_share;
    }
  }
};

// Whether a guess that is not the answer would pass all the same.
template <class Guess>
bool would_pass(const Comparison& x, Guess guess) {
  bool differs = false;
  for (int64_t i = 0; i < x.got.size(); ++i) {
    if (x.share(i, guess(i)) > 1) return false;
    const double want = x.expected.value.values[i];
    const double own_noise = 1e-7 * std::min(x.tolerance(i), 1.0);  // of fp64, beside fp32's
    differs |= x.is_checked(i) && std::isfinite(want) && std::abs(guess(i) - want) > own_noise;
  }
  return differs;
}

bool is_weak(const Comparison& x) {
  const auto& guess = x.expected.guess.values;
  return would_pass(x, [](int64_t) { return 0.0; }) ||
         (!guess.empty() && would_pass(x, [&](int64_t i) { return guess[i]; }));
}

void measure(const Comparison& x, int64_t i, double share, TensorError& error) {
  const Format& format = info(x.dtype).format;
  const double want = std::abs(x.expected.value.values[i]);
  const double difference = std::abs(x.got.values[i] - x.expected.value.values[i]);
  const double bound = std::min(x.tolerance(i) + x.last_rounding(i), format.max);
  error.share = std::max(error.share, std::min(share, kFp32.max));
  error.max_abs = std::max(error.max_abs, difference);
  error.atol = std::max(error.atol, difference - 2 * format.u() * want);
  if (want > bound) {
    error.max_rel = std::max(error.max_rel, difference / want);
    error.max_ulps = std::max(error.max_ulps, difference / format.ulp(want));
  }
  error.rms += difference * difference;
  error.rms_want += want * want;
  error.rms_bound += bound * bound;
}

Finding report(const Comparison& x, Symptom symptom, const Offenders& offenders) {
  const int64_t i = offenders.worst;
  const std::string what = symptom == Symptom::unwritten    ? "never written, first"
                           : symptom == Symptom::not_finite ? "NaN or infinite, first"
                           : offenders.share < 1e9
                               ? fmt::format("out of bound, worst {:.3g}x,", offenders.share)
                               : "out of bound, worst";
  const double want = x.expected.value.values[i];
  std::string values =
      symptom == Symptom::unwritten ? "" : fmt::format("got {:.7g}, ", x.got.values[i]);
  if (!x.is_checked(i)) {
    values += "want a number";
  } else if (std::isinf(want)) {
    values += fmt::format("want {} for a row that sees no key", x.empty.value_or(want));
  } else {
    values += fmt::format("want {:.7g} ± {:.2g}", want, x.tolerance(i) + x.last_rounding(i));
  }
  return {.symptom = symptom,
          .tensor = x.name,
          .message = fmt::format("{} of {} elements {} at {}: {}", offenders.count, x.got.size(),
                                 what, describe_element(x.axes, x.got.shape, i), values),
          .where = locate(x),
          .heat = heat_map(x)};
}

std::optional<Finding> judge_tensor(const Comparison& x, TensorError& error) {
  error = {.name = x.name, .dtype = x.dtype, .elements = x.got.size()};
  std::map<Symptom, Offenders> offenders;
  int64_t measured = 0;
  for (int64_t i = 0; i < x.got.size(); ++i) {
    const double got = x.got.values[i];
    const double share = x.share(i);
    if (share > 1) {
      const Symptom symptom = is_unwritten(got)    ? Symptom::unwritten
                              : std::isfinite(got) ? Symptom::out_of_bound
                                                   : Symptom::not_finite;
      offenders[symptom].add(i, share);
    }
    if (!x.is_checked(i)) continue;
    ++error.checked;
    error.not_finite += !std::isfinite(got) && std::isfinite(x.expected.value.values[i]);
    error.weak = error.weak || x.may_overflow(i);
    if (std::isfinite(got) && std::isfinite(x.expected.value.values[i])) {
      measure(x, i, share, error);
      ++measured;
    }
  }
  for (double* sum : {&error.rms, &error.rms_want, &error.rms_bound}) {
    *sum = std::sqrt(*sum / double(std::max<int64_t>(measured, 1)));
  }
  error.weak = error.weak || error.checked == 0 || is_weak(x);
  if (!offenders.empty()) return report(x, offenders.begin()->first, offenders.begin()->second);

  const Drift drift = largest_drift(x);
  error.systematic_share = drift.share;
  if (drift.share <= 1) return std::nullopt;
  return Finding{.symptom = Symptom::systematic,
                 .tensor = x.name,
                 .message = drift.message,
                 .where = drift.where,
                 .heat = heat_map(x)};
}

}  // namespace

Judgement judge(const Case& c, const Outputs& outputs, const Expectations& expected,
                const Numerics& numerics, int threads) {
  auto operands = c.operands();
  std::erase_if(operands, [&](const Operand* x) { return !outputs.values.contains(x->name); });
  Judgement judgement{.tensors = std::vector<TensorError>(operands.size())};
  std::vector<std::optional<Finding>> findings(operands.size());
  parallel_for(std::ssize(operands), threads, [&](int64_t i) {
    const Operand& operand = *operands[i];
    const DType dtype = outputs.dtypes.at(operand.name);
    findings[i] = judge_tensor({.name = operand.name,
                                .axes = c.axes(operand),
                                .got = outputs.values.at(operand.name),
                                .expected = expected.at(operand.name),
                                .dtype = dtype,
                                .through = passes_through(operand, dtype, numerics),
                                .empty = outputs.lse_empty},
                               judgement.tensors[i]);
  });
  for (size_t i = 0; i < operands.size(); ++i) {
    if (auto& finding = findings[i]) judgement.findings.push_back(std::move(*finding));
    if (operands[i]->role == Role::output) judgement.weak |= judgement.tensors[i].weak;
  }
  return judgement;
}

std::string describe_element(const std::string& axes, const Index& shape, int64_t flat) {
  const Index at = unflatten(shape, flat);
  std::string text;
  for (size_t axis = 0; axis < axes.size(); ++axis) {
    text += fmt::format("{}{}={}", axis > 0 ? " " : "", axes[axis], at[axis]);
  }
  return "[" + text + "]";
}

}  // namespace attncheck
