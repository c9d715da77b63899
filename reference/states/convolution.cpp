// causal_conv1d: the short convolution along the tokens that precedes Mamba and the gated delta
// rule. This is its definition and its reference. docs/convolution.md derives the bound.
#include <cmath>
#include <optional>

#include "fixtures/sequences.hpp"
#include "reference/states/operators.hpp"
#include "reference/states/pool.hpp"
#include "reference/states/worst_case.hpp"

namespace attncheck {
namespace {

Signature conv_signature() {
  Signature s{
      .name = "causal_conv1d",
      .dimensions = {{"b", Axis::batch, "1"}, {"t", Axis::token, ""}, {"d", Axis::channel, ""}},
      // `width` is an option, so that it is not drawn as a head dim would be, and an axis too.
      .derived = {{.name = "width", .of = "width"},
                  {.name = "history", .of = "width+draft_tokens", .plus = -2}},
      .options = {{.name = "width",
                   .choices = {"4", "2", "3", "5"},
                   .numeric = true,
                   .least = 2,
                   .most = 64,
                   .whole = true},
                  {.name = "activation", .choices = {"none", "silu"}},
                  {.name = "bias", .choices = {"no", "yes"}, .opt_in = true}},
      .operands = {
          {.name = "x", .dimensions = {"b", "t", "d"}, .role = Role::value, .maker = "headless"},
          {.name = "conv_weight",
           .dimensions = {"d", "width"},
           .letters = "ds",
           .order = "ds",
           .maker = "normal"},
          {.name = "bias", .dimensions = {"d"}, .needs = {"bias"}, .maker = "normal"},
          {.name = "o", .dimensions = {"b", "t", "d"}, .role = Role::output}}};
  add_sequences(s, {{"t", ""}});
  add_pool(s, {.dimensions = {"b", "d", "history"}, .letters = "bds", .order = "bds"},
           Drafts::in_one_slot, {});
  s.options.push_back(
      {.name = "has_initial_state", .choices = {"no", "yes"}, .opt_in = true, .needs = {"pool"}});
  s.operands.push_back({.name = "has_initial_state",
                        .dimensions = {"b"},
                        .needs = {"has_initial_state"},
                        .dtype = "bool",
                        .maker = "coin"});
  s.constraints += " has_initial_state=yes->drafts=no";
  return s;
}

// A value, and the most by which a right kernel's may differ from it.
struct Bounded {
  double value = 0;
  double error = 0;
};

// One call. Each channel of each sequence is a problem of its own.
class Convolution {
 public:
  Convolution(const Case& c, const Arrays& inputs, const Numerics& numerics)
      : c_(c),
        inputs_(inputs),
        numerics_(numerics),
        work_{numerics},
        width_(c.integer("width")),
        silu_(c.meets({"activation"})),
        drafts_(c.meets({"drafts"})) {}

  Expectations run() {
    const auto lengths = sequence_lengths(c_, "t");
    const auto x = reader("x");
    const auto weight = reader("conv_weight");
    const auto bias = reader("bias");
    const auto state = reader("state_pool");
    const auto continues = reader("has_initial_state", 1);
    Expectations all{{"o", exact_zeros(c_.shape(c_.operand("o")))}};
    Expected& o = all.at("o");
    std::optional<Slots> slots;
    Expected* pool = nullptr;
    if (has_pool(c_)) {
      slots.emplace(c_, inputs_);
      pool = &(all["new_state_pool"] = untouched(inputs_.at("state_pool")));
    }

    std::vector<Bounded> weights(width_);
    std::vector<Bounded> row;  // the width − 1 inputs before this call, then its own
    for (int64_t b = 0; b < o.value.shape[0]; ++b) {
      const int64_t slot = slots ? slots->start(b) : 0;
      if (lengths[b] == 0 || slot < 0) continue;
      const int64_t oldest = slots ? slots->accepted(b) - 1 : 0;
      const bool has_past = slots && continues({b}).value != 0;
      for (int64_t d = 0; d < o.value.shape[2]; ++d) {
        row.assign(width_ - 1, {});
        for (int64_t i = 0; has_past && i < width_ - 1; ++i) row[i] = state({slot, d, oldest + i});
        for (int64_t t = 0; t < lengths[b]; ++t) row.push_back(x({b, t, d}));
        for (int64_t i = 0; i < width_; ++i) weights[i] = weight({d, i});

        for (int64_t t = 0; t < lengths[b]; ++t) {
          const Bounded sum = weighted_sum(bias({d}), weights, &row[t]);
          set(o, {b, t, d}, silu_ ? silu(sum) : sum);
        }
        if (!slots) continue;
        // After drafts, the state serves any number of accepted tokens, which is at least one.
        const int64_t first = drafts_ ? 1 : lengths[b];
        for (int64_t i = first; i < std::ssize(row); ++i) {
          set(*pool, {slot, d, i - first}, row[i]);
        }
      }
    }
    if (slots) leave_padding_undefined(*slots, o);
    for (auto& [name, expected] : all) expected.may_overflow = work_.overflows;
    return all;
  }

