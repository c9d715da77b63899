// The conditions that a layer's shape sets, and its split among ranks.
#include "properties/models/layer.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "fixtures/errors.hpp"
#include "fixtures/text.hpp"
#include "properties/ordinary.hpp"
#include "reference/operator.hpp"

namespace attncheck::inline properties {
namespace {

// The other options say how a caller stores its tensors, which the model does not decide.
bool belongs_to_model(const Option& option) {
  return contains(
      {"causal", "scale", "window_left", "window_right", "softcap", "alibi", "sinks", "topk"},
      option.name);
}

Clause equals(const std::string& key, const Case& c) {
  return {.key = key, .relation = "=", .values = {c.text(key)}};
}

}  // namespace

std::string Layer::name() const {
  std::string text = model + ":";
  for (const Dimension& x : shape.signature->dimensions) {
    const bool shown =
        x.axis == Axis::head || (x.axis == Axis::channel && shape.keys.contains(x.name));
    if (shown) text += fmt::format(" {}={}", x.name, shape.text(x.name));
  }
  std::string mask;
  for (const Option& x : shape.signature->options) {
    if (x.name == "causal") {
      mask = shape.text(x.name) == "none" ? ", not causal" : ", causal";
    } else if (shape.keys.contains(x.name) && belongs_to_model(x)) {
      text += fmt::format(" {}={}", x.name, shape.text(x.name));
    }
  }
  return text + mask;
}

Where Layer::sizes(Axis axis) const {
  Where where;
  for (const Dimension& x : shape.signature->dimensions) {
    if (x.axis == axis) where.push_back(equals(x.name, shape));
  }
  return where;
}

Where Layer::options() const {
  Where where;
  for (const Option& option : shape.signature->options) {
    if (!belongs_to_model(option)) continue;
    if (option.name != "causal" || shape.text("causal") == "none") {
      where.push_back(equals(option.name, shape));
      continue;
    }
    // The two alignments agree where tq=tk, and the last query alone needs no mask.
    std::ranges::copy(parse_where(*shape.signature, "tq>1->causal!=none tq!=tk->causal!=top_left"),
                      std::back_inserter(where));
  }
  return where;
}

int64_t Layer::least_keys() const {
  int64_t least = 1;
  for (const Option& x : shape.signature->options) {
    if (x.counts_tokens || x.name == "topk") least = std::max(least, shape.integer(x.name) + 2);
  }
  return least;
}

bool Layer::is_shape_of(const Case& c) const {
  return c.signature == shape.signature && holds(sizes(Axis::head), c) &&
         holds(sizes(Axis::channel), c) && holds(options(), c) && tokens_of(c) >= least_keys();
}

Case layer_shape(const Case& call) {
  Case shape{.signature = call.signature};
  for (const Dimension& x : call.signature->dimensions) shape.keys[x.name] = call.text(x.name);
  const Operator& op = operator_of(call);
  const Case plain = shape;
  for (const Option& x : call.signature->options) {
    // A model passes the default scale as a number, which it may have rounded to fp32.
    const bool usual = x.numeric && std::abs(op.number(call, x) - op.number(plain, x)) <=
                                        1e-6 * std::abs(op.number(plain, x));
    if (belongs_to_model(x) && !usual) shape.keys[x.name] = call.text(x.name);
  }
  return simplified(shape);
}

const Clause* obstacle(const Where& where, const Layer& layer) {
  Where fixed = layer.options();
  for (const Axis axis : {Axis::head, Axis::channel})
    std::ranges::copy(layer.sizes(axis), std::back_inserter(fixed));
  const auto found = std::ranges::find_if(where, [&](const Clause& x) {
    const auto fixes_it = [&](const Clause& y) { return y.key == x.key && y.premises.empty(); };
    return x.premises.empty() && std::ranges::any_of(fixed, fixes_it) && !x.holds(layer.shape);
  });
  return found == where.end() ? nullptr : &*found;
}

// Each rank has its share of the query heads. Where there are fewer KV heads than ranks, each is
// copied. An operator without heads splits its channels.
Layer on_one_rank(Layer layer, int64_t ranks) {
  if (ranks == 1) return layer;
  Where split = layer.sizes(Axis::head);
  if (split.empty()) split = {layer.sizes(Axis::channel).at(0)};
  const Case whole = layer.shape;
  const auto size = [&](const Clause& x) { return whole.integer(x.key); };
  const int64_t most = size(std::ranges::max(split, {}, size));
  for (const Clause& x : split) {
    if (size(x) % ranks != 0 && (size(x) == most || ranks % size(x) != 0)) {
      throw UsageError(fmt::format("{} cannot be split among {} ranks: it has {}", layer.model,
                                   ranks, x.text()));
    }
    layer.shape = layer.shape.with(x.key, std::max<int64_t>(size(x) / ranks, 1));
  }
  return {fmt::format("{} tp={}", layer.model, ranks), simplified(layer.shape)};
}

const Layer* layer_of(const Case& c, std::span<const Layer> layers) {
  const Layer* found = nullptr;
  for (const Layer& layer : layers) {
    if (c.signature != layer.shape.signature || !holds(layer.sizes(Axis::head), c)) continue;
    if (layer.is_shape_of(c)) return &layer;
    if (found == nullptr || (holds(layer.options(), c) && !holds(found->options(), c)))
      found = &layer;
  }
  return found;
}

}  // namespace attncheck::inline properties
