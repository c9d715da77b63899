// The operator softmax_attention: its options as numbers, its known mistakes, its equivalents, and
// the probes that recover a kernel's dropout.
#include "reference/softmax/operator.hpp"

#include <algorithm>
#include <cmath>

#include "fixtures/errors.hpp"
#include "fixtures/quantised.hpp"
#include "fixtures/sequences.hpp"
#include "fixtures/text.hpp"
#include "reference/equivalents.hpp"
#include "reference/softmax/append.hpp"
#include "reference/softmax/signature.hpp"
#include "reference/softmax/tiling/evaluation.hpp"

namespace attncheck {
namespace {

double scale(const Case& c) {
  return c.text("scale") == "default" ? 1 / std::sqrt(c.real("d")) : c.real("scale");
}

// A latent cache has one scale.
double value_scale(const Case& c) { return c.real(c.meets({"mla"}) ? "k_scale" : "v_scale"); }

Settings settings_of(const Case& c) {
  Settings settings{.scale = scale(c),
                    .top_left = c.text("causal") == "top_left",
                    .chunk = c.integer("attention_chunk"),
                    .softcap = c.real("softcap"),
                    .dropout = c.real("dropout"),
                    .q_scale = c.real("q_scale"),
                    .k_scale = c.real("k_scale"),
                    .v_scale = value_scale(c)};
  if (c.integer("window_left") >= 0) settings.left = c.integer("window_left");
  if (c.integer("window_right") >= 0) settings.right = c.integer("window_right");
  if (c.text("causal") != "none") settings.right = 0;
  return settings;
}

Expectations evaluate_with(const Case& c, const Settings& settings, const Arrays& inputs,
                           const Numerics& numerics, int threads) {
  return (c.meets({"append"}) ? evaluate_appended : evaluate_softmax)(c, settings, inputs, numerics,
                                                                      threads);
}

// The wrong reference that takes value(its index) for each element of an input.
Evaluate with_input(const std::string& name, std::function<double(const Index&)> value) {
  return [name, value = std::move(value)](const Case& c, Arrays inputs, const Numerics& numerics,
                                          int threads) {
    Array& x = inputs.at(name);
    for (int64_t i = 0; i < x.size(); ++i) x.values[i] = value(unflatten(x.shape, i));
    return evaluate_with(c, settings_of(c), inputs, numerics, threads);
  };
}

// The wrong reference whose output may have lost up to half of its size, as a sum does that
// truncates. Under `fp8_long_sums` itself, the bound of so long a sum is too wide for a hint.
Expectations with_shrunken_output(const Case& c, const Arrays& inputs, const Numerics& numerics,
                                  int threads) {
  Expectations all = evaluate_with(c, settings_of(c), inputs, numerics, threads);
  Expected& o = all.at("o");
  o.guess = {};
  for (int64_t i = 0; i < o.systematic.size(); ++i) {
    o.systematic.values[i] += std::abs(o.value.values[i]) / 4;
    o.value.values[i] *= 0.75;
  }
  return all;
}

void add_serving_mistakes(std::vector<Mistake>& all, const Case& c) {
  add_ignored(all, c, {"attention_chunk", "topk", "q_scale", "rotary_dim", "lse_grad"});
  if (c.meets({"tree"})) {
    const auto by_index = [queries = sequence_lengths(c, "tq"), keys = sequence_lengths(c, "tk")](
                              const Index& at) { return at[1] + keys[at[0]] - queries[at[0]]; };
    all.push_back({"a window that follows a draft token's index, and not its position", c,
                   with_input("tree_positions", by_index)});
  }
  for (const Operand* x : c.operands()) {
    const double neutral = x->name == "topk_length" ? c.real("topk") : 1;
    if (x->name != "topk_length" && !x->name.ends_with("_descale")) continue;
    all.push_back({"a kernel that ignores " + x->name, c,
                   with_input(x->name, [neutral](const Index&) { return neutral; })});
  }
  if (c.meets({"rotary_dim"})) {
    const std::string other = c.meets({"rotary_interleaved"}) ? "no" : "yes";
    all.push_back({"rotary_interleaved=" + other, c.with("rotary_interleaved", other)});
  }
  constexpr int64_t kLongSum = 4096;  // keys, from which a short accumulator loses a percent
  if (c.meets({"fp8_query"}) && c.integer("tk") >= kLongSum) {
    all.push_back(
        {"a sum of P V that loses some of its size, as a short accumulator does; if that is "
         "meant, add fp8_long_sums to the profile",
         c, with_shrunken_output});
  }
}

// The wrong reference whose causal diagonal lies `shift` keys further right.
Evaluate with_diagonal_at(int64_t shift) {
  return [shift](const Case& c, const Arrays& inputs, const Numerics& numerics, int threads) {
    Settings settings = settings_of(c);
    settings.right = shift;
    return evaluate_with(c, settings, inputs, numerics, threads);
  };
}

// A list counts as no cheaper than all the keys, since a plain kernel may turn it into a mask.
double serving_work(const Case& c) {
  if (!c.meets({"tree", "topk", "append"})) return 0;
  const double queries = c.real("b") * c.real("tq");
  const double width = c.real("d") + c.real("dv");
  const double listed = std::min(c.real("topk") * c.real("index_block"), 2 * c.real("tk"));
  const double tree = c.meets({"tree"}) ? 16 * queries * c.real("tk") : 0;
  const double cache = c.meets({"append"}) ? 32 * c.real("b") * c.real("tk") * width : 0;
  return tree + c.real("hkv") * (cache + queries * (32 * c.real("topk") +
                                                    2 * listed * width / c.real("sample")));
}

// Inputs with which all the keys that a query sees have one weight.
Arrays flattened(Arrays inputs) {
  for (const char* name : {"q", "alibi_slopes", "sinks", "bias"}) {
    if (!inputs.contains(name)) continue;
    for (double& x : inputs.at(name).values) x = std::isinf(x) ? x : 0;
  }
  inputs.erase("keep");
  return inputs;
}

struct SoftmaxAttention : Operator {
  SoftmaxAttention() : Operator(softmax_signature(), {"varlen", "page", "splits", "decode"}) {}

