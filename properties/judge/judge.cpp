// Holds every element against its bound, and measures the error.
#include "properties/judge/judge.hpp"

#include <fmt/core.h>
#include <spdlog/spdlog.h>

#include <algorithm>

#include "fixtures/parallel.hpp"
#include "properties/judge/intermediate_format.hpp"
#include "properties/judge/locate.hpp"
#include "properties/judge/statistics.hpp"

namespace attncheck::inline properties {
namespace {

constexpr int64_t kStretch = 512;  // elements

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

double smaller(double a, double b) { return b < a ? b : a; }
double larger(double a, double b) { return a < b ? b : a; }

// Adds the figures of the checked, finite elements in [begin, end), and returns their number. The
// loop has no branch, so that it runs on vectors.
[[gnu::flatten]] int64_t measure(const Comparison& x, int64_t begin, int64_t end,
                                 TensorError& error) {
  const Rule rule = x.rule;
  const double* gots = x.got.values.data();
  const double* values = x.expected.value.values.data();
  const double* sigmas = x.expected.sigma.values.data();
  const double* systematics = x.expected.systematic.values.data();
  double count = 0;
  double reach = 0;
  double share = error.share;
  double max_abs = error.max_abs;
  double atol = error.atol;
  double bound_atol = error.bound_atol;
  double max_rel = error.max_rel;
  double max_ulps = error.max_ulps;
  double errors = 0;
  double wants = 0;
  double bounds = 0;
#pragma omp simd reduction(max : reach, share, max_abs, atol, bound_atol, max_rel, max_ulps) \
    reduction(+ : count, errors, wants, bounds)
  for (int64_t i = begin; i < end; ++i) {
    const double got = gots[i];
    const double wanted = values[i];
    const double tolerance = rule.tolerance(sigmas[i], systematics[i]);
    const double whole_bound =
        smaller(tolerance + rule.last_rounding(wanted, tolerance), rule.own.max);
    const double own_share = smaller(rule.share(got, wanted, tolerance), kFp32.max);
    const bool counts = !std::isinf(systematics[i]) && std::isfinite(got) && std::isfinite(wanted);
    const double want = counts ? std::abs(wanted) : 0;
    const double difference = counts ? std::abs(got - wanted) : 0;
    const double bound = counts ? whole_bound : 0;
    count += counts ? 1 : 0;
    reach = larger(reach, counts ? want + tolerance : 0);
    share = larger(share, counts ? own_share : 0);
    max_abs = larger(max_abs, difference);
    atol = larger(atol, difference - 2 * rule.own.u() * want);
    // An rtol covers the last rounding. What it has to spare is not taken off the bound, since
    // under another seed this element may be 0.
    bound_atol = larger(bound_atol, bound - (rule.own.ulp(want) - rule.own.ulp(0)) / 2);
    max_rel = larger(max_rel, want > bound ? difference / want : 0);
    max_ulps = larger(max_ulps, want > bound ? difference / rule.own.ulp(want) : 0);
    errors += difference * difference;
    wants += want * want;
    bounds += bound * bound;
  }
  error.weak = error.weak || reach > rule.range();
  error.share = share;
  error.max_abs = max_abs;
  error.atol = atol;
  error.bound_atol = bound_atol;
  error.max_rel = max_rel;
  error.max_ulps = max_ulps;
  error.rms += errors;
  error.rms_want += wants;
  error.rms_bound += bounds;
  return int64_t(count);
}

// The whole pass rule, for a stretch in which some element is not a number within its bound.
void inspect(const Comparison& x, int64_t begin, int64_t end, TensorError& error,
             std::map<Symptom, Offenders>& offenders) {
  for (int64_t i = begin; i < end; ++i) {
    const double got = x.got.values[i];
    if (const double share = x.share(i); share > 1) {
      const Symptom symptom = is_unwritten(got)    ? Symptom::unwritten
                              : std::isfinite(got) ? Symptom::out_of_bound
                                                   : Symptom::not_finite;
      offenders[symptom].add(i, share);
    }
    error.elements -= is_unwritten(x.expected.value.values[i]) ? 1 : 0;  // nothing to check there
    if (!x.is_checked(i)) continue;
    ++error.checked;
    error.not_finite += !std::isfinite(got) && std::isfinite(x.expected.value.values[i]);
    error.weak = error.weak || x.may_overflow(i);
  }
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
  } else if (x.is_exact(i)) {
    values += fmt::format("want exactly {:.9g}", want);
  } else if (std::isinf(want)) {
    values += fmt::format("want {} for a row that sees no key", x.empty.value_or(want));
  } else {
    values += fmt::format("want {:.7g} ± {:.2g}", want, x.tolerance(i) + x.last_rounding(i));
  }
  return {.symptom = symptom,
          .tensor = x.name,
          .message = fmt::format("{} of {} elements {} at {}: {}", offenders.count, x.got.size(),
                                 what, describe_element(x.axes, x.got.shape, i), values),
          .where = locate(x, symptom == Symptom::out_of_bound),
          .heat = heat_map(x)};
}

// Elements whose bound is NaN although nothing overflows: a fault of the reference. Their tolerance
// is infinite, so their tensor is weak.
int64_t count_unbounded(const Comparison& x) {
  const Expected& e = x.expected;
  int64_t count = 0;
  for (int64_t i = 0; i < x.got.size() && !e.may_overflow; ++i) {
    count += x.is_checked(i) && std::abs(e.value.values[i]) <= x.rule.range() &&
             std::isnan(e.sigma.values[i] + e.systematic.values[i]);
  }
  return count;
}

bool keeps_exact(const Comparison& x, int64_t begin, int64_t end) {
  for (int64_t i = begin; x.in_place && i < end; ++i) {
    if (x.got.values[i] != x.expected.value.values[i] && x.is_exact(i)) return false;
  }
  return true;
}

std::optional<Finding> judge_tensor(const Comparison& x, TensorError& error) {
  error = {.name = x.name, .dtype = x.dtype, .elements = x.got.size()};
  std::map<Symptom, Offenders> offenders;
  int64_t measured = 0;
  for (int64_t begin = 0; begin < x.got.size(); begin += kStretch) {
    const int64_t end = std::min(begin + kStretch, x.got.size());
    const int64_t count = measure(x, begin, end, error);
    measured += count;
    if (count == end - begin && error.share <= 1 && keeps_exact(x, begin, end)) {
      error.checked += count;
    } else {
      inspect(x, begin, end, error, offenders);
    }
  }
  for (double* sum : {&error.rms, &error.rms_want, &error.rms_bound}) {
    *sum = std::sqrt(*sum / double(std::max<int64_t>(measured, 1)));
  }
  error.weak = error.weak || x.expected.may_overflow || error.checked == 0 || is_weak(x);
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

// A slip in a new operator's `evaluate` must not be read as the kernel's, or past an array's end.
void require_whole(const Case& c, const std::string& name, const Expectations& all,
                   const Array& got) {
  const auto x = all.find(name);
  if (x != all.end() && x->second.value.size() == got.size() &&
      x->second.sigma.size() == got.size() && x->second.systematic.size() == got.size() &&
      std::ssize(x->second.coherence) == got.rows())
    return;
  throw std::logic_error(
      fmt::format("the reference of {} must give {} a value, a sigma and a systematic error for "
                  "each element, and a coherence for each row",
                  c.signature->name, name));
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
    require_whole(c, operand.name, expected, outputs.values.at(operand.name));
    const Comparison x{.name = operand.name,
                       .axes = c.axes(operand),
                       .got = outputs.values.at(operand.name),
                       .expected = expected.at(operand.name),
                       .dtype = dtype,
                       .through = passes_through(operand, dtype, numerics),
                       .empty = outputs.lse_empty,
                       .is_lse = operand.role == Role::statistic,
                       .in_place = !operand.updates.empty()};
    TensorError& error = judgement.tensors[i];
    findings[i] = judge_tensor(x, error);
    if (const int64_t unbounded = error.weak ? count_unbounded(x) : 0; unbounded > 0) {
      error.checked -= unbounded;
      spdlog::warn("{} elements of {} are not checked, as attncheck failed to bound them, in: {}",
                   unbounded, x.name, c.line());
    }
  });
  for (size_t i = 0; i < operands.size(); ++i) {
    if (auto& finding = findings[i]) judgement.findings.push_back(std::move(*finding));
    if (operands[i]->role == Role::output) judgement.weak |= judgement.tensors[i].weak;
  }
  return judgement;
}

}  // namespace attncheck::inline properties
