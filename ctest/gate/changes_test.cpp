// gate --changed-since: which kernels it runs.
#include "cli/gate/changes.hpp"

#include "cli/gate/plugin_file.hpp"
#include "ctest/report/adjustable.hpp"

namespace attncheck::test {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

const std::string kGate =
    " attncheck gate --baseline base.toml --property accuracy --cases 10 --shrink-time 1s ";
const std::string kCommit =
    " git add . && git -c user.name=a -c user.email=a@example.com commit -q --allow-empty -m next ";

std::string compile(const std::string& name, const std::string& flags = "") {
  return " " C_COMPILER " -shared -fPIC -I. -I" DLPACK_INCLUDE " -I" +
         shell_quote(source_dir().string()) + " src/" + name + ".c -o " + name + ".so -lm " + flags;
}

// A user's repository with two plugins and two Python kernels, each pair with a file in common.
class Changes : public WithAdjustableKernel {
 protected:
  void SetUp() override {
    std::filesystem::copy_file(source_dir() / "ctest/report/adjustable_kernel.c",
                               scratch / "body.h");
    for (const auto& [name, text] : std::map<std::string, std::string>{
             {".gitignore", "*.so\ngen/\nmade.py\n"},
             {"README.md", ""},
             {"Makefile", ""},
             {"src/one.c", "#include \"../body.h\"\n  #  include <inc/tile.h>\n"},
             {"src/two.c", "#include \"../body.h\"\n"},
             {"inc/tile.h", "#include \"deep.h\"\n"},
             {"inc/deep.h", ""},
             {"left.py", "from lib import (  # helpers\n    masks,\n)\nimport shared\n"},
             {"right.py", "import torch, shared as s\n"},
             {"shared.py", ""},
             {"lib/__init__.py", ""},
             {"lib/masks.py", "from . import inner\n"},
             {"lib/inner.py", ""}})
      scratch.write(name, text);
    expect(0, compile("one") + "&&" + compile("two") + "&& git init -q &&" + kCommit);
  }

