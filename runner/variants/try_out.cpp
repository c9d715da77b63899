// Finds the refusals that only a compiler or a compiled kernel makes.
#include "runner/variants/try_out.hpp"

#include <fmt/core.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "fixtures/parallel.hpp"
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
  variants = std::move(kept);
  if (auto note = configurations_left_out(replies); !note.empty()) notes.push_back(std::move(note));
  return notes;
}

}  // namespace attncheck::inline runner
