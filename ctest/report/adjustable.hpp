// A folder to work in, with the adjustable kernel in it as k.so.
#pragma once

#include <gmock/gmock.h>

#include "ctest/support/command.hpp"
#include "fixtures/text.hpp"

namespace attncheck::test {

class WithAdjustableKernel : public testing::Test {
 protected:
  WithAdjustableKernel() { std::filesystem::copy_file(ADJUSTABLE_KERNEL, scratch / "k.so"); }

  // Runs a shell command there, and returns all that it printed.
  std::string expect(int status, const std::string& command) {
    const Ran ran = shell("cd " + shell_quote(scratch / "") + " && " + command);
    EXPECT_EQ(ran.status, status) << command << "\n" << ran;
    return ran.out + ran.err;
  }

  std::string read(const std::string& name) { return read_file(scratch / name); }

  Scratch scratch;
};

}  // namespace attncheck::test