  // The baseline has recorded each kernel as it is before the change.
  std::vector<std::string> picked(const std::string& change,
                                  const std::vector<std::string>& names) {
    const auto home = std::filesystem::current_path();
    std::filesystem::current_path(scratch / "");
    std::vector<Kernel> kernels;
    Baseline baseline;
    for (const auto& name : names) {
      kernels.push_back({.name = name, .versions = {{"torch", "2.9"}}});
      baseline.records.push_back(
          {.kernel = kernels.back(), .attncheck = ATTNCHECK_VERSION, .build = build_digest(name)});
    }
    expect(0, "git reset -q --hard && git clean -qfd && " + change);
    const Picked picked = pick_changed(kernels, baseline, "HEAD", "");
    std::filesystem::current_path(home);
    return picked.names;
  }
};

TEST_F(Changes, FollowsIncludesFromAPluginsSources) {
  const std::vector<std::string> both{"one.so", "two.so:first"};
  EXPECT_THAT(picked("echo >> src/two.c", both), ElementsAre("two.so:first"));
  EXPECT_THAT(picked("echo >> inc/deep.h", both), ElementsAre("one.so"));
  EXPECT_THAT(picked("git rm -q inc/deep.h", both), ElementsAre("one.so"));
  EXPECT_EQ(picked("echo >> body.h", both), both);
  EXPECT_THAT(picked("echo >> README.md", both), IsEmpty());
}

TEST_F(Changes, FollowsImports) {
  const std::vector<std::string> both{"left.py:attention", "right:attention"};
  EXPECT_THAT(picked("echo >> right.py", both), ElementsAre("right:attention"));
  EXPECT_THAT(picked("echo >> lib/inner.py", both), ElementsAre("left.py:attention"));
  EXPECT_THAT(picked("echo >> lib/__init__.py", both), ElementsAre("left.py:attention"));
  EXPECT_EQ(picked("echo >> shared.py", both), both);
}

TEST_F(Changes, PicksAllWhenInDoubt) {
  const std::vector<std::string> both{"one.so", "two.so"};
  EXPECT_EQ(picked("echo >> Makefile", both), both);
  EXPECT_EQ(picked("touch flags.cmake", both), both);
  EXPECT_EQ(picked("strip one.so && echo >> src/two.c", both), both);
  const std::vector<std::string> mixed{"two.so", "right.py:attention", "torch:flash"};
  EXPECT_EQ(picked("echo >> src/two.c", mixed), mixed);
}

TEST_F(Changes, TheGateRunsWhatWasPickedAndSaysWhenThatIsNothing) {
  expect(0, kGate + "one.so two.so --update &&" + kCommit);
  const std::string gate = "WRONG=1" + kGate + "--out out --changed-since ";
  EXPECT_THAT(expect(0, "echo >> README.md;" + gate + "HEAD"), HasSubstr("NO KERNEL WAS RUN"));
  EXPECT_THAT(read("out/report.md"), HasSubstr("no kernel was run"));
  expect(0, "touch out/measurements.jsonl");  // as a run with --previous leaves it
  EXPECT_THAT(expect(1, "echo >> src/two.c;" + gate + "HEAD"),
              AllOf(HasSubstr("FAILED two.so"), HasSubstr("one.so is untouched")));
  EXPECT_THAT(expect(1, gate + "nowhere"),
              AllOf(HasSubstr("every kernel runs"), HasSubstr("FAILED one.so")));
}

TEST_F(Changes, APluginRunsUnlessItIsTheRecordedBuild) {
  const std::vector<std::string> both{"one.so", "two.so"};
  EXPECT_THAT(picked(compile("one") + "&&" + compile("two", "-g"), both), IsEmpty());
  EXPECT_THAT(picked(compile("two", "-O2 -ffast-math"), both), ElementsAre("two.so"));
  expect(0, "mkdir gen && echo 'int tile;' | " C_COMPILER " -shared -x c - -o gen/helper.so &&" +
                compile("one", "-Wl,--no-as-needed gen/helper.so"));
  EXPECT_THAT(picked("true", both), ElementsAre("one.so"));
}

TEST_F(Changes, APythonKernelRunsIfGitCannotSeeAllOfIt) {
  const Scratch outside;
  const std::string far = outside.write("far.py", "");
  scratch.write("gen/k.py", "");
  EXPECT_THAT(picked("true", {"left.py:f", "right:f", "lib.masks:f"}), IsEmpty());
  for (const std::string& name : {std::string("gen/k.py:f"), far + ":f", std::string("gen.k:f"),
                                  std::string("torch:flash"), std::string("flash")})
    EXPECT_THAT(picked("true", {name}), ElementsAre(name));

  const std::vector<std::string> both{"left.py:f", "right.py:f"};
  const auto with_line = [&](const std::string& line) {
    scratch.write("right.py", line + "\n");
    expect(0, kCommit);
    return picked("true", both);
  };
  scratch.write("made.py", "");
  scratch.write("elsewhere/einops.py", "");
  std::filesystem::create_symlink(far, scratch / "linked.py");
  for (const char* line :
       {"import made", "from gen import k", "import math, einops", "import linked", "import os",
        "def f():\n    if x: from flash_attn.ops import f", "import math, \\\n  triton",
        "TILE = int(open('tile.txt').read())", "s = '#'; w = torch.load('w.pt')"})
    EXPECT_THAT(with_line(line), ElementsAre("right.py:f")) << line;
  EXPECT_THAT(with_line("import math, torch.nn as nn  # open(\nx = tl.load(p)"), IsEmpty());

  EXPECT_THAT(picked("touch lib/_C.abi3.so", both), ElementsAre("left.py:f"));
  EXPECT_THAT(picked("rm lib/*.so && git update-index --assume-unchanged right.py", both),
              ElementsAre("right.py:f"));
}

TEST_F(Changes, AKernelInASubmoduleRuns) {
  scratch.write("sub/k.py", "");
  expect(0, "(cd sub && git init -q &&" + kCommit + ") &&" + kCommit);
  EXPECT_THAT(picked("true", {"sub/k.py:f", "left.py:f"}), ElementsAre("sub/k.py:f"));
  EXPECT_THAT(picked("git config diff.ignoreSubmodules all && echo >> sub/k.py", {"left.py:f"}),
              ElementsAre("left.py:f"));
}

TEST_F(Changes, AKernelRunsIfTheBaselineHasOtherVersionsOrNoRecord) {
  expect(0, kGate + "one.so --update");
  const std::string gate = "&&" + kCommit + "&&" + kGate + "--changed-since HEAD ";
  EXPECT_THAT(expect(3, "true" + gate + "one.so two.so"),
              AllOf(HasSubstr("one.so is untouched"), HasSubstr("two.so runs")));
  EXPECT_THAT(expect(0, R"(sed -i 's/versions = {}/versions = { cuda = "1" }/' base.toml)" + gate),
              HasSubstr("one.so runs"));
}

}  // namespace
}  // namespace attncheck::test
