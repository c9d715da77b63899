// The three sweeps of a scan: forward; backward with the state's gradient; and forward again for
// the gradients that need the state. None keeps a state for later, so memory grows as t (d + dv).
#include "reference/linear/scan.hpp"

#include <algorithm>
#include <cmath>
#include <memory>
#include <utility>

#include "reference/linear/gate_gradient.hpp"

namespace attncheck::linear {
namespace {

// A chunk solves a triangular system for all its y = Sᵀa at once. It rounds the right-hand side,
// the inverse and their product.
constexpr double kSolveRoundings = 3;
// The inverse mixes about this many tokens into each.
constexpr double kSolveSpan = 16;

// What a sweep writes: S += k vᵀ.
struct Pair {
  const Estimate* k;
  const Estimate* v;

  [[nodiscard]] const Matrix& on(Side side) const { return (side == Side::key ? k : v)->value; }
};

Side opposite(Side side) { return side == Side::key ? Side::value : Side::key; }

double mean_or_1(const Vector& x) { return x.size() > 0 ? x.mean() : 1; }

double largest_norm2(const Matrix& x) {
  return x.size() > 0 ? x.square().rowwise().sum().maxCoeff() : 0;
}

// The relative variance of an operand whose errors repeat from token to token.
double shared_variance(const Estimate& x) {
  const double energy = x.value.square().sum();
  return x.run > 1 && energy > 0 ? std::min(x.variance.sum() / energy, 1.0) : 0;
}

// A state with the pairs that are written to it, from which its readings get their errors.
class Sweep : public State {
 public:
  Sweep(const Scan& s, const Estimate& initial, const Pace& pace, const Precision& precision,
        std::vector<Pair> pairs)
      : State(initial, pace, precision),
        s_(s),
        pace_(pace),
        p_(precision),
        pairs_(std::move(pairs)) {}

  // `like` stands for x where x itself is not yet known, or is what cancellation left.
  [[nodiscard]] Reading reading(const Estimate& x, Side side, const Matrix* like = nullptr) const {
    Reading r{.x = &x,
              .side = side,
              .overlap = Vector::Ones(x.value.rows()),
              .out = filled(x.value.rows(), pairs_[0].on(opposite(side)).cols(), 0)};
    for (const Pair& pair : pairs_) {
      r.overlap = r.overlap.max(overlap(like != nullptr ? *like : x.value, pair.on(side)));
    }
    return r;
  }

  // Adds the errors that a whole result shares, and those of underflow. A chunk's operands can
  // underflow however little of them the decay leaves.
  Estimate finish(Reading&& r) const {
    Estimate& out = r.out;
    const double n = r.x->value.cols();
    const double state2 = largest_state2();
    const double chunk = std::min<double>(s_.chunk, out.value.rows());
    const Vector x2 = r.x->value.square().rowwise().sum();
    Vector underflow = x2 + n * state2;
    double shared = p_.operand + shared_variance(*r.x);
    for (const Pair& pair : pairs_) {
      const Matrix& other = pair.on(opposite(r.side));
      const double own2 = largest_norm2(pair.on(r.side));
      const double other2 = largest_norm2(other) / double(other.cols());
      underflow += chunk * (other2 + x2 * (other2 + r.overlap * own2 / n));
      shared += shared_variance(*pair.k) + shared_variance(*pair.v);
      out.aligned = std::max(out.aligned, mean_or_1(overlap(other, other)));
      check_size(std::sqrt(largest_norm2(r.x->value) * own2), p_.format);
    }
    check_size(std::sqrt(largest_norm2(r.x->value) * n * state2), kFp32);
    out.variance += (shared * out.value.square()).colwise() + p_.underflow * underflow;
    out.run = double(s_.chunk);
    s_.k->tape->check_range(out, p_.format);
    s_.k->tape->check_range(*r.x, p_.format);
    return std::move(out);
  }

  [[nodiscard]] Estimate last_state() const {
    Estimate state = now();
    double underflow = 1;
    double shared = p_.operand;
    for (const Pair& pair : pairs_) {
      for (const Estimate* x : {pair.k, pair.v}) {
        underflow += double(s_.chunk) * largest_norm2(x->value) / double(x->value.cols());
        shared += shared_variance(*x);
        s_.k->tape->check_range(*x, p_.format);
      }
    }
    state.variance += shared * state.value.square() + p_.underflow * underflow;
    check_size(std::sqrt(double(state.value.rows()) * largest_state2()), p_.format);
    return state;
  }

 private:
  // The largest mean square of a key channel's row.
  [[nodiscard]] double largest_state2() const {
    const double last = now().value.square().colwise().mean().maxCoeff();
    return energies().value2.size() > 0 ? std::max(last, energies().value2.maxCoeff()) : last;
  }

  // A kernel may apply the scale last.
  void check_size(double size, const Format& format) const {
    s_.k->tape->overflows |= size >= format.max * std::min(std::abs(s_.scale), 1.0) && size > 0;
  }

