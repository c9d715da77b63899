// The three sweeps of a scan: forward; backward with the state's gradient; and forward again for
// the gradients that need the state. None keeps a state for later, so memory grows as t (d + dv).
#include "reference/linear/scan/scan.hpp"

#include <algorithm>
#include <memory>
#include <utility>

#include "reference/linear/scan/gate_gradient.hpp"
#include "reference/linear/scan/low_rank.hpp"
#include "reference/linear/scan/result_errors.hpp"

namespace attncheck::linear {
namespace {

void add_to(Matrix& sums, const Matrix& x) {
  for_blocks(x.rows(), x.cols(), [&](Range block) { flat(sums, block) += flat(x, block); });
}

class Recurrence {
 public:
  explicit Recurrence(const Scan& s)
      : s_(s),
        p_(precision_of(s)),
        decays_(decays_of(s.g->value)),
        pace_(pace_of(s, p_, decays_, Direction::forward)),
        output_side_(s.across ? Side::value : Side::key) {}

  Scanned forward() {
    State state = first_state();
    Reading o = sweeps_.reading(state, *s_.q, output_side_);
    if (s_.a) {
      const Matrix sums =
          s_.b ? unerased_sums(s_, pace_, s_.a->value, s_.k->value, s_.v->value) : Matrix();
      y_ = make_feedback(state, sweeps_.reading(state, *s_.a, Side::key), sums);
    }
    sweep_forward(state, o, y_);
    largest_ = state.largest;
    if (s_.a) y_.reading.out = sweeps_.finish(state, std::move(y_.reading));
    y_.sizes = Matrix();
    Tape& tape = *s_.k->tape;
    tape.drift = std::max(tape.drift, p_.drift + pace_.drift);
    result_ = {tape.leaf(sweeps_.finish(state, std::move(o))),
               tape.leaf(sweeps_.last_state(state))};
    return result_;
  }

  void backward() {
    const Estimate d_o = result_.o->take_gradient();
    Estimate d_final = result_.final->take_gradient();
    Vector last = Vector::Zero(d_final.value.cols());
    for (int64_t j = 0; j < d_final.value.rows(); ++j) {
      last += (result_.final->value.row(j) * d_final.value.row(j)).transpose();
    }
    GateGradient dg(s_, p_);
    Feedback dy;
    Matrix dy_size2;
    const Energies adjoint = run_backward(d_o, std::move(d_final), dy, dy_size2, dg);

    State state = first_state();
    Reading dq = sweeps_.reading(state, d_o, opposite(output_side_));
    Reading da;
    if (s_.a) {
      da = sweeps_.reading(state, dy.reading.out, Side::value, &unerased_);
      da.size2 = std::move(dy_size2);
      for (Reading* r : {&dq, &da}) {
        add_solve_overlap(*r, sweeps_.overlap_of(r->x->value, s_.v->value));
      }
    }
    sweep_again(state, dq, da, y_);
    if (s_.a) pass_on(s_.a, sweeps_.finish(state, std::move(da)), dg, 1, !s_.is_delta());
    Estimate d_query = sweeps_.finish(state, std::move(dq), true);
    dg.add(s_.across ? d_o : *s_.q, s_.across ? *result_.o : d_query, 1, s_.reads_before);
    s_.q->add_gradient(std::move(d_query));

    const Pair arriving = output_pair(d_o);
    double alike = mean_of(sweeps_.overlap_of(arriving.v->value, s_.v->value));
    if (s_.g->value.cols() == 1) {
      alike *= mean_of(sweeps_.overlap_of(arriving.k->value, s_.k->value));
    }
    s_.g->add_gradient(dg.finish(last, pace_, state.energies, adjoint, alike));
  }

 private:
  [[nodiscard]] Var b() const { return s_.b ? s_.b : s_.k; }

  [[nodiscard]] Pair output_pair(const Estimate& d_o) const {
    return s_.across ? Pair{&d_o, s_.q.node} : Pair{s_.q.node, &d_o};
  }

  // The delta rule writes k (v + y)ᵀ.
  [[nodiscard]] State first_state() const {
    std::vector<Pair> pairs{{s_.k.node, s_.is_delta() ? &y_.written : s_.v.node}};
    if (s_.b) pairs.push_back({s_.b.node, &y_.written});
    return {s_, p_, pace_, std::move(pairs), *s_.initial, largest_};
  }

