// Each `keys` function lists the keys of one object, in the order in which files have them. A
// Writer goes through the list to make the object, and a Reader to take it apart. A key is one of:
//
//   required       always there
//   unless_empty   left out where it is false, 0 or empty
//   if_present     always written, but a file may lack it, as one from an earlier release does
#include "runner/results/records.hpp"

#include <fmt/core.h>

#include <cmath>
#include <nlohmann/json.hpp>

#include "fixtures/errors.hpp"
#include "fixtures/signature_json.hpp"
#include "fixtures/text.hpp"
#include "harness/formula.hpp"
#include "runner/diagnose/trigger.hpp"
#include "runner/results/fault_words.hpp"

namespace attncheck::inline runner {
namespace {

using nlohmann::json;
using nlohmann::ordered_json;

// A number that is stored with four digits. JSON has null for an infinity.
struct Figure {
  double& value;
};

void keys(auto& io, TensorError& t) {
  io.required("dtype", t.dtype);
  io.required("elements", t.elements);
  io.required("checked", t.checked);
  io.required("weak", t.weak);
  io.required("share", Figure{t.share});
  io.required("systematic_share", Figure{t.systematic_share});
  io.required("max_abs", Figure{t.max_abs});
  io.required("max_rel", Figure{t.max_rel});
  io.required("max_ulps", Figure{t.max_ulps});
  io.required("rms", Figure{t.rms});
  io.required("rms_want", Figure{t.rms_want});
  io.required("rms_bound", Figure{t.rms_bound});
  io.required("atol", Figure{t.atol});
  io.if_present("bound_atol", Figure{t.bound_atol});
  io.unless_empty("not_finite", t.not_finite);
}

void keys(auto& io, Finding& finding) {
  io.required("symptom", finding.symptom);
  io.required("tensor", finding.tensor);
  io.required("message", finding.message);
  io.required("where", finding.where);
  io.unless_empty("heat", finding.heat);
}

void keys(auto& io, Result& result) {
  io.format();
  io.required("kernel", result.kernel);
  io.required("device", result.device);
  io.required("property", result.property);
  io.required("case", result.c);
  io.required("outcome", result.outcome);
  io.if_present("index", result.index);
  io.unless_empty("weak", result.weak);
  io.unless_empty("reason", result.reason);
  io.unless_empty("backward_refusal", result.backward_refusal);
  io.unless_empty("backward_raised", result.backward_raised);
  io.unless_empty("varied", result.varied);
  io.unless_empty("after", result.after);
  io.unless_empty("shortened", result.shortened);
  io.unless_empty("layer", result.layer);
  io.unless_empty("exact_layer", result.exact_layer);
  io.unless_empty("findings", result.findings);
  io.unless_empty("tensors", result.tensors);
}

// They lie under kFailureKey, in the line of the failure's result.
constexpr const char* kFailureKey = "failure";

template <class Io>
void keys(Io& io, Failure& failure) {
  if constexpr (Io::kWrites) {
    io.required("summary", describe_fault(failure));
    io.required("rank", std::string(recorded_name(rank_of(failure))));
  }
  io.required("original", failure.original);
  io.required("cases", failure.cases);
  io.required("failed_runs", failure.failed_runs);
  io.required("runs", failure.runs);
  io.required("after", failure.after);
  io.required("passing", failure.passing);
  io.unless_empty("trigger", failure.trigger);
  io.required("hints", failure.hints);
  io.required("reproduce", failure.reproduce);
}

template <class Io>
void keys(Io& io, Timing& timing) {
  if constexpr (Io::kWrites) io.required("median", timing.median());
  io.required("seconds", timing.seconds);
  io.required("flops", timing.flops);
  io.required("bytes", timing.bytes);
  io.required("tensor_bytes", timing.tensor_bytes);
  io.unless_empty("peak_bytes", timing.peak_bytes);
}

void keys(auto& io, MeasurementRecord& record) {
  Measurement& m = record.measurement;
  io.format();
  io.required("kernel", m.kernel);
  io.required("device", m.device);
  io.required("case", m.c);
  io.required("cell", m.cell);
  io.unless_empty("reason", m.reason);
  io.unless_empty("reproduce", m.reproduce);
  if (m.cell == Cell::timed) {
    io.required("clock", m.clock);
    io.required("tokens", m.tokens);
    io.required("compared", m.compared);
    io.required("zeroed", m.zeroed);
    io.unless_empty("copy_bandwidth", m.copy_bandwidth);
    io.unless_empty("forward", m.forward);
    io.unless_empty("backward", m.backward);
    io.unless_empty("backward_gap", m.backward_gap);
  }
  io.unless_empty("peer", record.peer);
}

void keys(auto& io, Remark& remark) {
  io.required("kind", remark.kind);
  io.required("text", remark.text);
}

void keys(auto& io, Asked& asked) {
  io.required("properties", asked.properties);
  io.required("dtypes", asked.dtypes);
  io.required("gradients", asked.gradients);
  io.unless_empty("layers", asked.layers);
}

template <class Io>
void keys(Io& io, KernelRecord& record) {
  auto& [kernel, domain, ending] = record;
  io.required("name", kernel.name);
  // With its signature, the run of a formula opens where the formula's file is not at hand.
  if constexpr (Io::kWrites) {
    if (formula_of(*kernel.op)) io.required("signature", json(kernel.op->signature));
  } else if (io.object.contains("signature")) {
    add_stored_formula(io.object.at("signature").template get<Signature>());
  }
  io.required("op", kernel.op);
  io.required("device", kernel.device);
  io.required("device_name", kernel.device_name);
  io.required("versions", kernel.versions);
  io.required("profile", kernel.profile);
  io.required("domain", domain);
  io.if_present("options", kernel.options);
  io.unless_empty("learned", kernel.learned);
  io.required("notes", kernel.notes);
  io.if_present("flags", kernel.flags);
  io.required("verdict", ending.verdict);
  if (ending.is_unfinished()) return;
  io.if_present("gap", ending.gap);
  io.unless_empty("asked", ending.asked);
  io.if_present("omissions", ending.summary.omissions);
  io.if_present("inapplicable", ending.summary.inapplicable);
  io.if_present("alarms", ending.summary.alarms);
  io.if_present("remarks", ending.summary.remarks);
  io.if_present("results", ending.results);
  io.unless_empty("measurements", ending.measurements);
  io.if_present("seconds", Figure{ending.summary.seconds});
}

void keys(auto& io, RunRecord& run) {
  RunInfo& info = run.info;
  io.format();
  io.if_present("attncheck", info.version);
  io.required("command", info.command);
  io.required("seed", info.seed);
  int64_t shard_from_1 = info.shard + 1;
  io.required("shard", shard_from_1);
  io.required("shards", info.shards);
  if (shard_from_1 < 1 || shard_from_1 > info.shards)
    throw UsageError(fmt::format("there is no shard {}/{}", shard_from_1, info.shards));
  info.shard = shard_from_1 - 1;
  io.if_present("selection", info.selection);
  io.if_present("remarks", info.remarks);
  io.unless_empty("phases", info.phases);
  io.required("kernels", run.kernels);
}

// Never less than the figure itself, so that a tolerance that is read from it still holds.
double four_digits(double x) {
  const auto nearest = [](double y) { return parse_real(fmt::format("{:.4g}", y)).value_or(y); };
  return nearest(x) >= x ? nearest(x) : nearest(x * 1.001);
}

struct Writer {
  static constexpr bool kWrites = true;
  ordered_json object;

