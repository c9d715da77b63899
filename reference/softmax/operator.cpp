// The operator softmax_attention: its options as numbers, its known mistakes, its equivalents, and
// the probes that recover a kernel's dropout.
#include "reference/softmax/operator.hpp"

#include <algorithm>
#include <cmath>

#include "fixtures/quantised.hpp"
#include "fixtures/text.hpp"
#include "reference/equivalents.hpp"
#include "reference/softmax/signature.hpp"
#include "reference/softmax/tiling/evaluation.hpp"

namespace attncheck {
namespace {

double scale(const Case& c) {
  return c.text("scale") == "default" ? 1 / std::sqrt(c.real("d")) : c.real("scale");
}

Settings settings_of(const Case& c) {
  Settings settings{.scale = scale(c),
                    .top_left = c.text("causal") == "top_left",
                    .softcap = c.real("softcap"),
                    .dropout = c.real("dropout"),
                    .k_scale = c.real("k_scale"),
                    .v_scale = c.real("v_scale")};
  if (c.integer("window_left") >= 0) settings.left = c.integer("window_left");
  if (c.integer("window_right") >= 0) settings.right = c.integer("window_right");
  if (c.text("causal") != "none") settings.right = 0;
  return settings;
}

// The wrong reference whose causal diagonal lies `shift` keys further right.
Evaluate with_diagonal_at(int64_t shift) {
  return [shift](const Case& c, const Arrays& inputs, const Numerics& numerics, int threads) {
    Settings settings = settings_of(c);
    settings.right = shift;
    return evaluate_softmax(c, settings, inputs, numerics, threads);
  };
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
    return evaluate_softmax(c, settings_of(c), inputs, numerics, threads);
  }

  [[nodiscard]] double number(const Case& c, const Option& option) const override {
    return option.name == "scale" ? scale(c) : Operator::number(c, option);
  }

  // A probe needs no reference, which is about half the cost of a case.
  [[nodiscard]] double work(const Case& c) const override {
    const double page = std::max(c.real("page"), 1.0);
    const double spare = (std::ceil(c.real("tk") / page) * page - c.real("tk")) * c.real("b");
    const double probes = c.real("dropout") > 0 ? std::ceil(c.real("tk") / c.real("dv")) : 0;
    return softmax_work(probes > 0 ? c.without("sample") : c) * (1 + probes / 2) +
           8 * spare * c.real("hkv") * (c.real("d") + c.real("dv"));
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
    return all;
  }

  [[nodiscard]] std::vector<Equivalent> equivalents(const Case& c) const override {
    auto all = sequence_equivalents(c);
    if (c.text("splits") != "1") all.push_back(with_option(c, "splits", "1"));
    if (c.text("splits") != "5") all.push_back(with_option(c, "splits", "5"));
    const int64_t last = c.integer("tq") - 1;
    if (last > 0 && c.text("causal") != "top_left" && c.text("lengths_q") == "full" &&
        c.text("lengths_k") != "same") {
      all.push_back({"decode", "with the last query decoded alone",
                     [part = c.with("tk", c.text("tk")).with("tq", 1).with("grad", "none"), last](
                         const RunKernel& run, const Arrays& inputs, Arrays& results) {
                       redo_part(run, part, {{"tq", last}}, inputs, results);
                     }});
    }
    return all;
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