  [[nodiscard]] Expectations evaluate(const Case& c, const Arrays& inputs, const Numerics& numerics,
                                      int threads) const override {
    Pairs(c, settings_of(c), inputs).require_possible();
    return evaluate_with(c, settings_of(c), inputs, numerics, threads);
  }

  [[nodiscard]] double number(const Case& c, const Option& option) const override {
    if (option.name == "v_scale") return value_scale(c);
    return option.name == "scale" ? scale(c) : Operator::number(c, option);
  }

  // A probe needs no reference, which is about half the cost of a case.
  [[nodiscard]] double work(const Case& c) const override {
    const double page = std::max(c.real("page"), 1.0);
    const double spare = (std::ceil(c.real("tk") / page) * page - c.real("tk")) * c.real("b");
    const double probes = c.real("dropout") > 0 ? std::ceil(c.real("tk") / c.real("dv")) : 0;
    return softmax_work(probes > 0 ? c.without("sample") : c) * (1 + probes / 2) +
           8 * spare * c.real("hkv") * (c.real("d") + c.real("dv")) + serving_work(c);
  }

  [[nodiscard]] std::vector<int64_t> future(const Case& c, const Operand& operand,
                                            int64_t query) const override {
    return softmax_future(c, settings_of(c), operand, query);
  }

