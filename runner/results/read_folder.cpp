// Reads a folder's files, with the blank lines that an editor adds and the cut line of a kill.
#include <fmt/core.h>

#include <algorithm>

#include "fixtures/files/read_json.hpp"
#include "fixtures/text.hpp"
#include "runner/results/results_file.hpp"

namespace attncheck::inline runner {
namespace {

using nlohmann::json;
namespace fs = std::filesystem;

// Gives whatever goes wrong in `read` its place.
auto at_place(const std::string& place, const auto& read) try {
  return read();
} catch (const json::exception& error) {
  throw UsageError(place + ": " + describe_json_error(error));
} catch (const UsageError& error) {
  throw UsageError(place + ": " + error.what());
}

void for_each_line(const fs::path& path, bool killed,
                   const std::function<void(const json&)>& take) {
  auto lines = read_lines(path);
  const auto blank = [](const auto& x) { return x.find_first_not_of(" \t") == std::string::npos; };
  while (!lines.empty() && blank(lines.back())) lines.pop_back();
  if (killed && !lines.empty() && !json::accept(lines.back())) lines.pop_back();
  for (size_t i = 0; i < lines.size(); ++i) {
    if (blank(lines[i])) continue;
    at_place(fmt::format("{}:{}", path.string(), i + 1), [&] { take(parse_json(lines[i])); });
  }
}

}  // namespace

RunRecord read_run(const fs::path& folder) {
  if (!fs::is_regular_file(folder / kRunFile)) {
    throw UsageError(folder.string() + " holds no run.json: give a folder that --out has filled");
  }
  const std::string text = join(read_lines(folder / kRunFile), "\n");
  return at_place(folder / kRunFile, [&] { return run_from(parse_json(text)); });
}

void read_records(const fs::path& folder, const RunRecord& run,
                  const std::function<void(const LineRecord&)>& take) {
  const bool killed =
      std::ranges::any_of(run.kernels, &Ending::is_unfinished, &KernelRecord::ending);
  const bool must_have_results = !killed && !run.kernels.empty();
  if (const fs::path path = folder / kResultsFile; must_have_results || fs::exists(path))
    for_each_line(path, killed, [&](const json& line) { take(result_from(line, run)); });
  if (const fs::path path = folder / kMeasurementsFile; fs::exists(path))
    for_each_line(path, killed, [&](const json& line) { take(measurement_from(line, run)); });
}

}  // namespace attncheck::inline runner
