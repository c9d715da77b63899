// The operators of the linear family: their costs, known mistakes and equivalents.
#include "reference/linear/operators.hpp"

#include <cmath>

#include "fixtures/errors.hpp"
#include "reference/equivalents.hpp"
#include "reference/linear/signatures.hpp"

namespace attncheck {
namespace linear {
namespace {

Expectations evaluate(const Case& c, const Arrays&, const Numerics&, int) {
  throw UsageError(c.signature->name + " has no reference yet");
}

double number(const Case& c, const Option& option) {
  if (option.name != "scale") return 0;
  if (c.text("scale") != "default") return c.real("scale");
  return c.signature->name == "rwkv7" ? 1 : 1 / std::sqrt(c.real("d"));
}

double work(const Case& c) { return 1e4 * c.real("b") * c.real("t"); }

std::vector<int64_t> future(const Case& c, const Operand& /*operand*/, int64_t query) {
  return std::vector<int64_t>(c.integer("b"), query);
}

Operator make(Signature signature) {
  return {.signature = std::move(signature),
          .evaluate = evaluate,
          .number = number,
          .work = work,
          .future = future,
          .mistakes = [](const Case&) { return std::vector<Mistake>{}; },
          .equivalents = sequence_equivalents,
          .equivalent_names = {"varlen", "cut"}};
}

}  // namespace
}  // namespace linear

std::vector<const Operator*> linear_operators() {
  using namespace linear;
  static const std::vector<Operator> all{make(linear_attention_signature()),
                                         make(retention_signature()),
                                         make(simple_gla_signature()),
                                         make(gla_signature()),
                                         make(hgrn_signature()),
                                         make(delta_signature("delta_rule", Gating::none)),
                                         make(delta_signature("gated_delta_rule", Gating::by_head)),
                                         make(delta_signature("kda", Gating::by_channel)),
                                         make(rwkv6_signature()),
                                         make(rwkv7_signature()),
                                         make(gsa_signature()),
                                         make(selective_scan_signature()),
                                         make(ssd_signature())};
  std::vector<const Operator*> list;
  for (const Operator& op : all) list.push_back(&op);
  return list;
}

}  // namespace attncheck
