// Installs attncheck, moves the tree, and uses it as the author of a plugin would.
#include <gmock/gmock.h>

#include "ctest/support/command.hpp"
#include "fixtures/text.hpp"

namespace attncheck::test {
namespace {

using testing::ContainsRegex;
using testing::HasSubstr;
using testing::Not;

const Scratch& scratch() {
  static const Scratch folder;
  return folder;
}

Ran run(std::vector<std::string> words) {
  for (auto& word : words) word = shell_quote(word);
  return shell(join(words, " ") + " 2>&1");
}

Ran must(const std::vector<std::string>& words) {
  Ran ran = run(words);
  EXPECT_EQ(ran.status, 0) << ran;
  return ran;
}

const std::string& prefix() {
  static const std::string moved = [] {
    must({CMAKE, "--install", BUILD_DIR, "--prefix", scratch() / "first"});
    std::filesystem::rename(scratch() / "first", scratch() / "moved tree");
    return scratch() / "moved tree";
  }();
  return moved;
}

Ran configure(const std::string& source, const std::string& build) {
  const std::string nvcc = *NVCC == '\0' ? "NOTFOUND" : NVCC;
  return run({CMAKE, "-S", source, "-B", build, "-G", GENERATOR, "-DCMAKE_BUILD_TYPE=Release",
              "-DCMAKE_PREFIX_PATH=" + prefix(), "-DCMAKE_CUDA_COMPILER=" + nvcc, "-DCASES=12"});
}

// The example's C kernel with one change.
std::string changed_kernel(const std::string& from, const std::string& to) {
  std::string source = read_file(source_dir() / "examples/cuda_plugin/host_attention.c");
  return source.replace(source.find(from), from.size(), to);
}

Ran verify_source(const std::string& source) {
  must({C_COMPILER, "-shared", "-fPIC", "-I" + prefix() + "/include/attncheck",
        scratch().write("plugin.c", source), "-lm", "-o", scratch() / "plugin.so"});
  return run({prefix() + "/bin/attncheck", "verify", scratch() / "plugin.so"});
}

TEST(Installed, ChecksTheExampleThroughItsOwnCtest) {
  const std::string build = scratch() / "example";
  const Ran configured = configure(source_dir() / "examples/cuda_plugin", build);
  ASSERT_EQ(configured.status, 0) << configured;
  must({CMAKE, "--build", build});
  const Ran host = must({CTEST, "--test-dir", build, "--output-on-failure", "-R", "^host_"});
  for (const std::string property : {"accuracy", "determinism", "memory", "layout", "range"}) {
    EXPECT_THAT(host.out, ContainsRegex("host_attention." + property + " \\.+ +Passed"));
  }
  if (*NVCC == '\0') return;
  const Ran cuda = must({CTEST, "--test-dir", build, "-R", "cuda_attention.accuracy"});
  const bool has_gpu =
      attncheck({"repro", "softmax_attention tq=2 d=32", "--device", "cuda"}).status != 3;
  EXPECT_THAT(cuda.out, ContainsRegex(has_gpu ? "\\. +Passed" : "\\*Skipped"));
}

TEST(Installed, OnlyAMissingGpuIsASkip) {
  scratch().write("own/wrong.c", changed_kernel("j <= last", "j < last"));
  scratch().write("own/refusing.c", changed_kernel("bits != 32", "bits != 0"));
  scratch().write("own/gpu.c", changed_kernel(".device = \"host\"", ".device = \"cuda\""));
  scratch().write("own/CMakeLists.txt", R"(
    cmake_minimum_required(VERSION 3.22)
    project(own C)
    find_package(attncheck 0.1 REQUIRED)
    enable_testing()
    foreach(name wrong refusing gpu)
      add_library(${name} SHARED ${name}.c)
      set_target_properties(${name} PROPERTIES VERSION 1.2)
      target_link_libraries(${name} attncheck::kernel m)
      attncheck_add_test(${name} PROPERTIES accuracy ARGS --cases 12 --max-failures 1)
    endforeach()
    attncheck_add_test(gpu KERNEL host_attention PROPERTIES accuracy REQUIRE_GPU))");
  const std::string build = scratch() / "own/build";
  ASSERT_EQ(configure(scratch() / "own", build).status, 0);
  must({CMAKE, "--build", build});
  const std::string out = run({CTEST, "--test-dir", build, "--output-on-failure"}).out;
  EXPECT_THAT(out, ContainsRegex("wrong.accuracy \\.+\\*+Failed"));
  EXPECT_THAT(out, HasSubstr("smallest case"));
  EXPECT_THAT(out, ContainsRegex("refusing.accuracy \\.+\\*+Failed"));
  EXPECT_THAT(out, HasSubstr("NOT CHECKED"));
  EXPECT_THAT(out, ContainsRegex("gpu.host_attention.accuracy \\.+\\*+Failed"));
  EXPECT_THAT(out, Not(HasSubstr("Passed")));
  if (out.find("this machine has none") != std::string::npos) {
    EXPECT_THAT(out, ContainsRegex("gpu.accuracy \\.+\\*+Skipped"));
  }
}

TEST(Installed, SharesOutTheVisibleGpus) {
  // On its first call, the kernel takes its GPU for a while. It notes which, and if it was free.
  scratch().write("shared/kernel.c",
                  "#include <stdio.h>\n#include <stdlib.h>\n#include <sys/stat.h>\n"
                  "#include <unistd.h>\nstatic int noted;\n" +
                      changed_kernel("forward(const attncheck_call* call) {", R"(
    forward(const attncheck_call* call) {
      if (!noted++) {
        const char* gpu = getenv("CUDA_VISIBLE_DEVICES");
        FILE* log = fopen("used.txt", "a");
        fprintf(log, "%s %s,", gpu, mkdir(gpu, 0700) == 0 ? "free" : "taken");
        fclose(log);
        usleep(300000);
        rmdir(gpu);
      })"));
  scratch().write("shared/CMakeLists.txt", R"(
    cmake_minimum_required(VERSION 3.22)
    project(shared C)
    find_package(attncheck 0.1 REQUIRED)
    enable_testing()
    set(ENV{CUDA_VISIBLE_DEVICES} 5,GPU-7f)
    attncheck_share_gpus()
    add_library(kernel MODULE kernel.c)
    target_link_libraries(kernel attncheck::kernel m)
    attncheck_add_test(kernel PROPERTIES accuracy determinism memory layout
                       ARGS --cases 6 --threads 1))");
  const std::string build = scratch() / "shared/build";
  ASSERT_EQ(configure(scratch() / "shared", build).status, 0);
  must({CMAKE, "--build", build});
  must({"env", "CUDA_VISIBLE_DEVICES=5,GPU-7f", CTEST, "--test-dir", build, "-j4"});
  const auto used = split(read_file(build + "/used.txt"), ",");
  EXPECT_GE(used.size(), 4);
  EXPECT_THAT(used, testing::IsSupersetOf({"5 free", "GPU-7f free"}));
  EXPECT_THAT(used, testing::Each(testing::AnyOf("5 free", "GPU-7f free")));

  const Ran fewer = run({"env", "CUDA_VISIBLE_DEVICES=5", CTEST, "--test-dir", build, "-j4", "-V"});
  EXPECT_NE(fewer.status, 0);
  EXPECT_THAT(fewer.out, HasSubstr("ctest allotted GPU 1"));
}

TEST(Installed, HeaderNeedsNoDlpackOfTheSystem) {
  const Ran ran = must({C_COMPILER, "-M", "-I" + prefix() + "/include/attncheck",
                        source_dir() / "examples/cuda_plugin/host_attention.c"});
  EXPECT_THAT(ran.out, HasSubstr("tree/include/attncheck/dlpack/dlpack.h"));
}

TEST(Installed, SaysWhatIsWrongWithAPlugin) {
  const auto expect = [](const Ran& ran, const std::string& message) {
    EXPECT_EQ(ran.status, 2) << ran;
    EXPECT_THAT(ran.out, HasSubstr(message));
  };
  const std::string command = prefix() + "/bin/attncheck";
  expect(run({command, "verify", "absent.so"}), "the plugin absent.so does not exist");
  expect(run({command, "verify", scratch().write("text.so", "text")}), "does not load");
  expect(verify_source("int unrelated;"), "does not export attncheck_kernels()");
  expect(verify_source(changed_kernel("{&kKernel, NULL}", "{NULL}")), "lists no kernel");
  expect(verify_source(changed_kernel("ATTNCHECK_INTERFACE_VERSION", "99")),
         "has interface version 99, and this attncheck takes version 1");
}

}  // namespace
}  // namespace attncheck::test
