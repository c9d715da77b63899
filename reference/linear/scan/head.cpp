// Cuts a case into heads of sequences, runs a fast operator on each, and puts the results together.
#include "reference/linear/scan/head.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "fixtures/errors.hpp"
#include "fixtures/parallel.hpp"
#include "fixtures/sequences.hpp"
#include "reference/linear/scan/head_layout.hpp"

namespace attncheck::linear {
namespace {

// The share of any row's variance that may repeat in other rows: a factor within u of 1, such as a
// faint decay, is lost in every rounding.
constexpr double kLeastCoherence = 1.0 / 16;
// One token's β or gate can scale a whole state.
constexpr double kStateCoherence = 1.0 / 4;

// What a slice leaves for later: its share of the tensors that slices add up, by window.
struct Part {
  std::vector<Estimate> shares;
  double drift = 0;
  double coherence = 0;
  bool forward_overflows = false;
  bool overflows = false;
};

Var load_input(const Window& w, const Array& array, int64_t batch, Slice& x) {
  Estimate e = load(w, array, w.start(batch, x.head), x.tokens);
  if (w.cast) {
    x.tape.check_range(e, x.tape.numerics.work);
    add_rounding(e, x.tape.numerics.work);
    e.run = 2;  // equal rows are cast alike
  }
  return x.tape.leaf(std::move(e));
}

class Evaluation {
 public:
  Evaluation(FastOperator fast, const Case& c, const Arrays& inputs, const Numerics& numerics)
      : fast_(fast),
        c_(c),
        inputs_(inputs),
        numerics_(numerics),
        lengths_(sequence_lengths(c, "t")),
        heads_(heads_of(c)),
        has_backward_(c.has_backward()) {
    for (const Operand* operand : c.operands()) {
      if (operand->role == Role::index) continue;
      const Window w = window_of(c, *operand, numerics);
      if (operand->is_input()) {
        given_.push_back(w);
      } else {
        results_.push_back({w, &expected_[operand->name]});
      }
    }
  }

  // Slices that share a tensor are added up in one order, whichever thread computes them.
  Expectations run(int threads) {
    allocate(threads);
    const int64_t slices = std::ssize(lengths_) * heads_;
    const int64_t at_once = threads * std::max<int64_t>(1, 256 / (c_.integer("t") + 1));
    const LoopThreads all(threads);
    for (int64_t first = 0; first < slices; first += at_once) {
      std::vector<Part> parts(std::min(at_once, slices - first));
      parallel_for(std::ssize(parts), threads, [&](int64_t i) {
        const LoopThreads own(std::max(threads / int(parts.size()), 1));
        parts[i] = compute(first + i);
      });
      for (int64_t i = 0; i < std::ssize(parts); ++i) gather(parts[i], first + i);
    }
    for (Result& result : results_) {
      std::vector<double>& sigma = result.all->sigma.values;
      for (int64_t i = 0; i < result.energies.size(); ++i) {
        sigma[i] = std::sqrt(
            summed_variance(sigma[i], 1, result.all->value.values[i], result.energies.values[i]));
      }
    }
    return std::move(expected_);
  }

 private:
  struct Result : Window {
    Expected* all;
    Array energies;  // where it is shared: Σ part²
  };

  void allocate(int threads) {
    std::vector<std::pair<Array*, Index>> arrays;
    int64_t elements = 0;
    for (Result& r : results_) {
      for (Array* x : {&r.all->value, &r.all->sigma, &r.all->systematic})
        arrays.emplace_back(x, r.shape);
      if (r.shared) arrays.emplace_back(&r.energies, r.shape);
      elements += element_count(r.shape);
    }
    parallel_for(std::ssize(arrays), elements > 16 * kBlockElements ? threads : 1,
                 [&](int64_t i) { *arrays[i].first = Array(arrays[i].second); });
    for (Result& r : results_) r.all->coherence.resize(r.all->value.rows());
  }

  void load_inputs(int64_t batch, Slice& x, Part& part) const {
    std::vector<const Matrix*> written;
    std::vector<const Matrix*> reading;
    for (const Window& w : given_) {
      const Operand& operand = *w.operand;
      const bool overflowed = x.tape.overflows;
      const Var input = x.inputs[operand.name] = load_input(w, inputs_.at(operand.name), batch, x);
      if (operand.is_backward()) part.overflows |= std::exchange(x.tape.overflows, overflowed);
      if (!w.by_token || operand.role == Role::parameter) continue;
      (operand.role == Role::key || operand.role == Role::value ? written : reading)
          .push_back(&input->value);
      part.coherence = std::max(part.coherence, crowding(input->value));
    }
    x.likeness = {.forward = kinds_of(written, x.tokens), .backward = kinds_of(reading, x.tokens)};
    if (x.tokens > 0) {
      part.coherence += 1 - double(std::ranges::max(x.likeness.forward) + 1) / double(x.tokens);
    }
  }