  [[nodiscard]] std::vector<Mistake> mistakes(const Case& c) const override {
    std::vector<Mistake> all;
    for (const char* causal : {"none", "bottom_right", "top_left"}) {
      if (causal != c.text("causal")) {
        all.push_back({"causal=" + std::string(causal), c.with("causal", causal)});
      }
    }
    if (c.text("causal") != "none") {
      all.push_back({"a causal diagonal that shows one key too many", c, with_diagonal_at(1)});
      all.push_back({"a causal diagonal that hides one key too many", c, with_diagonal_at(-1)});
    }
    if (c.text("scale") != "default") all.push_back({"scale=default", c.without("scale")});
    if (c.text("scale") != "1") all.push_back({"scale=1", c.with("scale", 1)});
    for (const std::string side : {"window_left", "window_right"}) {
      const int64_t width = c.integer(side);
      if (width >= 0) all.push_back({"a " + side + " one key wider", c.with(side, width + 1)});
      if (width > 0) all.push_back({"a " + side + " one key narrower", c.with(side, width - 1)});
    }
    add_ignored(all, c,
                {"window_left", "window_right", "softcap", "alibi", "sinks", "mask", "bias",
                 "k_scale", "v_scale"});
    add_serving_mistakes(all, c);
    return all;
  }

  [[nodiscard]] std::vector<Equivalent> equivalents(const Case& c) const override {
    auto all = sequence_equivalents(c);
    if (c.text("splits") != "1") all.push_back(with_option(c, "splits", "1"));
    if (c.text("splits") != "5") all.push_back(with_option(c, "splits", "5"));
    const int64_t last = c.integer("tq") - 1;
    const bool stands_alone = !c.meets({"tree", "append", "descales=block"});
    if (last > 0 && stands_alone && c.text("causal") != "top_left" &&
        c.text("lengths_q") == "full" && c.text("lengths_k") != "same") {
      all.push_back({"decode", "with the last query decoded alone",
                     [part = c.with("tk", c.text("tk")).with("tq", 1).with("grad", "none"), last](
                         const RunKernel& run, const Arrays& inputs, Arrays& results) {
                       redo_part(run, part, {{"tq", last}}, inputs, results);
                     }});
    }
    return all;
  }

  [[nodiscard]] std::string impossibility(const Case& c, const Arrays& inputs) const override try {
    if (c.meets({"topk", "tree"})) Pairs(c, settings_of(c), inputs).require_possible();
    return "";
  } catch (const UsageError& error) {
    return error.what();
  }

  // Each probe gives `dv` keys a channel of their own, which is 0 just where the key is dropped.
  [[nodiscard]] Array observe(const Case& c, const Arrays& inputs,
                              const RunKernel& run) const override {
    constexpr double kLevel = 64;  // keeps an output clear of underflow at any length
    Case probe = c;
    std::erase_if(probe.keys, [](const auto& key) { return key.first.starts_with("v.stride_"); });
    Arrays flat = flattened(inputs);
    Array& v = flat.at("v");
    Array keep(c.shape(c.operand("keep")), NAN);
    const int64_t width = v.shape[3];
    for (int64_t first = 0; first < keep.shape[3] && keep.size() > 0; first += width) {
      for (int64_t i = 0; i < v.size(); ++i) {
        v.values[i] = i / (v.shape[2] * width) % v.shape[1] == first + i % width ? kLevel : 0;
      }
      round_row(c.dtype(c.operand("v")), v.values);
      const Array o = run(probe, flat).at("o");
      for (int64_t row = 0; row < o.rows(); ++row) {
        for (int64_t j = 0; j < std::min(width, keep.shape[3] - first); ++j) {
          keep.values[row * keep.shape[3] + first + j] = o.values[row * width + j] != 0;
        }
      }
    }
    const Pairs pairs(c, settings_of(c), flat);
    for (int64_t row = 0; row < keep.rows(); ++row) {
      const auto [b, token, head, start] = unflatten(keep.shape, row * keep.shape[3]);
      const Query query = token < pairs.queries[b] ? pairs.query(b, token, head) : Query{};
      for (int64_t key = start; key < keep.shape[3]; ++key) {
        if (!query.sees(key)) keep[{b, token, head, key}] = NAN;
      }
    }
    return keep;
  }
};

}  // namespace

const Operator& softmax_attention() {
  static const SoftmaxAttention op;
  return op;
}

}  // namespace attncheck
