// Runs a kernel on one case, and keeps what was found.
#include "properties/trial.hpp"

#include <fmt/core.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <deque>
#include <nlohmann/json.hpp>

#include "fixtures/errors.hpp"
#include "fixtures/text.hpp"
#include "properties/cache.hpp"
#include "properties/call_times.hpp"
#include "properties/judge/dropout_mask.hpp"
#include "properties/judge/reference_device.hpp"
#include "properties/ordinary.hpp"
#include "properties/refusal.hpp"

namespace attncheck::inline properties {
namespace {

// Far slower than any working kernel, in the units of Operator::work for each second.
constexpr double kSlowestHost = 1e6;
constexpr double kSlowestGpu = 2e9;

// Keeps the worse of each figure.
void merge(std::vector<TensorError>& kept, const TensorError& error) {
  const auto same = std::ranges::find(kept, error.name, &TensorError::name);
  if (same == kept.end()) return kept.push_back(error);
  same->not_finite = std::max(same->not_finite, error.not_finite);
  for (const auto figure : {&TensorError::share, &TensorError::systematic_share,
                            &TensorError::max_abs, &TensorError::max_rel, &TensorError::max_ulps,
                            &TensorError::rms, &TensorError::atol, &TensorError::bound_atol}) {
    (*same).*figure = std::max((*same).*figure, error.*figure);
  }
}

// As in "fwd[BLOCK=64 num_warps=4]". Empty for a kernel without an autotuner.
std::string configurations_in(const Reply& reply) {
  if (reply.json.find("\"configurations\"") == std::string::npos) return "";
  const auto choices = nlohmann::json::parse(reply.json).value("configurations", nlohmann::json());
  std::vector<std::string> words;
  for (const auto& [name, choice] : choices.items()) {
    words.push_back(fmt::format("{}[{}]", name, choice.at("text").get<std::string>()));
  }
  return join(words, ", ");
}

}  // namespace

Trial::Trial(const Kernel& kernel, WorkerPool& pool, const Case& c, const Execution& execution,
             const Arrays* given)
    : kernel(kernel),
      pool(pool),
      c(c.signature == &kernel.op->signature ? as_taken(kernel, c) : c),
      execution(execution),
      result{.kernel = kernel.name,
             .device = kernel.device,
             .c = kernel.has_backward ? c : c.with("grad", "none")},
      given_(given),
      cache_(execution.cache && given == nullptr ? execution.cache : std::make_shared<Cache>()) {
  // One operator's reference can often read another's case, and would pass the wrong kernel.
  if (c.signature != &kernel.op->signature) {
    throw UsageError(fmt::format("{} computes {}, not {}", kernel.name, kernel.op->signature.name,
                                 c.signature->name));
  }
}

const Arrays& Trial::inputs() {
  if (observed_) return *observed_;
  if (given_ != nullptr) return *given_;
  if (!drawn_) drawn_ = cache_->inputs(c, execution.threads);
  return *drawn_;
}

const Expectations& Trial::expected() {
  if (expected_) return *expected_;
  if (const Operand* observed = observed_operand(c)) {
    Array mask = observe(c);
    if (auto finding =
            judge_mask(observed->name, c.axes(*observed), mask, c.real(observed->needs[0]))) {
      object(std::move(*finding));
    }
    Arrays all = inputs();
    all[observed->name] = std::move(mask);
    observed_ = std::move(all);
  }
  expected_ = cache_->expected(kernel, c, inputs(), execution.threads);
  return *expected_;
}

RunKernel Trial::runner() {
  return [this](const Case& other, const Arrays& inputs) {
    Call changed = call();
    changed.c = other;
    changed.inputs = &inputs;
    return run(changed).values;
  };
}

Array Trial::observe(const Case& other) {
  const auto earlier = history;
  Array observed = kernel.op->observe(other, inputs(), runner());
  history = earlier;
  return observed;
}

Call Trial::call() {
  for (const auto& clause : kernel.lacks) {
    if (clause.holds(c)) continue;
    end(Outcome::unsupported,
        "it does not take " + (clause.relation == "=" ? clause.key : clause.values[0]));
  }
  if (!kernel.guards_domain) {
    for (const auto& clause : kernel.domain) {
      if (!clause.holds(c)) end(Outcome::unsupported, "outside its declared " + clause.text());
    }
  }
  return {.c = c, .inputs = &inputs(), .schedule = execution.schedule + c.integer("seed")};
}

void Trial::end(Outcome outcome, std::string reason) {
  if (result.findings.empty()) {
    result.outcome = outcome;
    result.reason = std::move(reason);
  }
  throw Ended{};
}

void Trial::object(Finding finding) {
  result.outcome = Outcome::fail;
  auto& findings = result.findings;
  const auto repeats = [&](const Finding& known) {
    return known.symptom == finding.symptom && known.tensor == finding.tensor;
  };
  if (std::ranges::any_of(findings, repeats)) return;
  if (const std::string ran = "it ran as " + configurations_; !configurations_.empty()) {
    // The last line of an error is its cause.
    if (finding.symptom == Symptom::error) {
      finding.message.insert(0, ran + "\n");
    } else {
      finding.where += (finding.where.empty() ? "" : "; ") + ran;
    }
  }
  // Among wrong values, the earliest tensor is the cause of the later ones.
  const auto rank = [](const Finding& f) {
    return f.symptom >= Symptom::unwritten && f.symptom <= Symptom::out_of_bound
               ? Symptom::unwritten
               : f.symptom;
  };
  findings.insert(std::ranges::upper_bound(findings, rank(finding), {}, rank), std::move(finding));
}

double Trial::time_limit(const Case& called) const {
  const double slowest = kernel.device == "host" ? kSlowestHost : kSlowestGpu;
  return execution.timeout + kernel.op->work(called.without("sample")) / slowest;
}

Reply Trial::send(Worker& worker, const Call& call, const Arena& arena, double patience) {
  Reply reply =
      worker.call(arena.line(), arena.request(), arena.file(), patience * time_limit(call.c));
  if (auto ran = configurations_in(reply); !ran.empty() && (configurations_.empty() || call.c == c))
    configurations_ = std::move(ran);
  if (!reply.output.empty()) spdlog::debug("{} printed:\n{}", kernel.name, printable(reply.output));
  if (reply.status == "environment") {
    throw EnvironmentError(fmt::format("{} could not be checked on this machine, at '{}':\n{}",
                                       kernel.name, call.c.line(), reply.message));
  }
  if (reply.status == "internal") {
    throw EnvironmentError(fmt::format("a fault of attncheck, not of {}, at '{}':\n{}", kernel.name,
                                       call.c.line(), reply.message));
  }
  if (execution.times && reply.status == "ok") {
    execution.times->record(call.c, reply.seconds);
  }
  return reply;
}

void Trial::end_with_fault(const Reply& reply, const std::string& cause) {
  const Symptom symptom = reply.status == "hang"                               ? Symptom::hang
                          : reply.status == "crash" || reply.status == "fault" ? Symptom::crash
                                                                               : Symptom::error;
  Finding finding{.symptom = symptom, .message = reply.message, .where = cause};
  if (reply.status == "ok" && reply.raised) {
    const Raised& raised = *reply.raised;
    finding.message =
        "in the backward pass:\n" + (raised.traceback.empty() ? raised.message : raised.traceback);
  } else if (!reply.json.empty()) {
    finding.message = nlohmann::json::parse(reply.json).value("traceback", reply.message);
  }
  object(std::move(finding));
  throw Ended{};
}

void Trial::require_ok(const Reply& reply, const Case& called) {
  if (reply.raised && is_fault(kernel, called, *reply.raised)) end_with_fault(reply);
  if (reply.status == "ok") return;
  if (reply.raised) end(Outcome::unsupported, reply.message);
  if (reply.status == "out_of_memory") end(Outcome::out_of_memory, reply.message);
  end_with_fault(reply);
}

// One call that must run. A refusal or a hang is believed only after further calls.
Reply Trial::ask(Worker& worker, const Call& call, const Arena& arena) {
  Reply reply = send(worker, call, arena);
  if (reply.status == "hang") {
    WorkerPool fresh(kernel.command, 1);
    const Execution timed{.timeout = execution.timeout, .times = std::make_shared<CallTimes>()};
    if (largest_in_time(kernel, fresh, call.c, timed, time_limit(call.c)).too_slow) {
      end(Outcome::unsupported,
          "too slow, as its smaller cases show; a longer --timeout gives it time: " +
              reply.message);
    }
  }
  if (reply.raised && !is_fault(kernel, call.c, *reply.raised)) {
    const std::string cause = hidden_cause(*this, worker, call, *reply.raised);
    if (!cause.empty()) end_with_fault(reply, cause);
  }
  require_ok(reply, call.c);
  auto& smallest = worker.smallest_taken;
  if (kernel.is_function && (!smallest || kernel.op->work(call.c) < kernel.op->work(*smallest)) &&
      given_ == nullptr && call.inputs == &inputs() && is_ordinary(call.c)) {
    smallest = call.c.with("grad", "none");
  }
  return reply;
}

// A kernel that makes its own outputs picks their dtypes too, but must not buy a wider bound.
void Trial::adopt_dtypes(const Reply& reply, Outputs& outputs) {
  const auto said = nlohmann::json::parse(reply.json);
  if (said.contains("stray_write")) {
    object({.symptom = Symptom::stray_write,
            .tensor = "workspace",
            .message = said.at("stray_write")});
  }
  if (reply.raised) {
    result.backward_refusal = reply.raised->message;
    result.backward_raised =
        !reply.raised->stated && !(reply.raised->absent && kernel.may_lack_backward);
    std::erase_if(outputs.values, [&](const auto& x) { return c.operand(x.first).is_backward(); });
  }
  for (const auto& [name, text] : said.value("dtypes", std::map<std::string, std::string>())) {
    const DType dtype = parse_dtype(text);
    const auto given = [&](const Operand* x) { return c.dtype(*x) == dtype; };
    if (dtype == DType::fp32 || std::ranges::any_of(c.operands(), given)) {
      outputs.dtypes[name] = dtype;
    } else {
      object({.symptom = Symptom::error,
              .tensor = name,
              .message = fmt::format("it is {}, which none of the inputs is", text)});
    }
  }
}

std::vector<Outputs> Trial::run(const std::vector<Call>& calls) {
  return run(calls, [&] { return pool.lease(); });
}

std::vector<Outputs> Trial::run_in(Worker& worker, const std::vector<Call>& calls) {
  return run(calls, [&] { return std::shared_ptr<Worker>(&worker, [](Worker*) {}); });
}

std::vector<Outputs> Trial::run(const std::vector<Call>& calls,
                                const std::function<std::shared_ptr<Worker>()>& lease) {
  std::deque<Arena> arenas;
  for (const Call& call : calls) arenas.emplace_back(call, kernel, execution.threads);
  std::vector<Reply> replies;
  {
    const auto worker = lease();
    history = worker->history();
    for (size_t i = 0; i < calls.size(); ++i) replies.push_back(ask(*worker, calls[i], arenas[i]));
  }
  std::vector<Outputs> all;
  for (size_t i = 0; i < calls.size(); ++i) {
    std::vector<Finding> findings;
    adopt_dtypes(replies[i], all.emplace_back(arenas[i].collect(findings)));
    for (auto& finding : findings) object(std::move(finding));
  }
  return all;
}

Judgement Trial::compare(const Outputs& outputs) {
  expected();
  return judge_confirmed(c, inputs(), outputs, expected_, numerics_for(c, kernel.profile),
                         execution.threads);
}

bool Trial::judge(const Outputs& outputs) {
  Judgement judgement = compare(outputs);
  result.weak |= judgement.weak;
  for (const auto& error : judgement.tensors) merge(result.tensors, error);
  for (const auto& finding : judgement.findings) object(finding);
  return judgement.findings.empty();
}

Difference difference(const Array& a, const Array& b) {
  Difference found;
  if (a.size() == 0 ||
      std::memcmp(a.values.data(), b.values.data(), a.size() * sizeof(double)) == 0)
    return found;
  for (int64_t i = 0; i < a.size(); ++i) {
    const bool same =
        std::bit_cast<uint64_t>(a.values[i]) == std::bit_cast<uint64_t>(b.values[i]) ||
        (std::isnan(a.values[i]) && std::isnan(b.values[i]));
    if (!same && found.count++ == 0) found.first = i;
  }
  return found;
}

}  // namespace attncheck::inline properties