  [[nodiscard]] Part compute(int64_t slice) {
    const int64_t batch = slice / heads_;
    Slice x{.c = c_, .head = slice % heads_, .tokens = lengths_[batch], .tape = {numerics_}};
    Part part{.shares = std::vector<Estimate>(results_.size())};
    load_inputs(batch, x, part);
    fast_(x);
    part.forward_overflows = x.tape.overflows;
    part.drift = x.tape.drift;
    for (size_t i = 0; i < results_.size(); ++i) {
      const Operand& operand = *results_[i].operand;
      if (operand.role != Role::output) continue;
      const Estimate& output = *x.outputs.at(operand.name);
      if (results_[i].shared) part.shares[i] = output;
      if (!results_[i].shared) put(results_[i], output, part, slice);
    }
    for (const Window& w : given_) {
      if (w.operand->role != Role::upstream) continue;
      x.outputs.at(w.operand->of)->add_gradient(std::move(*x[w.operand->name]));
    }
    if (has_backward_) x.tape.backward();
    for (size_t i = 0; i < results_.size(); ++i) {
      Result& result = results_[i];
      if (result.operand->role != Role::gradient) continue;
      Estimate gradient = x[result.operand->of]->take_gradient();
      if (result.group > 1 && numerics_.partials) {
        x.tape.check_range(gradient, numerics_.work);
        add_rounding(gradient, numerics_.work);
      }
      if (!result.shared) put(result, gradient, part, slice);
      if (result.shared) part.shares[i] = std::move(gradient);
    }
    part.overflows |= x.tape.overflows;
    return part;
  }

  void gather(const Part& part, int64_t slice) {
    for (size_t i = 0; i < results_.size(); ++i) {
      Result& result = results_[i];
      result.all->may_overflow |=
          result.operand->is_backward() ? part.overflows : part.forward_overflows;
      if (result.shared) put(result, part.shares[i], part, slice);
    }
  }

  // Where the tensor is shared, `sigma` holds the variance until all slices are in.
  void put(Result& result, const Estimate& e, const Part& part, int64_t slice) const {
    Expected& all = *result.all;
    const int64_t start = result.start(slice / heads_, slice % heads_);
    const int64_t stride = result.column_stride;
    const int64_t columns = result.columns;
    const double drift = part.drift;
    for_rows(e.value.rows(), columns, [&](int64_t row) {
      const int64_t first = start + row * result.row_stride;
      const double* own = row_of(e.value, row);
      const double* variance = row_of(e.variance, row);
      double* value = &all.value.values[first];
      double* sigma = &all.sigma.values[first];
      double* bias = &all.systematic.values[first];
      double* energy = result.shared ? &result.energies.values[first] : nullptr;
      const auto copy = [=](auto step) {
        if (energy == nullptr) {
#pragma omp simd
          for (int64_t i = 0; i < columns; ++i) {
            value[i * step] = own[i] + 0.0;  // never −0
            sigma[i * step] = std::sqrt(variance[i]);
            bias[i * step] = drift * std::abs(own[i]);
          }
          return;
        }
#pragma omp simd
        for (int64_t i = 0; i < columns; ++i) {
          value[i * step] += own[i];
          sigma[i * step] += variance[i] + square(kEpsilon * value[i * step]);
          bias[i * step] += drift * std::abs(own[i]);
          energy[i * step] += square(own[i]);
        }
      };
      stride == 1 ? copy(std::integral_constant<int64_t, 1>()) : copy(stride);
    });
    raise_coherence(result, start, e.value.rows(),
                    float(part.coherence + (result.by_token ? kLeastCoherence : kStateCoherence)));
  }

  // A row of the tensor runs along one side of the slice, or is a single element.
  static void raise_coherence(Result& result, int64_t start, int64_t rows, float coherence) {
    const int64_t length = result.shape[3];
    if (length > 1 && result.row_stride == 1) rows = std::min<int64_t>(rows, 1);
    const int64_t columns = length > 1 && result.column_stride == 1 ? 1 : result.columns;
    const int64_t row_step = result.row_stride / length;
    const int64_t column_step = result.column_stride / length;
    float* first = result.all->coherence.data() + start / length;
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t column = 0; column < columns; ++column) {
        float& own = first[row * row_step + column * column_step];
        own = std::max(own, coherence);
      }
    }
  }

  FastOperator fast_;
  const Case& c_;
  const Arrays& inputs_;
  const Numerics& numerics_;
  std::vector<int64_t> lengths_;
  int64_t heads_;
  bool has_backward_;
  Expectations expected_;
  std::vector<Window> given_;
  std::vector<Result> results_;
};

}  // namespace

Var Slice::operator[](const std::string& name) const {
  const auto found = inputs.find(name);
  return found == inputs.end() ? Var{} : found->second;
}

Var Slice::constant(double value) { return tape.leaf(filled(tokens, 1, value)); }

const Format& Slice::output_format() const { return info(c.dtype(c.operand("o"))).format; }

std::string head_dimension(const Signature& signature) {
  const auto& o = find_named(signature.operands, "tensor", "o").dimensions;
  return o.size() == 4 || signature.dimensions.back().name == "n" ? o[2] : "";
}

Expectations evaluate_slices(FastOperator fast, const Case& c, const Arrays& inputs,
                             const Numerics& numerics, int threads) {
  return Evaluation(fast, c, inputs, numerics).run(threads);
}

}  // namespace attncheck::linear
