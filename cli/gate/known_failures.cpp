// Matches results with the failures on record.
#include "cli/gate/known_failures.hpp"

#include <fmt/core.h>

#include <filesystem>

#include "cli/common/console.hpp"
#include "fixtures/errors.hpp"
#include "fixtures/text.hpp"

namespace attncheck {

bool same_name(const std::string& a, const std::string& b) {
  return std::filesystem::path(a).lexically_normal() == std::filesystem::path(b).lexically_normal();
}

KnownFailures::KnownFailures(const std::vector<KnownFailure>& all, const Kernel& kernel) {
  const Signature& signature = kernel.op->signature;
  for (const KnownFailure& known : all) {
    if (!known.kernel.empty() && !same_name(known.kernel, kernel.name)) continue;
    if (!contains({"", kernel.device, kernel.device_name}, known.device)) continue;
    try {
      for (const auto& name : known.tensors) find_named(signature.operands, "tensor", name);
      entries_.push_back({.known = known, .where = parse_where(signature, known.where)});
    } catch (const UsageError& error) {
      throw UsageError(known.place + ": " + error.what());
    }
  }
}

void KnownFailures::amend(Result& result) {
  std::set<const Finding*> excused;
  std::string reason;
  for (Entry& entry : entries_) {
    if (!holds(entry.where, result.c)) continue;
    entry.passed += result.outcome == Outcome::pass && !result.weak;
    bool matched = false;
    for (const Finding& finding : result.findings) {
      const KnownFailure& known = entry.known;
      if (std::ranges::count(known.symptoms, finding.symptom) == 0) continue;
      if (!known.tensors.empty() && !contains(known.tensors, finding.tensor)) continue;
      excused.insert(&finding);
      matched = true;
    }
    entry.failed += matched;
    if (matched && reason.empty()) reason = entry.known.reason;
  }
  if (result.outcome != Outcome::fail || excused.size() < result.findings.size()) return;
  result.outcome = Outcome::known;
  result.reason = reason;
}

std::vector<Remark> KnownFailures::remarks() const {
  std::vector<Remark> remarks;
  for (const auto& [known, where, failed, passed] : entries_) {
    const std::string entry = fmt::format("{} ({}): {}\n", known.where, known.place, known.reason);
    if (failed > 0) {
      remarks.push_back({"known", entry + fmt::format("still fails in {}; {} passed",
                                                      counted(failed, "case"), passed)});
    } else if (passed > 0) {
      remarks.push_back({"now passes", entry + counted(passed, "case") +
                                           " passed and none failed so: remove it if it is fixed"});
    } else {
      remarks.push_back({"known", entry + "no case of this run put it to the test"});
    }
  }
  return remarks;
}

}  // namespace attncheck
