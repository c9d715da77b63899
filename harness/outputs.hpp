// What comes back from one call of a kernel: its tensors, and what was found wrong with it.
#pragma once

#include <algorithm>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "fixtures/array.hpp"
#include "fixtures/dtype.hpp"
#include "fixtures/errors.hpp"

namespace attncheck::inline harness {

// What a kernel gave. The LSE is in natural logarithms.
struct Outputs {
  Arrays values;
  std::map<std::string, DType> dtypes;
  std::optional<double> lse_empty;
};

enum class Symptom {
  crash,  // of the process, or a fault on the device
  hang,
  error,  // reported by the kernel, for a case that it claims to support
  sanitizer,
  stray_write,
  input_changed,
  unwritten,
  not_finite,
  out_of_bound,
  nondeterministic,
  dependence,  // on the future, or on the rest of the batch
  systematic,  // every element is within its bound, but together they are not
};

std::string to_string(Symptom symptom);
// Throws UsageError.
Symptom parse_symptom(const std::string& name);

struct Finding {
  Symptom symptom;
  std::string tensor;  // empty where no tensor is to blame
  std::string message;
  std::string where;  // where in the tensor the error lies, if that says anything
  // The largest share of the bound in each cell of a grid, tokens down and channels across.
  std::vector<std::vector<float>> heat;
};

// The enumerator that has the place of `name` among `names`. Throws UsageError.
template <class Enum>
Enum parse_enum(const auto& names, const char* what, const std::string& name) {
  const auto found = std::find(names.begin(), names.end(), name);
  if (found == names.end()) throw unknown_name(what, name, {names.begin(), names.end()});
  return static_cast<Enum>(found - names.begin());
}

// As in "[b=0 t=64 h=0 d=7]".
std::string describe_element(const std::string& axes, const Index& shape, int64_t flat);

}  // namespace attncheck::inline harness
