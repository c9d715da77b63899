// "The bound" of docs/cosine.md: the terms that normalising Q and K adds to those of softmax
// attention. They are pure functions, like those of reference/softmax/bounds/.
#pragma once

#include "reference/softmax/bounds/weights.hpp"

namespace attncheck::cosine {

using namespace softmax;

inline constexpr double kLeastNorm = 1e-12;  // as in PyTorch's normalize
// Up to this many elements of a group have one significand by chance.
inline constexpr int kChanceClass = 5;

// Of the sum of squares, the root and the quotient in fp32, for a group of `width` channels.
ATTNCHECK_HOST_DEVICE inline double fp32_error(double width) { return (width / 2 + 4) * kEpsilon; }

// The relative variance of each element of a unit vector. A fused kernel rounds the vector to the
// working format, and an unfused one the norm too.
ATTNCHECK_HOST_DEVICE inline double unit_variance(double width, const Numerics& numerics) {
  const int roundings = int(numerics.weights) + int(numerics.scores);
  return square(fp32_error(width) / 2) / 3 + roundings * variance_of(numerics.work);
}

// Elements with one significand round alike. A class of them has a share of the squared length.
struct Shares {
  double crowded = 0;    // Σ share
  double by_chance = 0;  // Σ share²

  // The variance of single elements covers a class of one.
  ATTNCHECK_HOST_DEVICE void add_class(int members, double share) {
    if (members > kChanceClass) {
      crowded += share;
    } else if (members > 1) {
      by_chance += square(share);
    }
  }
};

// λ: the relative error in a unit vector's length. `cast` is the relative variance of its elements.
ATTNCHECK_HOST_DEVICE inline Scalar length_error(const Shares& shares, double width, double cast,
                                                 const Numerics& numerics) {
  return {.variance = (numerics.scores ? variance_of(numerics.work) : 0) + cast * shares.by_chance,
          .systematic = fp32_error(width) + sqrt(3 * cast) * shares.crowded};
}

// The errors in both lengths move the whole `part` that their group gives to a score.
template <class T>
ATTNCHECK_HOST_DEVICE Uncertain<T> stretched_score(const Uncertain<T>& s, T part, const Scalar& a,
                                                   const Uncertain<T>& b) {
  return with_relative(
      s, part,
      Uncertain<T>{.variance = a.variance + b.variance, .systematic = a.systematic + b.systematic});
}

// The gradient through the norm. y is a unit vector, and g = Σ dS b its gradient, where b are its
// partners: the keys of a query, or the queries of a key. The errors of the radial part y·g are
// summed over the partners and over the channels.
template <class T>
struct RadialErrors {
  T of_terms{};  // the variance from dS
  T of_rest{};   // any other
  T systematic{};

  // `cosine` is y·b, `cast` the relative variance of b's elements, and `stretch` the β of its
  // length.
  ATTNCHECK_HOST_DEVICE void add_partner(const Uncertain<T>& ds, T ties, T cosine, double cast,
                                         T stretch) {
    of_terms += ds.variance * ties * square(cosine);
    of_rest += cast * square(ds.value * cosine) * ties;
    systematic += (ds.systematic + abs(ds.value) * stretch) * abs(cosine);
  }

  // The error of g in one channel that does not come from dS.
  ATTNCHECK_HOST_DEVICE void add_channel(T y, T rest_variance, T rest_systematic) {
    of_rest += square(y) * rest_variance;
    systematic += abs(y) * rest_systematic;
  }

  // Errors that move the whole of g count by their part along y. `common` is a relative variance,
  // and `shift` is y times one σ of any other.
  ATTNCHECK_HOST_DEVICE void add_row(T radial, T common, T shift) {
    of_rest += common * square(radial) + square(shift);
  }
};

// The variance of one channel of g − y (y·g), from that of g and the `rest` of it that does not
// come from dS. An error of dS lies along its partner, and so gives Σ var dS (b − y cos)², which is
// multiplied out here. `cross` is Σ var dS b cos.
ATTNCHECK_HOST_DEVICE inline double tangent_variance(double variance, double rest, double cross,
                                                     double y, const RadialErrors<double>& radial) {
  const double of_terms = variance - rest - 2 * y * cross + square(y) * radial.of_terms;
  return max(of_terms, 0) + square(sqrt(rest) + abs(y) * sqrt(radial.of_rest));
}

// The projection g − y (y·g) with its own roundings, for one group. Every channel is measured
// before any is projected.
class Projection {
 public:
  ATTNCHECK_HOST_DEVICE Projection(double radial, const RadialErrors<double>& errors, double width,
                                   const Numerics& numerics)
      : radial_{radial, errors.of_terms + errors.of_rest, errors.systematic},
        radial_reach_(reach(radial_)),
        in_fp32_(fp32_error(width)),
        steps_(numerics.scores ? 4 : 1),
        unit_(work_if(numerics.weights || numerics.scores, numerics)),
        stored_(work_if(numerics.partials || numerics.scores, numerics)) {}

  // g has its tangent variance already.
  ATTNCHECK_HOST_DEVICE void measure(const Scalar& g, double y) {
    const double most = size_of(g) + abs(y) * radial_reach_;
    largest_ = max(largest_, most);
    terms_ += abs(y) * most;
    energy_ += square(y * g.value);
    sizes_ += abs(y);
  }

  [[nodiscard]] ATTNCHECK_HOST_DEVICE Scalar operator()(Scalar g, double y) const {
    const double underflow = underflow_step(stored_);
    const double of_stored = steps_ * variance_of(stored_);
    const double along_y = of_stored * radial_.variance + 2 * steps_ * variance_of(unit_) * energy_;
    const double of_unit = 2 * steps_ * unit_.u() * (abs(radial_.value) + radial_reach_);
    g.variance += of_stored * square(g.value) + along_y * square(y);
    g.systematic += underflow + in_fp32_ * abs(g.value) + of_unit * max(abs(y), unit_.min_normal) +
                    abs(y) * (radial_.systematic + 5 * in_fp32_ * terms_ + underflow * sizes_);
    g.value -= y * radial_.value;
    return g;
  }

  [[nodiscard]] ATTNCHECK_HOST_DEVICE bool overflows() const {
    return largest_ + terms_ > stored_.max;
  }

 private:
  ATTNCHECK_HOST_DEVICE static Format work_if(bool rounded, const Numerics& numerics) {
    constexpr Format kAccumulator = kFp32;
    return rounded ? numerics.work : kAccumulator;
  }

  Scalar radial_;
  double radial_reach_;
  double in_fp32_;
  double steps_;  // autograd stores every one
  Format unit_;
  Format stored_;
  double largest_ = 0;
  double terms_ = 0;
  double energy_ = 0;
  double sizes_ = 0;
};

// Whether x has no direction, or a kernel's rounded norm may say so.
ATTNCHECK_HOST_DEVICE inline bool has_no_direction(double norm, double width, const Format& work) {
  return norm <= kLeastNorm * (1 + 2 * work.u() + width * kEpsilon);
}

// What dividing the projection by ‖x‖ adds to its β in the channel that holds `x`. An unfused
// kernel divides first, and then stores each of the terms.
ATTNCHECK_HOST_DEVICE inline double division_error(double x, double per_norm, double width,
                                                   const Numerics& numerics) {
  const double underflow = numerics.scores ? numerics.work.u() * numerics.work.min_normal : 0;
  return kFlush + underflow * (2 + abs(x) + width * abs(x) * per_norm);
}

}  // namespace attncheck::cosine