  // Turns the delta rule's y into v + y.
  void add_value(Estimate& y, Matrix& size2) const {
    for_elements(size2, [v = s_.v->value.data(), v_variance = s_.v->variance.data(),
                         value = y.value.data(), variance = y.variance.data(), size = size2.data(),
                         operand = p_.operand](int64_t i) {
      size[i] += square(v[i]);
      variance[i] = cancelled_variance(value[i], v[i], variance[i] + v_variance[i], operand);
      value[i] += v[i];
    });
  }

  // `dy_size2` gets the squares of the terms that dy is the sum of.
  Energies run_backward(const Estimate& d_o, Estimate d_final, Feedback& dy, Matrix& dy_size2,
                        GateGradient& dg) {
    const Pace pace = pace_of(s_, p_, decays_, Direction::backward);
    State state{s_, p_, pace, {output_pair(d_o)}, std::move(d_final)};
    if (s_.a) state.pairs.push_back({s_.a.node, &dy.written});
    Reading dk;
    Reading dv;
    Reading db;
    if (!s_.is_delta()) {
      dk = sweeps_.reading(state, *s_.v, Side::value);
      dv = sweeps_.reading(state, *s_.k, Side::key);
    }
    double solved = 0;
    if (s_.a) {
      Estimate& y = y_.reading.out;
      solved = largest_norm(row_energies(y.value)) + largest_norm(row_energies(s_.v->value));
      db = sweeps_.reading(state, y, Side::value, &s_.v->value);
      db.size2 = term_sizes(y_, y.value, pace_);
      if (s_.is_delta()) add_value(y, db.size2);
      unerased_ = unerased_sums(s_, pace, b()->value, s_.q->value, d_o.value);
      dy = make_feedback(state, sweeps_.reading(state, *b(), Side::key), unerased_);
    }
    sweep_backward(state, dk, dv, db, dy);
    if (s_.a) {
      dy.reading.out = sweeps_.finish(state, std::move(dy.reading));
      dy_size2 = term_sizes(dy, dy.written.value, pace);
      add_to(dy_size2, dy.sizes);
      dy.sizes = Matrix();
      dy.carried = Matrix();
      // The gradient of the chunk's inverse, which is multiplied by that inverse twice.
      const double arrived =
          largest_norm(row_energies(unerased_)) + sweeps_.largest_norm_of(dy.written);
      s_.k->tape->overflows |= 2 * arrived * solved > p_.format.max;
      pass_on(b(), sweeps_.finish(state, std::move(db)), dg, -1, false);
    }
    if (!s_.is_delta()) pass_on(s_.k, sweeps_.finish(state, std::move(dk)), dg, -1, false);
    s_.v->add_gradient(s_.is_delta() ? dy.reading.out : sweeps_.finish(state, std::move(dv)));
    s_.initial->add_gradient(sweeps_.last_state(state));
    return std::move(state.energies);
  }

  static void pass_on(Var x, Estimate dx, GateGradient& dg, double sign, bool before) {
    dg.add(*x, dx, sign, before);
    x->add_gradient(std::move(dx));
  }

  Scan s_;
  Precision p_;
  Decays decays_;
  Pace pace_;
  Side output_side_;
  Sweeps sweeps_{s_, p_};
  Feedback y_;
  double largest_ = 0;  // of any element of the forward state
  Matrix unerased_;     // what a chunk's backward solve starts from
  Scanned result_;
};

}  // namespace

Scanned scan(const Scan& given) {
  Scan s = given;
  Tape& tape = *s.k->tape;
  if (!s.g) s.g = tape.leaf(filled(s.k->value.rows(), 1, 0));
  if (!s.initial) s.initial = tape.leaf(filled(s.v->value.cols(), s.k->value.cols(), 0));
  const auto norm = [](Var x) { return largest_norm(row_energies(x->value)); };
  // A kernel that applies a scale of 0 last can still overflow before.
  tape.overflows |=
      s.scale == 0 && norm(s.q) * norm(s.across ? s.v : s.k) > precision_of(s).format.max;
  if (s.scale != 1) s.q = s.q * s.scale;
  const auto recurrence = std::make_shared<Recurrence>(s);
  tape.backward_steps.emplace_back([recurrence] { recurrence->backward(); });
  return recurrence->forward();
}

}  // namespace attncheck::linear
