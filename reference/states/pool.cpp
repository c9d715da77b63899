// The options of a pool of states, and the rules for its slots.
#include "reference/states/pool.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "fixtures/errors.hpp"
#include "fixtures/sequences.hpp"
#include "fixtures/text.hpp"
#include "reference/equivalents.hpp"

namespace attncheck {
namespace {

constexpr int64_t kSpareSlots = 3;        // that no sequence owns; slot 0 may be one of them
constexpr int64_t kMostDraftTokens = 16;  // the reference takes t² steps for the states after each

// The reference for inputs of which one was changed, as far as the slots then stay possible.
Evaluate with_changed(const Evaluate& right, const std::string& name, double (*change)(double)) {
  return [=](const Case& c, const Arrays& inputs, const Numerics& numerics, int threads) {
    Arrays changed = inputs;
    for (double& x : changed.at(name).values) x = change(x);
    return right(c, pool_problem(c, changed).empty() ? changed : inputs, numerics, threads);
  };
}

}  // namespace

void add_pool(Signature& signature, Operand state, Drafts drafts, const Needs& needs) {
  signature.options.insert(
      signature.options.end(),
      {{.name = "pool", .choices = {"no", "yes"}, .opt_in = true, .needs = needs, .uncommon = true},
       {.name = "pad_slot",
        .choices = {"none", "-1", "0"},
        .opt_in = true,
        .needs = {"pool"},
        .uncommon = true},
       {.name = "drafts",
        .choices = {"no", "yes"},
        .opt_in = true,
        .needs = {"pool"},
        .uncommon = true}});
  const bool own_slots = drafts == Drafts::in_own_slots;
  // Along Axis::batch, the part of a batch would get a part of the pool.
  signature.derived.insert(
      signature.derived.end(),
      {{.name = "draft_tokens", .axis = Axis::token, .of = "t", .needs = {"drafts"}},
       {.name = "slots", .of = own_slots ? "b*draft_tokens" : "b", .plus = kSpareSlots}});

  state.name = "state_pool";
  state.dimensions[0] = "slots";
  state.needs = {"pool"};
  state.maker = "normal";
  Operand indices{.name = "state_indices",
                  .dimensions = {"b"},
                  .needs = {"pool"},
                  .dtype = "int32",
                  .maker = "state_index"};
  if (own_slots) {
    indices.dimensions.emplace_back("draft_tokens");
    indices.letters = indices.order = "bs";
  }
  Operand updated = state;
  updated.name = "new_state_pool";
  updated.role = Role::output;
  updated.updates = state.name;
  signature.operands.insert(signature.operands.end(), {state,
                                                       indices,
                                                       {.name = "num_accepted_tokens",
                                                        .dimensions = {"b"},
                                                        .needs = {"drafts"},
                                                        .dtype = "int32",
                                                        .maker = "accepted"},
                                                       updated});

  signature.constraints += fmt::format(" drafts=yes->t>=1 drafts=yes->t<={}", kMostDraftTokens);
  // With a stride of 0, two sequences or two elements would share their memory.
  for (const Operand* x : {&state, &indices}) {
    for (const char axis : Case{.signature = &signature}.axes(*x)) {
      signature.constraints += fmt::format(" {}.stride_{}!=0", x->name, axis);
    }
  }
}

Case with_pool_shape(Case c, const Operand& operand, const Index& shape) {
  for (size_t axis = 0; axis < operand.dimensions.size(); ++axis) {
    const std::string& name = operand.dimensions[axis];
    if (contains(names_of(c.signature->derived), name)) c = c.with(name, shape[axis]);
  }
  return c;
}

Slots::Slots(const Case& c, const Arrays& inputs)
    : lengths(sequence_lengths(c, "t")),
      indices_(inputs.at("state_indices")),
      accepted_(c.meets({"drafts"}) ? &inputs.at("num_accepted_tokens") : nullptr),
      pad_(c.text("pad_slot")),
      count_(c.integer("slots")),
      room_(c.operand("state_indices").dimensions.size() > 1
                ? indices_.shape[1]
                : c.integer("history") - c.integer("width") + 2) {}

int64_t Slots::accepted(int64_t sequence) const {
  return accepted_ != nullptr ? int64_t((*accepted_)[{sequence}]) : 1;
}

int64_t Slots::slot(int64_t sequence, int64_t column) const {
  const auto given = int64_t(indices_[{sequence, column}]);
  return given == 0 && pad_ == "0" ? -1 : given;
}

// The count of a padding sequence may be anything.
int64_t Slots::start_column(int64_t sequence) const {
  return column(std::clamp<int64_t>(accepted(sequence), 1, room_) - 1);
}

int64_t Slots::after(int64_t sequence, int64_t token) const {
  const bool kept = token < lengths[sequence] && start(sequence) >= 0 &&
                    (accepted_ != nullptr || token == lengths[sequence] - 1);
  return kept ? slot(sequence, column(token)) : -1;
}

std::string Slots::draft_problem(int64_t sequence) const {
  if (accepted_ == nullptr) return "";
  if (accepted(sequence) < 1 || accepted(sequence) > room_) {
    return fmt::format("num_accepted_tokens[{}] is {}, and must be from 1 to {}", sequence,
                       accepted(sequence), room_);
  }
  if (lengths[sequence] <= room_) return "";
  return fmt::format("sequence {} has {} tokens, and the pool keeps its states for {}", sequence,
                     lengths[sequence], room_);
}

std::string Slots::slot_problem(int64_t sequence, int64_t column,
                                std::vector<int64_t>& owners) const {
  const auto given = int64_t(indices_[{sequence, column}]);
  const auto because = [&](const std::string& cause) {
    return fmt::format("state_indices[{}{}] is {}, {}", sequence,
                       indices_.shape[1] > 1 ? fmt::format(", {}", column) : "", given, cause);
  };
  if (std::to_string(given) == pad_) return "";
  if (pad_ == "none" && (given == 0 || given == -1)) {
    return because(
        "so the case must say what marks padding: pad_slot=0 as in vLLM, or pad_slot=-1 as in "
        "FlashInfer and SGLang");
  }
  if (given < 0 || given >= count_)
    return because(fmt::format("and the pool has {} slots", count_));
  int64_t& owner = owners[given];
  if (owner >= 0 && owner != sequence) {
    return because(fmt::format("and sequence {} has that slot too", owner));
  }
  owner = sequence;
  return "";
}

std::string Slots::problem() const {
  if (room_ < 1) return "the pool has no room for a sequence's state";
  if (accepted_ == nullptr && indices_.shape[1] > 1) {
    return "state_indices has several slots for a sequence, which needs num_accepted_tokens";
  }
  std::vector<int64_t> owners(count_, -1);
  for (int64_t b = 0; b < std::ssize(lengths); ++b) {
    if (lengths[b] == 0) continue;
    std::string cause = start(b) >= 0 ? draft_problem(b) : "";
    for (int64_t i = 0; i < indices_.shape[1] && cause.empty(); ++i) {
      const bool used = i == start_column(b) || (i < lengths[b] && start(b) >= 0);
      if (used) cause = slot_problem(b, i, owners);
    }
    if (!cause.empty()) return cause;
  }
  return "";
}

std::string pool_problem(const Case& c, const Arrays& inputs) {
  return has_pool(c) ? Slots(c, inputs).problem() : "";
}

void require_possible_pool(const Case& c, const Arrays& inputs) {
  if (const std::string cause = pool_problem(c, inputs); !cause.empty()) throw UsageError(cause);
}

Expected untouched(const Array& pool) {
  return {.value = pool,
          .sigma = Array(pool.shape),
          .systematic = Array(pool.shape),
          .coherence = std::vector<float>(pool.rows(), 1),
          .guess = pool};
}

void leave_padding_undefined(const Slots& slots, Expected& o) {
  const Index& shape = o.value.shape;
  for (int64_t b = 0; b < shape[0]; ++b) {
    if (slots.start(b) >= 0) continue;
    const int64_t count = slots.lengths[b] * shape[2] * shape[3];
    std::fill_n(o.value.values.begin() + flatten(shape, {b}), count, unwritten());
    std::fill_n(o.systematic.values.begin() + flatten(shape, {b}), count, HUGE_VAL);
  }
}

std::vector<Equivalent> pool_equivalents(const Case& c) {
  return sequence_equivalents(
      c.with("slots", c.text("slots")).with("draft_tokens", c.text("draft_tokens")));
}

void add_pool_mistakes(std::vector<Mistake>& all, const Case& c, const Evaluate& right) {
  if (c.meets({"drafts"})) {
    all.push_back({"a kernel that ignores num_accepted_tokens", c,
                   with_changed(right, "num_accepted_tokens", [](double) { return 1.0; })});
  }
  if (has_pool(c) && c.text("pad_slot") == "-1") {
    all.push_back({"pad_slot=0, as in vLLM, where slot 0 is padding too", c.with("pad_slot", 0),
                   with_changed(right, "state_indices", [](double x) { return x == -1 ? 0 : x; })});
  }
}

}  // namespace attncheck
