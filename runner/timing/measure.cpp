// One round of one kernel: a call on other values, a plain call that is judged, then timed calls
// whose last is judged too.
#include "runner/timing/measure.hpp"

#include <fmt/core.h>
#include <spdlog/spdlog.h>
#include <spdlog/stopwatch.h>

#include <nlohmann/json.hpp>
#include <set>

#include "fixtures/errors.hpp"
#include "fixtures/storage.hpp"
#include "fixtures/text.hpp"
#include "reference/states/pool.hpp"
#include "runner/results/formatting.hpp"
#include "runner/timing/compact_tensors.hpp"
#include "runner/timing/cost.hpp"
#include "runner/timing/sampled_reference.hpp"

namespace attncheck::inline runner {
namespace {

using nlohmann::json;

constexpr double kSlowestCopy = 1e8;       // bytes each second, to a worker's device and back
constexpr double kCallsOfSlowKernel = 16;  // the most that timing makes of one that takes seconds
constexpr double kTimesAsked = 8;          // two passes with their warm-ups take about half as long

// Ends a round, where nothing is wrong with the kernel's results.
struct Untimed {
  Cell cell;
  std::string reason;
};

// What an arena depends on.
std::string arena_key(const Trial& trial) {
  const Kernel& kernel = trial.kernel;
  return fmt::format("{} {} {} {} {}", trial.c.line(), kernel.layout, kernel.has_lse,
                     kernel.allocates, kernel.given_outputs.size());
}

void require_room(double bytes) {
  if (bytes <= memory_available()) return;
  throw Untimed{Cell::too_large,
                fmt::format("checking it takes over {}, and this machine has {}",
                            format_bytes(bytes), format_bytes(memory_available()))};
}

Outputs names_and_dtypes(const Trial& trial) {
  Outputs outputs{.lse_empty = trial.kernel.lse_empty};
  for (const Operand* x : trial.c.operands()) {
    if (x->is_input() || (x->role == Role::statistic && !trial.kernel.has_lse)) continue;
    outputs.values[x->name] = {};
    outputs.dtypes[x->name] = trial.c.dtype(*x);
  }
  return outputs;
}

// The input whose sign the main output depends on most. A quantised one is stored as bytes.
const Operand* negatable(const Case& c) {
  for (const Role role : {Role::value, Role::query, Role::key}) {
    for (const Operand* x : c.operands()) {
      if (x->role == role && stored_dtype(c, *x) != DType::uint8) return x;
    }
  }
  return nullptr;
}

Timing timing_of(const Trial& trial, const json& said, bool backward) {
  const json& pass = said.at(backward ? "backward" : "forward");
  Timing timing = cost_of(trial.c, backward, trial.kernel.has_lse);
  timing.seconds = pass.at("seconds").get<std::vector<double>>();
  if (pass.at("held").is_null()) return timing;
  // The outputs of a kernel that makes its own are among what it holds.
  const double given =
      trial.kernel.allocates ? input_bytes(trial.c, backward) : timing.tensor_bytes;
  timing.peak_bytes = std::max(given + pass.at("held").get<double>(), timing.tensor_bytes);
  return timing;
}

}  // namespace

class Workload::State {
 public:
  State(const Case& c, const MeasureOptions& options) : c_(c), options_(options) {}

  Measurement measure(const Kernel& kernel, WorkerPool& pool, bool with_copy) {
    const Case own = as_taken(kernel, c_);
    Measurement whole = round(kernel, pool, own, with_copy);
    if (whole.cell != Cell::out_of_memory || !own.has_backward()) return whole;
    Measurement forward = round(kernel, pool, own.with("grad", "none"), with_copy);
    if (forward.cell == Cell::timed) forward.backward_gap = "out of memory: " + whole.reason;
    return forward;
  }

