// Loads each head's inputs, runs its forward and backward pass, and stores its results.
#include "reference/linear/scan/head.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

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

// What is kept of a head until its turn comes to be added to the gradients that heads share.
struct HeadResults {
  std::vector<Estimate> shares;  // of each result
  double systematic = 0;
  double coherence = 0;
  bool forward_overflows = false;
  bool overflows = false;
};

Var load_input(const HeadLayout& layout, const Array& array, int64_t batch, Head& x) {
  Estimate e = load(layout, array, layout.start(batch, x.index), x.tokens);
  if (layout.cast) {
    x.tape.add_rounding(e, x.tape.numerics.work);
    e.correlated_tokens = 2;  // equal rows are cast alike
  }
  return x.tape.leaf(std::move(e));
}

class Evaluation {
 public:
  Evaluation(FastOperator fast, ScanFunction scan_function, const Case& c, const Arrays& inputs,
             const Numerics& numerics)
      : fast_(fast),
        scan_function_(scan_function),
        c_(c),
        inputs_(inputs),
        numerics_(numerics),
        lengths_(sequence_lengths(c, "t")),
        heads_(heads_of(c)) {
    for (const Operand* operand : c.operands()) {
      if (operand->role == Role::index) continue;
      const HeadLayout layout = head_layout(c, *operand, numerics);
      if (operand->is_input()) {
        given_.push_back(layout);
      } else {
        results_.push_back({layout, &expected_[operand->name]});
      }
    }
  }

  // Heads that share a tensor are added up in one order, whichever thread computes them.
  Expectations run(int threads) {
    allocate(threads);
    const int64_t all_heads = std::ssize(lengths_) * heads_;
    // Each thread gets enough short heads at a time to fill 256 tokens.
    const int64_t at_once = threads * std::max<int64_t>(1, 256 / (c_.integer("t") + 1));
    const LoopThreads all(threads);
    for (int64_t first = 0; first < all_heads; first += at_once) {
      std::vector<HeadResults> parts(std::min(at_once, all_heads - first));
      parallel_for(std::ssize(parts), threads, [&](int64_t i) {
        const LoopThreads own(std::max(threads / int(parts.size()), 1));
        parts[i] = compute(first + i);
      });
      for (int64_t i = 0; i < std::ssize(parts); ++i) gather(parts[i], first + i);
    }
    for (Result& result : results_) {
      std::vector<double>& sigma = result.all->sigma.values;
      for (int64_t i = 0; i < result.squares.size(); ++i) {
        sigma[i] = std::sqrt(
            summed_variance(sigma[i], 1, result.all->value.values[i], result.squares.values[i]));
      }
    }
    return std::move(expected_);
  }

 private:
  struct Result : HeadLayout {
    Expected* all;
    Array squares;  // where it is shared: Σ part²
  };

  void allocate(int threads) {
    std::vector<std::pair<Array*, Index>> arrays;
    int64_t elements = 0;
    for (Result& r : results_) {
      for (Array* x : {&r.all->value, &r.all->sigma, &r.all->systematic})
        arrays.emplace_back(x, r.shape);
      if (r.shared) arrays.emplace_back(&r.squares, r.shape);
      elements += element_count(r.shape);
    }
    parallel_for(std::ssize(arrays), elements > 16 * kBlockElements ? threads : 1,
                 [&](int64_t i) { *arrays[i].first = Array(arrays[i].second); });
    for (Result& r : results_) r.all->coherence.resize(r.all->value.rows());
  }

  void load_inputs(int64_t batch, Head& x, HeadResults& part) const {
    std::vector<const Matrix*> written;
    std::vector<const Matrix*> reading;
    for (const HeadLayout& layout : given_) {
      const Operand& operand = *layout.operand;
      const bool overflowed = x.tape.overflows;
      const Var input = x.inputs[operand.name] =
          load_input(layout, inputs_.at(operand.name), batch, x);
      if (operand.is_backward()) part.overflows |= std::exchange(x.tape.overflows, overflowed);
      if (!layout.by_token || operand.role == Role::parameter) continue;
      (operand.role == Role::key || operand.role == Role::value ? written : reading)
          .push_back(&input->value);
      part.coherence = std::max(part.coherence, same_significand_chance(input->value));
    }
    x.ids = {.forward = token_ids(written, x.tokens), .backward = token_ids(reading, x.tokens)};
    part.coherence += 1 - 1 / mean_repeats(x.ids.forward);
  }

