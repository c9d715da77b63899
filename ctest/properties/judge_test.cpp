// The pass rule, on outputs that are the reference's own with one thing changed.
#include "properties/judge/judge.hpp"

#include <gmock/gmock.h>

#include "fixtures/inputs.hpp"

namespace attncheck {
namespace {

using testing::HasSubstr;

class Ideal {
 public:
  explicit Ideal(const std::string& keys)
      : c_(parse_case("softmax_attention " + keys)),
        numerics_(numerics_for(c_, "tensor_core")),
        expected_(operator_of(c_).evaluate(c_, make_inputs(c_), numerics_, 1)) {
    for (const auto& [name, expected] : expected_) {
      outputs.dtypes[name] = c_.dtype(c_.operand(name));
      outputs.values[name] = expected.value;
      for (double& x : outputs.values[name].values) x = info(outputs.dtypes[name]).format.round(x);
    }
  }

  Array& operator[](const std::string& name) { return outputs.values.at(name); }
  Expected& expected(const std::string& name) { return expected_.at(name); }
  [[nodiscard]] Judgement judged() const { return judge(c_, outputs, expected_, numerics_); }
  [[nodiscard]] Finding finding() const { return judged().findings.at(0); }

  template <class Change>
  void change(const std::string& name, Change change) {
    Array& array = (*this)[name];
    for (int64_t i = 0; i < array.size(); ++i) change(unflatten(array.shape, i), array.values[i]);
  }

  Outputs outputs;

