// Runs the three sweeps of a scan: forward; backward with the state's gradient; and forward again
// for the gradients that need the state. None keeps a state for later, so memory grows as
// t (d + dv).
#include "reference/linear/scan/scan.hpp"

#include <algorithm>
#include <memory>
#include <utility>

#include "reference/linear/bounds/solve.hpp"
#include "reference/linear/scan/gate_gradient.hpp"
#include "reference/linear/scan/low_rank.hpp"
#include "reference/linear/scan/result_errors.hpp"

namespace attncheck::linear {
namespace {

class Recurrence {
 public:
  explicit Recurrence(const Scan& s)
      : s_(s),
        p_(precision_of(s)),
        decays_(decays_of(s.g->value)),
        growth_(error_growth(s, p_, decays_, Direction::forward)) {}

  Scanned forward() {
    State state = first_state();
    Readout o = errors_.start_readout(state, *s_.q, s_.q_side);
    if (s_.a) {
      const Matrix rhs =
          s_.b ? right_hand_sides(s_, growth_, s_.a->value, s_.k->value, s_.v->value) : Matrix();
      y_ = start_low_rank(state, errors_.start_readout(state, *s_.a, Side::key), rhs);
    }
    sweep_forward(state, o, y_);
    if (s_.a) y_.readout.out = errors_.finish(state, std::move(y_.readout));
    y_.rhs2 = Matrix();
    Tape& tape = *s_.k->tape;
    tape.systematic = std::max(tape.systematic, p_.systematic + growth_.systematic);
    result_ = {tape.leaf(errors_.finish(state, std::move(o))),
               tape.leaf(errors_.last_state(state))};
    return result_;
  }

  void backward() {
    const Estimate d_o = result_.o->take_gradient();
    Estimate d_final = result_.final->take_gradient();
    const Vector last = (result_.final->value * d_final.value).colwise().sum();
    GateGradient dg(s_);
    LowRank dy;
    Matrix dy_size2;
    const Estimate backward_squares = run_backward(d_o, std::move(d_final), dy, dy_size2, dg);

    State state = first_state();
    Readout dq = errors_.start_readout(state, d_o, opposite(s_.q_side));
    Readout da;
    if (s_.a) {
      da = errors_.start_readout(state, dy.readout.out, Side::value, &backward_rhs_);
      da.size2 = std::move(dy_size2);
      for (Readout* r : {&dq, &da}) {
        r->overlap =
            r->overlap.binaryExpr(errors_.overlap_of(r->x->value, s_.v->value), &solve_overlap);
      }
    }
    sweep_again(state, dq, da, y_);
    if (s_.a) pass_on(s_.a, errors_.finish(state, std::move(da)), dg, 1, !s_.is_delta());
    Estimate d_query = errors_.finish(state, std::move(dq), true);
    const bool by_keys = s_.q_side == Side::key;
    dg.add(by_keys ? *s_.q : d_o, by_keys ? d_query : *result_.o, 1, s_.reads_before);
    s_.q->add_gradient(std::move(d_query));

    const OuterProduct upstream = upstream_term(d_o);
    double correlated = mean_of(errors_.overlap_of(upstream.v->value, s_.v->value));
    if (s_.g->value.cols() == 1) {
      correlated *= mean_of(errors_.overlap_of(upstream.k->value, s_.k->value));
    }
    s_.g->add_gradient(dg.finish(last, state, backward_squares, correlated));
  }

 private:
  [[nodiscard]] Var b() const { return s_.b ? s_.b : s_.k; }

  [[nodiscard]] OuterProduct upstream_term(const Estimate& d_o) const {
    return s_.q_side == Side::key ? OuterProduct{s_.q.node, &d_o} : OuterProduct{&d_o, s_.q.node};
  }

  // The delta rule writes k (v + y)ᵀ.
  [[nodiscard]] State first_state() const {
    std::vector<OuterProduct> writes{{s_.k.node, s_.is_delta() ? &y_.written : s_.v.node}};
    if (s_.b) writes.push_back({s_.b.node, &y_.written});
    return {s_, p_, growth_, std::move(writes), *s_.initial};
  }