  void format() { required("format", kResultsFormat); }
  void required(const char* key, auto&& value) { object[key] = write(value); }
  void if_present(const char* key, auto&& value) { required(key, value); }
  void unless_empty(const char* key, auto& value) {
    if constexpr (requires { value.empty(); }) {
      if (!value.empty()) required(key, value);
    } else if (value) {
      required(key, value);
    }
  }

  template <class T>
  static ordered_json write(T& value) {
    if constexpr (Writer writer; requires { keys(writer, value); }) {
      keys(writer, value);
      return std::move(writer.object);
    } else if constexpr (std::is_enum_v<T>) {
      return to_string(value);
    } else {
      return value;
    }
  }
  template <class T>
  static ordered_json write(std::optional<T>& value) {
    return value ? write(*value) : ordered_json();
  }
  template <class T>
  static ordered_json write(std::vector<T>& items) {
    ordered_json list = ordered_json::array();
    for (T& item : items) list.push_back(write(item));
    return list;
  }
  static ordered_json write(std::vector<TensorError>& tensors) {
    ordered_json by_name;
    for (TensorError& tensor : tensors) by_name[tensor.name] = write(tensor);
    return by_name;
  }
  static ordered_json write(Figure figure) { return four_digits(figure.value); }
  static ordered_json write(float heat) { return four_digits(heat); }
  static ordered_json write(DType dtype) { return info(dtype).name; }
  static ordered_json write(Case& c) { return c.line(); }
  static ordered_json write(const Operator* op) { return op->signature.name; }
};

// Without parse_case's checks, which would take longer than all the rest of a report.
Case read_case(const Signature& signature, const std::string& line) {
  const auto words = split(line);
  if (words.empty() || words[0] != signature.name)
    throw UsageError("the case is not one of " + signature.name);
  Case c{.signature = &signature};
  for (const auto& word : words) {
    const size_t equals = word.find('=');
    if (equals != std::string::npos) c.keys[word.substr(0, equals)] = word.substr(equals + 1);
  }
  for (const auto& dimension : signature.dimensions) {
    if (parse_integer(c.text(dimension.name)).value_or(-1) < 0)
      throw UsageError("the case has no size for " + dimension.name);
  }
  return c;
}

struct Reader {
  static constexpr bool kWrites = false;
  const json& object;
  const RunRecord* run = nullptr;  // that a line belongs to
  const json& line = object;       // that `object` lies in

