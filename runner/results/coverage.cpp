// What a run has compared, and whether that is enough for a pass to mean something.
#include "runner/results/coverage.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "fixtures/text.hpp"
#include "properties/ordinary.hpp"

namespace attncheck::inline runner {
namespace {

// The usual tile. Below it, a kernel's loop over tiles never takes a second turn.
constexpr int64_t kTileTokens = 64;
// Fewer lost cases than this can be chance, in a short run.
constexpr int64_t kLeastLost = 5;
// A narrow kernel refuses most cases, and is still checked by this many.
constexpr int64_t kEnoughCases = 30;
// One case in so many: the least to compare, and the most to lose to a lack of memory.
constexpr int64_t kShare = 10;

// The options by which a kernel chooses its code, as in "causal=top_left" and "softcap".
std::vector<std::string> settings_of(const Case& c) {
  std::vector<std::string> settings;
  for (const Option& option : c.signature->options) {
    const std::string value = c.text(option.name);
    const bool by_value = !option.opt_in && !option.numeric;
    if (option.of_inputs || (value == option.choices[0] && !by_value)) continue;
    settings.push_back(option.name + (by_value ? "=" + value : ""));
  }
  return settings;
}

}  // namespace

void Coverage::Counts::add(int64_t tokens, bool was_compared) {
  ++(was_compared ? compared : lost);
  if (was_compared) longest = std::max(longest, tokens);
  lost_long += !was_compared && tokens >= kTileTokens;
}

std::string Coverage::Counts::gap(const std::string& what) const {
  if (compared == 0) return "";
  std::string cause;
  if (longest < kTileTokens && lost_long >= kLeastLost) {
    cause = fmt::format("{} were compared only up to {} tokens", what, longest);
  } else if (compared < kEnoughCases && compared * kShare < compared + lost) {
    cause = fmt::format("{} were compared in only {} of {} ordinary cases", what, compared,
                        compared + lost);
  }
  if (cause.empty()) return "";
  return cause +
         "; the other cases were refused, too slow, too large or weak. If the kernel is meant "
         "for no more, declare its domain or give --where";
}

void Coverage::add(const Result& result) {
  if (result.outcome == Outcome::fail || result.outcome == Outcome::known) return;
  const Case& c = result.c;
  const bool compared = result.outcome == Outcome::pass && !result.weak;
  const bool with_gradients = std::ranges::any_of(result.tensors, [&](const TensorError& x) {
    return !x.weak && c.operand(x.name).is_backward();
  });
  if (compared) {
    add_compared(c, with_gradients);
    pairs.add(c);
    models.add(result);
  }
  // `limits` goes beyond the kernel's domain on purpose.
  if (result.property == "limits" || !is_ordinary(c)) return;
  outputs_.add(tokens_of(c), compared);
  outputs_.lost_long += compared && result.shortened;
  if (compared && c.has_backward()) gradients_.add(tokens_of(c), with_gradients);
  out_of_memory_ += result.outcome == Outcome::out_of_memory;
  weak_[c.text("dtype")] += result.weak;
  for (const auto& setting : settings_of(c)) weak_settings_[setting] += result.weak;
}

void Coverage::add_compared(const Case& c, bool with_gradients) {
  signature_ = c.signature;
  dtypes_.insert(c.text("dtype"));
  int64_t shorter = INT64_MAX;
  for (const auto& dimension : signature_->dimensions) {
    const int64_t size = c.integer(dimension.name);
    sizes_[dimension.name].add(size);
    if (dimension.axis == Axis::token) shorter = std::min(shorter, size);
  }
  longest_both_ways_ = std::max(longest_both_ways_, shorter);
  for (auto& setting : settings_of(c)) settings_.insert(std::move(setting));
  if (with_gradients) settings_.insert("gradients");
}

std::vector<std::string> Coverage::describe() const {
  if (signature_ == nullptr) return {};
  std::vector<std::string> widths;
  std::vector<std::string> sizes;
  std::vector<std::string> lengths;
  for (const auto& [name, axis, fallback] : signature_->dimensions) {
    const auto [least, most] = sizes_.at(name);
    if (axis == Axis::token) lengths.push_back(name);
    const bool is_range = axis == Axis::channel && least < most;
    (axis == Axis::channel ? widths : sizes)
        .push_back(is_range ? fmt::format("{} from {} to {}", name, least, most)
                            : fmt::format("{}={}", name, most));
  }
  std::vector<std::string> lines{
      join({dtypes_.begin(), dtypes_.end()}, ", ") + "; " + join(widths, ", "),
      "up to " + join(sizes, ", ")};
  if (lengths.size() > 1) {
    lines.back() +=
        fmt::format("; {} both up to {} in one case", join(lengths, " and "), longest_both_ways_);
  }
  auto options = settings_;
  for (const Option& x : signature_->options) options.erase(x.name + "=" + x.choices[0]);
  if (!options.empty()) lines.push_back(join({options.begin(), options.end()}, ", "));
  lines.push_back(pairs.describe());
  std::ranges::copy(models.describe(), std::back_inserter(lines));
  return lines;
}

std::vector<std::string> Coverage::gaps() const {
  std::vector<std::string> gaps;
  const int64_t ordinary = outputs_.compared + outputs_.lost;
  if (out_of_memory_ >= kLeastLost && out_of_memory_ * kShare > ordinary) {
    gaps.push_back(fmt::format(
        "{} of {} ordinary cases ran out of memory. Free some, run fewer --threads, or keep to "
        "smaller cases with --where",
        out_of_memory_, ordinary));
  } else {
    gaps = {outputs_.gap("outputs"), gradients_.gap("gradients")};
    std::erase(gaps, "");
  }
  for (const auto& [dtype, count] : weak_) {
    if (count < kLeastLost || dtypes_.contains(dtype)) continue;
    gaps.push_back(fmt::format(
        "every case in {} was weak: a guess would have passed it too. Declare a tighter profile, "
        "or leave that dtype out with --dtype",
        dtype));
  }
  for (const auto& [setting, count] : weak_settings_) {
    if (count < kLeastLost || dtypes_.empty() || settings_.contains(setting)) continue;
    gaps.push_back(fmt::format(
        "every case with {} was weak: a guess would have passed it too. Declare a tighter profile, "
        "or leave such cases out with --where",
        setting));
  }
  return gaps;
}

}  // namespace attncheck::inline runner
