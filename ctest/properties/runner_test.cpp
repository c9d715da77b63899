// What kernels share in a run, and that neither sharing nor shards change a result.
#include "runner/runner.hpp"

#include <gmock/gmock.h>

#include <mutex>
#include <set>

#include "ctest/support/command.hpp"
#include "fixtures/errors.hpp"
#include "fixtures/text.hpp"
#include "properties/cache.hpp"
#include "reference/softmax/operator.hpp"
#include "runner/find_kernels.hpp"
#include "runner/results/results_file.hpp"

namespace attncheck::test {
namespace {

std::mutex counting;
std::vector<std::string> evaluated;  // case lines

// Softmax attention, which notes each case that it evaluates.
struct CountingOperator : Operator {
  CountingOperator()
      : Operator(softmax_attention().signature, softmax_attention().equivalent_names) {}

  [[nodiscard]] Expectations evaluate(const Case& c, const Arrays& inputs, const Numerics& numerics,
                                      int threads) const override {
    {
      const std::lock_guard lock(counting);
      evaluated.push_back(c.line());
    }
    return softmax_attention().evaluate(c, inputs, numerics, threads);
  }
  [[nodiscard]] double number(const Case& c, const Option& option) const override {
    return softmax_attention().number(c, option);
  }
  [[nodiscard]] double work(const Case& c) const override { return softmax_attention().work(c); }
  [[nodiscard]] std::vector<int64_t> future(const Case& c, const Operand& operand,
                                            int64_t query) const override {
    return softmax_attention().future(c, operand, query);
  }
  [[nodiscard]] std::vector<Equivalent> equivalents(const Case& c) const override {
    return softmax_attention().equivalents(c);
  }
  [[nodiscard]] Array observe(const Case& c, const Arrays& inputs,
                              const RunKernel& run) const override {
    return softmax_attention().observe(c, inputs, run);
  }
};

const Operator& counting_operator() {
  static const CountingOperator op;
  return op;
}

Kernel load(const std::string& name) {
  Kernel kernel = find_kernels({.name = name, .executable = executable(), .device = "host"}).at(0);
  kernel.op = &counting_operator();
  return kernel;
}

Case small_case(const std::string& keys) {
  return parse_case(counting_operator().signature, split("tq=9 tk=20 d=16 " + keys));
}

Plan small_plan() {
  return {.where = "b<=2 hq<=2 tq<20 tk<40 d<=32 dv<=32",
          .cases = 48,
          .shrink_seconds = 0,
          .execution = {.threads = 3}};
}

// Only a run's first failure is stored with its heat maps.
std::string without_heat(std::string line) {
  for (size_t at = 0; (at = line.find("\"heat\":")) != std::string::npos;) {
    line.erase(at, line.find("]]", at) + 3 - at);
  }
  return line;
}

struct Record {
  std::map<std::string, std::map<int64_t, std::string>> lines;  // by kernel and index
  std::set<std::string> compared;                               // case lines
  std::set<std::string> properties;
  int evaluations = 0;
  int references = 0;  // different ones, with those of the later calls of `history`
};

Record run(const std::vector<Kernel>& kernels, const Plan& plan) {
  const Scratch scratch;
  make_folder(scratch / "out");
  ResultsFolder folder(scratch / "out", {}, kernels);
  folder.open();
  Record record;
  std::vector<std::string*> places;
  const auto add = [&](const Result& result, double /*progress*/) {
    folder.add(result);
    places.push_back(&record.lines[result.kernel][result.index]);
    if (!result.tensors.empty()) record.compared.insert(result.c.line());
    record.properties.insert(result.property);
  };
  std::vector<Task> tasks;
  tasks.reserve(kernels.size());
  for (const Kernel& kernel : kernels) tasks.push_back({kernel, plan, {.on_result = add}});
  evaluated.clear();
  verify(tasks);
  record.evaluations = int(evaluated.size());
  record.references = int(std::set(evaluated.begin(), evaluated.end()).size());
  const auto lines = read_lines(scratch / "out/results.jsonl");
  for (size_t i = 0; i < places.size(); ++i) *places[i] = without_heat(lines.at(i));
  return record;
}

TEST(Sharing, KernelsOfOneProfileHaveOneReferenceAndTheirOwnResults) {
  const std::vector kernels{load("flash"), load("plain"), load("flash_deterministic")};
  const Record together = run(kernels, small_plan());
  std::vector<int> alone;
  for (const Kernel& kernel : kernels) {
    const Record own = run({kernel}, small_plan());
    EXPECT_EQ(own.properties.size(), all_properties().size() - 2) << "no sanitizer, and no model";
    EXPECT_EQ(own.evaluations, own.references) << "once, whatever the property";
    EXPECT_EQ(together.lines.at(kernel.name), own.lines.at(kernel.name));
    alone.push_back(own.evaluations);
  }
  EXPECT_GT(alone[2], 40);
  EXPECT_EQ(together.evaluations, alone[0] + alone[1]);
}

TEST(Sharing, KernelsStayInStepWhereAPropertyDoesNotApply) {
  std::vector kernels{load("flash"), load("flash_deterministic")};
  kernels[1].domain.push_back(parse_where(kernels[1].op->signature, "dropout=0").at(0));
  const Record together = run(kernels, small_plan());
  EXPECT_EQ(together.evaluations, together.references);
  EXPECT_LT(together.compared.size(), 80);
}

TEST(Sharing, AKernelThatStopsDoesNotStopAnother) {
  const std::vector kernels{load(BROKEN_KERNELS ":drops_last_key"), load(ROUNDING_KERNELS ":fp32")};
  Plan plan = small_plan();
  plan.max_failures = 2;
  const Record together = run(kernels, plan);
  EXPECT_LT(together.lines.at(kernels[0].name).size(), 10);
  EXPECT_EQ(together.lines.at(kernels[1].name).size(), plan.cases);
  for (const Kernel& kernel : kernels) {
    EXPECT_EQ(together.lines.at(kernel.name), run({kernel}, plan).lines.at(kernel.name));
  }
}

// The script runs before each of its workers, and ends the worker where it fails.
Kernel load_after(const std::string& name, const std::string& script) {
  Kernel kernel = load(name);
  kernel.command.insert(kernel.command.begin(), {"sh", "-c", script + R"( && exec "$@")", "sh"});
  return kernel;
}

TEST(Sharing, AKernelThatNoLongerLoadsCostsNoOtherItsVerdict) {
  const Scratch scratch;
  const Kernel once = load_after(BROKEN_KERNELS ":crashes", "mkdir " + scratch / "loaded");
  const Kernel right = load(ROUNDING_KERNELS ":fp32");
  // With one case it cannot be loaded to confirm the crash, and with two for the second case.
  for (const int cases : {1, 2}) {
    std::filesystem::remove(scratch / "loaded");
    Plan plan{.only_given = true};
    plan.given.assign(cases, {&find_property("accuracy"), small_case("").with("tq", 21)});
    std::vector<Verdict> verdicts;
    const Observer observer{.on_end = [&](Summary& x) { verdicts.push_back(x.verdict()); }};
    EXPECT_THROW(verify({{once, plan, observer}, {right, plan, observer}}), EnvironmentError);
    EXPECT_EQ(verdicts, std::vector{Verdict::passed});
  }
}

// Each kernel's number of workers that were started.
std::vector<size_t> count_workers(const std::vector<std::string>& names, int cases) {
  const Scratch scratch;
  Plan plan{.execution = {.threads = 8}, .only_given = true};
  plan.given.assign(cases, {&find_property("accuracy"), small_case("")});
  std::vector<Kernel> kernels;
  std::vector<std::string> logs;
  for (const auto& name : names) {
    logs.push_back(scratch / std::to_string(logs.size()));
    kernels.push_back(load_after(name, "echo >> " + logs.back()));
  }
  run(kernels, plan);
  std::vector<size_t> counts(logs.size());
  std::ranges::transform(logs, counts.begin(), [](const auto& x) { return read_file(x).size(); });
  return counts;
}

TEST(Sharing, KernelsDivideTheWorkersOfOne) {
  EXPECT_THAT(count_workers(std::vector<std::string>(4, BROKEN_KERNELS ":slow"), 8),
              testing::Each(testing::Le(2)));
}

TEST(Sharing, ASlowKernelGetsTheWorkersOfAQuickOne) {
  EXPECT_GT(count_workers({BROKEN_KERNELS ":slow", ROUNDING_KERNELS ":fp32"}, 100)[0], 4);
}

TEST(Sharing, FarOffsetsThatDoNotFitTogetherRunAlone) {
  const Scratch scratch;
  setenv("ROOM", scratch.write("room", "").c_str(), 1);
  Kernel kernel = load(BROKEN_KERNELS ":needs_room");
  kernel.device = "cuda";
  Plan plan{.execution = {.threads = 4}, .only_given = true};
  plan.given.assign(3,
                    {&find_property("limits"), small_case("b=2 grad=none q.stride_b=2147483648")});
  for (const Summary& summary : verify({{kernel, plan, {}}, {kernel, plan, {}}})) {
    EXPECT_EQ(summary.cases.passed, 3);
  }
}

TEST(Sharing, AGivenCaseServesEveryPropertyAndALaterRun) {
  Plan plan{.execution = {.threads = 2, .cache = std::make_shared<Cache>(1e8)}, .only_given = true};
  for (const char* name : {"accuracy", "determinism", "memory", "invariance"}) {
    plan.given.push_back({&find_property(name), small_case("b=2")});
  }
  EXPECT_EQ(run({load("flash")}, plan).evaluations, 1);
  EXPECT_EQ(run({load("flash_deterministic")}, plan).evaluations, 0);
  EXPECT_EQ(run({load("plain")}, plan).evaluations, 1);
}

TEST(Cache, HoldsNoMoreThanItsRoom) {
  Cache cache(4e6);
  std::vector<std::weak_ptr<const Arrays>> all;
  all.reserve(30);
  for (int seed = 0; seed < 30; ++seed) {
    all.emplace_back(cache.inputs(small_case("hq=64").with("seed", seed), 1));
  }
  double bytes = 0;
  for (const auto& each : all) {
    if (const auto inputs = each.lock()) {
      for (const auto& [name, array] : *inputs) bytes += 8 * double(array.size());
    }
  }
  EXPECT_FALSE(all.back().expired());
  EXPECT_LE(bytes, 4e6);
}

TEST(Cache, TellsDropoutMasksApart) {
  Cache cache;
  const Kernel kernel{.op = &counting_operator()};
  const Case c = small_case("dropout=0.5");
  Arrays inputs = *cache.inputs(c, 1);
  inputs["keep"] = Array(c.shape(c.operand("keep")), 1);
  const auto first = cache.expected(kernel, c, inputs, 1);
  EXPECT_EQ(cache.expected(kernel, c, inputs, 1), first);
  inputs["keep"].values.back() = 0;
  EXPECT_NE(cache.expected(kernel, c, inputs, 1)->at("o").value.values,
            first->at("o").value.values);
}

std::map<int64_t, std::string> run_shards(const Kernel& kernel, Plan plan, int64_t shards) {
  std::map<int64_t, std::string> merged;
  plan.shards = shards;
  for (plan.shard = 0; plan.shard < shards; ++plan.shard) {
    Record record = run({kernel}, plan);
    for (const auto& [index, line] : record.lines[kernel.name]) {
      EXPECT_EQ(index % shards, plan.shard);
      merged[index] = line;
    }
  }
  return merged;
}

TEST(Shards, SplitGivenSanitizedAndDrawnCasesAlike) {
  // A stand-in for the tool, which runs the worker and finds nothing.
  const Scratch scratch;
  const std::string tool = scratch.write("compute-sanitizer", R"(#!/bin/sh
while [ "$2" != worker ]; do shift; done
"$@"
echo '========= ERROR SUMMARY: 0 errors'
)");
  std::filesystem::permissions(tool, std::filesystem::perms::owner_all);
  setenv("PATH", (scratch / "" + ":" + std::getenv("PATH")).c_str(), 1);
  Kernel kernel = load(ROUNDING_KERNELS ":fp32");
  kernel.device = "cuda";
  Plan plan = small_plan();
  plan.sanitized_cases = 2;
  for (const char* keys : {"b=2", "hq=2"}) {
    plan.given.push_back({&find_property("memory"), small_case(keys)});
  }
  const Record whole = run({kernel}, plan);
  EXPECT_EQ(whole.lines.at(kernel.name).size(), 52);
  EXPECT_TRUE(whole.properties.contains("sanitizer"));
  EXPECT_EQ(run_shards(kernel, plan, 3), whole.lines.at(kernel.name));
}

// Without shrinking there is no trigger, so no case is steered.
TEST(Shards, OfAFailingKernelGoOnToTheirOwnLimit) {
  const Kernel kernel = load(BROKEN_KERNELS ":reports_an_error");
  Plan plan = small_plan();
  plan.max_failures = 15;
  const auto whole = run({kernel}, plan).lines.at(kernel.name);

  plan.max_failures = 3;
  const auto stopped = run({kernel}, plan).lines.at(kernel.name);
  const auto merged = run_shards(kernel, plan, 3);
  EXPECT_LT(stopped.size(), merged.size());
  EXPECT_TRUE(std::ranges::includes(merged, stopped));
  EXPECT_TRUE(std::ranges::includes(whole, merged));
}

TEST(Shards, WithATimeEachGoesAsFarAsItGetsInTheSameSequence) {
  const Kernel kernel = load(ROUNDING_KERNELS ":fp32");
  Plan plan = small_plan();
  plan.cases = 0;
  plan.seconds = 0.1;
  const auto merged = run_shards(kernel, plan, 2);
  ASSERT_FALSE(merged.empty());
  plan.cases = merged.rbegin()->first + 1;
  plan.seconds = 0;
  EXPECT_TRUE(std::ranges::includes(run({kernel}, plan).lines.at(kernel.name), merged));
}

}  // namespace
}  // namespace attncheck::test
