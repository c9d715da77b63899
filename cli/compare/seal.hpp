// A seal names the command that wrote a file and holds a checksum of it. A command replaces only a
// file that has its own seal, unbroken.
#pragma once

#include <string>

namespace attncheck {

// The text to put near the start of a file, for `sealed` to complete. `command` is as in "repro".
std::string blank_seal(const std::string& command);
std::string sealed(std::string bytes, const std::string& command);

// Throws UsageError if writing there would lose something that this command did not write.
void require_replaceable(const std::string& path, const std::string& command);

}  // namespace attncheck
