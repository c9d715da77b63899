// Decides from alternate rounds whether a kernel costs more than its peer.
#include "cli/gate/cost_comparison.hpp"

#include <fmt/core.h>

#include <cmath>

#include "cli/gate/bench_command.hpp"
#include "cli/report/sweeps.hpp"
#include "fixtures/text.hpp"
#include "runner/results/formatting.hpp"
#include "runner/timing/measure.hpp"

namespace attncheck {
namespace {

constexpr double kRoundSeconds = 0.02;  // short, so that both sides of a ratio meet the same load
constexpr size_t kMostRounds = 30;      // more would narrow the interval only slowly
constexpr int kMostMeasurements = 3;    // the third decides between the first two
constexpr double kChance = 1.0 / 64;    // that the true median lies past one end of its interval
constexpr double kClockStep = 1e-6;     // seconds: CUDA's events resolve about half of this

constexpr std::array kPasses{std::pair{"forward", &Measurement::forward},
                             std::pair{"backward", &Measurement::backward}};

enum class Vote { within, beyond, unsure };

// A cost is beyond its allowance once two measurements say so. One that says so needs two others
// against it.
struct Votes {
  int within = 0;
  int beyond = 0;
  std::string text;  // of the last measurement that counted

  void add(Vote vote, const std::string& said) {
    if (result() != Vote::unsure) return;
    within += vote == Vote::within;
    beyond += vote == Vote::beyond;
    text = said;
  }
  [[nodiscard]] Vote result() const {
    return beyond >= 2 ? Vote::beyond : within > beyond ? Vote::within : Vote::unsure;
  }
};

struct Interval {
  double median;
  double low = 0;
  double high = HUGE_VAL;
};

// The sign test's interval, which assumes nothing of the noise: the median is below the kth least
// of n with the chance P(Binomial(n, 1/2) < k). Fewer than six ratios bound nothing.
Interval median_of(std::vector<double> ratios) {
  std::ranges::sort(ratios);
  const size_t n = ratios.size();
  Interval interval{.median = (ratios[n / 2] + ratios[(n - 1) / 2]) / 2};
  double term = std::ldexp(1.0, -int(n));
  double tail = term;
  for (size_t k = 0; tail <= kChance; ++k) {
    interval.low = ratios[k];
    interval.high = ratios[n - 1 - k];
    term *= double(n - k) / double(k + 1);
    tail += term;
  }
  return interval;
}

// The rounds of one pass, in one pair of workers.
struct Rounds {
  std::vector<double> ratios;
  double peer_seconds = 0;
  double own_peak = HUGE_VAL;  // the least: another process can only add to it
  double peer_peak = HUGE_VAL;

  void add(const Timing& own, const Timing& peer) {
    peer_seconds = peer.median();
    ratios.push_back(own.median() / peer_seconds);
    own_peak = std::min(own_peak, own.peak_bytes.value_or(HUGE_VAL));
    peer_peak = std::min(peer_peak, peer.peak_bytes.value_or(HUGE_VAL));
  }
  [[nodiscard]] Vote vote(double allowed) const {
    const auto [median, low, high] = median_of(ratios);
    const double limit = allowed + kClockStep / peer_seconds;
    return low > limit ? Vote::beyond : high <= limit ? Vote::within : Vote::unsure;
  }
};

std::string percent(double ratio) { return fmt::format("{:+.0f}%", 100 * (ratio - 1)); }

class Referee {
 public:
  explicit Referee(const Allowance& allowance) : allowance_(allowance) {}

  // False where another measurement would change nothing.
  bool measure(const Timer& timer) {
    // The kernel goes first, so that it is not the peer's memory that it lacks.
    costs_.own = timer(false);
    costs_.peer = timer(true);
    const Cell cell = costs_.own.cell;
    if (is_failure(costs_.own) || cell == Cell::weak || cell == Cell::too_large ||
        costs_.peer.cell != Cell::timed)
      return false;
    if (count_losses() == Vote::beyond) return false;
    if (cell != Cell::timed) return true;
    const auto passes = alternate(timer);
    if (!costs_.timed()) return !is_failure(costs_.own);
    count(passes);
    return std::ranges::any_of(votes_,
                               [](const auto& x) { return x.second.result() == Vote::unsure; });
  }

  CostComparison finish() && {
    for (const auto& [what, votes] : votes_) {
      if (votes.text.empty() && votes.result() == Vote::within) continue;
      if (votes.result() == Vote::beyond) {
        costs_.alarms.push_back({what.second, votes.text});
      } else {
        (votes.result() == Vote::within ? costs_.figures : costs_.doubts)
            .push_back(votes.text.empty() ? what.first + " was not timed in every round"
                                          : votes.text);
      }
    }
    std::ranges::reverse(costs_.figures);
    return std::move(costs_);
  }