 private:
  Measurement round(const Kernel& kernel, WorkerPool& pool, const Case& own, bool with_copy) {
    const Measurement blank{.kernel = kernel.name, .device = kernel.device, .c = c_};
    const auto untimed = [&](Cell cell, std::string reason) {
      Measurement m = blank;
      m.cell = cell;
      m.reason = std::move(reason);
      return m;
    };
    Trial trial(kernel, pool, own, options_.execution, &no_arrays_);
    const std::pair entry{&pool, own.has_backward()};
    try {
      prepare(trial);
      if (!passed_.contains(entry)) {
        call_on_other_values(trial, pool);
        call(trial, pool, nullptr, blank);
      }
      passed_.insert(entry);
      return call(
          trial, pool,
          {{"seconds", options_.seconds}, {"cpu_time", options_.cpu_time}, {"copy", with_copy}},
          blank);
    } catch (const Untimed& why) {
      return untimed(why.cell, why.reason);
    } catch (const std::bad_alloc&) {
      arena_.reset();
      return untimed(Cell::too_large, "this machine has too little memory to check the case");
    } catch (const Trial::Ended&) {
      const Result& result = trial.result;
      if (result.findings.empty()) {
        const bool refused = result.outcome == Outcome::unsupported;
        return untimed(refused ? Cell::unsupported : Cell::out_of_memory, result.reason);
      }
      const Finding& first = result.findings[0];
      const bool later = passed_.contains(entry);
      const bool whole = reference_->parts()[0].c.line() == c_.line();
      const bool stale = !later && whole && passes_alone(kernel, own, blank);
      const char* when = later   ? "it passed once, but not when repeated: "
                         : stale ? "it passes in a fresh process, but not after other calls: "
                                 : "";
      Measurement m =
          untimed(first.symptom == Symptom::crash ? Cell::crashed : Cell::failed,
                  when + (first.tensor.empty() ? "" : first.tensor + ": ") + first.message);
      // `repro` shrinks and explains, but it makes one call, and compares all of it.
      m.reproduce = whole && !later && !stale
                        ? reproducer(kernel, trial.execution, trial.c, "accuracy")
                        : command_for({"bench", kernel.name, "--case", trial.c.line()}, kernel,
                                      trial.execution);
      return m;
    }
  }

  // Whether the one call that `repro` makes would pass.
  bool passes_alone(const Kernel& kernel, const Case& own, const Measurement& blank) try {
    WorkerPool fresh(kernel.command, 1);
    Trial trial(kernel, fresh, own, options_.execution, &no_arrays_);
    prepare(trial);
    call(trial, fresh, nullptr, blank);
    return true;
  } catch (const Trial::Ended&) {
    return false;
  } catch (const Untimed&) {
    return false;
  } catch (const std::bad_alloc&) {
    return false;
  }

  // With one input negated, so that a result which is kept by shape or address is wrong from then
  // on. No reference is made for it, so it is not compared.
  void call_on_other_values(Trial& trial, WorkerPool& pool) {
    const Operand* operand = negatable(trial.c);
    if (operand == nullptr) return;
    const json request = json::parse(arena_->request());
    const json& tensors = request.at("tensors");
    const auto tensor = std::find_if(tensors.begin(), tensors.end(),
                                     [&](const json& x) { return x.at("name") == operand->name; });
    const Mapping memory(arena_->file(), request.at("bytes").get<int64_t>());
    const auto store = [&](const RowReader& rows) {
      place(trial.c, *operand, trial.kernel.layout)
          .store(rows, memory.data() + tensor->at("start").get<int64_t>(),
                 options_.execution.threads);
    };
    const RowReader rows = inputs_->rows(*operand);
    const std::string key = std::exchange(arena_key_, "");  // until it is known to be intact
    if (!std::exchange(is_blank_, true)) arena_->reset();
    store([&](const Index& at, std::span<double> row) {
      rows(at, row);
      for (double& x : row) x = std::isnan(x) ? x : -x;
    });
    const Reply reply = send(trial, pool, nullptr);
    store(rows);
    if (reply.status == "hang") throw Untimed{Cell::too_slow, reply.message};
    trial.require_ok(reply);
    arena_key_ = key;
  }

  void require_within_limit(double bytes, const char* what) const {
    if (options_.memory_limit == 0 || bytes <= options_.memory_limit) return;
    throw Untimed{Cell::out_of_memory,
                  fmt::format("{} {}, and the limit is {}", what, format_bytes(bytes),
                              format_bytes(options_.memory_limit))};
  }

  static double call_bytes(const Trial& trial) {
    return tensor_bytes(trial.c, true, trial.kernel.has_lse);
  }

  // Kernels that take the same bytes share an arena, and only one arena is kept.
  void prepare(Trial& trial) {
    Call call = trial.call();
    require_within_limit(call_bytes(trial), "its tensors take");
    if (arena_ && arena_key_ == arena_key(trial)) return;
    arena_.reset();
    // The inputs twice, and the outputs of a kernel that makes its own in fp32.
    const double inputs = input_bytes(trial.c, true);
    const double stored = input_bytes(c_, true) + inputs +
                          (call_bytes(trial) - inputs) * (trial.kernel.allocates ? 2 : 1);
    require_room(stored);
    const int threads = options_.execution.threads;
    if (!reference_) {
      reference_ = std::make_unique<SampledReference>(
          c_, choose_parts(c_, options_.check_all ? HUGE_VAL : options_.budget), threads);
    }
    require_room(stored + reference_->memory());
    const spdlog::stopwatch watch;
    if (!inputs_) inputs_ = std::make_unique<CompactInputs>(c_, reference_->parts(), threads);
    const double drawn = watch.elapsed().count();
    call.stored = [this](const Operand& x) { return inputs_->rows(x); };
    arena_kernel_ = trial.kernel;
    arena_ = std::make_unique<Arena>(call, arena_kernel_, threads);
    arena_key_ = arena_key(trial);
    is_blank_ = true;
    spdlog::debug("inputs took {:.2f} s, and laying them out {:.2f} s", drawn,
                  watch.elapsed().count() - drawn);
  }

