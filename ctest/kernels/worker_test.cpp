// The C worker keeps the kernel's faults apart from its own, and from a compiler's time.
#include "harness/worker.hpp"

#include <gmock/gmock.h>

#include "ctest/support/command.hpp"

namespace attncheck::test {
namespace {

using testing::HasSubstr;

void expect(const std::string& trouble, int status, const std::string& text) {
  const Ran ran = shell("TROUBLE=" + trouble +
                        " attncheck repro 'softmax_attention tq=1 d=16 dtype=fp32' --timeout 2s"
                        " --kernel '" TROUBLED_KERNEL "'");
  EXPECT_EQ(ran.status, status) << ran;
  EXPECT_THAT(ran.out, HasSubstr(text));
}

TEST(CWorker, WaitsForACompilerPastTheTimeout) { expect("compile", 0, "PASS"); }

TEST(CWorker, FindsAHangThatFollowsACompilation) { expect("spin", 1, "no answer within 2 s"); }

TEST(CWorker, BlamesTheKernelForWhatItThrows) {
  expect("throw", 1, "it threw a C++ exception: no plan for this shape");
}

TEST(CWorker, BlamesNoKernelForAnExceptionOfItsOwn) {
  Worker worker({executable(), "worker", TROUBLED_KERNEL, "--device", "host"});
  const Reply reply = worker.call("", R"({"a request": "without its keys"})", Fd(), 60);
  EXPECT_EQ(reply.status, "internal");
}

}  // namespace
}  // namespace attncheck::test
