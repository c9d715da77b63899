// Other ways to ask a kernel for the same result.
#include "reference/equivalents.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "fixtures/sequences.hpp"
#include "fixtures/text.hpp"

namespace attncheck {
namespace {

constexpr int64_t kMostOneByOne = 8;

const std::string& batch_of(const Case& c) { return c.signature->dimensions[0].name; }

Equivalent alone(const Case& c, int64_t sequence) {
  Case part = c.with(batch_of(c), 1);
  for (const Ragged& ragged : c.signature->ragged) {
    part = with_lengths(part, ragged.dimension, {sequence_lengths(c, ragged.dimension)[sequence]});
  }
  return {"batch", fmt::format("with sequence {} run alone", sequence),
          [=](const RunKernel& run, const Arrays& inputs, Arrays& results) {
            redo_part(run, part, {{batch_of(part), sequence}}, inputs, results);
          }};
}

void redo_one_by_one(const Case& c, const RunKernel& run, const Arrays& inputs, Arrays& results) {
  for (int64_t sequence = 0; sequence < std::min(c.integer(batch_of(c)), kMostOneByOne);
       ++sequence) {
    Case part = pruned(c.with(batch_of(c), 1).without("varlen"));
    bool empty = false;
    for (const Ragged& ragged : c.signature->ragged) {
      part = part.with(ragged.dimension, sequence_lengths(c, ragged.dimension)[sequence]);
      empty |= part.integer(ragged.dimension) == 0;
    }
    if (!empty) redo_part(run, part, {{batch_of(c), sequence}}, inputs, results);
  }
}

// Where a part's tensor starts in the whole's. A derived size, as of a bias, is 1 or that of the
// first dimension along its axis.
Index corner(const Case& part, const std::map<std::string, int64_t>& start, const Operand& operand,
             const Index& whole) {
  const Signature& signature = *part.signature;
  Index at{};
  for (size_t axis = 0; axis < operand.dimensions.size(); ++axis) {
    std::string name = operand.dimensions[axis];
    const auto derived = std::ranges::find(signature.derived, name, &Derived::name);
    if (derived != signature.derived.end() && whole[axis] > 1) {
      name = std::ranges::find(signature.dimensions, derived->axis, &Dimension::axis)->name;
    }
    if (start.contains(name))
      at[axis] = std::min(start.at(name), whole[axis] - part.shape(operand)[axis]);
  }
  return at;
}

}  // namespace

Equivalent with_option(const Case& c, const std::string& option, const std::string& value) {
  return {option, fmt::format("with {}={}", option, value),
          [other = pruned(c.with(option, value))](const RunKernel& run, const Arrays& inputs,
                                                  Arrays& results) {
            for (auto& [name, array] : run(other, inputs)) results[name] = std::move(array);
          }};
}

Arrays cut_inputs(const Case& part, const std::map<std::string, int64_t>& start,
                  const Arrays& inputs) {
  Arrays own;
  for (const auto& [name, array] : inputs) {
    const Operand& operand = part.operand(name);
    if (!part.has(operand) || operand.role == Role::observed) continue;
    own[name] = slice(array, corner(part, start, operand, array.shape), part.shape(operand));
  }
  return own;
}

void redo_part(const RunKernel& run, const Case& part, const std::map<std::string, int64_t>& start,
               const Arrays& inputs, Arrays& results) {
  for (const auto& [name, array] : run(part, cut_inputs(part, start, inputs))) {
    const Operand& operand = part.operand(name);
    const auto is_cut = [&](const auto& first) {
      return contains(operand.dimensions, first.first);
    };
    if (std::ranges::all_of(start, is_cut)) {
      splice(results.at(name), array, corner(part, start, operand, results.at(name).shape));
    }
  }
}

std::vector<Equivalent> sequence_equivalents(const Case& c) {
  std::vector<Equivalent> all;
  const int64_t batch = c.integer(batch_of(c));
  if (batch >= 2) all.push_back(alone(c, c.integer("seed") % batch));
  if (!c.signature->ragged.empty() && c.text("varlen") != "none") {
    all.push_back({"varlen", "with the sequences run one by one, at their own lengths",
                   [c](const RunKernel& run, const Arrays& inputs, Arrays& results) {
                     redo_one_by_one(c, run, inputs, results);
                   }});
    all.push_back(with_option(c, "varlen", c.text("varlen") == "packed" ? "padded" : "packed"));
  }
  if (c.keys.contains("page") && c.text("page") != "0") all.push_back(with_option(c, "page", "0"));
  return all;
}

}  // namespace attncheck
