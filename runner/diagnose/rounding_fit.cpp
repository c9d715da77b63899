// Takes samples that show roundings, and holds them against looser profiles.
#include "runner/diagnose/rounding_fit.hpp"

#include <fmt/core.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <set>

#include "fixtures/inputs.hpp"
#include "fixtures/parallel.hpp"
#include "fixtures/quantised.hpp"
#include "fixtures/text.hpp"
#include "runner/diagnose/hints.hpp"

namespace attncheck::inline runner {
namespace {

// Patterns in which no two tokens are alike, so that their rounding errors are not alike either.
const std::vector<std::string> kScattered{"normal", "peaked", "outliers", "offset"};

// Multiplying by it moves every number far from its earlier roundings, and leaves the problem
// alike.
constexpr double kNudge = 0.9;
// A block that is quantised against its own largest element would round the same way again, so
// the queries' factors differ by steps of this.
constexpr double kUnevenNudge = 0.02;
constexpr int64_t kLongSum = 2048;  // tokens, over which a 16-bit accumulator shows
constexpr double kLongWork = 16;    // times the work of the other samples

// Folding a scale such as 1/8 into Q is exact. Nothing, if the kernel takes no other.
std::optional<Case> with_odd_scale(const Sampler& sampler, const Case& c) {
  const auto scale = std::ranges::find(c.signature->options, "scale", &Option::name);
  if (scale == c.signature->options.end()) return c;
  const double odd = kNudge * sampler.kernel.op->number(c, *scale);
  const Case scaled = c.with("scale", fmt::format("{:.3g}", odd));
  return sampler.is_open(scaled) ? std::optional(scaled) : std::nullopt;
}

// Scores with a large common part tell rounded scores from a rounded Q, if V has no mean.
Sample with_common_scores(const Case& c, int threads) {
  Sample sample{.c = c, .inputs = make_inputs(c, threads)};
  for (auto& [name, values] : make_inputs(c.with("inputs", "positive").with("gain", 3), threads)) {
    const Role role = c.operand(name).role;
    if (role == Role::query || role == Role::key) sample.inputs[name] = std::move(values);
  }
  return sample;
}

// As many keys as the work allows, and as many queries only if the kernel needs that.
std::optional<Case> lengthened(const Sampler& sampler, const Case& c) {
  std::vector<std::string> tokens;
  for (const auto& dimension : c.signature->dimensions) {
    if (dimension.axis == Axis::token) tokens.insert(tokens.begin(), dimension.name);
  }
  const Operator& op = *sampler.kernel.op;
  for (int64_t length = kLongSum; !tokens.empty() && length > c.integer(tokens[0]); length /= 2) {
    Case longer = c;
    for (const auto& name : tokens) {
      longer = longer.with(name, length);
      if (sampler.is_open(longer) && op.work(longer) <= kLongWork * op.work(c)) return longer;
    }
  }
  return std::nullopt;
}

int64_t longest_side(const Case& c) {
  int64_t tokens = 0;
  for (const auto& dimension : c.signature->dimensions) {
    if (dimension.axis == Axis::token) tokens = std::max(tokens, c.integer(dimension.name));
  }
  return tokens;
}

// How alike a tensor's errors are in two calls.
struct Likeness {
  double correlation = 0;
  double significance = 0;  // in standard deviations, with each row as one draw

