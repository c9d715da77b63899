// An operator that is defined at run time from JSON, with an integer input and an update in place.
#include <gmock/gmock.h>

#include <nlohmann/json.hpp>

#include "ctest/support/command.hpp"
#include "fixtures/errors.hpp"
#include "fixtures/inputs.hpp"
#include "fixtures/signature_json.hpp"
#include "fixtures/text.hpp"
#include "runner/find_kernels.hpp"
#include "runner/runner.hpp"

namespace attncheck::test {
namespace {

using nlohmann::json;
using testing::HasSubstr;
using testing::ThrowsMessage;

json described() {
  return json::parse(R"({
    "name": "swap_slots",
    "dimensions": [{"name": "b", "axis": "batch", "fallback": "1"},
                   {"name": "h", "axis": "head", "fallback": "1"},
                   {"name": "t", "axis": "token"}, {"name": "n", "axis": "token"},
                   {"name": "d", "axis": "channel"}],
    "operands": [
      {"name": "v", "dimensions": ["b", "t", "h", "d"], "role": "value"},
      {"name": "slot", "dimensions": ["b", "t"], "dtype": "int32", "indexes": "n"},
      {"name": "cache", "dimensions": ["b", "n", "h", "d"]},
      {"name": "o", "dimensions": ["b", "t", "h", "d"], "role": "output"},
      {"name": "new_cache", "dimensions": ["b", "n", "h", "d"], "role": "output",
       "updates": "cache"}],
    "constraints": "n>=1"})");
}

Expected exactly(const Array& value) {
  return {.value = value,
          .sigma = Array(value.shape),
          .systematic = Array(value.shape),
          .coherence = std::vector<float>(value.rows())};
}

// Each token in turn takes what its slot of the cache holds, and leaves its own value there.
struct SwapSlots : Operator {
  SwapSlots() : Operator(described().get<Signature>()) {}

  [[nodiscard]] Expectations evaluate(const Case& /*c*/, const Arrays& inputs,
                                      const Numerics& /*numerics*/,
                                      int /*threads*/) const override {
    Array o = inputs.at("v");
    Array cache = inputs.at("cache");
    for (int64_t i = 0; i < o.size(); ++i) {
      const auto [b, t, h, d] = unflatten(o.shape, i);
      std::swap(o.values[i], cache[{b, int64_t(inputs.at("slot")[{b, t}]), h, d}]);
    }
    return {{"o", exactly(o)}, {"new_cache", exactly(cache)}};
  }
};

Summary verified(const std::string& name) {
  static const SwapSlots op;
  static const bool added = (add_operator(op), true);
  const Kernel kernel =
      find_kernels({.name = std::string(SLOT_KERNELS) + ":" + name, .executable = executable()})
          .at(0);
  EXPECT_TRUE(added && kernel.op == &op);
  return verify(kernel, {.cases = 150, .max_failures = 3, .execution = {.threads = 2}});
}

TEST(AddedOperator, PassesARightKernelInEveryPropertyThatApplies) {
  const Summary summary = verified("right");
  EXPECT_EQ(summary.cases.failed, 0) << summary.failures.at(0).result.c.line() << ": "
                                     << summary.failures.at(0).result.findings[0].message;
  EXPECT_GT(summary.cases.passed, 100);
  EXPECT_THAT(summary.inapplicable, testing::ElementsAre("mixed_dtype", "dropout", "workloads"));
}

TEST(AddedOperator, ShowsTheReferenceTheIndicesAndJudgesTheWholeUpdate) {
  for (const auto& [kernel, tensor] : {std::pair{"ignores_indices", "o"},
                                       {"keeps_cache", "new_cache"},
                                       {"clears_neighbour", "new_cache"}}) {
    const Summary summary = verified(kernel);
    ASSERT_FALSE(summary.failures.empty()) << kernel;
    EXPECT_THAT(summary.failures[0].result.findings,
                testing::Contains(testing::Field(&Finding::tensor, tensor)))
        << kernel;
  }
}

// A field that the JSON lost would change a case's line, its tensors or their values.
TEST(SignatureJson, HoldsEverySignatureWhole) {
  for (const Operator* op : operators()) {
    const auto read = json::parse(json(op->signature).dump()).get<Signature>();
    EXPECT_EQ(case_keys(read), case_keys(op->signature));
    Kernel kernel{.op = op, .options = names_of(read.options), .has_backward = true};
    kernel.options.emplace_back("fp8");
    for (int index = 0; index < 8; ++index) {
      const auto drawn = generate(kernel, find_property("memory"), {}, 1, index);
      if (!drawn) FAIL() << "no case of " << op->signature.name;
      const Case& c = *drawn;
      const Case copy = parse_case(read, split(c.line().substr(read.name.size())));
      EXPECT_EQ(copy.line(), c.line());
      const Arrays inputs = make_inputs(copy);
      for (const auto& [name, array] : make_inputs(c)) {
        EXPECT_EQ(difference(inputs.at(name), array).count, 0) << c.line() << ": " << name;
        EXPECT_EQ(shown_order(copy, copy.operand(name), "bhtd"),
                  shown_order(c, c.operand(name), "bhtd"));
      }
    }
  }
}

TEST(SignatureJson, NamesWhatIsWrongWithOne) {
  const auto refuses = [](const char* place, const json& value, const char* words) {
    json changed = described();
    changed[json::json_pointer(place)] = value;
    EXPECT_THAT([&] { changed.get<Signature>(); }, ThrowsMessage<UsageError>(HasSubstr(words)));
  };
  refuses("/operands/4/update", "cache", "/operands/4/update");
  refuses("/operands/0/role", "values", "/operands/0/role");
  refuses("/operands/0/dimensions/1", "tq", "unknown dimension 'tq'");
  refuses("/operands/0/maker", "gates", "did you mean 'gate'");
  refuses("/operands/0/needs", {"causal"}, "unknown key 'causal'");
  refuses("/operands/1/role", "index", "an integer input is an int32 parameter");
  refuses("/operands/1/indexes", "", "needs `indexes` or a `maker`");
  refuses("/operands/4/updates", "v", "an earlier input of its own shape");
  refuses("/dimensions", 3, "this is no signature");
  EXPECT_THROW(add_operator(find_operator("gla")), UsageError);
}

}  // namespace
}  // namespace attncheck::test
