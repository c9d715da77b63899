// Reads one line of results.jsonl or measurements.jsonl. Each function throws UsageError or one of
// JSON's exceptions.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include "harness/kernel.hpp"
#include "runner/timing/measurement.hpp"

namespace attncheck {

void check_format(const nlohmann::json& object);
Result read_result(const Kernel& kernel, const nlohmann::json& line);
// `object` is the line's "failure".
Failure read_failure(const Result& result, const nlohmann::json& object);
Measurement read_measurement(const Kernel& kernel, const nlohmann::json& line);

}  // namespace attncheck