 private:
  Case c_;
  Numerics numerics_;
  Expectations expected_;
};

TEST(Judge, PassesTheRoundedReference) {
  const Judgement judgement = Ideal("hq=2 tq=70 d=16").judged();
  EXPECT_TRUE(judgement.findings.empty());
  EXPECT_FALSE(judgement.weak);
  EXPECT_EQ(judgement.tensors.size(), 5);
}

// The rounded reference needs no atol at all, and a kernel at the edge of its bound needs one.
TEST(Judge, GivesAnAtolThatCoversTheBoundAndNoMore) {
  Ideal ideal("tq=70 d=16");
  const TensorError exact = ideal.judged().tensors[0];
  EXPECT_EQ(exact.atol, 0);
  const Comparison x{.got = ideal["o"], .expected = ideal.expected("o"), .dtype = DType::bf16};
  double widest = 0;
  for (int64_t i = 0; i < x.got.size(); ++i) {
    widest = std::max(widest, x.tolerance(i));
    ideal["o"].values[i] = x.expected.value.values[i] + x.tolerance(i) + x.last_rounding(i);
  }
  EXPECT_GT(ideal.judged().tensors[0].atol, 0);
  EXPECT_LE(ideal.judged().tensors[0].atol, exact.bound_atol);
  EXPECT_GE(exact.bound_atol, widest);
  EXPECT_LT(exact.bound_atol, 1.5 * widest);
}

TEST(Judge, GivesNoCreditForAnElementWhoseBoundIsNaN) {
  for (const auto part : {&Expected::sigma, &Expected::systematic}) {
    Ideal ideal("hq=2 tq=70 d=16");
    (ideal.expected("o").*part).values[600] = NAN;
    const Judgement judgement = ideal.judged();
    EXPECT_TRUE(judgement.weak);
    EXPECT_EQ(judgement.tensors[0].checked, judgement.tensors[0].elements - 1);
  }
}

TEST(Judge, FailsOneNaNOneInfinityOrOneWrongElement) {
  for (const auto& [value, symptom] : {std::pair{double(NAN), Symptom::not_finite},
                                       {INFINITY, Symptom::not_finite},
                                       {unwritten(), Symptom::unwritten},
                                       {1.5, Symptom::out_of_bound}}) {
    Ideal ideal("tq=70 d=16");
    ideal["dk"][{0, 64, 0, 7}] = value;
    EXPECT_EQ(ideal.finding().symptom, symptom);
    EXPECT_THAT(ideal.finding().message, HasSubstr("1 of 1120 elements"));
    EXPECT_THAT(ideal.finding().message, HasSubstr("[b=0 t=64 h=0 d=7]"));
  }
}

TEST(Judge, LetsALegitimateOverflowPassButNoFiniteWrongValue) {
  Ideal ideal("tq=40 d=64 dtype=fp16 do.gain=65536");
  ideal["dq"].values[0] = INFINITY;
  const Judgement judgement = ideal.judged();
  EXPECT_TRUE(judgement.findings.empty());
  EXPECT_TRUE(judgement.tensors[2].weak);
  ideal["dq"].values[0] = ideal["dq"].values[1] > 0 ? -60000 : 60000;
  EXPECT_EQ(ideal.finding().symptom, Symptom::out_of_bound);
}

TEST(Judge, KnowsThatDsCanOverflowBeforeAScaleOfZero) {
  for (const auto& [gain, overflows] : {std::pair{"65536", true}, {"1", false}}) {
    Ideal ideal(std::string("tq=4 d=80 dtype=fp16 scale=0 do.gain=") + gain);
    ideal["dq"].values[0] = NAN;
    EXPECT_EQ(ideal.judged().findings.empty(), overflows) << gain;
  }
}

TEST(Judge, FailsANaNOnHugeScoresThatFitFp32) {
  Ideal ideal("tq=1 d=64 inputs=constant gain=133120");
  ideal["o"].values[0] = NAN;
  EXPECT_EQ(ideal.finding().symptom, Symptom::not_finite);
}

TEST(Judge, HoldsAnEmptyRowToZeroAndAnInfiniteLse) {
  Ideal ideal("tq=4 tk=2 d=8 causal=bottom_right");
  ideal["lse"].values[0] = INFINITY;
  EXPECT_TRUE(ideal.judged().findings.empty());
  ideal.outputs.lse_empty = -INFINITY;
  EXPECT_EQ(ideal.finding().tensor, "lse");
  ideal.outputs.lse_empty.reset();
  ideal["lse"].values[0] = -1e30;
  EXPECT_EQ(ideal.finding().tensor, "lse");
  ideal["o"].values[0] = 1e-20;
  EXPECT_EQ(ideal.finding().tensor, "o");
}

TEST(Judge, MarksACaseWeakWhereAGuessWouldPass) {
  EXPECT_TRUE(Ideal("tq=64 d=16 inputs=tiny").judged().weak);       // the mean of V
  EXPECT_TRUE(Ideal("tq=64 d=16 inputs=subnormal").judged().weak);  // zeros
  EXPECT_TRUE(Ideal("tq=0 d=16").judged().weak);
  EXPECT_FALSE(Ideal("tq=1 d=16").judged().weak);  // V itself is the answer
}

TEST(Judge, WantsUnsampledRowsWrittenAndFinite) {
  for (const double value : {unwritten(), double(NAN), double(INFINITY)}) {
    Ideal ideal("tq=20 d=8 sample=7");
    EXPECT_EQ(ideal.judged().tensors[0].checked, 3 * 8);
    ideal["o"].values[0] = value;
    EXPECT_EQ(ideal.judged().findings.size(), 1) << value;
  }
}

TEST(Judge, FindsADriftInOneHead) {
  Ideal ideal("b=2 hq=4 tq=128 d=64 inputs=uniform grad=none");
  ideal.change("o", [](const Index& at, double& x) { x *= at[2] == 1 ? 1.006 : 1; });
  EXPECT_EQ(ideal.finding().symptom, Symptom::systematic);
  EXPECT_EQ(ideal.finding().where, "at h=1");
}

TEST(Locate, NamesATileAHeadAndAFactor) {
  const auto where = [](auto change) {
    Ideal ideal("hq=3 tq=150 d=8 grad=none");
    ideal.change("o", change);
    return ideal.finding().where;
  };
  EXPECT_EQ(where([](const Index& at, double& x) { x += at[1] >= 128; }),
            "only the last tile, rows 128 to 149");
  EXPECT_EQ(where([](const Index& at, double& x) { x += at[2] == 1; }), "only head 1");
  EXPECT_EQ(where([](const Index&, double& x) { x *= 2; }),
            "a constant factor: 2 times the right values");
  EXPECT_EQ(where([](const Index&, double& x) { x = 0; }), "all zeros");
}

}  // namespace
}  // namespace attncheck
