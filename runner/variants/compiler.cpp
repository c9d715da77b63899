// Makes dry calls.
#include "runner/variants/compiler.hpp"

#include <fmt/core.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "fixtures/inputs.hpp"
#include "fixtures/parallel.hpp"
#include "fixtures/phase.hpp"
#include "fixtures/text.hpp"
#include "harness/arena.hpp"
#include "properties/ordinary.hpp"
#include "properties/refusal.hpp"

namespace attncheck::inline runner {
namespace {

using nlohmann::json;

constexpr int kMostWorkers = 4;  // each takes a CUDA context, and dry calls are short
// A wrapper that reads its kernel's results back may crash or hang on what a dry call leaves there.
// After so many lost workers, nothing more is asked.
constexpr int kMostBroken = 4;
constexpr size_t kMostStumbles = 16;    // a real call of each may compile
constexpr double kLongestBuild = 1800;  // seconds

json said_in(const Reply& reply) {
  return reply.json.empty() ? json::object() : json::parse(reply.json);
}

}  // namespace

bool DryCall::runs_on(const Code& compiled) const {
  return ran() && std::ranges::includes(compiled, code);
}

std::string compiler_of(const Reply& reply) { return said_in(reply).value("compiler", ""); }

bool names_its_code(const std::string& compiler) {
  return compiler == "triton" || compiler == "flashinfer";
}

Compiler::Compiler(const Kernel& kernel, double timeout, int threads)
    : kernel_(kernel),
      timeout_(timeout),
      threads_(threads),
      workers_(std::min({kMostWorkers, kernel.max_workers, threads})),
      pool_(kernel.command, workers_) {}

Reply Compiler::call(Worker& worker, const Case& c, const std::vector<std::string>* build) {
  Phase::count_call();
  // No code depends on the values, and zeros are the quickest to make.
  const Case taken = as_taken(kernel_, c);
  const Arrays inputs = make_inputs(taken.with("inputs", "zeros"), 1);
  const Arena arena({.c = taken, .inputs = &inputs, .dry = true}, kernel_, 1);
  if (build == nullptr) return worker.call(arena.line(), arena.request(), arena.file(), timeout_);
  json request = json::parse(arena.request());
  request["build"] = {{"code", *build}, {"cores", threads_}};
  return worker.call(arena.line(), request.dump(), arena.file(), kLongestBuild);
}

DryCall Compiler::ask(const Case& c) {
  const std::string line = c.line();
  {
    const std::lock_guard lock(mutex_);
    if (answers_.contains(line)) return answers_.at(line);
    if (broken_ >= kMostBroken || memory_needed(c) * workers_ > memory_available()) return {};
  }
  const auto worker = pool_.lease();
  const Reply reply = call(*worker, c);
  const json said = said_in(reply);
  DryCall answer{.end = reply.raised           ? DryCall::End::refused
                        : reply.status == "ok" ? DryCall::End::ran
                                               : DryCall::End::unknown,
                 .code = said.value("code", Code{}),
                 .compiler = said.value("compiler", "")};
  for (const json& choice : said.value("configurations", json::object())) {
    answer.configs = std::max(answer.configs, choice.at("of").get<int64_t>());
  }
  spdlog::debug("dry call: {} {} needs {} {}", reply.status, line,
                join(std::vector(answer.code.begin(), answer.code.end()), ","),
                printable(reply.message));
  const std::lock_guard lock(mutex_);
  broken_ += !worker->usable();
  if (!answer.ran()) {
    const bool is_refusal = reply.raised && !is_fault(kernel_, c, *reply.raised);
    stumbles_.push_back({c, join(split(reply.message, "0123456789"), ""), is_refusal});
  }
  return answers_[line] = answer;
}

std::vector<DryCall> Compiler::ask(const std::vector<Case>& cases) {
  std::vector<DryCall> answers(cases.size());
  parallel_for(std::ssize(cases), workers_, [&](int64_t i) { answers[i] = ask(cases[i]); });
  return answers;
}

std::vector<Case> Compiler::stumbles(const Where& where) {
  const std::lock_guard lock(mutex_);
  std::ranges::sort(stumbles_, {}, [&](const Stumble& x) {
    return std::tuple(x.is_refusal, !is_ordinary(x.c), kernel_.op->work(x.c), x.c.line());
  });
  std::set<std::string> kinds;
  std::vector<Case> cases;
  for (const auto& [c, kind, is_refusal] : stumbles_) {
    if (!holds(where, c) || !kernel_.takes(c)) continue;
    if (cases.size() < kMostStumbles && kinds.insert(kind).second) cases.push_back(c);
  }
  return cases;
}

void Compiler::build(const std::vector<Case>& cases) {
  std::vector<std::string> names;
  std::vector<const Case*> needed;
  const std::vector<DryCall> answers = ask(cases);
  for (size_t i = 0; i < cases.size(); ++i) {
    const size_t before = names.size();
    std::ranges::copy_if(answers[i].code, std::back_inserter(names),
                         [&](const std::string& x) { return !contains(names, x); });
    if (names.size() > before) needed.push_back(&cases[i]);
  }
  if (names.empty()) return;
  const Phase phase("compiling", fmt::format("{} pieces of {} on {} cores", names.size(),
                                             kernel_.name, threads_));
  spdlog::debug("compiling {}", join(names, ","));
  // The worker that compiles must have met each piece itself.
  const auto worker = pool_.lease();
  for (const Case* c : needed) {
    if (worker->usable()) call(*worker, *c, c == needed.back() ? &names : nullptr);
  }
}

}  // namespace attncheck::inline runner
