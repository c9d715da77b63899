// Finds a head's part of each tensor, and runs a formula on every head of every sequence.
#include "reference/linear/formula/head.hpp"

#include <vector>

#include "fixtures/sequences.hpp"

namespace attncheck::linear_plain {
namespace {

// The output is [b, t, heads, dv], or else [b, t, d] and counts as one head.
int64_t head_count(const Case& c) {
  const Operand& o = c.operand("o");
  return o.dimensions.size() == 4 ? c.shape(o)[2] : 1;
}

// The matrix that is left of a tensor once its sequence, token and head are fixed.
class Part {
 public:
  Part(const Head& x, const std::string& name, int64_t t) {
    const Operand& operand = x.c.operand(name);
    const std::string axes = x.c.axes(operand);
    shape_ = x.c.shape(operand);
    for (size_t axis = 0; axis < axes.size(); ++axis) {
      if (axes[axis] == 'b') {
        first_[axis] = x.sequence;
      } else if (axes[axis] == 't') {
        first_[axis] = t;
      } else if (axes[axis] == 'h') {
        // Where a tensor has fewer heads than the output, each serves a group of neighbours.
        first_[axis] = x.index / (head_count(x.c) / shape_[axis]);
      } else {
        free_axes_.push_back(axis);
      }
    }
  }

  [[nodiscard]] Matrix zeros() const { return Matrix::Zero(size(0), size(1)); }

  [[nodiscard]] Matrix read(const Array& tensor) const {
    return Matrix::NullaryExpr(size(0), size(1),
                               [&](int64_t i, int64_t j) { return tensor[at(i, j)]; });
  }

  void add_to(Array& tensor, const Matrix& more) const {
    for (int64_t i = 0; i < size(0); ++i) {
      for (int64_t j = 0; j < size(1); ++j) tensor[at(i, j)] += more(i, j);
    }
  }

 private:
  [[nodiscard]] int64_t size(size_t side) const {
    return side < free_axes_.size() ? shape_[free_axes_[side]] : 1;
  }

  [[nodiscard]] Index at(int64_t row, int64_t column) const {
    Index index = first_;
    if (!free_axes_.empty()) index[free_axes_[0]] = row;
    if (free_axes_.size() > 1) index[free_axes_[1]] = column;
    return index;
  }

  Index shape_;
  Index first_{};
  std::vector<size_t> free_axes_;  // those of the matrix's rows and columns
};

// Stores an output if the case asks for it, and starts the backward pass from its gradient.
void give(Head& x, const std::string& name, int64_t t, const Var& y) {
  if (!x.results.contains(name)) return;
  const Part part(x, name, t);
  part.add_to(x.results.at(name), y->value);
  if (x.has("d" + name)) y->add_gradient(part.read(x.inputs.at("d" + name)));
}

}  // namespace

Var Head::operator()(const std::string& name, int64_t t) {
  const Part part(*this, name, t);
  return tape.record(part.read(inputs.at(name)), [this, part, name](const Matrix& gradient) {
    if (results.contains("d" + name)) part.add_to(results.at("d" + name), gradient);
  });
}

Var Head::initial_state(const std::string& suffix) {
  const std::string name = "initial_state" + suffix;
  return c.has(c.operand(name)) ? (*this)(name) : tape.record(Part(*this, name, 0).zeros());
}

void Head::output(int64_t t, const Var& o) { give(*this, "o", t, o); }

void Head::final_state(const Var& state, const std::string& suffix) {
  give(*this, "final_state" + suffix, 0, state);
}

Arrays on_every_head(Formula formula, const Case& c, const Arrays& inputs) {
  Arrays results;
  for (const Operand* operand : c.operands()) {
    if (!operand->is_input()) results[operand->name] = Array(c.shape(*operand));
  }
  const std::vector<int64_t> lengths = sequence_lengths(c, "t");
  for (int64_t sequence = 0; sequence < std::ssize(lengths); ++sequence) {
    for (int64_t head = 0; head < head_count(c); ++head) {
      Head x{c, inputs, results, sequence, head, lengths[sequence]};
      formula(x);
      x.tape.run_backward();
    }
  }
  return results;
}

}  // namespace attncheck::linear_plain