  Reply send(const Trial& trial, WorkerPool& pool, const json& timing) {
    json request = json::parse(arena_->request());
    double seconds = options_.execution.timeout;
    if (!timing.is_null()) {
      request["timing"] = timing;
      seconds = kCallsOfSlowKernel * seconds + kTimesAsked * options_.seconds;
    }
    if (options_.memory_limit > 0) {
      request["workspace_limit"] = options_.memory_limit - call_bytes(trial);
    }
    if (!std::exchange(is_blank_, false)) arena_->reset();
    Reply reply = pool.lease()->call(trial.c.line(), request.dump(), arena_->file(),
                                     seconds + call_bytes(trial) / kSlowestCopy);
    if (!reply.output.empty()) {
      spdlog::debug("{} printed:\n{}", trial.kernel.name, printable(reply.output));
    }
    return reply;
  }

  // Makes one request, and judges what it left. Throws unless all is well.
  Measurement call(Trial& trial, WorkerPool& pool, const json& timing, Measurement m) {
    const spdlog::stopwatch watch;
    const std::string key = std::exchange(arena_key_, "");  // until it is known to be intact
    const Reply reply = send(trial, pool, timing);
    const double answered = watch.elapsed().count();
    if (reply.status == "hang") throw Untimed{Cell::too_slow, reply.message};
    trial.require_ok(reply);
    Outputs given = names_and_dtypes(trial);
    trial.adopt_dtypes(reply, given);
    const SampleVerdict sample = reference_->judge(trial, *arena_, given);
    const double judged = watch.elapsed().count();
    std::vector<Finding> findings;
    arena_->inspect(findings);
    if (findings.empty()) arena_key_ = key;
    for (Finding& finding : findings) trial.object(std::move(finding));
    spdlog::debug("{}: its {} took {:.2f} s, judging {:.2f} s, and inspecting {:.2f} s",
                  trial.kernel.name, timing.is_null() ? "plain call" : "timed calls", answered,
                  judged - answered, watch.elapsed().count() - judged);
    if (!trial.result.findings.empty()) throw Trial::Ended{};

    m.backward_gap = c_.has_backward() && !trial.kernel.has_backward
                         ? "it has no backward pass"
                         : trial.result.backward_refusal;
    for (const Operand* x : sample.weak) {
      const std::string reason = "the bound of " + x->name + " is too wide to show a mistake";
      if (x->role == Role::output) throw Untimed{Cell::weak, reason};
      if (x->is_backward()) m.backward_gap = "weak: " + reason;
    }
    if (timing.is_null()) return m;

    const json said = json::parse(reply.json).at("timing");
    m.forward = timing_of(trial, said, false);
    if (said.contains("backward") && m.backward_gap.empty()) {
      m.backward = timing_of(trial, said, true);
      m.zeroed = inputs_->zeroed();
    }
    require_within_limit(m.backward.value_or(*m.forward).peak_bytes.value_or(0), "its peak is");
    m.clock = said.at("clock");
    m.copy_bandwidth = said.at("copy_bandwidth");
    m.tokens = tokens_in(c_);
    m.compared = sample.compared;
    return m;
  }

  Case c_;
  MeasureOptions options_;
  std::unique_ptr<SampledReference> reference_;
  Arrays no_arrays_;  // keeps a trial from making its inputs in fp64
  std::unique_ptr<CompactInputs> inputs_;
  Kernel arena_kernel_;
  std::unique_ptr<Arena> arena_;
  std::string arena_key_;
  bool is_blank_ = false;
  std::set<std::pair<const WorkerPool*, bool>> passed_;  // with or without gradients
};

void require_timeable(const Case& c) {
  if (const Operand* observed = observed_operand(c)) {
    throw UsageError(
        fmt::format("a case with {} cannot be timed: finding what a kernel chose takes a call for "
                    "every few keys",
                    observed->needs[0]));
  }
  if (has_pool(c)) {
    throw UsageError(
        "a case with a pool cannot be timed: each repeat would start from other states");
  }
  if (tokens_in(c) == 0) throw UsageError(fmt::format("'{}' has no token to time", c.line()));
}

Workload::Workload(const Case& c, const MeasureOptions& options) {
  require_timeable(c);
  state_ = std::make_unique<State>(c, options);
}

Workload::~Workload() = default;

Measurement Workload::measure(const Kernel& kernel, WorkerPool& pool, bool with_copy_bandwidth) {
  return state_->measure(kernel, pool, with_copy_bandwidth);
}

}  // namespace attncheck::inline runner
