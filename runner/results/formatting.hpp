// Commands and figures as they are written for a reader.
#pragma once

#include "properties/trial.hpp"

namespace attncheck::inline runner {

// A line that a POSIX shell takes apart into these words.
std::string shell_line(std::vector<std::string> words);

// `attncheck` with these words, and the flags that run the kernel under the same conditions.
std::string command_for(std::vector<std::string> words, const Kernel& kernel,
                        const Execution& execution);

// The `attncheck repro` that checks a case after plain calls of those in `after`.
std::string reproducer(const Kernel& kernel, const Execution& execution, const Case& c,
                       const std::string& property, const std::vector<Case>& after = {});

// As in "1 case" and "2 cases".
std::string counted(int64_t count, const std::string& noun);
// Two digits, never less than x, as in "7.1e-02".
std::string rounded_up(double x);
// As in "0.0702" and "702".
std::string three_digits(double x);
// Likewise, as in "70.2 us", "1.50 GiB" and "12.0k".
std::string format_seconds(double seconds);
std::string format_bytes(double bytes);
std::string format_count(double count);

}  // namespace attncheck::inline runner
