// The list of operators, and what an operator does by default.
#include "reference/operator.hpp"

#include <stdexcept>

#include "fixtures/errors.hpp"
#include "fixtures/text.hpp"
#include "reference/cosine/operator.hpp"
#include "reference/equivalents.hpp"
#include "reference/linear/operators.hpp"
#include "reference/softmax/operator.hpp"
#include "reference/states/operators.hpp"

namespace attncheck {
namespace {

std::vector<const Operator*>& known_operators() {
  static std::vector<const Operator*> all = [] {
    std::vector<const Operator*> list{&softmax_attention(), &cosine_attention()};
    for (const Operator* op : linear_operators()) list.push_back(op);
    list.insert(list.end(), {&causal_conv1d(), &lse_merge()});
    for (const Operator* op : list) validate(op->signature);
    return list;
  }();
  return all;
}

}  // namespace

double Operator::number(const Case& c, const Option& option) const {
  return option.numeric ? c.real(option.name) : 0;
}

double Operator::work(const Case& c) const {
  double product = 1;
  for (const Dimension& dimension : signature.dimensions) product *= c.real(dimension.name);
  return product;
}

std::vector<int64_t> Operator::future(const Case& c, const Operand& operand,
                                      int64_t /*query*/) const {
  const Index shape = c.shape(operand);
  std::vector<int64_t> firsts(shape[0], shape[1]);
  return firsts;
}

std::vector<Mistake> Operator::mistakes(const Case& c) const {
  std::vector<Mistake> all;
  for (const Option& option : signature.options) {
    if (!option.of_inputs) add_ignored(all, c, {option.name});
  }
  return all;
}

std::vector<Equivalent> Operator::equivalents(const Case& c) const {
  return sequence_equivalents(c);
}

std::string Operator::impossibility(const Case& /*c*/, const Arrays& /*inputs*/) const {
  return "";
}

Array Operator::observe(const Case& /*c*/, const Arrays& /*inputs*/,
                        const RunKernel& /*run*/) const {
  throw std::logic_error(signature.name + " has an observed operand, but no `observe`");
}

void add_ignored(std::vector<Mistake>& all, const Case& c,
                 const std::vector<std::string>& options) {
  for (const std::string& option : options) {
    if (contains(names_of(c.signature->options), option) && c.meets({option})) {
      all.push_back({"a kernel that ignores " + option, pruned(c.without(option))});
    }
  }
}

std::span<const Operator* const> operators() { return known_operators(); }

void add_operator(const Operator& op) {
  validate(op.signature);
  for (const Operator* other : operators()) {
    if (other->signature.name == op.signature.name)
      throw UsageError("there is already an operator " + op.signature.name);
  }
  known_operators().push_back(&op);
}

const Operator& find_operator(std::string_view name) {
  std::vector<std::string> known;
  for (const Operator* op : operators()) {
    if (op->signature.name == name) return *op;
    known.push_back(op->signature.name);
  }
  throw UsageError(unknown_name("operator", name, known).what() +
                   std::string("\nIf it is a formula, name its function: --op my.py:function"));
}

Case parse_case(std::string_view line) {
  const auto words = split(line);
  if (words.empty() || words[0].find('=') != std::string::npos) {
    throw UsageError("a case starts with its operator, as in 'softmax_attention tq=65 d=32'");
  }
  return parse_case(find_operator(words[0]).signature, {words.begin() + 1, words.end()});
}

}  // namespace attncheck
