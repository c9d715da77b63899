// Commands and figures as they are written for a reader.
#include "runner/results/formatting.hpp"

#include <fmt/core.h>

#include <cmath>

#include "fixtures/text.hpp"

namespace attncheck::inline runner {
namespace {

// Each unit is `step` times the one before it.
std::string in_units(double x, double step, const std::vector<std::string>& units) {
  size_t unit = 0;
  for (; x >= 1000 && unit + 1 < units.size(); ++unit) x /= step;
  return three_digits(x) + units[unit];
}

}  // namespace

std::string shell_line(std::vector<std::string> words) {
  for (auto& word : words) word = shell_quote(word);
  return join(words, " ");
}

std::string command_for(std::vector<std::string> words, const Kernel& kernel,
                        const Execution& execution) {
  words.insert(words.end(), {"--device", kernel.device});
  words.insert(words.end(), kernel.flags.begin(), kernel.flags.end());
  if (execution.schedule != 0) {
    words.insert(words.end(), {"--schedule", std::to_string(execution.schedule)});
  }
  if (execution.timeout != Execution{}.timeout) {
    words.insert(words.end(), {"--timeout", fmt::format("{}", execution.timeout)});
  }
  return "attncheck " + shell_line(std::move(words));
}

std::string reproducer(const Kernel& kernel, const Execution& execution, const Case& c,
                       const std::string& property, const std::vector<Case>& after) {
  std::vector<std::string> words{"repro", c.line(), "--kernel", kernel.name};
  if (property != "accuracy") words.insert(words.end(), {"--property", property});
  for (const Case& earlier : after) words.insert(words.end(), {"--after", earlier.line()});
  return command_for(std::move(words), kernel, execution);
}

std::string three_digits(double x) {
  const int decimals = x > 0 ? std::clamp(2 - int(std::floor(std::log10(x))), 0, 9) : 0;
  return fmt::format("{:.{}f}", x, decimals);
}

std::string counted(int64_t count, const std::string& noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

std::string rounded_up(double x) {
  if (x == 0 || !std::isfinite(x)) return fmt::format("{}", x);
  const std::string nearest = fmt::format("{:.1e}", x);
  const double value = parse_real(nearest).value_or(x);
  const double step = std::pow(10.0, std::floor(std::log10(x)) - 1);
  return fmt::format("{:.1e}", value >= x ? value : value + step);
}

std::string format_seconds(double seconds) {
  return in_units(seconds * 1e6, 1000, {" us", " ms", " s"});
}

std::string format_bytes(double bytes) {
  return in_units(bytes / 1024, 1024, {" KiB", " MiB", " GiB"});
}

std::string format_count(double count) { return in_units(count, 1000, {"", "k", "M", "G"}); }

}  // namespace attncheck::inline runner
