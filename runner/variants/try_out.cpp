// Finds the refusals that only a compiler or a compiled kernel makes.
#include "runner/variants/try_out.hpp"

#include <fmt/core.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <set>

#include "fixtures/parallel.hpp"
#include "fixtures/phase.hpp"
#include "fixtures/text.hpp"
#include "properties/refusal.hpp"

namespace attncheck::inline runner {
namespace {

using nlohmann::json;

// Empty if every configuration of every autotuned kernel ran.
std::string configurations_left_out(const std::vector<Reply>& replies) {
  std::map<std::string, std::pair<std::set<std::string>, size_t>> kernels;  // those that ran, of
  for (const Reply& reply : replies) {
    if (reply.status != "ok") continue;
    const json choices = json::parse(reply.json).value("configurations", json::object());
    for (const auto& [name, choice] : choices.items()) {
      auto& [ran, of] = kernels[name];
      ran.insert(choice.at("text").get<std::string>());
      of = std::max({of, ran.size(), choice.at("of").get<size_t>()});
    }
  }
  size_t checked = 0;
  size_t all = 0;
  for (const auto& [name, counts] : kernels) {
    checked += counts.first.size();
    all += counts.second;
  }
  if (all == 0) return "";
  const std::string count =
      fmt::format("{} of the {} configurations of its autotuners were drawn", checked, all);
  spdlog::info("{}", count);
  return checked == all ? "" : "some configurations: " + count;
}

}  // namespace

std::vector<std::string> try_out(const Kernel& kernel, const Execution& execution,
                                 std::vector<Variant>& variants) {
  const Phase phase("trying variants", kernel.name);
  const int workers = std::min(kernel.max_workers, execution.threads);
  WorkerPool pool(kernel.command, workers);
  std::vector<Reply> replies(variants.size());
  parallel_for(std::ssize(variants), workers, [&](int64_t i) {
    Trial trial(kernel, pool, variants[i].c, {.timeout = execution.timeout});
    const Call call{.c = trial.c, .inputs = &trial.inputs()};
    replies[i] = trial.send(*pool.lease(), call, Arena(call, kernel, 1));
    spdlog::debug("variant: {} {} {}", replies[i].status, trial.c.line(),
                  printable(replies[i].message));
  });

  std::vector<std::string> notes;
  std::vector<Variant> kept;
  for (size_t i = 0; i < variants.size(); ++i) {
    const Case& c = variants[i].c;
    const auto& raised = replies[i].raised;
    // Only the run can tell whether a check that fails is about the arguments or the values.
    const bool refused =
        raised && (raised->stated || raised->tile_limit) && !is_fault(kernel, c, *raised);
    const bool runs_forward = replies[i].status == "ok";
    if (!refused || runs_forward) kept.push_back(variants[i]);
    if (!refused) continue;
    if (runs_forward) kept.back().c = c.with("grad", "none");
    const auto lines = split(raised->message, "\n");
    notes.push_back(fmt::format("{} '{}', which it refused: {}",
                                runs_forward ? "the gradients of cases like" : "cases like",
                                c.line(), lines.empty() ? "" : lines.back()));
  }
  if (kept.empty()) return {};
  if (!kernel.declares_limits && std::ranges::any_of(replies, [](const Reply& x) {
        return x.raised && x.raised->tile_limit;
      })) {
    notes.emplace_back(
        "  beside a domain, Triton's limits need refusals=\"power of 2|out of resource\"");
  }
  variants = std::move(kept);
  if (auto note = configurations_left_out(replies); !note.empty()) notes.push_back(std::move(note));
  return notes;
}

}  // namespace attncheck::inline runner