  // Few rows cannot give a high significance, however alike they are.
  [[nodiscard]] bool is_beyond_chance() const {
    return significance > 5 || (significance > 2.5 && correlation > 0.8);
  }
};

Likeness likeness(const Array& got_a, const Array& right_a, const Array& got_b,
                  const Array& right_b) {
  double products = 0;
  double squared_products = 0;
  double squares_a = 0;
  double squares_b = 0;
  for (int64_t row = 0; row < got_a.rows(); ++row) {
    double product = 0;
    for (int64_t i = row * got_a.shape[3]; i < (row + 1) * got_a.shape[3]; ++i) {
      const double a = got_a.values[i] - right_a.values[i];
      const double b = got_b.values[i] - right_b.values[i];
      if (!std::isfinite(a * b)) continue;
      product += a * b;
      squares_a += a * a;
      squares_b += b * b;
    }
    products += product;
    squared_products += product * product;
  }
  if (products <= 0) return {};
  return {products / std::sqrt(squares_a * squares_b), products / std::sqrt(squared_products)};
}

// A wrong constant can stay inside a loose bound. But it errs the same way on nearly the same
// inputs, while rounding errors come out anew. Gives the correlation of each tensor that shows so.
std::map<std::string, double> repeating_errors(const Sampler& sampler, const Sample& sample,
                                               const std::vector<Finding>& findings) {
  Sample nudged{.c = sample.c, .inputs = sample.inputs};
  for (auto& [name, array] : nudged.inputs) {
    const DType dtype = sample.c.dtype(sample.c.operand(name));
    if (!is_real(dtype)) continue;
    const bool uneven = sample.c.operand(name).role == Role::query;
    for (int64_t i = 0; i < array.size(); ++i)
      array.values[i] *= kNudge + (uneven ? kUnevenNudge * double(i % 5 - 2) : 0);
    round_row(dtype, array.values);
  }
  nudged = sampler.take(std::move(nudged));
  const Expectations before = sampler.right_values(sample, sample.c);
  const Expectations after = sampler.right_values(nudged, sample.c);
  std::map<std::string, double> repeating;
  for (const Finding& finding : findings) {
    const std::string& name = finding.tensor;
    if (!nudged.outputs.values.contains(name)) continue;
    const Likeness alike = likeness(sample.outputs.values.at(name), before.at(name).value,
                                    nudged.outputs.values.at(name), after.at(name).value);
    spdlog::debug("errors of {} correlate by {:.3f}, {:.1f} sigma, in {}", name, alike.correlation,
                  alike.significance, sample.c.line());
    if (alike.is_beyond_chance()) repeating[name] = alike.correlation;
  }
  return repeating;
}

class Search {
 public:
  Search(const Sampler& sampler, const std::vector<Sample>& samples)
      : sampler_(sampler), threads_(sampler.execution.threads), entries_(samples.size()) {
    parallel_for(std::ssize(samples), threads_, [&](int64_t i) {
      entries_[i] = {&samples[i], judge_under(sampler.kernel.profile, samples[i], 1).findings};
    });
    only_long_ones_fail_ = std::ranges::all_of(entries_, [&](const Entry& x) {
      return x.findings.empty() || longest_side(x.sample->c) > longest_side(samples[0].c);
    });
    std::ranges::stable_partition(entries_, [](const Entry& x) { return !x.findings.empty(); });
  }

  std::optional<std::string> run(const std::vector<std::string>& candidates) {
    if (entries_.empty() || entries_[0].findings.empty()) return sampler_.kernel.profile;
    std::set<std::string> dtypes;
    for (Entry& entry : entries_) {
      if (!std::ranges::all_of(entry.findings, may_be_rounding)) return std::nullopt;
      if (can_be_nudged(entry) && dtypes.insert(entry.sample->c.text("dtype")).second) nudge(entry);
    }
    for (const auto& profile : candidates) {
      if (!would_show_so(profile) || !is_noise_under(profile)) continue;
      if (fits_all(profile)) return profile;
      // The errors that call for a still looser profile must be noise as well.
      if (can_be_nudged(entries_[0])) nudge(entries_[0]);
    }
    return std::nullopt;
  }

 private:
  struct Entry {
    const Sample* sample = nullptr;
    std::vector<Finding> findings;  // under the kernel's own profile
    bool nudged = false;
    std::map<std::string, double> repeating;
  };

  static bool can_be_nudged(const Entry& x) {
    return !x.nudged && !x.findings.empty() && contains(kScattered, x.sample->c.text("inputs"));
  }

  void nudge(Entry& entry) const {
    entry.nudged = true;
    entry.repeating = repeating_errors(sampler_, *entry.sample, entry.findings);
  }

  // Rounded scores show at any length, and their bound can hide a 16-bit sum by chance.
  [[nodiscard]] bool would_show_so(const std::string& profile) const {
    const Roundings own = parse_profile(sampler_.kernel.profile);
    const Roundings other = parse_profile(profile);
    const bool of_scores = other.scaled_query != own.scaled_query || other.scores != own.scores;
    return !only_long_ones_fail_ || !of_scores || other.half_sums != own.half_sums;
  }