 private:
  // Gives an input's elements with the error of their cast, or `absent` where the case lacks it.
  std::function<Bounded(const Index&)> reader(const std::string& name, double absent = 0) {
    if (!c_.has(c_.operand(name))) return [absent](const Index&) { return Bounded{absent}; };
    return [this, &array = inputs_.at(name), cast = is_cast(c_, name, numerics_)](const Index& at) {
      return Bounded{array[at], cast ? work_.error(std::abs(array[at])) : 0};
    };
  }

  static void set(Expected& expected, const Index& at, Bounded x) {
    expected.value[at] = x.value;
    expected.systematic[at] = x.error;
  }

  // bias + Σ weights[i] · x[i]
  Bounded weighted_sum(Bounded bias, const std::vector<Bounded>& weights, const Bounded* x) {
    Bounded sum = bias;
    double size = std::abs(bias.value) + bias.error;  // that no partial sum exceeds
    for (int64_t i = 0; i < width_; ++i) {
      const double product = weights[i].value * x[i].value;
      const double x_size = std::abs(x[i].value) + x[i].error + kFp32.min_normal;
      const double largest = (std::abs(weights[i].value) + weights[i].error) * x_size;
      const double rounding = work_.error(largest, numerics_.partials ? 1 : 0);
      sum.value += product;
      sum.error += largest - std::abs(product) + rounding + 2 * kFp32.min_normal;
      size += largest + rounding;
    }
    sum.error += double(width_ + 1) * numerics_.step * size;
    sum.error += work_.error(size, numerics_.half_sums ? double(width_) : 0);
    // One framework operation at a time stores the sum before it adds the bias, and after.
    if (numerics_.scores) {
      sum.error += work_.error(std::abs(sum.value - bias.value) + sum.error) +
                   work_.error(std::abs(sum.value) + sum.error);
    }
    return sum;
  }

  // s / (1 + e⁻ˢ). Its slope is at most 1.1, and changes by at most 1/2 for each unit of s.
  [[nodiscard]] Bounded silu(Bounded s) const {
    const double sigmoid = 1 / (1 + std::exp(-s.value));
    const double slope = std::abs(sigmoid * (1 + s.value * (1 - sigmoid)));
    const double y = s.value * sigmoid;
    const double size = std::abs(s.value) + s.error;
    const double carried = std::min(1.1, slope + s.error / 2) * s.error;
    const double relative = 2 * function_error(numerics_) + 2 * kFp32.u() * size * (1 - sigmoid);
    return {y, carried + (std::abs(y) + carried) * relative + 4 * kFp32.min_normal * (1 + size)};
  }

  const Case& c_;
  const Arrays& inputs_;
  const Numerics& numerics_;
  WorkingFormat work_;
  int64_t width_;
  bool silu_;
  bool drafts_;
};

Expectations convolve(const Case& c, const Arrays& inputs, const Numerics& numerics,
                      int /*threads*/) {
  require_possible_pool(c, inputs);
  return Convolution(c, inputs, numerics).run();
}

struct CausalConv1d : Operator {
  CausalConv1d() : Operator(conv_signature()) {}

  [[nodiscard]] Expectations evaluate(const Case& c, const Arrays& inputs, const Numerics& numerics,
                                      int threads) const override {
    return convolve(c, inputs, numerics, threads);
  }

  [[nodiscard]] double work(const Case& c) const override {
    constexpr double kWorkOfTerm = 12;  // with its share of drawing and judging
    return kWorkOfTerm * c.real("b") * (c.real("t") + 2) * c.real("d") * c.real("width");
  }

  [[nodiscard]] std::vector<int64_t> future(const Case& c, const Operand& /*operand*/,
                                            int64_t query) const override {
    std::vector<int64_t> firsts(c.integer("b"), query);
    return firsts;
  }

  [[nodiscard]] std::string impossibility(const Case& c, const Arrays& inputs) const override {
    return pool_problem(c, inputs);
  }

  [[nodiscard]] std::vector<Mistake> mistakes(const Case& c) const override {
    std::vector<Mistake> all;
    add_ignored(all, c, {"activation", "bias", "has_initial_state"});
    if (!c.meets({"activation"})) all.push_back({"activation=silu", c.with("activation", "silu")});
    add_pool_mistakes(all, c, convolve);
    return all;
  }

  [[nodiscard]] std::vector<Equivalent> equivalents(const Case& c) const override {
    return has_pool(c) ? pool_equivalents(c) : Operator::equivalents(c);
  }
};

}  // namespace

const Operator& causal_conv1d() {
  static const CausalConv1d op;
  return op;
}

}  // namespace attncheck
