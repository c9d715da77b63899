// Reads a call as the one recurrence of chunks.hpp, and lays out its workspace.
#pragma once

#include "kernels/chunked/chunks.hpp"
#include "kernels/chunked/runs.hpp"

namespace attncheck::inline ATTNCHECK_TARGET {
namespace chunked {

// Where the log gate comes from.
enum class Gate {
  kNone,
  kRetention,  // log(1 - 2^(-5 - head))
  kGiven,
  kSoftplus,  // -exp(A_log) softplus(g + dt_bias)
  kStep,      // A dt, where v is dt x
};

// The call's own tensors, where an elementwise step lies between them and the recurrence.
struct Given {
  Gate gate;
  bool l2norm;
  bool beta_sigmoid;
  bool normalize;
  bool shared_keys;  // several heads of the state read one of q and k
  Variable q, k, v, o, beta;
  Variable raw;   // g or dt
  Variable rate;  // A_log or A
  Variable bias;

  ATTNCHECK_ANYWHERE bool changes_keys() const { return l2norm || shared_keys; }
  ATTNCHECK_ANYWHERE bool changes_values() const { return normalize || gate == Gate::kStep; }
};

struct Problem {
  Params core;
  Given given;
};
static_assert(sizeof(Problem) <= 4096, "the limit of a kernel's parameters");

inline Given read_given(const attncheck_call* call, Gate gate) {
  using linear::find_variable;
  const bool ssd = gate == Gate::kStep;
  const Variable q = find_variable(call, ssd ? "C" : "q");
  const Variable v = find_variable(call, ssd ? "x" : "v");
  const Variable bias = find_variable(call, "dt_bias", linear::kOfHeads);
  return {.gate = bias.present() ? Gate::kSoftplus : gate,
          .l2norm = linear::is_yes(call, "l2norm"),
          .beta_sigmoid = linear::is_yes(call, "beta_sigmoid"),
          .normalize = linear::is_yes(call, "normalize"),
          .shared_keys = q.shape[2] != v.shape[2],
          .q = q,
          .k = find_variable(call, ssd ? "B" : "k"),
          .v = v,
          .o = find_variable(call, "o"),
          .beta = find_variable(call, "beta"),
          .raw = find_variable(call, ssd ? "dt" : "g"),
          .rate = find_variable(call, ssd ? "A" : "A_log", linear::kOfHeads),
          .bias = bias};
}

// Enough bf16 terms to hold the coarsest dtype of q, k and v: 8, 11 or 24 bits.
inline int count_terms(const Given& given) {
  const auto any = [&](Element element) {
    return given.q.element == element || given.k.element == element || given.v.element == element;
  };
  if (any(Element::kBfloat16)) return 1;
  return any(Element::kHalf) ? 2 : kMostTerms;
}

inline View take_floats(Arena& arena, int64_t a, int64_t b, int64_t c, int64_t d) {
  return {.data = arena.take<float>(a * b * c * d),
          .element = Element::kFloat,
          .shape = {a, b, c, d},
          .stride = {b * c * d, c * d, d, 1}};
}

inline Problem plan(const attncheck_call* call, Gate gate, Arena& arena) {
  const Given given = read_given(call, gate);
  const linear::Sequences sequences = linear::read_sequences(call, given.v);
  const int keys = given.k.columns();
  const int values = given.v.columns() + (given.normalize ? 1 : 0);
  const int gates = given.raw.present() ? given.raw.columns() : 1;
  const double usual_scale = gate == Gate::kStep ? 1 : 1 / __builtin_sqrt(keys);
  Params p{.sequences = sequences,
           .slots = count_slots(sequences),
           .heads = given.v.shape[2],
           .terms = count_terms(given),
           .scale = static_cast<float>(linear::find_number(call, "scale", usual_scale)),
           .by_channel = gates > 1,
           .delta_rule = given.beta.present(),
           .q = given.q,
           .k = given.k,
           .v = given.v,
           .o = given.o,
           .initial_state = linear::find_variable(call, "initial_state", linear::state_axes(call)),
           .final_state = linear::find_variable(call, "final_state", linear::state_axes(call))};

  const auto by_token = [&](int64_t columns, bool needed = true) {
    return needed ? take_floats(arena, sequences.batches, sequences.tokens, p.heads, columns)
                  : View{};
  };
  const bool backward = given.o.gradient.present();
  const int64_t chunk = smaller<int64_t>(kTile, sequences.longest);
  p.gate_sums = by_token(p.by_channel ? round_up(gates, kRun) : 1);
  if (backward) {
    p.scores = {by_token(chunk), by_token(chunk)};
    p.states = {take_floats(arena, p.slots, p.heads, keys, values),
                take_floats(arena, p.slots, p.heads, keys, values)};
  }
  p.gate_gradient = given.rate.present() ? by_token(gates, backward) : given.raw.gradient;
  if (given.l2norm) {
    p.q = {arena.take_like<float>(given.q)};
    p.k = {arena.take_like<float>(given.k)};
  }
  if (given.changes_keys()) {
    p.q.gradient = by_token(keys, given.q.gradient.present());
    p.k.gradient = by_token(keys, given.k.gradient.present());
  }
  if (given.changes_values()) p.v = {by_token(values), by_token(values, backward)};
  if (given.normalize) p.o = {by_token(values), by_token(values, backward)};
  p.u = p.v;
  if (p.delta_rule) {
    p.overlaps = {by_token(chunk, backward), by_token(chunk, backward)};
    p.inverse = by_token(chunk, backward);
    p.beta = {by_token(1), by_token(1, given.beta.gradient.present())};
    p.u = by_token(values, backward);
    p.d_residual = by_token(values, backward);
    p.weighted = by_token(values, backward);
  }
  return {p, given};
}

}  // namespace chunked
}  // namespace attncheck::inline ATTNCHECK_TARGET
