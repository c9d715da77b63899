// attncheck faults: how many seeded faults the suite catches.
#include <fmt/core.h>

#include "cli/commands.hpp"
#include "cli/common/console.hpp"
#include "cli/faults/catalogue.hpp"
#include "cli/faults/other_rules.hpp"
#include "fixtures/errors.hpp"
#include "fixtures/phase.hpp"
#include "fixtures/text.hpp"

namespace attncheck {
namespace {

// The first failure of an ordinary run, and the number of cases that the run took.
struct Hunt {
  std::optional<Failure> failure;
  int64_t cases;
};

Hunt hunt(const std::string& name, const Plan& plan) {
  const Phase phase("checking", name);
  const Summary summary = verify(
      seeded_kernel(name), plan,
      {.on_result = [&](const Result&, double progress) { phase.describe(name, progress); }});
  return {summary.failures.empty() ? std::nullopt : std::optional(summary.failures[0]),
          summary.cases.total()};
}

Failure replay_stored(const SeededFault& fault, const Execution& execution) {
  if (fault.shrunk_case.empty()) throw EnvironmentError(fault.name + " has no stored case");
  return {.result = replay({.kernel = seeded_kernel(fault.name), .execution = execution},
                           find_property(fault.property), parse_case(fault.shrunk_case))};
}

// A failure is due to the fault only if the same variant without it passes the same case.
bool control_passes(const SeededFault& fault, const Failure& failure, const Execution& execution) {
  return replay({.kernel = seeded_kernel(fault.control()), .execution = execution},
                find_property(failure.result.property), failure.result.c, failure.after)
             .outcome == Outcome::pass;
}

std::string describe_case(const Failure& failure) {
  std::string text = failure.result.c.line();
  for (const Case& earlier : failure.after) text += "  after  " + earlier.line();
  return text;
}

std::string symptom_of(const Result& result) {
  if (result.findings.empty()) return to_string(result.outcome);
  const Finding& first = result.findings.front();
  return to_string(first.symptom) + (first.tensor.empty() ? "" : " " + first.tensor);
}

// "caught", or why not.
std::string outcome_of(const SeededFault& fault, const std::optional<Failure>& failure,
                       const Execution& execution) {
  if (!failure || failure->result.outcome != Outcome::fail) return "MISSED";
  return control_passes(fault, *failure, execution) ? "caught" : "CONTROL";
}

std::string row(const std::string& outcome, const std::string& name, const std::string& property,
                const std::string& symptom) {
  return fmt::format("{:<8}{:<39} {:<13}{:<27} ", outcome, name, property, symptom);
}

template <class Cell>
std::string rule_columns(Cell cell) {
  std::string text;
  for (size_t rule = 0; rule < kOtherRules.size(); ++rule) text += fmt::format("{:<9}", cell(rule));
  return text;
}

bool replay_all(const std::vector<SeededFault>& faults, const Execution& execution) {
  size_t caught = 0;
  for (const SeededFault& fault : faults) {
    const Failure failure = replay_stored(fault, execution);
    const std::string outcome = outcome_of(fault, failure, execution);
    caught += outcome == "caught";
    print(row(outcome, fault.name, fault.property, symptom_of(failure.result)) +
          describe_case(failure) + "\n");
  }
  print(fmt::format("\n{} of {} faults fail their stored case, which their control passes\n",
                    caught, faults.size()));
  return caught == faults.size();
}

bool hunt_all(const std::vector<SeededFault>& faults, const Plan& plan) {
  print(row("", "fault", "property", "symptom") + "cases  " +
        rule_columns([](size_t rule) { return kOtherRules[rule]; }) + "shrunk case\n");
  std::map<std::string, OtherRules> rules_by_control;
  size_t caught = 0;
  size_t tried = 0;  // by the other rules
  std::array<int, kOtherRules.size()> flagged{};
  for (const SeededFault& fault : faults) {
    const auto [failure, cases] = hunt(fault.name, plan);
    const std::string outcome = outcome_of(fault, failure, plan.execution);
    caught += outcome == "caught";
    const auto rules =
        rules_by_control
            .try_emplace(fault.control(), seeded_kernel(fault.control()), plan.execution)
            .first;
    const bool applies = rules->second.applies();
    tried += applies;
    const RuleVerdicts flags = rules->second.flags(seeded_kernel(fault.name));
    for (size_t rule = 0; rule < flags.size(); ++rule) flagged[rule] += flags[rule];
    print(row(outcome, fault.name, failure ? failure->result.property : "-",
              failure ? symptom_of(failure->result) : "-") +
          fmt::format("{:>5}  ", cases) + rule_columns([&](size_t rule) {
            return !applies ? "" : flags[rule] ? "flags" : "-";
          }) +
          (failure ? describe_case(*failure) : fault.summary) + "\n");
  }
  print(fmt::format("\nattncheck caught {} of {} faults with seed {}\n", caught, faults.size(),
                    plan.seed));
  for (size_t rule = 0; rule < kOtherRules.size() && tried > 0; ++rule) {
    std::string text =
        fmt::format("flags {} of the {} in plain softmax attention", flagged[rule], tried);
    for (const auto& [control, rules] : rules_by_control) {
      if (rules.false_alarms()[rule]) text += "; not counting cases in which it flags " + control;
    }
    print(field(std::string(kOtherRules[rule]), text));
  }
  return caught == faults.size();
}

bool verify_controls(const std::vector<SeededFault>& faults, const Plan& plan) {
  std::set<std::string> controls;
  for (const SeededFault& fault : faults) controls.insert(fault.control());
  bool passed = true;
  for (const auto& control : controls) {
    const Kernel kernel = seeded_kernel(control);
    const Summary summary = verify(kernel, plan);
    for (const Failure& failure : summary.failures) print(format_failure(kernel, failure));
    const bool ok = summary.verdict() == Verdict::passed;
    print(fmt::format("{} {} the same run, of {} cases\n", control, ok ? "passes" : "DOES NOT PASS",
                      summary.cases.total()));
    passed &= ok;
  }
  return passed;
}

}  // namespace

int run_faults(FaultsArguments& arguments, const std::string& /*command_line*/) {
  const auto faults = select_faults(arguments.names);
  Plan plan = arguments.plan.plan(arguments.kernel.execution());
  plan.max_failures = 1;
  if (arguments.list) {
    for (const SeededFault& fault : faults) {
      print(fmt::format("{:<17}{:<39} {}\n", fault.category, fault.name, fault.summary));
    }
    return 0;
  }
  seeded_kernel(faults.at(0).name);  // so that an unbuilt plugin is the first thing said
  bool passed = arguments.replay ? replay_all(faults, plan.execution) : hunt_all(faults, plan);
  if (!arguments.replay && arguments.names.empty()) passed &= verify_controls(faults, plan);
  return static_cast<int>(passed ? Verdict::passed : Verdict::failed);
}

}  // namespace attncheck
