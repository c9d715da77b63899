// The list of operators.
#include "reference/operator.hpp"

#include "fixtures/errors.hpp"
#include "fixtures/text.hpp"
#include "reference/cosine/operator.hpp"
#include "reference/linear/operators.hpp"

namespace attncheck {

const Operator& softmax_attention();

std::span<const Operator* const> operators() {
  static const std::vector<const Operator*> all = [] {
    std::vector<const Operator*> list{&softmax_attention(), &cosine_attention()};
    for (const Operator* op : linear_operators()) list.push_back(op);
    return list;
  }();
  return all;
}

const Operator& find_operator(std::string_view name) {
  std::vector<std::string> known;
  for (const Operator* op : operators()) {
    if (op->signature.name == name) return *op;
    known.push_back(op->signature.name);
  }
  throw unknown_name("operator", name, known);
}

Case parse_case(std::string_view line) {
  const auto words = split(line);
  if (words.empty() || words[0].find('=') != std::string::npos) {
    throw UsageError("a case starts with its operator, as in 'softmax_attention tq=65 d=32'");
  }
  return parse_case(find_operator(words[0]).signature, {words.begin() + 1, words.end()});
}

}  // namespace attncheck
