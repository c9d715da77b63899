// Starts `bench` with a temporary folder as its --out.
#include "cli/gate/bench_command.hpp"

#include <fmt/core.h>

#include <cmath>
#include <cstring>

#include "cli/report/report.hpp"
#include "fixtures/errors.hpp"
#include "fixtures/text.hpp"
#include "harness/process.hpp"

namespace attncheck {
namespace {

namespace fs = std::filesystem;

constexpr double kMostRemovalSeconds = 10;  // for six small files; a slower disk is not waited for

// A shell removes it once its input closes, so that Ctrl-C leaves nothing behind. In a session of
// its own, that shell outlives this process.
struct TemporaryFolder {
  std::string path = fs::temp_directory_path() / "attncheck-XXXXXX";
  Process remover{{"setsid", "-w", "sh", "-c", R"(cat; rm -rf -- "$0")", make(path)}};

  ~TemporaryFolder() { remover.stop(kMostRemovalSeconds); }

  static std::string make(std::string& pattern) {
    if (mkdtemp(pattern.data()) != nullptr) return pattern;
    throw EnvironmentError(fmt::format("cannot make {}: {}", pattern, std::strerror(errno)));
  }
};

// It has one kernel, and at least one measurement.
Report bench(const std::string& executable, const Kernel& kernel, const Execution& execution,
             const std::string& flag) {
  TemporaryFolder out;
  std::vector<std::string> words = kernel.flags;
  words.insert(words.begin(),
               {executable, "bench", kernel.name, flag, "--quiet", "--out=" + out.path,
                "--device=" + kernel.device, fmt::format("--schedule={}", execution.schedule),
                fmt::format("--timeout={:f}", execution.timeout),
                fmt::format("--threads={}", execution.threads)});
  Process process(words);
  // It has its own limit on each call of the kernel.
  const int status = process.stop(HUGE_VAL);
  if (!fs::exists(fs::path(out.path) / kMeasurementsFile)) {
    throw EnvironmentError(fmt::format("its `bench` {}: {}", describe_status(status),
                                       join(split(process.output(), "\n"), "\n")));
  }
  return read_report({out.path});
}

}  // namespace

Kernel bundled_in(const std::string& executable, const Kernel& kernel, const Execution& execution) {
  // No case fits this limit, so the kernel is only declared, and never called.
  const Report report = bench(executable, kernel, execution, "--memory-limit=1B");
  Kernel found = report.kernels.at(0).kernel;
  found.domain = parse_where(found.op->signature, report.kernels[0].domain);
  found.has_backward = report.measurements.at(0).measurement.c.has_backward();
  // Of the options that it may lack, the default cases use none.
  found.options = kernel.options;
  found.lacks = kernel.lacks;
  return found;
}

Measurement measure_with(const std::string& executable, const Kernel& kernel, const Case& c,
                         const Execution& execution) {
  Measurement m =
      bench(executable, kernel, execution, "--case=" + c.line()).measurements.at(0).measurement;
  // `bench` asks for no gradient where the kernel has none.
  if (c.has_backward() && !m.c.has_backward()) m.backward_gap = "it has no backward pass";
  m.c = c;
  return m;
}

}  // namespace attncheck
