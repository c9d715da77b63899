// `hopper` in a build without a CUDA Toolkit: it is listed, and says why it cannot run.
#include "kernels/hopper/hopper.hpp"

namespace attncheck::hopper {

const char* obstacle() { return "attncheck was built without a CUDA Toolkit"; }
const char* supports(const attncheck_call* /*call*/) { return obstacle(); }
const char* forward(const attncheck_call* /*call*/) { return obstacle(); }

}  // namespace attncheck::hopper