 private:
  Vote count_losses() {
    const Measurement& own = costs_.own;
    const std::string loss = own.cell != Cell::timed ? "it is now " + why_untimed(own)
                             : costs_.peer.backward && !own.backward
                                 ? "it has lost its backward pass: " + own.backward_gap
                                 : "";
    Votes& votes = votes_[{"", "lost coverage"}];
    if (loss.empty()) {
      // It may have been another process that had taken the memory.
      votes = {.within = 1};
    } else {
      votes.within = 0;
      votes.add(Vote::beyond, loss);
    }
    return votes.result();
  }

  // In the order ABBA, so that a drift favours neither.
  std::map<std::string, Rounds> alternate(const Timer& timer) {
    std::map<std::string, Rounds> passes;
    std::array last{costs_.own, costs_.peer};
    for (size_t round = 1;; ++round) {
      bool open = false;
      for (const auto& [name, pass] : kPasses) {
        const auto& own = last[0].*pass;
        const auto& peer = last[1].*pass;
        if (!own || !peer) continue;
        passes[name].add(*own, *peer);
        open |= votes_[{name, "slowdown"}].result() == Vote::unsure &&
                passes[name].vote(allowance_.time) == Vote::unsure;
      }
      if (!open || round == kMostRounds) return passes;
      for (const size_t side : {round % 2, 1 - round % 2}) last[side] = timer(side == 1);
      add_round(costs_.own, last[0]);
      add_round(costs_.peer, last[1]);
    }
  }

  void count(const std::map<std::string, Rounds>& passes) {
    for (const auto& [name, pass] : kPasses) {
      const auto& own = costs_.own.*pass;
      const auto& peer = costs_.peer.*pass;
      if (!own || !peer) continue;
      const Rounds& rounds = passes.at(name);
      const auto [median, low, high] = median_of(rounds.ratios);
      votes_[{name, "slowdown"}].add(
          rounds.vote(allowance_.time),
          fmt::format("{} {} -> {}: {} ({} to {} in {} rounds; {} is allowed)", name,
                      format_seconds(peer->median()), format_seconds(own->median()),
                      percent(median), percent(low), percent(high), rounds.ratios.size(),
                      percent(allowance_.time)));
      if (allowance_.memory > 0) count_memory(name, rounds);
    }
  }

  void count_memory(const std::string& pass, const Rounds& rounds) {
    costs_.memory_unknown = std::isinf(rounds.own_peak + rounds.peer_peak);
    if (costs_.memory_unknown) return;
    const double limit =
        std::max(rounds.peer_peak * allowance_.memory, rounds.peer_peak + kMemoryNoise);
    votes_[{pass, "memory growth"}].add(
        rounds.own_peak > limit ? Vote::beyond : Vote::within,
        fmt::format("{} peak {} -> {}: {}", pass, format_bytes(rounds.peer_peak),
                    format_bytes(rounds.own_peak), percent(rounds.own_peak / rounds.peer_peak)));
  }

  Allowance allowance_;
  CostComparison costs_;
  std::map<std::pair<std::string, std::string>, Votes> votes_;  // by the pass, and the alarm's kind
};

}  // namespace

std::string CostComparison::gap() const {
  if (is_failure(own) || !alarms.empty()) return "";
  for (const Measurement* m : {&peer, &own}) {
    if (m->cell == Cell::timed) continue;
    return m->kernel + " was not timed: " + why_untimed(*m) + "\nTime a case that both can run";
  }
  if (doubts.empty()) return "";
  return "too noisy, or too near the limit, to decide: run it again on an idle machine, or allow "
         "more\n" +
         join(doubts, "\n");
}

CostComparison decide_costs(const std::function<Timer()>& start, const Allowance& allowance) {
  Referee referee(allowance);
  for (int i = 0; i < kMostMeasurements; ++i) {
    if (!referee.measure(start())) break;
  }
  return std::move(referee).finish();
}

CostComparison compare_costs(const Kernel& own, const Peer& peer, const Case& c,
                             const Allowance& allowance, const Execution& execution) {
  if (!peer.executable.empty()) {
    // The kernel goes through `bench` too. A worker that stays warm would have an advantage.
    const Timer timer = [&](bool of_peer) {
      Measurement m = measure_with(of_peer ? peer.executable : own_executable(), own, c, execution);
      if (of_peer) m.kernel = peer.kernel.name;
      return m;
    };
    return decide_costs([&]() -> const Timer& { return timer; }, allowance);
  }
  Workload workload(c, {.execution = execution, .seconds = kRoundSeconds, .cpu_time = true});
  // Where a process's memory happens to lie can make it slower for all of its life.
  const auto start = [&]() -> Timer {
    return [&, own_pool = std::make_shared<WorkerPool>(own.command, 1),
            peer_pool = std::make_shared<WorkerPool>(peer.kernel.command, 1)](bool of_peer) {
      return of_peer ? workload.measure(peer.kernel, *peer_pool) : workload.measure(own, *own_pool);
    };
  };
  return decide_costs(start, allowance);
}

std::string why_untimed(const Measurement& measurement) {
  const std::string& reason = measurement.reason;
  return cell_words(measurement.cell) + ": " + reason.substr(0, reason.find('\n'));
}

}  // namespace attncheck
