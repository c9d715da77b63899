// Runs kernels through the gate: replays the baseline, and looks for what was lost or has grown.
#include "cli/gate/gate_run.hpp"

#include <fmt/core.h>

#include <deque>

#include "cli/common/console.hpp"
#include "cli/gate/error_growth.hpp"
#include "cli/verify.hpp"
#include "fixtures/text.hpp"

namespace attncheck {
namespace {

constexpr size_t kRecordedCases = 48;  // enough for a median in each dtype, and a table to review
constexpr uint64_t kRecordedSeed = 0x67617465;  // so that they differ from the fresh cases
// Noise alone is unlikely to lift the least error of five runs above the greatest of three.
constexpr int kGrowthRuns = 5;
constexpr int kRecordedRuns = 3;
constexpr uint64_t kScheduleStep = 1000;  // a rerun's schedule is far from any that a user tries
constexpr int kKnownExamples = 3;         // for each reason
constexpr double kUnchanged = 0.05;  // a recorded error that moved by less stays, for a quiet diff
constexpr size_t kLinesShown = 8;    // of one alarm, so that the verdict stays on the screen

std::string shortlist(std::vector<std::string> lines) {
  if (const size_t count = lines.size(); count > kLinesShown) {
    lines.resize(kLinesShown);
    lines.push_back(fmt::format("and {} more", count - kLinesShown));
  }
  return join(lines, "\n");
}

std::string describe_versions(const Kernel& kernel, const std::string& attncheck) {
  std::string text = "attncheck " + attncheck + ", profile " + kernel.profile;
  for (const auto& [name, version] : kernel.versions) text += ", " + name + " " + version;
  return text;
}

class Gate {
 public:
  Gate(const Kernel& kernel, const Baseline& baseline, Plan plan, bool update)
      : kernel_(kernel),
        baseline_(baseline),
        plan_(std::move(plan)),
        update_(update),
        known_(baseline.known, kernel),
        found_(baseline.find(kernel)) {
    // A GPU's cases can be too large for the host.
    if (found_ && found_->kernel.device == kernel.device && found_->kernel.op == kernel.op) {
      old_ = *found_;
      comparable_ = found_->kernel.place() == kernel.place();
    }
    for (const PassedCase& passed : old_.passed) plan_.given.push_back(passed.given);
    plan_.given.insert(plan_.given.end(), old_.known.begin(), old_.known.end());
    if (update) add_candidates();
    results_.resize(plan_.given.size());
    spreads_.resize(plan_.given.size());
  }

  Task task(const std::function<void(Summary&)>& amend) {
    const auto on_end = [this, amend](Summary& summary) {
      conclude(summary);
      amend(summary);
    };
    return {
        kernel_, plan_, {.amend = [this](Result& result) { observe(result); }, .on_end = on_end}};
  }

  [[nodiscard]] GateOutcome outcome(const Summary& summary) const {
    return {.verdict = summary.verdict(), .record = record()};
  }

 private:
  void add_candidates() {
    Plan recorded = plan_;
    recorded.seed = kRecordedSeed;
    size_t passing = old_.passed.size();
    for (const GivenCase& drawn : draw_cases(kernel_, recorded, kRecordedCases)) {
      if (std::ranges::count(plan_.given, drawn) == 0 && passing++ < kRecordedCases)
        plan_.given.push_back(drawn);
    }
  }

  void observe(Result& result) {
    known_.amend(result);
    if (result.outcome == Outcome::known && examples_[result.reason]++ < kKnownExamples)
      known_cases_.push_back({&find_property(result.property), result.c});
    if (result.index >= std::ssize(results_)) return;
    results_[result.index] = result;
    if (result.outcome == Outcome::pass) widen(spreads_[result.index], result);
  }

  [[nodiscard]] bool passed(size_t i) const {
    const auto& result = results_[i];
    return result && result->outcome == Outcome::pass;
  }

  // Runs the given cases that passed once more, under another schedule.
  void rerun(int run, Summary& summary) {
    Plan plan{.shrink_seconds = 0, .execution = plan_.execution, .only_given = true};
    plan.execution.schedule += kScheduleStep * run;
    std::vector<size_t> places;
    for (size_t i = 0; i < results_.size(); ++i) {
      if (!passed(i)) continue;
      places.push_back(i);
      plan.given.push_back(plan_.given[i]);
    }
    verify(kernel_, plan,
           {.on_result =
                [&](const Result& result, double) {
                  if (result.outcome == Outcome::pass)
                    widen(spreads_[places[result.index]], result);
                },
            .on_failure =
                [&](const Failure& failure) {
                  summary.alarms.push_back(
                      {"flaky", "a case that passed failed when it was run again\n" +
                                    failure.result.findings[0].message + "\n" + failure.reproduce});
                },
            .amend = [&](Result& result) { KnownFailures(known_).amend(result); }});
  }

