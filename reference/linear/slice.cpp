// Cuts a case into heads of sequences, runs a formula on each, and puts the results together.
#include "reference/linear/slice.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <string_view>
#include <unordered_map>
#include <utility>

#include "fixtures/errors.hpp"
#include "fixtures/parallel.hpp"
#include "fixtures/sequences.hpp"

namespace attncheck::linear {
namespace {

// The share of any row's variance that may repeat in other rows: a factor within u of 1, such as a
// faint decay, is lost in every rounding.
constexpr double kLeastCoherence = 1.0 / 16;
// One token's β or gate can scale a whole state.
constexpr double kStateCoherence = 1.0 / 4;

// Where a slice's matrix lies in a tensor.
struct Window {
  const Operand* operand;
  Index shape;
  int64_t batch_stride = 0;
  int64_t head_stride = 0;
  int64_t group = 1;  // of heads that share it
  int64_t rows = 1;
  int64_t row_stride = 0;
  int64_t columns = 1;
  int64_t column_stride = 0;
  bool by_token = false;
  bool cast = false;

  [[nodiscard]] int64_t start(int64_t batch, int64_t head) const {
    return batch * batch_stride + head / group * head_stride;
  }
};

int64_t heads_of(const Case& c) {
  const std::string name = head_dimension(*c.signature);
  return name.empty() ? 1 : c.integer(name);
}

Window window_of(const Case& c, const Operand& operand, const Numerics& numerics) {
  Window w{.operand = &operand, .shape = c.shape(operand)};
  const std::string axes = c.axes(operand);
  for (size_t axis = 0; axis < axes.size(); ++axis) {
    Index next{};
    next[axis] = 1;
    const int64_t stride = flatten(w.shape, next);
    if (axes[axis] == 'b') {
      w.batch_stride = stride;
    } else if (axes[axis] == 'h' || operand.dimensions[axis] == head_dimension(*c.signature)) {
      w.head_stride = stride;
      w.group = heads_of(c) / w.shape[axis];
    } else if (axes[axis] == 't' || w.column_stride != 0) {
      w.rows = w.shape[axis];
      w.row_stride = stride;
      w.by_token = axes[axis] == 't';
    } else {
      w.columns = w.shape[axis];
      w.column_stride = stride;
    }
  }
  const Format& own = info(c.dtype(operand)).format;
  w.cast = w.by_token && numerics.cast_operands &&
           (own.digits > numerics.work.digits || own.max > numerics.work.max);
  return w;
}

Var load(const Window& w, const Array& array, int64_t batch, Slice& x) {
  Estimate e = filled(w.by_token ? x.tokens : w.rows, w.columns, 0);
  const int64_t start = w.start(batch, x.head);
  for (int64_t row = 0; row < e.value.rows(); ++row) {
    for (int64_t column = 0; column < w.columns; ++column) {
      e.value(row, column) = array.values[start + row * w.row_stride + column * w.column_stride];
    }
  }
  e.variance = e.value.square().min(kFlushVariance);
  e.aligned = w.by_token ? mean_overlap(e.value, e.value) : double(w.columns);
  if (w.cast) {
    x.tape.check_range(e, x.tape.numerics.work);
    add_rounding(e, x.tape.numerics.work);
    e.run = 2;  // equal rows are cast alike
  }
  return x.tape.leaf(std::move(e));
}

// Numbers the tokens from 0, so that those that are equal in all these tensors share a number.
std::vector<int64_t> kinds_of(const std::vector<Var>& tensors, int64_t tokens) {
  std::vector<int64_t> kinds(tokens);
  std::unordered_map<uint64_t, int64_t> seen;
  for (int64_t t = 0; t < tokens; ++t) {
    uint64_t hash = 0;
    for (const Var x : tensors) {
      const auto* bytes = reinterpret_cast<const char*>(&x->value(t, 0));
      hash = hash * 31 + std::hash<std::string_view>()({bytes, x->value.cols() * sizeof(double)});
    }
    kinds[t] = seen.emplace(hash, std::ssize(seen)).first->second;
  }
  return kinds;
}

// The chance that two elements other than 0 have the same significand, to bf16's precision. Those
// round alike under a common factor.
double crowding(const Matrix& x) {
  std::array<double, 128> counts{};
  double total = 0;
  double pairs = 0;
  for (int64_t i = 0; i < x.size(); ++i) {
    if (x(i) == 0) continue;
    pairs += 2 * counts[(std::bit_cast<uint64_t>(x(i)) >> 45) % counts.size()]++ + 1;
    ++total;
  }
  return total > 0 ? pairs / square(total) : 0;
}

struct Part {
  std::map<std::string, Estimate> results;
  double drift = 0;
  double coherence = 0;
  bool forward_overflows = false;
  bool overflows = false;
};

class Evaluation {
 public:
  Evaluation(Formula formula, const Case& c, const Arrays& inputs, const Numerics& numerics)
      : formula_(formula),
        c_(c),
        inputs_(inputs),
        numerics_(numerics),
        lengths_(sequence_lengths(c, "t")),
        heads_(heads_of(c)) {
    for (const Operand* operand : c.operands()) {
      if (operand->role == Role::index) continue;
      const Window& w = windows_.emplace_back(window_of(c, *operand, numerics));
      if (operand->is_input()) continue;
      Expected& all = expected_[operand->name];
      all = {.value = Array(w.shape), .sigma = Array(w.shape), .bias = Array(w.shape)};
      all.coherence.resize(all.value.rows());
      if (w.group > 1 || w.batch_stride == 0 || (w.head_stride == 0 && heads_ > 1)) {
        energies_[operand->name] = Array(w.shape);
      }
    }
  }

