// The JSON objects in a run's folder, both ways. docs/results.md says what their keys mean.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <variant>

#include "harness/kernel.hpp"
#include "runner/results/summary.hpp"
#include "runner/timing/measurement.hpp"

namespace attncheck::inline runner {

inline constexpr int kResultsFormat = 1;

struct RunInfo {
  std::string command;
  std::string version;  // of attncheck
  uint64_t seed = 0;
  int64_t shard = 0;  // from 0
  int64_t shards = 1;
  std::string selection;  // which cases were asked for: the same in all shards of one run
  std::vector<Remark> remarks;
  std::map<std::string, double> phases;  // seconds, by the name of a Phase
};

// How a kernel's run ended.
struct Ending {
  std::string verdict = "unfinished";  // or a recorded_name
  std::string gap;
  Summary summary;             // once read, it has only the members that run.json keeps
  std::optional<Asked> asked;  // only a shard records it
  int64_t results = 0;         // how many cases each .jsonl file must hold of the kernel
  int64_t measurements = 0;

  [[nodiscard]] bool is_unfinished() const { return verdict == "unfinished"; }
};

struct KernelRecord {
  Kernel kernel;  // once read, it cannot be run
  std::string domain;
  Ending ending;
};

// What run.json holds.
struct RunRecord {
  RunInfo info;
  std::vector<KernelRecord> kernels;
};

// A line of measurements.jsonl. With a peer, it is of that peer, and stands beside the kernel that
// `measurement` names.
struct MeasurementRecord {
  Measurement measurement;
  std::optional<std::string> peer;
};

const char* recorded_name(Verdict verdict);

nlohmann::ordered_json as_json(RunRecord run);
nlohmann::ordered_json as_json(Result result);
nlohmann::ordered_json as_json(Failure failure);
nlohmann::ordered_json as_json(MeasurementRecord record);
nlohmann::ordered_json as_json(std::vector<Remark> remarks);
// With a newline at its end. Bytes that are not UTF-8 are replaced.
std::string json_text(const nlohmann::ordered_json& value, int indent = -1);

// The other way. They throw UsageError or one of JSON's exceptions. A line of results.jsonl is a
// result or a shrunk failure.
RunRecord run_from(const nlohmann::json& object);
using LineRecord = std::variant<Result, Failure, MeasurementRecord>;
LineRecord result_from(const nlohmann::json& line, const RunRecord& run);
LineRecord measurement_from(const nlohmann::json& line, const RunRecord& run);

}  // namespace attncheck::inline runner
