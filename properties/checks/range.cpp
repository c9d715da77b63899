// range: huge, tiny and very negative scores, values near overflow, and subnormals.
#include "properties/property.hpp"

namespace attncheck {
namespace {

Case draw_case(Draw& draw) {
  Case c = draw.any_case();
  if (draw.one_in(5)) return c.with("gain", draw.pick({"0.0001", "0.03", "5", "12", "300"}));
  c.keys["inputs"] = draw.pattern(PatternKind::extreme);
  if (c.text("inputs") == "constant")
    c.keys["gain"] = draw.pick({"0", "1", "-0.7", "30", "133120"});
  return c;
}

}  // namespace

extern const Property kRange{
    .name = "range",
    .summary = "huge, tiny and very negative scores, values near overflow, and subnormals",
    .weight = 3,
    .draw = draw_case,
    .check = check_accuracy};

}  // namespace attncheck
