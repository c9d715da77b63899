// graph: a call is captured with other values and lengths, as a server captures it on dummy
// requests. The case's own are then written in their place, and the replay is judged as any call.
#include <algorithm>
#include <deque>

#include "fixtures/errors.hpp"
#include "fixtures/sequences.hpp"
#include "fixtures/storage.hpp"
#include "fixtures/text.hpp"
#include "properties/generate/variants.hpp"
#include "properties/property.hpp"

namespace attncheck::inline properties {
namespace {

// A case takes up to eight calls, so each gets this part of the usual work.
constexpr double kBudgetShare = 1.0 / 8;

// Mostly a batch of drawn lengths, which include the 0 of a server's padding rows.
Case draw_case(Draw& draw) {
  draw.budget *= kBudgetShare;
  Case c = draw.any_case().with("inputs", "normal");
  // A graph keeps its seed, and a framework's backward pass is no part of the function's call.
  for (const Operand& x : draw.signature.operands) {
    if (x.role == Role::observed) c = c.without(x.needs[0]);
  }
  if (draw.kernel.allocates) c = c.with("grad", "none");
  if (!contains(draw.kernel.options, "varlen") || draw.one_in(4)) return c;
  c = c.with(draw.signature.dimensions[0].name, draw.between(2, 6));
  for (const auto& [dimension, suffix] : draw.signature.ragged) {
    c = c.with(dimension, draw.spread(1, 160));
    c = c.with("lengths" + suffix, draw.pick({"drawn", "drawn", "nonempty"}));
  }
  return c.with("varlen", draw.pick({"padded", "padded", "packed"}));
}

// Whether the kernel takes that call, on tensors that lie where the case's do.
bool can_stand_in(const Trial& trial, const Case& other) {
  const auto has_its_shape = [&](const Operand* x) {
    return stored_shape(other, *x) == stored_shape(trial.c, *x);
  };
  return inconsistency(other).empty() && trial.kernel.takes(other) &&
         holds(trial.execution.where, other) && is_cheap(trial.kernel, other) &&
         std::ranges::all_of(trial.c.operands(), has_its_shape);
}

// The calls to capture: with every sequence of one token, and with every one full. Packed sequences
// only change places, since their total is a shape and the longest is an argument of the call.
std::vector<Case> captured_calls(const Trial& trial) {
  const Case& c = trial.c;
  // A Python function's optional buffers follow the seed's last bit, so that one stays.
  const Case reseeded = c.with("seed", c.integer("seed") ^ 2);
  const Case plain = can_stand_in(trial, reseeded) ? reseeded : c;
  if (!c.meets({"varlen"}) || c.integer(c.signature->dimensions[0].name) == 0) return {plain};
  const auto with_each = [&](Case other, const auto& change) {
    for (const auto& [dimension, suffix] : c.signature->ragged) {
      auto lengths = sequence_lengths(c, dimension);
      change(lengths, c.integer(dimension));
      if (c.text("lengths" + suffix) != "same") other = with_lengths(other, dimension, lengths);
    }
    return other;
  };
  const auto rotate = [](auto& x, int64_t) { std::ranges::rotate(x, x.begin() + 1); };
  std::vector<Case> calls;
  if (c.text("varlen") != "packed") {
    // Where a kernel takes no lengths of queries, those stay full.
    Case shortest = reseeded;
    for (const auto& [dimension, suffix] : c.signature->ragged) {
      shortest = shortest.with("lengths" + suffix, "1");
      if (!trial.kernel.takes(shortest))
        shortest = shortest.with("lengths" + suffix, c.text("lengths" + suffix));
    }
    calls = {shortest,
             with_each(reseeded, [](auto& x, int64_t most) { std::ranges::fill(x, most); })};
  }
  std::erase_if(calls, [&](const Case& x) { return !can_stand_in(trial, x); });
  if (!calls.empty()) return calls;
  const Case rotated = with_each(reseeded, rotate);
  return {can_stand_in(trial, rotated) ? rotated : c};
}

Call in_kept_storage(Trial& trial, const char* graph) {
  Call call = trial.call();
  call.c = call.c.with("storage", "same");
  call.graph = graph;
  return call;
}

// Why the trial's call cannot be captured; empty if the worker now holds its graph. A kernel has
// promised nothing of graphs, so no trouble here is its fault, not even a crash.
std::string capture(Trial& trial, Worker& worker) try {
  const Call call = in_kept_storage(trial, "capture");
  const Reply reply = trial.send(worker, call, Arena(call, trial.kernel, trial.execution.threads));
  if (reply.status != "ok") return reply.message.empty() ? reply.status : reply.message;
  // Work on the host or on an unrelated stream has run already, and is missing from the graph.
  trial.judge(trial.run_in(worker, {in_kept_storage(trial, "replay")})[0]);
  if (trial.result.outcome == Outcome::pass) return "";
  throw Trial::Ended{};
} catch (const Trial::Ended&) {
  return "its graph does not repeat the call, even on the same inputs";
} catch (const EnvironmentError& error) {
  return error.what();
}

void leave_uncovered(Trial& trial, const std::string& cause) {
  trial.result.outcome = Outcome::unsupported;
  trial.result.reason = "it cannot be captured in a graph: " + cause;
}

// `first` is the call to capture. False ends the check, and the trial's result says why.
bool check_replay(Trial& trial, Worker& worker, Trial& first) {
  // It compiles and tunes in an ordinary call, whose faults are those of that case.
  Outputs before;
  try {
    before = std::move(first.run_in(worker, {in_kept_storage(first, "")})[0]);
    first.judge(before);
  } catch (const Trial::Ended&) {
    before = {};  // its result says why
  }
  if (first.result.outcome == Outcome::fail) {
    first.result.property = trial.result.property;
    first.result.index = trial.result.index;
    trial.result = std::move(first.result);
    return false;
  }
  const std::string cause =
      first.result.outcome == Outcome::pass ? capture(first, worker) : first.result.reason;
  if (first.result.outcome != Outcome::pass || !cause.empty()) {
    leave_uncovered(trial, cause);
    return false;
  }
  try {
    const Outputs replayed = std::move(trial.run_in(worker, {in_kept_storage(trial, "replay")})[0]);
    trial.judge(replayed);
    // A graph that kept its old results would have passed too.
    trial.result.weak |= std::ranges::all_of(replayed.values, [&](const auto& x) {
      return difference(x.second, before.values.at(x.first)).count == 0;
    });
  } catch (const Trial::Ended&) {
    before = {};
  }
  for (Finding& finding : trial.result.findings) {
    finding.where += (finding.where.empty() ? "" : "; ") +
                     ("in the replay of a graph that was captured at '" + first.c.line() + "'");
  }
  return trial.result.outcome == Outcome::pass;
}

void check_graph(Trial& trial) {
  if (!trial.kernel.captures) {
    return leave_uncovered(
        trial,
        "that takes a C kernel on a GPU or on the host executor, or a PyTorch function on a GPU");
  }
  if (observed_operand(trial.c) != nullptr)
    return leave_uncovered(trial, "a replay would repeat the dropout of the capture");
  check_accuracy(trial);
  if (trial.result.outcome != Outcome::pass) return;
  // A capture can leave a process in any state, so it gets one that serves no other case. The lease
  // keeps the number of those within the kernel's limit.
  const auto turn = trial.pool.lease();
  Worker worker(trial.kernel.command);
  const auto captured = std::make_shared<std::deque<Trial>>();
  trial.further_trials = captured;
  for (const Case& c : captured_calls(trial)) {
    Trial& first = captured->emplace_back(trial.kernel, trial.pool, c, trial.execution);
    if (!check_replay(trial, worker, first)) return;
  }
}

}  // namespace

extern const Property kGraph{
    .name = "graph",
    .summary = "captured in a graph and replayed with other values and lengths, it is right",
    .weight = 0,
    .draw = draw_case,
    .check = check_graph,
    // Capturing has never run on a GPU.
    .joins_default = [](const Kernel& kernel) {
      return kernel.captures && kernel.device == "host";
    }};

}  // namespace attncheck::inline properties
