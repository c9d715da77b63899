// range: huge, tiny and very negative scores, values near overflow, and subnormals.
#include "fixtures/errors.hpp"
#include "properties/property.hpp"

namespace attncheck::inline properties {
namespace {

Case draw_for_range(Draw& draw) {
  Case c = draw.any_case();
  if (draw.one_in(5)) return c.with("gain", draw.pick({"0.0001", "0.03", "5", "12", "300"}));
  c.keys["inputs"] = draw.pattern(PatternKind::extreme);
  if (c.text("inputs") == "constant")
    c.keys["gain"] = draw.pick({"0", "1", "-0.7", "30", "133120"});
  return c;
}

bool is_extreme(const Kernel& /*kernel*/, const Case& c) {
  return c.text("gain") != "1" ||
         find_named(patterns(), "input pattern", c.text("inputs")).kind == PatternKind::extreme;
}

}  // namespace

extern const Property kRange{
    .name = "range",
    .summary = "huge, tiny and very negative scores, values near overflow, and subnormals",
    .weight = 3,
    .draw = draw_for_range,
    .check = check_accuracy,
    .applies = is_extreme};

}  // namespace attncheck::inline properties
