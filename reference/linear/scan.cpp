// The three sweeps of a scan: forward; backward with the state's gradient; and forward again for
// the gradients that need the state. None keeps a state for later, so memory grows as t (d + dv).
#include "reference/linear/scan.hpp"

#include <algorithm>
#include <memory>
#include <utility>

#include "reference/linear/feedback.hpp"
#include "reference/linear/gate_gradient.hpp"
#include "reference/linear/sweep.hpp"

namespace attncheck::linear {
namespace {

class Recurrence {
 public:
  explicit Recurrence(const Scan& s)
      : s_(s),
        p_(precision_of(s)),
        pace_(pace_of(s, p_, Direction::forward)),
        output_side_(s.across ? Side::value : Side::key) {}

  Scanned forward() {
    y_.written = s_.a ? *s_.v : Estimate{};  // for its shape, until y is known
    Sweep sweep = forward_sweep();
    Reading o = sweep.reading(*s_.q, output_side_);
    if (s_.a) {
      y_ = make_feedback(s_, sweep, sweep.reading(*s_.a, Side::key), forward_sizes(), pace_,
                         Direction::forward);
    }
    const auto feed_back = [&](int64_t t) {
      y_.read(sweep, t);
      if (!s_.is_delta()) return;
      // An error that all channels' gates share scales y, and is not erased.
      y_.written.variance.row(t) +=
          pace_.noise.row(t).minCoeff() * y_.written.value.row(t).square();
      add_value(y_.written, t);
    };
    run_forward(sweep, [&](int64_t t) { sweep.read(o, t); }, feed_back);
    if (s_.a) y_.reading.out = sweep.finish(std::move(y_.reading));
    Tape& tape = *s_.k->tape;
    tape.drift = std::max(tape.drift, p_.drift + pace_.drift);
    result_ = {tape.leaf(sweep.finish(std::move(o))), tape.leaf(sweep.last_state())};
    return result_;
  }

  void backward() {
    const Estimate d_o = result_.o->take_gradient();
    const Estimate d_final = result_.final->take_gradient();
    GateGradient dg(s_, p_);
    Feedback dy;
    const Energies adjoint = run_backward(d_o, d_final, dy, dg);

    Sweep sweep = forward_sweep();
    Reading dq = sweep.reading(d_o, opposite(output_side_));
    Reading da;
    if (s_.a) {
      da = sweep.reading(dy.reading.out, Side::value, &unerased_);
      da.size2 = dy.written.value.square().max(dy.opening) + dy.sizes;
      for (Reading* r : {&dq, &da}) add_solve_overlap(*r, s_.v->value);
    }
    run_forward(
        sweep, [&](int64_t t) { sweep.read(dq, t); }, [&](int64_t t) { sweep.read(da, t); });
    if (s_.a) pass_on(s_.a, sweep.finish(std::move(da)), dg, 1, !s_.is_delta());
    Estimate d_query = sweep.finish(std::move(dq), true);
    dg.add(s_.across ? d_o : *s_.q, s_.across ? *result_.o : d_query, 1, s_.reads_before);
    s_.q->add_gradient(std::move(d_query));

    const Pair arriving = output_pair(d_o);
    double alike = mean_overlap(arriving.v->value, s_.v->value);
    if (s_.g->value.cols() == 1) alike *= mean_overlap(arriving.k->value, s_.k->value);
    const Vector last = (result_.final->value * d_final.value).colwise().sum();
    s_.g->add_gradient(dg.finish(last, pace_, sweep.energies(), adjoint, alike));
  }

 private:
  [[nodiscard]] Var b() const { return s_.b ? s_.b : s_.k; }

  // The delta rule writes k (v + y)ᵀ.
  [[nodiscard]] std::vector<Pair> forward_pairs() const {
    std::vector<Pair> pairs{{s_.k.node, s_.is_delta() ? &y_.written : s_.v.node}};
    if (s_.b) pairs.push_back({s_.b.node, &y_.written});
    return pairs;
  }

  [[nodiscard]] Pair output_pair(const Estimate& d_o) const {
    return s_.across ? Pair{&d_o, s_.q.node} : Pair{s_.q.node, &d_o};
  }

  [[nodiscard]] Sweep forward_sweep() const {
    return {s_, *s_.initial, pace_, p_, forward_pairs()};
  }

  // v and y are rounded before they cancel.
  void add_value(Estimate& y, int64_t t) const {
    y.variance.row(t) += s_.v->variance.row(t) +
                         p_.operand * (y.value.row(t).square() + s_.v->value.row(t).square());
    y.value.row(t) += s_.v->value.row(t);
  }

  // The delta rule's solve starts from v itself, any other from Σ (a·k) v.
  [[nodiscard]] Matrix forward_sizes() const {
    const Matrix& v = s_.v->value;
    if (s_.is_delta()) {
      const Vector reach = s_.a->value.square().rowwise().sum();
      const Matrix passed = v.square().colwise() * s_.k->value.square().rowwise().sum();
      const Matrix none = Matrix::Zero(v.rows(), v.cols());
      return solve_sizes(none, passed, pace_, Direction::forward).colwise() * reach;
    }
    const Matrix sums =
        unerased_sums(s_, pace_, Direction::forward, s_.a->value, s_.k->value, v).square();
    return solve_sizes(sums, sums, pace_, Direction::forward);
  }

