// A pool of states, as serving stacks keep it: its options and tensors, and which slots a call may
// touch. docs/state-pools.md describes it.
#pragma once

#include "reference/operator.hpp"

namespace attncheck {

// Where the states after draft tokens are kept.
enum class Drafts { in_own_slots, in_one_slot };

// Adds the options pool, pad_slot and drafts, and their tensors. `state` has the axes, the dtype
// and the order of a batch of states, and `needs` is what the option pool needs.
void add_pool(Signature& signature, Operand state, Drafts drafts, const Needs& needs);

inline bool has_pool(const Case& c) { return c.meets({"pool"}); }

// The same case, with the sizes that it derives for one of the pool's tensors set to those of
// `shape`. They then stay as they are when b or t changes.
Case with_pool_shape(Case c, const Operand& operand, const Index& shape);

// The slots and accepted tokens of one call. The inputs must outlive it.
class Slots {
 public:
  Slots(const Case& c, const Arrays& inputs);

  // Why no kernel can be given these, with the position; empty if one can.
  [[nodiscard]] std::string problem() const;
  // The slot that a sequence starts from; negative for padding.
  [[nodiscard]] int64_t start(int64_t sequence) const {
    return slot(sequence, start_column(sequence));
  }
  // The slot that gets the state after that token; negative for none.
  [[nodiscard]] int64_t after(int64_t sequence, int64_t token) const;
  // How many tokens of the previous call count: 1 without drafts.
  [[nodiscard]] int64_t accepted(int64_t sequence) const;

  const std::vector<int64_t> lengths;

 private:
  [[nodiscard]] int64_t column(int64_t token) const { return indices_.shape[1] > 1 ? token : 0; }
  [[nodiscard]] int64_t start_column(int64_t sequence) const;
  [[nodiscard]] int64_t slot(int64_t sequence, int64_t column) const;
  [[nodiscard]] std::string draft_problem(int64_t sequence) const;
  [[nodiscard]] std::string slot_problem(int64_t sequence, int64_t column,
                                         std::vector<int64_t>& owners) const;

  const Array& indices_;
  const Array* accepted_;  // null without drafts
  std::string pad_;
  int64_t count_;
  int64_t room_;  // for how many tokens of a sequence the pool keeps states
};

// `problem` of a case's slots. Empty too for a case without a pool.
std::string pool_problem(const Case& c, const Arrays& inputs);
// Throws UsageError with it.
void require_possible_pool(const Case& c, const Arrays& inputs);

// A pool in which every element must keep its value, until the reference writes it.
Expected untouched(const Array& pool);
// Lets the kernel leave anything in the rows of `o` that belong to padding.
void leave_padding_undefined(const Slots& slots, Expected& o);

// Every way of `sequence_equivalents`, with the same pool in each call.
std::vector<Equivalent> pool_equivalents(const Case& c);
void add_pool_mistakes(std::vector<Mistake>& all, const Case& c, const Evaluate& right);

}  // namespace attncheck
