// Cuts what a kernel said, often a Python traceback, down to what fits on a screen.
#pragma once

#include <string>

namespace attncheck::inline runner {

// Keeps the last frames in the kernel's own code, and both ends of a long message.
std::string abridged(const std::string& text);

// What follows the last frame: the exception's type and message.
std::string without_frames(const std::string& text);

// Its first line, and its last too if the first ends in a colon, as those of Triton's compiler do.
// It has "..." where it is cut.
std::string in_one_line(const std::string& text, size_t most_bytes);

}  // namespace attncheck::inline runner
