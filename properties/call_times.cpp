// Estimates the time of a call from smaller ones.
#include "properties/call_times.hpp"

#include <algorithm>
#include <cmath>

#include "properties/generate/variants.hpp"

namespace attncheck::inline properties {
namespace {

// A case loses its second sequence or head before a length falls below this.
constexpr int64_t kShortLength = 64;

int64_t largest(const Case& c, Axis axis) {
  int64_t most = 1;
  for (const auto& dimension : c.signature->dimensions) {
    if (dimension.axis == axis) most = std::max(most, c.integer(dimension.name));
  }
  return most;
}

// Halves the sizes along an axis. Each keeps its remainder by `step`, so that a tail stays a tail.
Case halved(const Case& c, Axis axis, int64_t step) {
  Case half = c;
  for (const auto& dimension : c.signature->dimensions) {
    const int64_t size = c.integer(dimension.name);
    if (dimension.axis != axis) continue;
    const bool stays = size < 2 * step || (axis == Axis::token && 2 * size < largest(c, axis));
    half = half.with(dimension.name, stays ? size : size / (2 * step) * step + size % step);
  }
  return simplified(half);
}

std::optional<Case> half_of(const Kernel& kernel, const Case& c, const Where& where) {
  std::array axes{Axis::batch, Axis::head, Axis::token};
  std::ranges::stable_sort(axes, std::greater(), [&](Axis axis) {
    return largest(c, axis) * (axis == Axis::token ? 1 : kShortLength);
  });
  for (const Axis axis : axes) {
    for (const int64_t step :
         axis == Axis::token ? std::vector{256, 128, 64, 32, 16} : std::vector{1}) {
      Case half = halved(c, axis, step);
      const bool in_domain = kernel.takes(half) || !kernel.takes(c);
      if (largest(half, axis) < largest(c, axis) && inconsistency(half).empty() && in_domain &&
          holds(where, half) && is_cheap(kernel, half)) {
        return half;
      }
    }
  }
  return std::nullopt;
}

// A call whose time is recorded, and whose tensors nobody looks at.
Outcome time_call(const Kernel& kernel, WorkerPool& pool, const Case& c,
                  const Execution& execution) {
  Trial trial(kernel, pool, c, execution);
  try {
    const Call call = trial.call();
    trial.require_ok(trial.send(*pool.lease(), call, Arena(call, kernel, execution.threads)));
  } catch (const Trial::Ended&) {
    return trial.result.outcome;
  } catch (const std::bad_alloc&) {
    return Outcome::out_of_memory;
  }
  return Outcome::pass;
}

}  // namespace

CallTimes::Size CallTimes::size_of(const Case& c) {
  // Rounded to a few digits, so that a long run keeps a short list.
  const auto rounded = [](double x) { return std::exp2(std::round(2 * std::log2(x + 1)) / 2); };
  return {.work = rounded(operator_of(c).work(c.without("sample"))),
          .length = rounded(double(largest(c, Axis::token))),
          .rows = rounded(double(largest(c, Axis::batch) * largest(c, Axis::head))),
          .backward = c.has_backward()};
}

void CallTimes::record(const Case& c, double seconds) {
  const Size size = size_of(c);
  const std::lock_guard lock(mutex_);
  double& quickest = quickest_.try_emplace(size, seconds).first->second;
  quickest = std::min(quickest, seconds);
}

double CallTimes::estimate(const Case& c) const {
  const Size size = size_of(c);
  double least = INFINITY;
  const std::lock_guard lock(mutex_);
  for (const auto& [seen, seconds] : quickest_) {
    if (size.backward && !seen.backward) continue;
    const double longer = std::max(1.0, size.length / seen.length);
    const double wider = std::max(1.0, size.rows / seen.rows);
    least = std::min(least, seconds * std::max(size.work / seen.work, longer * longer * wider));
  }
  return least;
}

Shortened largest_in_time(const Kernel& kernel, WorkerPool& pool, const Case& c,
                          const Execution& execution, double seconds) {
  const auto fits = [&](const Case& x) { return execution.times->estimate(x) <= seconds; };
  std::vector<Case> halves{c};  // ever smaller
  while (!fits(halves.back())) {
    auto half = half_of(kernel, halves.back(), execution.where);
    if (!half) break;
    halves.push_back(std::move(*half));
  }
  for (size_t at = halves.size() - 1; at > 0;) {
    // A first call may also load or tune something, so a second one decides against going on.
    for (int calls = 0; calls < 2 && !fits(halves[at - 1]); ++calls) {
      const Outcome outcome = time_call(kernel, pool, halves[at], execution);
      if (outcome != Outcome::pass) return {outcome == Outcome::fail ? halves[at] : c};
    }
    if (!fits(halves[at - 1])) return {halves[at], true};
    at = std::ranges::find_if(halves, fits) - halves.begin();
  }
  return {c};
}

}  // namespace attncheck::inline properties
