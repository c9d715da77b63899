// Judges the calls of a watched model. Each request is a line of JSON with a safetensors file
// attached, and gets a line in reply. python/attncheck/_watch/judge.py is the other end.
#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <span>

#include "cli/common/arguments.hpp"
#include "cli/common/console.hpp"
#include "cli/compare/compare.hpp"
#include "cli/compare/diagnose.hpp"
#include "cli/compare/judge_outputs.hpp"
#include "cli/compare/other_entries.hpp"
#include "cli/compare/overflow.hpp"
#include "cli/compare/write_dump.hpp"
#include "fixtures/inputs.hpp"
#include "fixtures/text.hpp"
#include "harness/adapters.hpp"
#include "harness/formula.hpp"
#include "harness/python.hpp"
#include "properties/models/layer.hpp"

namespace attncheck {
namespace {

using nlohmann::json;

// A bias this low hides a key, as in the masks of transformers, the mildest of which have -10000.
constexpr double kHidingBias = -9000;

void require_harmless(std::vector<std::string> arguments) {
  std::erase_if(arguments, changes_no_result);
  if (arguments.empty()) return;
  throw UsageError(fmt::format(
      "attncheck does not know the argument {}. If it changes no result, give ignore=[\"{}\"]",
      some_names(arguments), arguments[0]));
}

// A query's gradient depends on no other query, so the rest can be left out of a real call too.
void keep_sample(Dump& dump, int64_t sample) {
  if (sample == 1) return;
  dump.c = dump.c.with("sample", sample);
  zero_unsampled(dump.c, dump.inputs);
  for (auto& [name, array] : dump.outputs.values) {
    if (dump.c.operand(name).role == Role::gradient) zero_unsampled_rows(array, sample);
  }
}

bool has_pairs(const Dump& dump, const std::string& name) {
  return dump.inputs.contains(name) && dump.c.operand(name).letters.ends_with('s');
}

// A finite bias that hides all of a row's keys, as left padding has, leaves the row's weights to
// rounding, and so would leave no gradient a bound. Where the row's upstream gradient is 0, it adds
// nothing to any gradient whatever its weights are. So the backward pass takes it to be empty.
void empty_idle_rows(Dump& dump) {
  if (!dump.c.has_backward() || !has_pairs(dump, "bias")) return;
  Array& bias = dump.inputs.at("bias");
  Array& upstream = dump.inputs.at("do");
  const auto row = [](Array& array, int64_t i) {
    return std::span(array.values).subspan(i * array.shape[3], array.shape[3]);
  };
  const auto bias_row_of = [&](int64_t i) {
    const Index at = unflatten(upstream.shape, i * upstream.shape[3]);
    return (at[0] % bias.shape[0] * bias.shape[1] + at[1]) * bias.shape[2] + at[2] % bias.shape[2];
  };
  std::vector<bool> idle(bias.rows());
  for (int64_t i = 0; i < bias.rows(); ++i) idle[i] = std::ranges::max(row(bias, i)) <= kHidingBias;
  for (int64_t i = 0; i < upstream.rows() && !idle.empty(); ++i) {
    if (std::ranges::any_of(row(upstream, i), [](double x) { return x != 0; }))
      idle[bias_row_of(i)] = false;
  }
  for (int64_t i = 0; i < upstream.rows() && !idle.empty(); ++i) {
    if (!idle[bias_row_of(i)]) continue;
    std::ranges::fill(row(bias, bias_row_of(i)), -INFINITY);
    std::ranges::fill(row(dump.outputs.values.at("o"), i), 0);  // the forward pass has judged it
  }
  dump.outputs.values.erase("lse");
}

// The largest finite size in each tensor that a kernel may keep in a narrower format.
json largest_values(const Dump& dump, int threads) {
  json all = json::object();
  for (const Arrays* arrays : {&dump.inputs, &dump.outputs.values}) {
    for (const auto& [name, array] : *arrays) {
      const Role role = dump.c.operand(name).role;
      if (role == Role::parameter || role == Role::observed || role == Role::statistic) continue;
      double largest = 0;
      for (const double x : array.values)
        largest = std::isfinite(x) ? std::max(largest, std::abs(x)) : largest;
      all[name] = largest;
    }
  }
  // The forward pass has given it already.
  if (dump.c.signature->name == "softmax_attention" && !dump.c.has_backward())
    all["q·k"] = largest_score(dump, threads);
  return all;
}

// Whether a mask or a bias hides every key after its query's own, as a causal mask would.
bool hides_later_keys(const Dump& dump, const std::string& name) {
  if (!has_pairs(dump, name)) return false;
  const Array& pairs = dump.inputs.at(name);
  const auto [batch, queries, heads, keys] = pairs.shape;
  for (int64_t row = 0; row < pairs.rows(); ++row) {
    const int64_t own = row / heads % queries + keys - queries;
    for (int64_t key = std::max<int64_t>(own + 1, 0); key < keys; ++key) {
      if (pairs.values[row * keys + key] > (name == "mask" ? 0 : kHidingBias)) return false;
    }
  }
  return queries > 1;
}

// The options that a workload of this layer has.
json layer_options(const Dump& dump) {
  const bool causal = hides_later_keys(dump, "mask") || hides_later_keys(dump, "bias");
  const bool has_option = contains(names_of(dump.c.signature->options), "causal");
  Case c = layer_shape(causal && has_option ? dump.c.with("causal", "bottom_right") : dump.c);
  for (const Dimension& x : c.signature->dimensions) c.keys.erase(x.name);
  return c.keys;
}

// Who is at fault for a bad call: "kernel" or "dtype". Empty for a good one.
std::string cause_of(const Result& result) {
  if (result.outcome == Outcome::fail) return "kernel";
  const auto overflows = [](const TensorError& x) { return x.not_finite > 0; };
  return std::ranges::any_of(result.tensors, overflows) ? "dtype" : "";
}

std::string save(const std::string& path, const Dump& dump, const Kernel& kernel,
                 const std::vector<Finding>& findings, const std::string& op, int threads) try {
  const std::string flag = op.empty() ? "" : " --op " + shell_quote(op);
  return write_dump(path, dump, kernel, threads, findings, "watch") +
         field("judge it again", "attncheck compare " + shell_quote(path) + flag);
} catch (const UsageError& error) {
  return field("no dump", error.what());
}

// With a `dump` in the request, the reply also has the `text` that explains a bad call. A request
// to `load` a formula gets the name of its operator.
json answer(const json& request, const Fd& file, int threads) {
  if (request.contains("load")) return {{"op", load_operator(request["load"], own_executable())}};
  require_harmless(request.at("unread"));
  const SavedCall call({.files = {fmt::format("/proc/self/fd/{}", file.get())},
                        .case_words = request.at("case"),
                        .layouts = {request.at("layout").get<std::string>()},
                        .strict = true},
                       request.at("op"), request.at("profile"));
  const Kernel kernel{.name = request.at("kernel"),
                      .op = &operator_of(call.given),
                      .device = request.at("device"),
                      .profile = call.profile};
  Dump dump = call.load(call.layout);
  json reply{{"cause", "inputs"}, {"tensors", json::object()}, {"options", layer_options(dump)}};
  JudgedOutputs judged{.result = {.c = dump.c}, .diagnosis = join(non_finite_inputs(dump), "\n")};
  if (judged.diagnosis.empty()) {
    keep_sample(dump, request.at("sample"));
    empty_idle_rows(dump);
    judged = judge_outputs(dump, kernel, threads);
    reply["cause"] = cause_of(judged.result);
    reply["largest"] = largest_values(dump, threads);
  }
  const Result& result = judged.result;
  for (const TensorError& x : result.tensors)
    reply["tensors"][x.name] = {{"share", x.share}, {"weak", x.weak}};
  if (!request.contains("dump")) return reply;

  std::string text = field("case", dump.c.line()) + field("profile", call.profile);
  for (const Finding& x : result.findings) text += field(x.tensor, x.message);
  if (!result.findings.empty()) text += field("where", result.findings.front().where);
  for (const auto& hint : explain_outputs(call, dump, result, threads).hints)
    text += field("hint", hint);
  reply["text"] = text + field("diagnosis", judged.diagnosis) +
                  save(request.at("dump"), dump, kernel, result.findings,
                       request.value("op_of_dump", ""), threads);
  return reply;
}

}  // namespace

int run_watch(KernelArguments& arguments, const std::string& /*command_line*/) {
  if (!arguments.profile.empty()) parse_profile(arguments.profile);
  const int threads = arguments.execution().threads;
  Channel channel(Fd(dup(STDIN_FILENO), "dup"));
  json tables = json::parse(python_tables());
  for (const Adapter& x : adapters()) tables["adapters"][x.name] = x.op;
  channel.send(tables.dump());
  for (Message message; (message = channel.receive()).status == Message::Status::received;) {
    json reply;
    try {
      reply = answer(json::parse(message.text), message.attachment, threads);
    } catch (const std::exception& error) {
      reply = {{"error", error.what()}};
    }
    channel.send(reply.dump(-1, ' ', false, json::error_handler_t::replace));
  }
  return 0;
}

}  // namespace attncheck
