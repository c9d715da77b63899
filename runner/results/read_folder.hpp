// Reads the folder of a run, finished or not. Both functions throw UsageError, with the file and
// the line of what is broken.
#pragma once

#include <filesystem>
#include <functional>

#include "runner/results/records.hpp"

namespace attncheck::inline runner {

RunRecord read_run(const std::filesystem::path& folder);

// Gives `take` each line of the two .jsonl files. A UsageError from it gets that line's place too.
void read_records(const std::filesystem::path& folder, const RunRecord& run,
                  const std::function<void(const LineRecord&)>& take);

}  // namespace attncheck::inline runner
