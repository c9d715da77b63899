// Turns tensor files into a case with its inputs and outputs.
#pragma once

#include "cli/commands.hpp"
#include "cli/compare/layouts.hpp"
#include "cli/compare/open_files.hpp"
#include "properties/judge/judge.hpp"

namespace attncheck {

// The version of the files that attncheck writes, under this key of their metadata.
inline constexpr const char* kDumpFormatKey = "attncheck_format";
inline constexpr int kDumpFormat = 1;
inline constexpr const char* kDumpSealKey = "attncheck_seal";

// One call of an operator, with the values that it had.
struct Dump {
  Case c;
  Arrays inputs;
  Outputs outputs;
  std::vector<Finding> stray_writes;  // to slots of a cache that `outputs` does not hold

  [[nodiscard]] Expectations evaluate(const std::string& profile, int threads) const {
    return operator_of(c).evaluate(c, inputs, numerics_for(c, profile), threads);
  }
};

// The call that some files hold, as far as their headers tell.
struct SavedCall {
  // Throws UsageError and EnvironmentError. `op` and `asked_profile` may be empty.
  SavedCall(const FileArguments& arguments, const std::string& op,
            const std::string& asked_profile);

  // Reads the data. Throws UsageError.
  [[nodiscard]] Dump load(const Layout& as) const;

  OpenFiles files;
  Case given;  // only the keys that the user or the file named
  NamedTensors named;
  Layout layout;
  std::string profile = "default";   // that was asked for, or else that the file names
  std::vector<std::string> options;  // those that the files gave, each with its source
  std::vector<std::string> unused;   // the names of all entries that had no part in the case
  std::vector<std::string> unread;   // those of them that may matter: see other_entries.hpp
  bool has_idle_upstream = false;    // the files hold an upstream gradient, but no other gradient
  bool is_own_dump = false;          // a file was written by attncheck
};

// Whether every value is one that the dtype has.
bool is_representable(const Array& array, DType dtype);

// The inputs without the upstream gradient.
Arrays forward_inputs(const Case& c, Arrays inputs);

// With sample=N, zeroes the upstream gradient of the queries that are not checked. Returns whether
// that changed anything.
bool zero_unsampled(const Case& c, Arrays& inputs);
// The same for one tensor whose second axis runs along the queries.
bool zero_unsampled_rows(Array& array, int64_t sample);

}  // namespace attncheck