  // Slices that share a tensor are added up in one order, whichever thread computes them.
  Expectations run(int threads) {
    const int64_t slices = std::ssize(lengths_) * heads_;
    const int64_t at_once = threads * std::max<int64_t>(1, 256 / (c_.integer("t") + 1));
    for (int64_t first = 0; first < slices; first += at_once) {
      std::vector<Part> parts(std::min(at_once, slices - first));
      parallel_for(std::ssize(parts), threads, [&](int64_t i) { parts[i] = compute(first + i); });
      for (int64_t i = 0; i < std::ssize(parts); ++i) gather(parts[i], first + i);
    }
    for (auto& [name, all] : expected_) {
      const auto energy = energies_.find(name);
      for (int64_t i = 0; i < all.sigma.size(); ++i) {
        double& variance = all.sigma.values[i];
        if (energy != energies_.end()) {
          variance = summed_variance(variance, 1, all.value.values[i], energy->second.values[i]);
        }
        variance = std::sqrt(variance);
      }
    }
    return std::move(expected_);
  }

 private:
  [[nodiscard]] Part compute(int64_t slice) const {
    const int64_t batch = slice / heads_;
    Slice x{.c = c_, .head = slice % heads_, .tokens = lengths_[batch], .tape = {numerics_}};
    Part part;
    std::vector<Var> written;
    std::vector<Var> reading;
    for (const Window& w : windows_) {
      const Operand& operand = *w.operand;
      if (!operand.is_input()) continue;
      const bool overflowed = x.tape.overflows;
      const Var input = x.inputs[operand.name] = load(w, inputs_.at(operand.name), batch, x);
      if (operand.is_backward()) part.overflows |= std::exchange(x.tape.overflows, overflowed);
      if (!w.by_token || operand.role == Role::parameter) continue;
      (operand.role == Role::key || operand.role == Role::value ? written : reading)
          .push_back(input);
      part.coherence = std::max(part.coherence, crowding(input->value));
    }
    x.likeness = {.forward = kinds_of(written, x.tokens), .backward = kinds_of(reading, x.tokens)};
    if (x.tokens > 0) {
      part.coherence += 1 - double(std::ranges::max(x.likeness.forward) + 1) / double(x.tokens);
    }

    formula_(x);
    part.forward_overflows = x.tape.overflows;
    for (const Window& w : windows_) {
      const Operand& operand = *w.operand;
      if (operand.role == Role::output) part.results[operand.name] = *x.outputs.at(operand.name);
      if (operand.role == Role::upstream) x.outputs.at(operand.of)->add_gradient(*x[operand.name]);
    }
    if (c_.has_backward()) x.tape.backward();
    for (const Window& w : windows_) {
      if (w.operand->role != Role::gradient) continue;
      Estimate& gradient = part.results[w.operand->name] = x[w.operand->of]->take_gradient();
      if (w.group > 1 && numerics_.partials) {
        x.tape.check_range(gradient, numerics_.work);
        add_rounding(gradient, numerics_.work);
      }
    }
    part.overflows |= x.tape.overflows;
    part.drift = x.tape.drift;
    return part;
  }

  // `sigma` holds the variance until all slices are in.
  void gather(const Part& part, int64_t slice) {
    for (const Window& w : windows_) {
      if (w.operand->is_input()) continue;
      const Estimate& e = part.results.at(w.operand->name);
      Expected& all = expected_.at(w.operand->name);
      const auto energy = energies_.find(w.operand->name);
      const auto coherence =
          float(part.coherence + (w.by_token ? kLeastCoherence : kStateCoherence));
      const int64_t start = w.start(slice / heads_, slice % heads_);
      all.may_overflow |= w.operand->is_backward() ? part.overflows : part.forward_overflows;
      for (int64_t row = 0; row < e.value.rows(); ++row) {
        for (int64_t column = 0; column < w.columns; ++column) {
          const int64_t i = start + row * w.row_stride + column * w.column_stride;
          all.value.values[i] += e.value(row, column);
          all.sigma.values[i] += e.variance(row, column);
          all.bias.values[i] += part.drift * std::abs(e.value(row, column));
          float& of_row = all.coherence[i / w.shape[3]];
          of_row = std::max(of_row, coherence);
          if (energy == energies_.end()) continue;
          energy->second.values[i] += square(e.value(row, column));
          all.sigma.values[i] += square(kEpsilon * all.value.values[i]);
        }
      }
    }
  }

  Formula formula_;
  const Case& c_;
  const Arrays& inputs_;
  const Numerics& numerics_;
  std::vector<int64_t> lengths_;
  int64_t heads_;
  std::vector<Window> windows_;
  Expectations expected_;
  Arrays energies_;  // Σ part², of the tensors that slices share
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

Expectations evaluate_slices(Formula formula, const Case& c, const Arrays& inputs,
                             const Numerics& numerics, int threads) {
  return Evaluation(formula, c, inputs, numerics).run(threads);
}

}  // namespace attncheck::linear
