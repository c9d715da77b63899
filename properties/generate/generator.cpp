// Draws cases that favour edges.
#include "properties/generate/generator.hpp"

#include <rapidcheck.h>

#include <algorithm>
#include <bit>
#include <cmath>

#include "fixtures/errors.hpp"
#include "fixtures/placement.hpp"
#include "fixtures/text.hpp"
#include "properties/generate/scenarios.hpp"
#include "properties/generate/variants.hpp"
#include "properties/ordinary.hpp"
#include "properties/property.hpp"

namespace attncheck::inline properties {
namespace {

constexpr int kAttempts = 300;  // after which a property has no case inside the conditions
// The most Operator::work of an ordinary case: some milliseconds of reference on one core. The host
// executor takes longer than the reference, so its cases are smaller.
constexpr double kGpuBudget = 1.2e7;
constexpr double kHostBudget = 4e6;
// A kernel that takes only wide heads makes a scenario dearer. It still gets the scenario at so
// many times its budget, up to this much work.
constexpr double kDearerScenario = 8;
constexpr double kDearestScenario = 2e9;

int64_t length(Draw& draw) {
  const int64_t kind = draw.between(0, 19);
  if (kind < 3) return draw.pick({1, 1, 2, 3, 4, 5, 7, 8});
  if (kind < 6) return draw.pick({13, 17, 31, 37, 61, 67, 97, 113, 127, 131, 193, 251, 257, 509});
  if (kind < 13) {
    const int64_t tile = draw.pick({16, 32, 64, 64, 128});
    return draw.near(tile * draw.between(1, 4));
  }
  if (kind < 17) return draw.between(1, 200);
  if (kind < 19) return draw.between(200, 1100);
  return draw.near(draw.pick({512, 1024, 2048, 4096}));
}

int64_t head_dim(Draw& draw) {
  if (draw.kernel.compiles) return draw.pick({64, 128});
  if (draw.one_in(8)) return draw.one_in(2) ? draw.between(1, 136) : 8 * draw.between(1, 32);
  return draw.pick({16, 16, 32, 32, 32, 40, 64, 64, 64, 80, 96, 128, 128, 256});
}

std::string wanted_gradients(Draw& draw) {
  std::vector<std::string> names;
  for (const auto& operand : draw.signature.operands) {
    const bool possible = operand.needs.empty() || !draw.kernel.options.empty();
    if (operand.role == Role::gradient && possible && draw.one_in(2)) names.push_back(operand.of);
  }
  return names.empty() ? "none" : canonical_value(draw.signature, "grad", join(names, "+"));
}

std::vector<const Dimension*> dimensions_along(const Signature& signature,
                                               const std::vector<Axis>& axes) {
  std::vector<const Dimension*> found;
  for (const auto& dimension : signature.dimensions) {
    if (std::ranges::count(axes, dimension.axis) > 0) found.push_back(&dimension);
  }
  return found;
}

// None of the kernel's opt-in options, a few, or about half of them.
void draw_opt_ins(Draw& draw, Case& c) {
  const auto& taken = draw.kernel.options;
  const int64_t count = std::ssize(taken);
  const int64_t odds = std::max<int64_t>(2, draw.pick<int64_t>({2, count / 3, count / 2, count}));
  for (const Option& option : draw.signature.options) {
    if (option.opt_in && contains(taken, option.name) && draw.one_in(odds)) {
      c.keys[option.name] = draw.other_value(c, option);
    } else if (!option.opt_in && !option.needs.empty()) {
      c.keys[option.name] = draw.pick(option.choices);
    }
  }
  auto dtypes = dtype_names(DTypeKind::narrow);
  std::erase_if(dtypes, [&](const auto& name) { return !contains(taken, name); });
  if (dtypes.empty() || draw.one_in(2)) return;
  const std::string usual = draw.pick(dtypes);
  dtypes.push_back(c.text("dtype"));
  for (const Operand& operand : draw.signature.operands) {
    if (operand.narrow.empty()) continue;
    const std::string dtype = draw.one_in(4) ? draw.pick(dtypes) : usual;
    if (contains(operand.narrow, dtype) || dtype == dtypes.back())
      c.keys[operand.name + ".dtype"] = dtype;
  }
}

bool has_shared_variants(const Kernel& kernel) {
  return kernel.variants && !kernel.variants->shared.empty();
}

// The cases that a scenario or a property must repeat; null where it draws new ones.
const std::vector<Case>* own_cases(const Kernel& kernel, std::string_view name) {
  if (!kernel.variants) return nullptr;
  const auto found = kernel.variants->own.find(name);
  return found == kernel.variants->own.end() ? nullptr : &found->second;
}

// The property's case, on a variant that all properties share. A property that derives further
// calls often gets the first variant, whose neighbours are compiled.
Case on_shared_variant(const Property& property, Draw& draw) {
  const Variants& variants = *draw.kernel.variants;
  const bool derives = contains({"history", "invariance"}, property.name);
  const bool on_first = derives && draw.attempt == 0 && draw.one_in(2);
  const Variant variant = on_first ? variants.shared[0] : draw.pick(variants.shared);
  const Case c = fitted(variants, variant, property.draw(draw));
  draw.budget = std::max(draw.budget, draw.kernel.op->work(variant.c));
  return draw.settled(c);
}

// Without what `layout`, `memory` and `mixed_dtype` add to a variant's case.
Case undisturbed(const Case& c) {
  Case plain = with_dense_tensors(c);
  std::erase_if(plain.keys, [](const auto& key) {
    return key.first.ends_with(".dtype") && is_real(parse_any_dtype(key.second));
  });
  return plain;
}

// One attempt at a case. Nothing where it misses its conditions, or needs code that is not paid
// for.
std::optional<Case> draw_once(const Property& property, const Where& where, Draw& draw) {
  const Kernel& kernel = draw.kernel;
  const Scenario* aim = scenario_for(property.name, draw);
  const auto* own = aim != nullptr ? own_cases(kernel, aim->name) : nullptr;
  if (own != nullptr && own->empty()) aim = nullptr;
  if (aim == nullptr) own = own_cases(kernel, property.name);
  if (own != nullptr) {
    if (own->empty()) return std::nullopt;
    const int64_t turn = draw.index / (aim != nullptr ? aim->period : 1) + draw.attempt;
    Case c = (*own)[turn % std::ssize(*own)].with("seed", draw.between(0, 9999));
    if (aim == nullptr) c = c.with("inputs", draw.any_case().text("inputs"));
    draw.budget = INFINITY;
    return inconsistency(c).empty() && holds(where, c) ? std::optional(c) : std::nullopt;
  }
  const bool shares =
      has_shared_variants(kernel) && aim == nullptr && !has_own_variants(property.name);
  // With one configuration, scenarios have more of their code in common.
  const Case c = aim != nullptr
                     ? draw.settled(aim->draw(draw, draw.index / aim->period).without("config"))
                 : shares ? on_shared_variant(property, draw)
                          : draw.settled(property.draw(draw));
  const bool fits = inconsistency(c).empty() && holds(draw.conditions(), c) &&
                    property.applies(kernel, c) &&
                    (aim != nullptr || has_own_sizes(property.name) || !kernel.variants ||
                     is_cheap(kernel, shares ? c : undisturbed(c)));
  return fits ? std::optional(c) : std::nullopt;
}

}  // namespace

Draw::Draw(const Kernel& kernel, const Where& where, const rc::Random& random, int64_t index,
           int attempt)
    : kernel(kernel),
      signature(kernel.op->signature),
      index(index),
      attempt(attempt),
      domain(kernel.domain),
      budget(kernel.device == "host" ? kHostBudget : kGpuBudget),
      where_(where),
      random_(random) {
  // A few cases are larger, to reach the paths that kernels take for long sequences.
  if (index % 16 == 15) budget *= 8;
  if (index % 256 == 255) budget *= 16;
}

int64_t Draw::between(int64_t least, int64_t most) {
  return rc::gen::inRange<int64_t>(least, most + 1)(random_.split(), rc::kNominalSize).value();
}

int64_t Draw::spread(int64_t least, int64_t most) {
  const int64_t octave = between(std::bit_width(uint64_t(least)), std::bit_width(uint64_t(most)));
  const int64_t start = int64_t{1} << (octave - 1);
  int64_t size = between(std::max(start, least), std::min(2 * start - 1, most));
  if (size > 128 && one_in(2)) size = near(size / 64 * 64);
  return std::clamp(size, least, most);
}

// Half the time, it reaches from the end of a sequence to the edge of a tile.
std::string Draw::other_value(const Case& c, const Option& option) {
  if (option.counts_tokens && one_in(2)) {
    const int64_t tokens = tokens_of(c);
    const int64_t edge = 64 * between(1, std::max<int64_t>(tokens / 64, 1));
    if (tokens > edge + 2) return std::to_string(tokens - edge - pick({0, 1, 1, 2}));
  }
  return alternative(option);
}

int64_t Draw::size(Axis axis) {
  switch (axis) {
    case Axis::batch:
      return pick({1, 1, 2, 2, 3, 5});
    case Axis::head:
      return pick({1, 2, 2, 3, 4, 4, 6, 8, 16});
    case Axis::token:
      return length(*this);
    case Axis::channel:
      return head_dim(*this);
  }
  return 1;
}

const Dimension& Draw::dimension(Axis axis) { return *pick(dimensions_along(signature, {axis})); }

const Dimension& Draw::in_turn(const std::vector<Axis>& axes, int64_t turn) {
  const auto candidates = dimensions_along(signature, axes);
  // After a few attempts, the conditions rule out the one whose turn it is.
  return *(attempt < kPatience ? candidates[turn % std::ssize(candidates)] : pick(candidates));
}

std::string Draw::pattern(PatternKind kind) {
  std::vector<std::string_view> names;
  for (const auto& pattern : patterns()) {
    if (pattern.kind == kind) names.push_back(pattern.name);
  }
  return std::string(pick(names));
}

std::vector<const Operand*> Draw::placed_operands(const Case& c) const {
  auto operands = c.operands();
  std::erase_if(operands, [&](const Operand* x) {
    const bool given = x->is_input() || contains(kernel.given_outputs, x->name);
    return x->role == Role::index || !x->updates.empty() || (kernel.allocates && !given);
  });
  return operands;
}

bool Draw::has(Axis axis) const { return !dimensions_along(signature, {axis}).empty(); }

std::vector<const Operand*> Draw::optional_inputs() const {
  std::vector<const Operand*> inputs;
  for (const Operand& x : signature.operands) {
    if (x.role == Role::parameter && !x.needs.empty() && contains(kernel.options, x.needs[0])) {
      inputs.push_back(&x);
    }
  }
  return inputs;
}

const Operand* Draw::optional_input(Case& c) {
  const auto inputs = optional_inputs();
  if (inputs.empty() || attempt >= kPatience || one_in(2)) return nullptr;
  const Operand* input = pick(inputs);
  c.keys[input->needs[0]] = other_value(c, find_named(signature.options, "", input->needs[0]));
  return input;
}

Case Draw::any_case() {
  Case c{.signature = &signature};
  for (const auto& dimension : signature.dimensions) {
    // One that copies another by default, as dv does d, often stays so.
    const bool copies = !dimension.fallback.empty() && !parse_integer(dimension.fallback);
    if (copies && (dimension.axis == Axis::channel ? !one_in(6) : one_in(3))) continue;
    c.keys[dimension.name] = std::to_string(size(dimension.axis));
  }
  for (const auto& option : signature.options) {
    if (option.opt_in || !option.needs.empty()) continue;
    if (!option.numeric || one_in(4)) c.keys[option.name] = pick(option.choices);
  }
  c.keys["dtype"] = pick(dtype_names());
  c.keys["grad"] = !kernel.has_backward ? "none" : one_in(5) ? wanted_gradients(*this) : "all";
  c.keys["inputs"] = one_in(4)   ? pick({"normal", "uniform"})
                     : one_in(3) ? pattern(PatternKind::probe)
                                 : pattern(PatternKind::ordinary);
  c.keys["seed"] = std::to_string(between(0, 9999));
  if (!kernel.options.empty()) draw_opt_ins(*this, c);
  if (has_shared_variants(kernel))
    return fitted(*kernel.variants, pick(kernel.variants->shared), c);
  return kernel.variants ? c.with("config", between(0, kernel.variants->configs - 1)) : c;
}

Case Draw::plain_case(int64_t length, int64_t head_dim) {
  Case c = any_case().without("inputs").with("grad", kernel.has_backward ? "all" : "none");
  for (const auto& option : signature.options) c = c.without(option.name);
  std::erase_if(c.keys, [](const auto& key) { return key.first.ends_with(".dtype"); });
  for (const auto& dimension : signature.dimensions) {
    c = c.with(dimension.name, dimension.axis == Axis::token     ? length
                               : dimension.axis != Axis::channel ? 1
                               : kernel.compiles                 ? 64
                                                                 : head_dim);
  }
  return c;
}

Case Draw::small_case() {
  Case c = plain_case(1, 16);
  const Case any = any_case();
  for (const auto& dimension : signature.dimensions) {
    if (dimension.axis == Axis::token) c = c.with(dimension.name, between(1, 3));
  }
  for (const auto& option : signature.options) c.keys[option.name] = any.text(option.name);
  return c.with("inputs", any.text("inputs"));
}

void Draw::pin(const std::string& dimension, int64_t size) {
  require(dimension + "=" + std::to_string(size));
}

void Draw::require(const std::string& condition) {
  for (auto& clause : parse_where(signature, condition)) domain.push_back(std::move(clause));
}

Where Draw::conditions() const {
  Where all = constraints_of(signature);
  all.insert(all.end(), kernel.lacks.begin(), kernel.lacks.end());
  all.insert(all.begin(), where_.begin(), where_.end());
  all.insert(all.begin(), domain.begin(), domain.end());
  return all;
}

Case Draw::settled(Case c) {
  const Where all = conditions();
  repair(c, all, *this);
  // Long sequences are worth more than many heads, so those go first.
  for (const Axis axis : {Axis::batch, Axis::head}) {
    if (kernel.op->work(c) <= budget) break;
    for (const auto& dimension : signature.dimensions) {
      if (dimension.axis == axis && c.integer(dimension.name) > 2) {
        c.keys[dimension.name] = std::to_string(between(1, 2));
      }
    }
    repair(c, all, *this);
  }
  return pruned(c);
}

void pad(Case& c, const Operand& operand, char axis, int64_t gap, const Kernel& kernel) {
  // A stride means something only in its layout, so the case line names that too.
  const std::string layout = operand.name + ".layout";
  if (c.axes(operand).find(axis) == std::string::npos) return;
  if (c.text(layout) == "native" && kernel.layout != "bthd" && operand.order.empty()) {
    c.keys[layout] = kernel.layout;
  }
  if (!placement_problem(c, operand).empty()) return;
  const int64_t dense = place(c, operand).strides[c.axes(operand).find(axis)];
  c.keys[operand.name + ".stride_" + axis] = std::to_string(dense + gap);
}

std::optional<Case> generate(const Kernel& kernel, const Property& property, const Where& where,
                             uint64_t seed, int64_t index, std::span<const Layer> layers) {
  // The layers of --model may be of an operator that no listed model has.
  if (layers.empty() && !property.suits(kernel.op->signature)) return std::nullopt;
  uint64_t stream = 0;
  for (const char c : property.name) stream = stream * 131 + c;
  std::optional<Case> smallest;
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    Draw draw(kernel, where, rc::Random({seed, stream, uint64_t(index), uint64_t(attempt)}), index,
              attempt);
    draw.shift = int64_t(seed * 0x9e3779b97f4a7c15 >> 40);
    draw.layers = layers;
    const std::optional<Case> drawn = draw_once(property, where, draw);
    // Where the conditions force a case over the budget, it is the smallest of several.
    if (drawn && (!smallest || kernel.op->work(*drawn) < kernel.op->work(*smallest)))
      smallest = simplified(*drawn);
    if (drawn && (kernel.op->work(*drawn) <= draw.budget || attempt >= kAttempts / 10)) break;
    const Scenario* aim = scenario_for(property.name, draw);
    if (smallest && aim != nullptr && attempt + 1 == aim->patience &&
        kernel.op->work(*smallest) <= std::min(kDearerScenario * draw.budget, kDearestScenario)) {
      break;
    }
  }
  return smallest;
}

}  // namespace attncheck::inline properties