  template <class Output, class Feed>
  void run_forward(Sweep& sweep, Output output, Feed feed) const {
    const auto pairs = forward_pairs();
    for (int64_t t = 0; t < s_.v->value.rows(); ++t) {
      if (s_.reads_before) output(t);
      if (s_.b) feed(t);
      sweep.decay(t);
      if (s_.is_delta()) feed(t);
      for (const Pair& pair : pairs) sweep.write(*pair.k, *pair.v, t);
      if (s_.a) sweep.leak(*b(), y_.carried, t, !s_.is_delta());
      if (!s_.reads_before) output(t);
    }
  }

  // The mirror of run_forward: each reading becomes a write, and each write two readings.
  Energies run_backward(const Estimate& d_o, const Estimate& d_final, Feedback& dy,
                        GateGradient& dg) {
    const Pace pace = pace_of(s_, p_, Direction::backward);
    const Pair arriving = output_pair(d_o);
    std::vector<Pair> pairs{arriving};
    Estimate& y = y_.reading.out;
    Matrix size2;
    if (s_.a) {
      dy.written = filled(y.value.rows(), y.value.cols(), 0);
      pairs.push_back({s_.a.node, &dy.written});
      unerased_ = unerased_sums(s_, pace, Direction::backward, b()->value, s_.q->value, d_o.value);
    }
    if (s_.a) size2 = y.value.square().max(y_.opening);
    const double solved = s_.a ? largest_norm(y.value) + largest_norm(s_.v->value) : 0;
    if (s_.is_delta()) {
      size2 += s_.v->value.square();
      for (int64_t t = 0; t < y.value.rows(); ++t) add_value(y, t);
    }
    Sweep sweep(s_, d_final, pace, p_, pairs);
    Reading dk;
    Reading dv;
    Reading db;
    if (!s_.is_delta()) {
      dk = sweep.reading(*s_.v, Side::value);
      dv = sweep.reading(*s_.k, Side::key);
    }
    if (s_.a) {
      db = sweep.reading(y, Side::value, &s_.v->value);
      db.size2 = std::move(size2);
      const Matrix sums2 = unerased_.square();
      dy = make_feedback(s_, sweep, sweep.reading(*b(), Side::key),
                         solve_sizes(sums2, sums2, pace, Direction::backward), pace,
                         Direction::backward);
    }
    for (int64_t t = s_.v->value.rows() - 1; t >= 0; --t) {
      if (!s_.reads_before) sweep.write(*arriving.k, *arriving.v, t);
      if (!s_.is_delta()) {
        sweep.read(dk, t);
        sweep.read(dv, t);
      }
      if (s_.a) {
        sweep.read(db, t);
        dy.read(sweep, t);
      }
      if (s_.b) sweep.decay(t);
      if (s_.a) {
        sweep.write(*s_.a, dy.written, t);
        sweep.leak(*s_.a, dy.carried, t, !s_.is_delta());
      }
      if (!s_.b) sweep.decay(t);
      if (s_.reads_before) sweep.write(*arriving.k, *arriving.v, t);
    }
    if (s_.a) {
      dy.reading.out = sweep.finish(std::move(dy.reading));
      // The gradient of the chunk's inverse, which is multiplied by that inverse twice.
      const double arrived = largest_norm(unerased_) + largest_norm(dy.written.value);
      s_.k->tape->overflows |= 2 * arrived * solved > p_.format.max;
      pass_on(b(), sweep.finish(std::move(db)), dg, -1, false);
    }
    if (!s_.is_delta()) pass_on(s_.k, sweep.finish(std::move(dk)), dg, -1, false);
    s_.v->add_gradient(s_.is_delta() ? dy.reading.out : sweep.finish(std::move(dv)));
    s_.initial->add_gradient(sweep.last_state());
    return sweep.energies();
  }

  static void pass_on(Var x, Estimate dx, GateGradient& dg, double sign, bool before) {
    dg.add(*x, dx, sign, before);
    x->add_gradient(std::move(dx));
  }

  Scan s_;
  Precision p_;
  Pace pace_;
  Side output_side_;
  Feedback y_;
  Matrix unerased_;  // what a chunk's backward solve starts from
  Scanned result_;
};

}  // namespace

Scanned scan(const Scan& given) {
  Scan s = given;
  Tape& tape = *s.k->tape;
  if (!s.g) s.g = tape.leaf(filled(s.k->value.rows(), 1, 0));
  if (!s.initial) s.initial = tape.leaf(filled(s.v->value.cols(), s.k->value.cols(), 0));
  // A kernel that applies a scale of 0 last can still overflow before.
  tape.overflows |=
      s.scale == 0 && largest_norm(s.q->value) * largest_norm((s.across ? s.v : s.k)->value) >
                          precision_of(s).format.max;
  if (s.scale != 1) s.q = s.q * s.scale;
  const auto recurrence = std::make_shared<Recurrence>(s);
  tape.backward_steps.emplace_back([recurrence] { recurrence->backward(); });
  return recurrence->forward();
}

}  // namespace attncheck::linear
