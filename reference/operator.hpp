// An operator: its signature and its fp64 reference, which gives each value with its error bound.
#pragma once

#include <functional>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "fixtures/case.hpp"
#include "reference/profile.hpp"

namespace attncheck {

// Before its last rounding, a right kernel's result lies within `systematic` plus some `sigma`s of
// `value`. An element that a sampled case leaves unchecked has an infinite `systematic`.
struct Expected {
  Array value;
  Array sigma;       // of the roundings that are independent of each other
  Array systematic;  // the worst-case sum of those that are not
  // For each row: the share of its variance that comes from roundings which can repeat in other
  // rows, and which therefore need not average out over the tensor.
  std::vector<float> coherence;
  Array guess;                // what a kernel would give that skipped the real work; empty: zeros
  bool may_overflow = false;  // an intermediate of the profile can leave its format's range
  bool from_gpu = false;      // the CPU must then confirm a failure
};

using Expectations = std::map<std::string, Expected>;

using Evaluate =
    std::function<Expectations(const Case&, const Arrays&, const Numerics&, int threads)>;

// A mistake that kernels make, as the case for which their result would be the right one.
struct Mistake {
  std::string description;
  Case instead;
  Evaluate evaluate;  // a wrong reference, for a mistake that no case can express; else null
};

// Runs the kernel under test on other inputs, and returns what it gave.
using RunKernel = std::function<Arrays(const Case&, const Arrays&)>;

// Another way to ask for some of a case's results. See equivalents.hpp.
struct Equivalent {
  std::string name;         // by which a kernel may promise the same bits: "page"
  std::string description;  // "with page=0"
  // Replaces, in the results of the case itself, what the other way gives too.
  std::function<void(const RunKernel&, const Arrays& inputs, Arrays& results)> redo;
};

// A new operator needs a signature and `evaluate`. The other methods let more be checked, or a
// failure be explained better. They are called from several threads at once.
class Operator {
 public:
  explicit Operator(Signature described, std::vector<std::string> names = {"varlen"})
      : signature(std::move(described)), equivalent_names(std::move(names)) {}
  Operator(const Operator&) = delete;  // cases point to its signature
  Operator& operator=(const Operator&) = delete;
  virtual ~Operator() = default;

  // Every output and wanted gradient, with 0 ± 0 for the tokens that no sequence uses. The result
  // does not depend on `threads`.
  [[nodiscard]] virtual Expectations evaluate(const Case& c, const Arrays& inputs,
                                              const Numerics& numerics, int threads) const = 0;
  // The value of a numeric option, with its default worked out; 0 for any other option.
  [[nodiscard]] virtual double number(const Case& c, const Option& option) const;
  // Roughly the multiply-adds of one of its matrix products, which limits the size of drawn cases.
  // By default, the product of all the dimensions.
  [[nodiscard]] virtual double work(const Case& c) const;
  // For each sequence, the first token of this query, key or value tensor that no query before
  // `query` may depend on. By default there is none: every query may depend on every token.
  [[nodiscard]] virtual std::vector<int64_t> future(const Case& c, const Operand& operand,
                                                    int64_t query) const;
  // What a failure is tried against, for a hint. By default, ignoring each option in turn.
  [[nodiscard]] virtual std::vector<Mistake> mistakes(const Case& c) const;
  // By default, `sequence_equivalents` of equivalents.hpp.
  [[nodiscard]] virtual std::vector<Equivalent> equivalents(const Case& c) const;
  // Why no caller could pass these inputs, such as an index out of range, with its place. Empty,
  // as by default, if one could.
  [[nodiscard]] virtual std::string impossibility(const Case& c, const Arrays& inputs) const;
  // Finds the operand whose role is `observed` by calling the kernel on inputs of its own. Only an
  // operator that has such an operand is asked.
  [[nodiscard]] virtual Array observe(const Case& c, const Arrays& inputs,
                                      const RunKernel& run) const;

  const Signature signature;
  const std::vector<std::string> equivalent_names;  // all that `equivalents` can give, but "batch"
};

// Appends the mistake of ignoring an option, for each of these that the case uses.
void add_ignored(std::vector<Mistake>& all, const Case& c, const std::vector<std::string>& options);

std::span<const Operator* const> operators();
// For an operator that is defined at run time. Call it before any case runs; `op` must stay alive.
// Throws UsageError if its name is taken or its signature is unsound.
void add_operator(const Operator& op);
const Operator& find_operator(std::string_view name);
inline const Operator& operator_of(const Case& c) { return find_operator(c.signature->name); }

// Throws UsageError.
Case parse_case(std::string_view line);

}  // namespace attncheck
