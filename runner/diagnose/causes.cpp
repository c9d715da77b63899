// Which failures are shown as one.
#include "runner/diagnose/causes.hpp"

#include "properties/generate/shrink.hpp"

namespace attncheck::inline runner {

bool look_alike(const Result& a, const Result& b) {
  return a.findings[0].symptom == b.findings[0].symptom &&
         a.findings[0].tensor == b.findings[0].tensor && is_gross(a) == is_gross(b);
}

bool have_one_cause(const Failure& a, const Failure& b) {
  const auto skeleton = [](Case c) {
    for (const char* key : {"seed", "inputs", "dtype", "grad"}) c.keys.erase(key);
    for (const auto& dimension : c.signature->dimensions) {
      if (dimension.axis == Axis::channel) c.keys.erase(dimension.name);
    }
    return c;
  };
  const auto is_numeric = [](const Failure& f) {
    return f.result.findings[0].symptom >= Symptom::unwritten;
  };
  return skeleton(a.result.c) == skeleton(b.result.c) &&
         (look_alike(a.result, b.result) || (is_numeric(a) && is_numeric(b)));
}

}  // namespace attncheck::inline runner