  // Heads are numbered through all sequences.
  [[nodiscard]] HeadResults compute(int64_t head) {
    const int64_t batch = head / heads_;
    Head x{.c = c_,
           .index = head % heads_,
           .tokens = lengths_[batch],
           .scan_function = scan_function_,
           .tape = {numerics_}};
    HeadResults part{.shares = std::vector<Estimate>(results_.size())};
    load_inputs(batch, x, part);
    fast_(x);
    part.forward_overflows = x.tape.overflows;
    part.systematic = x.tape.systematic;
    for (Result& result : results_) {
      if (result.operand->role != Role::output) continue;
      store(result, *x.outputs.at(result.operand->name), part, head);
    }
    for (const HeadLayout& layout : given_) {
      if (layout.operand->role != Role::upstream) continue;
      x.outputs.at(layout.operand->of)->add_gradient(std::move(*x[layout.operand->name]));
    }
    if (c_.has_backward()) x.tape.backward();
    for (size_t i = 0; i < results_.size(); ++i) {
      Result& result = results_[i];
      if (result.operand->role != Role::gradient) continue;
      Estimate gradient = x[result.operand->of]->take_gradient();
      if (result.group > 1 && numerics_.partials) x.tape.add_rounding(gradient, numerics_.work);
      if (!result.shared) store(result, gradient, part, head);
      if (result.shared) part.shares[i] = std::move(gradient);
    }
    part.overflows |= x.tape.overflows;
    return part;
  }

  void gather(const HeadResults& part, int64_t head) {
    for (size_t i = 0; i < results_.size(); ++i) {
      Result& result = results_[i];
      result.all->may_overflow |=
          result.operand->is_backward() ? part.overflows : part.forward_overflows;
      if (result.shared) store(result, part.shares[i], part, head);
    }
  }

  // Where the tensor is shared, `sigma` holds the variance until all heads are in.
  void store(Result& result, const Estimate& e, const HeadResults& part, int64_t head) const {
    Expected& all = *result.all;
    const int64_t start = result.start(head / heads_, head % heads_);
    for_rows(e.value.rows(), result.columns, [&, systematic = part.systematic](int64_t row) {
      const auto for_columns = [&](auto each) {
#pragma omp simd
        for (int64_t i = 0; i < result.columns; ++i) {
          each(start + row * result.row_stride + i * result.column_stride,
               e.at(row * result.columns + i));
        }
      };
      if (result.shared) {
        for_columns([&, systematic](int64_t at, Scalar x) {
          all.value.values[at] += x.value;
          all.sigma.values[at] += x.variance + square(kEpsilon * all.value.values[at]);
          all.systematic.values[at] += systematic * std::abs(x.value);
          result.squares.values[at] += square(x.value);
        });
      } else {
        for_columns([&, systematic](int64_t at, Scalar x) {
          all.value.values[at] = x.value + 0.0;  // never −0
          all.sigma.values[at] = std::sqrt(x.variance);
          all.systematic.values[at] = systematic * std::abs(x.value);
        });
      }
    });
    raise_coherence(result, start, e.value.rows(),
                    float(part.coherence + (result.by_token ? kLeastCoherence : kStateCoherence)));
  }

  // A row of the tensor runs along one side of the head's matrix, or is a single element.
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
  ScanFunction scan_function_;
  const Case& c_;
  const Arrays& inputs_;
  const Numerics& numerics_;
  std::vector<int64_t> lengths_;
  int64_t heads_;
  Expectations expected_;
  std::vector<HeadLayout> given_;
  std::vector<Result> results_;
};

}  // namespace

Var Head::operator[](const std::string& name) const {
  const auto found = inputs.find(name);
  return found == inputs.end() ? Var{} : found->second;
}

Scanned Head::scan(Scan s) const {
  s.ids = &ids;
  return scan_function(s);
}

Expectations evaluate_heads(FastOperator fast, ScanFunction scan_function, const Case& c,
                            const Arrays& inputs, const Numerics& numerics, int threads) {
  return Evaluation(fast, scan_function, c, inputs, numerics).run(threads);
}

}  // namespace attncheck::linear