  // Turns the delta rule's y into v + y.
  void add_value(Estimate& y, Matrix& size2) const {
    for_elements(size2, [&, p = p_](int64_t i) {
      size2(i) += square(s_.v->value(i));
      y.set(i, corrected_value(y.at(i), s_.v->at(i), p));
    });
  }

  // Returns the `mean_squares` of the state's gradient. `dy_size2` gets the squares of the terms
  // that dy is the sum of.
  Estimate run_backward(const Estimate& d_o, Estimate d_final, LowRank& dy, Matrix& dy_size2,
                        GateGradient& dg) {
    const ErrorGrowth growth = error_growth(s_, p_, decays_, Direction::backward);
    State state{s_, p_, growth, {upstream_term(d_o)}, std::move(d_final)};
    if (s_.a) state.writes.push_back({s_.a.node, &dy.written});
    Readout dk;
    Readout dv;
    Readout db;
    if (!s_.is_delta()) {
      dk = errors_.start_readout(state, *s_.v, Side::value);
      dv = errors_.start_readout(state, *s_.k, Side::key);
    }
    double solved = 0;
    if (s_.a) {
      Estimate& y = y_.readout.out;
      solved = largest_norm(y.value) + largest_norm(s_.v->value);
      db = errors_.start_readout(state, y, Side::value, &s_.v->value);
      db.size2 = y_.term_squares(y.value, growth_);
      if (s_.is_delta()) add_value(y, db.size2);
      backward_rhs_ = right_hand_sides(s_, growth, b()->value, s_.q->value, d_o.value);
      dy = start_low_rank(state, errors_.start_readout(state, *b(), Side::key), backward_rhs_);
    }
    sweep_backward(state, dk, dv, db, dy);
    if (s_.a) {
      dy.readout.out = errors_.finish(state, std::move(dy.readout));
      dy_size2 = dy.term_squares(dy.written.value, growth);
      for_elements(dy_size2, [&](int64_t i) { dy_size2(i) += dy.rhs2(i); });
      dy.rhs2 = Matrix();
      dy.inherited = Matrix();
      // The gradient of the chunk's inverse, which is multiplied by that inverse twice.
      const double arrived = largest_norm(backward_rhs_) + errors_.summary(dy.written).largest_norm;
      s_.k->tape->overflows |= 2 * arrived * solved > p_.format.max;
      pass_on(b(), errors_.finish(state, std::move(db)), dg, -1, false);
    }
    if (!s_.is_delta()) pass_on(s_.k, errors_.finish(state, std::move(dk)), dg, -1, false);
    s_.v->add_gradient(s_.is_delta() ? dy.readout.out : errors_.finish(state, std::move(dv)));
    s_.initial->add_gradient(errors_.last_state(state));
    return std::move(state.mean_squares);
  }

  static void pass_on(Var x, Estimate dx, GateGradient& dg, double sign, bool before) {
    dg.add(*x, dx, sign, before);
    x->add_gradient(std::move(dx));
  }

  Scan s_;
  Precision p_;
  Decays decays_;
  ErrorGrowth growth_;
  ResultErrors errors_{s_, p_};
  LowRank y_;
  Matrix backward_rhs_;  // the right-hand sides of the backward solve
  Scanned result_;
};

}  // namespace

Scanned scan(Scan s) {
  Tape& tape = *s.k->tape;
  if (!s.g) s.g = tape.leaf(filled(s.k->value.rows(), 1, 0));
  if (!s.initial) s.initial = tape.leaf(filled(s.v->value.cols(), s.k->value.cols(), 0));
  const Var read_by_q = s.q_side == Side::key ? s.k : s.v;
  // A kernel that applies a scale of 0 last can still overflow before.
  tape.overflows |= s.scale == 0 && largest_norm(s.q->value) * largest_norm(read_by_q->value) >
                                        precision_of(s).format.max;
  if (s.scale != 1) s.q = s.q * s.scale;
  const auto recurrence = std::make_shared<Recurrence>(s);
  tape.backward_steps.emplace_back([recurrence] { recurrence->backward(); });
  return recurrence->forward();
}

}  // namespace attncheck::linear