  void format() const {
    const int format = object.at("format");
    if (format < 1 || format > kResultsFormat) {
      throw UsageError(fmt::format("it has format {}, and this attncheck reads formats up to {}",
                                   format, kResultsFormat));
    }
  }
  void required(const char* key, auto&& value) const { read(object.at(key), value); }
  void if_present(const char* key, auto&& value) const {
    if (object.contains(key)) required(key, value);
  }
  void unless_empty(const char* key, auto& value) const { if_present(key, value); }

  template <class T>
  void read(const json& from, T& value) const {
    if constexpr (const Reader reader{from, run, line}; requires { keys(reader, value); }) {
      keys(reader, value);
    } else {
      from.get_to(value);
    }
  }
  template <class T>
  void read(const json& from, std::optional<T>& value) const {
    read(from, value.emplace());
  }
  template <class T>
  void read(const json& from, std::vector<T>& items) const {
    for (const json& item : from.get<json::array_t>()) read(item, items.emplace_back());
  }
  void read(const json& from, std::vector<TensorError>& tensors) const {
    for (const auto& [name, figures] : from.items())
      read(figures, tensors.emplace_back(TensorError{.name = name}));
  }
  void read(const json& from, Case& c) const {
    const auto kernel = std::ranges::find(run->kernels, line.at("kernel").get<std::string>(),
                                          [](const KernelRecord& x) { return x.kernel.name; });
    if (kernel == run->kernels.end()) throw UsageError("run.json does not list this line's kernel");
    c = read_case(kernel->kernel.op->signature, from);
  }
  static void read(const json& from, Figure figure) {
    figure.value = from.is_null() ? INFINITY : from.get<double>();
  }
  static void read(const json& from, DType& x) { x = parse_dtype(from.get<std::string>()); }
  static void read(const json& from, Outcome& x) { x = parse_outcome(from); }
  static void read(const json& from, Symptom& x) { x = parse_symptom(from); }
  static void read(const json& from, Cell& x) { x = parse_cell(from); }
  static void read(const json& from, const Operator*& x) {
    x = &find_operator(from.get<std::string>());
  }
};

template <class T>
T read_record(const json& object, const RunRecord* run) {
  T record;
  Reader{object, run}.read(object, record);
  return record;
}

void require_time(const std::optional<Timing>& timing, const char* pass) {
  if (timing && (timing->seconds.empty() || timing->median() <= 0))
    throw UsageError(fmt::format("the {} pass has no time", pass));
}

}  // namespace

const char* recorded_name(Verdict verdict) {
  return verdict == Verdict::passed ? "pass" : verdict == Verdict::failed ? "fail" : "unchecked";
}

ordered_json as_json(RunRecord run) { return Writer::write(run); }
ordered_json as_json(Result result) { return Writer::write(result); }
ordered_json as_json(MeasurementRecord record) { return Writer::write(record); }
ordered_json as_json(std::vector<Remark> remarks) { return Writer::write(remarks); }

ordered_json as_json(Failure failure) {
  ordered_json line = Writer::write(failure.result);
  line[kFailureKey] = Writer::write(failure);
  return line;
}

std::string json_text(const ordered_json& value, int indent) {
  return value.dump(indent, ' ', false, json::error_handler_t::replace) + "\n";
}

RunRecord run_from(const json& object) {
  auto run = read_record<RunRecord>(object, nullptr);
  for (const KernelRecord& record : run.kernels) {
    for (const auto& name : record.ending.asked.value_or(Asked()).dtypes) parse_dtype(name);
  }
  return run;
}

LineRecord result_from(const json& line, const RunRecord& run) {
  auto result = read_record<Result>(line, &run);
  const bool shrunk = line.contains(kFailureKey);
  if (result.findings.empty() && (result.outcome == Outcome::fail || shrunk))
    throw UsageError("a failure has no findings");
  if (!shrunk) return result;
  Failure failure{.result = result};
  Reader{line, &run}.required(kFailureKey, failure);
  // What they cannot read is refused here, where the line is known.
  trigger_of(failure);
  rank_of(failure);
  return failure;
}

LineRecord measurement_from(const json& line, const RunRecord& run) {
  auto record = read_record<MeasurementRecord>(line, &run);
  const Measurement& m = record.measurement;
  if (m.cell == Cell::timed && !m.forward) throw UsageError("a timed cell has no forward pass");
  require_time(m.forward, "forward");
  require_time(m.backward, "backward");
  return record;
}

}  // namespace attncheck::inline runner
