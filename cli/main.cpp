// Sets the process up, and turns errors into exit statuses.
#include <spdlog/sinks/stdout_color_sinks.h>
#include <spdlog/spdlog.h>

#include "cli/command_line.hpp"
#include "cli/common/ctest_gpu.hpp"
#include "cli/common/progress.hpp"
#include "cli/report/report.hpp"
#include "fixtures/errors.hpp"
#include "fixtures/parallel.hpp"
#include "fixtures/text.hpp"

namespace attncheck {
namespace {

constexpr int kFailed = 1;
constexpr int kUnchecked = 3;

// A run goes on when its output is lost, as its folder may still get the results.
int after_flushing_output(int status) {
  if (std::fflush(stdout) == 0 && !std::ferror(stdout)) return status;
  spdlog::error("cannot write to the standard output: the disk is full, or the file is closed");
  return status == kFailed ? kFailed : kBadUsage;
}

}  // namespace
}  // namespace attncheck

int main(int argc, char** argv) {
  try {
    spdlog::set_default_logger(spdlog::stderr_color_mt("attncheck"));
    spdlog::set_pattern(attncheck::kLogPattern);
    attncheck::keep_freed_memory();
    attncheck::use_allotted_gpu();
    return attncheck::after_flushing_output(attncheck::run_command_line(argc, argv));
  } catch (const attncheck::ErrorAfterFailure& error) {
    spdlog::error("{}", attncheck::printable(error.what()));
    return attncheck::kFailed;
  } catch (const attncheck::UsageError& error) {
    spdlog::error("{}", attncheck::printable(error.what()));
    return attncheck::kBadUsage;
  } catch (const std::exception& error) {
    spdlog::error("{}", attncheck::printable(error.what()));
    return attncheck::kUnchecked;
  }
}