  const Scan& s_;
  const Pace& pace_;
  const Precision& p_;
  std::vector<Pair> pairs_;
};

// The squares that a solve's roundings act on: a token's right-hand side, and its neighbours'.
Matrix solve_sizes(const Matrix& own2, const Matrix& passed2, const Pace& pace,
                   Direction direction) {
  Matrix sizes = own2;
  Vector running = Vector::Zero(own2.cols());
  for (int64_t step = 0; step < own2.rows(); ++step) {
    const int64_t t = token_at(direction, step, own2.rows());
    const double kept2 = square(pace.kept.row(t).maxCoeff());
    if (direction == Direction::forward) running *= kept2;
    sizes.row(t) += running.transpose();
    running += (passed2.row(t).transpose() - running) / kSolveSpan;
    if (direction == Direction::backward) running *= kept2;
  }
  return sizes;
}

// y = Sᵀa in a forward sweep, dy = dSᵀb in a backward one.
struct Feedback {
  Reading reading;
  Matrix sizes;      // see solve_sizes
  Estimate written;  // with only the errors that are new at its token

  void read(Sweep& sweep, int64_t t, const Precision& p) {
    sweep.read(reading, t);
    const auto fresh = sweep.fresh().transpose();
    written.value.row(t) = reading.out.value.row(t);
    written.variance.row(t) = kSolveRoundings * (fresh + p.operand * sizes.row(t));
    reading.out.variance.row(t) += written.variance.row(t) - fresh;
  }
};

class Recurrence {
 public:
  explicit Recurrence(const Scan& s)
      : s_(s),
        p_(precision_of(s)),
        pace_(pace_of(s, p_, Direction::forward)),
        output_side_(s.across ? Side::value : Side::key) {}

  Scanned forward() {
    const int64_t tokens = s_.v->value.rows();
    if (s_.a) y_.written = filled(tokens, s_.v->value.cols(), 0);
    if (s_.is_delta()) y_.written = *s_.v;
    Sweep sweep = forward_sweep();
    Reading o = sweep.reading(*s_.q, output_side_);
    if (s_.a) y_ = {sweep.reading(*s_.a, Side::key), forward_sizes(), std::move(y_.written)};
    const auto feed_back = [&](int64_t t) {
      y_.read(sweep, t, p_);
      if (s_.is_delta()) add_value(y_.written, t);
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
      da.size2 = dy.written.value.square() + dy.sizes;
    }
    run_forward(
        sweep, [&](int64_t t) { sweep.read(dq, t); }, [&](int64_t t) { sweep.read(da, t); });
    if (s_.a) pass_on(s_.a, sweep.finish(std::move(da)), dg, 1, !s_.is_delta());
    if (s_.across) {
      dg.add(d_o.value, *result_.o, 1, s_.reads_before);
      s_.q->add_gradient(sweep.finish(std::move(dq)));
    } else {
      pass_on(s_.q, sweep.finish(std::move(dq)), dg, 1, s_.reads_before);
    }

    const Pair arriving = output_pair(d_o);
    double alike = mean_or_1(overlap(arriving.v->value, s_.v->value));
    if (s_.g->value.cols() == 1) alike *= mean_or_1(overlap(arriving.k->value, s_.k->value));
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
      dy.sizes = solve_sizes(unerased_.square(), unerased_.square(), pace, Direction::backward);
      s_.k->tape->overflows |=
          largest_norm2(unerased_) * largest_norm2(s_.v->value) > square(p_.format.max);
    }
    if (s_.is_delta()) {
      size2 = y.value.square() + s_.v->value.square();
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
      dy.reading = sweep.reading(*b(), Side::key);
    }
    for (int64_t t = s_.v->value.rows() - 1; t >= 0; --t) {
      if (!s_.reads_before) sweep.write(*arriving.k, *arriving.v, t);
      if (!s_.is_delta()) {
        sweep.read(dk, t);
        sweep.read(dv, t);
      }
      if (s_.a) {
        sweep.read(db, t);
        dy.read(sweep, t, p_);
      }
      if (s_.is_delta()) sweep.write(*s_.a, dy.written, t);
      sweep.decay(t);
      if (s_.b) sweep.write(*s_.a, dy.written, t);
      if (s_.reads_before) sweep.write(*arriving.k, *arriving.v, t);
    }
    if (s_.a) {
      dy.reading.out = sweep.finish(std::move(dy.reading));
      pass_on(b(), sweep.finish(std::move(db)), dg, -1, false);
    }
    if (!s_.is_delta()) pass_on(s_.k, sweep.finish(std::move(dk)), dg, -1, false);
    s_.v->add_gradient(s_.is_delta() ? dy.reading.out : sweep.finish(std::move(dv)));
    s_.initial->add_gradient(sweep.last_state());
    return sweep.energies();
  }

  static void pass_on(Var x, Estimate dx, GateGradient& dg, double sign, bool before) {
    dg.add(x->value, dx, sign, before);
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
  if (s.scale != 1) s.q = s.q * s.scale;
  const auto recurrence = std::make_shared<Recurrence>(s);
  tape.backward_steps.emplace_back([recurrence] { recurrence->backward(); });
  return recurrence->forward();
}

}  // namespace attncheck::linear
