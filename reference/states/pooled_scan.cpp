// The definition of a recurrence on a pool of states. For each sequence b that is not padding:
//
//   S = pool[state_indices[b, num_accepted_tokens[b] − 1]]      column 0 without drafts
//   for each token t:
//     S, o[b, t] = the operator's step
//     pool[state_indices[b, t]] = S                             without drafts, the last S only
//
// The state after token t is the final state of the first t + 1 tokens, and has its bound.
#include "reference/states/pooled_scan.hpp"

#include <algorithm>

#include "fixtures/errors.hpp"
#include "fixtures/sequences.hpp"
#include "reference/equivalents.hpp"
#include "reference/states/pool.hpp"

namespace attncheck {
namespace {

constexpr double kWorkOfElement = 10;  // to draw, store and judge one element of the pool

// Copies one entry of the first axis.
template <class T>
void copy_entry(const std::vector<T>& from, int64_t i, std::vector<T>& to, int64_t j,
                int64_t size) {
  std::copy_n(from.begin() + i * size, size, to.begin() + j * size);
}

int64_t entry_size(const Array& x) { return flatten(x.shape, {1}); }

void store(const Expected& states, int64_t sequence, Expected& pool, int64_t slot) {
  const int64_t size = entry_size(pool.value);
  for (const auto field : {&Expected::value, &Expected::sigma, &Expected::systematic}) {
    copy_entry((states.*field).values, sequence, (pool.*field).values, slot, size);
  }
  copy_entry(states.coherence, sequence, pool.coherence, slot, size / pool.value.shape[3]);
  pool.may_overflow |= states.may_overflow;
}

Expectations evaluate_pool(const Evaluate& scan, const Case& c, const Arrays& inputs,
                           const Numerics& numerics, int threads) {
  require_possible_pool(c, inputs);
  const Slots slots(c, inputs);
  const Array& pool = inputs.at("state_pool");
  const Case stateless = pruned(c.without("pool"));
  Array initial(c.shape(c.operand("initial_state")));
  auto lengths = slots.lengths;
  for (int64_t b = 0; b < std::ssize(lengths); ++b) {
    if (slots.start(b) < 0) lengths[b] = 0;
    if (lengths[b] > 0)
      copy_entry(pool.values, slots.start(b), initial.values, b, entry_size(pool));
  }
  const auto first_tokens = [&](int64_t count) {
    const Case part = with_lengths(stateless, "t", lengths).with("t", count);
    Arrays own = cut_inputs(part, {}, inputs);
    own["initial_state"] = initial;
    return scan(part.with("initial_state", "given").with("final_state", "yes"), own, numerics,
                threads);
  };

  const int64_t tokens = c.integer("t");
  Expected new_pool = untouched(pool);
  Expectations all;
  for (int64_t count = c.meets({"drafts"}) ? 1 : tokens; count <= tokens; ++count) {
    all = first_tokens(count);
    for (int64_t b = 0; b < std::ssize(lengths); ++b) {
      if (lengths[b] == 0) continue;
      const int64_t slot = slots.after(b, (c.meets({"drafts"}) ? count : lengths[b]) - 1);
      if (slot >= 0) store(all.at("final_state"), b, new_pool, slot);
    }
  }
  leave_padding_undefined(slots, all.at("o"));
  all.erase("final_state");
  all["new_state_pool"] = std::move(new_pool);
  return all;
}

// Of states [slot, key, head, value] with as many keys as values.
void transpose(Array& states) {
  for (int64_t i = 0; i < states.size(); ++i) {
    const auto [slot, key, head, value] = unflatten(states.shape, i);
    if (key < value) std::swap(states.values[i], states[{slot, value, head, key}]);
  }
}

}  // namespace

Signature with_pool(Signature signature) {
  const Operand state = find_named(signature.operands, "tensor", "initial_state");
  add_pool(signature, state, Drafts::in_own_slots, {"grad=none"});
  signature.constraints += " pool=yes->initial_state=none pool=yes->final_state=no";
  return signature;
}

Evaluate through_pool(Evaluate scan) {
  return [scan = std::move(scan)](const Case& c, const Arrays& inputs, const Numerics& numerics,
                                  int threads) {
    return has_pool(c) ? evaluate_pool(scan, c, inputs, numerics, threads)
                       : scan(c, inputs, numerics, threads);
  };
}

double work_with_pool(const Case& c, double scan_work) {
  if (!has_pool(c)) return scan_work;
  double elements = 1;
  for (const int64_t size : c.shape(c.operand("state_pool"))) elements *= double(size);
  return scan_work * (c.real("draft_tokens") + 1) / 2 + kWorkOfElement * elements;
}

void add_pooled_scan_mistakes(std::vector<Mistake>& all, const Case& c, const Evaluate& right) {
  if (!has_pool(c)) return;
  add_pool_mistakes(all, c, right);
  if (c.operand("state_pool").transposed.empty() || c.integer("d") != c.integer("dv")) return;
  all.push_back({c.meets({"transposed_state"}) ? "transposed_state=no" : "transposed_state=yes", c,
                 [right](const Case& same, Arrays inputs, const Numerics& numerics, int threads) {
                   transpose(inputs.at("state_pool"));
                   Expectations expected = right(same, inputs, numerics, threads);
                   Expected& pool = expected.at("new_state_pool");
                   for (Array* x : {&pool.value, &pool.sigma, &pool.systematic, &pool.guess})
                     transpose(*x);
                   return expected;
                 }});
}

}  // namespace attncheck
