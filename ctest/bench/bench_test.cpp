// bench: what it counts, what it compares, and which kernels get no time.
#include <gmock/gmock.h>

#include <algorithm>

#include "ctest/support/command.hpp"
#include "fixtures/errors.hpp"
#include "fixtures/text.hpp"
#include "properties/judge/parts.hpp"
#include "runner/find_kernels.hpp"
#include "runner/runner.hpp"
#include "runner/timing/cost.hpp"
#include "runner/timing/measure.hpp"

namespace attncheck::test {
namespace {

using testing::ContainsRegex;
using testing::HasSubstr;

const std::string kTimed = TIMED_KERNELS ":";
const std::string kBroken = BROKEN_KERNELS ":";
const std::string kSmall = "softmax_attention tq=16 d=8 dtype=fp32";
const MeasureOptions kQuick{.seconds = 0};
const MeasureOptions kLeastSample{.seconds = 0, .budget = 1};

Kernel find(const std::string& name, const std::string& device = "host") {
  return find_kernels({.name = name, .executable = executable(), .device = device}).at(0);
}

Measurement measure(const std::string& name, const std::string& line,
                    const MeasureOptions& options = kQuick) {
  const Kernel kernel = find(name);
  WorkerPool pool(kernel.command, 1);
  return Workload(parse_case(line), options).measure(kernel, pool);
}

Ran bench(const std::string& arguments) {
  return shell("attncheck bench --device host --time 0 " + arguments);
}

Timing cost(const std::string& line, bool backward = false) {
  return cost_of(parse_case(line), backward, false);
}

TEST(BenchCost, CountsAttendedPairsAndStates) {
  const std::string shape = "softmax_attention b=16 hq=32 hkv=8 tq=2048 d=128";
  const double each = 4.0 * 16 * 32 * 128;
  EXPECT_EQ(cost(shape).flops, each * 2048 * 2048);
  EXPECT_EQ(cost(shape, true).flops, 2.5 * each * 2048 * 2048);
  EXPECT_EQ(cost(shape + " causal=top_left").flops, each * 2048 * 2049 / 2);
  EXPECT_EQ(cost(shape + " window_left=1 window_right=0").flops, each * (2 * 2048 - 1));
  EXPECT_EQ(cost("softmax_attention tq=2 tk=10 d=8 dv=4 causal=bottom_right").flops, 2 * 19 * 12);
  EXPECT_EQ(cost("gla b=2 h=3 t=100 d=16 dv=32").flops, 4 * 2 * 3 * 100 * 16 * 32);
  EXPECT_EQ(cost("hgrn b=2 t=100 d=16 varlen=packed lengths=10/30").flops, 4 * 40 * 16);
}

TEST(BenchCost, CountsOnlyTheCacheRowsInUse) {
  const std::string cache = "softmax_attention b=2 tq=1 tk=1000 d=64 grad=none";
  const double row = 64 * 2;
  EXPECT_EQ(cost(cache).bytes, (4 + 4000) * row);
  EXPECT_EQ(cost(cache + " varlen=padded lengths_k=10/30").bytes, (4 + 80) * row + 16);
  EXPECT_EQ(cost(cache + " window_left=9").bytes, (4 + 40) * row);
  EXPECT_EQ(cost(cache + " k.dtype=q8_0").bytes, (4 + 2000) * row + 2000 * 68);
  EXPECT_EQ(cost("softmax_attention tq=10 d=64", true).bytes, 80 * row);
}

TEST(BenchSample, CutsOnlyWhereResultsComeApart) {
  const auto last = [](const std::string& line) {
    return choose_parts(parse_case(line), 1).back().name;
  };
  EXPECT_EQ(last("softmax_attention b=3 hq=8 hkv=2 tq=9 d=8"), "sequence 2, heads 4 to 7");
  EXPECT_EQ(last("softmax_attention b=3 hq=8 tq=9 d=8 sinks=yes"), "head 7");
  EXPECT_EQ(last("softmax_attention b=3 hq=8 tq=9 d=8 bias=shared"), "");
  EXPECT_EQ(last("retention b=3 h=4 t=9 d=8"), "sequence 2");
}

// Options, layouts and lengths as `verify` draws them.
TEST(BenchSample, PassesRightKernelsOnTheirParts) {
  int sampled = 0;
  for (const std::string& name : bundled_kernel_names()) {
    Kernel kernel;
    try {
      kernel = find(name);
    } catch (const EnvironmentError&) {
      continue;  // it runs only on a GPU
    }
    WorkerPool pool(kernel.command, 1);
    const bool paired = kernel.op->signature.ragged.size() == 2;
    const Plan plan{.properties = {"accuracy", "layout"},
                    .where = paired ? "b=2,3 tq>=1 tq<=24 tk<=40 d<=32 dv<=32 dropout=0" : "b=2,3"};
    for (const auto& [property, c] : draw_cases(kernel, plan, 3)) {
      if (tokens_in(c) == 0 || kernel.op->work(c) > 1e6) continue;
      if (c.meets({"pool"})) {
        EXPECT_THROW(Workload(c, kLeastSample).measure(kernel, pool), UsageError) << c.line();
        continue;
      }
      const Measurement m = Workload(c, kLeastSample).measure(kernel, pool);
      EXPECT_FALSE(is_failure(m)) << name << " at " << c.line() << ": " << m.reason;
      sampled += m.cell == Cell::timed && m.compared < 1;
    }
  }
  EXPECT_GT(sampled, 10);
}

TEST(BenchSample, ComparesTheLastPartAndLooksAtTheRest) {
  const std::string line = "softmax_attention b=3 hq=4 tq=90 d=8 dtype=fp32";
  const Measurement right = measure(kTimed + "right", line, kLeastSample);
  ASSERT_EQ(right.cell, Cell::timed) << right.reason;
  EXPECT_GT(right.compared, 0);
  EXPECT_LT(right.compared, 2.0 / 12);
  EXPECT_NEAR(right.zeroed + right.compared, 2.0 / 12, 1e-9);
  EXPECT_THAT(measure(kTimed + "wrong_at_the_end", line, kLeastSample).reason,
              HasSubstr("o: within sequence 2, head 3: 8 of"));
  EXPECT_EQ(measure(kTimed + "nan_in_the_middle", line, kLeastSample).reason,
            "o: NaN or infinite, first at [b=1 t=89 h=2 d=0]");
  EXPECT_EQ(
      measure(kTimed + "right", line, {.seconds = 0, .check_all = true, .budget = 1}).compared, 1);
}

TEST(Bench, TimesEachPassAlone) {
  const Measurement m = measure(kTimed + "sleeps", kSmall);
  const auto forward = m.forward.value_or(Timing{}).seconds;
  const auto backward = m.backward.value_or(Timing{}).seconds;
  ASSERT_GE(std::min(forward.size(), backward.size()), 5);
  EXPECT_GE(std::ranges::min(forward), 0.02);
  EXPECT_GE(std::ranges::min(backward), 0.002);
  EXPECT_LT(std::ranges::min(backward), 0.02);
  EXPECT_EQ(m.clock, "host");
}

TEST(Bench, SeesWorkspaceAndWhatAKernelAllocates) {
  const auto beyond_tensors = [](const std::string& name) {
    const Timing timing = measure(kTimed + name, kSmall).backward.value_or(Timing{});
    return (timing.peak_bytes.value_or(-1e9) - timing.tensor_bytes) / 0x1p20;
  };
  EXPECT_NEAR(beyond_tensors("right"), 0, 0.5);
  EXPECT_NEAR(beyond_tensors("quadratic"), 1, 0.5);
  EXPECT_NEAR(beyond_tensors("allocates"), 16, 2);
  EXPECT_NEAR(beyond_tensors("keeps"), 16, 2);
}

TEST(Bench, CountsSleepAgainstCpuTime) {
  const Measurement m =
      measure(kTimed + "sleeps", kSmall + " grad=none", {.seconds = 0, .cpu_time = true});
  ASSERT_EQ(m.clock, "cpu") << m.reason;
  EXPECT_GT(m.forward.value_or(Timing{}).median(), 0.01);
}

TEST(Bench, GivesNoTimeToAResultThatWasKept) {
  const Measurement m = measure(kTimed + "caches", kSmall);
  EXPECT_THAT(m.reason, HasSubstr("it passes in a fresh process, but not after other calls: o: "));
  EXPECT_EQ(shell(m.reproduce).status, 1);
}

TEST(Bench, GivesNoTimeWithoutAPass) {
  const Measurement rested = measure(kTimed + "rests", kSmall);
  EXPECT_THAT(rested.reason, HasSubstr("it passed once, but not when repeated: o: "));
  const Ran again = shell(rested.reproduce);
  EXPECT_EQ(again.status, 1) << again;
  for (const auto& [m, cell] : std::vector<std::pair<Measurement, Cell>>{
           {rested, Cell::failed},
           {measure(kTimed + "wrong_at_first", kSmall), Cell::failed},
           {measure(kBroken + "hangs", kSmall, {.execution = {.timeout = 0.2}}), Cell::too_slow},
           {measure("flash", "softmax_attention tq=16 d=64 inputs=subnormal"), Cell::weak},
           {measure("plain", "softmax_attention b=4096 hq=64 tq=32768 d=128"), Cell::too_large}}) {
    EXPECT_EQ(to_string(m.cell), to_string(cell)) << m.kernel << ": " << m.reason;
    EXPECT_FALSE(m.forward || m.backward) << m.kernel;
  }
}

TEST(Bench, TakesEitherCausalAlignmentOnlyAtEqualLengths) {
  const std::string line = kSmall + " causal=bottom_right";
  EXPECT_EQ(measure(kTimed + "top_left", line).cell, Cell::timed);
  EXPECT_EQ(measure(kTimed + "top_left", line + " tk=17").cell, Cell::unsupported);
}

TEST(BenchCommand, GoesOnPastEveryKindOfCell) {
  const Scratch scratch;
  const Ran ran = bench(
      join({kTimed + "right", kTimed + "quadratic", kBroken + "crashes", kBroken + "drops_last_key",
            kBroken + "refuses",
            "--case d=8 --length 64,32,16 --memory-limit 2MiB --timeout 1m --out", scratch / "out"},
           " "));
  EXPECT_EQ(ran.status, 1) << ran;
  for (const char* row :
       {"64 [^\n]*quadratic +out of memory\n", "32 [^\n]*quadratic [^\n]* not timed",
        "16 [^\n]*quadratic [^\n]*x [^\n]*x [^\n]* 100%\n", "32 [^\n]*crashes +crashed\n",
        "16 [^\n]*crashes [^\n]* 100%\n", "16 [^\n]*drops_last_key +failed\n",
        "16 [^\n]*refuses +unsupported\n",
        "attncheck repro [^\n]*drops_last_key[^\n]* --timeout 60\n",
        "a large copy on host moves"}) {
    EXPECT_THAT(ran.out, ContainsRegex(row));
  }
  EXPECT_EQ(read_lines(scratch / "out/measurements.jsonl").size(), 15);
  EXPECT_THAT(read_file(scratch / "out/report.md"), HasSubstr("out of memory"));
  EXPECT_EQ(attncheck({"report", scratch / "out"}).status, 1);
  EXPECT_EQ(bench(kTimed + "quadratic --case d=8 --length 64,16 --memory-limit 2MiB").status, 0);
  const Ran cramped = bench(kTimed + "right --case 'tq=16 d=8' --memory-limit 1KiB");
  EXPECT_EQ(cramped.status, 3);
  EXPECT_THAT(cramped.out, HasSubstr("the limit is 1.00 KiB"));
}

TEST(BenchCommand, TheReportsSayHowLittleWasCompared) {
  const Scratch scratch;
  const Ran ran =
      bench(kTimed + "right --case 'tq=64 d=8 sample=4' --out " + std::string(scratch / "out"));
  EXPECT_EQ(ran.status, 0) << ran;
  for (const std::string& text :
       {ran.out, read_file(scratch / "out/report.md"), read_file(scratch / "out/report.html"),
        read_file(scratch / "out/junit.xml")}) {
    EXPECT_THAT(text, ContainsRegex("[ \"]25%"));
    EXPECT_THAT(text, HasSubstr("sampling left 75% of the upstream gradient 0"));
  }
  EXPECT_THAT(bench(kTimed + "right --case 'tq=7 d=8 sample=100'").out, HasSubstr("left 86%"));
}

TEST(BenchCommand, ACellThatIsTooSlowIsNoPass) {
  const Scratch scratch;
  const Ran ran = bench(kBroken + "hangs --case d=8 --length 2,16 --timeout 0.5s --out " +
                        std::string(scratch / "out"));
  EXPECT_EQ(ran.status, 3) << ran;
  EXPECT_THAT(ran.out, HasSubstr("1 cell timed, 1 too slow"));
  EXPECT_EQ(attncheck({"report", scratch / "out"}).status, 3);
}

TEST(BenchCommand, ReplacesOnlyItsOwnResults) {
  const Scratch scratch;
  const std::string words = kTimed + "right --out " + std::string(scratch / "out");
  for (int i = 0; i < 2; ++i) EXPECT_EQ(bench(words + " --case 'tq=4 d=8'").status, 0);
  std::filesystem::remove_all(scratch / "out");
  shell("attncheck verify --cases 1 --property accuracy --where 'tq<=8 tk<=8' " + words);
  EXPECT_EQ(bench(words + " --case 'tq=4 d=8'").status, 2);
  EXPECT_EQ(read_lines(scratch / "out/results.jsonl").size(), 1);
}

TEST(BenchCommand, CrossesItsLists) {
  const auto rows = [](const std::string& arguments) {
    std::vector<std::string> all;
    for (const auto& line : split(bench("--memory-limit 1B " + arguments).out, "\n")) {
      const auto words = split(line);
      if (line.starts_with(" ") && line.ends_with("out of memory"))
        all.push_back(words[0] + "x" + words[1]);
      if (const size_t end = line.find("  on host"); end < line.size())
        all.push_back(line.substr(0, end));
    }
    return join(all, ", ");
  };
  EXPECT_EQ(rows("plain --case d=8 --tokens 2k --length 512..2k --sweep causal=none,top_left"),
            "softmax_attention d=8 dtype=bf16, 4x512, 2x1024, 1x2048, "
            "softmax_attention d=8 dtype=bf16 causal=top_left, 4x512, 2x1024, 1x2048");
  EXPECT_EQ(rows("decode_fp32 --batch 3 --length 100"),
            "softmax_attention hq=2 tq=1 d=32 dtype=bf16 grad=none, 3x100");
  EXPECT_EQ(rows("chunk_gla --case 'gla b=2 t=5 d=16' --case 't=7 d=16' --forward-only"),
            "gla d=16 dtype=bf16 grad=none, 2x5, 1x7");
}

TEST(BenchCommand, RefusesBadInputWithItsCause) {
  for (const auto& [arguments, cause] : std::map<std::string, std::string>{
           {"--length 8..4", "give sizes from 1"},
           {"--batch 2 --tokens 1k", "in place of --batch"},
           {"--sweep causal", "give a key and values"},
           {"--sweep d=16 --sweep d=32", "two flags set d"},
           {"--sweep b=1,2 --batch 3", "two flags set b"},
           {"--case tq=4 --case 'gla t=4'", "none of the kernels takes it"},
           {"--sweep casual=none", "did you mean 'causal'"},
           {"--case 'tq=4 tk=4' --length 8", "nothing to set"},
           {"--case 'gla t=4'", "no --case is of that operator"},
           {"--case 'tq=4 dropout=0.1'", "with dropout cannot be timed"},
           {"--case tq=0", "no token"},
           {"--memory-limit 24", "such as 512MiB"}}) {
    const Ran ran = bench("plain " + arguments);
    EXPECT_EQ(ran.status, 2) << arguments << ": " << ran;
    EXPECT_THAT(ran.err, HasSubstr(cause));
  }
}

}  // namespace
}  // namespace attncheck::test
