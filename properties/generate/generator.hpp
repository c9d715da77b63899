// Draws cases that favour edges, for any operator, from its signature.
#pragma once

#include <rapidcheck/Random.h>

#include <optional>

#include "fixtures/patterns.hpp"
#include "harness/kernel.hpp"
#include "properties/models/layer.hpp"

namespace attncheck::inline properties {

struct Property;

// A draw that misses the kernel's domain or `--where` is made again. It gives up a special aim
// after this many attempts, because the conditions then probably rule the aim out.
inline constexpr int kPatience = 10;
inline constexpr int kLongPatience = 2 * kPatience;  // for an aim that a property is all about

// Of the A100, the H100 PCIe, the RTX 4090, the H100 and H200, the B200 and the RTX 5090. A case
// must not depend on the machine, so all are drawn on each.
inline constexpr std::array<int64_t, 6> kMultiprocessors{108, 114, 128, 132, 148, 170};

// The random choices for one case, and what that case must satisfy. Never draw twice in one
// list of arguments or one sum: compilers differ in the order, and a seed would give other cases.
class Draw {
 public:
  Draw(const Kernel& kernel, const Where& where, const rc::Random& random, int64_t index,
       int attempt);

  const Kernel& kernel;
  const Signature& signature;
  const int64_t index;  // among the cases of its property
  const int attempt;    // how many draws for this index were discarded
  Where domain;         // the kernel's; a property may change it
  double budget;        // the most Operator::work
  int64_t shift = 0;    // follows from the seed: where cycles start that advance with `index`
  std::span<const Layer> layers;  // of the one model to draw; empty: any

  int64_t between(int64_t least, int64_t most);
  int64_t near(int64_t size) { return size + between(-1, 1); }
  // Each octave is as likely as the next. Half of the larger results lie at the edge of a tile.
  int64_t spread(int64_t least, int64_t most);
  bool one_in(int64_t n) { return between(1, n) == 1; }
  template <class Range>
  auto pick(const Range& items) {
    return *(std::begin(items) + between(0, std::ssize(items) - 1));
  }
  template <class T>
  T pick(std::initializer_list<T> items) {
    return pick<std::initializer_list<T>>(items);
  }

  // A size for an axis of that kind.
  int64_t size(Axis axis);
  const Dimension& dimension(Axis axis);
  // The dimensions along these axes take turns, so that a short run leaves none to chance.
  const Dimension& in_turn(const std::vector<Axis>& axes, int64_t turn);
  std::string pattern(PatternKind kind);
  // The tensors whose place in memory the caller of this kernel decides.
  [[nodiscard]] std::vector<const Operand*> placed_operands(const Case& c) const;
  const Operand& placed_operand(const Case& c) { return *pick(placed_operands(c)); }
  [[nodiscard]] bool has(Axis axis) const;
  // One of an option's usual values, but not its default.
  std::string alternative(const Option& option) {
    return pick(std::span(option.choices).subspan(1));
  }
  // The same, but an option that counts tokens often reaches the edge of a tile of that case.
  std::string other_value(const Case& c, const Option& option);
  // The optional inputs that the kernel takes.
  [[nodiscard]] std::vector<const Operand*> optional_inputs() const;
  // Now and then switches one of them on, and returns it; else null.
  const Operand* optional_input(Case& c);
  // Dimensions, dtype, options, gradients, inputs and seed. It may hold keys that `settled` prunes.
  Case any_case();
  // One head of one sequence, with default options, normal inputs and every gradient.
  Case plain_case(int64_t length, int64_t head_dim);
  // The least that the domain allows of everything that no condition holds.
  Case small_case();
  // Holds the finished case to a condition, as in "tq>=65".
  void require(const std::string& condition);
  void pin(const std::string& dimension, int64_t size);
  // The case, changed to meet the domain, `where` and the budget as far as it can. A property
  // needs this only before it derives keys from the sizes or the dtype.
  Case settled(Case c);
  [[nodiscard]] Where conditions() const;

 private:
  const Where& where_;
  rc::Random random_;
};

// Case `index` of a property, which depends on nothing but these arguments. Nothing, where the
// property has no case inside both the kernel's domain and `where`.
std::optional<Case> generate(const Kernel& kernel, const Property& property, const Where& where,
                             uint64_t seed, int64_t index, std::span<const Layer> layers = {});

// Sets the stride of one axis to its dense value plus `gap` elements. The axes inside it must have
// their final strides.
void pad(Case& c, const Operand& operand, char axis, int64_t gap, const Kernel& kernel);

// Changes keys of the case until it meets the conditions, if it can.
void repair(Case& c, const Where& conditions, Draw& draw);

}  // namespace attncheck::inline properties
