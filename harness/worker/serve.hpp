// The worker's side, for kernels of the C interface.
#pragma once

#include <string>

namespace attncheck::inline harness {

// Answers calls on the socket that is standard input, until it closes. Returns the exit status.
int serve(const std::string& kernel, const std::string& device);

}  // namespace attncheck::inline harness
