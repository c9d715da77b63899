// Turns ctest's "id:1,slots:1" into CUDA_VISIBLE_DEVICES.
#include "cli/common/ctest_gpu.hpp"

#include <fmt/core.h>

#include <cstdlib>

#include "fixtures/errors.hpp"
#include "fixtures/text.hpp"

namespace attncheck {

void use_allotted_gpu() {
  constexpr const char* kAllotted = "CTEST_RESOURCE_GROUP_0_GPUS";
  constexpr const char* kVisible = "CUDA_VISIBLE_DEVICES";
  const char* allotted = std::getenv(kAllotted);
  if (allotted == nullptr) return;
  const auto words = split(allotted, ":,;");
  const int64_t place = words.size() > 1 ? parse_integer(words[1]).value_or(-1) : -1;
  if (place < 0) {
    throw EnvironmentError(
        fmt::format("ctest allotted the GPU '{}': its id must be a number from 0", allotted));
  }
  std::string gpu = std::to_string(place);
  if (const char* visible = std::getenv(kVisible)) {
    const auto gpus = split(visible, ", ");
    if (place >= std::ssize(gpus)) {
      throw EnvironmentError(fmt::format("ctest allotted GPU {}, counted from 0, and {} is '{}'",
                                         place, kVisible, visible));
    }
    gpu = gpus[place];
  }
  setenv(kVisible, gpu.c_str(), 1);
  unsetenv(kAllotted);  // a worker must not pick again
}

}  // namespace attncheck