  [[nodiscard]] std::vector<std::string> find_losses(const Summary& summary) const {
    std::vector<std::string> lines;
    for (size_t i = 0; i < old_.passed.size(); ++i) {
      const auto& result = results_[i];
      std::string loss;
      if (!result) {
        // A run ends early after many failures, which then are the thing to report.
        if (summary.cases.failed == 0) loss = "did not run";
      } else if (result->outcome == Outcome::pass) {
        std::vector<std::string> gone;
        for (const auto& [tensor, rms] : old_.passed[i].rms) {
          if (!spreads_[i].contains(tensor)) gone.push_back(tensor);
        }
        if (!gone.empty()) loss = "no longer gives " + join(gone, ", ");
      } else if (result->outcome != Outcome::fail && result->outcome != Outcome::known) {
        loss = fmt::format("is now {} ({})", to_string(result->outcome),
                           result->reason.substr(0, result->reason.find('\n')));
      }
      if (!loss.empty()) lines.push_back(old_.passed[i].given.c.line() + " " + loss);
    }
    return lines;
  }

  void compare(Summary& summary) {
    auto growth = find_growth(old_, spreads_);
    // It counts only if the best of several runs is still worse than the baseline's worst.
    for (int run = 1; run < kGrowthRuns && !update_ && !growth.empty() && summary.alarms.empty();
         ++run) {
      rerun(run, summary);
      growth = find_growth(old_, spreads_);
    }
    auto& said = update_ ? summary.remarks : summary.alarms;
    if (const auto losses = find_losses(summary); !losses.empty())
      said.push_back({"lost coverage", shortlist(losses)});
    if (!growth.empty()) said.push_back({"error growth", shortlist(growth)});

    const std::string then = describe_versions(old_.kernel, old_.attncheck);
    const std::string now = describe_versions(kernel_, ATTNCHECK_VERSION);
    const auto compared =
        std::ranges::count_if(spreads_.begin(), spreads_.begin() + std::ssize(old_.passed),
                              [](const Spreads& s) { return !s.empty(); });
    summary.remarks.push_back(
        {"baseline",
         fmt::format("the errors of {} were compared with {}{}", counted(compared, "case"),
                     baseline_.path, then == now ? "" : "\nthen: " + then + "\nnow:  " + now)});
  }

  void conclude(Summary& summary) {
    for (int run = 1; run < kRecordedRuns && update_ && summary.verdict() == Verdict::passed; ++run)
      rerun(run, summary);
    if (comparable_) {
      compare(summary);
    } else if (!update_ && !baseline_.path.empty()) {
      summary.omissions.push_back(fmt::format(
          "{} has {}, so coverage and errors were not compared; --update records it here",
          baseline_.path,
          found_ ? fmt::format("this kernel only as {} on {}", found_->kernel.op->signature.name,
                               found_->kernel.place())
                 : "no record of this kernel"));
    }
    if (update_ && record().passed.empty())
      summary.omissions.emplace_back(
          "no case that was drawn for the baseline passed. Draw more with --cases, or others with "
          "--where");
    for (const Remark& remark : known_.remarks()) summary.remarks.push_back(remark);
    std::vector<std::string> fixed;
    for (size_t i = 0; i < old_.known.size(); ++i) {
      if (passed(old_.passed.size() + i))
        fixed.push_back(old_.known[i].c.line() + " was a known failure");
    }
    if (!fixed.empty()) summary.remarks.push_back({"now passes", shortlist(fixed)});
  }

  [[nodiscard]] Record record() const {
    Record record{.kernel = kernel_,
                  .attncheck = ATTNCHECK_VERSION,
                  .flags = join(kernel_.flags, " "),
                  .known = known_cases_};
    for (size_t i = 0; i < results_.size(); ++i) {
      if (!passed(i)) continue;
      const PerTensor before =
          comparable_ && i < old_.passed.size() ? old_.passed[i].rms : PerTensor();
      PassedCase& now = record.passed.emplace_back(PassedCase{.given = plan_.given[i]});
      now.given.c = results_[i].value_or(Result{}).c;
      for (const auto& [tensor, spread] : spreads_[i]) {
        if (spread.weak) continue;
        const bool unchanged =
            before.contains(tensor) &&
            std::abs(spread.ratio(spread.high, before.at(tensor)) - 1) < kUnchanged;
        now.rms[tensor] = unchanged ? before.at(tensor) : spread.high;
        double& noise = record.noise.try_emplace(tensor, 1).first->second;
        if (spread.elements >= kLeastElements)
          noise = std::max(noise, spread.ratio(spread.high, spread.low));
      }
    }
    return record;
  }

  const Kernel& kernel_;
  const Baseline& baseline_;
  Plan plan_;  // given: the record's passed cases, then its known ones, then new candidates
  bool update_;
  KnownFailures known_;
  const Record* found_;
  Record old_;
  bool comparable_ = false;
  std::vector<std::optional<Result>> results_;  // these two follow plan_.given
  std::vector<Spreads> spreads_;
  std::map<std::string, int> examples_;
  std::vector<GivenCase> known_cases_;
};

}  // namespace

std::vector<GateOutcome> gate_kernels(const std::vector<Kernel>& kernels, const Baseline& baseline,
                                      const Plan& plan, bool update, ResultsFolder& folder,
                                      const std::vector<std::function<void(Summary&)>>& amends) {
  std::deque<Gate> gates;
  std::vector<Task> all;
  all.reserve(kernels.size());
  for (size_t i = 0; i < kernels.size(); ++i) {
    all.push_back(gates.emplace_back(kernels[i], baseline, plan, update).task(amends[i]));
  }
  std::vector<GateOutcome> gated;
  for (const Summary& summary : verify_aloud(all, folder)) {
    gated.push_back(gates[gated.size()].outcome(summary));
  }
  return gated;
}

}  // namespace attncheck