  // Cutting operands to tf32 shrinks them every time, so only a small part of that error is noise,
  // and in an LSE even that averages out.
  [[nodiscard]] bool is_noise_under(const std::string& profile) const {
    constexpr double kMostCorrelation = 0.2;
    constexpr double kMostWhenCut = 0.98;
    for (const Entry& entry : entries_) {
      const Case& c = entry.sample->c;
      const bool cut = numerics_for(c, profile).tf32_operands;
      for (const auto& [name, correlation] : entry.repeating) {
        if (cut && c.operand(name).role == Role::statistic) continue;
        if (correlation > (cut ? kMostWhenCut : kMostCorrelation)) return false;
      }
    }
    return true;
  }

  bool fits_all(const std::string& profile) {
    std::set<std::string> failed;  // tensors, each with the dtype of its case
    std::set<std::string> firm;    // those that are not weak in some sample
    for (auto entry = entries_.begin(); entry != entries_.end(); ++entry) {
      const Judgement judgement = judge_under(profile, *entry->sample, threads_);
      if (!judgement.findings.empty()) {
        // The sample that rules out one profile is the likeliest to rule out the next.
        std::rotate(entries_.begin(), entry, entry + 1);
        return false;
      }
      const std::string dtype = entry->sample->c.text("dtype");
      for (const Finding& finding : entry->findings) failed.insert(finding.tensor + dtype);
      for (const TensorError& tensor : judgement.tensors) {
        if (!tensor.weak) firm.insert(tensor.name + dtype);
      }
    }
    return std::ranges::includes(firm, failed);
  }

  const Sampler& sampler_;
  int threads_;
  std::vector<Entry> entries_;
  bool only_long_ones_fail_ = false;  // longer than the first sample
};

}  // namespace

std::vector<Sample> plan_samples(const Sampler& sampler, const Case& c, bool with_long_sums) {
  const std::optional<Case> odd = with_odd_scale(sampler, c);
  const Case base = odd.value_or(c).without("inputs").without("gain");
  std::vector<Sample> planned(kScattered.size());
  std::ranges::transform(kScattered, planned.begin(),
                         [&](const auto& name) { return Sample{.c = base.with("inputs", name)}; });
  planned.push_back(with_common_scores(base, sampler.execution.threads));
  if (!odd) {
    // Of two head dims a factor of 2 apart, one has a default scale that is no power of 2.
    Case wider = base.with("inputs", "peaked");
    for (const auto& dimension : c.signature->dimensions) {
      if (dimension.axis == Axis::channel)
        wider = wider.with(dimension.name, 2 * c.integer(dimension.name));
    }
    planned.push_back({.c = wider});
  }
  const auto longer = lengthened(sampler, base.with("inputs", "offset"));
  if (with_long_sums && longer) planned.push_back({.c = *longer});
  std::erase_if(planned, [&](const Sample& x) { return !sampler.is_open(x.c); });
  return planned;
}

std::vector<Sample> take_samples(const Sampler& sampler, std::vector<Sample> planned) {
  const Operator& op = *sampler.kernel.op;
  std::vector<Sample> samples;
  for (Sample& next : planned) {
    // A loop over tokens in Python must not be taken for a hang.
    const auto would_be_slow = [&](const Sample& x) {
      return 2 * x.seconds * op.work(next.c) > sampler.execution.timeout * op.work(x.c);
    };
    if (!samples.empty() && std::ranges::all_of(samples, would_be_slow)) continue;
    Sample sample = sampler.take(std::move(next));
    if (contains({"crash", "fault", "hang"}, sample.status)) break;
    if (sample.ran()) samples.push_back(std::move(sample));
  }
  return samples;
}

std::optional<std::string> tightest_fit(const Sampler& sampler, const std::vector<Sample>& samples,
                                        const std::vector<std::string>& candidates) {
  return Search(sampler, samples).run(candidates);
}

Judgement judge_under(const std::string& profile, const Sample& sample, int threads) {
  const Case& c = sample.c;
  const Numerics numerics = numerics_for(c, profile);
  return judge(c, sample.outputs, operator_of(c).evaluate(c, sample.inputs, numerics, threads),
               numerics, threads);
}

}  // namespace attncheck::inline runner
