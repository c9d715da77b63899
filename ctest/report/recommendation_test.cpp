// The recommended atol holds on fresh seeds, and is offered only where the results can back it.
#include "ctest/report/adjustable.hpp"

namespace attncheck::test {
namespace {

using testing::HasSubstr;

const std::string kNormal = " --where 'inputs=normal scale=default' ";
const std::string kVerify = "attncheck verify --property accuracy ";

class Recommended : public WithAdjustableKernel {
 protected:
  // A column of the CSV, by tensor, for a run of one dtype.
  std::map<std::string, std::string> column(const std::string& folders, const std::string& name,
                                            const std::string& inputs = "normal") {
    // Only quoted cells hold commas.
    const auto lines = split(
        expect(0, "attncheck report --format csv " + folders + R"( | sed 's/"[^"]*"/text/g')"),
        "\n");
    const auto names = split(lines.at(0), ",");
    std::map<std::string, std::string> cells;
    for (const auto& line : lines) {
      const auto row = split(line, ",");
      if (row.at(3) == inputs)
        cells[row.at(5)] = row.at(std::ranges::find(names, name) - names.begin());
    }
    return cells;
  }

  std::string of_output(const std::string& folders, const std::string& inputs = "normal") {
    return column(folders, "recommended_atol", inputs).at("o");
  }
};

TEST_F(Recommended, FromSevenCasesHoldsOnTwentyFreshSeedsWhereTheMeasuredAtolDoesNot) {
  for (const std::string kernel : {"fp32", "tensor_core"}) {
    const std::string run =
        kVerify + "'" ROUNDING_KERNELS ":" + kernel + "' --dtype bf16 --cases 7" + kNormal;
    expect(0, run + "--out table && for i in $(seq 20); do " + run + "--seed $i --out " + kernel +
                  "-$i || exit; done");
    const auto needed = column(kernel + "-*", "atol");
    const auto measured = column("table", "atol");
    const auto recommended = column("table", "recommended_atol");
    ASSERT_EQ(needed.size(), 5U);
    for (const auto& [tensor, atol] : needed)
      EXPECT_LE(std::stod(atol), std::stod(recommended.at(tensor))) << kernel << " " << tensor;
    EXPECT_GT(std::stod(needed.at("o")), std::stod(measured.at("o"))) << kernel;
    // bf16's epsilon is 7.8e-3, and tensor cores' rounded weights allow some ten times that.
    EXPECT_LT(std::stod(recommended.at("o")), kernel == "fp32" ? 7.8e-3 : 0.2)
        << "too wide to be of use";
    expect(0, "rm -r table");
  }
}

TEST_F(Recommended, IsTheSameInEveryFormat) {
  expect(0, kVerify + "k.so --cases 10" + kNormal + "--out a");
  const std::string atol = of_output("a");
  for (const std::string format : {"terminal", "markdown", "junit", "html"})
    EXPECT_THAT(expect(0, "attncheck report a --format " + format), HasSubstr(atol)) << format;
  const std::string json = expect(0, "attncheck report a --format json");
  const std::string key = "\"recommended_atol\":";
  EXPECT_EQ(std::stod(json.substr(json.find(key) + key.size())), std::stod(atol));
}

TEST_F(Recommended, OneVastBoundDoesNotWidenItButOneLargeErrorDoes) {
  expect(0, kVerify + "k.so --cases 20" + kNormal + "--out a");
  expect(0, R"(sed -i '1s/"bound_atol":[^,}]*/"bound_atol":90/' a/results.jsonl)");
  EXPECT_LT(std::stod(of_output("a")), 1e-3);
  expect(0, R"(sed -i '1s/"atol":[^,]*/"atol":0.5/' a/results.jsonl)");
  EXPECT_EQ(of_output("a"), "4.0e+00");
}

TEST_F(Recommended, NarrowsABoundOfWhichTheKernelUsesLittle) {
  expect(0, kVerify + "k.so --cases 10" + kNormal + "--out a");
  expect(0,
         R"(sed -i 's/"rms_bound":.*/"rms_bound":1,"atol":0,"bound_atol":2}}}/' a/results.jsonl)");
  EXPECT_NEAR(std::stod(of_output("a")), 2 * 1e-3 * 1.8, 8e-4);
  expect(0, R"(sed -i 's/"rms":[^,]*/"rms":0.1/' a/results.jsonl)");
  EXPECT_EQ(of_output("a"), "3.6e+00");
}

TEST_F(Recommended, IsWithheldForFewCasesVariedInputsAndResultsWithoutBounds) {
  expect(0, kVerify + "k.so --cases 4" + kNormal + "--out few && cp -r few copy");
  EXPECT_EQ(of_output("few copy"), "few cases");
  expect(0, kVerify + "k.so --cases 20 --where 'inputs=peaked,uniform scale=default' --out varied");
  EXPECT_EQ(of_output("varied", "ordinary"), "varied inputs");
  expect(0, kVerify + "k.so --cases 20" + kNormal + "--out old");
  const auto measured = column("old", "atol");
  expect(0, R"(sed -i 's/,"bound_atol":[^,}]*//' old/results.jsonl)");
  EXPECT_EQ(of_output("old"), "no bounds");
  EXPECT_EQ(column("old", "atol"), measured);
}

}  // namespace
}  // namespace attncheck::test
